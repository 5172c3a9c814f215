"""Kinds of input that have broken other libraries, for every function, on the CPU and the GPU."""

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from cuperm import Permutation, permute
from cuperm._backends.torch.primitives import raw
from cuperm._commands.backends import DTYPES, TORCH_ONLY_DTYPES
from cuperm.nn import Permute
from tests.helpers import HAS_JIT, assert_same_bits, jit_trace, numbered, on_each_path, scaled
from tests.ways import (
    DEVICE_INDEXED,
    FUNCTIONS,
    MAPS,
    SCATTERS,
    SUMS,
    every_function,
    every_function_with_out,
    made,
)

pytestmark = on_each_path

every_taker_of_indices = pytest.mark.parametrize(
    "apply",
    [
        lambda indices, x: Permutation(indices)(x),
        lambda indices, x: Permutation(indices, specialize=False)(x),
        lambda indices, x: permute(x, indices),
        lambda indices, x: Permute(indices).to(x.device)(x),
    ],
    ids=["compiled in", "table", "one-off", "module"],
)


@every_function
@pytest.mark.parametrize("shape", [(2, 8), (3, 46), (9000, 46), (9000, 48)])
def test_alignment_is_not_cached_with_the_shape(device, function, shape):
    shape = scaled(device, *shape)
    ours, theirs = made(function, shape, device)
    size = shape[0] * shape[1]
    buffer = torch.randn(size + 1, device=device).bfloat16()
    for x_offset, out_offset in [(0, 0), (1, 0), (0, 1), (1, 1), (0, 0)]:
        x = buffer[x_offset:][:size].view(shape)
        assert_same_bits(ours(x), wanted := theirs(x))
        if "module" not in function:
            arena = torch.full_like(buffer, torch.inf)
            out = arena[out_offset:][:size].view(wanted.shape)
            assert ours(x, out=out) is out
            assert_same_bits(out, wanted)
            assert arena.isinf().sum() == 1


@every_function
@pytest.mark.parametrize(
    ("shape", "strides"),
    [((3, 5, 2), (10, 2, 1)), ((5, 1), (1, 0)), ((5, 5), (1, 0)), ((5, 5), (0, 0))],
)
@pytest.mark.parametrize("axis", [0, 1])
def test_layouts_that_tempt_a_fast_path(device, function, shape, strides, axis):
    x = numbered(30, device=device, dtype=torch.float64).as_strided(shape, strides)
    ours, theirs = made(function, shape, device, axis)
    assert_same_bits(ours(x), theirs(x))


@every_taker_of_indices
@pytest.mark.parametrize("n", [255, 256, 257, 65535, 65536, 65537])
def test_narrow_indices_and_lengths_at_their_edges(device, apply, n):
    order = np.random.default_rng(0).permutation(n).astype(np.min_scalar_type(n - 1))
    x = torch.randn(200 if device == "cuda" else 3, n, device=device).half()
    for indices, rows in [(order, x), (torch.tensor(order, device=device), x[:2])]:
        assert_same_bits(apply(indices, rows), rows[:, order.astype(np.int64)])


@every_function
@pytest.mark.filterwarnings("ignore")
def test_tracers_and_odd_tensors(device, function):
    class Unknown(torch.Tensor):
        pass

    ours, theirs = made(function, (3, 8), device)
    example, x = torch.randn(2, 3, 8, device=device)
    for trace in [jit_trace] * HAS_JIT + [lambda f, x: make_fx(f)(x)]:
        assert_same_bits(trace(lambda x: ours(x), example)(x), theirs(x))
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(ours(forward_ad.make_dual(example, x))).tangent
    assert_same_bits(tangent, theirs(x))
    assert_same_bits(ours(x.as_subclass(Unknown)).as_subclass(torch.Tensor), theirs(x))
    shape = theirs(x).shape
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        assert ours(mode.from_tensor(x)).shape == shape


@every_function_with_out
@pytest.mark.parametrize("n", [5, 700])
def test_negative_strides(device, function, n, request):
    (n,) = scaled(device, n)
    library = request.getfixturevalue("cupy") if device == "cuda" else np
    ours, theirs = made(function, (n, n), device)
    tensor = numbered(n, n, device=device)
    array = library.from_dlpack(tensor)
    for axis, x in enumerate([array[::-1], array[:, ::-1]]):
        wanted, out = theirs(tensor.flip(axis)), library.zeros_like(array)
        assert_same_bits(torch.from_dlpack(ours(x)), wanted)
        ours(x, out=out[::-1, ::-1])
        assert_same_bits(torch.from_dlpack(out), wanted.flip(0, 1))


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("function", [name for name in FUNCTIONS if name not in SUMS])
@pytest.mark.parametrize("shape", [(32, 8), (1024, 400)])
def test_every_bit_pattern_survives(device, function, shape):
    shape = scaled(device, *shape)
    ours, theirs = made(function, shape, device)
    patterns = numbered(*shape, 1, device=device, dtype=torch.uint8)
    for name in [*DTYPES, *TORCH_ONLY_DTYPES, "float8_e8m0fnu", "bits8", "complex32"]:
        dtype = getattr(torch, name)
        data = torch.cat([patterns, *[patterns.flip(0) | 0xF0] * (dtype.itemsize - 1)], dim=2)
        x = data.view(len(data), -1).view(dtype)
        y = ours(x)
        assert y.dtype == dtype
        assert_same_bits(raw(y), theirs(raw(x)))
        if "module" not in function:
            assert_same_bits(raw(ours(x, out=torch.empty_like(y))), raw(y))


@every_function
def test_lazy_conjugates_and_negations(device, function):
    ours, theirs = made(function, (8, 8), device)
    z = torch.randn(8, 8, dtype=torch.complex64, device=device)
    for plain, lazy in [(z.imag, lambda z: z.conj().imag), (z, torch.conj)][
        : 2 - (function == "add")
    ]:
        ours(plain)  # the same layout without the flag
        assert_same_bits(ours(lazy(z)), wanted := theirs(lazy(z).clone()))
        if "module" not in function:
            assert_same_bits(ours(lazy(z), out=lazy(torch.empty_like(z))), wanted)


@pytest.mark.parametrize("function", [name for name in FUNCTIONS if name not in DEVICE_INDEXED])
def test_high_rank(device, function):
    rank = 26 if device == "cuda" else 13
    flat = torch.randint(256, (2**rank,), dtype=torch.uint8, device=device)
    backwards = flat.view((2,) * rank).permute(tuple(reversed(range(rank))))
    # torch's own kernels stop at 25 axes.
    reversal = torch.zeros(1, dtype=torch.int64, device=device)
    for _ in range(rank):
        reversal = torch.cat([2 * reversal, 2 * reversal + 1])
    ours, theirs = made(function, (2, 2), device, axis=0)
    wanted = flat if function == "transpose" else theirs(flat[reversal].view(2, -1)).flatten()
    assert torch.equal(ours(backwards).view(-1), wanted)

    ours, theirs = made(function, (2, 8), device)
    wanted = theirs(x := numbered(2, 8, device=device))
    assert_same_bits(ours(x.view(2, *[1] * 62, 8)).view(wanted.shape), wanted)


@every_function_with_out
@pytest.mark.parametrize("n", [8, 600])
def test_out_over_the_input(device, function, n):
    (n,) = scaled(device, n)
    ours, theirs = made(function, (n, n), device)
    # Each call has the layouts of the one before it, at another distance.
    for distance in [n * n, 0, 1, n, 4, -n, n * n - 4, n * n, 0]:
        arena = numbered(2 * n * n + n, device=device)
        x, out = (arena[n + start :][: n * n].view(n, n) for start in (0, distance))
        wanted = theirs(x).clone()
        assert_same_bits(ours(x, out=out), wanted)
    halves = numbered(n, 2 * n, device=device)
    wanted = torch.cat([halves[:, :n], theirs(halves[:, :n])], dim=1)
    ours(halves[:, :n], out=halves[:, n:])
    assert_same_bits(halves, wanted)


@every_function_with_out
def test_autograd_notices_an_overwritten_tensor(device, function):
    saved = numbered(8, 8, device=device)
    loss = (torch.ones_like(saved, requires_grad=True) * saved).sum()
    made(function, (8, 8), device)[0](saved, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@every_function
@pytest.mark.parametrize("shape", [(0, 8), (6, 0, 6), (3, 0), (3, 1)])
def test_empty_arrays_and_short_permutations(device, function, shape):
    ours, theirs = made(function, shape, device)
    x = numbered(*shape, device=device)
    assert_same_bits(ours(x), wanted := theirs(x))
    if "module" not in function:
        assert_same_bits(ours(x, out=x.new_empty(wanted.shape)), wanted)


@every_taker_of_indices
@pytest.mark.parametrize(
    ("indices", "error", "message"),
    [
        ([0, 1, 3], ValueError, r"\[2\] is 3"),
        ([0, 0, 1], ValueError, "2 is missing"),
        ([1, 2, 3], ValueError, "one-based"),
        ([2.0, 0.0, 1.0], TypeError, "integer"),
        ([True, False, True], TypeError, "integer"),
        ([[[2, 0, 1]]], ValueError, "one dimension"),
        ([0, 1, 2**70], ValueError, str(2**70)),
    ],
    ids=str,
)
def test_bad_indices(device, apply, indices, error, message):
    given = [indices] if 2**70 in indices else [indices, torch.tensor(indices, device=device)]
    for each in given:
        with pytest.raises(error, match=message):
            apply(each, numbered(2, 3, device=device))


def test_a_changed_index_array_leaves_no_stale_plan(device):
    x, indices = numbered(3, device=device), torch.tensor([2, 0, 1], device=device)
    kept = [
        Permutation(indices),
        Permutation(indices, specialize=False),
        Permute(indices).to(device),
    ]
    assert [call(x).tolist() for call in (*kept, lambda x: permute(x, indices))] == [[2, 0, 1]] * 4
    indices.copy_(torch.tensor([1, 2, 0]))
    assert [call(x).tolist() for call in kept] == [[2, 0, 1]] * 3
    assert permute(x, indices).tolist() == [1, 2, 0]


@pytest.mark.parametrize(
    "function", [name for name in FUNCTIONS if name not in MAPS + SCATTERS and "take" not in name]
)
def test_the_gradient_is_exactly_the_inverse(device, function):
    ours, theirs = made(function, (8, 8), device)
    x = torch.randn(8, 8, device=device, requires_grad=True)
    gradient = torch.tensor([-0.0, torch.nan, 1e-45, 1, 2, 3, 4, 5], device=device).repeat(8, 1)
    (got,) = torch.autograd.grad(ours(x), x, gradient)
    if function == "add":
        assert_same_bits(got, gradient + gradient)
    else:
        assert_same_bits(theirs(got), gradient)
    assert_same_bits(*(torch.autograd.grad(f(x).sum(), x)[0] for f in (ours, theirs)))
