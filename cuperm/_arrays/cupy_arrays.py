"""CuPy arrays, as the launcher sees them."""

from collections.abc import Hashable
from typing import Any

import cupy

from cuperm import _rules
from cuperm._gpu import calls, driver
from cuperm._gpu.library import Library
from cuperm._order import Order
from cuperm._planning.layout import SLOT, Layout


class _Cupy(Library):
    reserves_captured_memory = False

    def signature(self, x: Any) -> Hashable:
        return x.shape, x.strides, x.dtype, x.data.device_id

    def layout(self, x: Any, address: int) -> Layout:
        _rules.check_numpy_dtype(x.dtype)
        return Layout(x.shape, x.strides, x.itemsize, address % SLOT)

    def device(self, x: Any) -> int:
        return int(x.data.device_id)

    def stream(self, device: int) -> int:
        stream: int = cupy.cuda.get_current_stream(device).ptr
        return stream

    def empty_like(self, x: Any, is_contiguous: bool) -> tuple[Any, int]:
        if x.data.device_id == cupy.cuda.runtime.getDevice():
            y = cupy.ndarray(x.shape, x.dtype)
        else:
            with driver.on_device(x.data.device_id):
                y = cupy.ndarray(x.shape, x.dtype)
        return y, y.data.ptr

    def allocate(self, nbytes: int, device: int, *, lasting: bool = False) -> tuple[Any, int]:
        memory = cupy.cuda.alloc(nbytes)
        return memory, memory.ptr


_CUPY = _Cupy()


def permute(order: Order, inverse: bool, x: Any, axis: int, out: Any) -> Any:
    order = order.inverse if inverse else order
    if out is None:
        return calls.permute(_CUPY, order, x, x.data.ptr, axis)
    _rules.check_out(x, out, cupy.ndarray)
    calls.permute_into(_CUPY, order, x, x.data.ptr, axis, out, out.data.ptr)
    return out


def permute_once(indices: Any, x: Any, axis: int, out: Any) -> Any:
    is_capturing = driver.is_capturing(_CUPY.stream(x.data.device_id))
    return permute(Order.for_one_call(indices, is_capturing=is_capturing), False, x, axis, out)


def explain(order: Order, x: Any, axis: int) -> str:
    return calls.explain(_CUPY, order, x, x.data.ptr, axis)
