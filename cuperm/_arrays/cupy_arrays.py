"""CuPy arrays, as the launcher sees them."""

from collections.abc import Callable, Hashable
from operator import attrgetter
from typing import Any

import cupy

from cuperm import _rules
from cuperm._gpu import driver, moves, permutes
from cuperm._gpu.library import Library
from cuperm._order import Order
from cuperm._planning.layout import SLOT, Layout

_current_device = cupy.cuda.runtime.getDevice


class _Cupy(Library):
    reserves_captured_memory = False

    def signature(self, x: Any) -> tuple[Hashable, ...]:
        return x.shape, x.strides, x.dtype, x.data.device_id

    def layout(self, x: Any, address: int) -> Layout:
        _rules.check_numpy_dtype(x.dtype)
        return Layout(x.shape, x.strides, x.itemsize, address % SLOT)

    def device(self, x: Any) -> int:
        return int(x.data.device_id)

    def stream(self, device: int) -> int:
        stream: int = cupy.cuda.get_current_stream(device).ptr
        return stream

    def allocator(self, x: Any, shape: tuple[int, ...]) -> Callable[[], Any]:
        dtype, device = x.dtype, x.data.device_id

        def allocate() -> Any:
            if _current_device() == device:
                return cupy.ndarray(shape, dtype)
            with driver.on_device(device):
                return cupy.ndarray(shape, dtype)

        return allocate

    address = staticmethod(attrgetter("data.ptr"))

    def allocate(self, nbytes: int, device: int, *, lasting: bool = False) -> tuple[Any, int]:
        memory = cupy.cuda.alloc(nbytes)
        return memory, memory.ptr


_CUPY = _Cupy()


def permute(order: Order, inverse: bool, x: Any, axis: int, out: Any) -> Any:
    order = order.inverse if inverse else order
    if out is None:
        return permutes.permute(_CUPY, order, x, x.data.ptr, axis)
    _rules.check_out(x, x.shape, out, cupy.ndarray)
    permutes.permute_into(_CUPY, order, x, x.data.ptr, axis, out, out.data.ptr)
    return out


def permute_once(indices: Any, x: Any, axis: int, out: Any) -> Any:
    is_capturing = driver.is_capturing(_CUPY.stream(x.data.device_id))
    return permute(Order.for_one_call(indices, is_capturing=is_capturing), False, x, axis, out)


def transpose(x: Any, axes: tuple[int, ...], out: Any) -> Any:
    if out is None:
        return moves.transpose(_CUPY, x, x.data.ptr, axes)
    _rules.check_out(x, _rules.transposed_shape(x.shape, axes), out, cupy.ndarray)
    moves.transpose_into(_CUPY, x, x.data.ptr, axes, out, out.data.ptr)
    return out


def add(a: Any, b: Any, out: Any) -> Any:
    _rules.check_operands(a, b, cupy.ndarray)
    if out is None:
        out = _CUPY.allocator(a, a.shape)()
    _rules.check_out(a, a.shape, out, cupy.ndarray)
    moves.add_into(_CUPY, [(a, a.data.ptr), (b, b.data.ptr)], out, out.data.ptr)
    return out


def explain(order: Order, x: Any, axis: int) -> str:
    return permutes.explain(_CUPY, order, x, x.data.ptr, axis)
