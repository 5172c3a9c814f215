"""The one way from an operation and its arrays to launches.

A call that has been seen is looked up. One that differs from earlier ones only in a few sizes, such
as the batch size, is served by a guarded function of those sizes. Any other is planned.
"""

# ruff: noqa: RUF005  # joining tuples with + is quicker than unpacking them

from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import gt
from typing import Any

from cuperm._layout import Layout, dense_strides
from cuperm._ops import rules
from cuperm._ops.op import Op, Operands
from cuperm._planning.builders import Near, build_program
from cuperm._planning.symbolic import ShapeEnv
from cuperm._runtime import source
from cuperm._runtime.binding import BadIndexError, Binder, NoClusterError, Run
from cuperm._runtime.patterns import MAX_GUARDED_CALLS, Family, Key
from cuperm._runtime.protocols import DeviceArrays, Signature
from cuperm._task import AnyTask

_IN_PLACE: Near = (("x", 0),)


@dataclass(slots=True)
class Call:
    """A program that is bound to a device, and all else that one key decides."""

    run: Run
    sizes: Any
    device: int
    allocate: Callable[..., Any]
    result: tuple[Any, ...]  # the arguments of `allocate` for y
    side_outputs: tuple[tuple[Any, ...], ...]  # and for each other output
    # The bytes of memory that x, each operand and y need from their addresses on
    x_reach: int
    reaches: tuple[int, ...]
    y_reach: int
    # With `out`: each input's name, its position among the addresses, and the distances to `out`
    # between which their spans intersect
    windows: tuple[tuple[str, int, int, int], ...]


def execute(library: DeviceArrays, op: Any, x: Any, operands: Operands, out: Any) -> Any:
    """The result, or if the operation has side outputs, a tuple of the result and those.

    Each Python frame or iterator is 1% of a small call, and torch's indexing is the time to beat.
    """
    signature, x_address, x_room = library.describe(x)
    key: Key = None, signature
    addresses: tuple[int, ...] = ()
    rooms, y_room = addresses, 0
    if len(operands) == 1:  # the general case, unrolled
        other, address, room = library.describe(operands[0])
        key, addresses, rooms = (None, signature, other), (address,), (room,)
    elif operands:
        others, addresses, rooms = zip(*map(library.describe, operands), strict=True)
        key += others
    if op.extents:
        key += ((op.extents, ()),)
    if out is not None:
        signature, y_address, y_room = library.describe(out)
        key = (key if y_address != x_address else (_IN_PLACE,) + key[1:]) + (signature,)
    call = op.calls.get(key) or _new_call(library, op, key)
    if (
        not call
        or call.x_reach > x_room
        or call.y_reach > y_room
        or (any(map(gt, call.reaches, rooms)) if len(rooms) > 1 else call.reaches > rooms)
    ):
        return library.irregular(op, x, operands, out)
    if (y := out) is None:
        y = call.allocate(*call.result)
        y_address = library.address(y)
        if call.side_outputs:
            y = (y,)
            for how in call.side_outputs:
                y += (side := call.allocate(*how),)
                addresses += (library.address(side),)
        addresses = (x_address, y_address) + addresses
    else:
        # Arrays that lie apart share one call. Arrays that lie near have one for each distance.
        addresses = (x_address, y_address) + addresses
        near: Near = ()
        for name, at, low, high in call.windows:
            if low < y_address - addresses[at] < high:
                near += ((name, y_address - addresses[at]),)
        if near and near != key[0]:
            key = near, *key[1:]
            call = op.calls.get(key) or _new_call(library, op, key)
    try:
        try:
            call.run(call.sizes, library.stream(call.device), addresses)
        except NoClusterError:
            name = "without clusters", key
            call = op.calls.get(name) or op.calls.add(name, _planned(library, op, key, False))
            call.run(call.sizes, library.stream(call.device), addresses)
        return y
    except BadIndexError:
        pass
    op.through_host(x, *operands)  # which raises, unless the indices have changed meanwhile
    return execute(library, op.unchecked, x, operands, y)


def explain(library: DeviceArrays, op: Op, x: Any) -> str:
    signature = Signature(*library.describe(x)[0])
    task, _ = _lowered(library, op, {"x": signature})
    return source.explain(build_program(task, library.device(signature.device).gpu), op.applied)


def _new_call(library: DeviceArrays, op: Op, key: Key) -> Any:
    """Plans a call, or derives it from an earlier plan. None if the call is irregular."""
    calls = op.calls
    if calls.latest and (call := calls.latest.call_for(key)):
        return calls.add(key, call)
    family = calls.families.get(name := Family.name_of(key))
    if (pattern := family and family.known(key)) and (call := pattern.call_for(key)):
        calls.latest = pattern
        return calls.add(key, call)
    arrays = _named(op, key)
    if any(each.dtype is None for each in arrays.values()):
        return None
    indices = (arrays[each.name] for each in op.operands if each.is_indices)
    if not all(rules.are_indices_for(arrays["x"], each) for each in indices):
        return None
    pattern = (family or calls.families.add(name, Family())).pattern_for(key)
    sizes = pattern and pattern.sizes_of(key)
    if not sizes or min(sizes) < 2 or len(pattern.guarded_calls) >= MAX_GUARDED_CALLS:
        return calls.add(key, _planned(library, op, key))
    env, calls.latest = ShapeEnv(*sizes), pattern
    guarded = env.guarded(_planned(library, op, pattern.symbolic_key(env)))
    pattern.guarded_calls.append(guarded)
    return calls.add(key, guarded(*sizes))


def _planned(library: DeviceArrays, op: Op, key: Key, may_cluster: bool = True) -> Call:
    arrays = _named(op, key)
    op = op.resized(key[2 + len(op.operands)][0]) if op.extents else op
    task, outputs = _lowered(library, op, arrays)
    device = library.device(arrays["x"].device)
    gpu = device.gpu if may_cluster else replace(device.gpu, clusters=lambda blocks: 0)
    binder = Binder(build_program(task, gpu, key[0] or ()), op, library, device)
    names = [*dict.fromkeys(["x", "y", *arrays, *outputs])]
    run, sizes = binder.bind(names, is_fresh="y" not in arrays)
    result, *side_outputs = (
        (tuple(each.shape), dense_strides(each.shape), each.dtype) for each in outputs.values()
    )
    spans = {name: _layout(library, each).span for name, each in arrays.items()}
    begin, end = spans.pop("y", (0, 0))
    windows = [(n, names.index(n), low - end, high - begin) for n, (low, high) in spans.items()]
    x_reach, *reaches = (high or -(2**64) for _, high in spans.values())  # if empty, anywhere
    return Call(
        *(run, sizes, device.index, library.allocator(device.index), result, (*side_outputs,)),
        *(x_reach, (*reaches,), end or -(2**64), (*windows,) if "y" in arrays else ()),
    )


def _lowered(
    library: DeviceArrays, op: Op, arrays: dict[str, Signature]
) -> tuple[AnyTask, dict[str, Signature]]:
    """Checks the arrays, and gives the task and what the outputs are like, by name."""
    x, out, operands = arrays["x"], arrays.get("y"), [arrays[each.name] for each in op.operands]
    layouts, shape = {"x": _layout(library, x)}, op.result(x, *operands)
    layouts |= {name: _layout(library, each) for name, each in arrays.items()}
    y = x._replace(shape=shape, dtype=op.dtype or x.dtype)
    if out:
        rules.check_like(y, shape, out, op.output_name)
        rules.check_out_layout(layouts["y"], op.output_name)
    else:
        layouts["y"] = Layout(shape, (), y.dtype.itemsize, 0).contiguous()
    task = op.lower({name: each.dtype for name, each in arrays.items()}, **layouts)
    return task, {"y": y, **op.side_outputs(x, *operands)}


def _named(op: Op, key: Key) -> dict[str, Signature]:
    """The call's arrays. "y" is among them only if it is an `out`."""
    names = "x", *(each.name for each in op.operands), "y"
    arrays = (Signature(*each) for each in key[1:] if len(each) == len(Signature._fields))
    return dict(zip(names, arrays, strict=False))


def _layout(library: DeviceArrays, array: Signature) -> Layout:
    unit = library.stride_unit(array.dtype)
    strides = tuple([unit * stride for stride in array.strides])
    return Layout(tuple(array.shape), strides, array.dtype.itemsize, array.misalignment)
