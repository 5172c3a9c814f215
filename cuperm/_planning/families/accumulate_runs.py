"""Plans and tables for kernels/accumulate_runs.cu. The constants were measured on an H100."""

from dataclasses import dataclass
from math import prod

import numpy as np
from numpy.typing import NDArray

from cuperm._indices.mapping import FILL
from cuperm._layout import SLOT
from cuperm._planning import arguments
from cuperm._planning.families import long_rows
from cuperm._planning.hardware import Gpu, ceil_div, gcd
from cuperm._planning.problem import UNIT_AXIS, Axis, Problem
from cuperm._planning.program import Plan

THREADS = 128
MAX_LENGTH = 2**27  # since an entry also says which word of its slot it adds to


def plan(problem: Problem, gpu: Gpu, *, is_frugal: bool) -> Plan | None:
    """A plan, if the indices suit it, and each selects one narrow word of a contiguous row.

    If `is_frugal`, its table must be no larger than those of the other sums.
    """
    mapping, word, size = problem.mapping, problem.word, problem.permuted.extent
    if not (mapping and mapping.is_in_runs and long_rows.are_contiguous_words(problem)):
        return None
    if word == SLOT or mapping.levels or problem.x_extent >= MAX_LENGTH or size < 4 * SLOT:
        return None
    stacked, *outer = problem.batch or [UNIT_AXIS]
    strides = (axis.y_stride for axis in problem.batch)
    is_ragged = gcd(SLOT, problem.row_bytes, problem.y_phase, *strides) < SLOT
    if is_frugal and (is_ragged or 4 * size > 5 * problem.x_extent):
        return None
    tables = Runs(size, SLOT // word, is_ragged)
    rows = 2 if word > 1 and gpu.has_spare(tables.slots * problem.rows, 2) else 1
    stacked, rows, spread = arguments.spread(stacked, rows, SLOT // gcd(SLOT, stacked.y_stride))
    axes = (Axis(tables.slots, 0, 0), stacked, *outer)
    threads = prod(axis.extent for axis in axes)
    bits = arguments.integer_bits(threads, *problem.spans, (0, tables.others_at))
    fields = [threads, *arguments.axes(axes, bits), *spread, size, tables.others_at]
    return Plan(
        family="accumulate_runs",
        reason="few indices repeat, and most come in runs",
        word=word,
        constants=(problem.finish, f"i{bits}", len(axes), rows, is_ragged),
        grid=(ceil_div(threads, THREADS), 1),
        block=(THREADS, 1),
        shared_bytes=0,
        shape=arguments.packed(bits, [*fields, *problem.spans[0]]),
        tables=tables,
    )


@dataclass(frozen=True)
class Runs:
    """Ragged rows have all of this for each word of a slot at which they may start.

    slots:  four 32-bit fields for each: the place of x at which its run starts, a bit for each word
            that has a term there, and where its other terms start and end
    others: u32 for each, its place in x times the words in a slot, plus its word
    """

    size: int
    pack: int  # words in a slot
    is_ragged: bool

    @property
    def skews(self) -> int:
        return self.pack if self.is_ragged else 1

    @property
    def slots(self) -> int:
        return ceil_div(self.size + self.skews - 1, self.pack)

    @property
    def others_at(self) -> int:
        return SLOT * self.skews * self.slots

    def build(self, indices: NDArray[np.int64]) -> NDArray[np.uint8]:
        places = np.flatnonzero(indices != FILL)
        targets, places = np.divmod(np.sort(indices[places] << 31 | places), 2**31)
        is_early = np.append([True, True], targets[2:] != targets[:-2])[: len(targets)]
        # A slot takes the longest of the runs that reach it.
        runs = np.cumsum(np.diff(indices, prepend=FILL - 2) != 1)
        lengths = np.bincount(runs)[runs[places]]
        slots, others, made = np.zeros((self.skews, self.slots, 4), np.int32), [], 0
        for skew, fields in enumerate(slots):
            slot, word = np.divmod(targets + skew, self.pack)
            best = np.zeros(self.slots, np.int64)
            np.maximum.at(best, slot, lengths << 31 | places - word + self.pack)
            fields[:, 0] = starts = best % 2**31 - self.pack
            is_in_run = is_early & (places - word == starts[slot])
            fields[:, 1] = np.bincount(slot[is_in_run], 1 << word[is_in_run], self.slots)
            counts = np.bincount(slot[~is_in_run], minlength=self.slots)
            fields[:, 3] = made + np.cumsum(counts)
            fields[:, 2], made = fields[:, 3] - counts, fields[-1, 3]
            others.append((places * self.pack + word)[~is_in_run])
        entries = np.concatenate(others).astype(np.uint32)
        return long_rows.joined((0, self.others_at), slots, entries)
