"""Maps at the sizes that only a GPU has time for, and their tables' memory."""

import gc

import numpy as np
import pytest
import torch

from cuperm._commands.cases.indices import index_map_of
from tests.helpers import assert_same_bits, churn, small_integers

pytestmark = pytest.mark.gpu


def references(m, x, y, axis):
    kept = np.arange(len(m)) if m.mask is None else np.flatnonzero(m.mask)
    positions, taken = (torch.tensor(each, device="cuda") for each in (kept, m.indices[kept]))
    forward = torch.zeros_like(y).index_copy_(axis, positions, x.index_select(axis, taken))
    totals = torch.zeros_like(x, dtype=torch.float32)
    return forward, totals.index_add_(axis, taken, y.index_select(axis, positions).float()).to(
        x.dtype
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("shape", "kind"),
    [
        ((3000, 729), "triangle"),
        ((700, 8704), "random 30336"),
        ((700, 8704), "masked skewed 30336"),
        ((500, 12_001), "random 70001"),
        ((90, 128_256), "sorted 32000"),
        ((37, 300_001), "masked runs 250001"),
        ((37, 70_000), "stretched 200001"),
        ((3, 2**20), "skewed 2000000"),
        ((2, 945, 1024), "tiles 9x7x15"),
        ((2, 500, 1001), "skewed 4000"),
    ],
    ids=str,
)
def test_both_ways(shape, kind, dtype):
    m = index_map_of(kind, shape[1], np.random.default_rng(0))
    x, y = (small_integers((shape[0], n, *shape[2:]), dtype) for n in (m.size, len(m)))
    for got, wanted in zip((m(x, 1), m.adjoint(y, 1)), references(m, x, y, 1), strict=True):
        assert_same_bits(got, wanted)


@pytest.mark.parametrize(
    ("kind", "size"), [("random", 2**19), ("skewed", 2**20), ("distinct", 2**21), ("sorted", 2**23)]
)
def test_tables_are_small_built_once_and_freed(kind, size):
    x = small_integers((3, size), torch.float32)
    gc.collect()
    before = torch.cuda.memory_allocated()
    m = index_map_of(f"{kind} {2**20}", size, np.random.default_rng(1))
    m.adjoint(m(x))
    held = torch.cuda.memory_allocated() - before
    m.adjoint(m(x[1:]))
    assert 0 < torch.cuda.memory_allocated() - before == held
    assert held <= 12 * len(m) + 4 * size * (kind in ("random", "skewed"))
    del m
    assert torch.cuda.memory_allocated() == before


def test_a_graph_keeps_its_partial_sums_after_its_map_is_gone():
    m = index_map_of("skewed 4000", 500, np.random.default_rng(2), specialize=False)
    x, y = small_integers((500, 256), torch.float32), small_integers((4000, 256), torch.float32)
    m(x, 0)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = m.adjoint(y, 0)
    _, wanted = references(m, x, y.mul_(2).add_(0.0), 0)
    del m
    garbage = churn()
    graph.replay()
    assert_same_bits(got, wanted)
    assert not any(each.any() for each in garbage)
