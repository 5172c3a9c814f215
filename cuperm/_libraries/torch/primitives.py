"""The operations in torch's own functions, for where no kernel runs and for ONNX."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from cuperm._indices.mapping import FILL


def take(x: Tensor, indices: Any, axis: int) -> Tensor:
    if not isinstance(indices, Tensor):
        indices = torch.tensor(indices, device=x.device)
    return x.index_select(axis, indices.to(x.device))


def transpose(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return x.permute(axes).clone(memory_format=torch.contiguous_format)


def add(a: Tensor, b: Tensor) -> Tensor:
    return a + b


def take_or_fill(x: Tensor, indices: Any, axis: int) -> Tensor:
    if (is_filled := indices == FILL).all():  # and x may have no place to take instead
        return x.new_zeros((*x.shape[:axis], len(indices), *x.shape[axis + 1 :]))
    return take(x, np.maximum(indices, 0), axis).masked_fill(_along(is_filled, x, axis), 0)


def add_at(x: Tensor, indices: Any, size: int, axis: int) -> Tensor:
    terms = x.float() if x.dtype in (torch.float16, torch.bfloat16) else x
    totals = terms.new_zeros((*x.shape[:axis], size + 1, *x.shape[axis + 1 :]))
    targets = _along(indices % (size + 1), x, axis).expand(x.shape)  # a FILL adds to the last
    totals = totals.scatter_add(axis, targets, terms).narrow(axis, 0, size)
    return totals.to(x.dtype, memory_format=torch.contiguous_format, copy=True)


def _along(values: Any, x: Tensor, axis: int) -> Tensor:
    shape = [len(values) if each == axis else 1 for each in range(x.ndim)]
    return torch.tensor(values.reshape(shape), device=x.device)
