"""The operations that the derivatives of one scatter are made of, by that scatter's indices."""

from typing import Any

import torch
from torch import Tensor

from cuperm._ops.device import Take
from cuperm._ops.op import Caller, Reading
from cuperm._ops.scatter import GatedSum, Scatter
from cuperm._ops.scatter_gradients import Dots, WeightedTake, WeightedTakeAndDots, Winners


class Edges:
    """Each index is an edge to a position of the target, from a term or from a source's position.

    `arrays`, `readings` and `lengths` have one member for the indices, and one for any source.
    `call` applies an operation so that it has derivatives in turn.
    """

    def __init__(
        self,
        call: Caller,
        axis: int,
        along: bool,
        arrays: tuple[Tensor, ...],
        readings: tuple[Reading, ...],
        lengths: tuple[int, ...],
    ) -> None:
        self.call, self.axis, self.along = call, axis, along
        self.arrays, self.readings, self.lengths = arrays, readings, lengths
        self.has_source = len(arrays) == 2

    def reversed(self) -> "Edges":
        backwards = self.arrays[::-1], self.readings[::-1], self.lengths[::-1]
        return Edges(self.call, self.axis, self.along, *backwards)

    def without_source(self) -> "Edges":
        first = self.arrays[:1], self.readings[:1], self.lengths[:1]
        return Edges(self.call, self.axis, self.along, *first)

    def scatter(self, x: Tensor, reduce: str = "sum", /, **extras: Tensor) -> Any:
        kind = GatedSum if "x_gate" in extras else Scatter
        op = kind(self.axis, self.along, self.readings, tuple(extras), reduce, self.lengths[0])
        return self.call(op, x, (*self.arrays, *extras.values()))

    def take(self, target: Tensor) -> Any:
        return self.call(Take(self.axis, self.along, *self.readings[0]), target, self.arrays[:1])

    def adjoint(self, target: Tensor, **extras: Tensor) -> Any:
        """The adjoint of the sum that has these weights or gates."""
        if "x_gate" in extras:
            extras = {"x_gate": extras["y_gate"], "y_gate": extras["x_gate"]}
        if self.has_source:
            return self.reversed().scatter(target, **extras)
        if not extras:
            return self.take(target)
        op = WeightedTake(self.axis, self.along, self.readings, ("weights",))
        return self.call(op, target, (*self.arrays, extras["weights"]))

    def dots(self, target: Tensor, values: Tensor, dtype: torch.dtype) -> Any:
        op = Dots(self.axis, self.along, self.readings, ("values",), dtype)
        return self.call(op, target, (*self.arrays, values))

    def adjoint_and_dots(self, target: Tensor, weights: Tensor, values: Tensor) -> Any:
        """Without a source, one pass gives both. They have no derivatives."""
        op = WeightedTakeAndDots(self.axis, self.along, self.readings, ("weights", "values"))
        return self.call(op, target, (*self.arrays, weights, values))

    def counts(self, target: Tensor) -> Any:
        """The number of terms at each position, in a shape that broadcasts to the target's."""
        shape, axis = list(self.arrays[0].shape), self.axis % target.ndim
        if self.has_source and self.along:
            shape[axis] = self.lengths[1]
        elif self.has_source:
            shape = [self.lengths[1]]
        ones = torch.ones((), dtype=torch.int32, device=target.device).expand(shape)
        if self.along:
            return self.scatter(ones)
        flat = Edges(self.call, 0, False, self.arrays, self.readings, self.lengths)
        return flat.scatter(ones).reshape(self.lengths[0], *[1] * (target.ndim - 1 - axis))

    def winners(self) -> Any:
        """The indices, with one that is out of range wherever a term is not its position's last."""
        sizes = self.lengths[0], self.lengths[1] if self.has_source else 0
        op = Winners(self.axis if self.along else 0, True, self.readings, (), *sizes, torch.int64)
        arrays = self.arrays if self.along else tuple([each.reshape(-1) for each in self.arrays])
        return self.call(op, arrays[0], arrays[1:]).reshape(self.arrays[0].shape)
