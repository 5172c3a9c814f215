"""Calls that a compiler, a tracer, a transform or a tensor subclass must see.

They go through the operators of torch.ops.cuperm, since a direct launch would be invisible.
Exported programs store those operators' schemas. Dynamo traces this file.
"""

from collections.abc import Sequence
from operator import index
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from cuperm._backends.torch import checks, internals, onnx
from cuperm._backends.torch.linear import LIBRARY, call_operator, define_operator, in_torch
from cuperm._backends.torch.scatter_operators import call_update, update_by_copy
from cuperm._dynamo import run_while_tracing
from cuperm._indices.static import named
from cuperm._layout import Layout
from cuperm._ops import rules
from cuperm._ops.copy import Add, Transpose
from cuperm._ops.device import DevicePermute, Take, TakeAdjoint
from cuperm._ops.extents import is_known
from cuperm._ops.op import Op, Operands
from cuperm._ops.scatter import ScatterInto
from cuperm._ops.static import StaticPermute, StaticTake

_PERMUTING = "Tensor x, Tensor indices, int axis, bool inverse"
_TAKING = "Tensor indices, int axis, bool along, SymInt? pad_index"

define_operator(StaticPermute, "permute(Tensor x, str order, int axis, bool inverse)")
define_operator(DevicePermute, f"permute_by_buffer({_PERMUTING})")
define_operator(DevicePermute, f"permute_checked({_PERMUTING})", check=True)
define_operator(DevicePermute, f"permute_asserted({_PERMUTING})", check="assert")
define_operator(DevicePermute, f"permute_by_module({_PERMUTING})", check="buffer")
define_operator(Take, f"take(Tensor x, {_TAKING})")
define_operator(Take, f"take_checked(Tensor x, {_TAKING})", check=True)
define_operator(Take, f"take_asserted(Tensor x, {_TAKING})", check="assert")
define_operator(TakeAdjoint, f"take_adjoint(Tensor y, {_TAKING}, SymInt[] shape)")
define_operator(StaticTake, "index_map(Tensor x, str order, int axis, bool adjoint)")
define_operator(Transpose, "transpose(Tensor x, int[] axes)")
define_operator(Add, "add(Tensor a, Tensor b)")

# A compiled graph holds only a constant's key, and may run after its Permutation is gone.
_compiled: set[object] = set()


def define_private(schema: str, kernel: Any, fake: Any, tag: torch.Tag) -> Any:
    """An operator that only cuperm calls, and only where it needs no derivative or `vmap` rule."""
    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, tag))
    LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"cuperm::{name}", fake, lib=LIBRARY)
    return getattr(torch.ops.cuperm, name).default


def apply(op: Op, x: Tensor, operands: Operands, out: Tensor | None) -> Tensor:
    checks.check_tensor(x, op.input_name)
    checks.check_operands(op, x, operands)
    if out is None:
        return _fresh(op, x, operands)
    checks.checked_result(op, x, operands, out)
    if not op.updates:
        refuse_gradient(x, operands, out)
    if not is_dynamo_compiling():
        checks.check_storage(out, op.output_name)
    if not (out.is_contiguous() or _is_nested(out.shape, out.stride())):
        # This specializes a compiled graph to one shape.
        shape, strides = [index(n) for n in out.shape], [index(s) for s in out.stride()]
        _check_layout(tuple(shape), tuple(strides), op.output_name)
    if not isinstance(op, ScatterInto):
        return out.copy_(_fresh(op, x, operands))
    operands = op.map_indices(lambda indices, _: _readable(op, x, indices), operands)
    # `torch.func.functionalize` refuses an operator that mutates.
    is_transformed = not is_dynamo_compiling() and internals.are_transforms_active()
    return (update_by_copy if is_transformed else call_update)(op, x, operands, out)


def refuse_gradient(x: Tensor, operands: Operands, out: Tensor) -> None:
    if any(each.requires_grad for each in (x, *operands, out)) and torch.is_grad_enabled():
        raise RuntimeError(
            "out= does not support automatic differentiation, but "
            f"{'out' if out.requires_grad else 'an input'} requires grad; call it without out="
        )


def _fresh(op: Op, x: Tensor, operands: Operands) -> Tensor:
    operands = op.map_indices(lambda indices, _: _readable(op, x, indices), operands)
    if not is_dynamo_compiling() and (not op.is_exportable or onnx.is_exporting()):
        return in_torch(op, x, onnx.guarded(op, x, operands))
    return call_operator(op, x, operands, "" if op.constant is None else _name_of(op.constant))


def _readable(op: Op, x: Tensor, indices: Any) -> Any:
    # A compiler may capture an unchecked call, but knows to keep this copy out of its graph.
    return indices if op.check is True or indices.device == x.device else indices.to(x.device)


def _name_of(constant: Any) -> Any:
    """A short key where the graph stays in this process; otherwise the indices themselves."""
    if not is_dynamo_compiling():
        return constant.serialize()
    _prepare(constant.key, is_exporting := _is_exporting())
    return constant.text if is_exporting else constant.key


def as_held(indices: Any) -> Any:
    """The array of an `Indices`, for Dynamo. Strict export would lose a NumPy array's values."""
    return _as_constant(indices) if isinstance(indices, np.ndarray) and _is_exporting() else indices


@run_while_tracing
def _as_constant(indices: Any) -> Tensor:
    return torch.as_tensor(indices).clone()


@run_while_tracing
def _is_exporting() -> bool:
    """This runs outside the trace, since in torch 2.11 Dynamo would always answer yes."""
    return torch.compiler.is_exporting()


@run_while_tracing
def _prepare(key: str, is_serialized: bool) -> bool:
    if is_serialized:
        named(key).serialize()
    else:
        _compiled.add(named(key))
    return True


def _is_nested(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether each axis steps over all the faster ones, in terms that leave sizes symbolic."""
    axes = [(n, stride) for n, stride in zip(shape, strides, strict=True) if not is_known(n <= 1)]
    for at, (_, stride) in enumerate(axes):
        reach = 0
        for n, other in axes[:at] + axes[at + 1 :]:
            if not is_known(other > stride):
                reach += (n - 1) * other
        if not is_known(stride > reach):
            return False
    return True


@run_while_tracing
def _check_layout(shape: tuple[int, ...], strides: tuple[int, ...], name: str) -> bool:
    rules.check_out_layout(Layout(shape, strides, 1, 0), name)
    return True
