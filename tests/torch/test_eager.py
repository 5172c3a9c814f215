"""torch tensors in eager mode, on the CPU path and on the kernels alike."""

import pytest
import torch

from cuperm import Permutation, permute
from tests.helpers import assert_same_bits, numbered, on_each_path, taken

pytestmark = on_each_path

P = Permutation.random(8, seed=1)


def test_ten_rows_of_36_features(device):
    perm = torch.randperm(36, generator=torch.Generator().manual_seed(10))
    x = torch.randn(10, 36, device=device)
    assert_same_bits(Permutation(perm)(x), x[:, perm])
    assert_same_bits(permute(x, perm.to(device)), x[:, perm])


def test_result_is_contiguous_whatever_the_input(device):
    x = numbered(2, 8, 3, 5, device=device).contiguous(memory_format=torch.channels_last)
    y = P(x, axis=1)
    assert y.is_contiguous()
    assert_same_bits(y, taken(x, P, 1))


def test_meta_tensors(device):
    x = numbered(8, 3, device=device).T
    P(x)  # the same layout, with memory
    y = P(x.to("meta"))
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


def test_the_gradient_of_a_gradient(device):
    x = torch.randn(8, 3, dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: permute(x, P.indices, 0) ** 2, x)


def test_out_refuses_to_drop_a_gradient(device):
    plain, tracked = (torch.ones(2, 8, device=device, requires_grad=g) for g in (False, True))
    for x, out in [(tracked, plain), (plain, tracked)]:
        with pytest.raises(RuntimeError, match="requires grad"):
            P(x, out=out)
        with torch.no_grad():
            assert P(x, out=out) is out


def test_inference_mode(device):
    with torch.inference_mode():
        x = numbered(2, 8, device=device)
        wanted = taken(x, P)
        assert_same_bits(P(x, out=x), wanted)
    assert_same_bits(P(x), taken(wanted, P))
    with pytest.raises(RuntimeError, match="inference"):
        P(x, out=x)
