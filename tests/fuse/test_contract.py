"""The result and the side effects of a fused function are always the function's."""

import functools
import os
import pickle
import random
import threading
import types
import warnings
from collections import namedtuple
from contextlib import contextmanager, nullcontext
from functools import partial
from random import Random

import numpy as np
import pytest
import torch
from torch.nn.functional import dropout, interpolate, pad, pixel_shuffle

import cuperm
from cuperm import IndexMap, Permutation, fuse
from cuperm._commands.cases.chains import moved, random_steps
from tests.helpers import (
    assert_same_bits,
    numbered,
    on_each_device,
    on_each_path,
    run_python,
    with_kernels,
)

SHIFT = 1
WIDTHS = namedtuple("Widths", "before after")(1, 2)
CLASS_TOKEN = torch.nn.Parameter(torch.zeros(1))
SHUFFLE, SPREAD = Permutation([2, 0, 3, 1]), IndexMap([3, 3, 0], 4, mask=[True, True, False])


def on_host(array):
    if isinstance(array, torch.Tensor):
        return array.numpy(force=True)
    return array if isinstance(array, np.ndarray) else array.get()


class World:
    """What a function may read and write. Two with one seed go through the same states."""

    def __init__(self, seed, make):
        self.draw, self.make, self.log = Random(seed), make, []
        self.generator, self.settings = np.random.default_rng(seed), {"by": 1}
        self.module, self.kind = types.ModuleType("settings"), type("Settings", (), {"by": 1})
        self.module.by, self.shifts = 1, [1]
        self.indices, self.saved = make(np.zeros(5, np.int64)), make(np.zeros(1, np.int32))
        by = 1

        def rebind(value):
            nonlocal by
            by = value

        self.rebind, self.by_closure = rebind, lambda: by
        self.by_default, self.by_keyword = (lambda by=1: by), (lambda *, by=1: by)
        self.by_partial = partial(self.by_keyword, by=1)
        self.by_global = types.FunctionType((lambda: SHIFT).__code__, {"SHIFT": 1})

    def change(self):
        by = self.draw.randrange(4)
        self.settings["by"] = self.module.by = self.kind.by = by
        self.by_default.__defaults__, self.by_global.__globals__["SHIFT"] = (by,), by
        self.by_keyword.__kwdefaults__["by"] = self.by_partial.keywords["by"] = by
        self.rebind(by)
        self.shifts[:] = [1, by][self.draw.randrange(2) :]
        self.indices[...] = self.make(np.array([self.draw.randrange(-1, 1) for _ in range(5)]))

    def step(self, xp, draw):
        """One thing to do to a flat array. Its closure holds only what it uses."""
        log, generator, settings, indices = self.log, self.generator, self.settings, self.indices
        module, kind, saved, shifts = self.module, self.kind, self.saved, self.shifts
        by = draw.choice(
            [self.by_closure, self.by_default, self.by_keyword, self.by_partial, self.by_global]
        )

        def saving(x):
            saved[...] = x[-1:]
            return x

        def zeroing_the_pad(x):
            y = xp.roll(x, 1)
            y[y == -100] = 0
            return y

        def through_an_alias(x):
            y = xp.zeros_like(x)
            first = y[:1]
            y[...] = x
            return xp.flip(x, (0,)) if first[0] == -100 else x

        def shifting(x):
            y = xp.zeros_like(x)
            y[1:] = x[:-1]
            return y

        return draw.choice(
            [
                shifting,
                lambda x: xp.roll(x, by()),
                lambda x: xp.roll(x, by()),
                lambda x: xp.roll(x, module.by),
                lambda x: xp.roll(x, kind.by),
                lambda x: xp.roll(x, settings["by"]),
                lambda x: xp.roll(x, int(generator.integers(4))),
                lambda x: xp.roll(x, 1 + (log.append(len(x)) or len(log))),
                lambda x: xp.roll(x, sum(shifts)),
                lambda x: x[indices],
                saving,
                zeroing_the_pad,
                through_an_alias,
                lambda x: xp.where(x == 7, xp.roll(x, 1), x),
                lambda x: x[: len(x) - int(x[-1] == -100 and len(x) > 1)],
                lambda x: x // 5 if 1 < x.max() <= 7 else x,
                lambda x: x * (xp.ones_like(x).cumsum(0) % 2 == 0),
            ]
        )

    def function(self, xp, seed, shape):
        draw = Random(seed)
        steps = random_steps(draw, shape)
        after = tuple(self.step(xp, draw) for _ in range(draw.choice([0, 1, 1, 2])))

        def function(x):
            x = moved(x, steps).reshape(-1)
            for step in after:
                x = step(x)
            return x

        return function


@on_each_path
@pytest.mark.filterwarnings("ignore:.*without being fused")
@pytest.mark.parametrize("in_torch", [True, False])
@pytest.mark.parametrize("seed", range(6))
def test_random_functions_never_give_another_result(request, device, in_torch, seed):
    xp = torch if in_torch else pytest.importorskip("cupy") if device == "cuda" else np
    make = partial(torch.tensor, device=device) if in_torch else xp.asarray
    draw, fates = Random(seed), []
    for _ in range(12 if "simulated" in request.node.name else 40):
        number, shape = draw.getrandbits(30), tuple(draw.choices([2, 3, 8], k=draw.randint(1, 3)))
        ours, theirs = World(number, make), World(number, make)
        fused, plain = fuse(ours.function(xp, number, shape)), theirs.function(xp, number, shape)
        values = np.random.default_rng(number)
        try:
            for turn in range(6):
                x = values.choice(np.int32([-100, 0, 2, 7, 7, 900][turn % 2 :][:4]), shape)
                assert on_host(fused(make(x))).tolist() == on_host(plain(make(x))).tolist(), number
                assert (ours.log, ours.saved.tolist()) == (theirs.log, theirs.saved.tolist())
                if turn in (1, 3):
                    ours.change(), theirs.change()
            fates.append("runs" if "nothing is learned" in fused.explain(make(x)) else "fused")
        except ValueError as error:
            fates.append(str(error).partition(" it ")[0])
    assert {"fused", "runs"} <= set(fates) <= {"fused", "runs", "function cannot be fused:"}


def shifted_labels(ids):
    shifted = ids.new_zeros(ids.shape)
    shifted[:, 1:] = ids[:, :-1]
    return shifted.masked_fill(shifted == -100, 0)


@on_each_path
def test_a_function_that_singles_out_one_value(device):
    with pytest.warns(UserWarning, match="calls Tensor.__eq__.*may do more than move"):
        y = fuse(shifted_labels)(torch.tensor([[5, 6, -100, -100]], device=device))
    assert y.tolist() == [[0, 5, 6, 0]]


def counting(x):
    global SHIFT
    SHIFT += 0
    return x.flip(0)


def forgiving(x):
    try:
        return x.flip(1)
    except IndexError:
        return x


def clipping(x):
    if x.requires_grad:
        x.register_hook(lambda gradient: gradient.clamp(max=5))
    return x.flip(0)


class Rolling:
    def __call__(self, x):
        return x.roll(SHIFT)


class Doubling(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.flip(0))
    backward = staticmethod(lambda ctx, gradient: 2 * gradient.flip(0))


def overwriting(x):
    y = x.new_zeros(2)
    y[[0, 0, 1, 1]] = x[[0, 0, 3, 3]]
    return y


cached = functools.cache(lambda: 1)
RESTING = torch.nn.Dropout().eval()


@on_each_path
@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: torch.cat([CLASS_TOKEN.to(x.device), x]), "reads CLASS_TOKEN, a Parameter"),
        (lambda x: RESTING(x), "reads RESTING, a Dropout"),
        (Rolling(), "reads self, a Rolling"),
        (lambda x, by={"x": 1}: x.roll(by["x"]), "reads a default argument, a dict"),
        (lambda x, seen=[]: seen.append(1) or x, "changes a list"),
        (lambda x: x.roll(np.random.randint(1)), "calls np.random.randint"),
        (lambda x: x[torch.randperm(1)], "nothing to draw"),
        (lambda x: x.as_strided((2,), (1,), 1), "calls Tensor.as_strided"),
        (lambda x: x if isinstance(x, torch.nn.Parameter) else x[1:], "calls isinstance"),
        (lambda x: torch.cat([x, x.new_zeros(1, requires_grad=True)]), "requires grad"),
        (lambda x: x.roll(cached()), "calls cached"),
        (lambda x: x.roll(len(os.environ)), "reads os.environ"),
        (lambda x: x.flip(0) if torch.is_grad_enabled() else x, "calls torch.is_grad_enabled"),
        (lambda x: print(end="") or x, "calls print"),
        (lambda x: x[np.random.default_rng(0).permutation(4)], "calls np.random.default_rng"),
        (lambda x: x.roll(random.Random(0).randrange(4)), "calls random.Random"),
        (lambda x: Doubling.apply(x), "calls Doubling.apply"),
        (lambda x: x if type(x) is torch.Tensor else -x, "calls type"),
        (lambda x: x if x.__class__ is torch.Tensor else -x, "reads __class__"),
        (lambda x: dropout(x, training=False), "calls torch.nn.functional.dropout"),
        (lambda x: x.roll(int(x.tolist() == [])), "calls Tensor.tolist"),
        (counting, "assigns to SHIFT"),
        (forgiving, "try or with"),
        (clipping, "reads Tensor.requires_grad"),
        (overwriting, "another gradient"),
    ],
)
def test_what_it_cannot_vouch_for_runs_with_one_warning(device, function, cause):
    fused, leaves = fuse(function), [numbered(4, device=device).requires_grad_() for _ in "ab"]
    with pytest.warns(UserWarning, match=f"without being fused, since it .*({cause})") as caught:
        ys = [fused(leaves[0]) for _ in range(3)].pop(), function(leaves[1])
    assert [each.filename for each in caught] == [__file__]
    assert "nothing is learned" in fused.explain(leaves[0])
    assert_same_bits(*ys)
    for y in ys:
        y.backward(torch.full_like(y, 100))
    assert_same_bits(*(leaf.grad for leaf in leaves))
    with torch.no_grad():
        assert_same_bits(fused(leaves[0]), function(leaves[1]))


def test_a_call_that_raises_gives_the_functions_own_error_and_no_warning():
    fused = fuse(lambda x: x.view(2, -1))
    with warnings.catch_warnings(action="error"):
        with pytest.raises(RuntimeError, match="invalid for input of size 3"):
            fused(numbered(3))
        assert fused(numbered(4)).shape == (2, 2)


def importing(x):
    from torch.nn.functional import pad

    return pad(x, (1, 1), value=0.0)


def nested(x):
    y = fuse_identity(x)
    y[0] = y[1]
    return y


fuse_identity = fuse(lambda x: x)


@on_each_path
@pytest.mark.filterwarnings("error:.*without being fused")
@pytest.mark.parametrize(
    "function",
    [
        lambda x: SHUFFLE.inverse(SHUFFLE(x).T),
        lambda x: SPREAD(x, axis=0)[:, SHUFFLE.indices.copy()],
        lambda x: cuperm.take(cuperm.transpose(x), [1, 1, 0], 0),
        lambda x: x.index_select(0, torch.arange(len(x), device=x.device).flip(0) * 3 % 4),
        lambda x: x.masked_fill(torch.eye(4, device=x.device).bool(), 0),
        lambda x: torch.where(torch.ones_like(x).tril() > 0, x, x.T),
        lambda x: torch.stack([*x.chunk(2), *(row.view(2, 2).repeat(1, 2) for row in x)]),
        lambda x: pixel_shuffle(x.view(1, 4, 2, 2), 2).select(0, 0),
        lambda x: x.T if isinstance(x, torch.Tensor) and x.dtype == torch.float32 else x,
        lambda x: x.reshape(int(np.prod(x.shape)))[np.s_[::SHIFT]],
        partial(torch.roll, shifts=1),
        partial(torch.flip, dims=[1]),
        lambda x: pad(input=torch.cat(tensors=[x, x.T]), pad=WIDTHS),
        lambda x: torch._assert(not torch.jit.is_scripting(), "") or x.T.as_strided((2,), (5,)),
        lambda x: x[: np.minimum(2, 3)] if np.dtype("c16") == complex else x,
        importing,
        nested,
    ],
)
def test_what_is_fused(device, function):
    fused, x = fuse(function), numbered(4, 4, device=device)
    assert fused.explain(x).startswith(("learned", "it does not factor"))
    assert_same_bits(fused(x), function(x.clone()))


@on_each_device
def test_einops_is_fused(device):
    einops = pytest.importorskip("einops")
    fused, x = fuse(lambda x: einops.rearrange(x, "a (b c) -> c (a b)", c=2)), numbered(3, 4)
    assert fused.explain(x.to(device)).startswith("learned")
    with pytest.raises(ValueError, match="computes"):
        fuse(lambda x: einops.reduce(x, "a b -> a", "max"))(x.to(device))


@with_kernels
def test_a_permutation_may_be_an_argument(device):
    fused, x = fuse(lambda x, p: p(p(x), 0)), numbered(4, 4, device=device)
    for p in (SHUFFLE, SHUFFLE.inverse, SPREAD):
        assert_same_bits(fused(x, p), p(p(x), 0))
        assert "kernel: gather" in fused.explain(x, p)


@with_kernels
def test_it_follows_a_global_until_that_keeps_changing(device, monkeypatch, learnings):
    fused, x = fuse(lambda x: x.roll(SHIFT)), numbered(200, device=device)
    with pytest.warns(UserWarning, match="what it reads keeps changing"):
        for shift in range(200):
            monkeypatch.setitem(globals(), "SHIFT", shift)
            assert_same_bits(fused(x), x.roll(shift))
    assert len(learnings) <= 16


@with_kernels
def test_it_follows_a_patched_library_and_a_function_mode(device, monkeypatch):
    class Mirroring(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return args[0].flip(0) if func is torch.roll else func(*args, **kwargs or {})

    fused, x = fuse(lambda x: torch.roll(x, 1)), numbered(3, device=device)
    assert fused(x).tolist() == [2, 0, 1]
    with Mirroring():
        assert fused(x).tolist() == [2, 1, 0]
    with torch.device(device):
        assert fused.explain(x).startswith("learned")
    monkeypatch.setattr(torch, "roll", lambda x, by: x[by:])
    assert fused(x).tolist() == [1, 2]


@on_each_path
@pytest.mark.filterwarnings("ignore:.*without being fused")
@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
def test_side_effects_happen_once_a_call_and_on_the_real_input(device, mode):
    def streaming(x, seen):
        seen.append(len(x))
        kept.copy_(x[-2:])
        x[0] = -1
        return kept

    with mode():
        kept, seen = torch.zeros(2, device=device), []
        xp = pytest.importorskip("cupy") if device == "cuda" else np
        y = fuse(streaming)((x := numbered(8, device=device))[::2], seen)
        assert (seen, kept.tolist(), x[0].item()) == ([4], [4, 6], -1)
        assert (y.tolist(), y.data_ptr() != kept.data_ptr()) == ([4, 6], True)
        fuse(lambda x, seen: seen.append(1) or x)(x, seen)
        assert seen == [4, 1]
    array, settings = xp.arange(6), {"value": 2}
    fuse(lambda x: x.fill(settings["value"]) or x)(array[::2])
    assert array.tolist() == [2, 1, 2, 3, 2, 5]


@on_each_device
@pytest.mark.filterwarnings("error:.*without being fused")
def test_learning_leaves_another_threads_random_numbers_alone(device):
    drawn, is_done = [], threading.Event()

    def drawing():
        while not is_done.is_set():
            numbers = torch.rand((), dtype=torch.float64, device=device), np.random.rand()
            drawn.extend([*map(float, numbers), random.random()])

    (thread := threading.Thread(target=drawing)).start()
    try:
        for n in range(2, 12):
            assert fuse(lambda x: x.flip(0))(numbered(n, device=device))[0] == n - 1
            with pytest.raises(ValueError, match="random"):
                fuse(lambda x: dropout(x))(numbered(n, device=device))
    finally:
        is_done.set()
        thread.join()
    assert len(set(drawn)) == len(drawn) > 0


@contextmanager
def deterministic(device):
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@on_each_path
@pytest.mark.filterwarnings("ignore:.*without being fused")
@pytest.mark.parametrize(
    "context",
    [
        torch.autocast,
        deterministic,
        lambda _: torch.autograd.graph.disable_saved_tensors_hooks("they are disabled"),
    ],
)
@pytest.mark.parametrize(
    "function",
    [
        lambda x: pad(x, (1, 1, 1, 1), mode="reflect"),
        lambda x: pad(x, (1, 1, 1, 1), mode="replicate"),
        lambda x: interpolate(x, scale_factor=2.0, mode="nearest"),
    ],
)
def test_plain_moves_in_other_modes(device, context, function):
    x = numbered(1, 2, 200, 100, device=device, dtype=torch.bfloat16).requires_grad_()
    with context(device):
        assert_same_bits(fuse(function)(x), function(x))
        with pytest.raises(ValueError, match="computes"):
            fuse(lambda x: function(x) + 1)(x)


def test_it_pickles_if_its_function_does():
    for function in (np.fft.fftshift, partial(np.roll, shift=2)):
        (fused := fuse(function))(x := np.arange(5))
        assert pickle.loads(pickle.dumps(fused))(x).tolist() == function(x).tolist()


@on_each_device
def test_a_scripts_function_is_sent_by_name_or_by_value(device, tmp_path):
    pytest.importorskip("cloudpickle")
    code = f"""
        import cloudpickle, pickle, torch, cuperm

        @cuperm.fuse
        def turned(x):
            return torch.flip(x, (0,))

        turned(x := torch.arange(3, device="{device}"))
        open("{tmp_path}/sent", "wb").write(cloudpickle.dumps(turned))
        print(pickle.loads(pickle.dumps(turned))(x).tolist())
    """
    assert run_python(code) == "[2, 1, 0]"
    received = pickle.loads((tmp_path / "sent").read_bytes())
    assert received(x := torch.arange(3, device=device)).tolist() == [2, 1, 0]
    assert received.explain(x).startswith("learned")
