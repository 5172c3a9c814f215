"""Scatters on a GPU: large and skewed inputs, wild indices, memory and assertions."""

import gc
from functools import partial

import pytest
import torch
from torch.testing import assert_close

import cuperm
from cuperm._runtime.lasting import free_retired
from tests.helpers import WILD, assert_same_bits, run_python, small_integers
from tests.scatters import MAIN_FORMS, REDUCTIONS, TORCH_NAMES, Form

pytestmark = pytest.mark.gpu

# The shapes of the values and of the indices, and the size, for a scatter along axis 1
LARGE = [
    ((1, 400_000, 128), (1, 400_000, 1), 20_000),
    ((1, 3_000_000, 4), (1, 3_000_000, 1), 300_000),
    ((1, 2**21, 1), (1, 2**21, 1), 2**22),
    ((1, 9000, 1031), (1, 9000, 1), 1200),
    ((700, 5000, 1), (1, 5000, 1), 900),
    ((200, 49, 768), (200, 49, 1), 196),
    ((3000, 512, 1), (3000, 512, 1), 300),
    ((5, 70_000, 3), (5, 70_000, 3), 50_000),
    ((100_000, 2, 1), (100_000, 2, 1), 64),
]
large = pytest.mark.parametrize(("shape", "given", "size"), LARGE, ids=str)


def by_torch(values, indices, size, reduce, into=None):
    """Scatters along axis 1. Skipped terms go to one more position, which is then dropped."""
    is_valid = (indices >= -size) & (indices < size)
    positions = torch.where(is_valid, indices % size, size).expand(values.shape)
    start = values.new_zeros(len(values), size + 1, values.shape[2])
    if into is not None:
        start[:, :size] = into
    if reduce == "last":
        order = torch.arange(values.shape[1], device=values.device)[:, None].expand(values.shape)
        last = torch.full_like(start, -1, dtype=torch.int64).scatter_reduce(
            1, positions, order, "amax"
        )
        return torch.where(last < 0, start, values.gather(1, last.clamp(min=0)))[:, :size]
    name, has_own = TORCH_NAMES[reduce], into is not None
    return start.scatter_reduce(1, positions, values, name, include_self=has_own)[:, :size]


def skewed(given, size, share):
    indices = torch.randint(size, given, device="cuda")
    return indices.masked_fill(torch.rand(given, device="cuda") < share, 7)


@large
@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_large_scatters_are_right_at_any_skew(shape, given, size, reduce):
    # Every sum is exact, and a lost term is likely to change a maximum.
    values = small_integers(shape, torch.float32)
    values += torch.rand_like(values) * (reduce not in ("sum", "mean"))
    hubs = skewed(given, size, 0.5)
    for indices in (skewed(given, size, 0), hubs, hubs.sort(1).values, skewed(given, size, 2)):
        got = cuperm.scatter_along_axis(values, indices, 1, size=size, reduce=reduce)
        assert_close(got, by_torch(values, indices, size, reduce), atol=0, rtol=2e-7)


@large
def test_sums_have_the_same_bits_on_every_run_and_in_every_batch(shape, given, size):
    values, indices = torch.randn(shape, device="cuda"), skewed(given, size, 0.5)
    first = cuperm.scatter_along_axis(values, indices, 1, size=size)
    for _ in range(3):
        assert torch.equal(cuperm.scatter_along_axis(values, indices, 1, size=size), first)
    row, its_indices = values[-1, :, -1].contiguous(), indices[-1, :, -1].contiguous()
    assert_same_bits(first[-1, :, -1], cuperm.IndexMap(its_indices, size).adjoint(row))


@large
@pytest.mark.parametrize("reduce", ["sum", "last"])
def test_wild_indices_stay_in_bounds(shape, given, size, reduce):
    """compute-sanitizer sees more of this than the guards do."""
    values, tame = small_integers(shape, torch.float32), skewed(given, size, 0)
    extremes = torch.tensor(WILD, device="cuda")[tame % len(WILD)]
    for indices in (extremes, tame * 2**31 - 1, tame * 7 - 3 * size):
        for keyword in ("out", "into"):
            arena = torch.full((3, shape[0], size, shape[2]), 5.0, device="cuda")
            wanted = by_torch(
                values, indices, size, reduce, arena[1] if keyword == "into" else None
            )
            options = {"size": size, "reduce": reduce, keyword: arena[1]}
            cuperm.scatter_along_axis(values, indices, 1, check=False, **options)
            assert torch.equal(arena[1], wanted) and (arena[::2] == 5).all()
        with pytest.raises(ValueError, match=r"indices\["):
            cuperm.scatter_along_axis(values, indices, 1, **options)
        assert torch.equal(arena[1], wanted)


@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize(("nodes", "width"), [(150_000, 128), (3000, 17)])
def test_messages_and_their_gradients_are_right_with_hubs_and_wild_edges(nodes, width, is_wrapped):
    edges = 600_000
    x = small_integers((nodes, width), torch.float32).requires_grad_()
    weights = small_integers((edges,), torch.float32).requires_grad_()
    target, origin = skewed((2, edges), nodes, 0.2)
    target[:700], origin[350:1050] = (torch.tensor(WILD * 100, device="cuda"),) * 2
    messages = x[origin[1050:]] * weights[1050:, None]
    wanted = torch.zeros_like(x).index_add(0, target[1050:], messages)
    gradient = small_integers(x.shape, torch.float32)
    wanted = wanted, *torch.autograd.grad(wanted, (x, weights), gradient)
    if is_wrapped:
        target, origin = (cuperm.Indices(each, nodes, check=False) for each in (target, origin))
    for _ in range(2):
        y = cuperm.scatter(x, target, 0, size=nodes, source=origin, weights=weights, check=False)
        assert all(map(torch.equal, (y, *torch.autograd.grad(y, (x, weights), gradient)), wanted))


def test_a_take_of_many_rows_by_an_indices():
    x, plain = torch.randn(200_000, 128, device="cuda"), skewed((1_000_000,), 200_000, 0.1)
    plain[::1000] = -1
    wanted, indices = x[plain], cuperm.Indices(plain, len(x), pad_index=-1)
    wanted[::1000] = 0
    for _ in range(2):
        assert torch.equal(cuperm.take(x, indices, 0), wanted)
    assert torch.equal(cuperm.take(x, plain, 0, pad_index=-1), wanted)


@pytest.mark.parametrize("name", [*MAIN_FORMS, "sum weights", "max"])
def test_gradients_have_the_same_bits_on_every_run(name):
    form = Form(name)
    inputs = form.inputs("cuda", count=200_000, size=300, width=32)
    first = form.gradients(form, inputs)
    for _ in range(3):
        assert all(map(torch.equal, form.gradients(form, inputs), first))


def requested(statistic):
    """Unlike `memory_allocated`, this leaves out the allocator's rounding."""
    return torch.cuda.memory_stats()[f"requested_bytes.all.{statistic}"]


def peak_bytes(call):
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = requested("current")
    call()
    return requested("peak") - before


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize(("size", "width"), [(100_000, 16), (8_000_000, 1)])
def test_scratch_is_17_bytes_an_index_beside_the_partial_sums(reduce, size, width):
    count = 2_000_000
    values, indices = torch.randn(count, width, device="cuda"), skewed((count,), size, 0.5)
    peak = peak_bytes(lambda: cuperm.scatter(values, indices, 0, size=size, reduce=reduce))
    assert 0 <= peak - 4 * size * width <= 17 * count + (reduce != "last") * values.nbytes / 15


@pytest.mark.parametrize("name", ["sum weights", "mean weights Indices", "max into", "last"])
def test_the_terms_of_a_source_are_never_stored(name):
    form, count, width = Form(f"{name} source"), 2_000_000, 128
    inputs = form.inputs("cuda", count, 10_000, width)
    assert peak_bytes(lambda: form.gradients(form, inputs)) < count * width * 4 / 4


def test_what_an_indices_keeps_is_bounded_and_freed_with_it():
    nodes, edges = 100_000, 2_000_000
    x, plain = torch.randn(nodes, 16, device="cuda"), skewed((2, edges), nodes, 0.1)
    x.requires_grad_()
    gc.collect()
    torch.cuda.synchronize()
    free_retired()  # what earlier tests have used on other streams
    before = requested("current")
    target, origin = (cuperm.Indices(each, nodes) for each in plain)
    for reduce in REDUCTIONS:
        # Autograd's own thread may hold a gradient for a moment after the call has returned.
        with torch.autograd.set_multithreading_enabled(False):
            torch.autograd.grad(cuperm.scatter(x, target, 0, source=origin, reduce=reduce).sum(), x)
            torch.autograd.grad(cuperm.take(x, target, 0).sum(), x)
        assert 0 < requested("current") - before <= 2 * (24 * edges + 4 * (nodes + 1))
    del target, origin
    assert requested("current") <= before


def test_arrays_past_32_bits():
    """One test, so that parallel runs do not each take 10 GB."""
    cache = torch.zeros(5_000_000, 1024, dtype=torch.bfloat16, device="cuda")
    slots = len(cache) - 1 - 78_000 * torch.arange(64, device="cuda")
    rows = small_integers((64, 1024), torch.bfloat16).abs() + 1
    for reduce, factor in [("last", 1), ("sum", 2), ("min", 1)]:
        assert (
            peak_bytes(partial(cuperm.scatter, rows, slots, 0, into=cache, reduce=reduce)) < 2**16
        )
        assert torch.equal(cache[slots], rows * factor)
    assert sum(int(part.count_nonzero()) for part in cache.chunk(32)) == rows.numel()

    # The terms lie that far apart, and then the positions of one axis do.
    order = torch.arange(64, device="cuda")
    everything = torch.full((len(cache),), 64, device="cuda").index_put((slots,), order)
    for reduce in ("sum", "last"):
        options = {"size": 64, "reduce": reduce}
        assert torch.equal(cuperm.scatter(cache, order, 0, source=slots, **options), rows)
        assert torch.equal(cuperm.scatter(cache, everything, 0, check=False, **options), rows)
        flat, far = cache.view(-1), torch.tensor([2**32 + 6, 2**31, 2**32 + 6], device="cuda")
        flat[far] = 0
        cuperm.scatter(rows.new_tensor([1, 2, 4]), far, into=flat, reduce=reduce)
        assert flat[far[:2]].tolist() == [5 if reduce == "sum" else 4, 2] and flat[6] == 0
    del cache, flat

    y = cuperm.scatter(rows, slots, 0, size=5_000_000)
    assert torch.equal(y[slots], rows)
    assert sum(int(part.count_nonzero()) for part in y.chunk(32)) == rows.numel()
    del y
    torch.cuda.empty_cache()


@pytest.mark.parametrize(
    "call",
    [
        "scatter(x, order, 0, size=512, check='assert')",
        "scatter(x, order, 0, into=into, reduce='last', check='assert')",
        "scatter(x, fixed, 0, source=order, check='assert')",
        "scatter_along_axis(x, order.repeat(512, 1), size=512, check='assert')",
        "Indices(cupy.asarray(order), 512, check='assert')",
    ],
)
def test_an_assertion_is_captured_and_fails_as_torch_does(call):
    """A failed assertion ends the process's use of the GPU."""
    code = f"""
        import os, cupy, torch
        from cuperm import Indices, scatter, scatter_along_axis

        os.dup2(1, 2)
        x, into = torch.ones(2, 512, 512, device="cuda")
        order, stream = torch.arange(512, device="cuda"), torch.cuda.Stream()
        fixed = Indices(order, 512)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream), cupy.cuda.Stream.from_external(stream):
            {call}
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="relaxed"):
                y = {call}
        graph.replay()
        torch.cuda.synchronize()
        print("passed", flush=True)
        order[300] = 512
        graph.replay()
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:
            print(error, flush=True)
        os._exit(0)
    """
    after = run_python(code).partition("passed")[2]
    assert "out of range" in after
    assert "device-side assert" in after
