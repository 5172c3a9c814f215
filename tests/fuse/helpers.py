"""What the tests of `fuse` share."""

import torch
from torch.nn.functional import pad

from cuperm import fuse
from tests.helpers import assert_same_bits


@fuse
def framed(x, width=1):
    """Reflects the edges."""
    return pad(x.flip(-1), (width, width), mode="reflect")


def assert_both_passes(fused, function, x):
    leaf = x.detach().requires_grad_()
    got, wanted = fused(leaf), function(leaf.contiguous())
    assert got.is_contiguous()
    assert_same_bits(got, wanted)
    gradient = torch.randint(1, 4, wanted.shape, device=x.device).to(x.dtype)
    assert torch.equal(*(torch.autograd.grad(y, leaf, gradient)[0] for y in (got, wanted)))
