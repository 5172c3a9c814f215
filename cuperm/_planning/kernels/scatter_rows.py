"""Configures kernels/scatter_rows.cu. The constants were measured on an H100."""

from dataclasses import replace

from cuperm._indices.statistics import MAX_SEGMENT
from cuperm._layout import LINE
from cuperm._planning import params
from cuperm._planning.hardware import MAX_THREADS, WARP, Gpu, ceil_div, round_up
from cuperm._planning.kernels import staging
from cuperm._planning.kernels.segments import partial_slots
from cuperm._planning.problem import Axis, Problem, merged
from cuperm._planning.program import KernelConfig
from cuperm._planning.reduction import Reduction

MAX_ROWS, ACCUMULATOR_BYTES = 8, 32  # the most per thread, or twice that for tiny rows
TINY_ROW_BYTES = 256
ITEM_BYTES = 8  # the widest item of the sort
MIN_THREADS, SM_THREADS = 128, 2048  # per block, and per SM
LONG_ROW = 2**15  # in words of the result
SHARING_ROWS = 4  # a group with fewer rows is not worth its sort


def plan(reduction: Reduction, gpu: Gpu) -> KernelConfig | None:
    """Returns None if rows are not contiguous or too long, or if scatter.cu would coalesce."""
    terms, columns = reduction.terms, reduction.columns
    if columns.slice_bytes >= LINE or reduction.is_sparse:
        return None
    problem = _problem(reduction)
    if not (problem and staging.suits(problem, gpu)):
        return None
    row_words = terms.size * columns.slice_words
    partial_words = partial_slots(terms.positions) * columns.slice_words
    row_bytes = staging.pitch(problem) + partial_words * reduction.accumulator_bytes
    rows = _rows_per_thread(reduction, problem, row_bytes, gpu)
    block = _block(problem, max(row_words, partial_words), rows, row_bytes, gpu)
    height = block[1]
    long_rows, slot_words = rows, terms.positions // (MAX_SEGMENT // 2) * columns.slice_words
    while partial_words and long_rows > 1 and 2 * slot_words * (rows // long_rows) <= block[0]:
        long_rows //= 2
    staged = staging.Staging(problem, rows * height, block)
    partial_bytes = rows * height * partial_words * reduction.accumulator_bytes
    config = KernelConfig(
        family="scatter_rows",
        reason=f"indices may repeat, and {staged.reason}",
        word=columns.word,
        template_args=dict(
            Number=reduction.number_type,
            RANK=len(staged.tiles),
            ROWS=rows,
            LONG_ROWS=long_rows,
            SLICES=columns.slice_words > 1,
            COARSE=terms.size >= 2 * terms.positions,
            UPDATES=reduction.updates,
        ),
        params=params.of(64, rows=staged.params)
        + params.of(32, partials_at=staged.shared_bytes, partial_words=partial_words),
        grid=(staged.blocks, 1),
        block=block,
        shared_bytes=staged.shared_bytes + partial_bytes,
    )
    # With few blocks, one would take too long over its part of the result.
    is_serial = staged.blocks < gpu.multiprocessors and row_words > LONG_ROW
    return None if is_serial else staging.if_fits(config, gpu)


def _rows_per_thread(reduction: Reduction, problem: Problem, row_bytes: int, gpu: Gpu) -> int:
    """`row_bytes` is the shared memory that one row takes."""
    in_registers = min(MAX_ROWS, ACCUMULATOR_BYTES // reduction.accumulator_bytes)
    if gpu.generation >= 10:  # from sm_100 on, that many would spill
        in_registers = max(1, in_registers // 2)
    elif problem.row_bytes <= TINY_ROW_BYTES and not reduction.updates:
        in_registers *= 2
    # Three blocks should fit on an SM, unless a block would then read more items than data.
    needed = min(ceil_div(ITEM_BYTES, problem.slice_bytes), (gpu.shared_bytes - LINE) // row_bytes)
    most = min(in_registers, max(gpu.shared_bytes // 3 // row_bytes, needed))
    return 1 << int(max(1, staging.at_most(problem, most)).bit_length()) - 1


def _block(problem: Problem, tasks: int, rows: int, row_bytes: int, gpu: Gpu) -> tuple[int, int]:
    """Its width takes the `tasks` of a row in a few rounds, and its height more sets of `rows`."""
    least = MIN_THREADS if tasks <= 4 * MIN_THREADS else 2 * MIN_THREADS
    # Few blocks with long rows fit on an SM, so each needs enough threads for them to fill it.
    filling = round_up(SM_THREADS * rows * row_bytes // gpu.shared_bytes, WARP)
    threads = min(MAX_THREADS, max(least, filling))
    width = ceil_div(tasks, ceil_div(tasks, threads))
    height = min(threads // width, gpu.shared_bytes // 8 // (rows * row_bytes))
    height = max(1, min(height, ceil_div(staging.stacked(problem).extent, rows)))
    return round_up(width, WARP) if height == 1 else width, height


def _problem(reduction: Reduction) -> Problem | None:
    """The rows, stacked along an axis that shares its indices. z counts the groups."""
    terms, columns = reduction.terms, reduction.columns
    batch = columns.axes[1:] if columns.slice_words > 1 or columns.total == 1 else columns.axes
    if reduction.groups and not (batch and batch[0].extent >= SHARING_ROWS):
        return None
    groups, number = [], 1
    for axis in reduction.groups:
        groups.append(replace(axis, z_stride=number))
        number *= axis.extent
    # An axis of extent 1 has no meaningful stride.
    x_step = reduction.x_step if terms.positions > 1 else columns.slice_bytes
    y_step = reduction.y_step if terms.size > 1 else columns.slice_bytes
    return Problem(
        batch=(*batch, *merged(groups)),
        permuted=Axis(terms.size, x_step, y_step),
        slice_bytes=columns.slice_bytes,
        x_misalignment=reduction.x.misalignment,
        y_misalignment=reduction.y.misalignment,
        z_misalignment=0,
        spans=(reduction.x.span, reduction.y.span),
        x_extent=terms.positions,
    )
