"""The operations in torch's own functions, for where no kernel runs and for ONNX."""

from math import prod
from typing import Any

import torch
from torch import Tensor

from cuperm._backends.torch.internals import is_plain
from cuperm._indices.device import unbroadcast_index
from cuperm._indices.statistics import FILL

# For each item size, a dtype that DLPack and index_select both take and that keeps every bit
RAW_DTYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}

LARGE = 2**17  # From this many elements on, a CPU takes longer to move them than to check a call.

xp, is_concrete = torch, is_plain


def take(x: Tensor, indices: Any, axis: int) -> Tensor:
    positions = _tensor(indices, x)
    is_last_axis = _is_on_cpu(x) and axis % x.ndim == x.ndim - 1 and positions.dtype == torch.int64
    if is_last_axis and prod(x.shape[:-1]) * len(positions) >= LARGE:
        # There `index_select` calls memcpy for each element, on one thread.
        return x.gather(axis, positions.expand(*x.shape[:-1], -1))
    return x.index_select(axis, positions)


def transpose(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return x.permute(axes).clone(memory_format=torch.contiguous_format)


def add(a: Tensor, b: Tensor) -> Tensor:
    return a + b


def take_or_fill(x: Tensor, indices: Any, axis: int) -> Tensor:
    positions = _tensor(indices, x)
    y = take(_not_empty(x, axis), positions.clamp(min=0), axis)
    return _zeroed(y, _along(positions == FILL, x, axis))


def add_at(x: Tensor, indices: Any, size: int, axis: int) -> Tensor:
    """The indices are 1-D, or have x's rank."""
    positions = _tensor(indices, x)
    terms = x.float() if x.dtype in (torch.float16, torch.bfloat16) else x
    totals = terms.new_zeros((*x.shape[:axis], size + 1, *x.shape[axis + 1 :]))
    targets = positions.masked_fill(positions == FILL, size)
    targets = _along(targets, x, axis) if targets.ndim == 1 else targets
    totals = totals.scatter_add(axis, targets.expand(x.shape), terms).narrow(axis, 0, size)
    return totals.to(x.dtype, memory_format=torch.contiguous_format, copy=True)


def positions(indices: Tensor, size: int, pad: int | None) -> Tensor:
    # A tracer must not take its example's strides for those of every input.
    stored = (indices[unbroadcast_index(indices.stride())] if is_plain(indices) else indices).long()
    # An unsigned index of 2^63 or more is negative by now.
    is_valid = (stored >= (-size if indices.is_signed() else 0)) & (stored < size)
    if pad is not None:
        is_valid = is_valid & (stored != pad)
    from_front = torch.where(stored < 0, stored + size, stored)
    return torch.where(is_valid, from_front, FILL).expand(indices.shape)


def inverted(positions: Tensor, axis: int) -> Tensor:
    counting = _along(torch.arange(positions.shape[axis], device=positions.device), positions, axis)
    return positions.new_zeros(positions.shape).scatter(
        axis, positions, counting.expand(positions.shape)
    )


def take_along(x: Tensor, positions: Tensor, axis: int) -> Tensor:
    shape = [-1 if a == axis or n != 1 else positions.shape[a] for a, n in enumerate(x.shape)]
    x = x.expand(shape)
    return x.gather(axis, positions.expand([-1 if a == axis else n for a, n in enumerate(x.shape)]))


def take_along_or_fill(x: Tensor, positions: Tensor, axis: int) -> Tensor:
    y = take_along(_not_empty(x, axis), positions.clamp(min=0), axis)
    return _zeroed(y, positions == FILL)


def add_along(y: Tensor, positions: Tensor, shape: tuple[int, ...], axis: int) -> Tensor:
    """The adjoint of `take_along_or_fill` on an x of this shape, without its axes of extent 1."""
    summed = [a for a, n in enumerate(shape) if a == axis or n == 1]
    others = [a for a in range(y.ndim) if a not in summed]
    at = sum(a < axis for a in others)
    positions = positions.expand([n if a in summed else -1 for a, n in enumerate(y.shape)])
    terms, targets = (
        each.permute(*others[:at], *summed, *others[at:]).flatten(at, at + len(summed) - 1)
        for each in (y, positions)
    )
    return add_at(terms, targets, shape[axis], at)


def reduce_at(totals: Tensor, positions: Tensor, terms: Tensor, axis: int, reduce: str) -> Tensor:
    if reduce == "sum":
        return totals.scatter_add(axis, positions.expand(terms.shape), terms)
    return totals.scatter_reduce(axis, positions.expand(terms.shape), terms, "amax")


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype)


def raw(x: Tensor) -> Tensor:
    return x.detach().view(RAW_DTYPES[x.itemsize])


def _is_on_cpu(x: Tensor) -> bool:
    """Whether x's size and values may decide what runs: it is on the CPU, and not being traced."""
    return x.is_cpu and is_plain(x)


def _zeroed(y: Tensor, is_filled: Tensor) -> Tensor:
    return y if _is_on_cpu(is_filled) and not is_filled.any() else y.masked_fill(is_filled, 0)


def _tensor(indices: Any, x: Tensor) -> Tensor:
    if isinstance(indices, Tensor):
        return indices.to(x.device)
    return torch.tensor(indices, device=x.device)


def _not_empty(x: Tensor, axis: int) -> Tensor:
    """x, or zeros if the axis is empty, so that a FILL has an element to read instead."""
    return x if x.shape[axis] else x.new_zeros((*x.shape[:axis], 1, *x.shape[axis + 1 :]))


def _along(values: Tensor, x: Tensor, axis: int) -> Tensor:
    return values.reshape([values.shape[0] if each == axis else 1 for each in range(x.ndim)])
