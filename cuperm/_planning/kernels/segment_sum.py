"""Configures kernels/segment_sum.cu. The constants were measured on an H100."""

from dataclasses import replace
from itertools import accumulate
from math import prod
from typing import NamedTuple

from cuperm._layout import SECTOR, VECTOR_BYTES
from cuperm._planning import params
from cuperm._planning.hardware import WARP, Gpu, ceil_div
from cuperm._planning.problem import Axis, Problem
from cuperm._planning.program import KernelConfig
from cuperm._planning.tables.segments import Segments


class Tuning(NamedTuple):
    rows: int  # words that one thread sums with one read of its segment
    batch: int = 4  # entries whose loads are in flight at once
    threads: int = 256
    within_slice: bool = False  # whether those words are in one slice, rather than in several rows


def _tuning(problem: Problem, source: "Source") -> Tuning:
    words, is_sorted = problem.slice_bytes // problem.word, not source.units_at
    # If most segments have one term or none, only more words per thread keep loads in flight.
    if is_sorted and words >= 16 and problem.x_extent <= problem.permuted.extent:
        return Tuning(next((n for n in (3, 4) if ceil_div(words, 8) % n == 0), 2), 1, 128, True)
    is_coalesced = problem.slice_bytes >= SECTOR or (problem.stats and problem.stats.is_local)
    # Scattered reads of more rows would thrash L1.
    if problem.word == VECTOR_BYTES or not is_coalesced:
        return Tuning(1, 2 if is_sorted and problem.word == VECTOR_BYTES else 4)
    rows = 2 if problem.word >= 4 and problem.x_extent >= 4 * problem.permuted.extent else 4
    return Tuning(rows, within_slice=words >= 2 * WARP)


class Source(NamedTuple):
    """What a launch needs to know about the segments and their table."""

    entry_bits: int
    segments: int  # per row, whose sums are the output
    levels: tuple[tuple[int, int], ...]  # each level's number of segments, and its `first_segment`
    units_at: int = 0
    y_step: int = 0  # y's stride, if a segment's key says which position of the output it is for

    @classmethod
    def of_table(cls, table: "Segments", counts: tuple[int, ...]) -> "Source":
        firsts = accumulate(counts, initial=table.size)
        levels = tuple(zip(counts, firsts, strict=False))
        return cls(table.entry_bits, table.size, levels, table.units_at)


def plans(
    problem: Problem, gpu: Gpu, source: Source, levels_alone: bool = False
) -> tuple[list[tuple[KernelConfig, int]], KernelConfig, int]:
    """Configures one launch for each level of partial sums, and one for the output.

    Returns the levels' launches, each with its offset in the scratch memory; the output's launch;
    and the size of the scratch memory. If groups of rows have their own segments, the problem's z
    strides count the groups.
    """
    word = problem.word
    # In a take's levels most threads find nothing to add, but more rows per thread would thrash L1.
    tuned = Tuning(2) if levels_alone else _tuning(problem, source)
    partials = sum(count for count, _ in source.levels)
    inner = [Axis(problem.slice_bytes // word, word, word)] if problem.slice_bytes > word else []
    walked, position = problem.walk(*inner)
    group_steps = [axis.z_stride for axis in walked]
    # The partial sums are laid out like the output, with their own axis in place of the segments'.
    axes, nbytes = [], problem.accumulator_bytes
    for at, axis in enumerate(walked):
        axes.append(replace(axis, z_stride=nbytes if source.levels else 0))
        nbytes *= partials if at == position else axis.extent
    z_step = axes[position].z_stride
    axes[position] = Axis(source.segments, 0, 0 if source.y_step else axes[position].y_stride)
    others = (a for a in range(len(inner), len(axes)) if a != position)
    along = 0 if tuned.within_slice else next(others)

    def plan(axes: list[Axis], first: int, reason: str) -> KernelConfig:
        has_spare = gpu.has_spare(prod(axis.extent for axis in axes), tuned.rows)
        rows = tuned.rows if has_spare and not group_steps[along] else 1
        axes[along], rows, spread = params.spread(axes[along], rows, 8 if tuned.within_slice else 1)
        threads = prod(axis.extent for axis in axes)
        bits = params.integer_bits(threads, *problem.spans, (0, nbytes), (0, source.units_at))
        return KernelConfig(
            family="segment_sum",
            reason=reason,
            word=word,
            template_args=dict(
                Number=problem.epilogue.number.name,
                Index=f"u{source.entry_bits}",
                HAS_PARTIALS=bool(source.levels),
                Int=f"i{bits}",
                RANK=len(axes),
                AXIS=position,
                SPREAD=along,
                ROWS=rows,
                WRITES_PARTIALS=first > 0,
                BATCH=4 if first else tuned.batch,
            ),
            params=params.of(
                bits,
                threads=threads,
                x_step=problem.permuted.x_stride,
                z_step=z_step,
                first_segment=first,
                units_at=source.units_at,
                axes=params.axes(axes, bits),
                spread=spread,
                y_step=source.y_step,
                group_steps=group_steps,
            ),
            grid=(ceil_div(threads, tuned.threads), 1),
            block=(tuned.threads, 1),
            further_pointers=("partials",),
        )

    levels, done = [], 0
    for count, first in source.levels:
        into_scratch = [replace(axis, y_stride=axis.z_stride) for axis in axes]
        into_scratch[position] = Axis(count, 0, z_step)
        reason = f"long segments are split into up to {count:,} partial sums"
        levels.append((plan(into_scratch, first, reason), done * z_step))
        done += count
    return levels, plan(axes, 0, "indices may repeat, and rows are not staged"), nbytes
