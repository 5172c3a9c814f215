"""Index tables in device memory, kept alive for as long as a stream or a graph may read them."""

import threading
from collections import deque
from typing import Any

from cuperm._runtime.protocols import Device, DeviceArrays
from cuperm._runtime.source import TableSource

PER_THREAD_STREAM = 2  # cudaStreamPerThread

# Nothing tells us when a CUDA graph is destroyed, so what one has captured stays until exit.
captured: list[object] = []

# The memory of dropped tables that another stream may still be reading.
_retired: deque[tuple[object, list[Any]]] = deque()


class DeviceTable:
    """A table in the array library's own memory.

    torch and CuPy hand freed memory straight back to the stream that allocated it, which is safe
    for work on that stream alone. Any other stream gets an event behind each launch.
    """

    _retire = _retired.append  # bound here, since globals may be gone when `__del__` runs at exit

    def __init__(
        self, indices: TableSource, library: DeviceArrays, device: Device, is_warm: bool
    ) -> None:
        self._events: dict[tuple[int, int], Any] = {}
        self._device = device
        self._is_captured = False
        stream = library.stream(device.index)
        # That handle names a different stream in each thread.
        self._home = None if stream == PER_THREAD_STREAM else stream
        is_capturing = device.is_capturing(stream)
        # One call before a capture is enough, even if this one wants another table.
        if is_capturing and not is_warm:
            raise RuntimeError(
                "this permutation's table is not on the GPU yet, and cannot be sent during a "
                "CUDA graph capture; call the permutation once before the capture"
            )
        values = indices.values()
        with device.current():
            if is_capturing:
                self._memory, self.address = device.upload_beside_capture(values)
                return
            _free_retired()
            self._memory, self.address = library.allocate(values.nbytes, device.index, lasting=True)
            device.upload(values, self.address, stream)

    def note_use(self, stream: int) -> None:
        if self._device.is_capturing(stream):
            if not self._is_captured:
                self._is_captured = True
                captured.append(self)
        elif stream != self._home:
            key = stream, threading.get_ident()
            if key not in self._events:
                self._events[key] = self._device.event()
            self._events[key].record(stream)

    def __del__(self) -> None:
        # No CUDA call here: the collector may run in the middle of a capture.
        if self._events:
            self._retire((self._memory, list(self._events.values())))


def table_on(
    device: Device, indices: TableSource, library: DeviceArrays, is_warm: bool
) -> DeviceTable:
    tables, key = indices.static.tables, (device, indices.table.format)
    found: DeviceTable | None = tables.get(key)
    return found or tables.setdefault(key, DeviceTable(indices, library, device, is_warm))


def _free_retired() -> None:
    for _ in range(len(_retired)):
        try:
            memory, events = _retired.popleft()
        except IndexError:  # another thread got there first
            return
        if not all(event.is_done() for event in events):
            _retired.append((memory, events))
