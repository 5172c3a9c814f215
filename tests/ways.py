"""Every way to spell one reordering of a tensor's last axis, beside torch's own."""

import pytest
import torch

from cuperm import Permutation, permute
from cuperm.nn import Permute

ORDER = [3, 0, 4, 1, 5, 2]
UNDO = [1, 3, 5, 0, 2, 4]


def reference(x):
    return x[..., ORDER]


def spelled(way, device):
    p, undo = Permutation(ORDER), Permutation(UNDO, specialize=False)
    indices, layer = torch.tensor(ORDER, device=device), Permute(UNDO).to(device)
    return {
        "call": p,
        "inverse": lambda x: undo.inverse(x),
        "function": lambda x: permute(x, p, x.ndim - 1),
        "list": lambda x: permute(x, ORDER),
        "tensor": lambda x: permute(x, indices),
        "module": Permute(ORDER).to(device),
        "module inverse": layer.inverse,
    }[way]


every_way = pytest.mark.parametrize(
    "way", ["call", "inverse", "function", "list", "tensor", "module", "module inverse"]
)
