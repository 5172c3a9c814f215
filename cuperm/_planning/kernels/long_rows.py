"""What the planners of cluster.cu and two_pass.cu share; see kernels/long_rows.cuh."""

from cuperm._layout import VECTOR_BYTES
from cuperm._planning import params
from cuperm._planning.problem import UNIT_AXIS, Problem


def are_contiguous_words(problem: Problem) -> bool:
    permuted = problem.permuted
    return permuted.x_stride == permuted.y_stride == problem.slice_bytes == problem.word


def are_unaligned(problem: Problem) -> bool:
    return problem.x_alignment(problem.y_alignment(problem.row_bytes)) < VECTOR_BYTES


def members(problem: Problem) -> params.Params:
    """The members of a `LongRows` struct."""
    axes = params.axes(problem.batch or [UNIT_AXIS], 64)
    x, y = map(params.span, problem.spans[:2])
    return params.of(64, count=problem.rows, axes=axes, x_span=x, y_span=y)
