"""What all calls on GPU arrays share: the first plans and compiles, a repeat looks up and launches.

`driver` and `tables` import CuPy, which takes a second and which macOS lacks, so they are imported
only where a GPU array is already in hand.
"""

import textwrap
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeVar

from cuperm import _rules
from cuperm._gpu import source
from cuperm._gpu.library import Library
from cuperm._planning.choose import route
from cuperm._planning.layout import SLOT, Layout
from cuperm._planning.plan import Plan

if TYPE_CHECKING:
    from cuperm._gpu.driver import Launch

MAX_CACHED_CALLS = 1024  # in each cache

Cached = TypeVar("Cached")


@dataclass(frozen=True)
class Request:
    """A call's inputs, and what is to be done with them."""

    device: int
    inputs: tuple[Layout, ...]  # each with the result's shape
    axis: int | None
    launch: Callable[[Plan], "Launch"]
    new_result: Callable[[], Any]


@dataclass(frozen=True, slots=True)
class Call:
    device: int
    new_result: Callable[[], Any]
    launch: "Launch | None" = None  # None for an empty array
    copy_back: "Launch | None" = None
    swapped: bool = False
    near: tuple[range, ...] = ()  # for each input, the distances to out at which spans intersect


def prepare(request: Request, out: Layout | None = None, distances: Sequence[int] = ()) -> Call:
    from cuperm._gpu import driver

    y = out or request.inputs[0].fresh()
    if not y.nbytes:
        return Call(request.device, request.new_result)
    near = tuple(range(x.span[0] - y.span[1] + 1, x.span[1] - y.span[0]) for x in request.inputs)
    gpu = driver.gpu(request.device)
    plans = route(request.inputs, y, request.axis, gpu, _within(distances, near))
    launch, copy_back = request.launch(plans.first), None
    if plans.copy_back:
        copy_back = driver.Launch(plans.copy_back, source.IDENTITY, request.device)
    return Call(request.device, request.new_result, launch, copy_back, plans.swapped, near)


def write_into(
    library: Library,
    cache: dict[Hashable, Call],
    how: Hashable,
    inputs: Sequence[tuple[Any, int]],
    out: Any,
    out_address: int,
    request: Callable[[], Request],
) -> None:
    """A call with `out`. `inputs` are arrays and addresses; `how` is all else that decides it."""
    key = how, *[(library.signature(a), at % SLOT) for a, at in (*inputs, (out, out_address))]
    addresses = [address for _, address in inputs]
    distances = [out_address - address for address in addresses]
    # Arrays that lie far apart share one call; arrays that lie near have one for each distance.
    sibling = cache.get(key)
    call = sibling and cache.get((key, _within(distances, sibling.near)))
    if call is None:
        layout = library.layout(out, out_address)
        _rules.check_out_layout(layout)
        call = prepare(request(), layout, distances)
        remember(cache, (key, _within(distances, call.near)), call)
        remember(cache, key, call)  # for its `near` alone
    if not call.launch:
        return
    stream = library.stream(call.device)
    x, *z = reversed(addresses) if call.swapped else addresses
    if not call.copy_back:
        call.launch.run(x, out_address, stream, *z)
        return

    from cuperm._gpu import driver, tables

    temporary = call.new_result()
    call.launch.run(x, library.address(temporary), stream, *z)
    call.copy_back.run(library.address(temporary), out_address, stream)
    if not library.reserves_captured_memory and driver.is_capturing(stream):
        tables.captured.append(temporary)


def explain(request: Request, order_type: Callable[[Plan], source.OrderType]) -> str:
    from cuperm._gpu import driver

    y = request.inputs[0].fresh()
    if not y.nbytes:
        return "no kernel: x is empty"
    plan = route(request.inputs, y, request.axis, driver.gpu(request.device)).first
    shown = order_type(plan)
    if len(shown.name) > 200:
        shown = replace(shown, name=textwrap.shorten(shown.name, 80, placeholder=" ...>"))
    return (
        f"kernel: {plan.family}, because {plan.reason}\n"
        f"name expression: {source.name_expression(plan, shown)}\n"
        f"grid: {plan.grid[0]:,} x {plan.grid[1]}; block: {plan.block[0]} x {plan.block[1]}; "
        f"shared memory: {plan.shared_bytes:,} bytes"
    )


def remember(cache: dict[Hashable, Cached], key: Hashable, call: Cached) -> Cached:
    if len(cache) >= MAX_CACHED_CALLS:
        cache.clear()
    cache[key] = call
    return call


def _within(distances: Sequence[int], near: Sequence[range]) -> tuple[int | None, ...]:
    return tuple([d if d in reach else None for d, reach in zip(distances, near, strict=False)])
