"""The plans and the local passes of a sharded axis, with all ranks in one process."""

from random import Random

import numpy as np
import pytest
import torch

from cuperm import IndexMap
from cuperm._backends.torch.sharding.passes import Plan, pack, unpack
from cuperm._planning.exchange import Sharding

DRAWS = [("cpu", seed) for seed in range(150)] + [("simulated", seed) for seed in range(16)]
DRAWS += [pytest.param("cuda", seed, marks=pytest.mark.gpu) for seed in range(60)]


def shards_of(x, axis, sharding):
    """By rank"""
    pieces = x.split(np.diff(sharding.bounds(x.shape[axis])).tolist(), axis)
    return [pieces[sharding.ranks.index(rank)] for rank in range(len(pieces))]


def exchanged(m, x, axis, sharding, is_adjoint):
    count = len(sharding.ranks)
    plans = [Plan.of(m._static, sharding._replace(rank=rank)) for rank in range(count)]
    shards, routes = shards_of(x, axis, sharding), [each.route(is_adjoint) for each in plans]
    outgoing = [
        pack(shard, plan.name, axis, is_adjoint).split([*route.send_counts, route.own_rows])
        for shard, plan, route in zip(shards, plans, routes, strict=True)
    ]
    results = []
    for rank in sharding.ranks:
        rows = [each[rank] for each in outgoing]
        assert [len(each) for each in rows] == routes[rank].receive_counts
        assert not len(rows[rank])
        incoming = torch.cat([*rows, outgoing[rank][-1]])
        results.append(unpack(shards[rank], incoming, plans[rank].name, axis, is_adjoint))
    return torch.cat(results, axis)


def random_map(draw, most):
    size, rng = draw.choice([0, 1, 4, 37, most]), np.random.default_rng(draw.getrandbits(32))
    length = draw.choice([0, 3, size, 2 * size + 1])
    kinds = [rng.permutation(size), rng.permutation(size)[:length]]
    if size:
        kinds += [rng.integers(size, size=length), np.arange(length) * size // max(length, 1)]
    indices = draw.choice(kinds)
    return IndexMap(indices, size, mask=rng.random(len(indices)) < draw.choice([0.7, 1, 1]))


@pytest.mark.parametrize(("device", "seed"), DRAWS, indirect=["device"])
def test_the_shards_make_up_the_whole_result(device, seed):
    draw = Random(seed)
    torch.manual_seed(seed)
    counts = draw.choice([(2,), (3,), (5,), (2, 2), (3, 2)])
    ranks = draw.sample(range(np.prod(counts)), np.prod(counts))
    m = random_map(draw, 300 if device == "cpu" else 20_000)
    sharding = Sharding(counts, tuple(ranks), 0)
    before, after = draw.choice([((), ()), ((), (64,)), ((3,), ()), ((2,), (3,)), ((), (0,))])
    dtype = draw.choice([torch.float32, torch.bfloat16, torch.int16, torch.complex64, torch.uint8])
    for is_adjoint, length in (False, m.size), (True, len(m)):
        x = torch.randint(100, (*before, length, *after)).to(dtype)
        got = exchanged(m, x.to(device), len(before), sharding, is_adjoint)
        wanted = (m.adjoint if is_adjoint else m)(
            x.numpy() if dtype != torch.bfloat16 else x.float().numpy(), len(before)
        )
        assert torch.equal(got.cpu(), torch.from_numpy(wanted).to(dtype))


@pytest.mark.parametrize(
    "device", ["cpu", "simulated", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_partial_sums_are_added_in_rank_order_and_rounded_once(device, dtype):
    torch.manual_seed(0)
    indices, sharding = torch.randint(8, (160,)), Sharding((4,), (2, 0, 3, 1), 0)
    y = (torch.randn(160, 8) * 10 ** torch.randint(-3, 4, (160, 1)).double()).to(dtype)
    total = torch.zeros(8, 8)
    for rows, targets in zip(*(shards_of(each, 0, sharding) for each in (y, indices)), strict=True):
        total += torch.zeros(8, 8).index_add_(0, targets, rows.float())
    got = exchanged(IndexMap(indices, 8), y.to(device), 0, sharding, True)
    assert torch.equal(got.cpu(), total.to(dtype))


@pytest.mark.parametrize(("length", "count"), [(4, 3), (5, 4), (0, 2), (9, 3), (1, 4)])
def test_an_axis_is_cut_as_torch_chunks_it(length, count):
    chunks = [len(each) for each in torch.arange(length).chunk(count)]
    lengths = np.diff(Sharding((count,), tuple(range(count)), 0).bounds(length)).tolist()
    assert lengths == chunks + [0] * (count - len(chunks))
