"""Operations that write by device indices."""

from collections.abc import Sequence
from math import prod
from typing import Any, ClassVar, get_args

from cuperm._indices.validation import MAX_LENGTH
from cuperm._layout import Layout
from cuperm._ops import rules, scatter_reference
from cuperm._ops.device import Take, check_sortable
from cuperm._ops.epilogue import check_aligned, dtype_name, number_type
from cuperm._ops.indexed import FLOATS, Geometry, Indexed, Shapes
from cuperm._ops.op import Array, Dtypes, Op, Primitives, Reading, Shape
from cuperm._task import Number, Reduce, ScatterTask, Weights

_REDUCTIONS = get_args(Reduce)


class Scatter(Indexed):
    """Reduces terms into `size` positions. x is the origin, and the result is the target.

    With the operand "base", it is the functional form of `ScatterInto`. That form has no task: its
    torch operator updates a copy of the base.
    """

    slots: ClassVar[tuple[str, ...]] = ("indices", "source", "weights", "base")
    input_name, terms_name = "values", "x"

    def __init__(
        self,
        axis: int | None,
        along: bool,
        readings: tuple[Reading, ...],
        extras: tuple[str, ...],
        reduce: Any,
        size: int,
    ) -> None:
        super().__init__(axis, along, readings, extras)
        if reduce not in _REDUCTIONS:
            raise ValueError(
                f'reduce is {reduce!r:.60}; it must be "sum", "mean", "max", "min" or "last"'
            )
        if "weights" in extras and reduce not in ("sum", "mean"):
            raise ValueError(f'reduce is "{reduce}"; weights need "sum" or "mean"')
        if reduce == "mean" and (self.updates or "base" in extras):
            raise ValueError('reduce is "mean", which cannot update into; leave into out')
        self.reduce, self.size = self.own = reduce, size
        self.extents, self.widens = (size,), reduce != "last"
        self.is_linear = reduce == "sum" and not (extras or self.has_source or self.updates)

    @property
    def variant(self) -> object:
        return self.reduce

    def resized(self, extents: Shape) -> Op:
        return type(self)(self.axis, self.along, self.readings, self.extras, self.reduce, *extents)

    def geometry(self, shapes: Shapes) -> Geometry:
        return self.from_origin(shapes["x"], self.size, shapes)

    def shape_in(self, geometry: Geometry) -> Shape:
        return geometry.target

    def result(self, x: Array, *operands: Any) -> Shape:
        arrays, shape = self.named(x, operands), self.measured(x, operands).target
        if "weights" in arrays:
            self.check_weights(x, arrays["weights"])
        if "base" in arrays:
            rules.check_like(x, shape, arrays["base"], "into")
        self._number(x.dtype)
        return shape

    def _number(self, dtype: object) -> Number:
        name, function = dtype_name(dtype), f'reduce="{self.reduce}"'
        if self.reduce == "last":
            return Number()
        if self.reduce in ("max", "min"):
            dtype = "uint8" if name == "bool" else dtype
            return number_type(dtype, "values", function, with_complex=False)
        if self.reduce == "mean" and name not in (*FLOATS, "complex64", "complex128"):
            raise TypeError(f"values has dtype {dtype}; {function} takes only floats")
        return number_type(dtype, "values", function)

    def lower(self, dtypes: Dtypes, **layouts: Layout) -> ScatterTask:
        assert "base" not in layouts
        found = self.geometry({name: each.shape for name, each in layouts.items()})
        frame, x, y = self.framed(found), layouts["x"], layouts["y"]
        if y.nbytes:
            count = found.indices[found.axis] if self.along else prod(found.indices)
            check_sortable(count, self.size, "scatter")
        if self.has_source and (length := found.origin[found.axis]) > MAX_LENGTH:
            raise ValueError(f"source cannot index an axis of {length:,}; it must be below 2^31")
        origin = self.framed_origin(found, frame)
        if self.widens:
            check_aligned(f'reduce="{self.reduce}"', *layouts.values())
        indices, source = self.on_device(dtypes, layouts, frame.indices)
        weights = gates = None
        if "weights" in layouts:
            number = number_type(dtypes["weights"], "weights", "scatter")
            weights = Weights(layouts["weights"].reshaped(frame.indices), number)
        if "x_gate" in layouts:
            gates = layouts["x_gate"].reshaped(origin), layouts["y_gate"].reshaped(frame.x)
        return ScatterTask(
            *(x.reshaped(origin), y.reshaped(frame.x), frame.axis, indices, self.reduce),
            *(self._number(dtypes["x"]), source, weights, gates, self.updates),
        )

    def reference(self, library: Primitives, x: Any, *operands: Any) -> Any:
        found, arrays = self.flattened(x, operands)
        terms = scatter_reference.Terms(library, found.axis, self.size, self.readings, arrays)
        return scatter_reference.scatter(terms, self.reduce, arrays.get("base"))

    def updating(self) -> "ScatterInto":
        """For an operation whose last operand is the base."""
        return ScatterInto(self.axis, self.along, self.readings, self.extras[:-1], *self.own)

    def adjoint(self, shape: Sequence[int]) -> Op:
        return Take(self.axis or 0, self.along, *self.readings[0].unchecked())


class ScatterInto(Scatter):
    """Updates `out`, whose own values take part."""

    slots = ("indices", "source", "weights")
    output_name, updates = "into", True

    def functional(self) -> Scatter:
        """Its last operand is the array to start from."""
        return Scatter(self.axis, self.along, self.readings, (*self.extras, "base"), *self.own)

    def update(self, library: Primitives, into: Any, x: Any, indices: Any, *others: Any) -> None:
        """The reference. It works on just the positions that the indices name."""
        positions = library.positions(indices, self.size, self.readings[0].pad)
        touched, renumbered = scatter_reference.compacted(library, positions)
        readings, extras = (Reading(pad=-1), *self.readings[1:]), (*self.extras, "base")
        op = Scatter(self.axis, self.along, readings, extras, self.reduce, len(touched))
        bits, at = library.raw(into), (*[slice(None)] * self.axis_within(into.ndim), touched)
        base = bits[at].view(into.dtype)
        bits[at] = library.raw(op.reference(library, x, renumbered, *others, base))


class CopySlices(ScatterInto):
    """`reduce="last"` for indices that do not repeat, so that no term needs to claim its target."""

    def lower(self, dtypes: Dtypes, **layouts: Layout) -> ScatterTask:
        return super().lower(dtypes, **layouts)._replace(are_distinct=True)


class GatedSum(Scatter):
    """A sum with a source, which has only the terms whose "x_gate" ties with their "y_gate".

    It carries the derivatives of a maximum or minimum, whose input and result are the gates.
    """

    slots = ("indices", "source", "x_gate", "y_gate")

    def result(self, x: Array, *operands: Any) -> Shape:
        arrays, shape = self.named(x, operands), super().result(x, *operands)
        if self.reduce != "sum" or dtype_name(x.dtype) not in ("float32", "float64"):
            raise TypeError(f"gates need a sum of float32 or float64, and values has {x.dtype}")
        rules.check_like(x, tuple(x.shape), arrays["x_gate"], "x_gate")
        rules.check_like(x, shape, arrays["y_gate"], "y_gate")
        return shape
