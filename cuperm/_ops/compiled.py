"""Operations that `accelerate` puts into compiled graphs. They run only where kernels do.

None of their indices is a pad. The exchange of a sharded axis also uses `FusedSum`, for its casts.
"""

from math import prod
from typing import Any

from cuperm._layout import Layout
from cuperm._ops.device import check_sortable
from cuperm._ops.epilogue import number_type
from cuperm._ops.indexed import Geometry, Shapes
from cuperm._ops.op import Array, Dtypes, Op, Operand, Reading, Shape
from cuperm._ops.scatter import Scatter
from cuperm._task import SORTED_TERM_BYTES, Cast, Presorted, ScatterTask, SortTask, Weights


class SharedSort(Op):
    """Sorts the indices x, and any source with them. `dtype` is the library's uint8."""

    indexed = ("x", "source")

    def __init__(self, readings: tuple[Reading, ...], extents: Shape, dtype: Any) -> None:
        """Both tuples have a member for the indices, and one for any source."""
        self.readings, self.extents, self.dtype = readings, extents, dtype
        self.operands = (Operand("source", "source", is_indices=True),) * (len(readings) - 1)

    def resized(self, extents: Shape) -> Op:
        return SharedSort(self.readings, extents, self.dtype)

    def result(self, x: Array, *operands: Any) -> Shape:
        return prod(x.shape), SORTED_TERM_BYTES

    def lower(self, dtypes: Dtypes, **layouts: Layout) -> SortTask:
        check_sortable(prod(layouts["x"].shape), self.extents[0] or 1, "scatter")
        each = zip(self.indexed, self.readings, self.extents, strict=False)
        found = [(r.on_device(layouts[name], dtypes[name]), size) for name, r, size in each]
        return SortTask(layouts["y"], *found[0], *found[1] if self.operands else ())


class FusedSum(Scatter):
    """A sum that may also take in the casts around it, and weights of any shape.

    The weights have the rank of the terms, and broadcast to them. `dtype` is the result's. The
    operand "sorted" is the result of a `SharedSort`.
    """

    def __init__(
        self,
        axis: int,
        along: bool,
        readings: tuple[Reading, ...],
        extras: tuple[str, ...],
        size: int,
        dtype: Any,
        rounds_terms: bool,
        presorted: Presorted | None,
        updates: bool,
    ) -> None:
        super().__init__(axis, along, readings, extras, "sum", size)
        self.dtype, self.updates = dtype, updates
        self.rounds_terms, self.presorted = rounds_terms, presorted
        self.own = size, dtype, rounds_terms, presorted, updates

    @property
    def variant(self) -> object:
        return self.own[1:]

    def resized(self, extents: Shape) -> Op:
        own: Any = *extents, *self.own[1:]
        return FusedSum(self.axis, self.along, self.readings, self.extras, *own)

    def geometry(self, shapes: Shapes) -> Geometry:
        return super().geometry({name: each for name, each in shapes.items() if name != "weights"})

    def lower(self, dtypes: Dtypes, **layouts: Layout) -> ScatterTask:
        weights = layouts.pop("weights", None)
        task = super().lower(dtypes, **layouts)._replace(presorted=self.presorted)
        if weights:
            number = number_type(dtypes["weights"], "weights", "scatter")
            task = task._replace(weights=Weights(weights, number))
        if self.rounds_terms or self.dtype != dtypes["x"]:
            number = number_type(self.dtype, "the result", "scatter")
            task = task._replace(cast=Cast(number, self.rounds_terms))
        return task
