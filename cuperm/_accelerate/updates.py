"""The one form to which all operators that write by index are translated."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cuperm._accelerate.replacement import (
    COMPLEX,
    FLOATS,
    DeclinedError,
    Replacement,
    TermFrame,
    allocated,
    with_axes,
)
from cuperm._backends.torch import internals
from cuperm._backends.torch.tensors import run
from cuperm._layout import Layout, dense_strides, overlaps_itself
from cuperm._ops.copy import Transpose
from cuperm._ops.op import Reading
from cuperm._ops.scatter import Scatter, ScatterInto


class Update(NamedTuple):
    operator: str
    reduce: str
    frame: TermFrame  # the terms are a view of the values, with this shape and these strides
    indices: Tensor
    inputs: Callable[..., tuple[Tensor, Tensor]]  # the indices and the values, from the arguments
    wraps: bool = False
    includes_self: bool = True
    alpha: Any = 1  # which multiplies the values


def replacement_for(x: Tensor, update: Update, in_place: bool) -> Replacement | None:
    operator, reduce, frame, index, inputs, wraps, includes_self, alpha = update
    whole, axis = tuple(x.shape), frame.axis
    strides = x.stride() if in_place else dense_strides(whole)
    if not _reduces(x.dtype, reduce) or overlaps_itself(Layout(whole, strides, 1, 0)):
        return None
    work, reordered = frame.work(operator, reduce, x, strides, index), None
    # The kernels coalesce only if the terms lie as the array does.
    if work.is_transposed and len(frame.shape) == len(whole) and all(frame.strides):
        like_x = Layout(frame.shape, strides, 1, 0)
        reordered = like_x.ordered_like(like_x).strides
        work = frame._replace(strides=reordered).work(operator, reduce, x, strides, index)
        work = work._replace(is_transposed=True)
    work = work._replace(excludes_self=not includes_self, is_new=not in_place)
    written = with_axes(frame.shape, axis, [whole[axis]]) if frame.along else whole
    write = _Writer(frame, reduce, whole[axis], wraps).writing(includes_self)

    def apply(x: Tensor, *arguments: Any, **options: Any) -> Tensor:
        index, values = inputs(x, *arguments, **options)
        if in_place and (internals.share_storage(x, values) or internals.share_storage(x, index)):
            raise DeclinedError  # torch knows which overlaps it refuses
        if values.shape != frame.shape:
            values = values.as_strided(frame.shape, frame.strides)
        if alpha != 1:
            values = values * alpha
        if reordered:
            copy = allocated(values, frame.shape, reordered)
            values = run(Transpose(range(len(whole))), values, (), copy)
        y = x if in_place else allocated(x, whole, strides).copy_(x)
        write(y if written == whole else y.as_strided(written, strides), index, values)
        return y

    return Replacement(work, apply)


def _reduces(dtype: torch.dtype, reduce: str) -> bool:
    if reduce == "mean":
        return dtype in FLOATS
    return reduce == "last" or (dtype != torch.bool and (reduce == "sum" or dtype not in COMPLEX))


class _Writer:
    """If one of these methods runs out of memory, torch's kernel can still start over."""

    def __init__(self, frame: TermFrame, reduce: str, size: int, wraps: bool) -> None:
        self._how = frame.axis, frame.along, (Reading(None, "assert", wraps=wraps),), ()
        self._axis, self._reduce, self._size = frame.axis, reduce, size
        self._into = ScatterInto(*self._how, "sum" if reduce == "mean" else reduce, size)

    def writing(self, includes_self: bool) -> Callable[[Tensor, Tensor, Tensor], None]:
        if self._reduce == "mean":
            return self._mean_with_self if includes_self else self._mean
        return self._update if includes_self else self._reset_and_update

    def _update(self, y: Tensor, index: Tensor, values: Tensor) -> None:
        run(self._into, values, (index,), y)

    def _reset_and_update(self, y: Tensor, index: Tensor, values: Tensor) -> None:
        identity = values.new_full((), _identity(values.dtype, self._reduce))
        resetting = ScatterInto(*self._how, "last", self._size)
        run(resetting, identity.expand(values.shape), (index,), y)
        self._update(y, index, values)

    def _mean(self, y: Tensor, index: Tensor, values: Tensor) -> None:
        means = run(Scatter(*self._how, "mean", self._size), values, (index,))
        torch.where(self._counts(index, values) > 0, means, y, out=y)

    def _mean_with_self(self, y: Tensor, index: Tensor, values: Tensor) -> None:
        counts = self._counts(index, values).add_(1)
        self._update(y, index, values)
        y.div_(counts)

    def _counts(self, index: Tensor, values: Tensor) -> Any:
        """They have extent 1 along the axes that share their indices."""
        pairs = enumerate(zip(index.shape, index.stride(), strict=True))
        shape = [extent if stride or a == self._axis else 1 for a, (extent, stride) in pairs]
        one = values.new_ones((), dtype=torch.promote_types(values.dtype, torch.float32))
        distinct = index.as_strided(shape, index.stride())
        return run(Scatter(*self._how, "sum", self._size), one.expand(shape), (distinct,))


def _identity(dtype: torch.dtype, reduce: str) -> float:
    if reduce == "sum":
        return 0
    if dtype in FLOATS:
        return -torch.inf if reduce == "max" else torch.inf
    return torch.iinfo(dtype).min if reduce == "max" else torch.iinfo(dtype).max
