"""Registers operators that are linear in their operands, as every reordering is, and a sum.

Their derivatives then follow from the operator and its adjoint. They are registered the way
torch's native operators are, so they hold wherever the operator appears: eager, compiled, under
torch.func, or in an exported program. `torch.library.register_autograd` would give a forward-mode
derivative of zero, silently.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cuperm._arrays import torch_internals

Operator = Callable[..., Tensor]

_LIBRARY = torch.library.Library("cuperm", "DEF")


def linear_operator(
    schema: str,
    *,
    kernel: Operator,
    fake: Operator,
    adjoint: Callable[..., tuple[Tensor, ...]],
    batched: Callable[..., tuple[Tensor, int]],
    operands: int = 1,
    tags: tuple[torch.Tag, ...] = (),
) -> Operator:
    """The first arguments are the operands, and the rest say what to do with them.

    `adjoint(operator, gradient, *rest)` gives the operands' gradients, and
    `batched(operator, in_dims, *arguments)` is the rule for vmap.
    """
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    operator: Operator = getattr(torch.ops.cuperm, name).default

    class Reorder(torch_internals.OperatorFunction):
        @staticmethod
        def forward(ctx: Any, modes: torch_internals.GradModes, *arguments: Any) -> Tensor:
            rest = arguments[operands:]
            with torch_internals.below_autograd(modes):
                # A copy, since the indices may change before the backward pass. Saving them
                # instead would fail at every write, even DistributedDataParallel's of equal values.
                if modes.backward and arguments[0].requires_grad:
                    rest = tuple(r.clone() if isinstance(r, Tensor) else r for r in rest)
                ctx.rest = rest
                return operator(*arguments[:operands], *rest)

        @staticmethod
        def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
            return None, *adjoint(operator, gradient, *ctx.rest), *[None] * len(ctx.rest)

        @staticmethod
        def jvp(ctx: Any, _modes: None, *tangents: Tensor | None) -> Tensor:
            # Otherwise a jvp around this one would see a constant.
            with torch_internals.forward_mode_enabled():
                return operator(*tangents[:operands], *ctx.rest)

    def differentiated(*arguments: Any) -> Tensor:
        modes = torch_internals.grad_modes()
        if any(map(torch_internals.may_need_derivative, arguments[:operands])):
            return torch_internals.apply_in_operator(Reorder, modes, *arguments)
        with torch_internals.below_autograd(modes):
            return operator(*arguments)

    def vmapped(_info: object, in_dims: Any, *arguments: Any) -> tuple[Tensor, int]:
        return batched(operator, in_dims, *arguments)

    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, differentiated, "Autograd")
    torch.library.register_fake(f"cuperm::{name}", fake, lib=_LIBRARY)
    torch.library.register_vmap(f"cuperm::{name}", vmapped, lib=_LIBRARY)
    return operator
