"""Sends a torch call the cheapest way that is right: to the kernels, autograd, or the operators."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from cuperm import _rules
from cuperm._arrays import torch_tensors
from cuperm._arrays.torch_internals import is_batched_gradient, is_plain
from cuperm._arrays.torch_tensors import explain, is_capturing, run
from cuperm._ops.finishes import Add
from cuperm._ops.lookups import ByBuffer, ByOrder
from cuperm._ops.op import Op
from cuperm._ops.views import Transpose
from cuperm._order import Order
from cuperm._torch import traced

__all__ = ["apply", "explain", "is_capturing", "permute_by_buffer", "permute_once"]

Step = Callable[[Tensor], Tensor]


class Reorder(torch.autograd.Function):
    """The operators' backward pass for plain tensors, at half their cost to the host."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, reorder: Step, undo: Step, undo_traced: Step) -> Tensor:
        ctx.undo, ctx.undo_traced = undo, undo_traced
        return reorder(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        undo = ctx.undo_traced if is_batched_gradient(gradient) else ctx.undo
        return undo(gradient), None, None, None


def apply(op: Op, x: Tensor, operand: Any, out: Tensor | None) -> Tensor:
    if isinstance(op, ByOrder):
        return permute(op.order, op.inverse, x, op.axis, out)
    return transpose(x, op.axes, out) if isinstance(op, Transpose) else add(x, operand, out)


def permute(order: Order, inverse: bool, x: Tensor, axis: int, out: Tensor | None) -> Tensor:
    if out is not None:
        torch_tensors.check_tensor(x, "x")
        _check_out(x.shape, out, x)
    if is_dynamo_compiling() or not is_plain(x) or (out is not None and not is_plain(out)):
        return traced.into(out, traced.permute(x, order, axis, inverse))
    if x.requires_grad and torch.is_grad_enabled():
        y: Tensor = Reorder.apply(
            x,
            partial(run, ByOrder(order, axis, inverse), operand=None, out=None),
            partial(permute, order, not inverse, axis=axis, out=None),
            partial(traced.permute, order=order, axis=axis, inverse=not inverse),
        )
        return y
    return run(ByOrder(order, axis, inverse), x, None, out)


def permute_once(indices: Any, x: Tensor, axis: int, out: Tensor | None) -> Tensor:
    if is_dynamo_compiling():
        indices = traced.as_tensor(indices)
    elif not isinstance(indices, Tensor) or is_plain(indices):
        order = Order.for_one_call(indices, is_capturing=torch_tensors.is_capturing(x))
        return permute(order, False, x, axis, out)
    # To a tracer these indices are data, and the traced program may be given others.
    if out is not None:
        torch_tensors.check_tensor(x, "x")
        _check_out(x.shape, out, x)
    return traced.into(out, traced.permute_by(x, indices, axis, inverse=False, is_buffer=False))


def permute_by_buffer(x: Tensor, indices: Tensor, axis: int, inverse: bool) -> Tensor:
    torch_tensors.check_tensor(x, "x")
    if is_dynamo_compiling() or not (is_plain(x) and is_plain(indices)):
        return traced.permute_by(x, indices, axis, inverse, is_buffer=True)
    if x.requires_grad and torch.is_grad_enabled():
        kept = indices.clone()  # the buffer may change before the backward pass
        y: Tensor = Reorder.apply(
            x,
            partial(run, ByBuffer(axis, inverse), operand=kept, out=None),
            partial(permute_by_buffer, indices=kept, axis=axis, inverse=not inverse),
            partial(
                traced.permute_by, indices=kept, axis=axis, inverse=not inverse, is_buffer=True
            ),
        )
        return y
    return run(ByBuffer(axis, inverse), x, indices, None)


def transpose(x: Tensor, axes: tuple[int, ...], out: Tensor | None) -> Tensor:
    if out is not None:
        torch_tensors.check_tensor(x, "x")
        _check_out(Transpose(axes).result(x, None), out, x)
    if _needs_operator(x) or (out is not None and _needs_operator(out)):
        return traced.into(out, traced.transpose(x, axes))
    return run(Transpose(axes), x, None, out)


def add(a: Tensor, b: Tensor, out: Tensor | None) -> Tensor:
    torch_tensors.check_tensor(a, "a")
    torch_tensors.check_tensor(b, "b")
    Add().result(a, b)
    if out is not None:
        _check_out(a.shape, out, a, b)
    if _needs_operator(a) or _needs_operator(b) or (out is not None and _needs_operator(out)):
        return traced.into(out, traced.add(a, b))
    return run(Add(), a, b, out)


def _needs_operator(x: Tensor) -> bool:
    return is_dynamo_compiling() or not is_plain(x) or (x.requires_grad and torch.is_grad_enabled())


def _check_out(shape: Sequence[int], out: Tensor, *inputs: Tensor) -> None:
    torch_tensors.check_tensor(out, "out")
    _rules.check_like(inputs[0], tuple(shape), out, "out")
    if torch.is_grad_enabled() and any(each.requires_grad for each in (*inputs, out)):
        raise RuntimeError(
            "out= does not support automatic differentiation, but "
            f"{'out' if out.requires_grad else 'an input'} requires grad; call it without out="
        )
