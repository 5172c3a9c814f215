"""Sends a torch call the cheapest way that is right: to the kernels, autograd, or the operators."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from cuperm._backends.torch import checks, operators, proxies, tensors
from cuperm._backends.torch.internals import (
    PLAIN_TYPES,
    increment_version,
    is_batched_gradient,
    is_plain,
    unwrapped,
)
from cuperm._backends.torch.linear import differentiably
from cuperm._backends.torch.tensors import explain, run, uploaded
from cuperm._indices.validation import checked_integer, refuse_masked
from cuperm._ops.op import Op, Operands
from cuperm._runtime.executor import execute

__all__ = ["apply", "explain", "name"]

name = "torch"

_SEQUENCES = (list, tuple, range)


def apply(op: Op, x: Tensor, operands: Operands, out: Tensor | None) -> Any:
    if is_dynamo_compiling() or not is_plain(x):
        return _apply_indirectly(op, x, operands, out)
    requires_grad = x.requires_grad
    for each in operands if out is None else operands + (out,):  # noqa: RUF005
        if type(each) not in PLAIN_TYPES:
            return _apply_indirectly(op, x, operands, out)
        requires_grad |= each.requires_grad
    if requires_grad and torch.is_grad_enabled():
        if out is None:
            return differentiably(op, run, _derive, unwrapped(x), *operands)
        operators.refuse_gradient(x, operands, out)
    if out is None:
        if op.shape is None:
            return execute(tensors.library, op, x, operands, None)
        return run(op, x, operands)
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError("out is an inference tensor; it can be written only in inference mode")
    execute(tensors.library, op, x, operands, out)
    increment_version((out,))
    return out


def _derive(op: Op, gradient: Tensor, operands: Operands) -> Any:
    is_traced = is_dynamo_compiling() or is_batched_gradient(gradient)
    return (operators.apply if is_traced else apply)(op, gradient, operands, None)


def _apply_indirectly(op: Op, x: Tensor, operands: Operands, out: Tensor | None) -> Any:
    """For a call that is traced or transformed, or whose indices are no tensor."""
    if any(isinstance(each, Proxy) for each in (x, *operands, out)):
        return proxies.apply(op, x, operands, out)
    pairs = zip(op.operands, operands, strict=True)
    if any(o.is_indices and not isinstance(a, Tensor) for o, a in pairs):
        if not is_dynamo_compiling():
            return apply(op.unchecked, x, uploaded(op, x, operands), out)
        operands = op.map_indices(lambda a, name: _as_tensor(op.as_meant(a), name, x), operands)
    return operators.apply(op, x, operands, out)


def _as_tensor(indices: Any, name: str, x: Tensor) -> Tensor:
    """What `on_host` reads, in steps that Dynamo can trace."""
    if not isinstance(indices, _SEQUENCES):
        refuse_masked(indices, name)
        checks.check_indices(tensor := torch.as_tensor(indices), x, name)
        return tensor
    if _has_arrays(indices):
        return torch.stack([_as_tensor(row, name, x).to(x.device) for row in indices])
    return torch.tensor(_integers(indices), dtype=torch.int64, device="cpu")


def _has_arrays(nested: Any) -> bool:
    if isinstance(nested, _SEQUENCES):
        return any(type(each) is not int and _has_arrays(each) for each in nested)
    return isinstance(nested, (Tensor, np.ndarray, np.generic))


def _integers(nested: Any) -> Any:
    if isinstance(nested, _SEQUENCES):
        return [each if type(each) is int else _integers(each) for each in nested]
    return checked_integer(nested, "an index")
