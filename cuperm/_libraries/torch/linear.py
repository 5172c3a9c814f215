"""Operations as torch sees them: one autograd function, and operators made from an `Op` class.

Every operation is linear, so its derivatives follow from it and its adjoint. They are registered
the way torch's native operators' are, so they hold wherever the operator appears: eager, compiled,
under torch.func, or in an exported program. `torch.library.register_autograd` would give a
forward-mode derivative of zero, silently.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cuperm._indices.fixed import named
from cuperm._libraries.torch import checks, internals, tensors
from cuperm._ops.op import Op

Way = Callable[[Op, Tensor, Any], Tensor]  # to apply an operation to x and an operand

_LIBRARY = torch.library.Library("cuperm", "DEF")
_OPERATORS: dict[type[Op], Callable[..., Tensor]] = {}


class Reorder(torch.autograd.Function):
    """`run` gives the result. `derive` applies an operation so that it has derivatives in turn."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, operand: Any, op: Op, run: Way, derive: Way) -> Tensor:
        ctx.op, ctx.derive, ctx.indices = op, derive, None
        y = run(op, x, operand)  # first, since it checks the operand
        if op.operand == "indices":
            # A copy, since they may change before the backward pass. Saving them instead would
            # fail at every write, even DistributedDataParallel's of equal values.
            ctx.indices = operand.clone() if ctx.needs_input_grad[0] else operand
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if (adjoint := ctx.op.adjoint()) is None:
            return gradient, gradient, None, None, None
        return ctx.derive(adjoint, gradient, ctx.indices), None, None, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, of_operand: Tensor | None, *_: None) -> Any:
        # Otherwise a jvp around this one would see a constant.
        with internals.forward_mode_enabled():
            return ctx.derive(ctx.op, tangent, of_operand if ctx.indices is None else ctx.indices)


differentiably = internals.single_level_apply(Reorder)


def call_operator(op: Op, x: Tensor, operand: Any, name: str = "") -> Tensor:
    """`name` stands for the operation's order, if it has one."""
    second = [name] if name else [operand] if op.operand else []
    return _OPERATORS[type(op)](x, *second, *op.settings)


def linear_operator(kind: type[Op], schema: str, *tags: torch.Tag) -> None:
    """The arguments are x, any operand or order's name, and then the operation's settings."""
    defined = _LIBRARY.define(f"{schema} -> Tensor", tags=(torch.Tag.pt2_compliant_tag, *tags))
    operator = _OPERATORS[kind] = getattr(torch.ops.cuperm, defined).default

    def parsed(rest: tuple[Any, ...]) -> tuple[Op, Any, str]:
        if kind.operand:
            return kind(*rest[1:]), rest[0], ""
        if isinstance(rest[0], str):
            return kind(named(rest[0]), *rest[1:]), None, rest[0]  # type: ignore[call-arg]
        return kind(*rest), None, ""

    def kernel(x: Tensor, *rest: Any) -> Any:
        op, operand, _ = parsed(rest)
        return tensors.run(op, x, operand)

    def fake(x: Tensor, *rest: Any) -> Tensor:
        op, operand, _ = parsed(rest)
        return x.new_empty(checks.checked_result(op, x, operand, None))

    def differentiated(x: Tensor, *rest: Any) -> Tensor:
        modes = internals.grad_modes()
        terms = (x, rest[0]) if kind.operand == "addend" else (x,)
        if not any(map(internals.may_need_derivative, terms)):
            with internals.below_autograd(modes):
                return operator(x, *rest)  # type: ignore[no-any-return]
        op, operand, name = parsed(rest)
        derive = partial(call_operator, name=name)
        with internals.within_operator():
            return differentiably(x, operand, op, partial(_below_autograd, modes, derive), derive)

    def batched(_info: object, dims: Any, x: Tensor, *rest: Any) -> tuple[Tensor, int]:
        op, operand, name = parsed(rest)
        x = x[None] if dims[0] is None else x.movedim(dims[0], 0)
        if kind.operand == "addend":
            operand = operand[None] if dims[1] is None else operand.movedim(dims[1], 0)
            x, operand = torch.broadcast_tensors(x, operand)
        elif kind.operand and dims[1] is not None:  # an ensemble: each member has its own indices
            members = enumerate(operand.unbind(dims[1]))
            return torch.stack([call_operator(op, x[m % len(x)], own) for m, own in members]), 0
        return call_operator(op.batched(x.ndim - 1), x, operand, name), 0

    _LIBRARY.impl(defined, kernel, "CompositeExplicitAutograd")
    _LIBRARY.impl(defined, differentiated, "Autograd")
    torch.library.register_fake(f"cuperm::{defined}", fake, lib=_LIBRARY)
    torch.library.register_vmap(f"cuperm::{defined}", batched, lib=_LIBRARY)


def _below_autograd(modes: internals.GradModes, way: Way, *call: Any) -> Tensor:
    with internals.below_autograd(modes):
        return way(*call)
