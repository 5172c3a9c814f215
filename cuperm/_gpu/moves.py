"""A transposition or a sum of GPU arrays. A copy is a transposition that keeps every axis."""

from collections.abc import Hashable
from functools import partial
from typing import Any

from cuperm import _rules
from cuperm._gpu import calls
from cuperm._gpu.library import Library
from cuperm._planning import source
from cuperm._planning.layout import SLOT, Layout

Axes = tuple[int, ...]

cache: dict[Hashable, calls.Call] = {}


def transpose(library: Library, x: Any, address: int, axes: Axes) -> Any:
    key = *library.signature(x), address % SLOT, axes
    call = cache.get(key)
    if call is None:
        call = calls.remember(cache, key, calls.prepare(_transposition(library, x, address, axes)))
    y = call.new_result()
    if call.launch:
        call.launch.run(address, library.address(y), library.stream(call.device))
    return y


def transpose_into(
    library: Library, x: Any, address: int, axes: Axes, out: Any, out_address: int
) -> None:
    request = partial(_transposition, library, x, address, axes)
    calls.write_into(library, cache, axes, [(x, address)], out, out_address, request)


def add_into(library: Library, operands: list[tuple[Any, int]], out: Any, out_address: int) -> None:
    request = partial(_sum, library, operands, (out, out_address))
    calls.write_into(library, cache, "add", operands, out, out_address, request)


def explain(library: Library, x: Any, address: int, axes: Axes) -> str:
    return calls.explain(_transposition(library, x, address, axes), lambda _: source.IDENTITY)


def _transposition(library: Library, x: Any, address: int, axes: Axes) -> calls.Request:
    layout = library.layout(x, address)
    moved = layout.transposed(_rules.checked_axes(len(layout.shape), axes))
    return _request(library, x, (moved,), source.IDENTITY)


def _sum(library: Library, operands: list[tuple[Any, int]], out: tuple[Any, int]) -> calls.Request:
    layouts = tuple(library.layout(*operand) for operand in operands)
    for layout in (*layouts, library.layout(*out)):
        if any(offset % layout.itemsize for offset in (layout.phase, *layout.strides)):
            raise ValueError("add needs a, b and out to be aligned to their item size")
    a = operands[0][0]
    return _request(library, a, layouts, source.plus(_rules.number_type(a.dtype)))


def _request(
    library: Library, like: Any, inputs: tuple[Layout, ...], kind: source.OrderType
) -> calls.Request:
    from cuperm._gpu import driver

    device = library.device(like)
    launch = partial(driver.Launch, order=kind, device=device)
    return calls.Request(device, inputs, None, launch, library.allocator(like, inputs[0].shape))
