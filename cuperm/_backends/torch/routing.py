"""Sends a torch call the cheapest way that is right: to the kernels, autograd, or the operators."""

from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from cuperm._backends.torch import checks, operators, proxies, tensors
from cuperm._backends.torch.internals import (
    PLAIN_TYPES,
    has_storage,
    increment_version,
    is_batched_gradient,
    is_plain,
    refuse_update,
    unwrapped,
)
from cuperm._backends.torch.linear import differentiably
from cuperm._backends.torch.scatter_derivatives import scattering
from cuperm._backends.torch.scatter_operators import apart_from
from cuperm._backends.torch.sharding import is_dtensor
from cuperm._backends.torch.tensors import explain, run, uploaded
from cuperm._indices.validation import checked_integer, refuse_masked
from cuperm._ops.copy import Add, Transpose
from cuperm._ops.device import Take
from cuperm._ops.op import Check, Op, Operands, Reading
from cuperm._ops.scatter import Scatter
from cuperm._runtime import owners
from cuperm._runtime.executor import execute

__all__ = ["apply", "copy_indices", "explain", "may_own", "name", "restored", "stored_device"]

name = "torch"

_SEQUENCES = (list, tuple, range)
_checking = lru_cache(partial(Take, 0, False))


def apply(op: Op, x: Tensor, operands: Operands, out: Tensor | None) -> Any:
    if is_dynamo_compiling() or not is_plain(x):
        return _apply_indirectly(op, x, operands, out)
    requires_grad = x.requires_grad
    for each in operands if out is None else operands + (out,):  # noqa: RUF005
        if type(each) not in PLAIN_TYPES:
            return _apply_indirectly(op, x, operands, out)
        requires_grad |= each.requires_grad
    if requires_grad and torch.is_grad_enabled():
        if out is None and op.is_linear:
            return differentiably((op, run, _derive), unwrapped(x), *operands)
        return _scatter_differentiably(op, x, operands, out)
    if out is None:
        if not operands and x.is_cpu:
            return tensors.library.on_cpu(op, x)
        return execute(tensors.library, op, x, operands, None)
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise _inference_error(op)
    execute(tensors.library, op, x, operands, out)
    increment_version((out,))
    return out


def _inference_error(op: Op) -> RuntimeError:
    return RuntimeError(
        f"{op.output_name} is an inference tensor; it can be written only in inference mode"
    )


def _scatter_differentiably(op: Op, x: Tensor, operands: Operands, out: Tensor | None) -> Tensor:
    inputs = [unwrapped(each) for each in (x, *operands)]
    if out is not None:
        if not op.updates:
            operators.refuse_gradient(x, operands, out)
        if out.is_inference():
            raise _inference_error(op)
        refuse_update(out)
        inputs = apart_from(out, *inputs)
    return scattering(op, run, _derive_scatter, out, *inputs)


def may_own(indices: Tensor, is_new: bool) -> bool:
    if is_dynamo_compiling() or not (is_plain(indices) and has_storage(indices)):
        return False
    return is_new or not (indices.is_cuda and torch.cuda.is_current_stream_capturing())


def stored_device(x: Tensor) -> Tensor:
    """An empty tensor, which `torch.load` moves as its `map_location` says."""
    return x.new_empty(0, dtype=torch.uint8)


def restored(values: Any, device: Tensor) -> Tensor:
    return torch.from_numpy(values).to(device.device)


def copy_indices(indices: Any, size: int, reading: Reading, check: Check) -> Any:
    if not (isinstance(indices, Tensor) and may_own(indices, is_new=True)):
        return _traced_copy(indices, size, Take(0, False, reading.pad, check))
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False):  # so that autograd may save the copy later
            return copy_indices(indices, size, reading, check)
    checks.check_indices(indices)
    checks.check_storage(indices, "indices")
    copy = indices.clone(memory_format=torch.contiguous_format)
    if check:  # A take of nothing only checks.
        nothing = copy.new_empty((size, 0), dtype=torch.uint8)
        run(_checking(reading.pad, check), nothing, (copy,))
    owners.register(tensors.library, copy, view := copy.detach(), size, reading)
    return view


def _traced_copy(indices: Any, size: int, checking: Take) -> Tensor:
    if not isinstance(indices, Tensor):  # which only Dynamo passes
        indices = _as_tensor(checking.as_meant(indices), "indices", None)
    checks.check_indices(indices)
    if is_dtensor(indices):
        raise TypeError(
            "indices is a DTensor; make the Indices from its to_local() or full_tensor()"
        )
    if not checking.check:
        return operators.apply(Transpose(range(indices.ndim)), indices, (), None)
    # The copy depends on the check, so that no compiler drops it.
    zeros = operators.apply(checking, indices.new_zeros(1).expand(size), (indices,), None)
    return operators.apply(Add(), indices, (zeros,), None)


def _derive(op: Op, gradient: Tensor, operands: Operands) -> Any:
    is_traced = is_dynamo_compiling() or is_batched_gradient(gradient)
    return (operators.apply if is_traced else apply)(op, gradient, operands, None)


def _derive_scatter(op: Op, x: Tensor, operands: Operands) -> Any:
    """Here any operand may be the gradient. Only an operator can run a scatter with a base."""
    has_base = isinstance(op, Scatter) and "base" in op.names
    if has_base or is_dynamo_compiling() or any(map(is_batched_gradient, (x, *operands))):
        return operators.apply(op, x, operands, None)
    return apply(op, x, operands, None)


def _apply_indirectly(op: Op, x: Tensor, operands: Operands, out: Tensor | None) -> Any:
    """For a call that is traced or transformed, or whose indices are no tensor."""
    if any(isinstance(each, Proxy) for each in (x, *operands, out)):
        return proxies.apply(op, x, operands, out)
    pairs = zip(op.operands, operands, strict=True)
    if any(o.is_indices and not isinstance(a, Tensor) for o, a in pairs):
        if not is_dynamo_compiling():
            checks.check_values(op, operands)
            op, operands = uploaded(op, x, operands, lambda each: isinstance(each, Tensor))
            return apply(op, x, operands, out)
        operands = op.map_indices(lambda a, name: _as_tensor(op.as_meant(a), name, x), operands)
    if any(map(is_dtensor, (x, *operands, out))):
        from cuperm._backends.torch.sharding import dtensors

        return dtensors.apply(apply, op, x, operands, out)
    return operators.apply(op, x, operands, out)


def _as_tensor(indices: Any, name: str, x: Tensor | None) -> Tensor:
    """What `on_host` reads, in steps that Dynamo can trace."""
    if not isinstance(indices, _SEQUENCES):
        refuse_masked(indices, name)
        checks.check_indices(tensor := torch.as_tensor(indices), x, name)
        return tensor
    if _has_arrays(indices):
        rows = [_as_tensor(row, name, x) for row in indices]
        return torch.stack([row.to((rows[0] if x is None else x).device) for row in rows])
    return torch.tensor(_integers(indices), dtype=torch.int64, device="cpu")


def _has_arrays(nested: Any) -> bool:
    if isinstance(nested, _SEQUENCES):
        return any(type(each) is not int and _has_arrays(each) for each in nested)
    return isinstance(nested, (Tensor, np.ndarray, np.generic))


def _integers(nested: Any) -> Any:
    if isinstance(nested, _SEQUENCES):
        return [each if type(each) is int else _integers(each) for each in nested]
    return checked_integer(nested, "an index")
