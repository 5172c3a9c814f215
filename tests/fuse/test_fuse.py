"""`fuse` gives what its function would, in one pass."""

import gc
import inspect
import pickle
import weakref
from functools import partial
from random import Random

import numpy as np
import pytest
import torch
from torch.nn.functional import pad, unfold
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from cuperm import IndexMap, _fuse, fuse, take
from cuperm._commands.backends import random_tensor
from cuperm._commands.cases import chains
from cuperm._commands.cases.chains import moved, random_steps
from cuperm._fuse import examples, factoring, learned, routes
from cuperm._fuse.examples.torch_tensors import TorchExamples
from tests.fuse.helpers import assert_both_passes, framed
from tests.helpers import (
    assert_same_bits,
    numbered,
    on_each_device,
    on_each_path,
    run_python,
    with_kernels,
)

pytestmark = pytest.mark.filterwarnings("error:.*without being fused")


@on_each_path
@pytest.mark.parametrize("seed", range(24))
def test_random_chains(device, seed):
    draw = Random(seed)
    extents = [1, 2, 3, 5, 8, 13, 32] + [67, 131, 256] * (device == "cuda")
    shape = tuple(draw.choices(extents, k=draw.randint(1, 3)))
    function = partial(moved, steps=random_steps(draw, shape))
    dtype, fused = draw.choice([torch.float16, torch.float32, torch.complex128]), fuse(function)
    x = random_tensor(shape[::-1], dtype, device, seed).permute(*reversed(range(len(shape))))
    assert_both_passes(fused, function, x.contiguous())
    assert_same_bits(fused(x), function(x))
    xp = pytest.importorskip("cupy") if device == "cuda" else np
    if seed % 3 == 0:
        got = fused(xp.from_dlpack(x.flip(0))[::-1])
        assert_same_bits(torch.from_dlpack(got), function(x))


@pytest.mark.parametrize("seed", range(10))
def test_many_more_random_chains_with_small_limits(seed, monkeypatch):
    """So that small arrays are factored in chunks, keep two tables, or take a flat one."""
    monkeypatch.setattr(examples, "CHUNK", 50)
    for module, name in [
        (factoring, "HOST_LENGTH"),
        (factoring, "SECTIONED_LENGTH"),
        (routes, "MERGED_FRAGMENTS"),
    ]:
        monkeypatch.setattr(module, name, 8)
    for module in (factoring, routes):
        monkeypatch.setattr(module, "MAX_ENTRIES", 200)
    monkeypatch.setattr(learned, "MARGIN", float("inf"))
    # torch's indexing then stands in for the kernels.
    monkeypatch.setattr(TorchExamples, "has_kernels", property(lambda _: True, lambda *_: None))
    draw = Random(seed)
    for _ in range(12):
        shape = tuple(draw.choices([1, 2, 3, 6, 7, 12], k=draw.randint(1, 4)))
        function = partial(moved, steps=random_steps(draw, shape))
        assert_both_passes(fuse(function), function, numbered(*shape))


@on_each_path
@pytest.mark.parametrize(
    ("function", "shape", "found"),
    [
        (chains.windows, (2, 14, 14, 8), "2 steps of 1,568; a table of 196; 8 steps of 1"),
        (chains.windows, (2, 12, 9, 8), "a table of 196"),
        (chains.merged, (2, 4, 4, 8), "4 steps of 64; 4 steps of 8; 2 steps of 32; 8 steps of 1"),
        (chains.scans, (2, 48, 10, 10), "a table of 100 in 4 sections, around 48 steps of 100"),
        (lambda x: torch.rot90(x, 1, (1, 2)), (2, 9, 7), "7 steps of -1; 9 steps of 7"),
        (lambda x: unfold(x, 3, padding=1), (2, 3, 6, 5), "table"),
        (lambda x: x.expand(5, 3, 4), (3, 1), "5 steps of 0; 3 steps of 1; 4 steps of 0"),
        (lambda x: pad(x, (0, 0, 4, 3)).flip(0), (128, 7), "a table of 135; 7 steps of 1"),
        (torch.tril, (5, 5), "does not factor further: a flat table of 25 entries"),
    ],
)
def test_what_is_learned(device, function, shape, found):
    x, fused = numbered(*shape, device=device), fuse(function)
    assert found in fused.explain(x)
    assert_both_passes(fused, function, x)


@on_each_path
@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: x[:0], (3, 4)),
        (lambda x: pad(x, (1, 2)), (3, 0)),
        (lambda x: x.T, (0, 4)),
        (lambda x: x[1, 2], (3, 4)),
        (lambda x: x.expand(3), ()),
        (lambda x: pad(x[:0], (2, 2)), (3,)),
        (lambda x: x, (1,)),
    ],
)
def test_empty_arrays_and_single_elements(device, function, shape):
    assert_both_passes(fuse(function), function, numbered(*shape, device=device) + 1)


@on_each_path
@pytest.mark.parametrize(
    "dtype",
    [
        torch.bool,
        torch.uint8,
        torch.float8_e4m3fn,
        torch.bfloat16,
        torch.int32,
        torch.int64,
        torch.complex128,
    ],
    ids=str,
)
def test_positions_are_exact_in_every_dtype(device, dtype):
    x = random_tensor((300, 301), dtype, device, seed=0)
    assert_same_bits(fuse(lambda x: x[1:].T)(x), x[1:].T)


@pytest.mark.usefixtures("simulated")
def test_numpys_other_dtypes():
    for x in (np.arange(6).astype(dtype) for dtype in ("S2", "U1", "M8[s]", ">f4")):
        assert np.array_equal(fuse(lambda x: x[::-2])(x), x[::-2])


@on_each_path
def test_layouts_and_out(device):
    def function(x):
        return x.view(4, 5, 6).roll(1, 1).transpose(0, 2)

    fused, x = fuse(function), numbered(20, 24, device=device)
    for view in (
        x[:, :6],
        x[:6, :20].T,
        x[:, ::4],
        x[:1, 3:9].expand(20, 6),
        x[:, :6].cfloat().conj(),
    ):
        assert_same_bits(fused(view), wanted := function(view.contiguous()).resolve_conj())
        for out in (torch.empty_like(wanted), view.new_empty(6, 5, 4)):
            assert fused(view, out=out) is out
            assert_same_bits(out, wanted)
    wanted = function(x := numbered(20, 6, device=device)).clone()
    assert_same_bits(fused(x, out=x.view(6, 5, 4)), wanted)
    with pytest.raises(ValueError, match="out has shape"):
        fused(x, out=x)
    with pytest.raises(RuntimeError, match="requires grad"):
        fused(x.requires_grad_(), out=wanted)


@on_each_path
def test_a_second_table_that_only_fills(device, monkeypatch):
    monkeypatch.setattr(routes, "MERGED_ENTRIES", 0)
    x = numbered(13, 11, 2, device=device)
    for function in (
        lambda x: pad(x, (0, 0, 1, 1, 1, 1)),
        lambda x: torch.stack([x.roll(1, 1), torch.zeros_like(x)]),
    ):
        for view in (x, x[:, :1].expand_as(x), x[:1].expand_as(x), x[:1, :1].expand_as(x)):
            assert_both_passes(fuse(function), function, view)


@with_kernels
def test_a_gradient_that_adds_is_never_left_to_the_function(device, monkeypatch):
    monkeypatch.setattr(learned, "TIMED_ENTRIES", 0)
    monkeypatch.setattr(learned, "MARGIN", 0)
    indices = torch.arange(1009, device=device) % 7 // 6
    spread = IndexMap(indices, 2)
    x = torch.zeros(2, dtype=torch.bfloat16, device=device, requires_grad=True)
    fuse(lambda x: spread(x))(x).sum().backward()
    assert torch.equal(x.grad, indices.bincount().bfloat16())


def test_a_view_is_read_where_it_lies(simulated):
    fused, x = fuse(chains.windows), numbered(2, 16, 16, 8)[:, 1:-1, 1:-1]
    fused(x)
    simulated.launched.clear()
    assert_same_bits(fused(x), chains.windows(x))
    assert len(simulated.launched) == 1


@on_each_device
def test_it_learns_once_for_each_situation(device, learnings):
    fused = fuse(lambda x, by=0, axes=(0,): x.roll(int(by), axes[0]))
    x = numbered(4, 6, device=device)

    def under_autocast():
        with torch.autocast(device):
            return fused(x)

    calls = [
        lambda: fused(x),
        lambda: fused(x[1:]),
        lambda: fused(x.double()),
        lambda: fused(x, 1),
        lambda: fused(x, True),
        lambda: fused(x, np.int64(1)),
        lambda: fused(x, 0.0),
        lambda: fused(x, -0.0),
        lambda: fused(x, 1, axes=(1,)),
        lambda: fused(x, 1, axes=[1]),
        under_autocast,
    ]
    for is_new in (True, False):
        for call in calls:
            before = len(learnings)
            call()
            assert (len(learnings) > before) == is_new
    assert_same_bits(fused(x=x.T.contiguous().T, by=1, axes=(1,)), x.roll(1, 1))


@on_each_device
def test_the_result_is_fresh(device):
    x = numbered(3, 4, device=device).requires_grad_()
    y = fuse(lambda x: x)(x).mul_(2)
    assert_same_bits(x, numbered(3, 4, device=device))
    assert (torch.autograd.grad(y.sum(), x)[0] == 2).all()


@on_each_path
@pytest.mark.parametrize("function", [framed.__wrapped__, lambda x: pad(x[1:].T, (1, 0))])
def test_gradcheck(device, function):
    x = torch.randn(3, 4, dtype=torch.float64, device=device, requires_grad=True)
    fused = fuse(function)
    assert torch.autograd.gradcheck(fused, x, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: fused(x * x), x)


@with_kernels
def test_narrow_floats_round_once(device):
    x = torch.zeros(2, dtype=torch.bfloat16, device=device, requires_grad=True)
    fuse(lambda x: torch.cat([x] * 1000))(x).sum().backward()
    assert x.grad.tolist() == [1000, 1000]


@with_kernels
@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_a_paddings_gradient_has_the_bits_of_any_other_sum(device, mode):
    def function(x):
        return pad(x, (2, 3, 3, 1), mode)

    x = torch.zeros(3 if device == "cpu" else 90, 101, 99, device=device, requires_grad=True)
    indices = function(numbered(1, 101, 99, device=device)).long().view(-1)
    ys = fuse(function)(x), take(x.flatten(1), indices, 1).view(-1, 105, 104)
    gradient = torch.randn_like(ys[0])
    assert_same_bits(*(torch.autograd.grad(y, x, gradient)[0] for y in ys))


@on_each_device
@pytest.mark.parametrize("reentrant", [False, True])
def test_it_learns_under_checkpointing_and_inference_mode(device, reentrant):
    function, x = framed.__wrapped__, numbered(3, 4, device=device)
    fused = fuse(function)
    with torch.inference_mode():
        assert_same_bits(fused(x[1:].clone()), function(x[1:]))
    for each in (x, x[1:]):
        leaf = each.clone().requires_grad_()
        checkpoint(lambda x: fused(x.sin()).sin(), leaf, use_reentrant=reentrant).sum().backward()
        assert_close(leaf.grad, torch.autograd.grad(function(leaf.sin()).sin().sum(), leaf)[0])


@on_each_path
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("function", [framed.__wrapped__, lambda x: x[1:].T])
def test_compiled_autograd_after_an_eager_pass(device, function):
    torch.compiler.reset()
    x = numbered(3, 4, device=device).requires_grad_()
    total = fuse(function)(x).square().sum()
    with torch._dynamo.compiled_autograd._enable(
        torch.compile(backend="aot_eager", fullgraph=True)
    ):
        total.backward()
    assert_close(x.grad, torch.autograd.grad(function(x).square().sum(), x)[0])


def test_it_is_a_function_like_its_own():
    assert pickle.loads(pickle.dumps(framed)) is framed
    assert (framed.__doc__, str(inspect.signature(framed))) == (
        "Reflects the edges.",
        "(x, width=1)",
    )


def test_its_cache_is_bounded_and_its_tables_go_with_it(simulated, monkeypatch):
    monkeypatch.setattr(_fuse, "MAX_LEARNED", 2)
    orders, make = weakref.WeakSet(), routes.StaticIndices
    monkeypatch.setattr(
        routes, "StaticIndices", lambda *how: orders.add(order := make(*how)) or order
    )
    gc.disable()
    try:
        fused = fuse(lambda x: x.roll(1))
        for n in (3, 5, 7, 11):
            fused.explain(numbered(n))
            fused(numbered(n))
        assert len(orders) == 2
        del fused
        assert not orders
    finally:
        gc.enable()


@pytest.mark.gpu
def test_a_capture_needs_one_call_before_it():
    fused, x = fuse(chains.windows), numbered(8, 14, 14, 32, device="cuda")
    fused(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = fused(x)
        with pytest.raises(RuntimeError, match="once before the capture"):
            fused(x[1:])
    x.neg_()
    graph.replay()
    assert_same_bits(y, chains.windows(x))


@pytest.mark.gpu
def test_learning_frees_what_it_used():
    fused, x = fuse(chains.scans), torch.ones(8, 96, 56, 56, device="cuda", requires_grad=True)
    gc.collect()
    before = torch.cuda.memory_allocated()
    fused(x)
    assert torch.cuda.memory_allocated() - before < 200_000


@pytest.mark.gpu
def test_positions_past_31_bits():
    x = torch.randint(256, (2**15 + 1, 2**16 + 1), dtype=torch.uint8, device="cuda")
    fused = fuse(lambda x: x[1::64].roll(3, 0).flip(1))
    assert torch.equal(fused(x), fused.__wrapped__(x))
    assert "kernel: " in fused.explain(x)
    del x
    torch.cuda.empty_cache()


def test_a_compiled_backward_pass_is_not_taken_from_another_processes_cache(tmp_path):
    code = """
        import os
        os.environ |= {{"TORCHINDUCTOR_CACHE_DIR": "{}", "TORCHINDUCTOR_COMPILE_THREADS": "1"}}
        import torch, cuperm
        from cuperm._fuse.examples.torch_tensors import TorchExamples

        TorchExamples.has_kernels = property(lambda _: True, lambda *_: None)
        x = torch.ones({}, 3, requires_grad=True)
        total = cuperm.fuse(lambda x: x[:2].flip(0))(x).sum()
        with torch._dynamo.compiled_autograd._enable(torch.compile(fullgraph=True, dynamic=False)):
            total.backward()
        print(x.grad[:, 0].tolist())
    """
    for rows in (2, 3):
        assert run_python(code.format(tmp_path, rows)) == str([1.0, 1.0, 0.0][:rows])
