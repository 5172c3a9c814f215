"""What the replacements of torch's operators have in common.

A translator has the signature of its aten operator. From the layouts of the arguments alone, it
gives a `Replacement`, or None if cuperm cannot run the call or torch would refuse it.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cuperm._accelerate.gates import Gate
from cuperm._accelerate.work import Indexing, Work, common_run, fastest_axis
from cuperm._backends.torch import tensors
from cuperm._indices.validation import MAX_LENGTH
from cuperm._ops.op import Shape

FLOATS = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
INTEGERS = {torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
COMPLEX = {torch.complex64, torch.complex128}
DTYPES = FLOATS | INTEGERS | COMPLEX | {torch.bool}  # those that all of torch's kernels have
INDEX_DTYPES = (torch.int32, torch.int64)


class DeclinedError(ValueError):
    """This call is torch's after all, and nothing has been written."""


class Replacement(NamedTuple):
    work: Work
    run: Callable[..., Tensor]  # it takes the operator's arguments


class Override(NamedTuple):
    gate: Gate
    translate: Callable[..., Replacement | None]
    counts: bool = False  # torch's kernel may call another operator to count the terms


def allocated(like: Tensor, shape: Shape, strides: Shape) -> Tensor:
    return tensors.library.allocator(like.get_device())(shape, strides, like.dtype)


def axis_of(x: Tensor, dim: int) -> int | None:
    """The axis from the front, or None if x has no such axis."""
    return dim % x.ndim if -x.ndim <= dim < x.ndim else None


def can_index(x: Tensor, axis: int, index: Tensor) -> bool:
    return (
        x.dtype in DTYPES
        and index.dtype in INDEX_DTYPES
        and index.device == x.device
        and x.shape[axis] <= MAX_LENGTH
        and min(x.numel(), index.numel()) > 0
    )


def lone_index(x: Tensor, indices: Sequence[Tensor | None]) -> tuple[int, Tensor] | None:
    """The axis and the indices of `x[:, ..., indices]`, if that is what `indices` says."""
    given = [(axis, each) for axis, each in enumerate(indices) if each is not None]
    if len(given) != 1 or len(indices) > x.ndim or not can_index(x, *given[0]):
        return None
    return given[0] if given[0][1].numel() > 1 else None


def with_axes(shape: Sequence[int], axis: int, axes: Sequence[int]) -> Shape:
    return (*shape[:axis], *axes, *shape[axis + 1 :])


class TermFrame(NamedTuple):
    """How the terms of a call lie beside the array that it indexes."""

    axis: int
    along: bool  # the indices have the terms' shape, as in `gather`
    shape: Shape  # of the terms
    strides: Shape

    def work(
        self, operator: str, reduce: Any, x: Tensor, x_strides: Shape, index: Tensor
    ) -> Indexing:
        axis, along, shape, strides = self
        if along:
            pairs = enumerate(zip(shape, index.stride(), strict=True))
            varying = [a for a, (extent, stride) in pairs if stride and extent > 1 and a != axis]
        else:  # the axes of the indices count as one
            varying, end = [], axis + index.ndim
            shape = (*shape[:axis], index.numel(), *shape[end:])
            strides = (*strides[:axis], *strides[end - 1 :])
        fastest = fastest_axis(shape, strides)
        return Indexing(
            operator=operator,
            reduce=reduce,
            itemsize=x.itemsize,
            is_float=x.dtype not in INTEGERS,
            elements=prod(shape),
            length=shape[axis],
            size=x.shape[axis],
            step=x_strides[axis],
            run=common_run(shape, x_strides, strides, (axis, *varying)),
            groups=prod([shape[a] for a in varying]),
            outer_groups=prod([shape[a] for a in varying if a < axis]),
            is_transposed=fastest >= 0 and fastest != fastest_axis(shape, x_strides),
        )
