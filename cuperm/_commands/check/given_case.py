"""A checked call whose indices lie in the arena too."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from math import prod
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

import cuperm
from cuperm._backends import backend_for
from cuperm._commands.check.case import Arena, Case
from cuperm._commands.indices import taken_of
from cuperm._functions import Check
from cuperm._ops.device import DeviceIndexed, DevicePermute, Frame, Take, TakeAdjoint


@dataclass(frozen=True)
class GivenCase(Case):
    """`z` is the indices' view, and `take` the kind that a take's are. An `adjoint` is the backward
    pass of a take from an x of `shape`."""

    function: Literal["permute", "inverse", "take", "take_along_axis"] = "permute"
    given: tuple[int, ...] = ()  # the indices' shape
    entry: str = "int64"  # and dtype
    pad: int | None = None
    check: Check = False  # without it, some of a take's indices are out of range

    def __str__(self) -> str:
        kind = self.perm if self._permutes else f"{self.take or 'random'}, pad {self.pad}"
        checked = {False: "", True: ", checked", "assert": ", asserted"}[self.check]
        indices = f"{self.given} of {self.entry}, {self.z}, {kind}{checked}"
        operation = f"{self.function}{' adjoint' * self.adjoint} on axis {self.axis}"
        return f"{self._arrays()}, {operation} by {indices}"

    @property
    def _permutes(self) -> bool:
        return self.function in ("permute", "inverse")

    @property
    def is_torch_only(self) -> bool:
        return self.adjoint

    @property
    def dtypes(self) -> tuple[str | None, ...]:
        return self.dtype, self.entry

    def op(self) -> DeviceIndexed:
        if self._permutes:
            return DevicePermute(self.axis, self.function == "inverse", self.check)
        settings = self.axis, self.function == "take_along_axis", self.pad
        if self.adjoint:
            return TakeAdjoint(*settings, self.shape)
        return Take(*settings, self.check)

    def call(self, device: str) -> Callable[..., Any]:
        if self.adjoint:  # which autograd would allow for floats alone
            return lambda y, indices: backend_for(y).apply(self.op(), y, (indices,), None)
        if self._permutes:
            inverse = self.function == "inverse"
            return partial(cuperm.permute, axis=self.axis, inverse=inverse, check=self.check)
        function = getattr(cuperm, self.function)
        return partial(function, axis=self.axis, pad_index=self.pad, check=self.check)

    @cached_property
    def frame(self) -> Frame:
        """Of the forward call."""
        op = self.op()
        return (op.take if isinstance(op, TakeAdjoint) else op).frame(self.shape, self.given)

    @cached_property
    def arena(self) -> Arena:
        shapes = (self.shape, self.frame.result)
        (x,), y, end = self._placed(*(shapes[::-1] if self.adjoint else shapes))
        z, end = self._place(self.z, self.given, end, np.dtype(self.entry).itemsize)
        return Arena((x, z), y, end)

    def _result(self, x: NDArray[Any], *others: NDArray[Any]) -> NDArray[Any]:
        frame, indices = self.frame, others[0].view(self.entry)
        indices[...] = self._drawn()
        axis, size = frame.axis, frame.x[frame.axis]
        is_place = (indices >= -size) & (indices < size) & (indices != self.pad)
        places = np.where(is_place, indices.astype(np.int64) % max(size, 1), size)
        places = places.reshape(frame.indices)
        if self.function == "inverse":
            places = places.argsort(axis)
        # A spare place holds the zero, or takes what is dropped.
        spare = np.zeros((*frame.x[:axis], size + 1, *frame.x[axis + 1 :]), x.dtype)
        each = np.indices(spare.shape, sparse=True)
        at, real = (*each[:axis], places, *each[axis + 1 :]), (*[slice(None)] * axis, slice(size))
        if not self.adjoint:
            spare[real] = x.reshape(frame.x)
            return spare[at].reshape(frame.result)
        totals, terms = self._summable(x, spare.shape)
        np.add.at(totals, at, terms.reshape(frame.y))
        return totals[real].astype(terms.dtype).view(x.dtype).reshape(self.shape)

    def _drawn(self) -> NDArray[Any]:
        random, size, limits = self._random(), self.shape[self.axis], np.iinfo(self.entry)
        if self._permutes and prod(self.given) == size:
            drawn = self.indices().reshape(self.given)
        elif self._permutes:
            drawn = random.random(self.given).argsort(self.axis)
        else:
            kind = f"{self.take or 'random'} {prod(self.given)}"
            drawn = np.resize(taken_of(kind, min(size, limits.max), random), self.given)
        if -size >= limits.min:
            drawn = np.where(random.random(self.given) < 0.1, drawn - size, drawn)
        drawn = np.asarray(drawn).astype(self.entry)
        if self.pad is not None:
            drawn[random.random(self.given) < 0.1] = self.pad
        if not (self._permutes or self.check):
            wild = [n for n in (size, -size - 1, 2**32, -(2**32)) if limits.min <= n <= limits.max]
            wild_ones = random.choice(
                np.array([*wild, limits.min, limits.max], self.entry), self.given
            )
            drawn = np.where(random.random(self.given) < 0.05, wild_ones, drawn)
        return drawn
