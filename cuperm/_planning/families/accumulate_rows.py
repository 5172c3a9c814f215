"""Plans and tables for kernels/accumulate_rows.cu. The constants were measured on an H100."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from cuperm._indices.mapping import LONGEST_LIST
from cuperm._layout import SLOT
from cuperm._planning import arguments
from cuperm._planning.families import lists, staging
from cuperm._planning.families.long_rows import joined
from cuperm._planning.hardware import (
    MAX_THREADS,
    RESERVED_BYTES,
    WARP,
    Gpu,
    ceil_div,
    gcd,
    round_up,
)
from cuperm._planning.problem import Problem
from cuperm._planning.program import Plan, index_type

Numbers = NDArray[np.int64]

HAND, HEADER = LONGEST_LIST, 8  # as in the kernel
FILLED = 27  # entries of a hand that are used, as a rule
TILE_BYTES = 16384  # of x and y together, unless one row is longer


def plan(problem: Problem, gpu: Gpu, segments: tuple[int, int] = (1, 0)) -> Plan | None:
    """A plan, unless a row is scattered or too long for shared memory.

    A row of x may lie in so many aligned segments, this far apart.
    """
    if not staging.suits(problem, gpu):
        return None
    segment_bytes, is_segmented = problem.x_row_bytes // segments[0], segments[0] > 1
    strides = (axis.x_stride for axis in problem.batch)
    if is_segmented and gcd(SLOT, problem.x_phase, segment_bytes, segments[1], *strides) < SLOT:
        return None
    # A hand of wide words would outgrow the registers, and they are no quicker on the chip.
    problem = replace(problem, widest=8 if "64" in problem.finish else 4)
    assert problem.mapping
    word, row_bytes, levels = problem.word, problem.row_bytes, problem.mapping.levels
    hands, stacked = Hands(problem.permuted.extent, problem.x_extent), staging.stacked(problem)
    slice_words = problem.slice_bytes // word
    partial_words = sum(levels) * slice_words
    partial_bytes = partial_words * lists.total_bytes(problem)
    tile_bytes = 2 * TILE_BYTES if word == 1 else TILE_BYTES
    rows = max(1, tile_bytes // (staging.pitch(problem) + row_bytes + partial_bytes))
    rows = staging.at_most(problem, rows)
    if rows >= (band := SLOT // gcd(SLOT, row_bytes)):  # so that every tile starts on a slot of y
        rows -= rows % band
    steps = (
        [rows * stacked.y_stride]
        if stacked.y_stride == row_bytes
        else [stacked.y_stride, row_bytes]
    )
    pack_bytes = gcd(SLOT, problem.y_phase, *steps, *(axis.y_stride for axis in problem.batch[1:]))

    empty_lists = hands.size - problem.mapping.used
    tasks = rows * slice_words * ceil_div(hands.length + empty_lists, FILLED)
    turns = max(2 if word < 4 and rows > 1 else 1, ceil_div(tasks, MAX_THREADS))  # for a thread
    threads = max(2 * WARP, round_up(ceil_div(tasks, turns), WARP))
    staged = staging.Staging(problem, rows, (threads, 1))
    partials_at = staged.shared_bytes + round_up(rows * row_bytes, SLOT)
    fields = [*arguments.divisor(row_bytes // word, 32), staged.shared_bytes, partials_at]
    shared_bytes = partials_at + rows * partial_bytes
    on_each = min(MAX_THREADS // threads, gpu.shared_bytes // (shared_bytes + RESERVED_BYTES))
    ahead = gpu.multiprocessors * max(1, on_each) if rows == 1 and not is_segmented else 0
    planned = Plan(
        family="accumulate_rows",
        reason=f"indices repeat, and {staged.reason}",
        word=word,
        constants=(
            *(problem.finish, f"u{8 * index_type(hands.length).itemsize}", len(levels)),
            *(len(staged.tiles), pack_bytes // word, slice_words > 1),
            *[True] * is_segmented,
        ),
        grid=(staged.blocks, 1),
        block=staged.block,
        shared_bytes=shared_bytes,
        shape=staged.packed()
        + arguments.packed(64, [segments[1]])
        + arguments.packed(
            32,
            [*fields, partial_words, ahead, *arguments.divisor(max(1, segment_bytes // SLOT), 32)],
        ),
        tables=hands,
    )
    return planned if staging.fits(planned, gpu) else None


@dataclass(frozen=True)
class Hands:
    """The lists of lists.py, in phases: the short ones, each level of partial sums, and then the
    lists that add those. An empty list takes one entry. The sections are:

    header: u32 for each phase and one more, its first hand; the eighth is the number of hands
    planes: 16 bytes for each hand, of its entries; and so on until all 32 are given
    marks:  for each hand, a bit for each entry that is a term, one for each that ends a list, the
            number of its first list, and padding, as four u32
    """

    size: int  # places of the result
    length: int  # places of x

    def build(self, indices: Numbers) -> NDArray[np.uint8]:
        (counts, entries, of_partials), *levels = lists.levels_of(indices, self.size)
        is_long = of_partials > 0
        is_partial = np.repeat(is_long, counts)
        phases, made = [_dealt(np.arange(self.size), counts * ~is_long, entries[~is_partial])], 0
        for lengths, terms, _ in levels:
            phases.append(_dealt(made + np.arange(len(lengths)), lengths, terms))
            made += len(lengths)
        if levels:
            phases.append(_dealt(np.flatnonzero(is_long), counts[is_long], entries[is_partial]))
        hands, marks = map(np.concatenate, zip(*phases, strict=True))
        header = np.full(HEADER, len(hands), np.uint32)
        header[: len(phases)] = np.cumsum([0, *(len(each) for each, _ in phases[:-1])])
        narrow = hands.astype(index_type(self.length))
        planes = narrow.reshape(len(hands), -1, SLOT // narrow.itemsize).swapaxes(0, 1)
        return joined((0, header.nbytes, header.nbytes + planes.nbytes), header, planes, marks)


def _dealt(
    numbers: Numbers, counts: Numbers, entries: Numbers
) -> tuple[Numbers, NDArray[np.uint32]]:
    """The entries and marks of hands that each take neighbouring lists, as many as fit."""
    costs, lists_at = np.maximum(counts, 1), np.arange(len(counts))
    ends = np.cumsum(costs)
    fitting = np.searchsorted(ends, ends - costs + HAND, "right")
    neighbours = np.searchsorted(numbers - lists_at, numbers - lists_at, "right")
    taken = np.minimum(fitting, neighbours) - lists_at
    taken -= (taken % 4 == 0) & (taken > 4)  # or a warp's totals would crowd a few banks
    firsts, steps = [0], taken.tolist()
    while (following := firsts[-1] + steps[firsts[-1]]) < len(counts):
        firsts.append(following)

    hand_of = np.searchsorted(firsts, lists_at, "right") - 1
    starts = hand_of * HAND + (ends - costs) - (ends - costs)[firsts][hand_of]
    slots = np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(len(entries))
    hands, bits = np.zeros(len(firsts) * HAND, np.int64), np.zeros((2, len(firsts) * HAND), bool)
    hands[slots], bits[0, slots], bits[1, starts + costs - 1] = entries, True, True
    terms, list_ends = np.packbits(bits, axis=1, bitorder="little").view("<u4")
    marks = np.stack([terms, list_ends, numbers[firsts], np.zeros_like(terms)], axis=1)
    return hands.reshape(-1, HAND), marks.astype(np.uint32)
