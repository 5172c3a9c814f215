"""What a planner may be told about a permutation's indices; see recognise.py."""

from dataclasses import dataclass
from math import prod


@dataclass(frozen=True)
class Strided:
    """Indices that walk a strided view: `first`, plus a stride for each step along each axis."""

    first: int
    axes: tuple[tuple[int, int], ...]  # extent and stride, fastest first

    @property
    def length(self) -> int:
        return prod(extent for extent, _ in self.axes)

    def index_at(self, position: int) -> int:
        index = self.first
        for extent, stride in self.axes:
            position, step = divmod(position, extent)
            index += step * stride
        return index


@dataclass(frozen=True)
class Structure:
    """With the defaults there is none, but the indices last long enough to plan tables from."""

    views: tuple[Strided, ...] = ()  # that give all the indices, one after the other
    run: int = 1  # the indices come in runs of this many neighbours

    def __str__(self) -> str:
        match self.views:
            case []:
                return f"runs of {self.run:,} neighbours" if self.run > 1 else "none"
            case [Strided(axes=[(_, stride)])]:
                return "the identity" if stride > 0 else "a reversal"
            case [Strided(axes=[(half, 1), (2, _)])]:
                return f"a roll by {half:,}"
            case [Strided(axes=axes)]:
                in_x = sorted(axes, key=lambda axis: -abs(axis[1]))
                shape = " x ".join(f"{extent:,}" for extent, _ in in_x)
                if len(axes) > 4:
                    shape = f"{len(axes)} axes"
                is_flipped = any(stride < 0 for _, stride in axes)
                return f"a transposition{' or flip' * is_flipped} of {shape}"
            case [Strided(axes=[(shift, 1)]), Strided(axes=[(_, 1)])]:
                return f"a roll by {shift:,}"
        return f"{len(self.views)} stretches of neighbours"
