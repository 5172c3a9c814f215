"""torch tensors in eager mode, on the CPU path and on the kernels alike."""

import pytest
import torch

from cuperm import Permutation, permute
from tests.helpers import DEVICES, assert_same_bits, bits, numbered, taken

pytestmark = pytest.mark.parametrize("device", DEVICES)

P = Permutation.random(8, seed=1)


def test_the_reference_problem(device):
    perm = torch.randperm(36, generator=torch.Generator().manual_seed(10))
    x = torch.randn(10, 36, device=device)
    assert_same_bits(Permutation(perm)(x), x[:, perm])
    assert_same_bits(permute(x, perm.to(device)), x[:, perm])


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize(
    "name",
    [
        *["bool", "uint8", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "bits8", "uint16"],
        *["bfloat16", "float16", "complex32", "float32", "uint64", "complex64", "complex128"],
    ],
)
def test_every_bit_pattern_survives(device, name):
    dtype = getattr(torch, name)
    patterns = torch.arange(256, dtype=torch.uint8, device=device).view(32, 8, 1)
    data = torch.cat([patterns, *[patterns.flip(0) | 0xF0] * (dtype.itemsize - 1)], dim=2)
    x = data.view(32, -1).view(dtype)
    for y in (P(x), P(x, out=torch.empty_like(x))):
        assert y.dtype == dtype
        assert torch.equal(y.view(torch.uint8), taken(data, P, 1).view(32, -1))


def test_result_is_contiguous_whatever_the_input(device):
    x = numbered(2, 8, 3, 5, device=device).contiguous(memory_format=torch.channels_last)
    y = P(x, axis=1)
    assert y.is_contiguous()
    assert_same_bits(y, taken(x, P, 1))


@pytest.mark.parametrize(
    ("shape", "strides"), [((5, 1), (1, 0)), ((5, 5), (1, 0)), ((5, 5), (0, 0))]
)
@pytest.mark.parametrize("axis", [0, 1])
def test_zero_strides(device, shape, strides, axis):
    x = numbered(5, device=device).as_strided(shape, strides)
    p = Permutation.roll(shape[axis], 2)
    assert_same_bits(p(x, axis), taken(x, p, axis))


def test_alignment_is_not_cached_with_the_shape(device):
    buffer = numbered(17, device=device, dtype=torch.bfloat16)
    for x_offset, out_offset in [(0, 0), (1, 0), (0, 1), (1, 1), (0, 0)]:
        x = buffer[x_offset:][:16].view(2, 8)
        arena = torch.full_like(buffer, -1)
        out = arena[out_offset:][:16].view(2, 8)
        assert P(x, out=out) is out
        assert_same_bits(out, taken(x, P))
        assert_same_bits(P(x), out)
        assert (arena == -1).sum() == 1


def test_overlap_is_not_cached_with_the_layout(device):
    for distance in [4800, 0, 8, 4, -8, 4792, 4800, 0]:
        arena = numbered(10_000, device=device)
        x, out = (arena[100 + start :][:4800].view(600, 8) for start in (0, distance))
        wanted = taken(x, P)
        assert_same_bits(P(x, out=out), wanted)


def test_the_halves_of_one_buffer(device):
    buffer = numbered(100, 16, device=device)
    wanted = torch.cat([buffer[:, :8], taken(buffer[:, :8], P)], dim=1)
    P(buffer[:, :8], out=buffer[:, 8:])
    assert_same_bits(buffer, wanted)


def test_lazy_conjugates_and_negations(device):
    z = torch.randn(3, 8, dtype=torch.complex64, device=device)
    P(z), P(z.imag)  # the same layouts without the flags
    for x in (z.conj(), z.conj().imag):
        wanted = taken(x.clone(), P)
        assert_same_bits(P(x), wanted)
        assert_same_bits(P(x, out=torch.empty_like(wanted)), wanted)
    assert_same_bits(P(z, out=torch.empty_like(z).conj()), taken(z, P))


@pytest.mark.parametrize("shape", [(0, 8), (6, 0, 6), (3, 0), (3, 1)])
def test_empty_arrays_and_short_permutations(device, shape):
    x = numbered(*shape, device=device)
    p = Permutation.reverse(shape[-1])
    assert_same_bits(p(x), x.flip(-1))
    assert_same_bits(p(x, out=torch.empty_like(x)), x.flip(-1))


def test_rank_64(device):
    x = numbered(2, *[1] * 62, 8, device=device)
    assert_same_bits(P(x).view(2, 8), taken(x.view(2, 8), P))


def test_meta_tensors(device):
    y = P(torch.empty(8, 3, device="meta").T)
    assert (y.shape, y.is_meta, y.is_contiguous()) == ((3, 8), True, True)


@pytest.mark.filterwarnings("ignore")
def test_tensors_that_are_not_dense_are_refused(device):
    x = numbered(2, 8, device=device)
    quantized = torch.quantize_per_tensor(x, 1.0, 0, torch.qint8)
    for odd in (x.to_sparse(), x.to_sparse_csr(), quantized, torch.nested.nested_tensor([x, x])):
        with pytest.raises(TypeError, match="plain dense"):
            P(odd)
        with pytest.raises(TypeError, match="plain dense"):
            P(x, out=odd)


def test_a_bad_out_is_left_alone(device):
    x = numbered(2, 8, device=device)
    for out, error, message in [
        (x.new_zeros(8).expand(2, 8), ValueError, "overlaps itself"),
        (x.new_zeros(15).as_strided((2, 8), (7, 1)), ValueError, "overlaps itself"),
        (x.new_zeros(8, 2), ValueError, "shape"),
        (x.new_zeros(2, 8, dtype=torch.int32), TypeError, "dtype"),
        (x.new_zeros(2, 8).cpu().numpy(), TypeError, "torch.Tensor"),
    ]:
        with pytest.raises(error, match=message):
            P(x, out=out)
        assert not out.any()
    with pytest.raises(ValueError, match="device"):
        P(x, out=torch.empty(2, 8, device="meta"))


def test_the_gradient_is_exactly_the_inverse(device):
    x = torch.nn.Parameter(torch.randn(2, 8, device=device))
    gradient = torch.tensor([[-0.0, float("nan"), 1e-45, 1, 2, 3, 4, 5]] * 2, device=device)
    P(x).backward(gradient)
    assert torch.equal(bits(x.grad), bits(taken(gradient, P.inverse)))


def test_the_gradient_of_a_sum_and_of_a_gradient(device):
    x = torch.randn(8, 3, dtype=torch.float64, device=device, requires_grad=True)
    assert_same_bits(torch.autograd.grad(P(x, 0).sum(), x)[0], torch.ones_like(x))
    assert torch.autograd.gradgradcheck(lambda x: permute(x, P.indices, 0) ** 2, x)


def test_out_refuses_to_drop_a_gradient(device):
    plain, tracked = (torch.ones(2, 8, device=device, requires_grad=g) for g in (False, True))
    for x, out in [(tracked, plain), (plain, tracked)]:
        with pytest.raises(RuntimeError, match="requires grad"):
            P(x, out=out)
        with torch.no_grad():
            assert P(x, out=out) is out


def test_autograd_notices_an_overwritten_tensor(device):
    weight, saved = (
        torch.ones(2, 8, device=device, requires_grad=True),
        numbered(2, 8, device=device),
    )
    loss = (weight * saved).sum()
    P(saved, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_mode(device):
    with torch.inference_mode():
        x = numbered(2, 8, device=device)
        wanted = taken(x, P)
        assert_same_bits(P(x, out=x), wanted)
    assert_same_bits(P(x), taken(wanted, P))
    with pytest.raises(RuntimeError, match="inference"):
        P(x, out=x)
