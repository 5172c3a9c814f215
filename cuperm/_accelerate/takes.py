"""Replacements for the operators that read by index."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from cuperm._accelerate import gates
from cuperm._accelerate.replacement import (
    Override,
    Replacement,
    TermFrame,
    allocated,
    axis_of,
    can_index,
    lone_index,
    with_axes,
)
from cuperm._backends.torch.tensors import run
from cuperm._layout import dense_strides
from cuperm._ops.device import Take
from cuperm._ops.op import Shape


def index_select(x: Tensor, dim: int, index: Tensor) -> Replacement | None:
    axis = axis_of(x, dim)
    if axis is None or index.ndim != 1 or not can_index(x, axis, index):
        return None
    shape = with_axes(x.shape, axis, index.shape)
    op = Take(axis, False, None, "assert", wraps=False)
    frame = TermFrame(axis, False, shape, dense_strides(shape))
    work = frame.work("index_select", "take", x, x.stride(), index)
    return Replacement(work, lambda x, _, index: run(op, x, (index,)))


def gather(x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Replacement | None:
    axis = axis_of(x, dim)
    if axis is None or index.ndim != x.ndim or not can_index(x, axis, index):
        return None
    shape, strides = tuple(index.shape), x.stride()
    read = with_axes(shape, axis, [x.shape[axis]])  # the indices may cover only a corner of x
    if any(ours > whole for ours, whole in zip(read, x.shape, strict=True)):
        return None
    op, is_whole = Take(axis, True, None, "assert", wraps=False), read == x.shape

    def take(x: Tensor, _: int, index: Tensor, **__: object) -> Any:
        return run(op, x if is_whole else x.as_strided(read, strides), (index,))

    frame = TermFrame(axis, True, shape, dense_strides(shape))
    return Replacement(frame.work("gather", "take", x, strides, index), take)


def index(x: Tensor, indices: Sequence[Tensor | None]) -> Replacement | None:
    if not (found := lone_index(x, indices)):
        return None
    axis, index = found
    shape, op = with_axes(x.shape, axis, index.shape), Take(axis, False, None, "assert")
    strides = _indexed_strides(x, axis, index, shape)
    is_dense = strides == dense_strides(shape)

    def take(x: Tensor, indices: Sequence[Tensor]) -> Any:
        return run(op, x, (indices[axis],), None if is_dense else allocated(x, shape, strides))

    work = TermFrame(axis, False, shape, strides).work("index", "take", x, x.stride(), index)
    return Replacement(work, take)


def _indexed_strides(x: Tensor, axis: int, index: Tensor, shape: Shape) -> Shape:
    """The strides that TensorIterator gives the result, from those of x and then of the index."""
    if x.is_contiguous() and index.is_contiguous() and 1 not in shape:
        return dense_strides(shape)
    spread = index.reshape(with_axes((1,) * x.ndim, axis, index.shape)).expand(shape)
    inputs = with_axes(x.stride(), axis, (0,) * index.ndim), spread.stride()

    def is_slower(a: int, b: int) -> bool | None:
        for strides in inputs:
            if strides[a] and strides[b] and (strides[a] != strides[b] or shape[a] > shape[b]):
                return strides[a] >= strides[b]
        return None

    # An insertion sort, fastest first, which steps over the axes that it cannot compare
    order = list(range(len(shape)))[::-1]
    for last in range(1, len(order)):
        at = last
        for before in range(last - 1, -1, -1):
            if (must_swap := is_slower(order[before], order[at])) is False:
                break
            if must_swap:
                order[before], order[at], at = order[at], order[before], before
    dense = dense_strides(tuple([shape[a] for a in reversed(order)]))[::-1]
    return tuple([dense[order.index(a)] for a in range(len(shape))])


OVERRIDES = {
    "index_select": Override(gates.index_select, index_select),
    "gather": Override(gates.gather, gather),
    "index.Tensor": Override(gates.index, index),
}
