"""A call whose indices are an int64 buffer on the device, which the host never reads."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from cuperm import _rules
from cuperm._gpu.calls import remember
from cuperm._gpu.library import Library
from cuperm._planning import source, tabulate
from cuperm._planning.layout import SLOT, Layout
from cuperm._planning.plan import Gpu, Plan
from cuperm._planning.route import route

if TYPE_CHECKING:
    from cuperm._gpu.driver import Launch


@dataclass(frozen=True, slots=True)
class _Call:
    device: int
    new_result: Callable[[], Any]
    table_bytes: int
    tabulate: list["Launch"]
    launch: "Launch"


_calls: dict[Hashable, _Call] = {}


def permute(
    library: Library, x: Any, address: int, axis: int, buffer: int, length: int, inverse: bool
) -> Any:
    """x is not empty. `buffer` is the address of `length` contiguous indices on x's device."""
    key = library.signature(x), address % SLOT, axis, length, inverse
    call = _calls.get(key) or remember(
        _calls, key, _prepare(library, x, address, axis, length, inverse)
    )
    y = call.new_result()
    stream, table = library.stream(call.device), buffer
    if call.tabulate:
        _memory, table = library.allocate(call.table_bytes, call.device)
        for launch in call.tabulate:
            launch.run(buffer, table, stream)
    call.launch.run(address, library.address(y), stream, table)
    return y


def steps(x: Layout, axis: int, inverse: bool, gpu: Gpu) -> list[tuple[Plan, source.OrderType]]:
    """The launches of a call. The last one permutes; any before it make its table."""
    length = x.shape[axis]
    plan = route((x,), x.fresh(), axis, gpu).plans[0]
    inverse ^= plan.scatters
    # Staged rows would read 8 bytes of buffer for every word, tile after tile.
    if not inverse and plan.family != "rows":
        return [(plan, source.BUFFER)]
    making = tabulate.plans(length, source.index_type(length).itemsize, inverse)
    return [*((each, source.BUFFER) for each in making), (plan, source.run_time(length))]


def _prepare(
    library: Library, x: Any, address: int, axis: int, length: int, inverse: bool
) -> _Call:
    from cuperm._gpu import driver

    layout, device = library.layout(x, address), library.device(x)
    planned = steps(
        layout, _rules.checked_axis(layout.shape, axis, length), inverse, driver.gpu(device)
    )
    *making, launch = (driver.Launch(plan, order, device) for plan, order in planned)
    table_bytes = (length + source.TABLE_PADDING) * source.index_type(length).itemsize
    return _Call(device, library.allocator(x, layout.shape), table_bytes, making, launch)
