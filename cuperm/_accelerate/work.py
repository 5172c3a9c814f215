"""What the cost model is told about one call of a torch operator. It never sees an array."""

from collections.abc import Sequence
from math import prod
from typing import Literal, NamedTuple

Ints = Sequence[int]


class Copy(NamedTuple):
    """A call without indices. All lengths are in elements."""

    operator: Literal["clone", "flip", "roll"]
    itemsize: int
    elements: int
    run: int  # contiguous in both the input and the result
    distance: int  # in the result, between neighbours of the input. It is 1 unless axes swap.
    lane_step: int  # in the input, between neighbours of the result
    read: int  # distinct elements of the input
    axes: int  # that are flipped or rolled
    period: int  # of the result, within which the innermost of those axes moves its elements

    @property
    def moved_bytes(self) -> int:
        return (self.read + self.elements) * self.itemsize


class Indexing(NamedTuple):
    """A call that reads or writes one array by indices. All lengths are in elements.

    The terms are the other array: the result of a take, or the values of a write.
    """

    operator: str  # torch's, without any underscore at its ends
    reduce: Literal["take", "last", "sum", "mean", "max", "min"]
    itemsize: int
    is_float: bool
    elements: int  # of the terms
    length: int  # of the indices along the axis
    size: int  # of the indexed axis
    step: int  # the stride of that axis
    run: int  # that one index selects, contiguous in both arrays
    groups: int  # how many different rows of indices there are
    outer_groups: int  # how many of those come from the axes before the indexed one
    is_transposed: bool  # the two arrays are contiguous along different axes
    excludes_self: bool = False  # the positions that get terms are reset first
    is_new: bool = False  # a write starts from a copy of the array, or from zeros
    is_ordered: bool = False  # a guess that the indices ascend. Otherwise they are taken as random.

    @property
    def indices(self) -> int:
        return self.length * self.groups

    @property
    def width(self) -> int:
        """The elements that share one index."""
        return self.elements // self.indices

    @property
    def slices(self) -> int:
        return self.elements // self.run

    @property
    def slice_bytes(self) -> int:
        return self.run * self.itemsize

    @property
    def span_bytes(self) -> int:
        """The memory within which one row of indices jumps about."""
        return max(1, self.size * self.step) * self.itemsize

    @property
    def indexed(self) -> int:
        """The elements of the indexed array."""
        return self.elements // self.length * self.size

    @property
    def moved_bytes(self) -> int:
        """Elements of the indexed array count only as far as the terms can reach them."""
        reached = self.indexed if self.is_new else min(self.indexed, self.elements)
        passes = 1 if self.reduce in ("take", "last") or self.operator == "embedding" else 2
        return (self.elements + passes * reached) * self.itemsize + 8 * self.indices


Work = Copy | Indexing


class Fusion(NamedTuple):
    """What else is known of an `Indexing` in a compiled graph."""

    split_bytes: int  # that cuperm needs in memory, but that Inductor would keep in registers
    source_bytes: int = 0  # of any array from which a sum gathers its terms
    is_weighted: bool = False
    sharers: int = 1  # the sums that share one sort
    is_fallback: bool = False  # Inductor would store the terms, and call torch's eager kernel
    may_grow: bool = False  # the graph may also run with other numbers of indices


def common_run(shape: Ints, a: Ints, b: Ints, breaks: Ints = ()) -> int:
    """The elements that are contiguous under both strides. The axes in `breaks` take no part."""
    run = 1
    for stride, axis in sorted(zip(a, range(len(a)), strict=True)):
        if stride == run == b[axis] and axis not in breaks:
            run *= shape[axis]
    return run


def fastest_axis(shape: Ints, strides: Ints) -> int:
    """Broadcast axes do not count. It is -1 if there are no others."""
    each = [(s, axis) for axis, s in enumerate(strides) if s and shape[axis] > 1]
    return min(each)[1] if each else -1


def copying(
    operator: Literal["clone", "flip", "roll"],
    itemsize: int,
    shape: Ints,
    x: Ints,
    y: Ints,
    axes: Ints = (),
) -> Copy:
    """`x` and `y` are strides, and `axes` are flipped or rolled."""
    fastest, run = fastest_axis(shape, x), common_run(shape, x, y, axes)
    read = prod([extent for extent, stride in zip(shape, x, strict=True) if stride])
    distance = y[fastest] if fastest >= 0 else 1
    lane_step = x[fastest_axis(shape, y)] if shape else 1
    period = min([shape[axis] * y[axis] for axis in axes], default=prod(shape))
    return Copy(operator, itemsize, prod(shape), run, distance, lane_step, read, len(axes), period)
