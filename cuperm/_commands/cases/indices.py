"""The kinds of indices that a case can name."""

from collections.abc import Sequence
from math import gcd, isqrt, prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuperm import IndexMap, Permutation
from cuperm._indices.statistics import FILL
from cuperm._layout import SECTOR

BLOCK = 128  # the number of neighbours that move together in "blocks"
# A uniform number to this power gives a few frequent indices, or one that is nearly all of them.
SKEWS = {"hubs": 2, "hub": 200}
RAGGED_LENGTH = 1024  # the length to which the sequences of "ragged" are padded


def permutation_of(kind: str, n: int, random: np.random.Generator) -> NDArray[np.int64]:
    if kind.startswith("nearly "):  # two indices away from a pattern
        indices = permutation_of(kind.removeprefix("nearly "), n, random).copy()
        pair = random.choice(n, min(n, 2), replace=False)
        indices[pair] = indices[pair[::-1]]
        return indices
    match kind:
        case "random":
            return random.permutation(n)
        case "roll":
            return Permutation.roll(n, int(random.integers(max(n, 1)))).indices
        case "negation":  # j -> -j modulo n, as in the symmetry of a DFT
            return -np.arange(n) % max(n, 1)
        case "blocks" | "pairs":
            run = BLOCK if kind == "blocks" else 2
            return np.add.outer(random.permutation(n // run) * run, np.arange(run)).ravel()
        case "reverse" | "interleave" | "bit_reversal":
            named: Permutation = getattr(Permutation, kind)(n)
            return named.indices
    raise ValueError(f"no permutation is called {kind!r}")


def index_map_of(
    kind: str, size: int, random: np.random.Generator, specialize: bool = True
) -> IndexMap:
    """Draws a map. Its kind is that of a selection, which the word "masked" may precede."""
    indices = selection_of(kind.removeprefix("masked "), size, random)
    mask = indices != FILL
    if kind.startswith("masked "):
        mask &= random.random(len(indices)) < 0.8
    return IndexMap(indices, size, mask=mask, specialize=specialize)


def as_given(
    positions: NDArray[np.int64],
    size: int,
    dtype: str,
    pad_index: int | None,
    is_wild: bool,
    random: np.random.Generator,
) -> NDArray[Any]:
    """Mixes in negative indices, the pad index and, if it `is_wild`, ones that are out of range."""
    limits, shape = np.iinfo(dtype), positions.shape
    if -size >= limits.min:
        positions = np.where(random.random(shape) < 0.1, positions - size, positions)
    indices = positions.astype(dtype)
    if pad_index is not None:
        indices[random.random(shape) < 0.1] = pad_index
    if is_wild:
        edges = size, -size - 1, 2**32, -(2**32), limits.min, limits.max
        invalid = np.array([n for n in edges if limits.min <= n <= limits.max], dtype)
        replacements = random.choice(invalid, shape)
        indices = np.where(random.random(shape) < 0.05, replacements, indices)
    return indices


def positions_of(indices: NDArray[Any], size: int, pad_index: int | None) -> NDArray[np.int64]:
    """Counts indices from the front, with FILL for the pad index and for one out of range."""
    is_valid = (indices >= -size) & (indices < size) & (indices != pad_index)
    return np.where(is_valid, indices.astype(np.int64) % max(size, 1), FILL)


def needed_bytes(taken: NDArray[np.int64], shape: Sequence[int], axis: int, itemsize: int) -> int:
    """Counts the bytes in those sectors of a contiguous array that the indices touch."""
    run, rows = prod(shape[axis:][1:]) * itemsize, prod(shape[:axis])
    if not (len(taken) and run and rows):
        return 0
    sample = min(rows, SECTOR // gcd(SECTOR, shape[axis] * run))  # after which it repeats
    starts = np.add.outer(np.arange(sample) * shape[axis], np.unique(taken)).ravel() * run
    first, last = starts // SECTOR, (starts + run - 1) // SECTOR
    sectors = (last - first + 1).sum() - np.count_nonzero(first[1:] == last[:-1])
    return int(sectors) * SECTOR * rows // sample


def selection_of(kind: str, size: int, random: np.random.Generator) -> NDArray[np.int64]:
    """Draws indices below `size`. The kind is a name and a count, as in "sorted 100"."""
    name, _, number = kind.partition(" ")
    count = int(number) if number.isdigit() else 0
    match name:
        case _ if not size:
            return np.full(count, FILL)
        case "distinct":
            return random.permutation(size)[:count]
        case "sorted":
            return np.sort(random.permutation(size)[:count])
        case "random":
            return random.integers(size, size=count)
        case "dealt":  # each equally often, as tokens are to experts
            return random.permutation(count) * size // max(count, 1)
        case "skewed":  # half of all indices are the same
            return np.where(
                random.random(count) < 0.5, size // 3, random.integers(size, size=count)
            )
        case "hubs" | "hub":
            ranks: NDArray[np.int64] = (random.random(count) ** SKEWS[name] * size).astype(np.int64)
            return random.permutation(size)[ranks]
        case "ragged":  # where the tokens lie, of sequences whose lengths vary by a factor of 4
            sequence, token = np.divmod(np.arange(size), RAGGED_LENGTH)
            lengths = random.uniform(1, 4, sequence[-1] + 1)
            return np.sort((token / lengths[sequence]).argsort()[:count])
        case "relative":  # the clamped distances between the tokens of a sequence
            tokens = np.arange(isqrt(count))
            distances: NDArray[np.int64] = tokens[:, None] - tokens + size // 2
            return distances.clip(0, size - 1).ravel()
        case "stretched":  # as a nearest-neighbour resampling
            return np.arange(count) * size // max(count, 1)
        case "runs":  # stretches of about 100 neighbours, in any order
            parts = np.split(np.arange(size), np.sort(random.integers(size, size=size // 100)))
            return np.concatenate([parts[at] for at in random.permutation(len(parts))])[:count]
        case "punctured":  # every fourth is dropped
            return np.flatnonzero(np.arange(size) % 4 != 3)
        case "triangle":  # below a square's diagonal
            return np.flatnonzero(np.tri(isqrt(size), k=-1))
        case "tiles":  # of 4 x 4 x 4, over a padded grid such as 21x45x80
            grid = np.arange(size).reshape([int(extent) for extent in number.split("x")])
            padded = np.pad(grid, [(0, -n % 4) for n in grid.shape], constant_values=FILL)
            t, h, w = (n // 4 for n in padded.shape)
            return padded.reshape(t, 4, h, 4, w, 4).transpose(0, 2, 4, 1, 3, 5).ravel()
    raise ValueError(f"no map is called {kind!r}")
