"""Configures kernels/segment_sum.cu. The constants were measured on an H100."""

from dataclasses import replace
from math import prod
from typing import NamedTuple

from cuperm._layout import SECTOR, VECTOR_BYTES
from cuperm._planning import params
from cuperm._planning.hardware import WARP, Gpu, ceil_div
from cuperm._planning.problem import Axis, Problem
from cuperm._planning.program import KernelConfig
from cuperm._planning.tables.segments import Segments

THREADS = 256


class Tuning(NamedTuple):
    rows: int  # words that one thread sums with one read of its segment
    within_slice: bool = False  # whether those words are in one slice, rather than in several rows


def _tuning(problem: Problem) -> Tuning:
    is_coalesced = problem.slice_bytes >= SECTOR or (problem.stats and problem.stats.is_local)
    # Scattered reads of more rows would thrash L1.
    if problem.word == VECTOR_BYTES or not is_coalesced:
        return Tuning(1)
    rows = 2 if problem.word >= 4 and problem.x_extent >= 4 * problem.permuted.extent else 4
    return Tuning(rows, within_slice=problem.slice_bytes >= 2 * WARP * problem.word)


def plans(
    problem: Problem, gpu: Gpu, table: Segments, counts: tuple[int, ...]
) -> tuple[list[tuple[KernelConfig, int]], KernelConfig, int]:
    """Configures one launch for each level of partial sums, and one for the output.

    `counts` has each level's number of sums. Returns the levels' launches, each with its offset in
    the scratch memory; the output's launch; and the size of the scratch memory.
    """
    word, tuned, partials = problem.word, _tuning(problem), sum(counts)
    inner = [Axis(problem.slice_bytes // word, word, word)] if problem.slice_bytes > word else []
    walked, position = problem.walk(*inner)
    # The partial sums are laid out like the output, with their own axis in place of the segments'.
    axes, nbytes = [], problem.accumulator_bytes
    for at, axis in enumerate(walked):
        axes.append(replace(axis, z_stride=nbytes if counts else 0))
        nbytes *= partials if at == position else axis.extent
    z_step = axes[position].z_stride
    axes[position] = Axis(table.size, 0, axes[position].y_stride)
    others = (a for a in range(len(inner), len(axes)) if a != position)
    along = 0 if tuned.within_slice else next(others)

    def plan(axes: list[Axis], first: int, reason: str) -> KernelConfig:
        has_spare = gpu.has_spare(prod(axis.extent for axis in axes), tuned.rows)
        rows = tuned.rows if has_spare else 1
        axes[along], rows, spread = params.spread(axes[along], rows, 8 if tuned.within_slice else 1)
        threads = prod(axis.extent for axis in axes)
        bits = params.integer_bits(threads, *problem.spans, (0, nbytes), (0, table.units_at))
        return KernelConfig(
            family="segment_sum",
            reason=reason,
            word=word,
            template_args=dict(
                Number=problem.epilogue.number.name,
                Index=f"u{table.entry_bits}",
                HAS_PARTIALS=bool(counts),
                Int=f"i{bits}",
                RANK=len(axes),
                AXIS=position,
                SPREAD=along,
                ROWS=rows,
                WRITES_PARTIALS=first > 0,
            ),
            params=params.of(
                bits,
                threads=threads,
                x_step=problem.permuted.x_stride,
                z_step=z_step,
                first_segment=first,
                units_at=table.units_at,
                axes=params.axes(axes, bits),
                spread=spread,
            ),
            grid=(ceil_div(threads, THREADS), 1),
            block=(THREADS, 1),
            further_pointers=("partials",),
        )

    levels, done = [], 0
    for count in counts:
        into_scratch = [replace(axis, y_stride=axis.z_stride) for axis in axes]
        into_scratch[position] = Axis(count, 0, z_step)
        reason = f"long segments are split into up to {count:,} partial sums"
        levels.append((plan(into_scratch, table.size + done, reason), done * z_step))
        done += count
    return levels, plan(axes, 0, "indices may repeat, and rows are not staged"), nbytes
