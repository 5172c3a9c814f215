"""The local passes on both sides of an all-to-all, as operators that a compiler can call.

The buffers are rows of bytes, since gloo refuses some dtypes. A row is one slice of the axis.
"""

from collections.abc import Iterator
from functools import partial
from hashlib import sha256
from math import prod
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from cuperm._backends.torch import tensors
from cuperm._backends.torch.operators import define_private
from cuperm._backends.torch.primitives import raw
from cuperm._indices.static import StaticIndices
from cuperm._layout import SECTOR
from cuperm._ops.compiled import FusedSum
from cuperm._ops.device import Take
from cuperm._ops.op import Reading
from cuperm._ops.scatter import CopySlices
from cuperm._planning.exchange import Exchange, Moves, Positions, Route, Sharding
from cuperm._runtime import owners

PIECE_BYTES = 2**20  # of the slices that torch's own functions gather at once

_OWNED = Reading(is_owned=True, is_clean=True)
_plans: WeakValueDictionary[str, "Plan"] = WeakValueDictionary()


class Plan:
    """An exchange, with its positions on each device that has run it. Operators find it by name."""

    def __init__(self, name: str, exchange: Exchange) -> None:
        self.name, self._exchange = name, exchange
        self._tables: dict[tuple[int, torch.device], Tensor] = {}

    @classmethod
    def of(cls, static: StaticIndices, sharding: Sharding) -> "Plan":
        """The one live plan for these. Inductor's caches need its name to follow from them."""
        name = f"{static.digest}:{static.size}:{sha256(repr(sharding).encode()).hexdigest()[:16]}"
        return _plans.get(name) or _plans.setdefault(name, cls(name, Exchange(static, sharding)))

    def route(self, is_adjoint: bool) -> Route:
        return self._exchange.adjoint if is_adjoint else self._exchange.forward

    def table(self, positions: Positions, like: Tensor, size: int) -> Tensor:
        """It has an owner, as the array of an `Indices` does, which keeps any sort."""
        if (table := self._tables.get(key := (id(positions), like.device))) is None:
            with torch.inference_mode(False):
                memory = torch.from_numpy(positions.astype(np.int32)).to(like.device)
            owners.register(tensors.library, memory, table := memory.detach(), size, _OWNED)
            table = self._tables.setdefault(key, table)
        return table


def _route(name: str, is_adjoint: bool) -> tuple[Plan, Route]:
    if not (plan := _plans.get(name)):
        raise ValueError("this graph reorders a sharded axis by a plan of another process")
    return plan, plan.route(is_adjoint)


def _row_dtype(x: Tensor, route: Route) -> torch.dtype:
    is_widened = route.sums and x.dtype in (torch.float16, torch.bfloat16)
    return torch.float32 if is_widened else x.dtype


def _with_length(x: Tensor, axis: int, length: int) -> tuple[int, ...]:
    return *x.shape[:axis], length, *x.shape[axis + 1 :]


def _new_buffer(x: Tensor, name: str, axis: int, is_adjoint: bool) -> Tensor:
    _, route = _route(name, is_adjoint)
    if x.shape[axis] != route.input_length:
        raise ValueError(
            f"this rank's shard has length {x.shape[axis]}; by the DTensor's shape it must have "
            f"{route.input_length}, since DTensor cuts an axis as torch.chunk does"
        )
    row_bytes = prod(_with_length(x, axis, 1)) * _row_dtype(x, route).itemsize
    return x.new_empty((sum(route.send_counts) + route.own_rows, row_bytes), dtype=torch.uint8)


def _new_result(x: Tensor, _: Tensor, name: str, axis: int, is_adjoint: bool) -> Tensor:
    return x.new_empty(_with_length(x, axis, _route(name, is_adjoint)[1].length))


def _as_slices(buffer: Tensor, x: Tensor, axis: int, route: Route) -> Tensor:
    """A view of a buffer with the axes of x."""
    rows = buffer.view(-1).view(_row_dtype(x, route))
    return rows.view(len(buffer), *x.shape[:axis], *x.shape[axis + 1 :]).movedim(0, axis)


def _pack(x: Tensor, name: str, axis: int, is_adjoint: bool) -> Tensor:
    plan, route = _route(name, is_adjoint)
    if not (buffer := _new_buffer(x, name, axis, is_adjoint)).numel():
        return buffer
    x, rows = x.resolve_neg(), _as_slices(buffer, x, axis, route)
    if route.sums:
        _add(plan, x, route.packed, rows, axis, updates=False)
    elif tensors.library.has_kernels(x) and _suits_take(x, axis):
        sources = plan.table(route.packed.sources, x, x.shape[axis])
        tensors.run(Take(axis, False, *_OWNED), x, (sources,), rows)
    else:
        _move(plan, x, route.packed, rows, axis)
    return buffer


def _suits_take(x: Tensor, axis: int) -> bool:
    """With axes before this one, a take adds a transposing pass, which only narrow slices need."""
    return prod(x.shape[:axis]) == 1 or prod(x.shape[axis + 1 :]) * x.itemsize < SECTOR


def _unpack(x: Tensor, buffer: Tensor, name: str, axis: int, is_adjoint: bool) -> Tensor:
    plan, route = _route(name, is_adjoint)
    if not (y := _new_result(x, buffer, name, axis, is_adjoint)).numel():
        return y
    rows = _as_slices(buffer, x, axis, route)
    if route.sums:  # No position has terms of both kinds.
        _add(plan, rows, route.unpacked, y, axis, updates=False)
        _add(plan, x, route.kept, y, axis, updates=True)
        return y
    _move(plan, rows, route.unpacked, y, axis)
    _move(plan, x, route.kept, y, axis)
    if len(route.zeros):
        zeros = raw(y).new_zeros(()).view(y.dtype).expand(_with_length(y, axis, route.length))
        _move(plan, zeros, Moves(route.zeros, route.zeros), y, axis)
    return y


def _tables(plan: Plan, x: Tensor, moves: Moves, y: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    return plan.table(moves.targets, y, y.shape[axis]), plan.table(moves.sources, x, x.shape[axis])


def _pieces(x: Tensor, moves: Moves, axis: int) -> Iterator[tuple[Tensor, Tensor]]:
    """For where no kernel runs: the targets and the slices, a few at a time."""
    x = x.resolve_conj().resolve_neg()
    step = PIECE_BYTES // (prod(_with_length(x, axis, 1)) * x.itemsize) + 1
    for at in range(0, len(moves.sources), step):
        sources, targets = (torch.from_numpy(each[at : at + step]).to(x.device) for each in moves)
        yield targets, raw(x).index_select(axis, sources).view(x.dtype)


def _move(plan: Plan, x: Tensor, moves: Moves, y: Tensor, axis: int) -> None:
    if not tensors.library.has_kernels(x):
        for targets, slices in _pieces(x, moves, axis):
            raw(y).index_copy_(axis, targets, raw(slices))
    elif len(moves.targets):
        op = CopySlices(axis, False, (_OWNED, _OWNED), (), "last", y.shape[axis])
        tensors.run(op, x, _tables(plan, x, moves, y, axis), y)


def _add(plan: Plan, x: Tensor, moves: Moves, y: Tensor, axis: int, updates: bool) -> None:
    if updates and not len(moves.targets):
        return
    if tensors.library.has_kernels(x):
        op = FusedSum(
            axis, False, (_OWNED, _OWNED), (), y.shape[axis], y.dtype, False, None, updates
        )
        tensors.run(op, x, _tables(plan, x, moves, y, axis), y)
    else:
        _add_without_kernels(x, moves, y if updates else raw(y).zero_().view(y.dtype), axis)


def _add_without_kernels(x: Tensor, moves: Moves, y: Tensor, axis: int) -> None:
    """torch adds no wide unsigned types, but signed ones wrap to the same bits."""
    if not (x.is_floating_point() or x.is_complex()):
        x, y = raw(x), raw(y)
    totals = y.float() if y.is_floating_point() and y.itemsize == 2 else y
    for targets, slices in _pieces(x, moves, axis):
        totals.index_add_(axis, targets, slices.to(totals.dtype))
    y.copy_(totals)


# The first call uploads tables, which must outlive any CUDA graph.
_defined = partial(define_private, tag=torch.Tag.cudagraph_unsafe)

_HOW = "str plan, int axis, bool is_adjoint"
pack = _defined(f"exchange_pack(Tensor x, {_HOW}) -> Tensor", _pack, _new_buffer)
unpack = _defined(
    f"exchange_unpack(Tensor x, Tensor buffer, {_HOW}) -> Tensor", _unpack, _new_result
)
