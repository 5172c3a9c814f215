"""Configures kernels/columns.cu. The constants were measured on an H100."""

from math import prod

from cuperm._layout import SECTOR, VECTOR_BYTES
from cuperm._planning import params
from cuperm._planning.hardware import Gpu, ceil_div, gcd
from cuperm._planning.problem import UNIT_AXIS, Axis, Problem
from cuperm._planning.program import KernelConfig
from cuperm._planning.tables import SHORT_LENGTH

THREADS = 256


def suits(problem: Problem) -> bool:
    return problem.permuted.y_stride == problem.slice_bytes and problem.row_bytes >= VECTOR_BYTES


def _tuning(problem: Problem) -> tuple[int, int]:
    """The words per vector, and the number of rows that share a vector's lookups.

    Wider vectors spread a warp's loads over more cache lines, and more rows open more DRAM pages.
    Both pay off only where instructions are the bottleneck: for narrow words, for the fills of an
    inverse, and for unaligned rows.
    """
    word, is_inverse = problem.word, problem.stats and not problem.stats.read
    # If few of the words that are read share a sector, those must be loaded by one request, and so
    # by neighbouring threads.
    in_sector = SECTOR * (problem.row_bytes // word) // max(1, problem.read_bytes(SECTOR))
    if in_sector < 4 and not is_inverse:
        return min(VECTOR_BYTES // word, 2 if in_sector >= 2 else 1), 1
    is_costly = problem.permuted.extent > SHORT_LENGTH and problem.row_bytes % VECTOR_BYTES != 0
    rows = 4 if word == 1 or (word == 2 and is_costly) else 2 if word == 2 else 1
    return min(VECTOR_BYTES // word, 8 if is_inverse else 4), rows


def plan(problem: Problem, gpu: Gpu, reason: str) -> KernelConfig:
    word, row_words = problem.word, problem.row_bytes // problem.word
    vector, rows = _tuning(problem)
    stacked, *outer = problem.batch or [UNIT_AXIS]
    alignment = problem.y_alignment(vector * word)
    vectors = ceil_div(row_words + vector - alignment // word, vector)
    # Rows that are read at scattered positions must stay in L2 until their last read.
    is_local = problem.stats and problem.stats.is_local
    stay_in_l2 = is_local or 4 * rows * problem.x_row_bytes <= gpu.l2_bytes
    rows = rows if stay_in_l2 and gpu.has_spare(vectors * problem.rows, rows) else 1
    period = vector * word // gcd(vector * word, stacked.y_stride)
    stacked, rows, spread = params.spread(stacked, rows, period)
    axes = (Axis(vectors, 0, 0), stacked, *outer)
    total = prod(axis.extent for axis in axes)
    bits = params.integer_bits(total, *problem.spans)
    slice_words = problem.slice_bytes // word
    is_unaligned = alignment < vector * word or row_words % vector != 0
    return KernelConfig(
        family="columns",
        reason=reason,
        word=word,
        template_args=dict(
            Int=f"i{bits}",
            RANK=len(axes),
            VECTOR=vector,
            ROWS=rows,
            UNALIGNED=is_unaligned,
            SLICES=slice_words > 1,
        ),
        params=params.of(
            bits,
            vectors=total,
            x_step=problem.permuted.x_stride,
            axes=params.axes(axes, bits),
            spread=spread,
            slice_words=params.fast_divmod(slice_words, bits),
            length=problem.permuted.extent,
            row_words=row_words,
        ),
        grid=(ceil_div(total, THREADS), 1),
        block=(THREADS, 1),
    )
