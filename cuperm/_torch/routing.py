"""Sends a torch call the cheapest way that is right: to the kernels, autograd, or the operators."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from cuperm import _rules
from cuperm._arrays import torch_tensors
from cuperm._arrays.torch_tensors import explain
from cuperm._order import Order
from cuperm._torch import traced
from cuperm._torch.internals import is_plain

__all__ = ["explain", "permute", "permute_by_buffer", "permute_once"]


class Permute(torch.autograd.Function):
    """The operators' backward pass without their cost: two dispatches, and the indices as text."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Order, axis: int, inverse: bool) -> Tensor:
        ctx.adjoint = order, not inverse, axis
        return torch_tensors.permute(order.inverse if inverse else order, x, axis)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        order, inverse, axis = ctx.adjoint
        return permute(order, inverse, gradient, axis, None), None, None, None


def permute(order: Order, inverse: bool, x: Tensor, axis: int, out: Tensor | None) -> Tensor:
    if out is not None:
        _check_out(x, out)
    if is_dynamo_compiling() or not is_plain(x) or (out is not None and not is_plain(out)):
        return _into(out, traced.permute(x, order, axis, inverse))
    if out is not None:
        torch_tensors.permute_into(order.inverse if inverse else order, x, axis, out)
        return out
    if x.requires_grad and torch.is_grad_enabled():
        y: Tensor = Permute.apply(x, order, axis, inverse)
        return y
    return torch_tensors.permute(order.inverse if inverse else order, x, axis)


def permute_once(indices: Any, x: Tensor, axis: int, out: Tensor | None) -> Tensor:
    if is_dynamo_compiling():
        indices = torch.as_tensor(list(indices) if isinstance(indices, range) else indices)
    elif not isinstance(indices, Tensor) or is_plain(indices):
        order = Order.for_one_call(indices, is_capturing=torch_tensors.is_capturing(x))
        return permute(order, False, x, axis, out)
    # To a tracer these indices are data, and the traced program may be given others.
    if out is not None:
        _check_out(x, out)
    return _into(out, traced.permute_by(x, indices, axis, inverse=False, is_buffer=False))


def permute_by_buffer(x: Tensor, indices: Tensor, axis: int, inverse: bool) -> Tensor:
    if not isinstance(x, Tensor):
        raise TypeError(f"x is of type {type(x).__name__}; it must be a torch tensor")
    needs_gradient = x.requires_grad and torch.is_grad_enabled()
    if is_dynamo_compiling() or needs_gradient or not (is_plain(x) and is_plain(indices)):
        return traced.permute_by(x, indices, axis, inverse, is_buffer=True)
    return torch_tensors.permute_by_buffer(x, indices, axis, inverse)


def _into(out: Tensor | None, y: Tensor) -> Tensor:
    return y if out is None else out.copy_(y)


def _check_out(x: Tensor, out: Tensor) -> None:
    torch_tensors.check_tensor(x, "x")
    if isinstance(out, Tensor):
        torch_tensors.check_tensor(out, "out")
    _rules.check_out(x, out, Tensor)
    if (x.requires_grad or out.requires_grad) and torch.is_grad_enabled():
        raise RuntimeError(
            "out= does not support automatic differentiation, but "
            f"{'x' if x.requires_grad else 'out'} requires grad; call it without out="
        )
