"""A permutation of a GPU array."""

from functools import partial
from typing import Any

from cuperm import _rules
from cuperm._gpu import calls
from cuperm._gpu.library import Library
from cuperm._order import Order
from cuperm._planning.layout import SLOT
from cuperm._planning.plan import Plan


def permute(library: Library, order: Order, x: Any, address: int, axis: int) -> Any:
    key = *library.signature(x), address % SLOT, axis
    call = order.calls.get(key)
    if call is None:
        call = calls.prepare(_request(library, order, x, address, axis))
        calls.remember(order.calls, key, call)
    y = call.new_result()
    if call.launch:
        call.launch.run(address, library.address(y), library.stream(call.device))
    return y


def permute_into(
    library: Library, order: Order, x: Any, address: int, axis: int, out: Any, out_address: int
) -> None:
    request = partial(_request, library, order, x, address, axis)
    calls.write_into(library, order.calls, axis, [(x, address)], out, out_address, request)


def explain(library: Library, order: Order, x: Any, address: int, axis: int) -> str:
    request = _request(library, order, x, address, axis)
    return calls.explain(request, order.kernel_type)


def _request(library: Library, order: Order, x: Any, address: int, axis: int) -> calls.Request:
    layout, device = library.layout(x, address), library.device(x)

    def launch(plan: Plan) -> calls.Runnable:
        from cuperm._gpu import driver, tables

        bare = (
            tables.TableLaunch(plan, order, library, device)
            if order.needs_table(plan)
            else driver.Launch(plan, order.kernel_type(plan), device)
        )
        return tables.WithCounters(bare, plan.counters, library, device) if plan.counters else bare

    axis = _rules.checked_axis(layout.shape, axis, order.length)
    new_result = library.allocator(x, layout.shape)
    return calls.Request(device, (layout,), axis, launch, new_result, order.known_structure)
