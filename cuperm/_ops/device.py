"""Operations whose indices are their operand, and so may be new at each call."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cuperm._indices.device import check_orders, check_places
from cuperm._indices.validation import MAX_LENGTH, on_host
from cuperm._layout import Layout
from cuperm._ops import rules
from cuperm._ops.epilogue import check_aligned, number_type
from cuperm._ops.extents import is_known, must_be_alike, must_broadcast
from cuperm._ops.op import Array, Dtypes, Op, Primitives
from cuperm._ops.static import AlongAxis
from cuperm._task import DeviceIndices, Epilogue, Lookup, Task

Shape = tuple[int, ...]

_SUM = "the backward pass of a take"


class Frame(NamedTuple):
    """A call's shapes, with axes of extent 1 added until all are as in `take_along_axis`."""

    x: Shape
    indices: Shape
    y: Shape
    axis: int
    result: Shape  # y's own


def _is_lone_index(value: Any) -> bool:
    """Dynamo cannot ask a dynamic int for its attributes."""
    return type(value) is not int and hasattr(value, "numel") and value.shape in ((), (1,))


class DeviceIndexed(Op):
    operand = "indices"
    name: ClassVar[str] = "indices"  # of that argument
    permutes: ClassVar[bool] = False
    checks: ClassVar[bool] = False  # the host waits until the device has checked the indices
    asserts: ClassVar[bool] = False  # the device checks them, and the host does not wait
    inverse = False
    pad: int | None = None

    @abstractmethod
    def frame(self, x: Shape, indices: Shape) -> Frame:
        """Raises if the shapes do not suit it."""

    @abstractmethod
    def stacked(self, frame: Frame, count: int) -> "DeviceIndexed":
        """The same for stacks of arrays in a frame's shapes."""

    def check(self, x: Sequence[int], indices: NDArray[Any]) -> None:
        """Raises for the first index that is wrong."""

    @property
    def validates(self) -> bool:
        return self.checks or self.asserts

    @cached_property
    def unchecked(self) -> "DeviceIndexed":
        return (
            (DevicePermute if self.permutes else Take)(*self.settings) if self.validates else self
        )

    def as_meant(self, indices: Any) -> Any:
        """Indices in any form, nested as deep as they count."""
        return indices

    def through_host(self, x: Array, indices: object) -> NDArray[Any]:
        """Indices from anywhere as a NumPy array, which is checked. `unchecked` takes them."""
        values = on_host(self.as_meant(indices), self.name)
        self.frame(tuple(x.shape), values.shape)
        if self.validates:
            self.check(x.shape, values)
        if values.dtype.hasobject:  # Python's integers, of which some exceed 64 bits
            return np.asarray(values.clip(-(2**63), 2**63 - 1), np.int64)
        return values.astype(name := f"{values.dtype.kind}{values.itemsize}", copy=False).view(name)

    def result(self, x: Array, indices: Array) -> Shape:
        return self.frame(tuple(x.shape), tuple(indices.shape)).result

    def lower(self, x: Layout, indices: Layout, y: Layout, dtypes: Dtypes, /) -> Task:
        check_aligned("reading the indices", indices)
        frame, is_signed = self.frame(x.shape, indices.shape), "uint" not in str(dtypes.operand)
        facts = (is_signed, self.permutes, self.pad, self.checks, self.asserts, self.keeps)
        given = DeviceIndices(indices.reshaped(frame.indices), *facts)
        lookup = Lookup(frame.axis, given=given, inverse=self.inverse)
        return Task(x.reshaped(frame.x), y.reshaped(frame.y), lookup)

    def batched(self, rank: int) -> Op:
        raise NotImplementedError("its indices get a leading axis too; see `stacked`")


class DevicePermute(AlongAxis, DeviceIndexed):
    """Permutes all rows by one order, or each by its own."""

    name, permutes = "perm", True

    def frame(self, x: Shape, indices: Shape) -> Frame:
        axis = rules.axis_within(len(x), self.axis)
        if len(indices) == 1:
            rules.check_axis(x, self.axis, indices[0])
            return Frame(x, (1,) * axis + indices + (1,) * (len(x) - axis - 1), x, axis, x)
        if len(indices) != len(x):
            raise ValueError(
                f"perm has shape {indices}; it must have one dimension, or for an order in each "
                f"row, the {len(x)} of x"
            )
        rules.check_axis(x, self.axis, indices[axis])
        if not all(map(must_broadcast, indices, x)):
            raise ValueError(f"perm has shape {indices}, which does not broadcast to x's, {x}")
        return Frame(x, indices, x, axis, x)

    def stacked(self, frame: Frame, count: int) -> DeviceIndexed:
        return type(self)(frame.axis + 1, self.inverse)

    def as_meant(self, indices: Any) -> Any:
        # A list of tensors, as from iterating over what nonzero gives, is one order.
        if isinstance(indices, (list, tuple)) and indices and _is_lone_index(indices[0]):
            return [each.reshape(()) if _is_lone_index(each) else each for each in indices]
        return indices

    def through_host(self, x: Array, indices: Any) -> NDArray[Any]:
        values = super().through_host(x, indices)
        if self.validates and values.size and values.min() < 0:  # which ONNX's tracer would refuse
            values = values.astype(np.int64) % values.shape[self.axis if values.ndim > 1 else 0]
        return values

    def in_bounds(self, library: Primitives, x: Any, indices: Any) -> Any:
        """What `reference` needs, unless it is only traced for ONNX."""
        return library.places(indices, x.shape[self.axis], None).clip(0, None)

    def reference(self, library: Primitives, x: Any, places: Any) -> Any:
        frame = self.frame(tuple(x.shape), tuple(places.shape))
        if self.inverse:
            places = library.inverted(places, frame.axis if places.ndim > 1 else 0)
        return (library.take if places.ndim == 1 else library.take_along)(x, places, frame.axis)

    def adjoint(self, shape: Sequence[int]) -> Op:
        return DevicePermute(self.axis, not self.inverse)

    def check(self, x: Sequence[int], indices: NDArray[Any]) -> None:
        check_orders(indices, self.axis)

    @cached_property
    def keeping(self) -> "DevicePermute":
        """The same, but it also copies its indices."""
        op = type(self)(*self.settings)
        op.keeps, op.caches = True, self.caches_for((*self.settings, "keeps"))
        return op


class ByChecked(DevicePermute):
    checks = True


class ByAsserted(DevicePermute):
    asserts = True


class ByModule(ByAsserted):
    """The indices are the buffer of a `Permute`."""

    def check(self, x: Sequence[int], indices: NDArray[Any]) -> None:
        try:
            check_orders(indices, self.axis)
        except ValueError as error:
            raise ValueError(
                f"the buffer of this Permute holds no permutation: {error}. Something, such as a "
                "moving average, has overwritten it. Load a state_dict or call reset_parameters, "
                "and then keep the buffer out of the average, or use a Permutation"
            ) from None


class Take(DeviceIndexed):
    """As `numpy.take_along_axis` if `along`, otherwise as `numpy.take`."""

    def __init__(self, axis: int, along: bool, pad: int | None) -> None:
        self.axis, self.along, self.pad = self.settings = axis, along, pad

    def frame(self, x: Shape, indices: Shape) -> Frame:
        axis = rules.axis_within(len(x), self.axis)
        before, after = x[:axis], x[axis + 1 :]
        if not self.along:
            places = indices or (1,)
            return Frame(
                before + (1,) * (len(places) - 1) + x[axis:],
                (1,) * axis + places + (1,) * len(after),
                before + places + after,
                axis + len(places) - 1,
                before + indices + after,
            )
        if len(indices) != len(x):
            raise ValueError(
                f"indices has shape {indices}; take_along_axis needs the {len(x)} dimensions of x"
            )
        y = list(indices)
        for other, extent in enumerate(x):
            if other == axis or is_known(extent == 1):
                continue
            y[other] = extent
            if not must_broadcast(indices[other], extent):
                raise ValueError(
                    f"indices has shape {indices} and x has {x}, which do not broadcast on "
                    f"axis {other}"
                )
        return Frame(x, indices, tuple(y), axis, tuple(y))

    def stacked(self, frame: Frame, count: int) -> DeviceIndexed:
        return type(self)(frame.axis + 1, True, self.pad)

    def as_meant(self, indices: Any) -> Any:
        """A mask that hides only the pad says nothing new."""
        if (
            isinstance(indices, np.ma.MaskedArray)
            and (indices.data[indices.mask] == self.pad).all()
        ):
            return indices.data
        return indices

    def reference(self, library: Primitives, x: Any, indices: Any) -> Any:
        axis, shape = self.axis % x.ndim, self.result(x, indices)
        places = library.places(
            indices if self.along else indices.flatten(), x.shape[axis], self.pad
        )
        if self.along:
            return library.take_along_or_fill(x, places, axis)
        return library.take_or_fill(x, places, axis).reshape(shape)

    def adjoint(self, shape: Sequence[int]) -> Op:
        return TakeAdjoint(self.axis, self.along, self.pad, shape)

    def check(self, x: Sequence[int], indices: NDArray[Any]) -> None:
        check_places(indices, x[self.axis], self.pad)


class CheckedTake(Take):
    checks = True


class AssertedTake(Take):
    asserts = True


class TakeAdjoint(DeviceIndexed):
    """Adds each place of a take's result to the place of x that it came from. `shape` is x's."""

    sums = inverse = True
    shape: Shape

    def __init__(self, axis: int, along: bool, pad: int | None, shape: Sequence[int]) -> None:
        self.take, self.pad, self.shape = Take(axis, along, pad), pad, tuple(shape)
        self.settings = (axis, along, pad, self.shape)

    @cached_property
    def caches(self) -> Any:
        return self.caches_for(self.take.settings)  # the shape is in each call's key, as out's

    def frame(self, y: Shape, indices: Shape) -> Frame:
        taken = self.take.frame(self.shape, indices)
        if not must_be_alike(y, taken.result):
            raise ValueError(f"y has shape {y}; it must have the take's, {taken.result}")
        return Frame(taken.y, taken.indices, taken.x, taken.axis, self.shape)

    def stacked(self, frame: Frame, count: int) -> DeviceIndexed:
        return TakeAdjoint(frame.axis + 1, True, self.pad, (count, *frame.y))

    def into(self, shape: Shape) -> Op:
        return TakeAdjoint(self.take.axis, self.take.along, self.pad, shape)

    def result(self, y: Array, indices: Array) -> Shape:
        number_type(y.dtype, "the gradient", _SUM, with_complex=True)
        return super().result(y, indices)

    def lower(self, y: Layout, indices: Layout, x: Layout, dtypes: Dtypes, /) -> Task:
        check_aligned(_SUM, y, x)
        task = super().lower(y, indices, x, dtypes)
        assert task.lookup
        size = task.y.shape[task.lookup.axis]
        if x.nbytes and (places := y.nbytes * size // x.nbytes) > min(MAX_LENGTH, 2**62 // size):
            raise ValueError(f"{_SUM} cannot sort {places:,} indices for one axis of {size:,}")
        number = number_type(dtypes.x, "the gradient", _SUM, with_complex=True)
        return task._replace(epilogue=Epilogue(None, number))

    def reference(self, library: Any, y: Any, indices: Any) -> Any:
        frame = self.frame(tuple(y.shape), tuple(indices.shape))
        places = library.places(indices.reshape(frame.indices), frame.y[frame.axis], self.pad)
        return library.add_along(y.reshape(frame.x), places, frame.y, frame.axis).reshape(
            self.shape
        )

    def adjoint(self, shape: Sequence[int]) -> Op:
        return self.take


# By the argument `check`
PERMUTES: dict[bool | str, type[DevicePermute]] = {
    False: DevicePermute,
    True: ByChecked,
    "assert": ByAsserted,
}
TAKES: dict[bool | str, type[Take]] = {False: Take, True: CheckedTake, "assert": AssertedTake}
