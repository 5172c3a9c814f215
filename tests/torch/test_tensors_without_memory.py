"""Tensors whose address means nothing: autograd's zeros, and those of a storage that has shrunk."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.autograd.functional import hvp
from torch.testing import assert_close

from cuperm import IndexMap, Permutation, add, permute
from cuperm.nn import Permute
from tests.helpers import assert_same_bits, on_each_path
from tests.ways import every_function, every_function_with_out, made

pytestmark = on_each_path


def gradient_penalty(loss, x, _):
    (gradient,) = torch.autograd.grad(loss(x := x.clone().requires_grad_()), x, create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), x)


@every_function
@pytest.mark.parametrize("derive", [hvp, gradient_penalty])
def test_a_second_derivative_through_a_slice_of_zeros(device, function, derive):
    x, a = torch.randn(2, 8, 8, device=device)

    def loss(f):
        return lambda t: torch.cat([a, f(t)], 1).abs().sum() + t.pow(3).sum()

    assert_close(*(derive(loss(f), x, a) for f in made(function, x.shape, device)))


@every_function
def test_a_tensor_of_zeros_after_a_real_one(device, function):
    ours, _ = made(function, (8, 8), device)
    ours(torch.ones(8, 16, device=device)[:, 8:])
    zeros = torch._efficientzerotensor(8, 16, device=device)
    for x in (zeros[:, :8], zeros[:, 8:]):
        assert_same_bits(ours(x), torch.zeros(8, 8, device=device))


@every_function
@pytest.mark.parametrize("left", [0, 16, 319])
@pytest.mark.parametrize("rows", [slice(8), slice(2, 10)])
def test_an_input_whose_storage_has_shrunk(device, function, left, rows):
    ours, theirs = made(function, (8, 8), device)
    x = torch.ones(10, 8, device=device)[rows]
    wanted = theirs(x).clone()
    ours(x)
    x.untyped_storage().resize_(left)
    if left > 256 and not rows.start:
        assert_same_bits(ours(x), wanted)
        return
    with pytest.raises(ValueError, match="storage is too small"):
        ours(x)


@every_function_with_out
def test_an_out_whose_storage_is_freed(device, function):
    ours, _ = made(function, (8, 8), device)
    x, out = torch.ones(8, 8, device=device), torch.ones(8, 8, device=device)
    ours(x, out=out)
    out.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"out reaches .* storage is too small"):
        ours(x, out=out)


def test_an_operand_whose_storage_is_freed(device):
    x, b, layer = *(torch.ones(8, device=device) for _ in "xb"), Permute(range(8)).to(device)
    for call, operand in [(lambda: add(x, b), b), (lambda: layer(x), layer.indices)]:
        call()
        operand.untyped_storage().resize_(0)
        with pytest.raises(ValueError, match="storage is too small"):
            call()
    with pytest.raises(ValueError, match="storage is too small"):
        layer(x.requires_grad_())


def freed(x):
    x.untyped_storage().resize_(0)
    return x


class Subclass(torch.Tensor):
    pass


def test_a_freed_out_of_a_watched_call(device):
    p, x = Permutation.reverse(64), torch.ones(8, 64, device=device)
    for given, out in [(x.as_subclass(Subclass), x.clone()), (x, x.clone().as_subclass(Subclass))]:
        with pytest.raises(ValueError, match="out reaches"):
            p(given, out=freed(out))
    with forward_ad.dual_level(), pytest.raises(ValueError, match="out reaches"):
        p(x, out=freed(x.clone()))


def test_freed_indices_and_masks(device):
    indices = freed(torch.arange(64, device=device))
    for call in [
        lambda: Permutation(indices),
        lambda: IndexMap(indices, 64),
        lambda: IndexMap(range(64), 64, mask=freed(torch.ones(64, device=device).bool())),
        lambda: permute(torch.ones(64, device=device), indices),
    ]:
        with pytest.raises(ValueError, match="storage is too small"):
            call()
