"""The placements with which an operation needs no communication. Dynamo traces this file."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.distributed.tensor import Partial, Replicate, Shard

from cuperm._backends.torch.internals import real_object
from cuperm._dynamo import run_while_tracing
from cuperm._ops import rules
from cuperm._ops.copy import Add, Transpose
from cuperm._ops.extents import is_known
from cuperm._ops.op import Shape
from cuperm._ops.scatter import Scatter

# For each axis of an input: the axis of the result that it runs along. The axes of a scatter's
# terms count down from -1. None is for an axis that every rank needs whole.
Axes = list[int | None]

# Dynamo can neither compare torch's placements nor tell their types, so here they are strings, like
# "replica", "shard 0" and "partial sum". That of a subclass starts with "other".
Placement = str

REPLICA, PARTIAL_SUM = "replica", "partial sum"

_LINEAR = ("x", "addend", "into")


def described(placements: Any) -> list[Placement]:
    return _joined(placements).split(",")


@run_while_tracing
def _joined(placements: Any) -> str:
    def one(each: Any) -> Placement:
        if each.is_replicate():
            return REPLICA
        text = f"partial {each.reduce_op}" if each.is_partial() else f"shard {each.dim}"
        return text if type(each) in (Shard, Partial) else f"other {text}"

    return ",".join(one(real_object(each)) for each in placements)


def sharded_axis(placement: Placement) -> Any:
    return int(placement.split()[-1]) if "shard" in placement else None


def built(placements: Sequence[Placement]) -> list[Any]:
    return [
        Replicate()
        if p == REPLICA
        else Shard(sharded_axis(p))
        if "shard" in p
        else Partial(p.split()[-1])
        for p in placements
    ]


def may_wait(placement: Placement, sums: bool) -> bool:
    """Whether a pending reduction can wait until after a move, or after a sum.

    Sums do not commute with a maximum, and a subclass may hold a mask that would not be moved.
    """
    return placement in (PARTIAL_SUM, "partial avg") if sums else placement.startswith("partial")


class Placed(NamedTuple):
    """Along one dimension of the mesh"""

    inputs: dict[str, Placement]
    gradients: dict[str, Placement]  # of the inputs' shards, as the local backward pass gives them
    result: Placement


def axes_of(op: Any, shapes: dict[str, Shape], result: Shape) -> dict[str, Axes]:
    """`shapes` are those of the inputs, by name."""
    rank = len(result)
    if isinstance(op, Transpose):
        order = rules.checked_axes(rank, op.axes)
        return {"x": [order.index(a) for a in range(rank)]}
    if isinstance(op, Add):
        return {name: [*range(rank)] for name in shapes}
    is_scatter, per_index = isinstance(op, Scatter), shapes["indices"]
    axis = op.axis_within(rank) if is_scatter else rules.axis_within(len(shapes["x"]), op.axis)
    if op.permutes or op.along:
        own = None if op.permutes else -1 if is_scatter else axis
        of_indices = _unless_broadcast(per_index, result, axis, own)
        of_x = _unless_broadcast(shapes["x"], result, axis, own if is_scatter else None)
    elif is_scatter:
        of_indices = [-1 - a for a in range(len(per_index))]
        of_x = [*range(axis), *([None] if op.has_source else of_indices), *range(axis + 1, rank)]
    else:
        of_indices = [*range(axis, axis + len(per_index))]
        of_x = [*range(axis), None, *range(axis + len(per_index), rank)]
    known = {"x": of_x, "into": _unless_broadcast(result, result, axis, None)}
    return {name: known.get(name, of_indices) for name in shapes}


def _unless_broadcast(shape: Shape, result: Shape, axis: int, own: int | None) -> Axes:
    return [
        own if a == axis else a if is_known(n == result[a]) else None for a, n in enumerate(shape)
    ]


def placed(op: Any, given: dict[str, Placement], axes: dict[str, Axes]) -> Placed | None:
    """None if the inputs' placements need communication. A replica may be cut into shards."""
    if any("partial" in each or "other" in each for each in given.values()):
        return _with_pending_reduction(op, given)
    sharded = [axes[name][sharded_axis(each)] for name, each in given.items() if each != REPLICA]
    if not sharded:
        return Placed(given, given, REPLICA)
    axis = sharded[0]
    if axis is None or any(each != axis for each in sharded):
        return None
    if axis < 0 and (op.reduce != "sum" or op.updates):  # each rank has only some of the terms
        return None
    inputs = {n: f"shard {axes[n].index(axis)}" if axis in axes[n] else REPLICA for n in given}
    gradients = {name: PARTIAL_SUM if each == REPLICA else each for name, each in inputs.items()}
    return Placed(inputs, gradients, f"shard {axis}" if axis >= 0 else PARTIAL_SUM)


def _with_pending_reduction(op: Any, given: dict[str, Placement]) -> Placed | None:
    pending, reduce = given["x"], op.reduce if isinstance(op, Scatter) else None
    if any(each != (pending if name in _LINEAR else REPLICA) for name, each in given.items()):
        return None
    if reduce in ("max", "min") or not may_wait(pending, op.sums or reduce in ("sum", "mean")):
        return None
    # Each term of a pending sum gets the whole gradient.
    return Placed(given, {name: REPLICA if name in _LINEAR else pending for name in given}, pending)


def only_cuts(before: Sequence[Placement], after: Sequence[Placement]) -> bool:
    """A mesh's dimensions split an axis in order, so an earlier one cannot join in later."""
    return not any(p != before[d] and p in before[d + 1 :] for d, p in enumerate(after))
