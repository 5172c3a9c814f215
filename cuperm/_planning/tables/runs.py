"""The table of kernels/segment_sum_runs.cu."""

from dataclasses import dataclass

import numpy as np

from cuperm._indices.statistics import FILL
from cuperm._layout import VECTOR_BYTES
from cuperm._planning.hardware import ceil_div
from cuperm._planning.tables import Bytes, Int64s, joined, sorted_by_index


@dataclass(frozen=True)
class Runs:
    """Describes each 16-byte vector of a row of y. The sections are:

    records: Four 32-bit fields for each vector: the position in x at which its run starts, a bit
             for each word that has a term in that run, and the start and end of its other terms.
    others:  A u32 for each other term: its position in x times the words per vector, plus the word
             that it is added to.

    If rows are unaligned, all of this is repeated for each misalignment that a row may have.
    """

    size: int
    vector: int  # words per vector
    is_unaligned: bool

    @property
    def misalignments(self) -> int:
        return self.vector if self.is_unaligned else 1

    @property
    def vectors(self) -> int:
        return ceil_div(self.size + self.misalignments - 1, self.vector)

    @property
    def others_at(self) -> int:
        return VECTOR_BYTES * self.misalignments * self.vectors

    def build(self, indices: Int64s) -> Bytes:
        targets, positions = sorted_by_index(indices)
        is_early = np.append([True, True], targets[2:] != targets[:-2])[: len(targets)]
        # Each vector uses the longest of the runs that reach it.
        runs = np.cumsum(np.diff(indices, prepend=FILL - 2) != 1)
        lengths = np.bincount(runs)[runs[positions]]
        records, others, done = np.zeros((self.misalignments, self.vectors, 4), np.int32), [], 0
        for misalignment, fields in enumerate(records):
            in_row, word = np.divmod(targets + misalignment, self.vector)
            best = np.zeros(self.vectors, np.int64)
            np.maximum.at(best, in_row, lengths << 31 | positions - word + self.vector)
            fields[:, 0] = starts = best % 2**31 - self.vector
            is_in_run = is_early & (positions - word == starts[in_row])
            fields[:, 1] = np.bincount(in_row[is_in_run], 1 << word[is_in_run], self.vectors)
            counts = np.bincount(in_row[~is_in_run], minlength=self.vectors)
            fields[:, 3] = done + np.cumsum(counts)
            fields[:, 2], done = fields[:, 3] - counts, fields[-1, 3]
            others.append((positions * self.vector + word)[~is_in_run])
        entries = np.concatenate(others).astype(np.uint32)
        return joined((0, self.others_at), records, entries)
