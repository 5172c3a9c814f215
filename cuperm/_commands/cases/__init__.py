"""The one description of a call to cuperm that `run`, `check`, `bench` and the tests share.

Each operation has a class here, in `scatters.py` or in `private.py`, which says how to call cuperm
and what NumPy makes of the same inputs. `case.Case` derives the rest: the layouts, the expected
bytes, and the kernels.
"""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import cached_property, partial
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

import cuperm
from cuperm import IndexMap, Permutation
from cuperm._backends import backend_for
from cuperm._commands.cases import chains
from cuperm._commands.cases.arena import Shape, with_extent
from cuperm._commands.cases.case import Case as Case
from cuperm._commands.cases.case import Operand, reading_of
from cuperm._commands.cases.indices import (
    as_given,
    index_map_of,
    permutation_of,
    positions_of,
    selection_of,
)
from cuperm._commands.cases.scatters import ScatterCase as ScatterCase
from cuperm._commands.cases.scatters import ScatterGradientCase as ScatterGradientCase
from cuperm._functions import Check
from cuperm._fuse.chain import Chain, ChainOp
from cuperm._fuse.examples import Examples
from cuperm._fuse.factoring import factored
from cuperm._fuse.rerouting import adjoint_route, route_for_strides
from cuperm._fuse.routes import forward_route
from cuperm._indices.statistics import FILL
from cuperm._ops.copy import Add, Transpose
from cuperm._ops.device import DevicePermute, Take
from cuperm._ops.op import Op
from cuperm.nn import Permute


@dataclass(frozen=True)
class PermutationCase(Case):
    """A static permutation of one axis, applied by a `Permutation`, `permute` or a `Permute`."""

    axis: int = -1
    indices: str | Permutation = "random"  # a kind; or "randperm", for `Permutation.random`
    _: KW_ONLY
    function: str = "Permutation"  # or "permute", "Permute.forward" or "Permute.inverse"
    specialize: bool = False

    def reordering(self) -> Permutation:
        if isinstance(self.indices, Permutation):
            return self.indices
        if self.indices == "randperm":
            return Permutation.random(self.shape[self.axis], self.seed)
        length = self.shape[self.axis % len(self.shape)]
        drawn = permutation_of(self.indices, length, self.random())
        return Permutation(drawn, specialize=self.specialize)

    def is_torch_only(self) -> bool:
        return self.function.startswith("Permute.")

    def call(self, device: str) -> Callable[..., Any]:
        p = self.reordering()
        match self.function:
            case "permute":
                return partial(cuperm.permute, perm=np.array(p), axis=self.axis)
            case "Permute.forward":
                return Permute(p, self.axis).to(device)
            case "Permute.inverse":
                return Permute(p.inverse, self.axis).to(device).inverse
        return partial(p, axis=self.axis)

    def op(self) -> Op:
        if self.function == "Permutation":
            return self.reordering()._ops.make(self.axis)
        is_inverse = self.function == "Permute.inverse"
        return DevicePermute(self.axis, is_inverse, "buffer" if self.is_torch_only() else False)

    def reference(self, x: NDArray[Any], *_: Any) -> NDArray[Any]:
        return x.take(self.reordering().indices, self.axis)


@dataclass(frozen=True)
class IndexMapCase(Case):
    """Static indices that drop, repeat or mask the elements of one axis."""

    axis: int
    indices: str | IndexMap  # a kind and a count, such as "masked sorted 100"
    _: KW_ONLY
    specialize: bool = False

    def reordering(self) -> IndexMap:
        if isinstance(self.indices, IndexMap):
            return self.indices
        return index_map_of(self.indices, self.shape[self.axis], self.random(), self.specialize)

    def result_shape(self) -> Shape:
        return with_extent(self.shape, self.axis, len(self.reordering()))

    def call(self, device: str) -> Callable[..., Any]:
        m = self.reordering()
        return partial(m.adjoint if self.adjoint else m, axis=self.axis)

    def op(self) -> Op:
        m = self.reordering()
        return (m._adjoints if self.adjoint else m._ops).make(self.axis)

    def reference(self, x: NDArray[Any], *_: Any) -> NDArray[Any]:
        m = self.reordering()
        positions = m.indices if m.mask is None else np.where(m.mask, m.indices, FILL)
        return _with_zeros(x, self.axis).take(positions, self.axis)


@dataclass(frozen=True)
class DeviceIndexCase(Case):
    """A call whose indices are an operand. The adjoint of a take is its backward pass."""

    axis: int
    function: str  # "permute", "inverse" (of permute), "take" or "take_along_axis"
    index_shape: Shape
    _: KW_ONLY
    indices: str = "random"  # a kind; but a permutation for each row is always random
    index_dtype: str = "int64"
    index_view: str = "dense"
    pad_index: int | None = None
    check: Check = False
    owned: bool = False  # The indices of a forward take are an `Indices`.

    @property
    def permutes(self) -> bool:
        return self.function in ("permute", "inverse")

    def operands(self) -> tuple[Operand, ...]:
        return (Operand(self.index_shape, self.index_dtype, self.index_view),)

    def is_torch_only(self) -> bool:
        return self.adjoint

    def result_shape(self) -> Shape:
        return self._forward_op().frame(self.shape, self.index_shape).result

    def call(self, device: str) -> Callable[..., Any]:
        if self.adjoint:  # Autograd would reach this operation only for floats.
            return lambda y, indices: backend_for(y).apply(self.op(), y, (indices,), None)
        if self.permutes:
            is_inverse = self.function == "inverse"
            return partial(cuperm.permute, axis=self.axis, inverse=is_inverse, check=self.check)
        function, size = getattr(cuperm, self.function), self.shape[self.axis]
        reading: dict[str, Any] = dict(pad_index=self.pad_index, check=self.check)
        if self.owned:
            return lambda x, indices, out=None: function(
                x, cuperm.Indices(indices, size, **reading), self.axis, out=out
            )
        return partial(function, axis=self.axis, **reading)

    def op(self) -> Op:
        return self._forward_op().adjoint(self.shape) if self.adjoint else self._forward_op()

    def _forward_op(self) -> DevicePermute | Take:
        if self.permutes:
            return DevicePermute(self.axis, self.function == "inverse", self.check)
        reading = reading_of(self.pad_index, self.check, self.owned and not self.adjoint)
        return Take(self.axis, self.function == "take_along_axis", *reading)

    def plain_indices(self, random: np.random.Generator) -> NDArray[np.int64]:
        """Draws indices that are all in range and count from the front."""
        size, count = self.shape[self.axis], prod(self.index_shape)
        if not self.permutes:
            size = min(size, np.iinfo(self.index_dtype).max)
            drawn = selection_of(f"{self.indices} {count}", size, random)
            return np.resize(drawn, self.index_shape)
        if count == size:
            return permutation_of(self.indices, size, random).reshape(self.index_shape)
        return random.random(self.index_shape).argsort(self.axis)

    def prepare(self, memory: NDArray[np.uint8]) -> None:
        random, size, dtype = self.random(), self.shape[self.axis], self.index_dtype
        plain, is_wild = self.plain_indices(random), not (self.permutes or self.check)
        indices = self.arena.inputs[1].within(memory).view(dtype)
        indices[...] = as_given(plain, size, dtype, self.pad_index, is_wild, random)

    def reference(self, x: NDArray[Any], *operands: Any) -> NDArray[Any]:
        indices = operands[0].view(self.index_dtype)
        positions = positions_of(indices, self.shape[self.axis], self.pad_index)
        if self.function == "inverse":
            positions = positions.argsort(self.axis % positions.ndim)
        if self.function == "take" or positions.ndim == 1:
            return _with_zeros(x, self.axis).take(positions, self.axis)
        return np.take_along_axis(_with_zeros(x, self.axis), positions, self.axis)


@dataclass(frozen=True)
class TransposeCase(Case):
    """A call of `transpose`, or of `copy` if the axes stay in order."""

    axes: tuple[int, ...]

    def result_shape(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.axes)

    def call(self, device: str) -> Callable[..., Any]:
        is_copy = self.axes == tuple(sorted(self.axes))
        return cuperm.copy if is_copy else partial(cuperm.transpose, axes=self.axes)

    def op(self) -> Op:
        return Transpose(self.axes)

    def reference(self, x: NDArray[Any], *_: Any) -> NDArray[Any]:
        return x.transpose(self.axes)


@dataclass(frozen=True)
class AddCase(Case):
    """A call of `add`, whose addend is an operand."""

    addend_view: str = "dense"

    def operands(self) -> tuple[Operand, ...]:
        return (Operand(self.shape, self.dtype, self.addend_view),)

    def call(self, device: str) -> Callable[..., Any]:
        return cuperm.add

    def op(self) -> Op:
        return Add()

    def prepare(self, memory: NDArray[np.uint8]) -> None:
        if "float" in str(self.dtype):
            memory &= 0xBF  # This rules out NaNs, whose bits a sum need not keep.

    def reference(self, x: NDArray[Any], *operands: Any) -> NDArray[Any]:
        total: NDArray[Any] = x.view(str(self.dtype)) + operands[0].view(self.dtype)
        return total.view(x.dtype)


@dataclass(frozen=True)
class ChainCase(Case):
    """A chain of moves that runs as one operation.

    Unless it is `fused`, it is factored on the host, which saves compiling each library's kernels.
    """

    steps: tuple[chains.Step, ...] | str  # or the name of a torch function in chains.py
    _: KW_ONLY
    fused: bool = False

    def function(self) -> Callable[[Any], Any]:
        if isinstance(self.steps, str):
            return chains.named(self.steps, self.shape)
        return partial(chains.moved, steps=self.steps)

    @cached_property
    def _sources(self) -> NDArray[np.int64]:
        """For each element of the result, its position in the flattened x, or FILL for a zero."""
        positions = np.arange(1, prod(self.shape) + 1).reshape(self.shape)
        return np.ascontiguousarray(self.function()(positions) - 1)

    def result_shape(self) -> Shape:
        return self._sources.shape

    def call(self, device: str) -> Callable[..., Any]:
        if self.fused:
            return cuperm.fuse(self.function())
        return lambda x, out=None: backend_for(x).apply(self._op, x, (), out)

    def op(self) -> Op:
        return self._op

    @cached_property
    def _op(self) -> ChainOp:
        arrays, x = Examples(self._sources), self.arena.inputs[0].layout
        factors = factored(self._sources.ravel(), arrays)
        assert factors
        forward = forward_route(factors)
        assert forward
        chain = Chain((self.shape, self._sources.shape), factors, forward)
        chain.backward = adjoint_route(chain, arrays) if self.adjoint else None
        if self.adjoint or x.has_same_offsets(x.contiguous()):
            return ChainOp(chain, self.adjoint)
        strides = tuple(stride // self.itemsize for stride in x.strides)
        return ChainOp(chain, False, route_for_strides(chain, strides, arrays))

    def reference(self, x: NDArray[Any], *_: Any) -> NDArray[Any]:
        return _with_zeros(x.ravel(), 0)[self._sources]


def _with_zeros(x: NDArray[Any], axis: int) -> NDArray[Any]:
    """Appends a slice of zeros, which the index FILL then selects."""
    return np.insert(x, x.shape[axis], np.zeros((), x.dtype), axis)
