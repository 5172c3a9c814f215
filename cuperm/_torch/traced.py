"""Calls that something is watching: a compiler, a tracer, a transform or a tensor subclass.

They go through the registered operators, since a direct launch would be invisible. Dynamo traces
this file.
"""

from typing import Any

import torch
from torch import Tensor

from cuperm import _rules
from cuperm._arrays.torch_tensors import check_tensor
from cuperm._compiler import is_imported, run_while_tracing
from cuperm._indices import checked_integer
from cuperm._order import Order, named
from cuperm._planning.layout import Layout
from cuperm._torch import operators
from cuperm._torch.sharding import is_dtensor, on_shards

# A compiled graph holds only an order's key, and may run after its Permutation is gone.
_compiled: set[Order] = set()


@run_while_tracing
def _prepare(key: str, spelled_out: bool) -> bool:
    if spelled_out:
        named(key).spell_out()
    else:
        _compiled.add(named(key))
    return True


def _name_of(order: Order) -> str:
    """A short key where the graph stays in this process; otherwise the indices themselves."""
    if not torch.compiler.is_dynamo_compiling():
        return order.spell_out()
    is_exporting = torch.compiler.is_exporting()
    _prepare(order.key, is_exporting)
    return order.text if is_exporting else order.key


def permute(x: Tensor, order: Order, axis: int, inverse: bool) -> Tensor:
    check_tensor(x, "x")
    if is_dtensor(x):
        return on_shards(x, axis, lambda shard: permute(shard, order, axis, inverse))
    if _is_exporting_onnx():
        indices = (order.inverse if inverse else order).indices
        return x.index_select(axis, torch.tensor(indices, device=x.device))
    return operators.permute(x, _name_of(order), axis, inverse)


def permute_by(x: Tensor, indices: Any, axis: int, inverse: bool, is_buffer: bool) -> Tensor:
    if is_dtensor(indices):
        indices = indices.full_tensor()
    if is_dtensor(x):
        return on_shards(
            x, axis, lambda shard: permute_by(shard, indices, axis, inverse, is_buffer)
        )
    if _is_exporting_onnx():
        return x.index_select(axis, (indices.argsort() if inverse else indices).to(x.device))
    operator = operators.permute_by_buffer if is_buffer else operators.permute_checked
    return operator(x, indices, axis, inverse)


def transpose(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    check_tensor(x, "x")
    return x.permute(axes).contiguous() if _is_exporting_onnx() else operators.transpose(x, axes)


def add(a: Tensor, b: Tensor) -> Tensor:
    return a + b if _is_exporting_onnx() else operators.add(a, b)


def as_tensor(indices: Any) -> Tensor:
    if not isinstance(indices, (list, tuple, range)):
        return torch.as_tensor(indices)
    checked = [i if type(i) is int else checked_integer(i, "an index") for i in indices]
    return torch.tensor(checked, dtype=torch.int64, device="cpu")


def into(out: Tensor | None, y: Tensor) -> Tensor:
    if out is None:
        return y
    if not out.is_contiguous():
        _check_layout(tuple([int(n) for n in out.shape]), tuple([int(s) for s in out.stride()]))
    return out.copy_(y)


@run_while_tracing
def _check_layout(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    _rules.check_out_layout(Layout(shape, strides, 1, 0))
    return True


def _is_exporting_onnx() -> bool:
    if torch.compiler.is_dynamo_compiling():
        return False
    return is_imported("torch.onnx") and torch.onnx.is_in_onnx_export()
