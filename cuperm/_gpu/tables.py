"""Index tables in device memory, kept alive for as long as a stream or a graph may read them."""

import threading
from collections import deque

from cuperm._gpu import driver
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

    def __init__(self, order: Order, plan: Plan, library: Library, device: int) -> None:
        self._markers: dict[tuple[int, int], driver.Marker] = {}
        self._device = device
        self._is_captured = False
        stream = library.stream(device)
        # That handle names a different stream in each thread.
        self._home = None if stream == driver.PER_THREAD_STREAM else stream
        is_capturing = driver.is_capturing(stream)
        # One call before a capture is enough, even if this layout wants another kind of table.
        if is_capturing and not (order.is_compiled_in or order.calls):
            raise RuntimeError(
                "this permutation's table is not on the GPU yet, and cannot be sent during a "
                "CUDA graph capture; call the permutation once before the capture"
            )
        values, lasting = order.table(plan), not order.one_off
        with driver.on_device(device):
            if is_capturing:
                self._memory, self.address = driver.upload_beside_capture(values)
                return
            _free_retired()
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
        tables, key = order.for_plan(plan).tables, (device, plan.tables)
        self._table = tables.get(key) or tables.setdefault(
            key, DeviceTable(order, plan, library, device)
        )
        super().__init__(plan, order.kernel_type(plan), device)

    def run(self, x: int, y: int, stream: int, table: int = 0, counters: int = 0) -> None:
        super().run(x, y, stream, self._table.address, counters)
        self._table.note_use(stream)


class WithCounters:
    """A launch that needs counters. Each call has its own, as calls may run at the same time."""

    def __init__(self, launch: driver.Launch, count: int, library: Library, device: int) -> None:
        self._launch, self._nbytes = launch, 4 * count
        self._library, self._device = library, device

    def run(self, x: int, y: int, stream: int, table: int = 0) -> None:
        with driver.on_device(self._device):
            memory, counters = self._library.allocate(self._nbytes, self._device)
            driver.zero(counters, self._nbytes, stream)
        self._launch.run(x, y, stream, table, counters)
        keep_if_captured(memory, self._library, stream)


def keep_if_captured(temporary: object, library: Library, stream: int) -> None:
    if not library.reserves_captured_memory and driver.is_capturing(stream):
        captured.append(temporary)


def _free_retired() -> None:
    for _ in range(len(_retired)):
        try:
            memory, markers = _retired.popleft()
        except IndexError:  # another thread got there first
            return
        if not all(marker.is_passed() for marker in markers):
            _retired.append((memory, markers))
