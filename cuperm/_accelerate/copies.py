"""Replacements for `clone`, `flip` and `roll`, which have no indices."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cuperm._accelerate import gates
from cuperm._accelerate.replacement import DTYPES, DeclinedError, Override, Replacement, allocated
from cuperm._accelerate.work import copying
from cuperm._backends.torch import internals
from cuperm._backends.torch.tensors import run
from cuperm._layout import dense_strides
from cuperm._ops.copy import Flip, Roll, Transpose
from cuperm._ops.op import Op, Shape

MAX_ROLLED = 3  # axes, each of which doubles the launches. torch splits a call with more.

_CLONED = DTYPES | {torch.float8_e4m3fn, torch.float8_e5m2}


def _strides_like(x: Tensor, memory_format: torch.memory_format | None = None) -> Shape:
    layout = memory_format or torch.preserve_format
    return torch.empty_like(x, device="meta", memory_format=layout).stride()


def _into_new(op: Op, shape: Shape, strides: Shape) -> Any:
    is_dense = strides == dense_strides(shape)

    def copy(x: Tensor, *_: object, **__: object) -> Any:
        # torch resolves these before any other operator, but leaves them to clone's own kernel.
        if x.is_conj() or x.is_neg() or internals.is_zero_tensor(x) or internals.has_names(x):
            raise DeclinedError
        return run(op, x, (), None if is_dense else allocated(x, shape, strides))

    return copy


def _axes(x: Tensor, dims: Sequence[int]) -> list[int] | None:
    return [d % x.ndim for d in dims] if all(-x.ndim <= d < x.ndim for d in dims) else None


def clone(x: Tensor, *, memory_format: torch.memory_format | None = None) -> Replacement | None:
    if x.dtype not in _CLONED or not x.numel():
        return None
    try:
        shape, strides = tuple(x.shape), _strides_like(x, memory_format)
    except RuntimeError:  # the format is for another rank
        return None
    work = copying("clone", x.itemsize, shape, x.stride(), strides)
    return Replacement(work, _into_new(Transpose(range(x.ndim)), shape, strides))


def flip(x: Tensor, dims: Sequence[int]) -> Replacement | None:
    axes = _axes(x, dims)
    if not axes or len(set(axes)) < len(axes) or x.dtype not in DTYPES or not x.numel():
        return None
    shape, strides = tuple(x.shape), _strides_like(x)
    axes = [axis for axis in axes if shape[axis] > 1]
    work = copying("flip", x.itemsize, shape, x.stride(), strides, axes)
    return Replacement(work, _into_new(Flip(tuple(axes)), shape, strides))


def roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Replacement | None:
    """Without `dims`, torch flattens x and comes back here."""
    axes, shape = _axes(x, dims), tuple(x.shape)
    if not axes or len(axes) != len(shifts) or x.dtype not in DTYPES or not x.numel():
        return None
    totals = dict.fromkeys(sorted(axes), 0)
    for axis, shift in zip(axes, shifts, strict=True):
        totals[axis] = (totals[axis] + shift) % shape[axis]
    rolled = {axis: shift for axis, shift in totals.items() if shift}
    if len(rolled) > MAX_ROLLED:
        return None
    op, strides = Roll(tuple(rolled), tuple(rolled.values())), dense_strides(shape)
    work = copying("roll", x.itemsize, shape, x.stride(), strides, op.axes)
    return Replacement(work, _into_new(op, shape, strides))


OVERRIDES = {
    "clone": Override(gates.clone, clone),
    "flip": Override(gates.flip_or_roll, flip),
    "roll": Override(gates.flip_or_roll, roll),
}
