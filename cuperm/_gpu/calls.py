"""A call on a GPU array: the first plans and compiles, a repeat is one look-up and one launch.

`driver` and `tables` import CuPy, which takes a second and which macOS lacks, so they are imported
where a GPU array is already in hand.
"""

import textwrap
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeVar

from cuperm import _rules
from cuperm._gpu import source
from cuperm._gpu.library import Library
from cuperm._order import Order
from cuperm._planning.choose import route
from cuperm._planning.layout import SLOT, Layout

if TYPE_CHECKING:
    from cuperm._gpu.driver import Launch

MAX_CACHED_CALLS = 1024  # for each permutation

Cached = TypeVar("Cached")


@dataclass(frozen=True, slots=True)
class Call:
    device: int
    x_is_contiguous: bool
    launch: "Launch | None" = None  # None for an empty array
    copy_back: "Launch | None" = None
    near: range = range(0)  # the distances from x to out at which their spans intersect


def permute(library: Library, order: Order, x: Any, address: int, axis: int) -> Any:
    key = library.signature(x), address % SLOT, axis
    call = order.calls.get(key)
    if call is None:
        layout = library.layout(x, address)
        call = remember(order.calls, key, _prepare(library, order, x, layout, layout.fresh(), axis))
    y, y_address = library.empty_like(x, call.x_is_contiguous)
    if call.launch:
        call.launch.run(address, y_address, library.stream(call.device))
    return y


def permute_into(
    library: Library, order: Order, x: Any, address: int, axis: int, out: Any, out_address: int
) -> None:
    key = library.signature(x), address % SLOT, axis, library.signature(out), out_address % SLOT
    distance = out_address - address
    # Arrays that lie far apart share one call; arrays that lie near have one for each distance.
    call = order.calls.get(key)
    if call is None or distance in call.near:
        call = order.calls.get((key, distance))
    if call is None:
        x_layout, out_layout = library.layout(x, address), library.layout(out, out_address)
        _rules.check_out_layout(out_layout)
        call = _prepare(library, order, x, x_layout, out_layout, axis, distance)
        remember(order.calls, (key, distance) if distance in call.near else key, call)
    if not call.launch:
        return
    stream = library.stream(call.device)
    if not call.copy_back:
        call.launch.run(address, out_address, stream)
        return

    from cuperm._gpu import driver, tables

    temporary, temporary_address = library.empty_like(x, call.x_is_contiguous)
    call.launch.run(address, temporary_address, stream)
    call.copy_back.run(temporary_address, out_address, stream)
    if not library.reserves_captured_memory and driver.is_capturing(stream):
        tables.captured.append(temporary)


def explain(library: Library, order: Order, x: Any, address: int, axis: int) -> str:
    from cuperm._gpu import driver

    layout = library.layout(x, address)
    axis = _rules.checked_axis(layout.shape, axis, order.length)
    if not layout.nbytes:
        return "no kernel: x is empty"
    plan = route(layout, layout.fresh(), axis, driver.gpu(library.device(x))).permute
    shown = order.kernel_type
    if len(shown.name) > 200:
        shown = replace(shown, name=textwrap.shorten(shown.name, 80, placeholder=" ...>"))
    return (
        f"kernel: {plan.family}, because {plan.reason}\n"
        f"name expression: {source.name_expression(plan, shown)}\n"
        f"grid: {plan.grid[0]:,} x {plan.grid[1]}; block: {plan.block[0]} x {plan.block[1]}; "
        f"shared memory: {plan.shared_bytes:,} bytes"
    )


def _prepare(
    library: Library,
    order: Order,
    x: Any,
    x_layout: Layout,
    y_layout: Layout,
    axis: int,
    distance: int | None = None,
) -> Call:
    from cuperm._gpu import driver, tables

    axis = _rules.checked_axis(x_layout.shape, axis, order.length)
    device = library.device(x)
    if not x_layout.nbytes:
        return Call(device, x_layout.is_contiguous)
    (x_begin, x_end), (y_begin, y_end) = x_layout.span, y_layout.span
    near = range(x_begin - y_end + 1, x_end - y_begin)
    if distance is not None and distance not in near:
        distance = None
    plans = route(x_layout, y_layout, axis, driver.gpu(device), distance)
    if order.is_compiled_in:
        launch = driver.Launch(plans.permute, order.kernel_type, device)
    else:
        launch = tables.TableLaunch(plans.permute, order, library, device)
    copy_back = driver.Launch(plans.copy_back, source.IDENTITY, device) if plans.copy_back else None
    return Call(device, x_layout.is_contiguous, launch, copy_back, near)


def remember(cache: dict[Hashable, Cached], key: Hashable, call: Cached) -> Cached:
    if len(cache) >= MAX_CACHED_CALLS:
        cache.clear()
    cache[key] = call
    return call
