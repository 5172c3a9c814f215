"""A permutation between two layouts, reduced to the fewest axes and the widest words."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import gcd, prod

from cuperm._planning.layout import SLOT, Layout


@dataclass(frozen=True)
class Axis:
    extent: int
    x_stride: int  # in bytes
    y_stride: int


UNIT_AXIS = Axis(1, 0, 0)


@dataclass(frozen=True)
class Problem:
    """For every place in `batch`, slice j of y along `permuted` is slice indices[j] of x."""

    batch: tuple[Axis, ...]  # y's fastest first
    permuted: Axis
    slice_bytes: int  # contiguous in both arrays
    x_phase: int
    y_phase: int
    x_span: tuple[int, int]
    y_span: tuple[int, int]

    @property
    def word(self) -> int:
        """The widest word, in bytes, that is aligned wherever a slice starts or ends."""
        strides = (s for a in (*self.batch, self.permuted) for s in (a.x_stride, a.y_stride))
        return gcd(SLOT, self.slice_bytes, self.x_phase, self.y_phase, *strides)

    @property
    def rows(self) -> int:
        return prod(axis.extent for axis in self.batch)

    @property
    def row_bytes(self) -> int:
        return self.permuted.extent * self.slice_bytes

    def walk(self) -> tuple[tuple[Axis, ...], int]:
        """All axes with y's fastest first, and the position of the permuted one.

        That one has no stride in x here, since a kernel applies it to the index instead.
        """
        position = sum(abs(axis.y_stride) < abs(self.permuted.y_stride) for axis in self.batch)
        permuted = Axis(self.permuted.extent, 0, self.permuted.y_stride)
        # With an outermost axis always there, a batch of one needs no kernel of its own.
        outer = self.batch[position:] or (UNIT_AXIS,)
        return (*self.batch[:position], permuted, *outer), position


def simplify(x: Layout, y: Layout, axis: int | None) -> Problem:
    """The problem of permuting non-empty x into y on `axis`, or of copying it if that is None."""
    axes = [Axis(*each) for each in zip(x.shape, x.strides, y.strides, strict=True)]
    permuted = UNIT_AXIS if axis is None else axes.pop(axis)
    axes = sorted((a for a in axes if a.extent > 1), key=lambda a: abs(a.y_stride))
    # An element is an axis of bytes: what merges with it is the slice.
    inner, *batch = _merged([Axis(x.itemsize, 1, 1), *axes])
    if permuted.extent == 1:
        permuted = UNIT_AXIS
    return Problem(tuple(batch), permuted, inner.extent, x.phase, y.phase, x.span, y.span)


def _merged(axes: Iterable[Axis]) -> list[Axis]:
    merged: list[Axis] = []
    for axis in axes:
        if merged and _continues(merged[-1], axis):
            inner = merged.pop()
            axis = Axis(inner.extent * axis.extent, inner.x_stride, inner.y_stride)
        merged.append(axis)
    return merged


def _continues(inner: Axis, outer: Axis) -> bool:
    return (
        outer.x_stride == inner.extent * inner.x_stride
        and outer.y_stride == inner.extent * inner.y_stride
    )
