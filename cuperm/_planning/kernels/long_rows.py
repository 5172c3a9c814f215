"""What the planners for long rows share; see kernels/long_rows.cuh."""

from cuperm._layout import VECTOR_BYTES
from cuperm._planning import params
from cuperm._planning.hardware import gcd
from cuperm._planning.problem import UNIT_AXIS, Problem


def are_contiguous_words(problem: Problem) -> bool:
    permuted = problem.permuted
    return permuted.x_stride == permuted.y_stride == problem.slice_bytes == problem.word


def are_unaligned(problem: Problem) -> bool:
    strides = (stride for axis in problem.batch for stride in axis.strides)
    return (
        gcd(
            VECTOR_BYTES,
            problem.row_bytes,
            problem.x_misalignment,
            problem.y_misalignment,
            *strides,
        )
        < VECTOR_BYTES
    )


def rank(problem: Problem) -> int:
    return max(1, len(problem.batch))


def packed(problem: Problem) -> bytes:
    """A LongRows."""
    axes = params.axes(problem.batch or [UNIT_AXIS], 64)
    return params.packed(64, [problem.rows, *axes, *problem.spans[0], *problem.spans[1]])
