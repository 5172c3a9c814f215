"""The operators that the pass calls. They are private, and no exported program has them.

The pass runs after autograd, so they have no derivatives. They take arrays of any layout. The
argument `replaces` is the aten operator under which a call is counted.
"""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from cuperm._accelerate import overrides
from cuperm._backends.torch.operators import define_private
from cuperm._backends.torch.tensors import run
from cuperm._ops.compiled import FusedSum, SharedSort
from cuperm._ops.copy import Transpose
from cuperm._ops.device import Take
from cuperm._ops.op import Op, Operands, Reading
from cuperm._task import Presorted

_TERMS = (
    "str replaces, Tensor values, Tensor indices, Tensor? source, Tensor? weights, Tensor? sorted, "
    "int axis, bool along, bool[] wraps, bool rounds_terms, str? presorted, SymInt size"
)

Call = tuple[Op, Tensor, Operands]


def _readings(wraps: Sequence[bool]) -> tuple[Reading, ...]:
    return tuple([Reading(None, "assert", wraps=each) for each in wraps])


def _take(x: Tensor, indices: Tensor, axis: int, along: bool, wraps: bool) -> Call:
    return Take(axis, along, None, "assert", wraps=wraps), x, (indices,)


def _sort(indices: Tensor, source: Tensor | None, wraps: list[bool], sizes: list[int]) -> Call:
    op = SharedSort(_readings(wraps), tuple(sizes), torch.uint8)
    return op, indices, () if source is None else (source,)


def _sum(values: Tensor, *rest: Any, updates: bool = False) -> Call:
    indices, source, weights, table, axis, along, wraps, *how = rest
    # A symbolic size has no hash.
    make = _fused_sum if type(how[2]) is int else _fused_sum.__wrapped__
    op = make(axis, along, tuple(wraps), weights is not None, *how, updates)
    return op, values, tuple([a for a in (indices, source, weights, table) if a is not None])


@lru_cache(1024)
def _fused_sum(
    axis: int,
    along: bool,
    wraps: tuple[bool, ...],
    is_weighted: bool,
    rounds_terms: bool,
    presorted: Presorted | None,
    size: int,
    dtype: torch.dtype,
    updates: bool,
) -> Op:
    extras = ("weights",) * is_weighted + ("sorted",) * bool(presorted)
    how = size, dtype, rounds_terms, presorted, updates
    return FusedSum(axis, along, _readings(wraps), extras, *how)


def _result(call: Call) -> Tensor:
    op, x, operands = call
    return x.new_empty(op.result(x, *operands), dtype=op.dtype)


def _counted(replaces: str, call: Call, out: Tensor | None = None) -> Any:
    overrides.count(replaces)
    return run(*call, out)


def _sum_into(into: Tensor, replaces: str, *arguments: Any) -> None:
    _counted(replaces, _sum(*arguments, into.dtype, updates=True), into)


def _sum_onto_copy(base: Tensor, *arguments: Any) -> Tensor:
    _sum_into(y := run(Transpose(range(base.ndim)), base, ()), *arguments)
    return y  # type: ignore[no-any-return]


_defined = partial(define_private, tag=torch.Tag.flexible_layout)

TAKE = _defined(
    "compiled_take(str replaces, Tensor x, Tensor indices, int axis, bool along, bool wraps)"
    " -> Tensor",
    lambda replaces, *arguments: _counted(replaces, _take(*arguments)),
    lambda _, *arguments: _result(_take(*arguments)),
)
SORT = _defined(
    "compiled_sort(Tensor indices, Tensor? source, bool[] wraps, SymInt[] sizes) -> Tensor",
    lambda *arguments: run(*_sort(*arguments)),
    lambda *arguments: _result(_sort(*arguments)),
)
SUM = _defined(
    f"compiled_sum({_TERMS}, ScalarType dtype) -> Tensor",
    lambda replaces, *arguments: _counted(replaces, _sum(*arguments)),
    lambda _, *arguments: _result(_sum(*arguments)),
)
SUM_ONTO_COPY = _defined(
    f"compiled_sum_onto_copy(Tensor base, {_TERMS}) -> Tensor",
    _sum_onto_copy,
    lambda base, *_: base.new_empty(base.shape),
)
SUM_INTO = _defined(
    f"compiled_sum_into(Tensor(a!) into, {_TERMS}) -> ()", _sum_into, lambda *_: None
)
