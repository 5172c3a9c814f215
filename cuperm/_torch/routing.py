"""Sends a torch call straight to the kernels, or through autograd."""

from typing import Any

import torch
from torch import Tensor

from cuperm import _rules
from cuperm._arrays import torch_tensors
from cuperm._arrays.torch_tensors import explain, is_capturing
from cuperm._order import Order
from cuperm._torch.internals import is_plain

__all__ = ["explain", "is_capturing", "permute"]


class Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Order, axis: int) -> Tensor:
        ctx.order, ctx.axis = order, axis
        return torch_tensors.permute(order, x, axis)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return permute(ctx.order.inverse(), gradient, ctx.axis, None), None, None


def permute(order: Order, x: Tensor, axis: int, out: Tensor | None) -> Tensor:
    if not is_plain(x):
        raise _not_plain(x, "x")
    if out is not None:
        _check_out(x, out)
        torch_tensors.permute_into(order, x, axis, out)
        return out
    if x.requires_grad and torch.is_grad_enabled():
        y: Tensor = Permute.apply(x, order, axis)
        return y
    return torch_tensors.permute(order, x, axis)


def _check_out(x: Tensor, out: Tensor) -> None:
    torch_tensors.check_tensor(x, "x")
    if isinstance(out, Tensor):
        torch_tensors.check_tensor(out, "out")
    _rules.check_out(x, out, Tensor)
    if not is_plain(out):
        raise _not_plain(out, "out")
    if (x.requires_grad or out.requires_grad) and torch.is_grad_enabled():
        raise RuntimeError(
            "out= does not support automatic differentiation, but "
            f"{'x' if x.requires_grad else 'out'} requires grad; leave out= away"
        )
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError("out is an inference tensor; it can be written only in inference mode")


def _not_plain(x: Tensor, name: str) -> TypeError:
    return TypeError(
        f"{name} is a {type(x).__name__} that is being traced or transformed, or a subclass; "
        "cuperm takes plain tensors in eager mode"
    )
