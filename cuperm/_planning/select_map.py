"""Selects the kernel for a map or its adjoint. The constants were measured on an H100."""

from cuperm._indices.statistics import NEAR
from cuperm._layout import SECTOR, VECTOR_BYTES
from cuperm._planning.hardware import Gpu
from cuperm._planning.kernels import (
    columns,
    gather,
    rows,
    segment_sum_rows,
    segment_sum_runs,
    slices,
    tiles,
)
from cuperm._planning.problem import Problem
from cuperm._planning.program import KernelConfig
from cuperm._planning.select import SMALL_BYTES, fills_gpu, is_small
from cuperm._planning.symbolic import greatest

LOCAL_BYTES = 49152  # in longer rows, L1 serves neighbouring indices better than staging does


def select_kernel(problem: Problem, gpu: Gpu, *, has_plain_table: bool) -> KernelConfig:
    if is_small(problem, gpu):
        return gather.plan(problem, gpu, "there are too few rows for staging to pay")
    if has_plain_table and (tiled := _tiled(problem, gpu)):
        return tiled
    is_long = greatest(problem.row_bytes, problem.x_row_bytes) > LOCAL_BYTES
    stages = has_plain_table and _reads_most(problem) and not (is_long and _is_local(problem))
    if config := _sliced_or_staged(problem, gpu, may_stage=stages):
        return config
    reason = "its rows are too long or too few to stage"
    reason = reason if _reads_most(problem) else "the map reads little of each row"
    return (columns.plan if columns.suits(problem) else gather.plan)(problem, gpu, reason)


def select_two_level(problem: Problem, gpu: Gpu) -> KernelConfig:
    """For a map that also depends on the row, whose number is the problem's z offset."""
    is_worth_staging = not is_small(problem, gpu) and problem.x_row_bytes >= 2 * VECTOR_BYTES
    config = _sliced_or_staged(problem, gpu, may_stage=is_worth_staging and _reads_most(problem))
    reason = "its rows are too long, too short or too few to stage"
    return config or gather.plan(problem, gpu, reason)


def _sliced_or_staged(problem: Problem, gpu: Gpu, *, may_stage: bool) -> KernelConfig | None:
    staged = rows.plan(problem, gpu) if may_stage else None
    if slices.suits(problem, can_stage=staged is not None):
        return slices.plan(problem, gpu)
    return staged if staged and fills_gpu(staged, gpu) else None


def coalesces(problem: Problem, gpu: Gpu, has_plain_table: bool) -> bool:
    """False if the map also transposes, in a way that only a separate copy can do at speed."""
    if is_small(problem, gpu) or not tiles.suits(problem):
        return True
    return bool(has_plain_table and _tiled(problem, gpu))


def _tiled(problem: Problem, gpu: Gpu) -> KernelConfig | None:
    """tiles.cu can neither write zeros nor look up the axis along which it reads."""
    if not tiles.suits(problem) or (problem.stats and problem.stats.fills):
        return None
    return None if (tiled := tiles.plan(problem, gpu)).scatters else tiled


def quicker_sum(problem: Problem, gpu: Gpu, *, is_frugal: bool) -> KernelConfig | None:
    """A special kernel for a segmented sum, or None if segment_sum.cu is as fast."""
    if problem.word == VECTOR_BYTES and problem.slice_bytes >= 256:
        return None
    nbytes = problem.rows * max(problem.x_row_bytes, problem.row_bytes)
    if nbytes < gpu.multiprocessors * SMALL_BYTES:
        return None
    if in_runs := segment_sum_runs.plan(problem, gpu, is_frugal=is_frugal):
        return in_runs
    # L1 serves neighbouring indices well, whereas staging them would cause bank conflicts. In a
    # short row, all indices count as neighbours.
    is_skewed = problem.stats and problem.stats.levels
    if _is_local(problem) and not (is_skewed and problem.permuted.extent <= 4 * NEAR):
        return None
    staged = segment_sum_rows.plan(problem, gpu)
    return staged if staged and fills_gpu(staged, gpu) else None


def _is_local(problem: Problem) -> bool:
    return bool(problem.stats and problem.stats.is_local)


def _reads_most(problem: Problem) -> bool:
    """Whether staging a row fetches little that DRAM, at 64 bytes a time, would not anyway."""
    if _is_local(problem) and problem.row_bytes >= 256:  # staging is no quicker, so waste counts
        return 64 * problem.read_bytes(SECTOR) >= 63 * problem.x_row_bytes
    return 8 * problem.read_bytes(2 * SECTOR) >= 7 * problem.x_row_bytes
