"""What all calls on GPU arrays share: the first plans and compiles, a repeat looks up and launches.

`driver` and `tables` import CuPy, which takes a second and which macOS lacks, so they are imported
only where a GPU array is already in hand.
"""

import textwrap
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeVar

from cuperm import _rules
from cuperm._gpu.library import Library
from cuperm._planning import source
from cuperm._planning.layout import SLOT, Layout
from cuperm._planning.plan import Plan
from cuperm._planning.route import Route, route
from cuperm._planning.structure import Structure

MAX_CACHED_CALLS = 1024  # in each cache

Cached = TypeVar("Cached")


class Runnable(Protocol):
    def run(self, x: int, y: int, stream: int, table: int = 0) -> None: ...


@dataclass(frozen=True)
class Request:
    """A call's inputs, and what is to be done with them."""

    device: int
    inputs: tuple[Layout, ...]  # each with the result's shape
    axis: int | None
    launch: Callable[[Plan], Runnable]
    new_result: Callable[[], Any]
    structure: Structure | None = None

    def route(self, y: Layout, distances: tuple[int | None, ...] = ()) -> Route:
        from cuperm._gpu import driver

        return route(self.inputs, y, self.axis, driver.gpu(self.device), distances, self.structure)


@dataclass(frozen=True, slots=True)
class Parts:
    """Launches that each start at their own offsets into x and y."""

    launches: list[tuple[Runnable, int, int]]

    def run(self, x: int, y: int, stream: int, table: int = 0) -> None:
        for launch, x_offset, y_offset in self.launches:
            launch.run(x + x_offset, y + y_offset, stream, table)


@dataclass(frozen=True, slots=True)
class Call:
    device: int
    new_result: Callable[[], Any]
    launch: Runnable | None = None  # None for an empty array
    copy_back: Runnable | None = None
    swapped: bool = False
    near: tuple[range, ...] = ()  # for each input, the distances to out at which spans intersect


def prepare(request: Request, out: Layout | None = None, distances: Sequence[int] = ()) -> Call:
    from cuperm._gpu import driver

    y = out or request.inputs[0].fresh()
    if not y.nbytes:
        return Call(request.device, request.new_result)
    near = tuple(range(x.span[0] - y.span[1] + 1, x.span[1] - y.span[0]) for x in request.inputs)
    found = request.route(y, _within(distances, near))
    parts = [(request.launch(plan), *plan.offsets) for plan in found.plans]
    launch = Parts(parts) if any(any(plan.offsets) for plan in found.plans) else parts[0][0]
    copy_back = None
    if found.copy_back:
        copy_back = driver.Launch(found.copy_back, source.IDENTITY, request.device)
    return Call(request.device, request.new_result, launch, copy_back, found.swapped, near)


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

    from cuperm._gpu import tables

    temporary = call.new_result()
    call.launch.run(x, library.address(temporary), stream, *z)
    call.copy_back.run(library.address(temporary), out_address, stream)
    tables.keep_if_captured(temporary, library, stream)


def explain(request: Request, order_type: Callable[[Plan], source.OrderType]) -> str:
    y = request.inputs[0].fresh()
    if not y.nbytes:
        return "no kernel: x is empty"
    return "\n".join(_described(plan, order_type(plan)) for plan in request.route(y).plans)


def _described(plan: Plan, order: source.OrderType) -> str:
    if len(order.name) > 200:
        order = replace(order, name=textwrap.shorten(order.name, 80, placeholder=" ...>"))
    return (
        f"kernel: {plan.family}, because {plan.reason}\n"
        f"name expression: {source.name_expression(plan, order)}\n"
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
