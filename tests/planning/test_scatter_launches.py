"""What scatters launch and allocate. No kernel runs here, so the arrays can be large and many."""

import weakref
from math import prod

import numpy as np
import pytest
import torch

import cuperm
from tests.cpu_cuda import simulating
from tests.cpu_cuda.device import CpuDevice
from tests.cpu_cuda.libraries import SimulatedTorch
from tests.gpus import H100


class Costs:
    def __init__(self):
        self.kernels, self.threads, self.held, self.peak = set(), 0, 0, 0

    def launch(self, kernel, count, params_bytes, size, stream, pointers):
        self.kernels.add(kernel)
        self.threads += prod(size[:4])

    def allocate(self, shape, strides, dtype):
        fresh = torch.empty_strided(shape, strides, dtype=dtype)
        self.count(fresh.nbytes)
        weakref.finalize(fresh.untyped_storage(), self.count, -fresh.nbytes)
        return fresh

    def count(self, nbytes):
        self.held += nbytes
        self.peak = max(self.peak, self.held)


@pytest.fixture
def costs(monkeypatch):
    costs = Costs()
    monkeypatch.setattr(CpuDevice, "_launch", costs.launch)
    monkeypatch.setattr(SimulatedTorch, "poisoned", costs.allocate)
    with simulating(None, H100):
        yield costs


def indices_of(*shape):
    return torch.empty(shape, dtype=torch.int64)


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_thousand_graphs_need_a_handful_of_kernels(costs, is_wrapped):
    random = np.random.default_rng(0)
    for nodes, edges in random.integers((200, 1000), (5000, 40_000), (1000, 2)).tolist():
        target, origin = indices_of(edges), indices_of(edges)
        if is_wrapped:
            target, origin = (cuperm.Indices(each, nodes, check=False) for each in (target, origin))
        options = {"size": nodes, "source": origin, "weights": torch.empty(edges), "check": False}
        cuperm.scatter(torch.empty(nodes, 64), target, 0, **options)
    assert 0 < len(costs.kernels) <= 12


@pytest.mark.parametrize("reduce", ["sum", "max", "last"])
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_the_cost_of_an_update_does_not_grow_with_its_target(costs, reduce, is_wrapped):
    indices, size = indices_of(64), 2**22
    indices = cuperm.Indices(indices, size, check=False) if is_wrapped else indices
    cuperm.scatter(
        torch.empty(64, 4), indices, 0, into=torch.empty(size, 4), reduce=reduce, check=False
    )
    assert 0 < costs.threads < size // 100
    assert costs.peak < size // 100


@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "last"])
@pytest.mark.parametrize(("size", "width"), [(50, 16), (50_000, 16), (4_000_000, 1)])
@pytest.mark.parametrize("has_source", [False, True])
def test_scratch_is_17_bytes_an_index_beside_the_partial_sums(
    costs, reduce, size, width, has_source
):
    count = 1_000_000
    options = {"size": size, "reduce": reduce, "source": indices_of(count) if has_source else None}
    y = cuperm.scatter(torch.empty(count, width), indices_of(count), 0, check=False, **options)
    partial_sums = 0 if reduce == "last" else 4 * count * width / 15
    assert costs.held == y.nbytes
    assert costs.peak - y.nbytes <= 17 * count + partial_sums


@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
@pytest.mark.parametrize(
    ("shape", "axis"), [((200_000, 128), 0), ((2000, 5000), 1), ((5000, 4), 0)]
)
def test_an_indices_is_sorted_once_for_arrays_of_any_shape(costs, shape, axis, reduce):
    indices = cuperm.Indices(indices_of(shape[axis]), 500, check=False)
    values = torch.empty(shape, requires_grad=True)
    cuperm.scatter(torch.empty(shape[axis]), indices)
    costs.kernels.clear()
    y = cuperm.scatter(values, indices, axis, reduce=reduce)
    torch.autograd.grad(y, values, y.detach())
    assert "sort" not in {kernel.family for kernel in costs.kernels}


@pytest.mark.parametrize("size", [1000, 3_000_000])
def test_what_an_indices_keeps_is_bounded_and_freed_with_it(costs, size):
    count, x = 500_000, torch.empty(size, 1)
    indices, *sources = (cuperm.Indices(indices_of(count), size, check=False) for _ in range(4))
    made = costs.held
    for reduce in ("sum", "last", "max"):
        for source in sources:
            cuperm.scatter(x, indices, 0, reduce=reduce, source=source)
    assert 0 < costs.held - made <= (24 - 8) * count + 4 * (size + 1)
    del indices, sources, source
    assert costs.held == 0
