"""CPU tensors, whose repeated calls skip most checks."""

import pytest
import torch

from cuperm import IndexMap, Permutation, take, transpose
from cuperm._backends.torch.primitives import LARGE
from tests.helpers import assert_same_bits

ORDER = [3, 0, 4, 1, 5, 2]
CALLS = {
    "permutation": (Permutation(ORDER), lambda x: x[:, ORDER]),
    "inverse": (Permutation(ORDER).inverse, lambda x: x[:, [1, 3, 5, 0, 2, 4]]),
    "map": (IndexMap([5, 5, 0], 6), lambda x: x[:, [5, 5, 0]]),
    "transpose": (transpose, lambda x: x.T.contiguous()),
}
every_call = pytest.mark.parametrize(("ours", "theirs"), CALLS.values(), ids=CALLS)


def random_bits(rows, dtype):
    generator = torch.Generator().manual_seed(rows)
    size = rows, 6 * dtype.itemsize
    return torch.randint(256, size, dtype=torch.uint8, generator=generator).view(dtype)


@every_call
@pytest.mark.parametrize("rows", [1, 999, LARGE])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.int8])
def test_a_repeated_call_keeps_every_bit(ours, theirs, rows, dtype):
    x = random_bits(rows, dtype)
    first, second = ours(x), ours(x)
    integers = getattr(torch, f"int{8 * dtype.itemsize}")
    assert_same_bits(second, theirs(x.view(integers)).view(dtype))
    assert (second.stride(), second.dtype) == (first.stride(), dtype)
    assert_same_bits(first, second)


@every_call
def test_a_known_layout_is_still_checked(ours, theirs):
    ours(torch.ones(4, 6))
    assert_same_bits(ours(torch.ones(4, 6)._neg_view()), theirs(-torch.ones(4, 6)))
    for nbytes in (0, 96, 116):
        (x := torch.ones(5, 6)[1:]).untyped_storage().resize_(nbytes)
        with pytest.raises(ValueError, match="storage is too small"):
            ours(x)
    with pytest.raises(TypeError, match="dense"):
        ours(torch.ones(4, 6).to_sparse())


def test_indices_that_were_first_used_in_inference_mode_serve_outside_it():
    p, x = Permutation([2, 0, 3, 1]), torch.arange(4.0, requires_grad=True)
    with torch.inference_mode():
        p(x)
    p(x).backward(x.detach())
    assert (p(x.detach()).tolist(), x.grad.tolist()) == ([2, 0, 3, 1], [1, 3, 0, 2])


@pytest.mark.parametrize("last", [5, 6])
def test_a_large_take_fills_only_where_it_must(last):
    x = random_bits(LARGE, torch.int16)
    assert_same_bits(take(x, [0, last], 1, pad_index=6), torch.cat([x, 0 * x], 1)[:, [0, last]])
