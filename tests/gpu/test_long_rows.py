"""Planned tables and counters under streams, graphs and a full memory."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from cuperm import Permutation, permute
from cuperm._backends.torch import internals
from cuperm._commands.cases.indices import permutation_of
from tests.gpus import T4
from tests.helpers import assert_same_bits, churn, keep_busy, run_python, shuffled, taken

pytestmark = pytest.mark.gpu
both_families = pytest.mark.parametrize("shape", [(70, 151_937), (9, 1_000_003)], ids=str)


def positions(shape):
    return torch.arange(torch.Size(shape).numel(), dtype=torch.int32, device="cuda").view(shape)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("n", [65_537, 232_449, 524_288, 3_000_001])
@pytest.mark.parametrize("kind", ["random", "nearly roll"])
def test_long_rows(dtype, n, kind):
    p = Permutation(permutation_of(kind, n, np.random.default_rng(0)))
    x = torch.randint(256, (2**25 // n, n * dtype.itemsize), dtype=torch.uint8, device="cuda")
    x = x.view(dtype)
    wanted = taken(x, p)
    assert torch.equal(p(x), wanted)
    assert torch.equal(p(x, out=x), wanted)


@pytest.mark.parametrize("specialize", [True, False])
@pytest.mark.parametrize(("n", "kind"), [(50_257, "random"), (128_256, "pairs"), (2**18, "random")])
def test_a_gpu_without_clusters(n, kind, specialize, plan_for):
    plan_for(T4)
    p = Permutation(permutation_of(kind, n, np.random.default_rng(5)), specialize=specialize)
    x = positions((40, n)).short() if kind == "pairs" else positions((40, n))
    assert "kernel: two_pass" in p.explain(x)
    assert torch.equal(p(x), taken(x, p))


@both_families
def test_the_backward_pass_is_the_inverse(shape):
    p, x = shuffled(shape[1]), torch.zeros(shape, device="cuda", requires_grad=True)
    gradient = torch.randn(shape, device="cuda")
    p(x).backward(gradient)
    assert_same_bits(taken(x.grad, p), gradient)


@both_families
def test_tables_are_small_built_once_and_freed(shape):
    x = positions(shape)
    gc.collect()
    before, p = torch.cuda.memory_allocated(), shuffled(shape[1], seed=1)
    p(x)
    held = torch.cuda.memory_allocated() - before
    p(x[1:])
    assert 0 < torch.cuda.memory_allocated() - before == held <= 8 * shape[1]
    del p
    assert torch.cuda.memory_allocated() == before


@pytest.mark.parametrize("kind", ["reverse", "roll", "bit_reversal", "interleave", "blocks"])
def test_a_pattern_takes_no_table(kind):
    p, x = Permutation(permutation_of(kind, 2**20, np.random.default_rng(0))), positions((3, 2**20))
    gc.collect()
    before = torch.cuda.memory_allocated()
    assert torch.equal(p(x), taken(x, p))
    assert torch.cuda.memory_allocated() == before


@both_families
def test_a_one_off_on_long_rows(shape):
    p, x = shuffled(shape[1]), positions(shape)
    assert_same_bits(permute(x, p.indices), taken(x, p))


@both_families
def test_a_permutation_survives_a_full_memory(shape, cupy, monkeypatch):
    # Or the table would come from outside the pool, if a test of reduce-overhead has run.
    monkeypatch.setattr(internals, "may_be_warming_up_graph", lambda: False)
    p, x = shuffled(shape[1], seed=2), positions(shape)
    out, pool = torch.zeros_like(x), cupy.cuda.MemoryPool()
    arrays = cupy.from_dlpack(x), cupy.from_dlpack(out)
    pool.set_limit(size=1024)
    with cupy.cuda.using_allocator(pool.malloc), pytest.raises(cupy.cuda.memory.OutOfMemoryError):
        p(arrays[0], out=arrays[1])
    torch.cuda.set_per_process_memory_fraction(1e-9)
    try:
        with torch.cuda.use_mem_pool(torch.cuda.MemPool()), pytest.raises(torch.OutOfMemoryError):
            p(x, out=out)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert not out.any()
    assert_same_bits(p(x, out=out), taken(x, p))


@both_families
@pytest.mark.parametrize("warm_rows", [1, None])
def test_a_graph_replays_after_its_permutation_is_gone(shape, warm_rows):
    """One row warms up the direct gather, whose table is not the one that the capture needs."""
    p, x = shuffled(shape[1], seed=3), positions(shape)
    p(x[:warm_rows])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = p(x)
    wanted = taken(x, p)
    del p
    garbage = churn()
    for step in range(3):
        graph.replay()
        assert torch.equal(y, wanted + step)
        x += 1
    assert not any(each.any() for each in garbage)


@both_families
def test_tables_outlive_their_permutation_on_another_stream(shape):
    p, x = shuffled(shape[1], seed=4), positions(shape)
    wanted, y = taken(x, p), torch.empty_like(x)
    before = torch.cuda.memory_allocated()
    p(x, out=y).zero_()
    table_bytes = torch.cuda.memory_allocated() - before
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        churn()  # so that the call does not wait in cudaMalloc
        for _ in range(4):
            keep_busy()
        p(x, out=y)
    del p
    garbage = [torch.zeros(table_bytes, dtype=torch.uint8, device="cuda") for _ in range(4)]
    stream.synchronize()
    assert torch.equal(y, wanted)
    assert not any(each.any() for each in garbage)


def test_a_cupy_graph_keeps_its_counters(cupy):
    p, values = shuffled(1_000_003), np.arange(9_000_027, dtype="i4").reshape(9, -1)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = cupy.array(values)
        y = p(x)
        y.fill(0)
        stream.begin_capture()
        p(x, out=y)
        graph = stream.end_capture()
        bystander = cupy.zeros(16, "i4")
        graph.launch()
        assert np.array_equal(y.get(), values[:, p.indices])
        assert not bystander.get().any()


@both_families
def test_streams_run_one_permutation_at_once(shape):
    p, x = shuffled(shape[1]), positions(shape)
    wanted = taken(x, p)
    p(x)
    torch.cuda.synchronize()

    def work(step):
        with torch.cuda.stream(torch.cuda.Stream()):
            own = x + step
            keep_busy()
            return all(torch.equal(y, wanted + step) for y in [p(own) for _ in range(10)])

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))


@pytest.mark.parametrize("multiprocessors", [8, 64])
@pytest.mark.parametrize("is_current", [False, True])
def test_green_contexts(multiprocessors, is_current):
    """In a process of its own, since a context outlives a test that fails."""
    code = f"""
        import torch, cuperm
        from torch.cuda.green_contexts import GreenContext

        torch.zeros(1, device="cuda")
        green = GreenContext.create(num_sms={multiprocessors}, device_id=0)
        green.set_context() if {is_current} else torch.cuda.set_stream(green.Stream())
        for length in (500, 100_000, 200_000, 500_000):
            order = torch.randperm(length, device="cuda")
            p, x = cuperm.Permutation(order), torch.zeros(32, length, device="cuda")
            for call in (p, lambda x: cuperm.permute(x, order), lambda x: p(x, out=x.clone())) * 2:
                torch.cuda._sleep(10_000_000)
                y = call(x.normal_())
                assert torch.equal(y, x[:, order]), length
        print("right")
    """
    assert run_python(code) == "right"
