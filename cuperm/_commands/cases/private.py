"""The cases of operations that only `accelerate` and a sharded axis apply.

These operations run only where kernels do. On the CPU path, each case is its nearest public call.
"""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, fields
from math import prod
from typing import Any

import numpy as np
import torch

from cuperm._backends import backend_for
from cuperm._commands.cases import ChainCase
from cuperm._commands.cases.arena import Dtype, Placed, Shape, place
from cuperm._commands.cases.case import Case
from cuperm._commands.cases.reductions import Array, rounded, widened
from cuperm._commands.cases.scatters import ScatterCase
from cuperm._ops.compiled import FusedSum, SharedSort
from cuperm._ops.copy import Flip, Roll
from cuperm._ops.op import Op
from cuperm._ops.scatter import CopySlices
from cuperm._task import SORTED_TERM_BYTES, Presorted


def _fields_of(kind: Any, case: Case) -> dict[str, Any]:
    return {each.name: getattr(case, each.name) for each in fields(kind)}


@dataclass(frozen=True)
class FlipCase(Case):
    """A flip of some axes, or a roll of them if there are `shifts`. No `out` overlaps x."""

    axes: tuple[int, ...]
    shifts: Shape = ()

    def call(self, device: str) -> Callable[..., Any]:
        return lambda x, out=None: backend_for(x).apply(self.op(), x, (), out)

    def op(self) -> Op:
        return Roll(self.axes, self.shifts) if self.shifts else Flip(self.axes)

    def on_cpu_path(self) -> Case:
        rolls = tuple(("roll", *each) for each in zip(self.axes, self.shifts, strict=False))
        flips = tuple(("flip", axis) for axis in self.axes)
        return ChainCase(steps=rolls or flips, **_fields_of(Case, self))

    def reference(self, x: Array, *_: Any) -> Array:
        return np.roll(x, self.shifts, self.axes) if self.shifts else np.flip(x, self.axes)


@dataclass(frozen=True)
class _PrivateScatterCase(ScatterCase):
    def is_torch_only(self) -> bool:
        return True

    def call(self, device: str) -> Callable[..., Any]:
        return lambda x, *operands, out=None: backend_for(x).apply(self.op(), x, operands, out)

    def on_cpu_path(self) -> Case:
        return ScatterCase(**_fields_of(ScatterCase, self)).on_cpu_path()


@dataclass(frozen=True)
class CopySlicesCase(_PrivateScatterCase):
    """An update with `reduce="last"`, by indices that do not repeat."""

    def op(self) -> Op:
        return CopySlices(self.axis, False, self._readings(), (), "last", self.size)


@dataclass(frozen=True)
class FusedSumCase(_PrivateScatterCase):
    """A sum by 1-D indices, with the casts that a compiled graph has around it."""

    _: KW_ONLY
    result_dtype: str = "float32"
    rounds_terms: bool = False  # to the result's dtype
    presorted: Presorted | None = None

    def output(self) -> tuple[Shape, Dtype]:
        return self.result_shape(), self.result_dtype

    def call(self, device: str) -> Callable[..., Any]:
        def fused_sum(x: Any, *operands: Any, out: Any = None) -> Any:
            indices, source, weights = self._named(operands)
            apply, given = backend_for(x).apply, [indices, source, weights, None]
            if self.weights:
                given[2] = weights.view(self._weights_shape)
            if self.presorted:
                count = 1 + (self.presorted == "sources")
                sizes = self.size, self.shape[self.axis]
                sort = SharedSort(self._readings()[:count], sizes[:count], torch.uint8)
                given[3] = apply(sort, indices, (source,)[: count - 1], None)
            return apply(self.op(), x, tuple([a for a in given if a is not None]), out)

        return fused_sum

    @property
    def _weights_shape(self) -> Shape:
        """They have the rank of the terms."""
        return *[1] * self.axis, *self.index_shape, *[1] * (len(self.shape) - self.axis - 1)

    def op(self) -> Op:
        extras = ("weights",) * bool(self.weights) + ("sorted",) * bool(self.presorted)
        how = getattr(torch, self.result_dtype), self.rounds_terms, self.presorted, self.into
        return FusedSum(self.axis, False, self._readings(), extras, self.size, *how)

    def arrays(self, op: Op) -> dict[str, Placed]:
        x, *operands = self.arena.inputs
        indices, source, weights = self._named((*operands,))
        if weights:
            weights = weights._replace(layout=weights.layout.reshaped(self._weights_shape))
        table = place((prod(self.index_shape), SORTED_TERM_BYTES), "uint8", "dense", start=0)
        named = dict(x=x, indices=indices, source=source, weights=weights, sorted=table)
        return {n: named[n] for n in ("x", *(o.name for o in op.operands))} | {"y": self.arena.y}

    def _reduced(self, numbers: Array, counts: Array, own: Array | None) -> Array:
        if self.rounds_terms:
            numbers = widened(rounded(numbers, self.result_dtype), self.result_dtype)
        return super()._reduced(numbers, counts, own)
