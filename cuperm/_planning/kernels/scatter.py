"""Configures kernels/scatter.cu. The constants were measured on an H100."""

from dataclasses import replace
from math import prod
from typing import NamedTuple

from cuperm._indices.statistics import MAX_SEGMENT
from cuperm._layout import LINE, SECTOR, VECTOR_BYTES
from cuperm._planning import params
from cuperm._planning.hardware import MAX_THREADS, Gpu, ceil_div, round_up
from cuperm._planning.kernels.segments import SegmentTable, partial_slots
from cuperm._planning.problem import UNIT_AXIS, merged
from cuperm._planning.program import KernelConfig
from cuperm._planning.reduction import Reduction
from cuperm._planning.symbolic import greatest, least

FINISHING_THREADS, FINISHING_BATCH = 256, 8
SLAB_SHARE = 2  # a slab of x may fill up to 1 / SLAB_SHARE of L2
SLAB_READS = 4  # slabs pay off if each source is read this many times


class Tuning(NamedTuple):
    width: int  # threads that share a segment in one slab
    columns: int = 1  # per thread
    batch: int = 4
    threads: int = 128


def slab_words(reduction: Reduction, gpu: Gpu) -> int:
    """The columns of a slab that stays in L2, or 0 unless slabs pay off."""
    terms, columns, room = reduction.terms, reduction.columns, gpu.l2_bytes // SLAB_SHARE
    if not terms.sources or terms.positions < SLAB_READS * terms.sources.size:
        return 0
    rows = terms.sources.size
    if columns.slice_bytes <= LINE or not rows * LINE <= room < rows * columns.slice_bytes:
        return 0
    return room // (rows * LINE) * LINE // columns.word


def _tuning(reduction: Reduction, gpu: Gpu, segments: int) -> Tuning:
    terms, word, total = reduction.terms, reduction.columns.word, reduction.columns.total
    if slab := slab_words(reduction, gpu):
        each = min(4, VECTOR_BYTES // word)
        return Tuning(slab // each, each)
    words = prod(axis.extent for axis in reduction.columns.within(reduction.y_step))
    # If segments are short, or words narrow, only more columns per thread keep loads in flight.
    if terms.positions <= terms.size and words >= 16:
        each, batch = next((n for n in (3, 4) if ceil_div(words, 8) % n == 0), 2), 1
    elif terms.positions <= 3 * terms.size and words >= 16:
        each, batch = 2, 2
    else:
        each, batch = min(4, VECTOR_BYTES // word), 4
    if not gpu.has_spare(segments * total, each) or reduction.is_gated:
        return Tuning(words)
    if words * word >= each * SECTOR:
        return Tuning(round_up(ceil_div(words, each), max(1, SECTOR // word)), each, batch)
    # Scattered reads of more rows would thrash L1.
    return Tuning(words, each if words * word >= SECTOR and total >= each * words else 1)


def plans(
    reduction: Reduction, table: SegmentTable, gpu: Gpu, has_starts: bool, by_item: bool
) -> list[KernelConfig]:
    """The first launch, and the one that finishes long segments if there may be any."""
    terms, columns = reduction.terms, reduction.columns
    group_segments = terms.size if has_starts else terms.positions
    segments, groups = terms.groups * group_segments, merged(reduction.groups)
    flat = merged(replace(axis, x_stride=0, y_stride=0) for axis in terms.position_axes)

    def plan(tuned: Tuning, tasks: int, reason: str, **flags: object) -> KernelConfig:
        threads = tuned.width * tasks * ceil_div(columns.total, tuned.width * tuned.columns)
        spans = reduction.x.span, reduction.y.span, (0, terms.size), (0, 2 * columns.total)
        bits = max(terms.bits, params.integer_bits(threads, *spans))
        config = KernelConfig(
            family="scatter",
            reason=reason,
            word=columns.word,
            template_args=dict(
                Number=reduction.number_type,
                Weight="Unweighted",
                Int=f"i{bits}",
                RANK=len(columns.axes),
                GROUPS=len(groups),
                COLUMNS=tuned.columns,
                BATCH=tuned.batch,
                HAS_STARTS=False,
                HAS_SOURCE=False,
                BY_ITEM=False,
                GATED=False,
                UPDATES=reduction.updates,
                FINISHES=False,
            )
            | flags,
            params=params.of(
                bits,
                threads=threads,
                width=params.fast_divmod(tuned.width, bits),
                tasks=params.fast_divmod(tasks, bits),
                group_segments=params.fast_divmod(group_segments if groups else 1, bits),
                segments=segments,
                columns=columns.total,
                slots=partial_slots(terms.positions),
                x_step=reduction.x_step,
                y_step=reduction.y_step,
                weight_step=(*flat, UNIT_AXIS)[0].z_stride,
                axes=params.axes(columns.axes, bits),
                groups=params.axes(groups or [UNIT_AXIS], bits),
            ),
            grid=(ceil_div(threads, tuned.threads), 1),
            block=(tuned.threads, 1),
            further_pointers=("partials", "arrivals", "sources", "weights", "x_gate", "y_gate"),
        )
        return table.as_lookup_of(config)

    tasks = greatest(segments, terms.count // MAX_SEGMENT)
    first = plan(
        _tuning(reduction, gpu, tasks),
        tasks,
        "indices may repeat, and rows are not staged",
        Weight=reduction.weight.name if reduction.weight else "Unweighted",
        HAS_STARTS=has_starts,
        HAS_SOURCE=bool(terms.sources),
        BY_ITEM=by_item,
        GATED=reduction.is_gated,
    )
    if not table.has_lists:
        return [first]
    # There are often no nodes, so the grid is no larger than fills the GPU.
    resident = 2 * MAX_THREADS * gpu.multiprocessors
    tuned = Tuning(columns.total, 1, FINISHING_BATCH, FINISHING_THREADS)
    tasks = least(table.nodes, resident // columns.total + 1)
    return [first, plan(tuned, tasks, "long segments have partial sums to add", FINISHES=True)]


def partials_bytes(reduction: Reduction) -> tuple[int, int]:
    """The sizes of `partials` and of `arrivals`."""
    terms, slots = reduction.terms, partial_slots(reduction.terms.positions)
    each, higher = terms.groups * reduction.columns.total, slots - terms.positions // 16
    return round_up(each * slots * reduction.accumulator_bytes, 4), 4 * each * higher
