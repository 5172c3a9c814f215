"""The arithmetic of a scatter in NumPy, bit for bit as docs/api.md defines it.

It shares no code with the CPU path. Terms are the rows of a matrix, sorted by their position, and
`counts` has the number of terms for each position that receives any.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

CHUNK = 32

Array = NDArray[Any]


def widened(words: Array, dtype: str) -> Array:
    """Converts opaque words to numbers of the accumulator's type."""
    if dtype == "bfloat16":
        return (words.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return words.view(dtype).astype(np.float32 if dtype == "float16" else dtype)


def rounded(numbers: Array, dtype: str) -> Array:
    """Converts numbers, none of which is a NaN, to opaque words. Ties round to even."""
    if dtype == "bfloat16":
        bits = numbers.astype(np.float32).view(np.uint32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16).view("V2")
    with np.errstate(over="ignore"):
        return numbers.astype(dtype).view(f"V{np.dtype(dtype).itemsize}")


def sums(terms: Array, counts: Array) -> Array:
    """Adds each chunk of terms in order, from +0, and then the chunks' sums in the same way."""
    while True:
        ranks = np.arange(len(terms)) - np.repeat(counts.cumsum() - counts, counts)
        firsts = np.flatnonzero(ranks % CHUNK == 0)
        lengths = np.diff(firsts, append=len(terms))
        totals = np.zeros((len(firsts), terms.shape[1]), terms.dtype)
        for rank in range(lengths.max(initial=0)):
            chunks = np.flatnonzero(lengths > rank)
            totals[chunks] += terms[firsts[chunks] + rank]
        if len(totals) == len(counts):
            return totals
        terms, counts = totals, -(-counts // CHUNK)


def extremes(terms: Array, counts: Array, reduce: str) -> Array:
    """Finds each position's "max" or "min", with +0.0 above -0.0. No term may be a NaN."""
    best = np.maximum if reduce == "max" else np.minimum
    starts = counts.cumsum() - counts
    if terms.dtype.kind != "f":
        return np.asarray(best.reduceat(terms, starts))
    keys = _in_order(terms.view(f"i{terms.itemsize}"))
    return _in_order(best.reduceat(keys, starts)).view(terms.dtype)


def _in_order(bits: Array) -> Array:
    """Makes the bits of floats compare as integers do. It is its own inverse."""
    return np.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)
