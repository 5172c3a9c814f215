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
Spans = tuple[int, ...]  # where x, the operand and out each begin and end


@dataclass(slots=True)
class Call:
    run: Run
    sizes: Any
    allocate: Callable[..., Any]
    result: tuple[Any, ...]  # its arguments
    device: int
    spans: Spans


def execute(library: Library, op: Op, x: Any, operand: Any, out: Any) -> Any:
    """Each Python frame is 1% of a small call, and torch's own indexing is the time to beat."""
    shape, strides, dtype, device, x_at, x_room = library.describe(x)
    key: Key = shape, strides, dtype, device, x_at % SLOT
    z_at = 0
    if operand is not None:
        shape, strides, dtype, device, z_at, z_room = library.describe(operand)
        key += shape, strides, dtype, device, z_at % SLOT
    if out is not None:
        shape, strides, dtype, device, y_at, y_room = library.describe(out)
        near = 0 if y_at == x_at else None, 0 if y_at == z_at else None
        key += shape, strides, dtype, device, y_at % SLOT, near
    call = op.caches[0].get(key) or _new_call(library, op, key)
    if call is None:
        return library.irregular(op, x, operand, out)
    x_begin, x_end, z_begin, z_end, y_begin, y_end = call.spans
    if (x_end and x_end > x_room) or (z_end and z_end > z_room) or (y_end and y_end > y_room):
        return library.irregular(op, x, operand, out)
    if out is None:
        out = call.allocate(*call.result)
        y_at = library.address(out)
    else:
        # Arrays that lie apart share one call; arrays that lie near have one for each distance.
        past_x, past_z = y_at - x_at, y_at - z_at
        actual = (
            past_x if x_begin - y_end < past_x < x_end - y_begin else None,
            past_z if z_end and z_begin - y_end < past_z < z_end - y_begin else None,
        )
        if actual != near:
            key = *key[:-1], actual
            call = op.caches[0].get(key) or _new_call(library, op, key)
    call.run(call.sizes, library.stream(call.device), x_at, y_at, z_at, z_at)
    return out


def explain(library: Library, op: Op, x: Any) -> str:
    shape, strides, dtype, device, address, _ = library.describe(x)
    piece, _, _ = _lowered(library, op, (shape, strides, dtype, device, address % SLOT))
    return source.explain(schedule(piece, library.device(device).gpu), op.applied)


def _new_call(library: Library, op: Op, key: Key) -> Any:
    if None in key[::5]:
        return None
    calls, formulas = op.caches
    for n in key[0]:
        if n > 1:
            for formula in formulas.get(_pattern(key, n), ()):
                if call := formula(n):
                    return calls.add(key, call)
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
    """The key, with each extent or stride that is k times n written as (k,)."""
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
    piece, shape, spans = _lowered(library, op, key)
    x, near = Signature(*key[:5]), key[-1] if len(key) % 5 else APART
    device = library.device(x.device)
    run, sizes = bind(schedule(piece, device.gpu, near), op, library, device)
    result = shape, dense_strides(shape), x.dtype
    return Call(run, sizes, library.allocator(device.index), result, device.index, spans)


def _lowered(library: Library, op: Op, key: Key) -> tuple[Piece, tuple[int, ...], Spans]:
    """Checks the arrays, and gives the work, the result's shape and the spans."""
    x, operand = Signature(*key[:5]), Signature(*key[5:10]) if op.operand else None
    first, shape = _layout(library, x), op.result(x, operand)
    second = _layout(library, operand) if operand else None
    y, y_span = first._replace(shape=shape).fresh(), (0, 0)
    if len(key) % 5:
        rules.check_like(x, shape, out := Signature(*key[-6:-1]), "out")
        rules.check_out_layout(y := _layout(library, out))
        y_span = y.span
    spans = *first.span, *(second.span if second else (0, 0)), *y_span
    return op.lower(first, second, y, x.dtype), shape, spans


def _layout(library: Library, array: Signature) -> Layout:
    unit = library.stride_unit(array.dtype)
    strides = tuple([unit * stride for stride in array.strides])
    return Layout(tuple(array.shape), strides, array.dtype.itemsize, array.phase)
