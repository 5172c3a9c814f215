"""The formats of index tables in device memory, and their NumPy builders."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from cuperm._indices.statistics import FILL
from cuperm._layout import LINE
from cuperm._planning.hardware import round_up

TABLE_PADDING = 32  # as in kernels/lookups.cuh
GATHER_PADDING = 32  # spare entries after `gathers`, since a wide load may start at the row's end
SHORT_LENGTH = 2**16  # a table of up to this many entries is small enough to stay in the caches

Int64s = NDArray[np.int64]
Bytes = NDArray[np.uint8]


class Format(Protocol):
    """The layout in which a kernel family needs its indices."""

    def build(self, indices: Int64s) -> Bytes: ...


def index_type(size: int, fills: bool = False) -> np.dtype[Any]:
    """The dtype of a plain table whose indices are below `size`."""
    width = 2 if size <= (2**15 if fills else 2**16) else 4
    return np.dtype(f"{'i' if fills else 'u'}{width}")


def plain_table(indices: Int64s, dtype: np.dtype[Any]) -> NDArray[Any]:
    """The format for every kernel family that has none of its own; see kernels/lookups.cuh."""
    padding = np.resize(indices[:TABLE_PADDING], TABLE_PADDING)
    return np.concatenate([indices, padding], dtype=dtype, casting="unsafe")


def sorted_by_index(indices: Int64s) -> tuple[Int64s, Int64s]:
    """Stably sorts the indices that are not fills. Returns them and their original positions."""
    positions = np.flatnonzero(indices != FILL)
    return np.divmod(np.sort(indices[positions] << 31 | positions), 2**31)


def sections(**previous_sizes: int) -> dict[str, int]:
    """The byte offsets of the sections of a table, each on a cache line.

    Each keyword names an offset, and gives the size of the section that ends there.
    """
    sizes = (round_up(size, LINE) for size in previous_sizes.values())
    return dict(zip(previous_sizes, accumulate(sizes), strict=True))


def joined(starts: Sequence[int], *sections: NDArray[Any]) -> Bytes:
    """Places a table's sections at these byte offsets in one array. Zeros fill the gaps."""
    table = np.zeros(starts[-1] + sections[-1].nbytes, np.uint8)
    for start, section in zip(starts, sections, strict=True):
        part = table[start : start + section.nbytes]
        part.view(section.dtype).reshape(section.shape)[...] = section
    return table
