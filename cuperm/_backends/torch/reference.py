"""Runs operations in torch's own functions, for tensors that no kernel serves."""

from collections.abc import Callable
from functools import partial
from operator import methodcaller

import torch
from torch import Tensor

from cuperm._backends.torch import checks, primitives
from cuperm._backends.torch.primitives import raw
from cuperm._layout import Layout, dense_strides
from cuperm._ops.copy import Transpose
from cuperm._ops.op import Op, Operands
from cuperm._ops.scatter import ScatterInto
from cuperm._ops.static import StaticPermute

# `index_select` keeps every bit of these, and none has a conjugate bit.
_SELECTABLE = {
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
}


def run(op: Op, x: Tensor, operands: Operands, out: Tensor | None) -> Tensor:
    """For a call that has passed its checks."""
    dtype, operands = op.dtype or x.dtype, op.in_bounds(primitives, x, *operands)
    # torch adds no wide unsigned types, but signed ones wrap to the same bits.
    if not (op.widens or (op.sums and (dtype.is_floating_point or dtype.is_complex))):
        pairs = zip(op.operands, operands, strict=True)
        x, operands = raw(x), tuple([a if o.is_indices else raw(a) for o, a in pairs])
    if out is None:
        y: Tensor = op.reference(primitives, x, *operands)
        return _compact(y).view(dtype)
    checks.check_out_layout(op, out)
    if not isinstance(op, ScatterInto):
        raw(out).copy_(raw(op.reference(primitives, x, *operands)))
    elif not out.is_meta:
        op.update(primitives, out.detach().view(x.dtype), x, *operands)
    return out


def _compact(y: Tensor) -> Tensor:
    """With exactly the strides that a compiler expects, even along axes of extent 1."""
    strides = dense_strides(tuple(y.shape))
    return y if y.stride() == strides else y.new_empty(y.shape).copy_(y)


def run_cached(op: Op, x: Tensor, checked: Callable[..., Tensor]) -> Tensor:
    """Runs an operation that has no operands on a CPU tensor.

    The checks take many times as long as torch needs for a small array, so if one torch function
    does the work, only the first call with each layout goes through `checked`.
    """
    try:
        key, storage = (x.shape, x.stride(), x.dtype), x.untyped_storage()
        room = storage.data_ptr() and storage.nbytes() - x.storage_offset() * x.itemsize
    except RuntimeError:  # x is not dense, or has no memory
        return checked(op, x, (), None)
    if (known := op.cpu_calls.get(key)) and known[0] <= room and not x.is_neg():
        return known[1](x)  # type: ignore[no-any-return]
    y = checked(op, x, (), None)
    is_new = not known and x.dtype in _SELECTABLE and 0 < y.numel() < primitives.LARGE
    if is_new and (function := _as_one_function(op)):
        reach = Layout(tuple(x.shape), x.stride(), 1, 0).span[1] * x.itemsize
        op.cpu_calls.add(key, (reach, function))
    return y


def _as_one_function(op: Op) -> Callable[[Tensor], Tensor] | None:
    if isinstance(op, Transpose):
        return partial(primitives.transpose, axes=op.axes)
    if not (isinstance(op, StaticPermute) and (static := op.selected)):
        return None
    indices = static.tables.setdefault("cpu", torch.tensor(static.indices, device="cpu"))
    return methodcaller("index_select", op.axis, indices)
