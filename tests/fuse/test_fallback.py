"""Where `fuse` runs the function itself."""

import warnings
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from cuperm import _fuse, fuse
from cuperm._fuse import examples, factoring, learned
from tests.fuse.helpers import assert_both_passes, framed
from tests.helpers import assert_same_bits, numbered, on_each_device, reloaded_trace, with_kernels


@pytest.mark.filterwarnings("ignore")
def test_a_checkpoint_may_be_fused_in_only_one_of_its_runs(monkeypatch):
    monkeypatch.setattr(_fuse, "CREDIT", 0)
    fused, x = fuse(framed.__wrapped__), numbered(3, 4).requires_grad_()
    total = checkpoint(lambda x: fused(x.sin()).sin(), x, use_reentrant=False).sum()
    fused.explain(x)
    assert_close(*(torch.autograd.grad(y, x)[0] for y in (total, framed(x.sin()).sin().sum())))


class Framing(torch.nn.Module):
    def forward(self, x):
        return framed(x, width=2)


@on_each_device
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "traced",
    [
        lambda model, x: torch.compile(model, fullgraph=True, backend="aot_eager"),
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: torch.export.export(model, (x,), strict=True).module(),
        lambda model, x: torch.fx.symbolic_trace(model),
        lambda model, x: torch.vmap(model),
        lambda model, x: partial(torch.compile(framed, fullgraph=True, backend="eager"), width=2),
        reloaded_trace,
    ],
)
def test_it_stands_aside_for_tracers(device, traced):
    x = numbered(2, 3, 4, device=device)
    assert_same_bits(traced(Framing(), x)(x), framed.__wrapped__(x, 2))


def test_standing_aside_gives_a_fresh_contiguous_result_and_takes_out():
    class Subclass(torch.Tensor):
        pass

    fused, x = fuse(lambda x: x.view(3, 2).T), numbered(3, 2).T.as_subclass(Subclass)
    wanted = x.reshape(3, 2).T
    assert fused(x).is_contiguous()
    assert torch.equal(fused(x, out=x.new_empty(2, 3)), wanted)
    assert fuse(lambda x: x)(wanted := wanted.contiguous()).data_ptr() != wanted.data_ptr()
    assert fused(torch.empty(6, device="meta")).shape == (2, 3)
    masked = fuse(lambda x: x[::-1])(np.ma.array([1, 2], mask=[True, False]))
    assert masked.tolist() == [2, None]


def test_shapes_that_keep_changing_are_not_learned(learnings):
    fused = fuse(lambda x: x.view(-1))
    with pytest.warns(UserWarning, match="keep changing") as caught:
        results = [(x := numbered(n), fused(x)) for n in range(1, 60)]
    assert len(caught) == 1
    assert all(torch.equal(x, y) and x.data_ptr() != y.data_ptr() for x, y in results)
    for calls, wanted in ((1, 0), (2 * _fuse.MISSES_TO_LEARN, 1), (9, 0)):
        before = len(learnings)
        for _ in range(calls):
            fused(numbered(99))
        assert len(learnings) - before == wanted


@pytest.mark.filterwarnings("ignore")
def test_more_shapes_than_it_can_hold_are_not_learned_again_and_again(monkeypatch, learnings):
    monkeypatch.setattr(_fuse, "MAX_LEARNED", 4)
    fused = fuse(lambda x: x[::-1])
    for step in range(3000):
        assert fused(np.arange(n := step % 10 + 1))[0] == n - 1
    assert len(learnings) < 8


def test_shapes_that_are_reused_go_on_being_learned():
    fused = fuse(lambda x: x[::-1])
    with warnings.catch_warnings(action="error"):
        for n in range(1, 40):
            assert all(fused(np.arange(n))[0] == n - 1 for _ in range(2))


def test_without_memory_to_learn_the_function_runs(monkeypatch):
    def empty(*_):
        return torch.empty(2**60, dtype=torch.uint8)

    monkeypatch.setattr(examples.Examples, "empty", empty)
    fused = fuse(lambda x: x.flip(0))
    with pytest.warns(UserWarning, match="too little memory") as caught:
        assert [fused(numbered(3)).tolist() for _ in range(3)] == [[2, 1, 0]] * 3
    assert len(caught) == 1


@with_kernels
@pytest.mark.parametrize("margin", [0, float("inf")])
def test_a_flat_table_runs_unless_the_function_is_faster(device, margin, monkeypatch):
    monkeypatch.setattr(factoring, "MAX_ENTRIES", 100)
    monkeypatch.setattr(learned, "MARGIN", margin)
    fused, x = fuse(torch.tril), numbered(30, 30, device=device)
    assert "900 entries, in up to 3,600 bytes" in fused.explain(x)
    assert ("function itself is faster" in fused.explain(x)) == (margin == 0)
    assert_both_passes(fused, torch.tril, x)
    assert_same_bits(fused(x.T, out=torch.empty_like(x).T), x.T.tril())


def logged(x, verbose=False):
    if verbose:
        print(end="")
    return x[:, torch.tensor([1, 0])]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("simulated")
@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("mode", [nullcontext, torch.overrides.BaseTorchFunctionMode])
def test_a_checkpoint_agrees_with_itself_whatever_is_doubted_between_its_runs(first, mode):
    fused, x = fuse(logged), numbered(3, 2).requires_grad_()
    fused(x[1:], first)
    with mode():
        total = checkpoint(lambda x: fused(x).sin(), x, use_reentrant=False).sum()
    fused(x, True)
    assert_close(torch.autograd.grad(total, x)[0], x.cos())


@pytest.mark.filterwarnings("ignore")
def test_hooks_see_what_a_function_that_runs_saves():
    indices, saved = torch.tensor([1, 0]), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        fuse(lambda x: x[indices])(numbered(2).requires_grad_())
    assert [each.tolist() for each in saved] == [[1, 0]]
