"""Every way to call cuperm, as a case, beside a reference that uses torch alone."""

import numpy as np
import pytest
import torch

import cuperm
from cuperm import IndexMap, Permutation, add, copy, permute, transpose
from cuperm._commands.cases import DeviceIndexCase, IndexMapCase, PermutationCase
from cuperm.nn import Permute

ORDER = [3, 0, 4, 1, 5, 2]
UNDO = [1, 3, 5, 0, 2, 4]


def reference(x):
    return x[..., ORDER]


def spelled(way, device):
    """Returns one of the ways to write `reference`."""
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

# Each name's `function` in a PermutationCase, or in a DeviceIndexCase
_STATIC = {
    "compiled in": "Permutation",
    "table": "Permutation",
    "one-off": "permute",
    "module": "Permute.forward",
    "module inverse": "Permute.inverse",
}
_ON_DEVICE = {
    "each row": "permute",
    "each row inverse": "inverse",
    "take": "take",
    "take_along_axis": "take_along_axis",
}
# These need no case, since tests call them on arrays of any shape and rank.
_WITHOUT_INDICES = {
    "transpose": (transpose, lambda x: x.permute(tuple(reversed(range(x.ndim))))),
    "copy": (copy, torch.clone),
    "add": (lambda x, out=None: add(x, x, out=out), lambda x: x + x),
}

MAPS = ["map", "map adjoint", "map sums"]
SCATTERS = ["scatter", "scatter last", "scatter by Indices", "scatter_along_axis"]
DEVICE_INDEXED = [*_ON_DEVICE, "scatter_along_axis"]  # These are set up for one rank.
SUMS = ["add", "map sums", *(name for name in SCATTERS if name != "scatter last")]
FUNCTIONS = [*_STATIC, *_WITHOUT_INDICES, *MAPS, *_ON_DEVICE, *SCATTERS]
every_function = pytest.mark.parametrize("function", FUNCTIONS)
every_function_with_out = pytest.mark.parametrize(
    "function", [name for name in FUNCTIONS if "module" not in name]
)


def made(function, shape, device, axis=-1):
    """Returns a function of cuperm that is set up for this shape, and the same in torch.

    Every result has the input's shape, so it can overwrite the input. No element is taken more
    than twice, so the order of a sum does not matter.
    """
    if function in _WITHOUT_INDICES:
        return _WITHOUT_INDICES[function]
    if function in _ON_DEVICE:
        return _device_indexed(function, shape, device, axis % len(shape))
    if function in SCATTERS:
        return _scattered(function, shape, device, axis)
    order = np.roll(np.random.default_rng(0).permutation(shape[axis]), 1)
    if function in MAPS:
        return _mapped(function, shape, device, axis, order)
    p = Permutation(order, specialize=function == "compiled in")
    case = PermutationCase(shape, "float32", axis, p, function=_STATIC[function])
    return case.call(device), lambda x: x.index_select(axis, torch.tensor(order, device=x.device))


def _order(shape, device, axis, is_per_row):
    index_shape = [1] * len(shape)
    if is_per_row and shape[0] * shape[axis] <= 2**25:  # More would take gigabytes.
        index_shape[0] = shape[0]
    index_shape[axis] = shape[axis]
    return torch.tensor(np.random.default_rng(0).random(index_shape).argsort(axis), device=device)


def _device_indexed(function, shape, device, axis):
    order = _order(shape, device, axis, is_per_row=function != "take")
    sources = order if "row" in function else order // 2
    special = {"each row inverse": order.argsort(axis), "take": sources.flatten()}
    indices = special.get(function, sources)
    call = DeviceIndexCase(shape, "float32", axis, _ON_DEVICE[function], indices.shape).call(device)
    return (
        lambda x, out=None: call(x, indices, out=out),
        lambda x: x.gather(axis, sources.expand(x.shape)),
    )


def _scattered(function, shape, device, axis):
    n, is_along = shape[axis], function == "scatter_along_axis"
    order = _order(shape, device, axis, is_along)
    indices = order // 2 if is_along else order.flatten() // 2
    options = {"size": n, "reduce": "last" if "last" in function else "sum", "check": False}
    if function == "scatter by Indices":  # Listing the terms backwards changes no sum of two.
        options["source"] = cuperm.Indices(torch.arange(n, device=device).flip(0), n)
        indices = cuperm.Indices(indices.flip(0), n)
    scatter = cuperm.scatter_along_axis if is_along else cuperm.scatter

    where = torch.cat([order.argsort(axis), torch.full_like(order, -1)], axis).movedim(axis, 0)
    first, second = (where[start::2].movedim(0, axis) for start in (0, 1))

    def taken(x, positions):
        return x.gather(axis, positions.clamp(min=0).expand(x.shape)).masked_fill(positions < 0, 0)

    def theirs(x):
        if function == "scatter last":
            return taken(x, first.maximum(second))
        return taken(x, first) + taken(x, second)

    return lambda x, out=None: scatter(x, indices, axis, out=out, **options), theirs


def _mapped(function, shape, device, axis, order):
    n, mask = len(order), order % 5 != 2
    indices = order if function == "map adjoint" else order // 2
    m = IndexMap(indices, n, mask=mask)
    ours = IndexMapCase(shape, "float32", axis, m, adjoint=function != "map").call(device)

    def taken(x, positions):
        """Gives zeros where a position is -1."""
        positions = torch.tensor(positions, device=x.device)
        y = x.index_select(axis, positions.clamp(min=0)).movedim(axis, -1)
        return y.masked_fill(positions < 0, 0).movedim(-1, axis)

    if function == "map":
        return ours, lambda x: taken(x, np.where(mask, indices, -1))
    where = np.full(2 * n, -1)  # the position of each number in `order`
    where[order[mask]] = np.flatnonzero(mask)
    if function == "map adjoint":
        return ours, lambda x: taken(x, where[:n])
    return ours, lambda x: taken(x, where[::2]) + taken(x, where[1::2])
