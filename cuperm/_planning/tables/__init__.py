"""The formats of index tables in device memory, and their NumPy builders."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from cuperm._layout import LINE
from cuperm._planning.hardware import round_up

TABLE_PADDING = 32  # as in kernels/lookups.cuh


class Format(Protocol):
    """A family's own way to hold the indices."""

    def build(self, indices: NDArray[np.int64]) -> NDArray[np.uint8]: ...


def index_type(size: int, fills: bool = False) -> np.dtype[Any]:
    """Of a plain table whose indices are below `size`."""
    width = 2 if size <= (2**15 if fills else 2**16) else 4
    return np.dtype(f"{'i' if fills else 'u'}{width}")


def plain_table(indices: NDArray[np.int64], dtype: np.dtype[Any]) -> NDArray[Any]:
    """The format of every family that has none of its own."""
    padding = np.resize(indices[:TABLE_PADDING], TABLE_PADDING)
    return np.concatenate([indices, padding], dtype=dtype, casting="unsafe")


SHORT_LENGTH = 2**16  # up to here, a table is small enough to stay in the caches
TAKES_PADDING = 32  # entries, since a wide load may start at the row's end


def sections(**previous_sizes: int) -> dict[str, int]:
    """The byte offsets of the sections of a table, each on a cache line.

    Each keyword names an offset, and gives the size of the section that ends there.
    """
    sizes = (round_up(size, LINE) for size in previous_sizes.values())
    return dict(zip(previous_sizes, accumulate(sizes), strict=True))


def joined(starts: Sequence[int], *sections: NDArray[Any]) -> NDArray[np.uint8]:
    """A table's sections in one block of memory. Zeros fill the gaps."""
    table = np.zeros(starts[-1] + sections[-1].nbytes, np.uint8)
    for start, section in zip(starts, sections, strict=True):
        place = table[start : start + section.nbytes]
        place.view(section.dtype).reshape(section.shape)[...] = section
    return table
