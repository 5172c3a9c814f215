"""Sends a torch call the cheapest way that is right: to the kernels, autograd, or the operators."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from cuperm._backends.torch import checks, operators, proxies, tensors
from cuperm._backends.torch.examples import TorchExamples, itself, situation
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
from cuperm._ops.device import DeviceIndexed
from cuperm._ops.op import Op
from cuperm._runtime.executor import execute

__all__ = ["apply", "examples", "explain", "itself", "record", "situation"]

examples, record = TorchExamples, proxies.record

_SEQUENCES = (list, tuple, range)


def apply(op: Op, x: Tensor, operand: Any, out: Tensor | None) -> Any:
    if (
        is_dynamo_compiling()
        or not is_plain(x)
        or (op.operand and type(operand) not in PLAIN_TYPES)
        or (out is not None and type(out) not in PLAIN_TYPES)
    ):
        if isinstance(x, Proxy) or isinstance(operand, Proxy) or isinstance(out, Proxy):
            return proxies.apply(op, x, operand, out)
        if isinstance(op, DeviceIndexed) and not isinstance(operand, Tensor):
            return _apply_converted(op, x, operand, out)
        return operators.apply(op, x, operand, out)
    if (
        x.requires_grad
        or (operand is not None and operand.requires_grad)
        or (out is not None and out.requires_grad)
    ) and torch.is_grad_enabled():
        if out is None:
            return differentiably(unwrapped(x), operand, op, run, _derive)
        operators.refuse_gradient(x, operand, out)
    if out is None:
        return (
            execute(tensors.library, op, x, operand, None)
            if op.shape is None
            else run(op, x, operand)
        )
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError("out is an inference tensor; it can be written only in inference mode")
    execute(tensors.library, op, x, operand, out)
    increment_version((out,))
    return out


def _derive(op: Op, gradient: Tensor, operand: Any) -> Any:
    is_watched = is_dynamo_compiling() or is_batched_gradient(gradient)
    return (operators.apply if is_watched else apply)(op, gradient, operand, None)


def _apply_converted(op: DeviceIndexed, x: Tensor, indices: Any, out: Tensor | None) -> Any:
    if not is_dynamo_compiling():
        return apply(op.unchecked, x, uploaded(op, x, indices), out)
    return operators.apply(op, x, _as_tensor(op.as_meant(indices), op.name, x), out)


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
