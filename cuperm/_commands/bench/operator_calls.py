"""Random calls of the torch operators that `accelerate` replaces, which follow from a seed."""

from collections.abc import Callable, Iterator, Sequence
from math import prod
from random import Random
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cuperm._commands.bench.sweeps import random_extent, spelled
from cuperm._ops.epilogue import dtype_name

COUNT = 420
LEAST_ELEMENTS, MOST_ELEMENTS, MOST_INDICES = 2**18, 2**27, 2**23

aten = torch.ops.aten
Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_DTYPES = [*[torch.float32, torch.bfloat16] * 5, torch.float16, torch.int64, torch.uint8]
_COPIES = ["clone"] * 4 + ["flip", "roll"]
_TAKES = ["index_select", "index", "gather", "gather"]
_SUMS = ["index_add_", "scatter_add_", "scatter_add_", "index_put_ accumulate", "embedding"]
_OTHERS = ["index_copy_", "index_put_", "scatter_", "scatter_reduce_ amax", "scatter_reduce_ mean"]
_KINDS = [*_COPIES, *_TAKES, *_SUMS, *_OTHERS]


class Call(NamedTuple):
    name: str  # It begins with the operator.
    operator: Any
    arguments: Callable[[str], Arguments]  # made on a device. Sums of the values are exact.
    is_deterministic: bool = False


def calls(seed: int, count: int = COUNT) -> Iterator[Call]:
    for number in range(count):
        draw, kind = Random(f"operators {seed} {number}"), _KINDS[number % len(_KINDS)]
        has_floats = kind in _SUMS or "reduce" in kind
        dtype = draw.choice(_DTYPES[:-2] if has_floats else _DTYPES)
        while not (call := (_copy if kind in _COPIES else _indexing)(draw, kind, dtype)):
            pass
        yield call


def small_integers(shape: Sequence[int], dtype: torch.dtype, device: str) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device).random_(0, 4)


def _copy(draw: Random, kind: str, dtype: torch.dtype) -> Call | None:
    rank = draw.choice([2, 3, 3, 4, 4, 4, 5, 6])
    elements = random_extent(draw, 2**19, MOST_ELEMENTS)
    usual = [2, 3, 4, 7, 8, 12, 14, 16, 32, 49, 56, 64, 64, 96, 128, 128, 256, 512, 768, 1024, 4096]
    shape = [
        draw.choice(usual) if draw.random() < 0.7 else random_extent(draw, 2, 3000)
        for _ in range(rank - 1)
    ]
    if prod(shape) > elements // 2:
        return None
    shape.insert(0 if draw.random() < 0.7 else draw.randrange(rank), elements // prod(shape))
    axes, view = list(range(rank)), draw.choice(["permuted"] * 5 + ["sliced", "expanded"])
    if kind != "clone" and draw.random() < 0.85:
        view = "dense"
    if view == "permuted":
        moved = axes[draw.randrange(2) : rank - (draw.random() < 0.4)]
        if moved:
            axes[moved[0] : moved[-1] + 1] = draw.sample(moved, len(moved))
        if axes == sorted(axes):
            return None
    axis, spare = draw.randrange(1, rank), draw.choice([1, 2, 3])
    dims = sorted(draw.sample(range(rank), draw.choice([1, 1, 2])))
    shifts = [draw.choice([1, -3, shape[d] // 2]) for d in dims]

    def arguments(device: str) -> Arguments:
        extents = {"sliced": shape[axis] * spare + (spare == 1), "expanded": 1}
        extent = extents.get(view, shape[axis])
        x = small_integers([*shape[:axis], extent, *shape[axis + 1 :]], dtype, device)
        x = x.narrow(axis, 0, min(extent, shape[axis])).expand(shape).permute(axes)
        if kind == "clone":
            return (x,), {"memory_format": torch.contiguous_format}
        return ((x, dims) if kind == "flip" else (x, shifts, dims)), {}

    how = spelled(axes) if view == "permuted" else "" if view == "dense" else str(axis)
    name = f"{kind} {spelled(shape)} {dtype_name(dtype)} {view} {how.replace('x', ',')}".strip()
    name += f", dims {dims}" * (kind != "clone")
    return Call(name, getattr(aten, kind).default, arguments)


def _indexing(draw: Random, kind: str, dtype: torch.dtype) -> Call | None:
    """The terms are `outer` x `count` x `width`, and the indexed array has `size` for `count`."""
    is_along, is_last = "gather" in kind or "scatter" in kind, kind in _OTHERS[:3]
    elements = random_extent(draw, LEAST_ELEMENTS, MOST_ELEMENTS)
    is_batched = kind != "embedding" and draw.random() < (0.5 if is_along else 0.3)
    is_narrow = draw.random() < (0.65 if is_batched else 0.1)
    width = 1 if is_narrow else random_extent(draw, 2, 4096)
    if not is_narrow and draw.random() < 0.5:
        width = 2 ** width.bit_length()
    count = random_extent(draw, 16, 100_000) if is_batched else elements // width
    outer = elements // width // count if is_batched and count else 1
    terms_each = draw.uniform(0.05, 1) if is_last else 0.05 * 20_000 ** draw.random() ** 1.5
    size = round(count / terms_each)
    is_own = is_along and is_batched and draw.random() < 0.6  # each row has its own indices
    indices = count * (outer if is_own else 1)
    if min(outer + (not is_batched), count, size) < 2 or outer * size * width > 2 * MOST_ELEMENTS:
        return None
    if indices > (4 * MOST_INDICES if is_own else MOST_INDICES):
        return None
    skew = draw.choice(["random", "random", "sorted"] + ["skewed"] * (not is_last))
    includes_self = draw.random() < 0.5
    is_deterministic = kind in (*_SUMS, *_OTHERS[:3]) and elements < 2**25 and draw.random() < 0.15

    def arguments(device: str) -> Arguments:
        rows, axis = outer if is_own else 1, int(is_batched)
        shape = [*[outer] * is_batched, count, *[width] * (width > 1 or kind == "embedding")]
        x = small_integers([*shape[:axis], size, *shape[axis + 1 :]], dtype, device)
        if is_last:  # Where indices repeat, torch leaves the winner undefined.
            index = torch.rand(rows, size, device=device).argsort()[:, :count].contiguous()
        else:
            chance = torch.rand(rows, count, device=device, dtype=torch.float64)
            index = (size * chance ** (2 if skew == "skewed" else 1)).long()
        index = index.sort().values if skew == "sorted" else index
        index = index if is_batched else index[0]
        index = index.view(*index.shape, *[1] * (len(shape) - index.ndim))
        index = index.expand(shape) if is_along else index.flatten()
        where = [[*[None] * axis, index]] if kind.startswith("index_put") else [axis, index]
        if kind in _TAKES:
            return (x, [*[None] * axis, index]) if kind == "index" else (x, *where), {}
        values = small_integers(shape, dtype, device)
        if kind == "embedding":
            return (values, index, size, -1, False), {}
        if "reduce" in kind:
            return (x, *where, values, kind.split()[1]), {"include_self": includes_self}
        return (x, *where, values, *[True] * ("accumulate" in kind)), {}

    name = f"{kind} {spelled([outer, count, width])} {dtype_name(dtype)} of {size}, {skew}"
    name += ", per row" * is_own + ", deterministic" * is_deterministic
    name += ", without self" * ("reduce" in kind and not includes_self)
    operator = "embedding_dense_backward" if kind == "embedding" else kind.split()[0]
    return Call(name, getattr(aten, operator), arguments, is_deterministic)
