"""Operations that only the derivatives of a scatter need."""

from typing import Any, ClassVar

from cuperm._layout import Layout
from cuperm._ops import rules, scatter_reference
from cuperm._ops.device import check_sortable
from cuperm._ops.epilogue import check_aligned, number_type
from cuperm._ops.extents import must_be_alike
from cuperm._ops.indexed import Geometry, Indexed, Shapes
from cuperm._ops.op import Array, Caller, Dtypes, Op, Operands, Primitives, Reading, Shape
from cuperm._task import ProductsTask, WinnersTask


class _Products(Indexed):
    """x is the target. Any operand "values" is the origin."""

    terms_name = "values"

    def geometry(self, shapes: Shapes) -> Geometry:
        if "values" not in shapes:
            return self.from_target(shapes["x"], shapes)
        x = shapes["x"]
        found = self.from_origin(shapes["values"], x[self.axis_within(len(x))], shapes)
        if not must_be_alike(x, found.target):
            raise ValueError(f"x has shape {x}; it must have the scatter's, {found.target}")
        return found

    def result(self, x: Array, *operands: Any) -> Shape:
        arrays = self.named(x, operands)
        if "weights" in arrays:
            self.check_weights(x, arrays["weights"])
        else:
            self.check_weight_dtype(x, self.dtype)
        if "values" in arrays:
            rules.check_like(x, tuple(arrays["values"].shape), arrays["values"], "values")
        return self.shape_in(self.measured(x, operands))

    def lower(self, dtypes: Dtypes, **layouts: Layout) -> ProductsTask:
        check_aligned("the backward pass of a scatter", *layouts.values())
        found = self.geometry({name: each.shape for name, each in layouts.items()})
        frame, weights, values = self.framed(found), layouts.get("weights"), layouts.get("values")
        indices, source = self.on_device(dtypes, layouts, frame.indices)
        return ProductsTask(
            layouts["x"].reshaped(frame.x),
            layouts["y"].reshaped(frame.y if weights else frame.indices),
            frame.axis,
            indices,
            number_type(dtypes["x"], "x", "scatter"),
            number_type(dtypes.get("weights", self.dtype), "weights", "scatter"),
            weights and weights.reshaped(frame.indices),
            values and values.reshaped(self.framed_origin(found, frame)),
            source,
        )


class WeightedTake(_Products):
    """The take of x, times the weights."""

    slots: ClassVar[tuple[str, ...]] = ("indices", "weights")

    def shape_in(self, geometry: Geometry) -> Shape:
        return geometry.terms

    def reference(self, library: Primitives, x: Any, *operands: Any) -> Any:
        found, arrays = self.flattened(x, operands)
        y = scatter_reference.weighted_take(library, found.axis, self.readings[0], arrays)
        return y.reshape(found.terms)


class Dots(_Products):
    """For each index, the dot product of its slice of x and its term."""

    slots = ("indices", "source", "values")

    def __init__(
        self,
        axis: int | None,
        along: bool,
        readings: tuple[Reading, ...],
        extras: tuple[str, ...],
        dtype: Any,
    ) -> None:
        super().__init__(axis, along, readings, extras)
        self.dtype, self.own = dtype, (dtype,)

    def shape_in(self, geometry: Geometry) -> Shape:
        return geometry.indices

    def reference(self, library: Primitives, x: Any, *operands: Any) -> Any:
        found, arrays = self.flattened(x, operands)
        target, arrays["x"] = arrays["x"], arrays["values"]
        size = found.target[found.axis]
        terms = scatter_reference.Terms(library, found.axis, size, self.readings, arrays)
        dots = scatter_reference.dots(terms, target)
        return library.cast(dots, self.dtype).reshape(found.indices)


class WeightedTakeAndDots(WeightedTake):
    """Both gradients of a weighted scatter without a source, from one read of x."""

    slots = ("indices", "weights", "values")

    def side_outputs(self, x: Array, *operands: Any) -> dict[str, Array]:
        return {"dots": operands[1]}

    def separately(self, call: Caller, x: Any, operands: Operands) -> tuple[Any, ...]:
        (indices, weights, values), how = operands, (self.axis, self.along, self.readings)
        return (
            call(WeightedTake(*how, ("weights",)), x, (indices, weights)),
            call(Dots(*how, ("values",), weights.dtype), x, (indices, values)),
        )


class Winners(Indexed):
    """The position that each index wins under reduce="last", or else `size`.

    x is the indices, which are separate along all axes but `axis`. `dtype` is the library's int64.
    """

    slots = ("source",)
    indexed = ("x", "source")

    def __init__(
        self,
        axis: int,
        along: bool,
        readings: tuple[Reading, ...],
        extras: tuple[str, ...],
        size: int,
        source_size: int,
        dtype: Any,
    ) -> None:
        super().__init__(axis, along, readings, extras)
        self.names, self.operands = self.names[1:], self.operands[1:]
        self.extents, self.dtype, self.own = (size, source_size), dtype, (size, source_size, dtype)

    def resized(self, extents: Shape) -> Op:
        return Winners(self.axis, self.along, self.readings, (), extents[0], extents[1], self.dtype)

    def lengths(self, x: Array, *operands: Any) -> tuple[int, ...]:
        return self.extents[: len(self.readings)]

    def geometry(self, shapes: Shapes) -> Geometry:
        x, axis = shapes["x"], self.axis_within(len(shapes["x"]))
        target = (*x[:axis], self.extents[0], *x[axis + 1 :])
        return self.from_target(target, {**shapes, "indices": x})

    def shape_in(self, geometry: Geometry) -> Shape:
        return geometry.indices

    def result(self, x: Array, *operands: Any) -> Shape:
        return self.measured(x, operands).indices

    def lower(self, dtypes: Dtypes, **layouts: Layout) -> WinnersTask:
        y, (size, source_size) = layouts["y"], self.extents
        axis = self.axis_within(len(y.shape))
        if size:
            check_sortable(y.shape[axis], size, "scatter")
        indices, source = self.on_device(dtypes, layouts, y.shape)
        return WinnersTask(y, axis, indices, size, source, source_size)

    def reference(self, library: Primitives, x: Any, *operands: Any) -> Any:
        axis, lengths = self.axis_within(x.ndim), self.lengths(x)
        targets, _ = scatter_reference.positions(library, self.readings, lengths, x, *operands)
        return scatter_reference.winners(library, targets, axis, lengths[0])
