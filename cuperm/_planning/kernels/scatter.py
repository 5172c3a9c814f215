"""Configures kernels/scatter.cu and scatter_finish.cu. The constants were measured on an H100."""

from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

from cuperm._indices.statistics import MAX_SEGMENT
from cuperm._layout import LINE, SECTOR, VECTOR_BYTES
from cuperm._planning import params
from cuperm._planning.hardware import WARP, Gpu, ceil_div, round_up
from cuperm._planning.kernels.segments import SegmentTable, partial_slots
from cuperm._planning.problem import UNIT_AXIS, merged
from cuperm._planning.program import KernelConfig
from cuperm._planning.reduction import Reduction
from cuperm._planning.symbolic import greatest, least

THREADS = 128
FINISHING_THREADS = 1024  # per SM
# A thread goes through several rounds of columns, until it moves about THREAD_BYTES for each lookup
# of its segment. A round has a warp or ROUND_BYTES, and the grid fills the GPU WAVES times.
THREAD_BYTES, MAX_ROUNDS, ROUND_BYTES, WAVES = 384, 8, 256, 3
SLAB_SHARE = 2  # a slab of x may fill up to 1 / SLAB_SHARE of L2
SHORT_SEGMENT, SHORT_ROW = 4, 256  # in terms
SLAB_READS = 4  # slabs pay off if each source is read this many times


class Tuning(NamedTuple):
    width: int  # threads that share a segment in one slab
    columns: int = 1  # per thread
    batch: int = 4
    round_bits: int = 0


def slab_words(reduction: Reduction, gpu: Gpu) -> int:
    """The columns of a slab that stays in L2, or 0 unless slabs pay off."""
    terms, columns, room = reduction.terms, reduction.columns, gpu.l2_bytes // SLAB_SHARE
    if not terms.sources or terms.positions < SLAB_READS * terms.sources.size:
        return 0
    rows = terms.sources.size
    if columns.slice_bytes <= LINE or not rows * LINE <= room < rows * columns.slice_bytes:
        return 0
    return room // (rows * LINE) * LINE // columns.word


def _in_flight(reduction: Reduction, words: int, has_slabs: bool) -> tuple[int, int]:
    """The columns and the terms that a thread loads at once, if `words` share a segment."""
    terms, word = reduction.terms, reduction.columns.word
    are_short = terms.positions <= SHORT_SEGMENT * terms.size
    # If segments are short, or words narrow, only more columns keep enough loads in flight.
    if word < VECTOR_BYTES:
        each = min(8, VECTOR_BYTES // word * (1 + are_short))
        while each > 2 and SECTOR <= words * word < each * SECTOR:
            each //= 2
        return each, 2 if each == 8 or are_short else 4
    if terms.positions <= terms.size and words >= 16 and ceil_div(words, 8) % 3 == 0:
        return 3, 1
    return (2, 2) if has_slabs or words >= (8 if are_short else 32) else (1, 4)


def _round_bits(reduction: Reduction, gpu: Gpu, tasks: int, each: int, most: int) -> int:
    """The logarithm of the number of rounds, which is at most `most`."""
    terms, columns, bits = reduction.terms, reduction.columns, 0
    while (
        (rounds := 2 << bits) <= min(most, MAX_ROUNDS)
        and rounds * each * columns.word * (terms.positions + terms.size)
        <= THREAD_BYTES * terms.size
        and gpu.has_spare(tasks * columns.total, WAVES * rounds * each)
    ):
        bits += 1
    return bits


def _tuning(reduction: Reduction, gpu: Gpu, tasks: int) -> Tuning:
    terms, word, total = reduction.terms, reduction.columns.word, reduction.columns.total
    words = prod(axis.extent for axis in reduction.columns.within(reduction.y_step))
    slab = slab_words(reduction, gpu)
    each, batch = _in_flight(reduction, slab or words, bool(slab))
    if reduction.is_gated:  # which has twice the loads for each term
        return Tuning(slab or words, 1, 2)
    if slab:
        return Tuning(slab // each, each, batch)
    if not gpu.has_spare(tasks * total, 2):
        return Tuning(words)
    # A thread's columns lie within a slice if that is long, and otherwise in several rows.
    if words * word >= each * SECTOR:
        round_words = each * min(WARP, ROUND_BYTES // word)
        bits = _round_bits(reduction, gpu, tasks, each, (words + round_words // 4) // round_words)
        width = round_up(ceil_div(words, each << bits), max(1, SECTOR // word))
        return Tuning(width, each, batch, bits)
    thrashes_l1 = words * word < SECTOR and terms.positions > SHORT_ROW
    if thrashes_l1 or total < each * words:
        return Tuning(words, 1, 2 if terms.positions <= 2 * terms.size else 4)
    return Tuning(
        words, each, batch, _round_bits(reduction, gpu, tasks, each, total // (each * words))
    )


def plans(
    reduction: Reduction, table: SegmentTable, gpu: Gpu, has_starts: bool, by_item: bool
) -> tuple[KernelConfig, KernelConfig | None]:
    """The first launch, and the one that finishes long segments if there may be any."""
    terms, columns = reduction.terms, reduction.columns
    group_segments = terms.size if has_starts else terms.positions
    segments, groups = terms.groups * group_segments, merged(reduction.groups)
    flat = merged(replace(axis, x_stride=0, y_stride=0) for axis in terms.position_axes)
    weights_span = 0, sum(axis.extent * abs(axis.z_stride) for axis in columns.axes)

    def launch(tuned: Tuning, tasks: int) -> tuple[dict[str, Any], dict[str, Any]]:
        """The template arguments and the fields of a KernelConfig that both kernels have."""
        slab = tuned.width * tuned.columns << tuned.round_bits
        threads = tuned.width * tasks * ceil_div(columns.total, slab)
        spans = reduction.x.span, reduction.y.span, (0, columns.total + slab), weights_span
        bits = max(terms.bits, params.integer_bits(threads, *spans))
        members = params.of(
            bits,
            threads=threads,
            width=params.fast_divmod(tuned.width, bits),
            tasks=params.fast_divmod(tasks, bits),
            group_segments=terms.by_group(group_segments, bits),
            segments=segments,
            columns=columns.total,
            round_bits=tuned.round_bits,
            slots=partial_slots(terms.positions),
            x_step=reduction.x_step,
            y_step=reduction.y_step,
            weight_step=(*flat, UNIT_AXIS)[0].z_stride,
            axes=params.axes(columns.axes, bits),
            groups=params.axes(groups or [UNIT_AXIS], bits),
        )
        grid, block = (ceil_div(threads, THREADS), 1), (THREADS, 1)
        shape = dict(Int=f"i{bits}", RANK=len(columns.axes), GROUPS=len(groups))
        return shape, dict(word=columns.word, params=members, grid=grid, block=block)

    tuned = _tuning(reduction, gpu, greatest(segments, terms.count // MAX_SEGMENT))
    shape, fields = launch(
        tuned, greatest(segments, terms.count // (MAX_SEGMENT >> tuned.round_bits))
    )
    first = KernelConfig(
        family="scatter",
        reason="indices may repeat, and rows are not staged",
        template_args=dict(
            Number=reduction.number_type,
            Weight=reduction.weight.name if reduction.weight else "Unweighted",
            **shape,
            COLUMNS=tuned.columns,
            BATCH=tuned.batch,
            HAS_STARTS=has_starts,
            HAS_LISTS=table.has_lists,
            HAS_SOURCE=bool(terms.sources),
            BY_ITEM=by_item,
            BY_COLUMN=columns.have_own_weights,
            GATED=reduction.is_gated,
            UPDATES=reduction.updates,
        ),
        further_pointers=("partials", "arrivals", "sources", "weights", "x_gate", "y_gate"),
        **fields,
    )
    if not table.has_lists:
        return table.as_lookup_of(first), None
    # There are often no nodes, so the grid is no larger than fills the GPU.
    tasks = least(table.nodes, FINISHING_THREADS * gpu.multiprocessors // columns.total + 1)
    shape, fields = launch(Tuning(columns.total), tasks)
    # Wide rows have few nodes, so the time is that of the longest chain of loads.
    batch = 8 if columns.total >= 256 and reduction.accumulator_bytes <= 32 else 4
    finishing = KernelConfig(
        family="scatter_finish",
        reason="long segments have partial sums to add",
        template_args=dict(
            Number=reduction.number_type, **shape, BATCH=batch, UPDATES=reduction.updates
        ),
        further_pointers=("partials", "arrivals"),
        **fields,
    )
    return table.as_lookup_of(first), table.as_lookup_of(finishing)


def partials_bytes(reduction: Reduction) -> tuple[int, int]:
    """The sizes of `partials` and of `arrivals`."""
    terms, slots = reduction.terms, partial_slots(reduction.terms.positions)
    each, higher = terms.groups * reduction.columns.total, slots - terms.positions // 16
    return round_up(each * slots * reduction.accumulator_bytes, 4), 4 * each * higher
