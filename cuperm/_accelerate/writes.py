"""Replacements for the operators that write by index."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cuperm._accelerate import gates
from cuperm._accelerate.replacement import (
    COMPLEX,
    FLOATS,
    INTEGERS,
    Override,
    Replacement,
    TermFrame,
    axis_of,
    can_index,
    lone_index,
    with_axes,
)
from cuperm._accelerate.updates import Update, replacement_for
from cuperm._backends.torch.tensors import run
from cuperm._indices.validation import MAX_LENGTH
from cuperm._layout import dense_strides
from cuperm._ops.op import Reading
from cuperm._ops.scatter import Scatter

_REDUCTIONS = {"sum": "sum", "mean": "mean", "amax": "max", "amin": "min"}


def _as_given(x: Tensor, dim: int, index: Tensor, values: Any, *_: Any, **__: Any) -> Any:
    return index, values


def _filled(x: Tensor, dim: int, index: Tensor, value: Any, **_: Any) -> Any:
    return index, x.new_full((), value)


def _fits(number: Any, dtype: torch.dtype) -> bool:
    """torch refuses a number that would overflow."""
    if dtype in INTEGERS and isinstance(number, int):
        return torch.iinfo(dtype).min <= number <= torch.iinfo(dtype).max
    if dtype in FLOATS | COMPLEX and not isinstance(number, complex):
        return not torch.finfo(dtype).max < abs(number) < torch.inf
    return number in (0, 1) and not isinstance(number, complex)


def _are_alike(x: Tensor, values: Tensor) -> bool:
    return values.dtype == x.dtype and values.device == x.device


def _by_slice(
    operator: str, reduce: str, x: Tensor, dim: int, index: Tensor, values: Tensor
) -> Update | None:
    axis = axis_of(x, dim)
    if axis is None or index.ndim != 1 or not (can_index(x, axis, index) and _are_alike(x, values)):
        return None
    if values.shape != (shape := with_axes(x.shape, axis, index.shape)):
        return None
    frame = TermFrame(axis, False, shape, values.stride())
    return Update(operator, reduce, frame, index, _as_given)


def index_add(x: Tensor, dim: int, index: Tensor, values: Tensor, *, alpha: Any = 1) -> Any:
    update = _by_slice("index_add", "sum", x, dim, index, values)
    if not update or alpha == 1:
        return update
    keeps_dtype = x.dtype not in INTEGERS or isinstance(alpha, int)
    return update._replace(alpha=alpha) if keeps_dtype and _fits(alpha, x.dtype) else None


def index_copy(x: Tensor, dim: int, index: Tensor, values: Tensor) -> Update | None:
    is_long = index.dtype == torch.int64
    return _by_slice("index_copy", "last", x, dim, index, values) if is_long else None


def index_put(
    x: Tensor,
    indices: Sequence[Any],
    values: Tensor,
    accumulate: bool = False,
    unsafe: bool = False,
) -> Update | None:
    if not ((found := lone_index(x, indices)) and _are_alike(x, values)):
        return None
    axis, index = found
    shape = with_axes(x.shape, axis, index.shape)
    try:
        strides = values.stride() if values.shape == shape else values.expand(shape).stride()
    except RuntimeError:
        return None

    def inputs(x: Tensor, indices: Sequence[Tensor], values: Tensor, *_: bool) -> Any:
        return indices[axis], values

    frame, reduce = TermFrame(axis, False, shape, strides), "sum" if accumulate else "last"
    return Update("index_put", reduce, frame, index, inputs, wraps=True)


def _by_element(
    operator: str, reduce: str, x: Tensor, dim: int, index: Tensor, values: Any
) -> Update | None:
    """The indices may cover only a corner of x and of the values, which may be one number."""
    axis, shape = axis_of(x, dim), tuple(index.shape)
    if axis is None or index.ndim != x.ndim or not can_index(x, axis, index):
        return None
    if any(n > x.shape[a] for a, n in enumerate(shape) if a != axis):
        return None
    if not isinstance(values, Tensor):
        frame = TermFrame(axis, True, shape, (0,) * x.ndim)
        return Update(operator, reduce, frame, index, _filled) if _fits(values, x.dtype) else None
    if values.ndim != x.ndim or not _are_alike(x, values):
        return None
    if any(n > m for n, m in zip(shape, values.shape, strict=True)):
        return None
    return Update(operator, reduce, TermFrame(axis, True, shape, values.stride()), index, _as_given)


def scatter(x: Tensor, dim: int, index: Tensor, values: Any) -> Update | None:
    return _by_element("scatter", "last", x, dim, index, values)


def scatter_add(x: Tensor, dim: int, index: Tensor, values: Tensor) -> Update | None:
    return _by_element("scatter_add", "sum", x, dim, index, values)


def scatter_by_name(x: Tensor, dim: int, index: Tensor, values: Any, *, reduce: str) -> Any:
    return scatter_add(x, dim, index, values) if reduce == "add" else None


def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, values: Tensor, reduce: str, *, include_self: bool = True
) -> Update | None:
    if reduce not in _REDUCTIONS or x.is_complex():
        return None
    update = _by_element("scatter_reduce", _REDUCTIONS[reduce], x, dim, index, values)
    return update and update._replace(includes_self=include_self)


def embedding_backward(
    gradient: Tensor, index: Tensor, size: int, pad: int, scales: bool
) -> Replacement | None:
    if scales or gradient.dtype not in FLOATS or not 0 < size <= MAX_LENGTH:
        return None
    if not (index.ndim and gradient.shape[:-1] == index.shape and can_index(gradient, 0, index)):
        return None
    shape = size, gradient.shape[-1]
    op = Scatter(0, False, (Reading(pad, "assert"),), (), "sum", size)
    frame = TermFrame(0, False, tuple(gradient.shape), gradient.stride())
    work = frame.work("embedding", "sum", gradient, dense_strides(shape), index)
    work = work._replace(size=size, is_new=True)
    return Replacement(work, lambda gradient, index, *_: run(op, gradient, (index,)))


def _updating(translate: Callable[..., Update | None], in_place: bool) -> Callable[..., Any]:
    def translated(x: Tensor, *arguments: Any, **options: Any) -> Replacement | None:
        update = translate(x, *arguments, **options)
        return update and replacement_for(x, update, in_place)

    return translated


def _with_in_place(name: str, gate: gates.Gate, translate: Any, counts: bool = False) -> Any:
    """The operator and its in-place form."""
    base, dot, overload = name.partition(".")
    return {
        name: Override(gate, _updating(translate, in_place=False), counts),
        f"{base}_{dot}{overload}": Override(gate, _updating(translate, in_place=True), counts),
    }


# cuperm runs none of these, but their sums are torch's, so their counts must be torch's too.
_COUNTING = "index_reduce", "index_reduce_", "index_reduce.out", "scatter_reduce.two_out"

SUMMING: dict[str, Override] = {
    **_with_in_place("index_add", gates.by_slice, index_add),
    **_with_in_place("scatter.reduce", gates.by_element, scatter_by_name),
    **_with_in_place("scatter.value_reduce", gates.by_element, scatter_by_name),
    **_with_in_place("scatter_add", gates.by_element, scatter_add),
    **_with_in_place("scatter_reduce.two", gates.by_element, scatter_reduce, counts=True),
    "_index_put_impl_": Override(gates.index_put, _updating(index_put, in_place=True)),
    **dict.fromkeys(_COUNTING, Override(gates.by_element, lambda *_, **__: None, counts=True)),
}
OVERRIDES = SUMMING | {
    **_with_in_place("index_copy", gates.by_slice, index_copy),
    **_with_in_place("scatter.src", gates.by_element, scatter),
    **_with_in_place("scatter.value", gates.by_element, scatter),
    "embedding_dense_backward": Override(gates.embedding_backward, embedding_backward),
}
