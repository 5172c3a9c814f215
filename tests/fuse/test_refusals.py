"""What `fuse` must never take for a chain of moves."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn.functional import dropout, interpolate, pad

from cuperm import fuse
from tests.helpers import assert_same_bits, numbered, on_each_device


def zeroing_its_input(x):
    y = x.flip(0)
    x[0] = 0
    return y


def clamping_one_place(x):
    y = x.flip(0)
    y[-1] = y[-1].clamp(max=1e30)
    return y


REFUSED = {
    "arithmetic": (lambda x: x.flip(0) + 1, "computes"),
    "doubling": (lambda x: x * 2, "computes"),
    "adding zero": (lambda x: x + 0.0, "computes"),
    "negation": (lambda x: -x, "computes"),
    "a cast": (lambda x: x.double(), "casts"),
    "a cast and back": (lambda x: x.half().to(x.dtype), "casts|computes"),
    "relu": (torch.relu, "computes"),
    "abs": (torch.abs, "computes"),
    "nan_to_num": (torch.nan_to_num, "computes"),
    "one place clamped": (clamping_one_place, "computes"),
    "sorting": (lambda x: x.sort().values, "depends on the values|computes"),
    "a branch": (lambda x: x.flip(0) if x.sum() < 0 else x, "depends on the values"),
    "a mask": (lambda x: x[x > 0], "depends on the values|computes"),
    "a pad of ones": (lambda x: pad(x, (1, 0), value=1), "pads"),
    "a pad of minus zero": (lambda x: pad(x, (1, 0), value=-0.0), "pads"),
    "a pad that looks like a position": (lambda x: pad(x, (1, 0), value=1e-45), "pads"),
    "its own order": (lambda x: x[x.argsort()], "depends on the values"),
    "blending": (lambda x: interpolate(x[None, None], scale_factor=2, mode="linear"), "computes"),
    "a write": (zeroing_its_input, "writes to its input"),
    "a write that changes nothing": (lambda x: x.copy_(x.clone()).flip(0), "writes to its input"),
    "several results": (lambda x: (x, x.flip(0)), "2 results"),
    "no array": (lambda x: None, "returns None"),
    "a random flip": (lambda x: x.flip(0) if torch.rand(()) < 0.5 else x, "torch's global"),
    "dropout": (lambda x: dropout(x, 0.5), "torch's .*global"),
    "a draw on the device": (lambda x: x[torch.randperm(len(x), device=x.device)], "torch's"),
    "a draw in place": (lambda x: x[torch.zeros(len(x)).uniform_().argsort()], "torch's global"),
    "NumPy's generator": (lambda x: x.roll(np.random.randint(2)), "NumPy's global"),
    "Python's generator": (lambda x: x.roll(random.randrange(2)), "Python's global"),
}


def random_states(device):
    on_device = (
        torch.get_device_module(device).get_rng_state() if device == "cuda" else torch.ones(1)
    )
    numpy = np.random.get_state()
    return (
        random.getstate(),
        numpy[1].tolist(),
        numpy[2],
        torch.get_rng_state().tolist(),
        on_device.tolist(),
    )


@on_each_device
@pytest.mark.parametrize("length", [2, 3, 5000])
@pytest.mark.parametrize("name", REFUSED)
def test_it_is_refused_and_nothing_is_touched(device, name, length):
    (function, message), x = REFUSED[name], numbered(length, device=device) + 1
    torch.rand(1)  # so that no seed gives the present state
    states, out = random_states(device), torch.zeros_like(x)
    for mode in (torch.enable_grad, torch.inference_mode):
        with mode(), pytest.raises(ValueError, match=f"cannot be fused: it .*({message})"):
            fuse(function)(x, out=out)
    assert_same_bits(x, numbered(length, device=device) + 1)
    assert random_states(device) == states
    assert not out.any()


@on_each_device
@pytest.mark.parametrize(
    ("dtype", "function"),
    [
        (torch.bool, torch.logical_not),
        (torch.bool, lambda x: x & x.flip(0)),
        (torch.bool, lambda x: pad(x, (1, 0), value=True)),
        (torch.uint8, lambda x: x.clamp(max=254)),
        (torch.uint8, lambda x: x.sort().values),
        (torch.int8, torch.abs),
        (torch.int64, lambda x: x.int().long()),
        (torch.bfloat16, lambda x: x.masked_fill(x.isinf(), 0)),
        (torch.float64, lambda x: x.float().double()),
        (torch.complex64, torch.conj),
        (torch.complex128, lambda x: torch.complex(x.real, x.imag.flip(0))),
    ],
)
def test_in_other_dtypes(device, dtype, function):
    for length in (2, 300):
        with pytest.raises(ValueError, match="cannot be fused"):
            fuse(function)(torch.ones(length, dtype=dtype, device=device))


@on_each_device
@pytest.mark.parametrize(
    "function",
    [
        torch.Tensor.detach,
        lambda x: torch.cat([x, x[:1].detach()]),
        lambda x: x.data.flip(0),
        lambda x: torch.cat([x] * 300 + [x.detach()] * 300),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_detach_is_refused_once_a_gradient_is_required(device, function, dtype):
    fused, x = fuse(function), numbered(700, device=device, dtype=dtype)
    assert_same_bits(fused(x), function(x))
    for _ in range(2):
        with pytest.raises(ValueError, match="detaches"):
            fused(x.requires_grad_())


@pytest.mark.parametrize("library", ["numpy", pytest.param("cupy", marks=pytest.mark.gpu)])
def test_numpy_and_cupy(library):
    xp = pytest.importorskip(library)

    def writing(x):
        x[0] = x[1]
        return x

    generator = xp.random.get_random_state() if library == "cupy" else None
    for function in (
        xp.sort,
        xp.nan_to_num,
        writing,
        lambda x: xp.random.permutation(x),
        lambda x: x.astype("f8"),
    ):
        with pytest.raises(ValueError, match="cannot be fused"):
            fuse(function)(xp.ones(3, "f4"))
    with pytest.raises(ValueError, match="Py's global random"):
        fuse(lambda x: x[:: 1 if xp.random.rand() < 2 else -1])(xp.ones(3, "f4"))
    assert generator is None or xp.random.get_random_state() is generator


@pytest.mark.parametrize(
    "argument", [torch.ones(1), np.ones(1), {1}, {}, (1, [torch.ones(1)]), len]
)
def test_further_arguments_must_be_plain(argument):
    fused = fuse(lambda x, by=None: x)
    for call in (lambda: fused(torch.ones(2), argument), lambda: fused(torch.ones(2), by=argument)):
        with pytest.raises(TypeError, match="each must be None"):
            call()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (torch.nn.Flatten(), "Module"),
        (torch.nn.Flatten().forward, "bound method"),
        (partial(torch.nn.Flatten().forward), "bound method"),
        (lambda x, out=None: x, "called out"),
        (3, "must be a function"),
    ],
)
def test_what_cannot_be_decorated(function, message):
    with pytest.raises(TypeError, match=message):
        fuse(function)


def test_a_method_is_told_the_true_cause():
    class Model:
        @fuse
        def method(self, x):
            return x[::-1]

        @staticmethod
        @fuse
        def static(x):
            return x[::-1]

    assert Model().static(np.arange(3)).tolist() == [2, 1, 0]
    with pytest.raises(TypeError, match=r"bound method.*staticmethod"):
        Model().method(np.arange(3))


@pytest.mark.parametrize("x", [[1, 2], np.array([None]), torch.ones(2).to_sparse()], ids=type)
def test_the_first_argument_must_be_a_plain_array(x):
    with pytest.raises(TypeError, match=r"it must be|items must be"):
        fuse(lambda x: x)(x)
