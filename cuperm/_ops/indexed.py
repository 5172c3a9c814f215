"""What a scatter and the operations of its derivatives share: indices, and perhaps a source."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from math import prod
from typing import Any, ClassVar, NamedTuple, Self

from cuperm._indices.device import check_in_range, native
from cuperm._indices.validation import on_host
from cuperm._layout import Layout
from cuperm._ops import rules
from cuperm._ops.device import Frame, Take, without_masked_pad
from cuperm._ops.epilogue import check_aligned, dtype_name
from cuperm._ops.extents import is_known, must_be_alike, must_broadcast
from cuperm._ops.op import Array, Caller, Check, Dtypes, Op, Operand, Operands, Reading, Shape
from cuperm._task import DeviceIndices

FLOATS = ("float16", "bfloat16", "float32", "float64")

_OPERANDS = {
    name: Operand(name, name, is_indices=name in ("indices", "source"))
    for name in ("indices", "source", "weights", "values", "x_gate", "y_gate", "base", "sorted")
}
_PER_INDEX = ("indices", "source", "weights")

Shapes = Mapping[str, Shape]  # by the names of the inputs


class Geometry(NamedTuple):
    """The shapes of one call. Each index names a position along `axis`, and has one term."""

    axis: int  # from the front
    indices: Shape
    target: Shape  # of the array whose positions the indices name
    terms: Shape  # of the take of that array
    origin: Shape  # of the array that holds the terms, or that a source takes them from


class Indexed(Op):
    """`axis` and `along` are as for the take of the target by the indices.

    There is one reading for the indices, and one more for any source. `extras` names the further
    operands. A source and any weights have the shape of the indices.
    """

    slots: ClassVar[tuple[str, ...]]  # all the operands that its torch operator has room for
    terms_name: ClassVar[str] = ""  # of any input that is the origin
    own: tuple[Any, ...] = ()  # the subclass's further arguments
    is_linear = False
    widens = True

    def __init__(
        self, axis: int | None, along: bool, readings: tuple[Reading, ...], extras: tuple[str, ...]
    ) -> None:
        self.axis, self.along, self.readings, self.extras = axis, along, readings, extras
        self.has_source = len(readings) == 2
        self.names = ("indices", "source", *extras) if self.has_source else ("indices", *extras)
        self.operands = tuple([_OPERANDS[name] for name in self.names])
        self.check = readings[0].check or readings[-1].check

    @abstractmethod
    def geometry(self, shapes: Shapes) -> Geometry:
        """Raises if the shapes do not suit the operation."""

    @abstractmethod
    def shape_in(self, geometry: Geometry) -> Shape:
        """The result's shape."""

    def named(self, x: Any, operands: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(("x", *self.names), (x, *operands), strict=True))

    def measured(self, x: Array, operands: Sequence[Array]) -> Geometry:
        return self.geometry({n: tuple(a.shape) for n, a in self.named(x, operands).items()})

    def from_origin(self, origin: Shape, size: int, shapes: Shapes) -> Geometry:
        indices = shapes["indices"]
        width = 1 if self.along or self.has_source else len(indices)  # the axes that `axis` becomes
        if len(origin) < width or (self.along and len(origin) != len(indices)):
            raise self._mismatch(origin, indices, "their dimensions do not match")
        axis = self.axis_within(len(origin) - width + 1)
        before, after = origin[:axis], origin[axis + width :]
        found = self.from_target((*before, size, *after), shapes)
        if self.has_source:
            return found._replace(origin=origin)
        if not must_be_alike(origin, found.terms):
            raise self._mismatch(origin, indices, f"on axis {axis}, it must have {found.terms}")
        return found

    def from_target(self, target: Shape, shapes: Shapes) -> Geometry:
        axis, indices = self.axis_within(len(target)), shapes["indices"]
        for name in _PER_INDEX[1:]:
            if name in shapes and not must_be_alike(shapes[name], indices):
                raise ValueError(
                    f"{name} has shape {shapes[name]}; it must have that of indices, {indices}"
                )
        if self.along and not (
            len(indices) == len(target)
            and all(a == axis or must_broadcast(indices[a], n) for a, n in enumerate(target))
        ):
            raise self._mismatch(shapes["x"], indices, "indices must broadcast to it")
        positions = indices[axis : axis + 1] if self.along else indices
        terms = (*target[:axis], *positions, *target[axis + 1 :])
        return Geometry(axis, indices, target, terms, terms)

    def axis_within(self, rank: int) -> int:
        if self.axis is None and rank != 1:
            raise ValueError(f"the result has {rank} axes; scatter needs an axis unless it has one")
        return rules.axis_within(rank, self.axis or 0)

    def _mismatch(self, x: Shape, indices: Shape, why: str) -> ValueError:
        return ValueError(f"{self.input_name} has shape {x} and indices has {indices}; {why}")

    def check_weight_dtype(self, x: Array, dtype: object) -> None:
        if dtype_name(x.dtype) not in FLOATS:
            raise TypeError(f"values has dtype {x.dtype}; with weights, it must hold real floats")
        if dtype != x.dtype and dtype_name(dtype) != "float32":
            raise TypeError(
                f"weights has dtype {dtype}; it must have that of values, {x.dtype}, or float32"
            )

    def check_weights(self, x: Array, weights: Array) -> None:
        self.check_weight_dtype(x, weights.dtype)
        rules.check_device(x, weights, "weights")

    def lengths(self, x: Array, *operands: Any) -> tuple[int, ...]:
        found = self.measured(x, operands)
        size = found.target[found.axis]
        return (size, found.origin[found.axis]) if self.has_source else (size,)

    def as_meant(self, indices: Any) -> Any:
        pads = [each.pad for each in self.readings if not each.is_owned]
        return without_masked_pad(indices, pads[0]) if pads else indices

    def through_host(self, x: Array, *operands: Any) -> Operands:
        return self.partly_through_host(x, operands, lambda _: False)[1]

    def partly_through_host(
        self, x: Array, operands: Operands, stays: Callable[[Any], bool]
    ) -> tuple[Op, Operands]:
        arrays, readings = dict(zip(self.names, operands, strict=True)), list(self.readings)
        moved = [name for name in self.indexed if name in arrays and not stays(arrays[name])]
        arrays |= {name: on_host(self.as_meant(arrays[name]), name) for name in moved}
        lengths = self.lengths(x, *arrays.values())
        for name in moved:
            pad, check, *_ = readings[at := self.indexed.index(name)]
            if check:
                check_in_range(arrays[name], lengths[at], pad, name)
            arrays[name], readings[at] = native(arrays[name]), Reading(pad)
        return self.with_readings(tuple(readings)), tuple(arrays.values())

    def with_readings(self, readings: tuple[Reading, ...]) -> "Indexed":
        return type(self)(self.axis, self.along, readings, self.extras, *self.own)

    @cached_property
    def calls(self) -> Any:
        return self.calls_for((self.axis, self.along, self.extras, self.variant))

    @property
    def variant(self) -> object:
        """What else decides its programs, besides its extents."""
        return self.dtype

    def arguments(self, operands: Operands, constant: str) -> tuple[Any, ...]:
        """If it checks, two flags at the end say which of the indices and the source."""
        given = dict(zip(self.names, operands, strict=True))
        first, second = self.readings[0], self.readings[1] if self.has_source else Reading()
        checks = (bool(first.check), bool(second.check)) if self.check else ()
        arrays = [given.get(name) for name in self.slots]
        return *arrays, self.axis, self.along, first.pad, second.pad, *self.own, *checks

    @classmethod
    def from_arguments(cls, arguments: Sequence[Any], check: Check) -> tuple[Self, Operands]:
        """The inverse of `arguments`."""
        given = {n: a for n, a in zip(cls.slots, arguments, strict=False) if a is not None}
        axis, along, pad, source_pad, *own = arguments[len(cls.slots) :]
        checks: list[Check] = [False, False]
        if check:
            own, checks = own[:-2], [check if is_checked else False for is_checked in own[-2:]]
        readings = Reading(pad, checks[0]), Reading(source_pad, checks[1])
        extras = tuple([name for name in given if name not in ("indices", "source")])
        op = cls(axis, along, readings[: 1 + ("source" in given)], extras, *own)
        return op, tuple(given.values())

    def framed(self, found: Geometry) -> Frame:
        """In the terms of the take: its x is the target, and its y holds the terms."""
        return Take(found.axis, self.along, None).frame(found.target, found.indices)

    def framed_origin(self, found: Geometry, frame: Frame) -> Shape:
        if not self.has_source:
            return frame.y
        return *frame.x[: frame.axis], found.origin[found.axis], *frame.x[frame.axis + 1 :]

    def on_device(
        self, dtypes: Dtypes, layouts: Mapping[str, Layout], shape: Shape
    ) -> tuple[DeviceIndices, DeviceIndices | None]:
        """The indices and the source."""
        found = []
        for name, reading in zip(self.indexed, self.readings, strict=False):
            check_aligned("reading the indices", layouts[name])
            found.append(reading.on_device(layouts[name].reshaped(shape), dtypes[name]))
        return found[0], found[1] if self.has_source else None

    def flat_shapes(self, found: Geometry, shapes: Shapes) -> dict[str, Shape]:
        """The inputs' shapes for the same operation with `along`, which has one axis of terms."""
        if self.along:
            return dict(shapes)
        before, after = found.target[: found.axis], found.target[found.axis + 1 :]
        count = prod(found.indices)
        per_index = (*[1] * len(before), count, *[1] * len(after))
        flat = {name: per_index if name in _PER_INDEX else shape for name, shape in shapes.items()}
        if self.terms_name in flat and not self.has_source:
            flat[self.terms_name] = (*before, count, *after)
        return flat

    def flattened(self, x: Any, operands: Sequence[Any]) -> tuple[Geometry, dict[str, Any]]:
        arrays = self.named(x, operands)
        found = self.geometry(shapes := {n: tuple(a.shape) for n, a in arrays.items()})
        flat = self.flat_shapes(found, shapes)
        return found, {name: array.reshape(flat[name]) for name, array in arrays.items()}

    def batched(self, call: Caller, count: int, x: Any, *operands: Any) -> Any:
        stacks = self.named(x, operands)
        found = self.geometry(shapes := {n: tuple(a.shape[1:]) for n, a in stacks.items()})
        # An operation with a dtype gives one number for each index, so its batch cannot share them.
        is_shared = self.dtype is None and all(
            is_known(stacks[name].shape[0] == 1) for name in _PER_INDEX if name in stacks
        )
        flat = []
        for name, shape in self.flat_shapes(found, shapes).items():
            stack = stacks[name].reshape(stacks[name].shape[0], *shape)
            flat.append(stack if is_shared and name in _PER_INDEX else stack.expand(count, *shape))
        op = type(self)(found.axis + 1, True, self.readings, self.extras, *self.own)
        return call(op, flat[0], tuple(flat[1:])).reshape(count, *self.shape_in(found))
