"""Operations as torch sees them: an autograd function, and operators made from an `Op` class.

The derivatives of a linear operation follow from it and its adjoint; scatter_derivatives.py has the
others. All are registered the way torch's native operators' are, so they hold wherever the operator
appears: eager, compiled, under torch.func, or in an exported program.
`torch.library.register_autograd` would give a forward-mode derivative of zero, silently.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from cuperm._backends.torch import checks, internals, onnx, primitives, tensors
from cuperm._backends.torch.scatter_derivatives import scattering
from cuperm._indices.static import named
from cuperm._ops.indexed import Indexed
from cuperm._ops.op import Caller, Check, Op, Operands
from cuperm._runtime.executor import execute

LIBRARY = torch.library.Library("cuperm", "DEF")
OPERATORS: dict[type[Op], dict[Check, Callable[..., Tensor]]] = {}


class Reorder(internals.SingleLevelFunction):
    """The autograd function of every linear operation.

    `run` computes the result. `derive` applies an operation so that it has derivatives in turn.
    They come in one tuple with the operation, since each argument costs autograd a microsecond.
    """

    @staticmethod
    def forward(ctx: Any, how: tuple[Op, Caller, Caller], x: Tensor, *operands: Any) -> Any:
        op, run, derive = how
        shape: tuple[int, ...] = ()
        kept: Operands | None = ()  # the indices, or None if they are saved tensors
        is_direct = run is tensors.run
        if not (operands and op.operands[0].is_indices):
            y = run(op, x, operands)
        elif (copying := op.copying(operands[0])) is None:
            shape, kept = x.shape, None
            ctx.save_for_backward(*operands if ctx.needs_input_grad[1] else ())
            ctx.save_for_forward(*operands)
            y = run(op, x, operands)
        elif is_direct and op.check is not True:
            outputs = execute(tensors.library, copying, x, operands, None)
            y, kept = outputs[0], outputs[1:]
        else:
            y = run(op, x, operands)
            kept = tuple([a.clone() for a in operands]) if ctx.needs_input_grad[1] else operands
        ctx.call = op, derive, shape, kept, is_direct
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        op, derive, shape, kept, is_direct = ctx.call
        if not is_direct or is_dynamo_compiling():  # A symbolic shape is no cache key.
            adjoint = op.adjoint(shape)
        elif (adjoint := op.adjoints.get(shape)) is None and (adjoint := op.adjoint(shape)):
            op.adjoints.add(shape, adjoint)
        if adjoint is None:
            return (None,) + (gradient,) * (1 + len(op.operands))
        indices = ctx.saved_tensors if kept is None else kept
        return (None, derive(adjoint, gradient, indices)) + (None,) * len(indices)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        op, derive, _, kept, _ = ctx.call
        indices = ctx.saved_tensors if kept is None else kept
        # Otherwise a jvp around this one would see a constant.
        with internals.forward_mode_enabled():
            return derive(op, tangents[1], indices or tangents[2:])


differentiably: Callable[..., Tensor] = Reorder.apply


def call_operator(op: Op, x: Tensor, operands: Operands, name: str = "") -> Tensor:
    """`name` stands for the operation's constant, if it has one."""
    return OPERATORS[type(op)][op.check](x, *op.arguments(operands, name))


def in_torch(op: Op, x: Tensor, operands: Operands, library: Any = primitives) -> Tensor:
    """As torch's own functions, which every tracer and transform knows. No index is checked."""
    if op.permutes:
        operands = op.map_indices(lambda a, _: a if a.dtype == torch.int64 else a.long(), operands)
    return op.reference(library, x, *operands)  # type: ignore[no-any-return]


def declared(schema: str, check: Check) -> tuple[str, Any]:
    """The name and the overload of a new operator, which has no kernels yet."""
    waits = (torch.Tag.cudagraph_unsafe,) if check is True else ()
    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, *waits))
    return name, getattr(torch.ops.cuperm, name).default


def define_operator(kind: type[Op], schema: str, check: Check = False) -> None:
    """The operator takes x, and then what `Op.arguments` gives."""
    defined, operator = declared(f"{schema} -> Tensor", check)
    OPERATORS.setdefault(kind, {})[check] = operator
    make: Callable[..., Op] = kind
    make, count = partial(make, check=check) if check else make, len(kind.operands)
    indexed = kind if issubclass(kind, Indexed) else None
    slots = indexed.slots if indexed else [each.name for each in kind.operands]
    of_values = [at for at, name in enumerate(slots) if name not in kind.indexed]

    def parsed(rest: tuple[Any, ...]) -> tuple[Op, Operands, str]:
        if indexed:
            return *indexed.from_arguments(rest, check), ""
        operands, settings = rest[:count], rest[count:]
        if settings and isinstance(name := settings[0], str):
            return make(named(name), *settings[1:]), operands, name
        return make(*settings), operands, ""

    def values(x: Tensor, rest: tuple[Any, ...]) -> list[Tensor]:
        return [x, *[rest[at] for at in of_values if rest[at] is not None]]

    def kernel(x: Tensor, *rest: Any) -> Any:
        op, operands, _ = parsed(rest)
        return tensors.run_operator(op, x, operands)

    def fake(x: Tensor, *rest: Any) -> Tensor:
        op, operands, _ = parsed(rest)
        return x.new_empty(checks.checked_result(op, x, operands, None), dtype=op.dtype)

    def differentiated(x: Tensor, *rest: Any) -> Tensor:
        if onnx.is_exporting():
            op, operands, _ = parsed(rest)
            return in_torch(op, x, onnx.guarded(op, x, operands), onnx.LatePrimitives())
        modes = internals.grad_modes()
        if not any(map(internals.may_need_derivative, values(x, rest))):
            with internals.below_autograd(modes):
                return operator(x, *rest)  # type: ignore[no-any-return]
        op, operands, name = parsed(rest)
        derive = partial(call_operator, name=name)
        with internals.within_operator():
            return _with_derivatives(
                op, partial(_below_autograd, modes, derive), derive, x, operands
            )

    def differentiated_publicly(keys: Any, x: Tensor, *rest: Any) -> Any:
        def below(*_: object) -> Any:
            return operator.redispatch(keys.remove(keys.highestPriorityTypeId()), x, *rest)

        if not any(map(internals.has_derivative, values(x, rest))):
            return below()
        op, operands, name = parsed(rest)
        if internals.has_storage(x):
            return _with_derivatives(op, below, partial(call_operator, name=name), x, operands)
        # Under torch.func, only torch's own functions have derivatives now. Ours still checks, and
        # its result is used so that no compiler drops it.
        checked, y = below().detach(), in_torch(op, x, operands).contiguous()
        return y.where(checked == 0, y)

    def batched(info: Any, dims: Any, x: Tensor, *rest: Any) -> tuple[Tensor, int]:
        op, _, name = parsed(rest)
        pairs = [
            (a, dim) for a, dim in zip((x, *rest), dims, strict=False) if isinstance(a, Tensor)
        ]
        stacks = (each[None] if dim is None else each.movedim(dim, 0) for each, dim in pairs)
        return op.batched(partial(call_operator, name=name), info.batch_size, *stacks), 0

    LIBRARY.impl(defined, kernel, "CompositeExplicitAutograd")
    if internals.HAS_NATIVE_AUTOGRAD:
        LIBRARY.impl(defined, differentiated, "Autograd")
    else:
        LIBRARY.impl(defined, differentiated_publicly, "Autograd", with_keyset=True)
    torch.library.register_fake(f"cuperm::{defined}", fake, lib=LIBRARY)
    torch.library.register_vmap(f"cuperm::{defined}", batched, lib=LIBRARY)


def _with_derivatives(op: Op, run: Any, derive: Caller, x: Tensor, operands: Operands) -> Tensor:
    if op.is_linear:
        return differentiably((op, run, derive), x, *operands)
    return scattering(op, run, derive, None, x, *operands)


def _below_autograd(modes: internals.GradModes, call: Caller, *arguments: Any) -> Any:
    with internals.below_autograd(modes):
        return call(*arguments)
