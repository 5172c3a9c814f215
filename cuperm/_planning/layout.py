"""Where an array's elements lie in memory, and whether any two of them coincide."""

from dataclasses import dataclass
from math import prod
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

# The widest load or store, in bytes. An address matters to a plan only modulo this.
SLOT = 16
SECTOR = 32  # bytes that L2 moves at least
LINE = 128  # bytes in a cache line, and in a row of shared memory's banks

# NumPy's overlap solver is exponential at worst. This much work takes a few milliseconds.
_OVERLAP_WORK = 100_000


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    itemsize: int
    phase: int  # the first element's address modulo SLOT

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.itemsize

    @property
    def span(self) -> tuple[int, int]:
        """The lowest byte and one past the highest, as offsets from the first element."""
        reaches = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        return sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0) + self.itemsize

    def transposed(self, axes: tuple[int, ...]) -> "Layout":
        shape, strides = (tuple(each[a] for a in axes) for each in (self.shape, self.strides))
        return Layout(shape, strides, self.itemsize, self.phase)

    def walks_like(self, other: "Layout") -> bool:
        """Whether each element has the same offset in `other`, which has this shape."""
        each = zip(self.shape, self.strides, other.strides, strict=True)
        return all(n == 1 or ours == theirs for n, ours, theirs in each)

    def fresh(self) -> "Layout":
        """The layout of a new C-contiguous array of this shape."""
        strides = (prod(self.shape[a + 1 :]) * self.itemsize for a in range(len(self.shape)))
        return Layout(self.shape, tuple(strides), self.itemsize, 0)


def overlap(x: Layout, y: Layout, distance: int) -> bool:
    """Whether x and y may share a byte when y's address is `distance` past x's."""
    return _may_share(_stand_in(x, 0), _stand_in(y, distance))


def overlaps_itself(layout: Layout) -> bool:
    """Whether two elements may share a byte."""
    rest = _stand_in(layout, 0)
    # Two colliding elements can be moved until one is at 0 on the first axis where they differ.
    while rest.ndim and rest.size:
        if _may_share(rest[:1], rest[1:]):
            return True
        rest = rest[0, ...]
    return False


def _stand_in(layout: Layout, offset: int) -> NDArray[Any]:
    """An array at a made-up address, for NumPy's solver. Nothing may read it."""
    interface = {
        "version": 3,
        "shape": layout.shape,
        "strides": layout.strides,
        "typestr": f"|V{layout.itemsize}",
        "data": (2**60 + offset, True),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _may_share(a: NDArray[Any], b: NDArray[Any]) -> bool:
    return bool(np.may_share_memory(a, b, max_work=_OVERLAP_WORK))  # type: ignore[arg-type]
