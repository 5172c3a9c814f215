"""What the planners for sums with repeats share; see kernels/totals.cuh."""

import numpy as np
from numpy.typing import NDArray

from cuperm._indices.mapping import FILL, LONGEST_LIST
from cuperm._planning.problem import Problem


def total_bytes(problem: Problem) -> int:
    """Of the Totals of one word."""
    return problem.word * (2 if problem.finish.endswith("Float16") else 1)


def levels_of(indices: NDArray[np.int64], size: int) -> list[tuple[NDArray[np.int64], ...]]:
    """For the result and then each level: its lists' lengths, their entries, and their kind."""
    places = np.flatnonzero(indices != FILL)
    entries = np.sort(indices[places] << 31 | places) % 2**31
    counts, of_partials = np.bincount(indices[places], minlength=size), np.zeros(size, np.int64)
    levels: list[tuple[NDArray[np.int64], ...]] = []
    made = 0
    while (is_long := counts > LONGEST_LIST).any():
        pieces = -(-counts[is_long] // LONGEST_LIST)
        lengths = np.full(pieces.sum(), LONGEST_LIST)
        lengths[np.cumsum(pieces) - 1] = (counts[is_long] - 1) % LONGEST_LIST + 1
        is_cut = np.repeat(is_long, counts)
        levels.append((lengths, entries[is_cut], np.full(len(lengths), int(made > 0))))

        counts[is_long], of_partials[is_long] = pieces, 1
        is_partial, kept = np.repeat(is_long, counts), entries[~is_cut]
        entries = made + np.cumsum(is_partial) - 1
        entries[~is_partial] = kept
        made += len(lengths)
    return [(counts, entries, of_partials), *levels]
