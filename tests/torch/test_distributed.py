"""Two gloo processes on loopback."""

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from cuperm import IndexMap, Permutation, fuse, permute
from cuperm.nn import Permute
from tests.helpers import numbered
from tests.torch.ranks import on_ranks
from tests.ways import ORDER, UNDO, reference


def check_dtensors():
    from torch.distributed.tensor import (
        DTensor,
        Partial,
        Replicate,
        Shard,
        distribute_module,
        distribute_tensor,
        init_device_mesh,
    )
    from torch.distributed.tensor.debug import CommDebugMode

    mesh = init_device_mesh("cpu", (2,))
    whole, weights = numbered(5, 6), numbered(5, 6).cos()  # five rows shard unevenly
    ways = [
        Permutation(ORDER),
        Permutation(UNDO).inverse,
        lambda x: permute(x, torch.tensor(ORDER)),
        Permute(ORDER),
        distribute_module(Permute(UNDO), mesh).inverse,
    ]
    for reorder in ways:
        for placement in (Shard(0), Shard(1), Replicate()):
            x = distribute_tensor(whole, mesh, [placement]).requires_grad_()
            with CommDebugMode() as communication:
                y = reorder(x)
            assert (communication.get_total_counts() > 0) == (placement == Shard(1))
            assert y.placements == (placement,)
            assert_close(y.full_tensor(), reference(whole))
            (y.full_tensor() * weights).sum().backward()
            assert_close(x.grad.full_tensor(), weights[:, UNDO])

        term = whole.clone().requires_grad_()
        total = reorder(DTensor.from_local(term, mesh, [Partial()])).full_tensor()
        assert_close(total, 2 * reference(whole))
        (total * weights).sum().backward()
        assert_close(term.grad, weights[:, UNDO])

    m = IndexMap([5, 5, 0, 2, 1], 6, mask=[True] * 4 + [False])
    for placement in (Shard(0), Shard(1), Replicate()):
        x = distribute_tensor(whole, mesh, [placement]).requires_grad_()
        y = m(x)
        assert (y.shape, y.placements) == ((5, 5), (placement,))
        assert_close(m.adjoint(y).full_tensor(), m.adjoint(m(whole)))
        (y.full_tensor() * m(weights)).sum().backward()
        assert_close(x.grad.full_tensor(), m.adjoint(m(weights)))

    x = distribute_tensor(whole.sin(), mesh, [Shard(0)])[:, :5]
    for pending in (x.sum(0), x.amax(0), torch.linalg.vector_norm(x, dim=0)):
        assert pending.placements[0].is_partial()
        for reorder in (m.adjoint, Permutation.reverse(5)):
            assert_close(reorder(pending).full_tensor(), reorder(pending.full_tensor()))

    table = distribute_tensor(numbered(4, 3), mesh, [Shard(0)])
    rows = torch.nn.functional.embedding(distribute_tensor(torch.tensor([0, 3, 1]), mesh), table)
    assert_close(Permutation([1, 0, 2])(rows, 0).full_tensor(), numbered(4, 3)[[3, 0, 1]])

    x = distribute_tensor(whole.clone(), mesh, [Shard(0)])
    assert_close(Permutation(ORDER)(x, out=x).full_tensor(), reference(whole))


def check_a_distributed_buffer():
    from torch.distributed.tensor import (
        Shard,
        distribute_module,
        distribute_tensor,
        init_device_mesh,
    )

    mesh = init_device_mesh("cpu", (2,))
    with torch.device("meta"):
        known, unknown = Permute(ORDER), Permute(torch.randperm(6))
    for layer in (known, unknown):
        distribute_module(layer, mesh).to_empty(device="cpu")
    x = distribute_tensor(whole := numbered(2, 6), mesh, [Shard(0)])
    with pytest.raises(ValueError, match="never filled"):
        unknown(x)
    unknown.load_state_dict({"indices": known.indices.float()})
    for layer in (known, unknown):
        assert_close(layer(x).full_tensor(), reference(whole))


def check_data_parallel(rank):
    layer = Permute([ORDER, UNDO][rank])
    model = torch.nn.Sequential(torch.nn.Linear(6, 6), layer)
    x = numbered(2, 6)
    layer(x)
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    assert_close(layer(x), reference(x))
    # Each forward pass broadcasts the buffer again.
    ((parallel(x) + parallel(x)) * x[0]).sum().backward()
    assert_close(model[0].bias.grad, 4 * x[0, UNDO])


def exchanged(x):
    dist.all_to_all_single(y := torch.empty_like(x), x)
    return y


def check_a_fused_collective(rank):
    fused, x = fuse(exchanged), torch.tensor([0, 1]) + 10 * rank
    with pytest.warns(UserWarning, match="calls dist.all_to_all_single"):
        fused.explain(x[: 1 + rank])  # so that one rank learns more than the other
        assert [fused(x).tolist() for _ in range(2)] == [[rank, 10 + rank]] * 2


def check_all(rank):
    check_dtensors()
    check_a_distributed_buffer()
    check_data_parallel(rank)
    check_a_fused_collective(rank)


def test_dtensors_and_data_parallel(tmp_path):
    on_ranks(2, check_all, tmp_path)
