"""CuPy arrays, as the executor sees them."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import cupy

from cuperm._indices.device import unbroadcast_index
from cuperm._layout import VECTOR_BYTES
from cuperm._ops import rules
from cuperm._ops.device import Take
from cuperm._ops.op import Check, Op, Operands, Reading
from cuperm._runtime import driver, executor, owners
from cuperm._runtime.protocols import Device, DeviceArrays

name = "cupy"

_current_device = cupy.cuda.runtime.getDevice


class _Cupy(DeviceArrays):
    reserves_captured_memory = False
    address = staticmethod(attrgetter("data.ptr"))

    def describe(self, x: Any) -> tuple[tuple[Any, ...], int, int]:
        address = (memory := x.data).ptr
        signature = x.shape, x.strides, x.dtype, memory.device_id, address % VECTOR_BYTES
        return signature, address, 2**63  # a CuPy array's memory cannot shrink

    def irregular(self, op: Op, x: Any, operands: Operands, out: Any) -> Any:
        device = self.device(x.data.device_id)
        rules.refuse_upload(device.is_capturing(self.stream(device.index)))
        op, operands = op.partly_through_host(
            x, operands, lambda a: isinstance(a, cupy.ndarray) and rules.are_indices_for(x, a)
        )
        with device.current():
            operands = op.map_indices(_uploaded, operands)
        return executor.execute(self, op, x, operands, out)

    def stride_unit(self, dtype: Any) -> int:
        rules.check_numpy_dtype(dtype)
        return 1

    def device(self, index: int) -> Device:
        return driver.device(index)

    def stream(self, index: int) -> int:
        stream: int = cupy.cuda.get_current_stream(index).ptr
        return stream

    def allocator(self, index: int) -> Callable[..., Any]:
        def allocate(shape: tuple[int, ...], _: tuple[int, ...], dtype: Any) -> Any:
            if _current_device() == index:
                return cupy.ndarray(shape, dtype)
            with driver.device(index).current():
                return cupy.ndarray(shape, dtype)

        return allocate

    def allocate(self, nbytes: int, index: int, *, lasting: bool = False) -> tuple[Any, int]:
        memory = self.allocator(index)((nbytes,), (1,), "u1")
        return memory, memory.data.ptr


_CUPY = _Cupy()


def apply(op: Op, x: Any, operands: Operands, out: Any) -> Any:
    for each in operands if out is None else (*operands, out):
        if not isinstance(each, cupy.ndarray):
            rules.check_library(cupy.ndarray, op, operands, out)
            return _CUPY.irregular(op, x, operands, out)
    return executor.execute(_CUPY, op, x, operands, out)


def copy_indices(indices: Any, size: int, reading: Reading, check: Check) -> Any:
    with _CUPY.device(indices.data.device_id).current():
        copy, nothing = indices.copy(order="C"), cupy.empty((size, 0), "u1")
    apply(Take(0, False, reading.pad, check), nothing, (copy,), None)  # which only checks
    owners.register(_CUPY, copy, view := copy.view(), size, reading)
    return view


def may_own(indices: Any, is_new: bool) -> bool:
    return True


def stored_device(x: Any) -> int:
    return int(x.data.device_id)


def restored(values: Any, device: int) -> Any:
    with _CUPY.device(device).current():
        return cupy.asarray(values)


def _uploaded(indices: Any, argument: str) -> Any:
    if isinstance(indices, cupy.ndarray):
        return indices
    stored = cupy.asarray(indices[unbroadcast_index(indices.strides)].copy())
    return cupy.broadcast_to(stored, indices.shape)


def explain(op: Op, x: Any) -> str:
    return executor.explain(_CUPY, op, x)
