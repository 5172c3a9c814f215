"""Applies an operation to the shards of DTensors. Dynamo traces this file."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.distributed.tensor import DTensor, Replicate

from cuperm._backends.torch import checks, internals
from cuperm._backends.torch.operators import refuse_gradient
from cuperm._backends.torch.sharding import placements
from cuperm._backends.torch.sharding.exchange import Exchanging, transfer_for
from cuperm._backends.torch.sharding.placements import REPLICA, Placement, built, described
from cuperm._layout import Layout
from cuperm._ops import rules
from cuperm._ops.op import Op, Operands, Shape
from cuperm._ops.static import StaticPermute

Apply = Callable[[Op, Tensor, Operands, Tensor | None], Tensor]  # to plain tensors


def apply(local: Apply, op: Op, x: Any, operands: Operands, out: Any) -> Tensor:
    has_one_order = op.static is not None or (op.permutes and operands[0].ndim == 1)
    values = [
        (o.argument, a) for o, a in zip(op.operands, operands, strict=True) if not o.is_indices
    ]
    if has_one_order:  # A Permute's buffer may be a DTensor too.
        operands = op.map_indices(
            lambda a, _: a.full_tensor() if isinstance(a, DTensor) else a, operands
        )
        if not isinstance(x, DTensor) and not isinstance(out, DTensor):
            return local(op, x, operands, out)
    for name, each in (op.input_name, x), *values, (op.output_name, out):
        if each is not None and not isinstance(each, DTensor):
            raise TypeError(
                f"{name} is a plain tensor among DTensors; pass it through distribute_tensor, or "
                "the others through to_local() or full_tensor()"
            )
    if not (out is None or op.updates):
        refuse_gradient(x, operands, out)
    if out is not None and not is_dynamo_compiling():
        rules.check_out_layout(Layout(tuple(out.shape), out.stride(), 1, 0), op.output_name)
    if has_one_order:
        y = _by_one_order(local, op, x, operands, out)
    else:
        y = _without_communication(local, op, x, operands, out)
    return y if out is None or y is out else out.copy_(y)  # type: ignore[no-any-return]


def _assembled(shard: Tensor, mesh: Any, placed: Any, shape: Shape) -> Any:
    strides = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(shard, mesh, placed, shape=torch.Size(shape), stride=strides)


class _ToLocal(torch.autograd.Function):
    """In torch 2.11, the backward pass of `to_local` has no derivative."""

    @staticmethod
    def forward(ctx: Any, x: Any, of_gradient: list[Any]) -> Any:
        ctx.like = x.device_mesh, of_gradient, x.shape
        return x.to_local().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, None]:
        return _assembled(gradient.contiguous(), *ctx.like), None


def _to_local(x: Any, of_gradient: list[Any]) -> Any:
    if is_dynamo_compiling() or not x.requires_grad:
        return x.to_local(grad_placements=of_gradient)
    return _ToLocal.apply(x, of_gradient)


def _by_one_order(local: Apply, op: Op, x: Any, operands: Operands, out: Any) -> Any:
    """The result is placed as x is, but for a pending reduction that cannot wait."""
    axis, mesh, given = rules.axis_within(x.ndim, op.axis), x.device_mesh, described(x.placements)
    pending = [d for d, each in enumerate(given) if "partial" in each]
    reduced = [d for d in pending if not placements.may_wait(given[d], op.sums)]
    dims = [d for d, each in enumerate(given) if placements.sharded_axis(each) == axis]
    cuts = tuple([d for d in dims if mesh.size(d) > 1])
    is_member = mesh.get_coordinate() is not None
    are_runs = all(given[d].startswith("shard") for d in dims)  # unlike strided shards
    transfer = None
    if isinstance(op, StaticPermute) and cuts and are_runs and is_member:
        transfer = transfer_for(op, mesh, cuts)  # before a check that may fail on only some ranks
    shape = checks.checked_result(op, x, operands, out)
    gathered = dims if cuts and transfer is None else []

    def replicated(along: list[int]) -> list[Any]:
        return [Replicate() if d in along else each for d, each in enumerate(x.placements)]

    during = replicated(reduced + gathered)
    # Each term of a pending sum gets the whole gradient.
    moved = x.redistribute(placements=during) if reduced or gathered else x
    shard = _to_local(moved, replicated(pending + gathered))
    if transfer is not None:
        shard = Exchanging.apply(shard, axis, transfer)
    elif is_member:
        shard = local(op, shard, operands, None)
    y = _assembled(shard, mesh, during, shape)
    return y.redistribute(placements=replicated(reduced)) if gathered else y


def _without_communication(local: Apply, op: Op, x: Any, operands: Operands, out: Any) -> Any:
    shape, mesh = checks.checked_result(op, x, operands, out), x.device_mesh
    arrays = {"x": x} | {o.name: a for o, a in zip(op.operands, operands, strict=True)}
    arrays |= {"into": out} if op.updates else {}
    if any(isinstance(a, DTensor) and a.device_mesh != mesh for a in (*operands, out)):
        raise TypeError("the DTensors are on different meshes; put them on one")
    given = {name: _placements(a, mesh) for name, a in arrays.items()}
    axes = placements.axes_of(op, {name: tuple(a.shape) for name, a in arrays.items()}, shape)
    found: list[Any] = [
        placements.placed(op, {n: p[d] for n, p in given.items()}, axes)
        or _if_alone(given, mesh.size(d))
        for d in range(mesh.ndim)
    ]
    if any(each is None for each in found):
        raise _needs_communication(op, x, operands, out)
    wanted = {n: [each.inputs[n] for each in found] for n in arrays}
    placed = [each.result for each in found]
    suits_out = out is None or _placements(out, mesh) == placed
    if not (suits_out and all(placements.only_cuts(given[n], wanted[n]) for n in arrays)):
        raise _needs_communication(op, x, operands, out)
    shards = [
        _shard(a, mesh, wanted[n], [each.gradients[n] for each in found]) for n, a in arrays.items()
    ]
    if mesh.get_coordinate() is None:
        y = shards[0]
    elif not op.updates:
        y = local(op, shards[0], tuple(shards[1:]), None)
    elif is_dynamo_compiling() or any(each.requires_grad for each in shards):
        y = local(op, shards[0], tuple(shards[1:-1]), shards[-1].clone())
    else:
        local(op, shards[0], tuple(shards[1:-1]), shards[-1])
        internals.increment_version((out,))
        return out
    return _assembled(y, mesh, built(placed), shape)


def _if_alone(given: dict[str, Any], ranks: int) -> placements.Placed | None:
    """A lone rank has all of each array, whatever its placement says."""
    replicas = dict.fromkeys(given, REPLICA)
    return placements.Placed(replicas, replicas, REPLICA) if ranks == 1 else None


def _placements(x: Any, mesh: Any) -> list[Placement]:
    """Plain indices count as a replica."""
    return described(x.placements) if isinstance(x, DTensor) else [REPLICA] * mesh.ndim


def _shard(x: Any, mesh: Any, placed: list[Placement], of_gradient: list[Placement]) -> Any:
    if _placements(x, mesh) != placed:
        x = x if isinstance(x, DTensor) else DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim)
        x = x.redistribute(placements=built(placed))
    return _to_local(x, built(of_gradient)) if isinstance(x, DTensor) else x


def _needs_communication(op: Op, x: Any, operands: Operands, out: Any) -> TypeError:
    names = op.input_name, *[each.argument for each in op.operands], op.output_name
    pairs = zip(names, (x, *operands, out), strict=True)
    listed = " and ".join(
        f"{name} as {[*a.placements]}" for name, a in pairs if isinstance(a, DTensor)
    )
    return TypeError(
        f"this call on DTensors would need communication, since it has {listed}; redistribute them "
        "so that each rank has all that its part of the result needs, or use full_tensor(). A "
        "Permutation or an IndexMap can reorder a sharded axis"
    )
