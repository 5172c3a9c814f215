"""The CuPy version of the array operations that `fuse` needs."""

from contextlib import AbstractContextManager
from typing import Any

import cupy

from cuperm._fuse.examples import Examples
from cuperm._runtime import driver


class CupyExamples(Examples):
    xp, has_kernels = cupy, True

    def __init__(self, like: Any) -> None:
        super().__init__(like)
        self._device = driver.device(like.data.device_id)

    def download(self, integers: Any) -> Any:
        return super().download(integers.get())

    def isolated(self) -> AbstractContextManager[Any]:
        return self._device.current()

    def is_capturing(self) -> bool:
        return self._device.is_capturing(cupy.cuda.get_current_stream(self._device.index).ptr)

    def wait(self) -> None:
        cupy.cuda.get_current_stream(self._device.index).synchronize()
