"""NumPy arrays, which NumPy itself reorders."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuperm import _rules
from cuperm._order import Order
from cuperm._planning.layout import Layout


def permute(order: Order, inverse: bool, x: NDArray[Any], axis: int, out: Any) -> Any:
    order = order.inverse if inverse else order
    _check(order, x, axis)
    if out is None:
        return x.take(order.indices, axis)
    _rules.check_out(x, out, np.ndarray)
    _rules.check_out_layout(Layout(out.shape, out.strides, out.itemsize, 0))
    if not out.flags.writeable:
        raise ValueError("out is read-only; it must be writable")
    out[...] = x.take(order.indices, axis)
    return out


def permute_once(indices: Any, x: NDArray[Any], axis: int, out: Any) -> Any:
    return permute(Order.for_one_call(indices, is_capturing=False), False, x, axis, out)


def explain(order: Order, x: NDArray[Any], axis: int) -> str:
    _check(order, x, axis)
    return "no kernel: x is a NumPy array, so numpy.take reorders it"


def _check(order: Order, x: NDArray[Any], axis: int) -> None:
    _rules.check_numpy_dtype(x.dtype)
    _rules.checked_axis(x.shape, axis, order.length)
