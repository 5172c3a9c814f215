"""Every way to call cuperm, beside torch's own."""

from functools import partial

import numpy as np
import pytest
import torch

from cuperm import IndexMap, Permutation, add, copy, permute, take, take_along_axis, transpose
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


MAPS = ["map", "map adjoint", "map sums"]
GIVEN = ["each row", "each row inverse", "take", "take_along_axis"]
SUMS = ["add", "map sums"]
WITH_OUT = ["compiled in", "table", "one-off", "transpose", "copy", "add", *MAPS, *GIVEN]
FUNCTIONS = [*WITH_OUT, "module", "module inverse"]
every_function = pytest.mark.parametrize("function", FUNCTIONS)
every_function_with_out = pytest.mark.parametrize("function", WITH_OUT)


def made(function, shape, device, axis=-1):
    """One public function, set up for arrays of this shape, and the same in torch."""
    if function == "transpose":
        return transpose, lambda x: x.permute(tuple(reversed(range(x.ndim))))
    if function == "copy":
        return copy, torch.clone
    if function == "add":
        return lambda x, out=None: add(x, x, out=out), lambda x: x + x
    order = np.roll(np.random.default_rng(0).permutation(shape[axis]), 1)
    if function in MAPS:
        return _made_map(function, order, axis)
    if function in GIVEN:
        return _made_given(function, shape, axis % len(shape), device)
    ours = {
        "compiled in": lambda: partial(Permutation(order), axis=axis),
        "table": lambda: partial(Permutation(order, specialize=False), axis=axis),
        "one-off": lambda: partial(permute, perm=order, axis=axis),
        "module": lambda: Permute(order, axis).to(device),
        "module inverse": lambda: Permute(np.argsort(order), axis).to(device).inverse,
    }[function]()
    return ours, lambda x: x.index_select(axis, torch.tensor(order, device=x.device))


def _made_given(function, shape, axis, device):
    """Each place of the axis is taken at most twice, so the order of a sum is no matter."""
    has_own = axis and function != "take" and shape[0] * shape[axis] <= 2**25  # or they take GBs
    lead = (shape[0] if has_own else 1, *[1] * (len(shape) - 1))
    given = (*lead[:axis], shape[axis], *lead[axis + 1 :])
    order = torch.tensor(np.random.default_rng(0).random(given).argsort(axis), device=device)
    indices = order if "row" in function else order // 2
    ours = {
        "each row": lambda x, out=None: permute(x, order, axis, out=out, check=False),
        "each row inverse": lambda x, out=None: permute(
            x, undo, axis, out=out, inverse=True, check=False
        ),
        "take": lambda x, out=None: take(x, indices.flatten(), axis, out=out, check=False),
        "take_along_axis": lambda x, out=None: take_along_axis(
            x, indices, axis, out=out, check=False
        ),
    }[function]
    undo = order.argsort(axis)
    return ours, lambda x: x.gather(axis, indices.expand(x.shape))


def _made_map(function, order, axis):
    """It is as long as its axis, so that it can write over its input."""
    n = len(order)
    indices, mask = (order if function == "map adjoint" else order // 2), order % 5 != 2
    m = IndexMap(indices, n, mask=mask)

    def taken(x, places):
        """With zeros for -1."""
        places = torch.tensor(places, device=x.device)
        y = x.index_select(axis, places.clamp(min=0)).movedim(axis, -1)
        return y.masked_fill(places < 0, 0).movedim(-1, axis)

    if function == "map":
        return partial(m, axis=axis), lambda x: taken(x, np.where(mask, indices, -1))
    # Where each number of `order` stands. No more than two are added, so the order is no matter.
    places = np.full(2 * n, -1)
    places[order[mask]] = np.flatnonzero(mask)
    if function == "map adjoint":
        return partial(m.adjoint, axis=axis), lambda x: taken(x, places[:n])
    return partial(m.adjoint, axis=axis), lambda x: taken(x, places[::2]) + taken(x, places[1::2])
