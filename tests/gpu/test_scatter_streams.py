"""Scatters and Indices on streams, in threads and in CUDA graphs, with torch and with CuPy."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest
import torch

import cuperm
from tests.helpers import assert_same_bits, keep_busy, small_integers
from tests.scatters import MAIN_FORMS, Form

pytestmark = pytest.mark.gpu
COUNT, SIZE = 50_000, 700


def problem():
    """Returns values, new indices, and their exact sum."""
    values = small_integers((COUNT, 4), torch.float32)
    plain = torch.randint(SIZE, (COUNT,), device="cuda")
    return values, plain, values.new_zeros(SIZE, 4).index_add(0, plain, values)


def overwrite_free_memory():
    """Fills whatever blocks of an Indices the current stream has just got back."""
    sizes = [8 * COUNT, 4 * COUNT, 4 * SIZE, 512] * 50
    return [torch.zeros(size, dtype=torch.uint8, device="cuda") for size in sizes]


@pytest.mark.parametrize("name", MAIN_FORMS)
def test_unchecked_calls_never_wait(name):
    inputs = Form(name).inputs("cuda", COUNT, SIZE)
    for is_timed in (False, True):
        torch.cuda.synchronize()
        for _ in range(4):
            keep_busy()
        (started := torch.cuda.Event()).record()
        for form in (Form(name, check=False), Form(name, check="assert")):
            form.gradients(form, inputs)
        assert not (is_timed and started.query())


@pytest.mark.parametrize("name", MAIN_FORMS)
def test_a_replay_of_both_passes_follows_every_input(name):
    form = Form(name, check="assert")
    inputs = form.inputs("cuda", COUNT, SIZE)
    form.gradients(form, inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = form.gradients(form, inputs)
    for seed in (1, 2):
        for each, new in zip(inputs, form.inputs("cuda", COUNT, SIZE, seed=seed), strict=True):
            each.copy_(new)
        graph.replay()
        for got, wanted in zip(replayed, form.gradients(form, inputs), strict=True):
            assert_same_bits(got, wanted)


def test_what_cannot_be_captured():
    values, plain, wanted = problem()
    into = torch.zeros_like(wanted)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        cuperm.scatter(values, plain, 0, into=into, check=False)
        with pytest.raises(RuntimeError, match="check=False"):
            cuperm.scatter(values, plain, 0, into=into)
        with pytest.raises(RuntimeError, match="check=False"):
            cuperm.Indices(plain, SIZE)
        with pytest.raises(RuntimeError, match="cannot be captured"):
            cuperm.scatter(values[:1], [0], 0, into=into, check=False)
    assert not into.any()
    graph.replay()
    graph.replay()
    assert torch.equal(into, 2 * wanted)


@pytest.mark.parametrize("has_source", [False, True])
def test_a_sort_that_a_capture_builds_is_not_used_outside_it(has_source):
    values, plain, wanted = problem()
    indices, graphs, results = cuperm.Indices(plain, SIZE), [], []
    source = cuperm.Indices(torch.arange(COUNT, device="cuda"), COUNT) if has_source else None
    for _ in range(2):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            results.append(cuperm.scatter(values, indices, 0, source=source))
        graphs.append(graph)
    graphs[1].replay()  # The first graph has never run.
    assert torch.equal(results[1], wanted)
    assert torch.equal(cuperm.scatter(values, indices, 0, source=source), wanted)
    graphs[0].replay()
    assert torch.equal(results[0], wanted)


def test_an_indices_made_in_a_capture_is_rebuilt_by_each_replay_and_refused_outside():
    values, plain, _ = problem()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        indices = cuperm.Indices(plain, SIZE, check=False)
        y = cuperm.scatter(values, indices, 0)
        twice = cuperm.scatter(cuperm.take(y, indices, 0), indices, 0, reduce="max")
    for _ in range(2):
        plain.random_(SIZE)
        graph.replay()
        assert torch.equal(y, torch.zeros_like(y).index_add(0, plain, values))
        assert torch.equal(twice, y)
    for call in (lambda: cuperm.scatter(values, indices, 0), lambda: cuperm.take(y, indices, 0)):
        with pytest.raises(RuntimeError, match=r"captur|graph"):
            call()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        values.add_(0)  # so that the graph is not empty
        with pytest.raises(RuntimeError, match=r"captur|graph"):
            cuperm.scatter(values, indices, 0)


@pytest.mark.parametrize("is_warm", [False, True])
def test_a_graph_outlives_its_indices_and_any_table_that_they_drop(is_warm):
    values, plain, wanted = problem()
    indices = cuperm.Indices(plain, SIZE)
    if is_warm:
        cuperm.scatter(values, indices, 0)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = cuperm.scatter(values, indices, 0)
    cuperm.scatter(values, indices, 0, reduce="last")
    del indices
    garbage = overwrite_free_memory()
    graph.replay()
    assert torch.equal(y, wanted)
    assert not any(each.any() for each in garbage)


@pytest.mark.parametrize("is_sorted_there", [False, True])
def test_another_stream_waits_for_the_copy_and_the_sort(is_sorted_there):
    first, second = torch.cuda.Stream(), torch.cuda.Stream()
    for _ in range(2):  # The first round compiles and allocates, which can wait.
        values, plain, wanted = problem()
        torch.cuda.synchronize()
        with torch.cuda.stream(first):
            keep_busy()
            indices = cuperm.Indices(plain, SIZE, check=False)
            if is_sorted_there:
                keep_busy()
                cuperm.scatter(values, indices, 0)
        with torch.cuda.stream(second):
            y = cuperm.scatter(values, indices, 0)
        torch.cuda.synchronize()
        assert torch.equal(y, wanted)


def test_an_indices_outlives_its_object_on_another_stream():
    stream = torch.cuda.Stream()
    for _ in range(2):
        values, plain, wanted = problem()
        indices = cuperm.Indices(plain, SIZE)
        cuperm.scatter(values, indices, 0)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            keep_busy()
            keep_busy()
            y = cuperm.scatter(values, indices, 0)
        del indices
        overwrite_free_memory()
        torch.cuda.synchronize()
        assert torch.equal(y, wanted)


def test_many_threads_and_streams_share_an_indices_from_its_first_use():
    values, plain, _ = problem()
    reductions, start = ["sum", "last", "max", "sum"], Barrier(4, timeout=60)
    wanted = {r: cuperm.scatter(values, plain, 0, size=SIZE, reduce=r) for r in reductions}
    shared = [cuperm.Indices(plain, SIZE) for _ in range(20)]
    torch.cuda.synchronize()

    def work(reduce):
        with torch.cuda.stream(torch.cuda.Stream()):
            start.wait()
            results = [cuperm.scatter(values, each, 0, reduce=reduce) for each in shared * 3]
            return all(torch.equal(y, wanted[reduce]) for y in results)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, reductions))


def test_cupy_follows_its_stream_and_captures(cupy):
    tensors = problem()
    torch.cuda.synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        values, plain, wanted = (cupy.array(each.cpu().numpy()) for each in tensors)
        indices, (into, out) = cuperm.Indices(plain, SIZE), cupy.zeros((2, SIZE, 4), "f4")
        assert isinstance(indices.indices, cupy.ndarray)
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            keep_busy()
        values *= 2
        assert np.array_equal(cuperm.scatter(values, indices, 0).get(), 2 * wanted.get())
        stream.begin_capture()
        cuperm.scatter(values, indices, 0, into=into)
        cuperm.scatter(values, cuperm.Indices(plain, SIZE, check="assert"), 0, out=out)
        graph = stream.end_capture()
        del indices
        bystanders = [cupy.zeros(size, "u1") for size in [8 * COUNT, 4 * COUNT, 4 * SIZE] * 20]
        plain[:] = SIZE - 1 - plain
        graph.launch(stream)
        assert np.array_equal(into.get(), 2 * wanted.get())
        assert np.array_equal(out.get(), 2 * wanted.get()[::-1])
        assert not any(each.get().any() for each in bystanders)


def test_cupy_allocates_and_frees_what_its_indices_keep(cupy):
    values, plain, _ = (cupy.array(each.cpu().numpy()) for each in problem())
    pool = cupy.get_default_memory_pool()
    indices = cuperm.Indices(plain, SIZE)
    cuperm.scatter(values, indices, 0)
    held = pool.used_bytes()
    del indices
    assert 4 * COUNT <= held - pool.used_bytes() <= 24 * COUNT + 4 * SIZE


def test_cupy_refuses_an_into_that_it_cannot_write(cupy):
    values, indices, row = cupy.ones((2, 4), "f4"), cupy.arange(2), cupy.zeros(4, "f4")
    with pytest.raises(ValueError, match=r"into.*overlaps itself"):
        cuperm.scatter(values, indices, 0, into=cupy.broadcast_to(row, (3, 4)))
    with pytest.raises(TypeError, match=r"into.*cupy\.ndarray"):
        cuperm.scatter(values, indices, 0, into=torch.zeros(3, 4, device="cuda"))
    assert not row.get().any()
