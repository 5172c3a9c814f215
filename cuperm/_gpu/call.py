"""The one way from an operation and its arrays to launches.

A call that has been seen is looked up. One that differs from earlier ones only in its batch size
gets its sizes from a formula. Any other is planned.
"""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from cuperm import _rules
from cuperm._gpu import source
from cuperm._gpu.binding import Run, bind
from cuperm._gpu.protocols import IrregularError, Library, Signature
from cuperm._ops.op import MAX_CACHED, Op, remember
from cuperm._planning.layout import SLOT, Layout, dense_strides
from cuperm._planning.piece import Piece
from cuperm._planning.program import Program
from cuperm._planning.schedule import APART, Near, schedule
from cuperm._planning.varying import Batch

MAX_FORMULAS = 64  # for one pattern, since they are tried in turn

# The signatures of x, the operand and out, or None for one not given; their addresses modulo SLOT;
# and how near they lie
Key = tuple[Any, Any, Any, tuple[int, int, int], Near]
Spans = tuple[int, ...]  # where each of those three begins and ends

_ABSENT = None, 0, 0
_schedule_once = lru_cache(MAX_CACHED)(schedule)  # for plain indices, which are new at each call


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
    x_key, x_at, x_room = library.describe(x)
    z_key, z_at, z_room = _ABSENT if operand is None else library.describe(operand)
    y_key, y_at, y_room = _ABSENT if out is None else library.describe(out)
    near = APART if out is None else (0 if y_at == x_at else None, 0 if y_at == z_at else None)
    key = x_key, z_key, y_key, (x_at % SLOT, z_at % SLOT, y_at % SLOT), near
    call: Call = op.cache.calls.get(key) or _new_call(library, op, key)
    x_begin, x_end, z_begin, z_end, y_begin, y_end = call.spans
    if 0 < x_end > x_room or 0 < z_end > z_room or 0 < y_end > y_room:
        raise IrregularError
    if out is None:
        out = call.allocate(*call.result)
        y_at = library.address(out)
    else:
        # Arrays that lie apart share one call; arrays that lie near have one for each distance.
        actual = (
            y_at - x_at if x_begin - y_end < y_at - x_at < x_end - y_begin else None,
            y_at - z_at if z_begin - y_end < y_at - z_at < z_end - y_begin else None,
        )
        if actual != near:
            key = *key[:4], actual
            call = op.cache.calls.get(key) or _new_call(library, op, key)
    call.run(call.sizes, library.stream(call.device), x_at, y_at, z_at, z_at)
    return out


def explain(library: Library, op: Op, x: Any) -> str:
    signature, address, _ = library.describe(x)
    piece, _, _ = _lowered(library, op, (signature, None, None, (address % SLOT, 0, 0), APART))
    gpu = library.device(Signature(*signature).device).gpu
    return source.explain(schedule(piece, gpu), op.applied)


def _new_call(library: Library, op: Op, key: Key) -> Call:
    calls: OrderedDict[Key, Call] = op.cache.calls
    formulas = op.cache.formulas
    patterns = {}
    call: Call | None
    for n in key[0][0]:
        if n > 1:
            pattern = _pattern(key, n)
            for formula in formulas.get(pattern, ()):
                if call := formula(n):
                    return remember(calls, key, call)
            patterns[pattern] = n
    for pattern, n in patterns.items():
        # A second size shows which extent is the batch.
        known = formulas.get(pattern)
        is_wanted = known is not None and len(known) < MAX_FORMULAS
        if is_wanted and (formula := _formula(library, op, key, Batch(n))) and (call := formula(n)):
            remember(formulas, pattern, [formula, *(known or ())])
            return remember(calls, key, call)
    call = _bound(library, op, key, _schedule_once)
    for pattern in patterns:
        remember(formulas, pattern, formulas.get(pattern, []))
    return remember(calls, key, call)


def _pattern(key: Key, n: int) -> tuple[Any, ...]:
    """The key, with each extent or stride that is k times n written as (k,)."""
    pattern: list[Any] = [key[3], key[4]]
    for shape, strides, dtype, device in filter(None, key[:3]):
        for number in (*shape, *strides):
            pattern.append(number if number % n else (number // n,))
        pattern += dtype, device
    return tuple(pattern)


def _formula(library: Library, op: Op, key: Key, batch: Batch) -> Callable[[int], Any] | None:
    """From a batch size to the call with this key's pattern, where the same plan holds."""

    def following(numbers: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(v if v % batch.size else batch.times(v // batch.size) for v in numbers)

    x, operand, out = (each and (*map(following, each[:2]), *each[2:]) for each in key[:3])
    key = x, operand, out, *key[3:]
    _lowered(library, op, key)
    if batch.least == batch.most:  # it is the length of the indices, too
        return None
    return batch.formula(_bound(library, op, key, schedule))


def _bound(library: Library, op: Op, key: Key, scheduler: Callable[..., Program]) -> Call:
    piece, shape, spans = _lowered(library, op, key)
    x = Signature(*key[0])
    device = library.device(x.device)
    run, sizes = bind(scheduler(piece, device.gpu, key[4]), op, library, device)
    result = shape, dense_strides(shape), x.dtype
    return Call(run, sizes, library.allocator(device.index), result, device.index, spans)


def _lowered(library: Library, op: Op, key: Key) -> tuple[Piece, tuple[int, ...], Spans]:
    """Checks the arrays, and gives the work, the result's shape and the spans."""
    x, operand, out = (each and Signature(*each) for each in key[:3])
    x_phase, operand_phase, out_phase = key[3]
    first, shape = _layout(library, x, x_phase), op.result(x, operand)
    second = operand and _layout(library, operand, operand_phase)
    if out:
        _rules.check_like(x, shape, out, "out")
        _rules.check_out_layout(y := _layout(library, out, out_phase))
    else:
        y = first._replace(shape=shape).fresh()
    spans = (*first.span, *(second.span if second else (0, 0)), *(y.span if out else (0, 0)))
    return op.lower(first, second, y, x.dtype), shape, spans


def _layout(library: Library, array: Signature, phase: int) -> Layout:
    unit = library.stride_unit(array.dtype)
    strides = tuple([unit * stride for stride in array.strides])
    return Layout(tuple(array.shape), strides, array.dtype.itemsize, phase)
