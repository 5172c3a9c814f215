"""The one way from an operation and its arrays to launches.

A call that has been seen is looked up. One that differs from earlier ones only in a few sizes,
such as its batch's, gets its launches from a formula. Any other is planned.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from cuperm._layout import VECTOR_BYTES, Layout, dense_strides
from cuperm._ops import rules
from cuperm._ops.op import Dtypes, Op
from cuperm._planning.builders import APART, build_program
from cuperm._planning.symbolic import ShapeEnv
from cuperm._runtime import source
from cuperm._runtime.binding import NoClusterError, RefusedError, Run, bind
from cuperm._runtime.patterns import MAX_GUARDED_CALLS, Family, Key
from cuperm._runtime.protocols import Library, Signature
from cuperm._task import Task

_IN_PLACE = 0, None


@dataclass(slots=True)
class Call:
    """A program that is bound to a device, and all else that one key decides."""

    run: Run
    sizes: Any
    allocate: Callable[..., Any]
    result: tuple[Any, ...]  # the arguments of `allocate`
    kept: tuple[Any, ...]  # and those for the operand's copy, if there is one
    device: int
    # Between these distances from x to out, and from the operand, their spans intersect.
    bounds: tuple[int, ...]
    # The bytes of memory that x, the operand and out each need from their address on
    x_reach: int
    operand_reach: int
    out_reach: int


def execute(library: Library, op: Any, x: Any, operand: Any, out: Any) -> Any:
    """The result, and if the operation `keeps` its operand, the copy too.

    Each Python frame is 1% of a small call, and torch's own indexing is the time to beat.
    """
    shape, strides, dtype, device, x_at, x_room = library.describe(x)
    key: Key = shape, strides, dtype, device, x_at % VECTOR_BYTES
    z_at = z_room = y_room = 0
    if operand is not None:
        shape, strides, dtype, device, z_at, z_room = library.describe(operand)
        key += shape, strides, dtype, device, z_at % VECTOR_BYTES
    if out is not None:
        shape, strides, dtype, device, y_at, y_room = library.describe(out)
        key += (
            shape,
            strides,
            dtype,
            device,
            y_at % VECTOR_BYTES,
            _IN_PLACE if y_at == x_at else APART,
        )
    call = op.caches[0].get(key) or _new_call(library, op, key)
    if not call or call.x_reach > x_room or call.operand_reach > z_room or call.out_reach > y_room:
        return library.irregular(op, x, operand, out)
    kept_at = z_at
    if (y := out) is None:
        y = call.allocate(*call.result)
        y_at = library.address(y)
        if call.kept:
            kept_at = library.address(kept := call.allocate(*call.kept))
            y = y, kept
    else:
        # Arrays that lie apart share one call; arrays that lie near have one for each distance.
        x_low, x_high, z_low, z_high = call.bounds
        past_x = y_at - x_at if x_low < y_at - x_at < x_high else None
        past_z = y_at - z_at if z_at and z_low < y_at - z_at < z_high else None
        if past_x or past_z is not None:
            key = *key[:-1], (past_x, past_z)
            call = op.caches[0].get(key) or _new_call(library, op, key)
    try:
        try:
            call.run(call.sizes, library.stream(call.device), x_at, y_at, z_at, kept_at)
        except NoClusterError:
            calls, name = op.caches[0], ("without clusters", key)
            call = calls.get(name) or calls.add(name, _bound(library, op, key, may_cluster=False))
            call.run(call.sizes, library.stream(call.device), x_at, y_at, z_at, kept_at)
        return y
    except RefusedError:
        pass
    op.through_host(x, operand)  # which raises, unless the indices have changed meanwhile
    return execute(library, op.unchecked, x, operand, y)


def explain(library: Library, op: Op, x: Any) -> str:
    shape, strides, dtype, device, address, _ = library.describe(x)
    task, _ = _lowered(library, op, (shape, strides, dtype, device, address % VECTOR_BYTES))
    return source.explain(build_program(task, library.device(device).gpu), op.applied)


def _new_call(library: Library, op: Op, key: Key) -> Any:
    """None if an array is not regular."""
    calls, families = op.caches
    if families.latest and (call := families.latest.call_for(key)):
        return calls.add(key, call)
    family = families.get(name := Family.name_of(key))
    if (pattern := family and family.known(key)) and (call := pattern.call_for(key)):
        families.latest = pattern
        return calls.add(key, call)
    x, operand, out = _signatures(op, key)
    if any(each.dtype is None for each in (x, operand, out) if each):
        return None
    if operand and op.operand == "indices" and not rules.are_indices_for(x, operand):
        return None
    pattern = (family or families.add(name, Family())).pattern_for(key)
    sizes = pattern and pattern.sizes_of(key)
    if not sizes or min(sizes) < 2 or len(pattern.guarded_calls) >= MAX_GUARDED_CALLS:
        return calls.add(key, _bound(library, op, key))
    env, families.latest = ShapeEnv(*sizes), pattern
    pattern.guarded_calls.append(
        guarded := env.guarded(_bound(library, op, pattern.symbolic_key(env)))
    )
    return calls.add(key, guarded(*sizes))


def _bound(library: Library, op: Op, key: Key, may_cluster: bool = True) -> Call:
    (x, operand, out), (task, shape) = _signatures(op, key), _lowered(library, op, key)
    device = library.device(x.device)
    gpu = device.gpu if may_cluster else replace(device.gpu, clusters=lambda blocks: 0)
    program = build_program(task, gpu, key[-1] if out else APART)
    run, sizes = bind(program, op, library, device, is_fresh=not out)
    spans = [_layout(library, each).span if each else (0, 0) for each in (x, operand, out)]
    (x_begin, x_end), (z_begin, z_end), (y_begin, y_end) = spans
    reaches = (end or -(2**64) for _, end in spans)  # an empty array may lie anywhere
    bounds = (x_begin - y_end, x_end - y_begin, z_begin - y_end, z_end - y_begin) if out else ()
    allocate, result = library.allocator(device.index), (shape, dense_strides(shape), x.dtype)
    kept = (tuple(operand.shape), (1,), operand.dtype) if operand and op.keeps else ()
    return Call(run, sizes, allocate, result, kept, device.index, bounds, *reaches)


def _lowered(library: Library, op: Op, key: Key) -> tuple[Task, tuple[int, ...]]:
    """Checks the arrays, and gives the work and the result's shape."""
    x, operand, out = _signatures(op, key)
    op = op.into(tuple(out.shape)) if out else op
    first, shape = _layout(library, x), op.result(x, operand)
    y = first._replace(shape=shape).fresh()
    if out:
        rules.check_like(x, shape, out, "out")
        rules.check_out_layout(y := _layout(library, out))
    dtypes = Dtypes(x.dtype, operand and operand.dtype)
    return op.lower(first, operand and _layout(library, operand), y, dtypes), shape


def _signatures(op: Op, key: Key) -> tuple[Signature, Signature | None, Signature | None]:
    operand = Signature(*key[5:10]) if op.operand else None
    return Signature(*key[:5]), operand, Signature(*key[-6:-1]) if len(key) % 5 else None


def _layout(library: Library, array: Signature) -> Layout:
    unit = library.stride_unit(array.dtype)
    strides = tuple([unit * stride for stride in array.strides])
    return Layout(tuple(array.shape), strides, array.dtype.itemsize, array.misalignment)
