"""The segments (CSR) of a sum with static indices, and the table of kernels/segment_sum.cu.

kernels/accumulator.cuh describes segments and their levels.
"""

from dataclasses import dataclass

import numpy as np

from cuperm._indices.statistics import MAX_SEGMENT
from cuperm._planning.hardware import round_up
from cuperm._planning.problem import Problem
from cuperm._planning.tables import Bytes, Int64s, joined, sorted_by_index


def levels_of(indices: Int64s, size: int) -> list[tuple[Int64s, ...]]:
    """The segments of the output, and then those of each level of partial sums.

    Each is three arrays: the lengths, the entries, and whether each segment adds partial sums.
    """
    targets, entries = sorted_by_index(indices)
    counts, of_partials = np.bincount(targets, minlength=size), np.zeros(size, np.int64)
    levels: list[tuple[Int64s, ...]] = []
    done = 0
    while (is_long := counts > MAX_SEGMENT).any():
        pieces = -(-counts[is_long] // MAX_SEGMENT)
        lengths = np.full(pieces.sum(), MAX_SEGMENT)
        lengths[np.cumsum(pieces) - 1] = (counts[is_long] - 1) % MAX_SEGMENT + 1
        is_cut = np.repeat(is_long, counts)
        levels.append((lengths, entries[is_cut], np.full(len(lengths), int(done > 0))))

        counts[is_long], of_partials[is_long] = pieces, 1
        is_partial, kept = np.repeat(is_long, counts), entries[~is_cut]
        entries = done + np.cumsum(is_partial) - 1
        entries[~is_partial] = kept
        done += len(lengths)
    return [(counts, entries, of_partials), *levels]


OF_PARTIALS = 2**31  # as in the kernel


@dataclass(frozen=True)
class Segments:
    """One segment for each position of the output, and then one for each partial sum.

    starts: A u32 for each segment and one more, which is its first unit. 2^31 is added to it if the
            segment adds partial sums.
    units:  The entries, which are positions in x in ascending order, or numbers of partial sums.

    A unit is one 32-bit entry, or four 16-bit entries. Unused trailing entries are 0xffff.
    """

    size: int  # positions in the output
    length: int  # positions in x
    partials: int

    @classmethod
    def of(cls, problem: Problem) -> "Segments":
        assert problem.stats
        return cls(problem.permuted.extent, problem.x_extent, sum(problem.stats.levels))

    @property
    def entry_bits(self) -> int:
        return 16 if self.length < 2**16 else 32

    @property
    def units_at(self) -> int:
        return round_up(4 * (self.size + self.partials + 1), 8)

    def build(self, indices: Int64s) -> Bytes:
        levels = zip(*levels_of(indices, self.size), strict=True)
        counts, entries, of_partials = map(np.concatenate, levels)
        unit = 4 if self.entry_bits == 16 else 1
        starts = np.append(0, np.cumsum(-(-counts // unit)))
        padding_before = unit * starts[:-1] - (np.cumsum(counts) - counts)
        units = np.full(unit * starts[-1], 2**self.entry_bits - 1, f"u{self.entry_bits // 8}")
        units[np.repeat(padding_before, counts) + np.arange(len(entries))] = entries
        starts[:-1] += OF_PARTIALS * of_partials
        return joined((0, self.units_at), starts.astype(np.uint32), units)
