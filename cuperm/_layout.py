"""Where an array's elements lie in memory, and whether any two of them coincide."""

from math import prod
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# The widest load or store, in bytes. An address matters to a plan only modulo this.
VECTOR_BYTES = 16
SECTOR = 32  # bytes that L2 moves at least
LINE = 128  # bytes in a cache line, and in a row of shared memory's banks

# NumPy's overlap solver is exponential at worst. This much work takes a few milliseconds.
_OVERLAP_WORK = 100_000


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    itemsize: int
    misalignment: int  # the first element's address modulo SLOT

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.itemsize

    @property
    def span(self) -> tuple[int, int]:
        """The lowest byte and one past the highest, as offsets from the first element."""
        if 0 in self.shape:
            return 0, 0
        reaches = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        return sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0) + self.itemsize

    def transposed(self, axes: tuple[int, ...]) -> "Layout":
        shape, strides = (tuple(each[a] for a in axes) for each in (self.shape, self.strides))
        return Layout(shape, strides, self.itemsize, self.misalignment)

    def reshaped(self, shape: tuple[int, ...]) -> "Layout":
        """With other axes of extent 1."""
        kept = (stride for n, stride in zip(self.shape, self.strides, strict=True) if n != 1)
        strides = tuple(next(kept) if n != 1 else self.itemsize for n in shape)
        return Layout(shape, strides, self.itemsize, self.misalignment)

    def broadcast(self, shape: tuple[int, ...]) -> "Layout":
        each = zip(self.shape, self.strides, strict=True)
        return self._replace(shape=shape, strides=tuple(s if n != 1 else 0 for n, s in each))

    def with_axis(self, axis: int, extent: int, stride: int) -> "Layout":
        shape = (*self.shape[:axis], extent, *self.shape[axis + 1 :])
        strides = (*self.strides[:axis], stride, *self.strides[axis + 1 :])
        return Layout(shape, strides, self.itemsize, self.misalignment)

    def walks_like(self, other: "Layout") -> bool:
        """Whether each element has the same offset in `other`."""
        if self.shape != other.shape:
            return False
        each = zip(self.shape, self.strides, other.strides, strict=True)
        return all(n == 1 or ours == theirs for n, ours, theirs in each)

    def fresh(self) -> "Layout":
        """The layout of a new C-contiguous array of this shape."""
        return Layout(self.shape, dense_strides(self.shape, self.itemsize), self.itemsize, 0)

    def ordered_like(self, other: "Layout") -> "Layout":
        """The layout of a new array of this shape, whose axes lie in the order of the other's."""
        order = sorted(range(len(self.shape)), key=lambda a: -(abs(other.strides[a]) or 2**64))
        back = tuple(order.index(axis) for axis in range(len(order)))
        return self.transposed(tuple(order)).fresh().transposed(back)


def dense_strides(shape: tuple[int, ...], itemsize: int = 1) -> tuple[int, ...]:
    strides = []
    for extent in reversed(shape):
        strides.append(itemsize)
        itemsize *= max(extent, 1)
    return tuple(reversed(strides))


def check_storage(tensor: Any, held: int, name: str) -> None:
    """A storage can shrink under its torch tensors, as FSDP's parameters' do."""
    last = Layout(tuple(tensor.shape), tensor.stride(), 1, 0).span[1]
    if last and (end := (tensor.storage_offset() + last) * tensor.itemsize) > held:
        raise ValueError(
            f"{name} reaches byte {end:,} of a storage of {held:,} bytes; the storage is too "
            "small, so it was freed or resized"
        )


def overlap(x: Layout, y: Layout, distance: int) -> bool:
    """Whether x and y may share a byte when y's address is `distance` past x's."""
    return _may_share(_stand_in(x, 0), _stand_in(y, distance))


def overlaps_itself(layout: Layout) -> bool:
    """Whether two elements may share a byte."""
    if _is_nested(layout):
        return False
    rest = _stand_in(layout, 0)
    # Two colliding elements can be moved until one is at 0 on the first axis where they differ.
    while rest.ndim and rest.size:
        if _may_share(rest[:1], rest[1:]):
            return True
        rest = rest[0, ...]
    return False


def _is_nested(layout: Layout) -> bool:
    """Whether each axis steps over all the faster ones. This spares most arrays the solver."""
    reach = layout.itemsize
    for stride, n in sorted(zip(map(abs, layout.strides), layout.shape, strict=True)):
        if n > 1 and stride < reach:
            return False
        reach += (n - 1) * stride
    return True


def _stand_in(layout: Layout, offset: int) -> NDArray[Any]:
    """An array at a made-up address, for NumPy's solver. Nothing may read it."""
    interface = {
        "version": 3,
        "shape": tuple(map(int, layout.shape)),
        "strides": tuple(map(int, layout.strides)),
        "typestr": f"|V{layout.itemsize}",
        "data": (2**60 + offset, True),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _may_share(a: NDArray[Any], b: NDArray[Any]) -> bool:
    return bool(np.may_share_memory(a, b, max_work=_OVERLAP_WORK))  # type: ignore[arg-type]
