"""Index tables in device memory, kept alive for as long as a stream or a graph may read them."""

import threading
from collections import deque

from cuperm._gpu import driver, source
from cuperm._gpu.library import Library
from cuperm._order import Order
from cuperm._planning.plan import Plan

# Nothing tells us when a CUDA graph is destroyed, so what one has captured stays until exit.
captured: list[object] = []

# The memory of dropped tables that another stream may still be reading.
_retired: deque[tuple[object, list[driver.Marker]]] = deque()


class DeviceTable:
    """A table in the array library's own memory.

    torch and CuPy hand freed memory straight back to the stream that allocated it, which is safe
    for work on that stream alone. Any other stream gets a marker behind each launch.
    """

    _retire = _retired.append  # bound here, since globals may be gone when `__del__` runs at exit

    def __init__(self, order: Order, library: Library, device: int) -> None:
        self._markers: dict[tuple[int, int], driver.Marker] = {}
        self._device = device
        self._is_captured = False
        stream = library.stream(device)
        # That handle names a different stream in each thread.
        self._home = None if stream == driver.PER_THREAD_STREAM else stream
        with driver.on_device(device):
            if driver.is_capturing(stream):
                raise RuntimeError(
                    "this permutation's table is not on the GPU yet, and cannot be sent during a "
                    "CUDA graph capture; call the permutation once before the capture"
                )
            _free_retired()
            values = source.table_of(order.indices)
            lasting = not order.one_off
            self._memory, self.address = library.allocate(values.nbytes, device, lasting=lasting)
            driver.upload(values, self.address, stream, wait=lasting)

    def note_use(self, stream: int) -> None:
        if driver.is_capturing(stream):
            if not self._is_captured:
                self._is_captured = True
                captured.append(self)
        elif stream != self._home:
            key = stream, threading.get_ident()
            if key not in self._markers:
                self._markers[key] = driver.Marker(self._device)
            self._markers[key].place(stream)

    def __del__(self) -> None:
        # No CUDA call here: the collector may run in the middle of a capture.
        if self._markers:
            self._retire((self._memory, list(self._markers.values())))


class TableLaunch(driver.Launch):
    """A launch whose indices are a DeviceTable."""

    def __init__(self, plan: Plan, order: Order, library: Library, device: int) -> None:
        self._table = order.tables.get(device) or order.tables.setdefault(
            device, DeviceTable(order, library, device)
        )
        super().__init__(plan, order.kernel_type, device)

    def run(self, x: int, y: int, stream: int, table: int = 0) -> None:
        super().run(x, y, stream, self._table.address)
        self._table.note_use(stream)


def _free_retired() -> None:
    for _ in range(len(_retired)):
        try:
            memory, markers = _retired.popleft()
        except IndexError:  # another thread got there first
            return
        if not all(marker.is_passed() for marker in markers):
            _retired.append((memory, markers))
