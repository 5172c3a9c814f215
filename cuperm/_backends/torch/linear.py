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

from cuperm._backends.torch import checks, internals, onnx, primitives, tensors
from cuperm._indices.static import named
from cuperm._ops.device import DeviceIndexed, DevicePermute, Take
from cuperm._ops.op import Op
from cuperm._runtime.executor import execute

Way = Callable[[Op, Tensor, Any], Tensor]  # to apply an operation to x and an operand

_LIBRARY = torch.library.Library("cuperm", "DEF")
_OPERATORS: dict[type[Op], Callable[..., Tensor]] = {}


class Reorder(internals.SingleLevelFunction):
    """`run` gives the result. `derive` applies an operation so that it has derivatives in turn."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, operand: Any, op: Any, run: Way, derive: Way) -> Tensor:
        ctx.op, ctx.derive = op, derive
        if op.operand != "indices":
            y = run(op, x, operand)
        elif not (op.permutes and operand.ndim == 1):
            ctx.shape = x.shape
            ctx.save_for_backward(operand if ctx.needs_input_grad[0] else None)
            ctx.save_for_forward(operand)
            y = run(op, x, operand)
        # One order is copied, since it may change before the backward pass. Saving it instead
        # would fail at every write, even DistributedDataParallel's of equal values.
        elif run is tensors.run and not op.checks:
            y, ctx.kept = execute(tensors.library, op.keeping, x, operand, None)
        else:
            y = run(op, x, operand)
            ctx.kept = operand.clone() if ctx.needs_input_grad[0] else operand
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if (adjoint := ctx.op.adjoint(getattr(ctx, "shape", ()))) is None:
            return gradient, gradient, None, None, None
        return ctx.derive(adjoint, gradient, _indices(ctx)), None, None, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, of_operand: Tensor | None, *_: None) -> Any:
        operand = of_operand if ctx.op.operand == "addend" else _indices(ctx)
        # Otherwise a jvp around this one would see a constant.
        with internals.forward_mode_enabled():
            return ctx.derive(ctx.op, tangent, operand)


def _indices(ctx: Any) -> Any:
    return ctx.saved_tensors[0] if hasattr(ctx, "shape") else getattr(ctx, "kept", None)


differentiably: Callable[..., Tensor] = Reorder.apply


def call_operator(op: Op, x: Tensor, operand: Any, name: str = "") -> Tensor:
    """`name` stands for the operation's order, if it has one."""
    second = [name] if name else [operand] if op.operand else []
    return _OPERATORS[type(op)](x, *second, *op.settings)


def in_torch(op: Op, x: Tensor, operand: Any, library: Any = primitives) -> Tensor:
    """As torch's own functions, which every tracer and transform knows. No index is checked."""
    if isinstance(op, DevicePermute) and operand.dtype != torch.int64:
        operand = operand.long()
    return op.reference(library, x, operand)  # type: ignore[no-any-return]


def linear_operator(
    kind: type[Op], schema: str, *tags: torch.Tag, named: Callable[[str], object] = named
) -> None:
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
        if onnx.is_exporting():
            op, operand, _ = parsed(rest)
            return in_torch(op, x, onnx.guarded(op, x, operand), onnx.LatePrimitives())
        modes = internals.grad_modes()
        terms = (x, rest[0]) if kind.operand == "addend" else (x,)
        if not any(map(internals.may_need_derivative, terms)):
            with internals.below_autograd(modes):
                return operator(x, *rest)  # type: ignore[no-any-return]
        op, operand, name = parsed(rest)
        derive = partial(call_operator, name=name)
        with internals.within_operator():
            return differentiably(x, operand, op, partial(_below_autograd, modes, derive), derive)

    def differentiated_publicly(keys: Any, x: Tensor, *rest: Any) -> Any:
        def below(*_: object) -> Any:
            return operator.redispatch(keys.remove(keys.highestPriorityTypeId()), x, *rest)

        terms = (x, rest[0]) if kind.operand == "addend" else (x,)
        if not any(map(internals.has_derivative, terms)):
            return below()
        op, operand, name = parsed(rest)
        if internals.has_storage(x):
            return differentiably(x, operand, op, below, partial(call_operator, name=name))
        # Under torch.func, only torch's own functions have derivatives now. Ours still checks, and
        # its result is used so that no compiler drops it.
        checked, y = below().detach(), in_torch(op, x, operand).contiguous()
        return y.where(checked == 0, y)

    def batched(info: Any, dims: Any, x: Tensor, *rest: Any) -> tuple[Tensor, int]:
        op, operand, name = parsed(rest)
        x = x[None] if dims[0] is None else x.movedim(dims[0], 0)
        is_one_order = isinstance(op, DevicePermute) and operand.ndim == 1 and dims[1] is None
        if kind.operand and not is_one_order:
            operand = operand[None] if dims[1] is None else operand.movedim(dims[1], 0)
            if isinstance(op, DeviceIndexed):
                return _stacked(op, x, operand, info.batch_size), 0
            x, operand = torch.broadcast_tensors(x, operand)
        return call_operator(op.batched(x.ndim - 1), x, operand, name), 0

    _LIBRARY.impl(defined, kernel, "CompositeExplicitAutograd")
    if internals.HAS_NATIVE_AUTOGRAD:
        _LIBRARY.impl(defined, differentiated, "Autograd")
    else:
        _LIBRARY.impl(defined, differentiated_publicly, "Autograd", with_keyset=True)
    torch.library.register_fake(f"cuperm::{defined}", fake, lib=_LIBRARY)
    torch.library.register_vmap(f"cuperm::{defined}", batched, lib=_LIBRARY)


def _stacked(op: DeviceIndexed, x: Tensor, indices: Tensor, count: int) -> Tensor:
    """One call for a stack of each array, of which one may hold a single member for all."""
    frame = op.frame(tuple(x.shape[1:]), tuple(indices.shape[1:]))
    x, indices = x.reshape(x.shape[0], *frame.x), indices.reshape(indices.shape[0], *frame.indices)
    if not isinstance(op, Take):  # which broadcasts x itself, and so sums its gradient as it goes
        x = x.expand(count, *frame.x)
    return call_operator(op.stacked(frame, count), x, indices).reshape(count, *frame.result)


def _below_autograd(modes: internals.GradModes, way: Way, *call: Any) -> Tensor:
    with internals.below_autograd(modes):
        return way(*call)
