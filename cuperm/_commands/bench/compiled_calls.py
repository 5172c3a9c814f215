"""Random small functions around one sum or gather, for torch.compile. They follow from a seed."""

from collections.abc import Callable, Iterator
from functools import partial
from random import Random

import torch
from torch import Tensor

from cuperm._commands.bench.operator_calls import Arguments, Call, small_integers
from cuperm._commands.bench.sweeps import random_extent
from cuperm._ops.epilogue import dtype_name

COUNT = 132
LEAST_ELEMENTS, MOST_ELEMENTS, MOST_INDICES = 2**20, 2**28, 2**23
HEADS = 4


def _add_rows(x: Tensor, terms: Tensor, index: Tensor) -> Tensor:
    spread = index[:, None].expand_as(terms)
    return terms.new_zeros(len(x), terms.shape[1]).scatter_add_(0, spread, terms)


def _add_heads(x: Tensor, _: Tensor, w: Tensor, index: Tensor, source: Tensor) -> Tensor:
    terms = x.view(len(x), HEADS, -1)[source] * w[:, :, None]
    return terms.new_zeros(len(x), *terms.shape[1:]).index_add_(0, index, terms)


# Each takes the indexed array, the terms, the weights, the indices and a source.
_BY_ROW: dict[str, Callable[..., Tensor]] = {
    "add-messages": lambda x, v, w, i, s: _add_rows(x, x[s], i),
    "add-weighted": lambda x, v, w, i, s: _add_rows(x, x[s] * w[:, :1], i),
    "add-heads": _add_heads,
    "add-stored": lambda x, v, w, i, s: _add_rows(x, v, i),
    "add-computed": lambda x, v, w, i, s: _add_rows(x, v.relu(), i),
    "add-combine": lambda x, v, w, i, s: x.index_add(0, i, (v * w[:, :1]).to(x.dtype)),
    "take-rows": lambda x, v, w, i, s: x[i],
    "take-computed": lambda x, v, w, i, s: x[i].relu(),
}
_BY_COLUMN: dict[str, Callable[..., Tensor]] = {
    "add-columns": lambda x, v, w, i, s: torch.zeros_like(x).scatter_add_(1, i.expand_as(v), v),
    "take-columns": lambda x, v, w, i, s: x[:, i],
    "take-each-row": lambda x, v, w, i, s: x.gather(1, i),
}
_KINDS = _BY_ROW | _BY_COLUMN


def calls(seed: int, count: int = COUNT) -> Iterator[Call]:
    for number in range(count):
        draw, kind = Random(f"compiled {seed} {number}"), list(_KINDS)[number % len(_KINDS)]
        while not (call := _call(draw, kind)):
            pass
        yield call


def _call(draw: Random, kind: str) -> Call | None:
    dtype = draw.choice([torch.float32, torch.float32, torch.bfloat16])
    elements = random_extent(draw, LEAST_ELEMENTS, MOST_ELEMENTS)
    width = draw.choice([4, 8, 16, 32, 40, 64, 100, 128, 128, 256, 512, 1024, 4096])
    length = elements // width
    if kind in _BY_COLUMN:
        length = random_extent(draw, 64, 2**16)
        width = elements // length
    size = max(2, int(length / 2 ** draw.uniform(-1, 6 if kind in _BY_ROW else 1)))
    ascends = draw.random() < 0.3
    indices = length * (width if kind == "take-each-row" else 1)
    if indices > (4 * MOST_INDICES if kind in _BY_COLUMN else MOST_INDICES):
        return None
    name = f"{kind} {dtype_name(dtype)} {length} x {width} on {size}" + ", ascending" * ascends
    return Call(name, _KINDS[kind], partial(_arguments, kind, dtype, length, width, size, ascends))


def _arguments(
    kind: str, dtype: torch.dtype, length: int, width: int, size: int, ascends: bool, device: str
) -> Arguments:
    shapes = [(n, width) if kind in _BY_ROW else (width, n) for n in (size, length)]
    x, terms = (small_integers(each, dtype, device) for each in shapes)
    shape = (width, length) if kind == "take-each-row" else (length,)
    index, source = (torch.randint(size, each, device=device) for each in (shape, (length,)))
    weights = small_integers((length, HEADS if kind == "add-heads" else 1), torch.float32, device)
    return (x, terms, weights, index.sort().values if ascends else index, source), {}
