"""Operations that copy a view."""

from collections.abc import Sequence
from typing import Any

from cuperm._layout import Layout
from cuperm._ops import rules
from cuperm._ops.op import Array, Dtypes, Op, Primitives
from cuperm._piece import Piece


class Transpose(Op):
    """A copy is the one that keeps every axis in its place."""

    def __init__(self, axes: Sequence[int]) -> None:
        self.axes = tuple(axes)
        self.settings = (self.axes,)

    def result(self, x: Array, operand: None) -> tuple[int, ...]:
        return tuple([x.shape[axis] for axis in rules.checked_axes(len(x.shape), self.axes)])

    def lower(self, x: Layout, operand: None, y: Layout, dtypes: Dtypes) -> Piece:
        return Piece(x.transposed(self.axes), y)

    def eager(self, library: Primitives, x: Any, operand: None) -> Any:
        return library.transpose(x, self.axes)

    def adjoint(self, shape: Sequence[int]) -> Op:
        from_front = rules.checked_axes(len(self.axes), self.axes)
        return Transpose([from_front.index(axis) for axis in range(len(from_front))])

    def batched(self, rank: int) -> Op:
        return Transpose((0, *[axis + 1 for axis in rules.checked_axes(rank, self.axes)]))
