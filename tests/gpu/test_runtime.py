"""What only a GPU shows: streams, graphs, threads, memory and huge arrays."""

import gc
from concurrent.futures import ThreadPoolExecutor
from math import prod

import numpy as np
import pytest
import torch

from cuperm import Permutation, add, permute, transpose
from cuperm._commands import check
from cuperm._commands.cases import PermutationCase
from cuperm._commands.check.quick_cases import quick_cases
from cuperm._commands.machine import Machine
from tests.gpus import ANY_SIZE, T4
from tests.helpers import (
    assert_same_bits,
    boxed_cases,
    churn,
    keep_busy,
    numbered,
    shuffled,
    taken,
    tiled_cases,
)

pytestmark = pytest.mark.gpu
both_kinds = pytest.mark.parametrize("specialize", [True, False])


def test_plans_for_a_smaller_gpu(plan_for):
    plan_for(T4)
    edges = [
        PermutationCase((50, n), 4, view="offset", out=out)
        for n in (16_380, 16_385)
        for out in ("x", None)
    ]
    for case in [*list(quick_cases())[::5], *edges]:
        result = check.check_case(case, Machine("cuda", "T4"))
        assert result["ok"], result


def test_the_tiles_and_boxes_of_large_arrays_in_any_layout(plan_for):
    plan_for(ANY_SIZE)
    for case in [*tiled_cases(120, max_bytes=1_000_000), *boxed_cases(60, max_bytes=1_000_000)]:
        result = check.check_case(case, Machine("cuda", "H100"))
        assert result["ok"], result


def test_cupy_work_goes_on_cupys_stream(cupy):
    p, x = shuffled(1000, True), torch.zeros(300, 1000, device="cuda")
    array, filling = cupy.from_dlpack(x), numbered(300, 1000, device="cuda")
    p(array)
    torch.cuda.synchronize()
    stream = cupy.cuda.Stream(non_blocking=True)
    with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
        keep_busy()
        x.copy_(filling)
    with stream:
        assert np.array_equal(p(array).get(), taken(filling, p).cpu().numpy())


@both_kinds
@pytest.mark.parametrize("axis", [0, 1])
def test_a_graph_outlives_its_permutation(specialize, axis):
    p, x = shuffled(1000, specialize), torch.zeros(1000, 1000, device="cuda")
    p(x, axis)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = p(x, axis)
        p(x, axis, out=x)
    wanted = taken(x.copy_(numbered(1000, 1000)), p, axis)
    del p
    garbage = churn()
    graph.replay()
    assert_same_bits(y, wanted)
    assert_same_bits(x, wanted)
    assert not any(each.any() for each in garbage)


def test_a_cupy_graph_keeps_its_temporary(cupy):
    p, values = shuffled(1000, False), np.arange(64_000, dtype="f4").reshape(1000, 64)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = cupy.array(values)
        p(x, 0, out=x)
        x.set(values)
        stream.begin_capture()
        p(x, 0, out=x)
        graph = stream.end_capture()
        bystander = cupy.zeros_like(x)
        graph.launch()
        assert np.array_equal(x.get(), values[p.indices])
        assert not bystander.get().any()


def test_first_use_inside_a_capture():
    x, on_gpu = numbered(4, 50, device="cuda"), torch.arange(50, device="cuda")
    p = shuffled(50, True, seed=5)
    warm = shuffled(50, False, seed=6)
    warm(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = warm.inverse(p(x))
        for refused in (lambda: shuffled(50, False)(x), lambda: permute(x, range(50))):
            with pytest.raises(RuntimeError, match="once before the capture"):
                refused()
        with pytest.raises(RuntimeError, match="check=False"):
            permute(x, on_gpu)
    graph.replay()
    assert_same_bits(y, taken(taken(x, p), warm.inverse))


def test_a_table_outlives_its_permutation_on_another_stream():
    p, x = shuffled(1000, False), numbered(300, 1000, device="cuda")
    wanted = p(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.empty_like(x)  # so that the call does not wait in cudaMalloc
        keep_busy()
        keep_busy()
        y = p(x)
    del p
    permute(x, range(1000))
    churn()
    stream.synchronize()
    assert_same_bits(y, wanted)


def test_many_threads_and_streams_share_permutations():
    permutations = [shuffled(512, specialize, seed=7) for specialize in (True, False)]

    def work(rows):
        with torch.cuda.stream(torch.cuda.Stream()):
            x = numbered(rows, 512, device="cuda")
            results = [p(x) for _ in range(200) for p in permutations]
            wanted = taken(x, permutations[0])
            return all(torch.equal(y, wanted) for y in results)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, [1, 2, 3, 5, 700, 701, 702, 703]))


def test_a_table_is_freed_with_its_permutation():
    x = numbered(2, 100_000, device="cuda")
    p = shuffled(100_000, True)
    p.inverse(p(x))
    held = torch.cuda.memory_allocated()
    del p
    assert held - torch.cuda.memory_allocated() >= 2 * 4 * 100_000


def test_cupy_arrays_that_are_not_aligned_to_their_items(cupy):
    p, values = shuffled(300, True), np.arange(2 * 900 * 300 + 1, dtype="f8")
    x = cupy.array(values)[1:].view("c16").reshape(900, 300)
    wanted = values[1:].view("c16").reshape(900, 300)[:, p.indices]
    assert np.array_equal(p(x).get(), wanted)
    assert Permutation(cupy.array(p.indices, dtype="u2")) == p


def test_libraries_do_not_mix(cupy):
    with pytest.raises(TypeError, match=r"cupy\.ndarray"):
        Permutation([1, 0])(cupy.zeros(2), out=torch.zeros(2, device="cuda"))


@pytest.mark.parametrize(
    ("n", "specialize", "shown"),
    [
        (3, True, "Literal<2, 1, 0>"),
        (1024, True, "Literal<1023, 1022,"),
        (1025, True, "Named<order_"),
        (65537, True, "NoLookup"),
        (65537, False, "NoLookup"),
        (3, False, "RunTime<u16>"),
    ],
)
def test_explain_shows_where_the_indices_stand(n, specialize, shown):
    p = Permutation(range(n)[::-1], specialize=specialize)
    text = p.explain(torch.empty(2, n, device="cuda"))
    assert shown in text
    assert "grid" in text
    assert len(text) < 800


def test_add_refuses_arrays_that_are_not_aligned(cupy):
    x = cupy.zeros(8, "f4")
    packed = cupy.ndarray((8,), "f4", cupy.zeros(40, "u1").data, (5,))
    for a, out in [(packed, None), (x, packed)]:
        with pytest.raises(ValueError, match="aligned"):
            add(a, x, out=out)


@pytest.mark.parametrize("outer", [(), (3,)])
def test_every_batch_size_in_turn(cupy, outer):
    p, buffer = shuffled(130, True), numbered(3 * 2100 * 130, device="cuda")
    for rows in range(1, 2100):
        x = buffer[: prod(outer) * rows * 130].view(*outer, rows, 130)
        assert torch.equal(p(x), wanted := taken(x, p))
        assert torch.equal(torch.from_dlpack(p(cupy.from_dlpack(x))), wanted)
        assert torch.equal(p(y := x.clone(), out=y), wanted)
        assert torch.equal(transpose(x, (*range(len(outer)), -1, -2)), x.mT)


def test_a_table_can_be_dropped_while_python_shuts_down(monkeypatch):
    from cuperm._runtime import lasting

    p, x = shuffled(777, False), numbered(2, 777, device="cuda")
    p(x)
    with torch.cuda.stream(torch.cuda.Stream()):
        p(x)
    torch.cuda.synchronize()
    gc.collect()
    retired, before = lasting._retired, len(lasting._retired)
    monkeypatch.setattr(lasting, "_retired", None)  # as the interpreter does at exit
    del p
    assert len(retired) == before + 1
