"""CuPy arrays, as the executor sees them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from operator import attrgetter
from typing import Any

import cupy

from cuperm._backends.examples import Examples, fresh_result, situation_of
from cuperm._indices.device import stored_part
from cuperm._ops import rules
from cuperm._ops.op import Op
from cuperm._runtime import driver, executor
from cuperm._runtime.protocols import Device, Library

_current_device = cupy.cuda.runtime.getDevice


class _Cupy(Library):
    reserves_captured_memory = False
    address = staticmethod(attrgetter("data.ptr"))

    def describe(self, x: Any) -> tuple[Any, ...]:
        memory = x.data
        # Its memory cannot shrink under it.
        return x.shape, x.strides, x.dtype, memory.device_id, memory.ptr, 2**63

    def irregular(self, op: Any, x: Any, indices: Any, out: Any) -> Any:
        device = self.device(x.data.device_id)
        rules.refuse_upload(device.is_capturing(self.stream(device.index)))
        values = op.through_host(x, indices)
        with device.current():
            stored = cupy.asarray(values[stored_part(values.strides)].copy())
        return executor.execute(self, op.unchecked, x, cupy.broadcast_to(stored, values.shape), out)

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


def apply(op: Op, x: Any, operand: Any, out: Any) -> Any:
    if op.operand or out is not None:
        rules.check_library(cupy.ndarray, op.operand, operand, out)
        if op.operand and not isinstance(operand, cupy.ndarray):
            return _CUPY.irregular(op, x, operand, out)
    return executor.execute(_CUPY, op, x, operand, out)


def explain(op: Op, x: Any) -> str:
    return executor.explain(_CUPY, op, x)


class _CupyExamples(Examples):
    xp, has_kernels = cupy, True

    def __init__(self, like: Any) -> None:
        super().__init__(like)
        self._device = driver.device(like.data.device_id)

    def download(self, integers: Any) -> Any:
        return super().download(integers.get())

    def apart(self) -> AbstractContextManager[Any]:
        return self._device.current()

    def is_capturing(self) -> bool:
        return self._device.is_capturing(_CUPY.stream(self._device.index))

    def wait(self) -> None:
        cupy.cuda.get_current_stream(self._device.index).synchronize()


examples = _CupyExamples
itself = partial(fresh_result, cupy)


def situation(x: Any) -> tuple[Any, ...] | None:
    return situation_of(x, cupy.ndarray, x.data.device_id)
