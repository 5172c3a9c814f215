"""NumPy arrays, which NumPy itself reorders."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuperm import _rules
from cuperm._compiler import untraced
from cuperm._order import Order
from cuperm._planning.layout import Layout


@untraced
def permute(order: Order, inverse: bool, x: NDArray[Any], axis: int, out: Any) -> Any:
    _check(order, x, axis)
    return _into(out, x.take((order.inverse if inverse else order).indices, axis))


@untraced
def permute_once(indices: Any, x: NDArray[Any], axis: int, out: Any) -> Any:
    return permute(Order.for_one_call(indices, is_capturing=False), False, x, axis, out)


@untraced
def transpose(x: NDArray[Any], axes: tuple[int, ...], out: Any) -> Any:
    _rules.check_numpy_dtype(x.dtype)
    moved = x.transpose(_rules.checked_axes(x.ndim, axes))
    return _into(out, moved.copy(order="C"))


@untraced
def add(a: NDArray[Any], b: NDArray[Any], out: Any) -> Any:
    _rules.check_operands(a, b, np.ndarray)
    with np.errstate(all="ignore"):  # a GPU overflows in silence too
        return _into(out, np.asanyarray(np.add(a, b, order="C")))


def explain(order: Order, x: NDArray[Any], axis: int) -> str:
    _check(order, x, axis)
    return "no kernel: x is a NumPy array, so numpy.take reorders it"


def _check(order: Order, x: NDArray[Any], axis: int) -> None:
    _rules.check_numpy_dtype(x.dtype)
    _rules.checked_axis(x.shape, axis, order.length)


def _into(out: Any, y: NDArray[Any]) -> Any:
    if out is None:
        return y
    _rules.check_out(y, y.shape, out, np.ndarray)
    _rules.check_out_layout(Layout(out.shape, out.strides, out.itemsize, 0))
    if not out.flags.writeable:
        raise ValueError("out is read-only; it must be writable")
    out[...] = y
    return out
