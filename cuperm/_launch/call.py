"""The one way from an operation and its arrays to launches.

A call that has been seen is looked up. One that differs from earlier ones only in its batch size
gets its sizes from a formula. Any other is planned.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cuperm._launch import source
from cuperm._launch.binding import Run, bind
from cuperm._launch.protocols import Library, Signature
from cuperm._layout import SLOT, Layout, dense_strides
from cuperm._ops import rules
from cuperm._ops.op import Op
from cuperm._piece import Piece
from cuperm._planning.schedule import APART, schedule
from cuperm._planning.varying import Batch

MAX_FORMULAS = 64  # for one pattern, since they are tried in turn

# The Signature of x and then of any operand; with out, its own and how near to those it lies
Key = tuple[Any, ...]

_IN_PLACE = 0, None


@dataclass(slots=True)
class Call:
    """A program that is bound to a device, and all else that one key decides."""

    run: Run
    sizes: Any
    allocate: Callable[..., Any]
    result: tuple[Any, ...]  # the arguments of `allocate`
    device: int
    # Between these distances from x to out, and from the operand, their spans intersect.
    bounds: tuple[int, ...]
    # The bytes of memory that x, the operand and out each need from their address on
    x_reach: int
    operand_reach: int
    out_reach: int


def execute(library: Library, op: Op, x: Any, operand: Any, out: Any) -> Any:
    """Each Python frame is 1% of a small call, and torch's own indexing is the time to beat."""
    shape, strides, dtype, device, x_at, x_room = library.describe(x)
    key: Key = shape, strides, dtype, device, x_at % SLOT
    z_at = z_room = y_room = 0
    if operand is not None:
        shape, strides, dtype, device, z_at, z_room = library.describe(operand)
        key += shape, strides, dtype, device, z_at % SLOT
    if out is not None:
        shape, strides, dtype, device, y_at, y_room = library.describe(out)
        key += shape, strides, dtype, device, y_at % SLOT, _IN_PLACE if y_at == x_at else APART
    call = op.caches[0].get(key) or _new_call(library, op, key)
    if not call or call.x_reach > x_room or call.operand_reach > z_room or call.out_reach > y_room:
        return library.irregular(op, x, operand, out)
    if out is None:
        out = call.allocate(*call.result)
        y_at = library.address(out)
    else:
        # Arrays that lie apart share one call; arrays that lie near have one for each distance.
        x_low, x_high, z_low, z_high = call.bounds
        past_x = y_at - x_at if x_low < y_at - x_at < x_high else None
        past_z = y_at - z_at if z_at and z_low < y_at - z_at < z_high else None
        if past_x or past_z is not None:
            key = *key[:-1], (past_x, past_z)
            call = op.caches[0].get(key) or _new_call(library, op, key)
    call.run(call.sizes, library.stream(call.device), x_at, y_at, z_at, z_at)
    return out


def explain(library: Library, op: Op, x: Any) -> str:
    shape, strides, dtype, device, address, _ = library.describe(x)
    piece, _ = _lowered(library, op, (shape, strides, dtype, device, address % SLOT))
    return source.explain(schedule(piece, library.device(device).gpu), op.applied)


def _new_call(library: Library, op: Op, key: Key) -> Any:
    """None if an array is not regular."""
    calls, formulas = op.caches
    for n in key[0]:
        if n > 1:
            for formula in formulas.get(_pattern(key, n), ()):
                if call := formula(n):
                    return calls.add(key, call)
    x, operand, out = _signatures(op, key)
    is_described = all(each.dtype is not None for each in (x, operand, out) if each)
    if not (is_described and library.is_regular(op, x, operand)):
        return None
    patterns = {_pattern(key, n): n for n in key[0] if n > 1}
    for pattern, n in patterns.items():
        known: Any = formulas.get(pattern)  # a second size shows which extent is the batch
        is_wanted = known is not None and len(known) < MAX_FORMULAS
        if is_wanted and (formula := _formula(library, op, key, Batch(n))):
            known.append(formula)
            return calls.add(key, formula(n))
    call = _bound(library, op, key)
    for pattern in patterns:
        if pattern not in formulas:
            formulas.add(pattern, [])
    return calls.add(key, call)


def _pattern(key: Key, n: int) -> Key:
    """The key, with each extent or stride that is k times n written as (k,).

    Keys with one pattern differ only in n, so a formula for one is a formula for all.
    """
    numbers = [v if v % n else (v // n,) for v in (*key[0], *key[1])]
    return *numbers, *key[2:5], _pattern(key[5:], n) if len(key) > 6 else key[5:]


def _formula(library: Library, op: Op, key: Key, batch: Batch) -> Any:
    """From a batch size to the call with this key's pattern, where the same plan holds."""
    n, varying = batch.size, list(key)
    for at in range(0, len(key) - 1, 5):
        for field in (at, at + 1):
            varying[field] = tuple(v if v % n else batch.times(v // n) for v in key[field])
    _lowered(library, op, tuple(varying))
    if batch.least == batch.most:  # it is the length of the indices, too
        return None
    return batch.formula(_bound(library, op, tuple(varying)))


def _bound(library: Library, op: Op, key: Key) -> Call:
    (x, operand, out), (piece, shape) = _signatures(op, key), _lowered(library, op, key)
    device = library.device(x.device)
    run, sizes = bind(schedule(piece, device.gpu, key[-1] if out else APART), op, library, device)
    spans = [_layout(library, each).span if each else (0, 0) for each in (x, operand, out)]
    (x_begin, x_end), (z_begin, z_end), (y_begin, y_end) = spans
    reaches = (end or -(2**64) for _, end in spans)  # an empty array may lie anywhere
    bounds = (x_begin - y_end, x_end - y_begin, z_begin - y_end, z_end - y_begin) if out else ()
    allocate, result = library.allocator(device.index), (shape, dense_strides(shape), x.dtype)
    return Call(run, sizes, allocate, result, device.index, bounds, *reaches)


def _lowered(library: Library, op: Op, key: Key) -> tuple[Piece, tuple[int, ...]]:
    """Checks the arrays, and gives the work and the result's shape."""
    x, operand, out = _signatures(op, key)
    first, shape = _layout(library, x), op.result(x, operand)
    y = first._replace(shape=shape).fresh()
    if out:
        rules.check_like(x, shape, out, "out")
        rules.check_out_layout(y := _layout(library, out))
    return op.lower(first, operand and _layout(library, operand), y, x.dtype), shape


def _signatures(op: Op, key: Key) -> tuple[Signature, Signature | None, Signature | None]:
    operand = Signature(*key[5:10]) if op.operand else None
    return Signature(*key[:5]), operand, Signature(*key[-6:-1]) if len(key) % 5 else None


def _layout(library: Library, array: Signature) -> Layout:
    unit = library.stride_unit(array.dtype)
    strides = tuple([unit * stride for stride in array.strides])
    return Layout(tuple(array.shape), strides, array.dtype.itemsize, array.phase)
