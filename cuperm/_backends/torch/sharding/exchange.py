"""Applies static indices to a sharded axis, with one all-to-all. Dynamo traces this file."""

import warnings
from hashlib import sha256
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from cuperm._backends.torch import internals
from cuperm._backends.torch.sharding.passes import Plan, pack, unpack
from cuperm._dynamo import run_while_tracing
from cuperm._indices.static import Holder, StaticIndices, named
from cuperm._ops.static import StaticPermute
from cuperm._planning.exchange import Sharding

_compiled: set[Plan] = set()  # A compiled graph holds only a plan's name.


class Transfer(NamedTuple):
    """What one all-to-all needs. While Dynamo traces, the plan and the group are their names."""

    plan: Any
    group: Any
    is_adjoint: bool
    send_counts: Any
    receive_counts: Any

    def reversed(self) -> "Transfer":
        counts = self.receive_counts, self.send_counts
        return Transfer(self.plan, self.group, not self.is_adjoint, *counts)


def transfer_for(op: StaticPermute, mesh: Any, dims: tuple[int, ...]) -> Transfer | None:
    """`dims` are those of the mesh that shard the axis. A holder's first call is collective.

    It is None if their ranks have no process group.
    """
    assert op.holder is not None
    if is_dynamo_compiling():
        fields = _named_transfer(op.static.key, op.inverse, op.holder.name, mesh, dims)
        return Transfer(*fields) if len(fields) else None
    return _transfer(op.static, op.inverse, op.holder, mesh, dims)


@run_while_tracing
def _named_transfer(key: str, inverse: bool, holder: str, mesh: Any, dims: Any) -> tuple[Any, ...]:
    mesh = internals.real_object(mesh)
    if not (transfer := _transfer(named(key), inverse, named(holder), mesh, tuple(dims))):
        return ()
    plan, group, *rest = transfer
    _compiled.add(plan)
    return plan.name, group.group_name, *rest


def _transfer(
    static: StaticIndices, inverse: bool, holder: Holder, mesh: Any, dims: tuple[int, ...]
) -> Transfer | None:
    # Ranks may hold one permutation in either form, as itself or as the inverse of its inverse.
    applied = static.inverse if inverse and not static.stats else static
    is_adjoint = inverse and applied is static
    if (group := _group(mesh, dims)) is None:
        return None
    # Each holder is checked, since its indices may equal an earlier one's on only some ranks.
    key = inverse, dims, hash(mesh), group.group_name, group.rank()
    if not (plan := holder.plans.get(key)):
        with internals.outside_modes():
            _check_agreement(applied, is_adjoint, mesh)
        in_group = {member: at for at, member in enumerate(dist.get_process_group_ranks(group))}
        ranks = tuple(in_group[each] for each in _members(mesh, dims))
        sharding = Sharding(tuple(map(mesh.size, dims)), ranks, group.rank())
        plan = holder.plans[key] = Plan.of(applied, sharding)
    route = plan.route(is_adjoint)
    return Transfer(plan, group, is_adjoint, tuple(route.send_counts), tuple(route.receive_counts))


def _check_agreement(static: StaticIndices, is_adjoint: bool, mesh: Any) -> None:
    """The maxima of a hash and of its negative mirror each other only if all hashes are equal."""
    text = f"{static.digest}:{static.size}:{is_adjoint}"
    ours = int.from_bytes(sha256(text.encode()).digest()[:7])
    maxima = torch.tensor([ours, -ours], device=mesh.device_type)
    for group in mesh.get_all_groups():
        dist.all_reduce(maxima, dist.ReduceOp.MAX, group)
    if maxima.tolist() != [ours, -ours]:
        raise ValueError(
            "the ranks of this mesh hold different indices; build the Permutation or IndexMap from "
            "the same indices on every rank, for example from one seed or after a broadcast"
        )


def _members(mesh: Any, dims: tuple[int, ...]) -> list[int]:
    """The ranks that hold the shards of this rank's rows, in the order of the axis."""
    line = tuple(slice(None) if d in dims else at for d, at in enumerate(mesh.get_coordinate()))
    with internals.outside_modes():
        return mesh.mesh[line].flatten().tolist()  # type: ignore[no-any-return]


def _group(mesh: Any, dims: tuple[int, ...]) -> Any:
    """One that exists, or None. Making one on only some ranks may hang, now or at the next."""
    group = mesh.get_group(dims[0])
    if len(dims) == 1:
        return group
    wanted = sorted(_members(mesh, dims)), dist.get_backend(group)
    for each in dist.group.WORLD, *internals.process_groups():
        if (sorted(dist.get_process_group_ranks(each)), dist.get_backend(each)) == wanted:
            return each
    warnings.warn(
        f"cuperm gathers the whole axis, because no process group has just the ranks {wanted[0]} "
        "that share it; make one with torch.distributed.new_group",
        stacklevel=1,
    )
    return None


def _exchanged(x: Tensor, axis: int, transfer: Transfer) -> Tensor:
    how = transfer.plan if is_dynamo_compiling() else transfer.plan.name, axis, transfer.is_adjoint
    return unpack(x, _delivered(pack(x, *how), transfer), *how)  # type: ignore[no-any-return]


def _delivered(outgoing: Tensor, transfer: Transfer) -> Tensor:
    """Any rows past those that are sent stay on this rank, and end the result too."""
    counts = list(transfer.receive_counts), list(transfer.send_counts)
    received, sent = sum(counts[0]), sum(counts[1])
    # A tracer or a tensor subclass would see the other call without its wait.
    if is_dynamo_compiling() or get_proxy_mode() or type(outgoing) is not Tensor:
        group = transfer.group if is_dynamo_compiling() else transfer.group.group_name
        functional = torch.ops._c10d_functional
        pending = functional.all_to_all_single(outgoing[:sent], *counts, group)
        incoming: Tensor = functional.wait_tensor(pending)
        return torch.cat([incoming, outgoing[sent:]]) if len(outgoing) > sent else incoming
    incoming = outgoing.new_empty(received + len(outgoing) - sent, outgoing.shape[1])
    dist.all_to_all_single(incoming[:received], outgoing[:sent], *counts, group=transfer.group)
    incoming[received:] = outgoing[sent:]
    return incoming


class Exchanging(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, axis: int, transfer: Transfer) -> Tensor:
        ctx.axis, ctx.transfer = axis, transfer
        return _exchanged(x, axis, transfer)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        step: Any = _exchanged if is_dynamo_compiling() else Exchanging.apply
        return step(gradient, ctx.axis, ctx.transfer.reversed()), None, None
