"""Checks device indices, either with kernels/validate.cu or with an extra block of a launch."""

from dataclasses import replace

from cuperm._planning import params
from cuperm._planning.hardware import MAX_THREADS, Gpu, ceil_div
from cuperm._planning.kernels.device_indices import IndexReader
from cuperm._planning.problem import UNIT_AXIS, Axis, merged
from cuperm._planning.program import ERROR_FLAG, INDICES, KernelConfig, Ref, Stage
from cuperm._task import DeviceIndices

THREADS, ITEMS = 256, 4  # ITEMS is as in the kernel
ONE_BLOCK_LENGTH = 2 * ITEMS * MAX_THREADS  # up to here, one block beats zeroing a global bitmap

# A checking block reads CHECKED_ITEMS indices per thread in each round, as in
# kernels/assertions.cuh. FREE_ROUNDS rounds cost less than a launch, and every ROUND_BYTES bytes
# that the other blocks move hide one more round.
CHECKED_ITEMS, FREE_ROUNDS, ROUND_BYTES = 8, 4, 2**22
MAX_CHECKED = 2**16  # every block of the launch gets the bitmap's shared memory


def with_checking_block(config: KernelConfig, length: int, nbytes: int) -> KernelConfig | None:
    """Adds a checking block to a launch that writes `nbytes` bytes with one permutation.

    Returns None if that block would delay the launch.
    """
    rounds = FREE_ROUNDS + nbytes // ROUND_BYTES
    if length > MAX_CHECKED or length > rounds * CHECKED_ITEMS * config.block[0]:
        return None
    return replace(config, grid=(config.grid[0] + 1, 1), shared_bytes=4 * ceil_div(length, 32))


def launch(
    stage: Stage, indices: DeviceIndices, axis: int, size: int, gpu: Gpu, ref: Ref = INDICES
) -> None:
    """Puts a check first in the stage. It reads each index once, even if that is broadcast."""
    layout = indices.layout
    each = [Axis(n, stride, 0) for n, stride in zip(layout.shape, layout.strides, strict=True)]
    along = [each.pop(axis)] if indices.permutes else []
    rows = merged(sorted((a for a in each if a.extent > 1 and a.x_stride), key=_stride_size))
    count, share, threads, space = size if along else 1, ITEMS * THREADS, THREADS, "NONE"
    for at, row in enumerate(rows):
        rows[at], count = replace(row, y_stride=count if along else 0), count * row.extent
    axes = sorted([*along, *rows], key=_stride_size) or [UNIT_AXIS]
    if along:
        has_rows = 2 * count >= gpu.multiprocessors * size and size <= 4 * gpu.shared_bytes
        is_local = axes[0] is along[0] and (size <= ONE_BLOCK_LENGTH or has_rows)
        space = "SHARED" if is_local else "GLOBAL"
        if is_local:
            share, threads = max(1, share // size) * size, THREADS if size <= share else MAX_THREADS
    bits = params.integer_bits(count, layout.span)
    config = KernelConfig(
        family="validate",
        reason="the device indices must be checked",
        word=4,
        template_args=dict(
            Int=f"i{bits}", RANK=len(axes), BITMAP=space, PADS=indices.pad is not None
        ),
        params=params.of(bits, count=count, share=share, axes=params.axes(axes, bits)),
        grid=(ceil_div(count, share), 1),
        block=(threads, 1),
        shared_bytes=4 * ceil_div(share, 32) if space == "SHARED" else 0,
        further_pointers=("bitmap",),
    )
    bitmap = stage.new_scratch(4 * ceil_div(count, 32), True) if space == "GLOBAL" else None
    reader = IndexReader.of(indices, 0, size)._replace(asserts=indices.asserts)
    target = ref if indices.asserts else ERROR_FLAG
    stage.launch(reader.as_lookup_of(config), ref, target, bitmap=bitmap)
    stage.launches.insert(0, stage.launches.pop())


def _stride_size(axis: Axis) -> int:
    return abs(axis.x_stride)
