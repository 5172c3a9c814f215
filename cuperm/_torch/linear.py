"""Registers operators that are linear in their first argument, as every reordering is.

Their derivatives then follow from the operator and its adjoint. They are registered the way
torch's native operators are, so they hold wherever the operator appears: eager, compiled, under
torch.func, or in an exported program. `torch.library.register_autograd` would give a forward-mode
derivative of zero, silently.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cuperm._torch import internals

_LIBRARY = torch.library.Library("cuperm", "DEF")


def linear_operator(
    schema: str,
    *,
    kernel: Callable[..., Tensor],
    fake: Callable[..., Tensor],
    adjoint: Callable[..., tuple[Any, ...]],
    batched: Callable[..., tuple[Tensor, int]],
    tags: tuple[torch.Tag, ...] = (),
) -> Callable[..., Tensor]:
    """`adjoint` maps the arguments after the first to those of the call that undoes this one."""
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    operator: Callable[..., Tensor] = getattr(torch.ops.cuperm, name).default

    class Reorder(internals.OperatorFunction):
        @staticmethod
        def forward(ctx: Any, modes: internals.GradModes, x: Tensor, *rest: Any) -> Tensor:
            with internals.below_autograd(modes):
                # A copy, since the indices may change before the backward pass. Saving them
                # instead would fail at every write, even DistributedDataParallel's of equal values.
                if modes.backward and x.requires_grad:
                    rest = tuple(r.clone() if isinstance(r, Tensor) else r for r in rest)
                ctx.rest = rest
                return operator(x, *rest)

        @staticmethod
        def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
            return None, operator(gradient, *adjoint(*ctx.rest)), *[None] * len(ctx.rest)

        @staticmethod
        def jvp(ctx: Any, _modes: None, tangent: Tensor, *_rest: None) -> Tensor:
            with internals.forward_mode_enabled():  # or a jvp around this one would see a constant
                return operator(tangent, *ctx.rest)

    def differentiated(x: Tensor, *rest: Any) -> Tensor:
        modes = internals.grad_modes()
        if internals.may_need_derivative(x):
            return internals.apply_in_operator(Reorder, modes, x, *rest)
        with internals.below_autograd(modes):
            return operator(x, *rest)

    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, differentiated, "Autograd")
    torch.library.register_fake(f"cuperm::{name}", fake, lib=_LIBRARY)
    torch.library.register_vmap(f"cuperm::{name}", batched, lib=_LIBRARY)
    return operator
