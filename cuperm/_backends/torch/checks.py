"""What a call requires of torch tensors."""

from functools import reduce
from operator import and_

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from cuperm import _layout
from cuperm._backends.torch import internals, primitives
from cuperm._ops import rules
from cuperm._ops.op import Op, Operands


def checked_result(op: Op, x: Tensor, operands: Operands, out: Tensor | None) -> tuple[int, ...]:
    """The result's shape, after all checks that read no memory."""
    check_tensor(x, op.input_name)
    check_operands(op, x, operands)
    shape = op.result(x, *operands)
    if out is not None:
        check_tensor(out, op.output_name)
        rules.check_like(x, shape, out, op.output_name)
    return shape


def check_operands(op: Op, x: Tensor, operands: Operands) -> None:
    for operand, array in zip(op.operands, operands, strict=True):
        if operand.is_indices:
            check_indices(array, x, operand.argument)
        else:
            check_tensor(array, operand.argument)


def check_values(op: Op, operands: Operands) -> None:
    """For a call whose indices may still be in any form."""
    for operand, array in zip(op.operands, operands, strict=True):
        if not operand.is_indices:
            check_tensor(array, operand.argument)


def check_tensor(x: object, name: str) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} is of type {type(x).__name__}; it must be a torch.Tensor")
    if not is_dense(x):
        kind = "nested" if x.is_nested else "quantized" if x.is_quantized else x.layout
        raise TypeError(f"{name} is a {kind} tensor; it must be a plain dense one")


def is_dense(x: Tensor) -> bool:
    # Dynamo may not ask for the layout in a backward pass. An operator's fake kernel asks again.
    is_strided = is_dynamo_compiling() or x.layout == torch.strided
    return is_strided and not (x.is_nested or x.is_quantized)


def check_indices(indices: Tensor, x: Tensor | None = None, name: str = "indices") -> None:
    check_tensor(indices, name)
    if indices.is_floating_point() or indices.is_complex() or indices.dtype == torch.bool:
        raise TypeError(f"{name} has dtype {indices.dtype}; it must hold integers")
    if indices.is_meta and x is not None and not x.is_meta:
        raise ValueError(
            "the indices are on the meta device; for a module, load a state_dict first"
        )


def are_right(op: Op, x: Tensor, *operands: Tensor) -> Tensor:
    """Whether the check on the host would pass, as a 0-d tensor, so that nothing waits."""
    if op.permutes:
        return _are_permutations(op, x, *operands)
    each = zip(operands, op.lengths(x, *operands), op.readings, strict=False)
    answers = [_are_in_range(a, length, how.pad) for a, length, how in each if how.check]
    return reduce(and_, answers)


def _are_in_range(indices: Tensor, length: int, pad: int | None) -> Tensor:
    is_valid = primitives.positions(indices, length, None) >= 0
    if pad is None or (pad < 0 and not indices.is_signed()):
        return is_valid.all()
    return (is_valid | (indices.long() == pad)).all()


def _are_permutations(op: Op, x: Tensor, indices: Tensor) -> Tensor:
    positions = primitives.positions(indices, x.shape[op.axis], None)
    axis = op.axis if indices.ndim > 1 else 0
    # Every position is hit by a valid index only if no index is out of range or repeated.
    named = (positions * 0).scatter(axis, positions.clamp(min=0), (positions >= 0).long())
    return (named > 0).all()


def check_out_layout(op: Op, out: Tensor) -> None:
    rules.check_out_layout(_layout.Layout(tuple(out.shape), out.stride(), 1, 0), op.output_name)


def check_storage(x: Tensor, name: str) -> None:
    """A tensor that only stands for another, such as a fake or batched one, passes."""
    if internals.is_zero_tensor(x):
        _layout.check_storage(x, 0, name)
    elif internals.has_storage(x) and (storage := x.untyped_storage()).device.type != "meta":
        _layout.check_storage(x, storage.nbytes(), name)
