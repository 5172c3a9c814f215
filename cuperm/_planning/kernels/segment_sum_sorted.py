"""Configures kernels/segment_sum_sorted.cu. The constants were measured on an H100."""

from dataclasses import replace

from cuperm._layout import LINE
from cuperm._planning import params
from cuperm._planning.hardware import MAX_THREADS, WARP, Gpu, ceil_div, round_up
from cuperm._planning.kernels import staging
from cuperm._planning.problem import Problem
from cuperm._planning.program import KernelConfig

MAX_ROWS, ACCUMULATOR_BYTES = 8, 32  # the most per thread


def plan(problem: Problem, gpu: Gpu, item_bits: int, partials: int) -> KernelConfig | None:
    """Returns None if rows are not contiguous or too long, or if segment_sum.cu would coalesce."""
    is_narrow = problem.slice_bytes < LINE and problem.permuted.extent <= 16 * problem.x_extent
    if not is_narrow or problem.has_per_row_indices or not staging.suits(problem, gpu):
        return None
    row_words, pitch = problem.row_bytes // problem.word, staging.pitch(problem)
    in_registers = min(MAX_ROWS, ACCUMULATOR_BYTES // problem.accumulator_bytes)
    if gpu.generation >= 10:  # from sm_100 on, that many would spill
        in_registers //= 2
    most = min(in_registers, gpu.shared_bytes // 3 // pitch)
    rows = 1 << max(1, staging.at_most(problem, most)).bit_length() - 1
    # Few blocks with long rows fit on an SM, so each needs enough threads for them to fill it.
    least = 256 if row_words > 512 else 128
    threads = min(MAX_THREADS, max(least, 2 * MAX_THREADS * rows * pitch // gpu.shared_bytes))
    width = ceil_div(row_words, ceil_div(row_words, threads))
    height = max(1, min(threads // width, gpu.shared_bytes // 8 // (rows * pitch)))
    block = round_up(width, WARP) if height == 1 else width, height

    batch, z_stride = [], partials * problem.slice_bytes // problem.word * problem.accumulator_bytes
    for axis in problem.batch:
        batch.append(replace(axis, z_stride=z_stride))
        z_stride *= axis.extent
    problem = replace(problem, batch=tuple(batch))
    staged = staging.Staging(problem, rows * height, block)
    config = KernelConfig(
        family="segment_sum_sorted",
        reason=f"indices may repeat, and {staged.reason}",
        word=problem.word,
        template_args=dict(
            Number=problem.epilogue.number.name,
            Item=f"u{item_bits}",
            RANK=len(staged.tiles),
            ROWS=rows,
        ),
        params=params.of(64, rows=staged.params, z_row_stride=staging.stacked(problem).z_stride),
        grid=(staged.blocks, 1),
        block=block,
        shared_bytes=staged.shared_bytes,
        further_pointers=("partials",),
    )
    return staging.if_fits(config, gpu)
