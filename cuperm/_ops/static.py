"""Operations that gather along one axis by static indices, which the host knows."""

from collections.abc import Sequence
from typing import Any

from cuperm._indices.static import Holder, StaticIndices
from cuperm._layout import Layout
from cuperm._ops import rules
from cuperm._ops.epilogue import number_type, summing
from cuperm._ops.op import Array, Caller, Dtypes, Op, Primitives, Shape
from cuperm._task import IDENTITY, Lookup, Task

SEARCHED_LENGTH = 1024  # up to this length, no structure beats the plain indices

_SUM = "the adjoint of a map with repeats"


class StaticPermute(Op):
    static: StaticIndices

    def __init__(
        self, static: StaticIndices, axis: int, inverse: bool, holder: Holder | None = None
    ) -> None:
        self.static, self.holder = static, holder
        self.axis, self.inverse = self.settings = axis, inverse

    @property
    def applied(self) -> StaticIndices:
        return self.static.inverse if self.inverse else self.static

    @property
    def selected(self) -> StaticIndices | None:
        """The indices of a plain take that gives the result, if there is one."""
        static = self.static.inverse if self.inverse and not self.sums else self.static
        return None if self.sums or (static.stats and static.stats.fills) else static

    def result(self, x: Array) -> Shape:
        if self.static.stats:
            raise ValueError("order holds the indices of a map; it must be a permutation")
        rules.check_axis(x.shape, self.axis, self.static.length)
        return tuple(x.shape)

    def lower(self, dtypes: Dtypes, x: Layout, y: Layout) -> Task:
        structure = self.applied.structure if self.static.length > SEARCHED_LENGTH else None
        is_constant = self.static.is_constant
        return Task(x, y, Lookup(self.axis % len(x.shape), structure, is_compiled_in=is_constant))

    def reference(self, library: Primitives, x: Any) -> Any:
        return library.take(x, self.applied.indices, self.axis)

    def adjoint(self, shape: Sequence[int]) -> Op:
        return type(self)(self.static, self.axis, not self.inverse)

    def batched(self, call: Caller, count: int, x: Any) -> Any:
        axis = rules.axis_within(x.ndim - 1, self.axis) + 1
        return call(type(self)(self.static, axis, self.inverse), x, ())


class StaticTake(StaticPermute):
    """The indices may drop, repeat or pad. Its `inverse` is the adjoint."""

    def __init__(
        self, static: StaticIndices, axis: int, inverse: bool, holder: Holder | None = None
    ) -> None:
        super().__init__(static, axis, inverse, holder)
        if static.stats is None:
            raise ValueError("order holds a permutation; it must be the indices of a map")
        self.stats = static.stats
        self.sums = inverse and self.stats.repeats

    @property
    def applied(self) -> StaticIndices:
        return self.static  # the planner picks the form of their inverse

    def result(self, x: Array) -> Shape:
        shape, size, length = list(x.shape), self.static.size, self.static.length
        if self.inverse:
            rules.check_axis(shape, self.axis, length, "the map has {} indices", "y")
        else:
            rules.check_axis(shape, self.axis, size, "the map has size {}")
        if self.sums:
            number_type(x.dtype, "y", _SUM)
        shape[self.axis] = size if self.inverse else length
        return tuple(shape)

    def lower(self, dtypes: Dtypes, x: Layout, y: Layout) -> Task:
        stats = self.stats.inverted(self.static.size) if self.inverse else self.stats
        lookup = Lookup(self.axis % len(x.shape), inverse=self.inverse, stats=stats)
        lookup = lookup._replace(is_compiled_in=self.static.is_constant)
        return Task(x, y, lookup, summing(dtypes["x"], _SUM, x, y) if self.sums else IDENTITY)

    def reference(self, library: Primitives, x: Any) -> Any:
        axis = self.axis % x.ndim
        if self.sums:
            return library.add_at(x, self.static.indices, self.static.size, axis)
        static = self.static.inverse if self.inverse else self.static
        return (library.take if self.selected else library.take_or_fill)(x, static.indices, axis)
