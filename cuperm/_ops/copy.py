"""Operations that copy a view."""

from collections.abc import Sequence
from typing import Any

from cuperm._layout import Layout
from cuperm._ops import rules
from cuperm._ops.epilogue import check_aligned, number_type
from cuperm._ops.op import Array, Dtypes, Op, Primitives
from cuperm._task import Epilogue, Task


class Transpose(Op):
    """A copy is the one that keeps every axis in its place."""

    def __init__(self, axes: Sequence[int]) -> None:
        self.axes = tuple(axes)
        self.settings = (self.axes,)

    def result(self, x: Array, operand: None) -> tuple[int, ...]:
        return tuple([x.shape[axis] for axis in rules.checked_axes(len(x.shape), self.axes)])

    def lower(self, x: Layout, operand: None, y: Layout, dtypes: Dtypes) -> Task:
        return Task(x.transposed(self.axes), y)

    def reference(self, library: Primitives, x: Any, operand: None) -> Any:
        return library.transpose(x, self.axes)

    def adjoint(self, shape: Sequence[int]) -> Op:
        from_front = rules.checked_axes(len(self.axes), self.axes)
        return Transpose([from_front.index(axis) for axis in range(len(from_front))])

    def batched(self, rank: int) -> Op:
        return Transpose((0, *[axis + 1 for axis in rules.checked_axes(rank, self.axes)]))


class Add(Op):
    operand = "addend"
    sums = True

    def result(self, a: Array, b: Array) -> tuple[int, ...]:
        rules.check_like(a, tuple(a.shape), b, "b")
        number_type(a.dtype, "a", "add")
        return tuple(a.shape)

    def lower(self, a: Layout, b: Layout, y: Layout, dtypes: Dtypes) -> Task:
        check_aligned("add", a, b, y)
        return Task(a, y, epilogue=Epilogue(b, number_type(dtypes.x, "a", "add")))

    def reference(self, library: Primitives, a: Any, b: Any) -> Any:
        return library.add(a, b)

    def adjoint(self, shape: Sequence[int]) -> None:
        return None

    def batched(self, rank: int) -> Op:
        return self
