"""The table of `Sparse` in kernels/lookups.cuh: the inverse of a map that reads few positions."""

from dataclasses import dataclass

import numpy as np

from cuperm._planning.hardware import ceil_div
from cuperm._planning.tables import SHORT_LENGTH, Bytes, Int64s, index_type, joined, sorted_by_index


def suits(size: int, length: int) -> bool:
    """Whether the plain inverse would be long, and take over 6 bytes per index of the map."""
    return size > SHORT_LENGTH and size * index_type(length, fills=True).itemsize > 6 * length


@dataclass(frozen=True)
class Sparse:
    """This table is built from the map's own indices, not from their inverse. The sections are:

    groups:  Two u32 for every 32 positions: a bit for each position that the map reads, and the
             number of earlier positions that it reads.
    entries: A u32 for each position that the map reads, which says where its index is in the map.
    """

    size: int

    def build(self, indices: Int64s) -> Bytes:
        targets, entries = sorted_by_index(indices)
        groups = np.zeros((ceil_div(self.size, 32), 2), np.uint32)
        np.add.at(groups[:, 0], targets // 32, (1 << targets % 32).astype(np.uint32))
        groups[1:, 1] = np.cumsum(np.bitwise_count(groups[:-1, 0]), dtype=np.uint32)
        return joined((0, groups.nbytes), groups, entries.astype(np.uint32))
