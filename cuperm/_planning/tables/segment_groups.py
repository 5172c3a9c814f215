"""The table of kernels/segment_sum_rows.cu."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cuperm._indices.statistics import MAX_SEGMENT
from cuperm._layout import VECTOR_BYTES
from cuperm._planning.tables import Bytes, Int64s, index_type, joined, segments

ENTRIES, HEADER = MAX_SEGMENT, 8  # as in the kernel


@dataclass(frozen=True)
class SegmentGroups:
    """The segments of segments.py, packed into groups of 32 entries.

    The groups are ordered by phase: the short segments, then each level of partial sums, and then
    the segments that add those. An empty segment takes up one entry. The sections are:

    header: A u32 for each phase and one more, which is its first group. The eighth u32 is the
            number of groups.
    planes: The first 16 bytes of entries of every group, then the next 16 bytes, and so on.
    flags:  Four u32 for each group: a bit for each entry that is a term, a bit for each entry that
            ends a segment, the number of its first segment, and padding.
    """

    size: int  # positions in the output
    length: int  # positions in x

    def build(self, indices: Int64s) -> Bytes:
        (counts, entries, of_partials), *levels = segments.levels_of(indices, self.size)
        is_long = of_partials > 0
        is_partial = np.repeat(is_long, counts)
        phases, done = [_grouped(np.arange(self.size), counts * ~is_long, entries[~is_partial])], 0
        for lengths, terms, _ in levels:
            phases.append(_grouped(done + np.arange(len(lengths)), lengths, terms))
            done += len(lengths)
        if levels:
            phases.append(_grouped(np.flatnonzero(is_long), counts[is_long], entries[is_partial]))
        groups, flags = map(np.concatenate, zip(*phases, strict=True))
        header = np.full(HEADER, len(groups), np.uint32)
        header[: len(phases)] = np.cumsum([0, *(len(each) for each, _ in phases[:-1])])
        narrow = groups.astype(index_type(self.length))
        planes = narrow.reshape(len(groups), -1, VECTOR_BYTES // narrow.itemsize).swapaxes(0, 1)
        return joined((0, header.nbytes, header.nbytes + planes.nbytes), header, planes, flags)


def _grouped(numbers: Int64s, counts: Int64s, entries: Int64s) -> tuple[Int64s, NDArray[np.uint32]]:
    """Packs as many consecutive segments as fit into each group. Returns entries and flags."""
    costs, order = np.maximum(counts, 1), np.arange(len(counts))
    ends = np.cumsum(costs)
    fitting = np.searchsorted(ends, ends - costs + ENTRIES, "right")
    neighbours = np.searchsorted(numbers - order, numbers - order, "right")
    taken = np.minimum(fitting, neighbours) - order
    taken -= (taken % 4 == 0) & (taken > 4)  # avoids bank conflicts among a warp's totals
    firsts, steps = [0], taken.tolist()
    while (following := firsts[-1] + steps[firsts[-1]]) < len(counts):
        firsts.append(following)

    group_of = np.searchsorted(firsts, order, "right") - 1
    starts = group_of * ENTRIES + (ends - costs) - (ends - costs)[firsts][group_of]
    positions = np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(len(entries))
    groups = np.zeros(len(firsts) * ENTRIES, np.int64)
    bits = np.zeros((2, len(groups)), bool)
    groups[positions], bits[0, positions], bits[1, starts + costs - 1] = entries, True, True
    terms, segment_ends = np.packbits(bits, axis=1, bitorder="little").view("<u4")
    flags = np.stack([terms, segment_ends, numbers[firsts], np.zeros_like(terms)], axis=1)
    return groups.reshape(-1, ENTRIES), flags.astype(np.uint32)
