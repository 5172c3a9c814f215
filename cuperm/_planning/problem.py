"""A reordering between layouts, reduced to the fewest axes and the widest words."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

from cuperm._indices.statistics import IndexStats
from cuperm._layout import VECTOR_BYTES, Layout
from cuperm._planning.hardware import ceil_div, gcd
from cuperm._planning.symbolic import least
from cuperm._task import IDENTITY, Epilogue


@dataclass(frozen=True)
class Axis:
    """Strides are in bytes. x is the input, y the output, and z an addend or per-row indices."""

    extent: int
    x_stride: int
    y_stride: int
    z_stride: int = 0

    @property
    def strides(self) -> tuple[int, int, int]:
        return self.x_stride, self.y_stride, self.z_stride


UNIT_AXIS = Axis(1, 0, 0)


@dataclass(frozen=True)
class Problem:
    """For every position in `batch`, slice j of y along `permuted` is slice indices[j] of x.

    A slice is the contiguous bytes that one index selects. A row is all slices along `permuted`.
    """

    batch: tuple[Axis, ...]  # the axis with y's smallest stride comes first
    permuted: Axis  # a unit axis in a copy or a sum
    slice_bytes: int  # contiguous in all arrays
    x_misalignment: int
    y_misalignment: int
    z_misalignment: int
    spans: tuple[tuple[int, int], ...]  # of x, y and any z
    epilogue: Epilogue = IDENTITY
    widest: int = VECTOR_BYTES  # the widest word that the kernel family takes
    x_extent: int = 1  # along `permuted`
    stats: IndexStats | None = None  # unless the indices are a permutation
    scatters: bool = False  # the indices are positions in y rather than in x
    pick_stride: int = 0  # the stride in x of the axis that a second table gathers
    is_compiled_in: bool = False  # the indices are a constant of the kernel

    @property
    def permutes(self) -> bool:
        return self.permuted is not UNIT_AXIS

    @property
    def adds(self) -> bool:
        return self.epilogue.kind == "add"

    @property
    def has_per_row_indices(self) -> bool:
        """Whether the indices differ from row to row."""
        return not self.adds and any(axis.z_stride for axis in self.batch)

    @property
    def index_stride(self) -> int:
        """The stride of the permuted axis in the array that the indices point into."""
        return self.permuted.y_stride if self.scatters else self.permuted.x_stride

    @property
    def axes(self) -> tuple[Axis, ...]:
        return (*self.batch, self.permuted) if self.permutes else self.batch

    @cached_property
    def word(self) -> int:
        """The widest word, in bytes, that is aligned wherever a slice starts or ends."""
        strides = (stride for axis in self.axes for stride in axis.strides[: 2 + self.adds])
        starts = self.x_misalignment, self.y_misalignment, self.z_misalignment
        return gcd(self.widest, self.slice_bytes, self.pick_stride, *starts, *strides)

    @property
    def rows(self) -> int:
        return prod(axis.extent for axis in self.batch)

    @property
    def row_bytes(self) -> int:
        """The size of a row of y."""
        return self.permuted.extent * self.slice_bytes

    @property
    def x_row_bytes(self) -> int:
        return self.x_extent * self.slice_bytes

    @property
    def accumulator_bytes(self) -> int:
        """The bytes of registers that a thread needs to sum one word."""
        return self.word * self.epilogue.number.widening

    def x_alignment(self, *also: int) -> int:
        """The alignment, of up to 16 bytes, of where x's rows start and of these byte counts."""
        return gcd(VECTOR_BYTES, *also, self.x_misalignment, *(a.x_stride for a in self.batch))

    def y_alignment(self, *also: int) -> int:
        return gcd(VECTOR_BYTES, *also, self.y_misalignment, *(a.y_stride for a in self.batch))

    def read_bytes(self, block_bytes: int) -> int:
        """Estimates the bytes read from a row of x, if memory comes in blocks of up to 64 bytes."""
        if not (self.stats and self.stats.read):
            return self.x_row_bytes
        shift = int(max(1, block_bytes // self.slice_bytes)).bit_length() - 1
        return (self.stats.read[shift] << shift) * self.slice_bytes

    def walk(self, *inner: Axis) -> tuple[tuple[Axis, ...], int]:
        """Lists `inner` and then all axes in y's order, and says where the permuted axis is, or -1.

        That axis lacks its `index_stride` here, since a kernel multiplies the index by it instead.
        """
        if not self.permutes:
            return (*inner, *self.batch) or (UNIT_AXIS,), -1
        position = sum(abs(axis.y_stride) < abs(self.permuted.y_stride) for axis in self.batch)
        # With an outermost axis always there, a batch of one needs no kernel of its own.
        outer = self.batch[position:] or (UNIT_AXIS,)
        permuted = replace(self.permuted, **{"y_stride" if self.scatters else "x_stride": 0})
        return (*inner, *self.batch[:position], permuted, *outer), len(inner) + position


def simplify(
    x: Layout,
    y: Layout,
    axis: int | None,
    epilogue: Epilogue = IDENTITY,
    stats: IndexStats | None = None,
    indices: Layout | None = None,
) -> Problem:
    """The problem of moving x into a non-empty y, with a lookup along `axis` unless that is None.

    `indices` has the strides that lead from the indices of one row to those of the next.
    """
    z = epilogue.addend
    layouts = tuple(each for each in (x, y, z, indices) if each)
    axes = [Axis(*each) for each in zip(y.shape, *(a.strides for a in layouts), strict=True)]
    permuted, x_extent = (UNIT_AXIS, 1) if axis is None else (axes.pop(axis), x.shape[axis])
    axes = sorted((a for a in axes if a.extent > 1), key=lambda a: abs(a.y_stride))
    # An element is an axis of bytes: what merges with it is the slice.
    inner, *batch = merged([Axis(x.itemsize, 1, 1, 1 if z else 0), *axes])
    if stats:  # an axis of extent 1 has no meaningful stride, but must still be looked up
        x_stride = permuted.x_stride if x_extent > 1 else inner.extent
        y_stride = permuted.y_stride if permuted.extent > 1 else inner.extent
        permuted = Axis(permuted.extent, x_stride, y_stride)
    return Problem(
        batch=tuple(batch),
        permuted=permuted if stats or permuted.extent > 1 else UNIT_AXIS,
        slice_bytes=inner.extent,
        x_misalignment=x.misalignment,
        y_misalignment=y.misalignment,
        z_misalignment=z.misalignment if z else 0,
        spans=tuple(layout.span for layout in layouts),
        epilogue=epilogue,
        x_extent=x_extent,
        stats=stats,
    )


def worst_case_stats(size: int, length: int) -> IndexStats:
    """What must be assumed of device indices, whose values are unknown."""
    read = tuple(least(length, ceil_div(size, 2**k)) for k in range(7))
    return IndexStats(fills=True, repeats=True, used=read[0], read=read, is_local=False)


def merged(axes: Iterable[Axis]) -> list[Axis]:
    kept: list[Axis] = []
    for axis in axes:
        if kept and axis.strides == tuple(kept[-1].extent * s for s in kept[-1].strides):
            kept[-1] = replace(kept[-1], extent=kept[-1].extent * axis.extent)
        else:
            kept.append(axis)
    return kept
