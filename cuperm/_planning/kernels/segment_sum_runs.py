"""Configures kernels/segment_sum_runs.cu. The constants were measured on an H100."""

from math import prod

from cuperm._layout import VECTOR_BYTES
from cuperm._planning import params
from cuperm._planning.hardware import Gpu, ceil_div, gcd
from cuperm._planning.kernels import long_rows
from cuperm._planning.problem import UNIT_AXIS, Axis, Problem
from cuperm._planning.program import KernelConfig
from cuperm._planning.tables.runs import Runs

THREADS = 128
MAX_LENGTH = 2**27  # an entry's other bits say which word of its vector it is added to
MIN_SIZE = 4 * VECTOR_BYTES  # words in a row of y


def plan(problem: Problem, gpu: Gpu, *, is_frugal: bool) -> KernelConfig | None:
    """Returns None unless the indices come in runs, and each selects one narrow word.

    Rows must be contiguous. If `is_frugal`, the table must also be no larger than those of the
    other segment_sum kernels.
    """
    stats, word, size = problem.stats, problem.word, problem.permuted.extent
    if not (stats and stats.is_in_runs and long_rows.are_contiguous_words(problem)):
        return None
    if word == VECTOR_BYTES or stats.levels or problem.x_extent >= MAX_LENGTH or size < MIN_SIZE:
        return None
    stacked, *outer = problem.batch or [UNIT_AXIS]
    is_unaligned = problem.y_alignment(problem.row_bytes) < VECTOR_BYTES
    if is_frugal and (is_unaligned or 4 * size > 5 * problem.x_extent):
        return None
    tables = Runs(size, VECTOR_BYTES // word, is_unaligned)
    rows = 2 if word > 1 and gpu.has_spare(tables.vectors * problem.rows, 2) else 1
    period = VECTOR_BYTES // gcd(VECTOR_BYTES, stacked.y_stride)
    stacked, rows, spread = params.spread(stacked, rows, period)
    axes = (Axis(tables.vectors, 0, 0), stacked, *outer)
    threads = prod(axis.extent for axis in axes)
    bits = params.integer_bits(threads, *problem.spans, (0, tables.others_at))
    return KernelConfig(
        family="segment_sum_runs",
        reason="few indices repeat, and most are consecutive",
        word=word,
        template_args=dict(
            Number=problem.epilogue.number.name,
            Int=f"i{bits}",
            RANK=len(axes),
            ROWS=rows,
            UNALIGNED=is_unaligned,
        ),
        params=params.of(
            bits,
            threads=threads,
            axes=params.axes(axes, bits),
            spread=spread,
            size=size,
            others_at=tables.others_at,
            x_span=params.span(problem.spans[0]),
        ),
        grid=(ceil_div(threads, THREADS), 1),
        block=(THREADS, 1),
        tables=tables,
    )
