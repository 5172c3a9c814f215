"""Finds regular structure in a permutation.

Each candidate structure is guessed from a few indices, and then verified against all of them.
"""

from dataclasses import dataclass
from math import gcd, prod

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Strided:
    """Indices that follow a strided view: `first`, plus one stride for each step on each axis."""

    first: int
    axes: tuple[tuple[int, int], ...]  # The extent and stride of each axis, fastest first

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
    """The structure that was found in a permutation.

    The default value means that there is none. It still tells a planner that the indices live long
    enough to be worth planning tables for.
    """

    views: tuple[Strided, ...] = ()  # Concatenated, these views give all the indices.
    run: int = 1  # The indices come in runs of this many consecutive values.

    def __str__(self) -> str:
        match self.views:
            case []:
                return f"runs of {self.run:,} consecutive indices" if self.run > 1 else "none"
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
        return f"{len(self.views)} ranges of consecutive indices"


MAX_RANGES = 4  # Each range of consecutive indices takes one launch.
BATCH = 2**16  # The number of indices that are compared at once
IndexArray = NDArray[np.int64]


def structure_of(indices: IndexArray) -> Structure:
    if len(indices) < 2:
        return Structure()
    if view := _one_view(indices):
        return Structure(views=(view,))
    if ranges := _ranges(indices):
        return Structure(views=ranges)
    return Structure(run=_run_length(indices))


def _one_view(indices: IndexArray) -> Strided | None:
    """Returns the single strided view that gives all the indices, if there is one.

    An axis ends where its stride first fails. An outer axis that continued the same stride would
    simply be part of it.
    """
    axes, corners = [], indices
    while len(corners) > 1:
        stride = int(corners[1] - corners[0])
        extent = _progression(corners, stride)
        if len(corners) % extent:
            return None
        axes.append((extent, stride))
        corners = corners[::extent]
    corners = indices
    for extent, stride in axes[:-1]:
        lines = corners.reshape(-1, extent)
        batch = max(1, BATCH // extent)
        for start in range(0, len(lines), batch):
            if (np.diff(lines[start : start + batch]) != stride).any():
                return None
        corners = corners[::extent]
    return Strided(int(indices[0]), tuple(axes))


def _ranges(indices: IndexArray) -> tuple[Strided, ...]:
    """Splits the indices into a few ascending or descending ranges, as in a roll, if possible."""
    found: list[Strided] = []
    while len(indices) and len(found) < MAX_RANGES:
        extent, stride = max((_progression(indices, stride), stride) for stride in (1, -1))
        found.append(Strided(int(indices[0]), ((extent, stride),)))
        indices = indices[extent:]
    return () if len(indices) else tuple(found)


def _run_length(indices: IndexArray) -> int:
    """Returns the greatest common divisor of the length and of every position where a run ends."""
    run = len(indices)
    for start in range(0, len(indices), BATCH):
        run_ends = start + 1 + np.flatnonzero(np.diff(indices[start : start + BATCH + 1]) != 1)
        run = gcd(run, int(np.gcd.reduce(run_ends, initial=0)))
        if run == 1:
            break
    return run


def _progression(indices: IndexArray, stride: int) -> int:
    """Counts the leading indices that form an arithmetic progression with this stride."""
    for start in range(0, len(indices), BATCH):
        misses = np.diff(indices[start : start + BATCH + 1]) != stride
        if misses.any():
            return start + 1 + int(misses.argmax())
    return len(indices)
