"""Selects the kernel for a permutation, a copy or a sum of two arrays."""

from cuperm._planning.hardware import Gpu
from cuperm._planning.kernels import (
    boxes,
    cluster,
    gather,
    long_rows,
    rows,
    slices,
    tiles,
    two_pass,
)
from cuperm._planning.problem import Problem
from cuperm._planning.program import KernelConfig
from cuperm._planning.tables import SHORT_LENGTH

# Below this many bytes per SM, a direct gather finishes before a staged tile has been loaded. That
# was measured on an H100.
SMALL_BYTES = 2048


def select_kernel(problem: Problem, gpu: Gpu, *, may_plan: bool = False) -> KernelConfig:
    """`may_plan` allows the kernels whose tables are planned from the indices."""
    is_tiny = is_small(problem, gpu)
    if not is_tiny and tiles.suits(problem):
        boxed = boxes.plan(problem, gpu) if tiles.are_narrow(problem, gpu) else None
        return boxed or tiles.plan(problem, gpu)
    staged = None if is_tiny or not problem.permutes else rows.plan(problem, gpu)
    if not problem.adds:
        if slices.suits(problem, can_stage=staged is not None):
            return slices.plan(problem, gpu)
        if (whole := slices.unmirrored(problem)) and slices.suits(whole, can_stage=False):
            return slices.plan(whole, gpu, mirrored=problem.slice_bytes)
    is_long = not is_tiny and (not staged or problem.permuted.extent > SHORT_LENGTH)
    if is_long and may_plan and (planned := _planned(problem, gpu, can_stage=staged is not None)):
        return planned
    if staged and fills_gpu(staged, gpu):
        return staged
    if staged or is_tiny:
        return gather.plan(problem, gpu, "there are too few rows for staging to pay")
    if not long_rows.are_contiguous_words(problem):
        return gather.plan(problem, gpu, "no other kernel takes this layout")
    if not may_plan:
        return gather.plan(problem, gpu, "there are too few long rows for tables to pay")
    return gather.plan(problem, gpu, "planned tables would not pay for these long rows")


def is_small(problem: Problem, gpu: Gpu) -> bool:
    return problem.rows * problem.row_bytes < gpu.multiprocessors * SMALL_BYTES


def fills_gpu(config: KernelConfig, gpu: Gpu) -> bool:
    return config.grid[0] * config.grid[1] >= gpu.multiprocessors // 4


def in_place(problem: Problem, gpu: Gpu, *, may_plan: bool) -> KernelConfig | None:
    """A kernel that reads all of a row before it writes any of it, if there is one."""
    staged = rows.plan(problem, gpu, in_place=True)
    is_long = not staged or problem.permuted.extent > SHORT_LENGTH
    if is_long and may_plan and long_rows.are_contiguous_words(problem):
        return cluster.plan(problem, gpu) or staged
    return staged


def _planned(problem: Problem, gpu: Gpu, *, can_stage: bool) -> KernelConfig | None:
    if not long_rows.are_contiguous_words(problem):
        return None
    if clustered := cluster.plan(problem, gpu):
        return clustered if cluster.pays(problem, clustered, gpu) else None
    return None if can_stage else two_pass.plan(problem, gpu)
