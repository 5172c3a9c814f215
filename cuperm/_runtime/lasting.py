"""Device memory that outlives a call, kept for as long as a stream or a graph may read it."""

import threading
from collections import deque
from typing import Any

from cuperm._runtime.protocols import Device

PER_THREAD_STREAM = 2  # cudaStreamPerThread

# Nothing tells us when a CUDA graph is destroyed, so what one has captured stays until exit.
captured: list[object] = []

# Dropped memory that another stream may still be reading.
_retired: deque[tuple[object, list[Any]]] = deque()


class LastingMemory:
    """Memory that an array library has allocated on `stream`.

    torch and CuPy hand freed memory straight back to the stream that allocated it, which is safe
    for work on that stream alone. Any other stream gets an event behind each launch.
    """

    _retire = _retired.append  # bound here, since globals may be gone when `__del__` runs at exit
    _memory: object
    address: int

    def __init__(self, device: Device, stream: int) -> None:
        self._events: dict[tuple[int, int], Any] = {}
        self._device = device
        self._is_captured = False
        # That handle names a different stream in each thread.
        self._home = None if stream == PER_THREAD_STREAM else stream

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


def free_retired() -> None:
    """Frees the dropped memory that no stream reads any more. A capture forbids this."""
    for _ in range(len(_retired)):
        try:
            memory, events = _retired.popleft()
        except IndexError:  # another thread got there first
            return
        if not all(event.is_done() for event in events):
            _retired.append((memory, events))
