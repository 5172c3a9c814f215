"""Operations that pick places along one axis by fixed indices."""

from collections.abc import Sequence
from typing import Any

from cuperm._indices.static import StaticIndices
from cuperm._layout import Layout
from cuperm._ops import rules
from cuperm._ops.epilogue import check_aligned, number_type
from cuperm._ops.op import Array, Dtypes, Op, Primitives
from cuperm._task import Epilogue, Lookup, Task

SEARCHED_LENGTH = 1024  # up to here, no structure beats the plain indices

_SUM = "the adjoint of a map with repeats"


class AlongAxis(Op):
    def __init__(self, axis: int, inverse: bool) -> None:
        self.axis, self.inverse = self.settings = axis, inverse

    def adjoint(self, shape: Sequence[int]) -> Op:
        return self._with(self.axis, not self.inverse)

    def batched(self, rank: int) -> Op:
        return self._with(rules.axis_within(rank, self.axis) + 1, self.inverse)

    def _with(self, axis: int, inverse: bool) -> Op:
        return type(self)(axis, inverse)


class StaticPermute(AlongAxis):
    """Permutes by fixed indices."""

    order: StaticIndices

    def __init__(self, order: StaticIndices, axis: int, inverse: bool) -> None:
        super().__init__(axis, inverse)
        self.order = order

    def _with(self, axis: int, inverse: bool) -> Op:
        return type(self)(self.order, axis, inverse)

    @property
    def applied(self) -> StaticIndices:
        return self.order.inverse if self.inverse else self.order

    def result(self, x: Array, operand: None) -> tuple[int, ...]:
        if self.order.stats:
            raise ValueError("order holds the indices of a map; it must be a permutation")
        rules.check_axis(x.shape, self.axis, self.order.length)
        return tuple(x.shape)

    def lower(self, x: Layout, operand: None, y: Layout, dtypes: Dtypes) -> Task:
        structure = self.applied.structure if self.order.length > SEARCHED_LENGTH else None
        return Task(x, y, Lookup(self.axis % len(x.shape), structure))

    def reference(self, library: Primitives, x: Any, operand: None) -> Any:
        return library.take(x, self.applied.indices, self.axis)


class StaticTake(StaticPermute):
    """Picks by fixed indices that may drop, repeat or pad. Its inverse is the adjoint."""

    def __init__(self, order: StaticIndices, axis: int, inverse: bool) -> None:
        super().__init__(order, axis, inverse)
        if order.stats is None:
            raise ValueError("order holds a permutation; it must be the indices of a map")
        self.stats = order.stats
        self.sums = inverse and self.stats.repeats

    @property
    def applied(self) -> StaticIndices:
        return self.order  # the planner picks the form of its inverse

    def result(self, x: Array, operand: None) -> tuple[int, ...]:
        shape, size, length = list(x.shape), self.order.size, self.order.length
        if self.inverse:
            rules.check_axis(shape, self.axis, length, f"the map has {length} indices", "y")
        else:
            rules.check_axis(shape, self.axis, size, f"the map has size {size}")
        if self.sums:
            number_type(x.dtype, "y", _SUM, with_complex=True)
        shape[self.axis] = size if self.inverse else length
        return tuple(shape)

    def lower(self, x: Layout, operand: None, y: Layout, dtypes: Dtypes) -> Task:
        stats = self.stats.inverted(self.order.size) if self.inverse else self.stats
        lookup = Lookup(self.axis % len(x.shape), inverse=self.inverse, stats=stats)
        if not self.sums:
            return Task(x, y, lookup)
        check_aligned(_SUM, x, y)
        return Task(
            x, y, lookup, Epilogue(None, number_type(dtypes.x, "y", _SUM, with_complex=True))
        )

    def reference(self, library: Primitives, x: Any, operand: None) -> Any:
        axis = self.axis % x.ndim
        if self.sums:
            return library.add_at(x, self.order.indices, self.order.size, axis)
        order = self.order.inverse if self.inverse else self.order
        fills = order.stats and order.stats.fills
        return (library.take_or_fill if fills else library.take)(x, order.indices, axis)
