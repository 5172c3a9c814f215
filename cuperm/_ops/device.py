"""Operations whose indices are an input on the device, and so may be new at each call."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cuperm._indices.device import check_in_range, check_permutations, native
from cuperm._indices.validation import MAX_LENGTH, on_host
from cuperm._layout import Layout
from cuperm._ops import rules
from cuperm._ops.epilogue import check_aligned, number_type
from cuperm._ops.extents import is_known, must_be_alike, must_broadcast
from cuperm._ops.op import (
    Array,
    Caller,
    Check,
    Dtypes,
    Op,
    Operand,
    Operands,
    Primitives,
    Reading,
    Shape,
)
from cuperm._task import AnyTask, Lookup, ScatterTask, Task

_SUM = "the backward pass of a take"


class Frame(NamedTuple):
    """A call's shapes, with axes of extent 1 added until all are as in `take_along_axis`."""

    x: Shape
    indices: Shape
    y: Shape
    axis: int
    result: Shape  # y's shape without the added axes


def _is_lone_index(value: Any) -> bool:
    """Dynamo cannot ask a dynamic int for its attributes."""
    return type(value) is not int and hasattr(value, "numel") and value.shape in ((), (1,))


def without_masked_pad(indices: Any, pad: int | None) -> Any:
    """A mask that hides only the pad says nothing new."""
    if not isinstance(indices, np.ma.MaskedArray):
        return indices
    return indices.data if (indices.data[indices.mask] == pad).all() else indices


def check_sortable(count: int, size: int, function: str) -> None:
    """A sort key holds a position and the number of an index."""
    if count > min(MAX_LENGTH, 2**62 // size):
        raise ValueError(f"{function} cannot sort {count:,} indices for one axis of {size:,}")


class DeviceIndexed(Op):
    operands = (Operand("indices", "indices", is_indices=True),)
    inverse = keeps_indices = False
    pad: int | None = None

    @abstractmethod
    def frame(self, x: Shape, indices: Shape) -> Frame:
        """Raises if the shapes do not suit the operation."""

    @abstractmethod
    def stacked(self, frame: Frame, count: int) -> Op:
        """The same operation for stacks of arrays that have a frame's shapes."""

    def check_on_host(self, x: Sequence[int], indices: NDArray[Any]) -> None:
        """Raises for the first index that is invalid."""

    def through_host(self, x: Array, indices: object) -> Operands:
        values = on_host(self.as_meant(indices), self.operands[0].argument)
        self.frame(tuple(x.shape), values.shape)
        if self.check:
            self.check_on_host(x.shape, values)
        return (native(values),)

    def result(self, x: Array, indices: Array) -> Shape:
        return self.frame(tuple(x.shape), tuple(indices.shape)).result

    def lower(self, dtypes: Dtypes, x: Layout, indices: Layout, y: Layout) -> AnyTask:
        check_aligned("reading the indices", indices)
        frame = self.frame(x.shape, indices.shape)
        indices, (reading,) = indices.reshaped(frame.indices), self.readings
        on_device = reading.on_device(indices, dtypes["indices"], self.permutes)
        on_device = on_device._replace(keeps=self.keeps_indices)
        lookup = Lookup(frame.axis, device_indices=on_device, inverse=self.inverse)
        return Task(x.reshaped(frame.x), y.reshaped(frame.y), lookup)

    def batched(self, call: Caller, count: int, x: Any, indices: Any) -> Any:
        frame = self.frame(tuple(x.shape[1:]), tuple(indices.shape[1:]))
        x = x.reshape(x.shape[0], *frame.x)
        if self.permutes or self.sums:  # a take broadcasts x itself, and so sums its gradient
            x = x.expand(count, *frame.x)
        indices = indices.reshape(indices.shape[0], *frame.indices)
        return call(self.stacked(frame, count), x, (indices,)).reshape(count, *frame.result)


class DevicePermute(DeviceIndexed):
    """Permutes all rows by one permutation, or each row by its own."""

    operands = (Operand("indices", "perm", is_indices=True),)
    permutes = True

    def __init__(self, axis: int, inverse: bool, check: Check = False) -> None:
        self.axis, self.inverse = self.settings = axis, inverse
        self.check, self.readings = check, (Reading(None, check),)

    def with_readings(self, readings: tuple[Reading, ...]) -> Op:
        return DevicePermute(self.axis, self.inverse, readings[0].check)

    def frame(self, x: Shape, indices: Shape) -> Frame:
        axis = rules.axis_within(len(x), self.axis)
        if len(indices) == 1:
            rules.check_axis(x, self.axis, indices[0])
            return Frame(x, (1,) * axis + indices + (1,) * (len(x) - axis - 1), x, axis, x)
        if len(indices) != len(x):
            raise ValueError(
                f"perm has shape {indices}; it must have one dimension, or to permute each "
                f"row by itself, the {len(x)} of x"
            )
        rules.check_axis(x, self.axis, indices[axis])
        if not all(map(must_broadcast, indices, x)):
            raise ValueError(f"perm has shape {indices}, which does not broadcast to x's, {x}")
        return Frame(x, indices, x, axis, x)

    def stacked(self, frame: Frame, count: int) -> Op:
        return DevicePermute(frame.axis + 1, self.inverse, self.check)

    def batched(self, call: Caller, count: int, x: Any, indices: Any) -> Any:
        if indices.ndim != 2 or not is_known(indices.shape[0] == 1):
            return super().batched(call, count, x, indices)
        axis = rules.axis_within(x.ndim - 1, self.axis) + 1
        return call(DevicePermute(axis, self.inverse, self.check), x, (indices[0],))

    def as_meant(self, indices: Any) -> Any:
        # A list of tensors, as from iterating over what nonzero gives, is one permutation.
        if isinstance(indices, (list, tuple)) and indices and _is_lone_index(indices[0]):
            return [each.reshape(()) if _is_lone_index(each) else each for each in indices]
        return indices

    def through_host(self, x: Array, indices: Any) -> Operands:
        (values,) = super().through_host(x, indices)
        if self.check and values.size and values.min() < 0:  # which ONNX's tracer would refuse
            values = values.astype(np.int64) % values.shape[self.axis if values.ndim > 1 else 0]
        return (values,)

    def in_bounds(self, library: Primitives, x: Any, indices: Any) -> Operands:
        return (library.positions(indices, x.shape[self.axis], None).clip(0, None),)

    def reference(self, library: Primitives, x: Any, positions: Any) -> Any:
        frame = self.frame(tuple(x.shape), tuple(positions.shape))
        if self.inverse:
            positions = library.inverted(positions, frame.axis if positions.ndim > 1 else 0)
        take = library.take if positions.ndim == 1 else library.take_along
        return take(x, positions, frame.axis)

    def adjoint(self, shape: Sequence[int]) -> Op:
        return DevicePermute(self.axis, not self.inverse)

    def side_outputs(self, x: Array, *operands: Any) -> dict[str, Array]:
        return {"kept_indices": operands[0]} if self.keeps_indices else {}

    def separately(self, call: Caller, x: Any, operands: Operands) -> tuple[Any, ...]:
        return call(self.with_readings(self.readings), x, operands), operands[0].clone()

    def copying(self, indices: Any) -> Op | None:
        """A shared permutation is copied, since it may change before the backward pass.

        Saving it instead would fail after any write, even DistributedDataParallel's broadcast of
        equal values.
        """
        return self._keeping if indices.ndim == 1 else None

    @cached_property
    def _keeping(self) -> Op:
        op = DevicePermute(self.axis, self.inverse, self.check)
        op.keeps_indices, op.calls = True, self.calls_for((*self.settings, "keeps"))
        return op

    def check_on_host(self, x: Sequence[int], indices: NDArray[Any]) -> None:
        try:
            check_permutations(indices, self.axis)
        except ValueError as error:
            if self.check != "buffer":
                raise
            raise ValueError(
                f"the buffer of this Permute holds no permutation: {error}. Something, such as a "
                "moving average, has overwritten it. Load a state_dict or call reset_parameters, "
                "and then keep the buffer out of the average, or use a Permutation"
            ) from None


class Take(DeviceIndexed):
    """As `numpy.take_along_axis` if `along`, otherwise as `numpy.take`."""

    def __init__(
        self,
        axis: int,
        along: bool,
        pad: int | None,
        check: Check = False,
        is_owned: bool = False,
        is_clean: bool = False,
        wraps: bool = True,
    ) -> None:
        self.axis, self.along, self.pad = self.settings = axis, along, pad
        self.check, self.readings = check, (Reading(pad, check, is_owned, is_clean, wraps),)

    def with_readings(self, readings: tuple[Reading, ...]) -> Op:
        return Take(self.axis, self.along, *readings[0])

    def frame(self, x: Shape, indices: Shape) -> Frame:
        axis = rules.axis_within(len(x), self.axis)
        before, after = x[:axis], x[axis + 1 :]
        if not self.along:
            positions = indices or (1,)
            return Frame(
                before + (1,) * (len(positions) - 1) + x[axis:],
                (1,) * axis + positions + (1,) * len(after),
                before + positions + after,
                axis + len(positions) - 1,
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

    def stacked(self, frame: Frame, count: int) -> Op:
        return Take(frame.axis + 1, True, self.pad, self.check)

    def as_meant(self, indices: Any) -> Any:
        return without_masked_pad(indices, self.pad)

    def reference(self, library: Primitives, x: Any, indices: Any) -> Any:
        axis, shape = self.axis % x.ndim, self.result(x, indices)
        indices = indices if self.along else indices.flatten()
        positions = library.positions(indices, x.shape[axis], self.pad)
        if self.along:
            return library.take_along_or_fill(x, positions, axis)
        return library.take_or_fill(x, positions, axis).reshape(shape)

    def adjoint(self, shape: Sequence[int]) -> Op:
        return TakeAdjoint(self.axis, self.along, self.pad, shape, *self.readings[0][2:])

    def check_on_host(self, x: Sequence[int], indices: NDArray[Any]) -> None:
        check_in_range(indices, x[self.axis], self.pad)


class TakeAdjoint(DeviceIndexed):
    """Adds each element of a take's result to the element of x that it came from.

    `shape` is the shape of that x.
    """

    sums = True

    def __init__(
        self, axis: int, along: bool, pad: int | None, shape: Sequence[int], *ownership: bool
    ) -> None:
        """`ownership` is the last members of a `Reading`."""
        self.take, self.pad = Take(axis, along, pad, False, *ownership), pad
        self.shape = self.extents = tuple(shape)
        self.settings, self.readings = (axis, along, pad, self.shape), self.take.readings

    @cached_property
    def calls(self) -> Any:
        return self.calls_for(self.take.settings)

    def with_readings(self, readings: tuple[Reading, ...]) -> Op:
        return TakeAdjoint(self.take.axis, self.take.along, self.pad, self.shape, *readings[0][2:])

    def lengths(self, x: Array, *operands: Any) -> tuple[int, ...]:
        return (self.shape[self.take.axis],)

    def frame(self, y: Shape, indices: Shape) -> Frame:
        taken = self.take.frame(self.shape, indices)
        if not must_be_alike(y, taken.result):
            raise ValueError(f"y has shape {y}; it must have the take's, {taken.result}")
        return Frame(taken.y, taken.indices, taken.x, taken.axis, self.shape)

    def stacked(self, frame: Frame, count: int) -> Op:
        return TakeAdjoint(frame.axis + 1, True, self.pad, (count, *frame.y))

    def resized(self, extents: Shape) -> Op:
        return self.take.adjoint(extents)

    def result(self, x: Array, indices: Array) -> Shape:
        number_type(x.dtype, "the gradient", _SUM)
        return super().result(x, indices)

    def lower(self, dtypes: Dtypes, x: Layout, indices: Layout, y: Layout) -> AnyTask:
        check_aligned(_SUM, x, y)
        task = super().lower(dtypes, x, indices, y)
        assert isinstance(task, Task) and task.lookup and task.lookup.device_indices
        axis, number = task.lookup.axis, number_type(dtypes["x"], "the gradient", _SUM)
        if y.nbytes:
            check_sortable(x.nbytes * task.y.shape[axis] // y.nbytes, task.y.shape[axis], _SUM)
        return ScatterTask(task.x, task.y, axis, task.lookup.device_indices, number=number)

    def reference(self, library: Any, y: Any, indices: Any) -> Any:
        frame = self.frame(tuple(y.shape), tuple(indices.shape))
        positions = library.positions(indices.reshape(frame.indices), frame.y[frame.axis], self.pad)
        totals = library.add_along(y.reshape(frame.x), positions, frame.y, frame.axis)
        return totals.reshape(self.shape)

    def adjoint(self, shape: Sequence[int]) -> Op:
        return self.take
