"""What the planners for long rows share; see kernels/chunks.cuh."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuperm._layout import LINE, SLOT
from cuperm._planning import arguments
from cuperm._planning.hardware import gcd, round_up
from cuperm._planning.problem import UNIT_AXIS, Problem

SHORT_LENGTH = 2**16  # up to here, a table is small enough to stay in the caches
TAKES_PADDING = 32  # entries, since a wide load may start at the row's end


def are_contiguous_words(problem: Problem) -> bool:
    permuted = problem.permuted
    return permuted.x_stride == permuted.y_stride == problem.slice_bytes == problem.word


def are_ragged(problem: Problem) -> bool:
    strides = (stride for axis in problem.batch for stride in axis.strides)
    return gcd(SLOT, problem.row_bytes, problem.x_phase, problem.y_phase, *strides) < SLOT


def rank(problem: Problem) -> int:
    return max(1, len(problem.batch))


def packed(problem: Problem) -> bytes:
    """A LongRows."""
    axes = arguments.axes(problem.batch or [UNIT_AXIS], 64)
    return arguments.packed(64, [problem.rows, *axes, *problem.spans[0], *problem.spans[1]])


def starts(length: int, *sizes: int) -> tuple[int, ...]:
    """Where a table's sections start, from the sizes of those between the takes and the last."""
    all_but_last = (2 * (length + TAKES_PADDING), *sizes)
    return tuple(accumulate((round_up(size, LINE) for size in all_but_last), initial=0))


def joined(starts: Sequence[int], *sections: NDArray[Any]) -> NDArray[np.uint8]:
    """A table's sections in one block of memory. Zeros fill the gaps."""
    table = np.zeros(starts[-1] + sections[-1].nbytes, np.uint8)
    for start, section in zip(starts, sections, strict=True):
        place = table[start : start + section.nbytes]
        place.view(section.dtype).reshape(section.shape)[...] = section
    return table
