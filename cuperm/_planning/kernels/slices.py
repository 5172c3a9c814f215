"""Configures kernels/slices.cu. The constants were measured on an H100."""

from dataclasses import replace
from math import prod

from cuperm._layout import LINE, VECTOR_BYTES
from cuperm._planning import params
from cuperm._planning.hardware import Gpu, ceil_div, round_up
from cuperm._planning.problem import Axis, Problem
from cuperm._planning.program import KernelConfig

THREADS = 256
SLAB_SHARE = 12  # a slab of x may fill up to 1 / SLAB_SHARE of L2
MIN_SLAB_BYTES = 256
ALIGNED_SLAB_SHARE = 3  # for slabs of that least size, if it divides a slice
NARROW_SLAB_SHARE, NARROW_SLAB_READS = 2, 8  # for slabs of one line, and the reads of each slice


def suits(problem: Problem, can_stage: bool) -> bool:
    """Whether slices are long enough.

    Short slices waste sectors, and short unaligned ones are mostly ends, which are stored word by
    word.
    """
    if problem.word == VECTOR_BYTES:
        return problem.slice_bytes >= (256 if can_stage else 32)
    return problem.slice_bytes >= (1024 if can_stage else 48 if problem.word >= 4 else 192)


def unmirrored(problem: Problem) -> Problem | None:
    """If y's fastest axis runs backwards through x, returns the problem whose slices span it."""
    element = problem.slice_bytes
    if not (problem.batch and element == problem.word < VECTOR_BYTES):
        return None
    inner, *batch = problem.batch
    if (inner.x_stride, inner.y_stride) != (-element, element):
        return None
    end = (problem.x_misalignment + element) % VECTOR_BYTES  # it is the end that must be aligned
    return replace(
        problem, batch=tuple(batch), slice_bytes=inner.extent * element, x_misalignment=end
    )


def plan(
    problem: Problem, gpu: Gpu, mirrored: int = 0, *, may_sample: bool = False
) -> KernelConfig:
    """For a problem that `unmirrored` returned, `mirrored` is the size of an element in bytes.

    `may_sample` says that the kernel reads device indices.
    """
    y_alignment = problem.y_alignment(problem.permuted.y_stride)
    slice_vectors = ceil_div(problem.slice_bytes + VECTOR_BYTES - y_alignment, VECTOR_BYTES)
    slab = _slab_vectors(problem, gpu, slice_vectors)
    if samples := may_sample and not slab and _has_narrow_slabs(problem, gpu):
        slab = LINE // VECTOR_BYTES
    x_step = -VECTOR_BYTES if mirrored else VECTOR_BYTES
    axes, position = problem.walk(Axis(slab or slice_vectors, x_step, VECTOR_BYTES))
    if slab:
        slabs = Axis(ceil_div(slice_vectors, slab), slab * VECTOR_BYTES, slab * VECTOR_BYTES)
        axes = (*axes[: position + 1], slabs, *axes[position + 1 :])
    total = prod(axis.extent for axis in axes)
    # One load per thread is best, by 1%, unless the load is slow. It is slow if it has to be
    # shifted, if loads are scattered all over memory, or if it waits for an index that misses L1.
    is_scattered = problem.row_bytes > 2**26 and problem.slice_bytes < 2**20
    misses_l1 = (
        problem.has_per_row_indices or problem.permuted.extent > 2**15
    ) and not problem.scatters
    items = 2 if problem.word < VECTOR_BYTES or is_scattered or misses_l1 else 1
    bits = params.integer_bits(total, *problem.spans, (0, problem.x_extent))
    return KernelConfig(
        family="slices",
        reason=f"the data moves in contiguous slices of {problem.slice_bytes:,} bytes",
        word=problem.word,
        template_args=dict(
            Int=f"i{bits}",
            RANK=len(axes),
            AXIS=position,
            ITEMS=items,
            MIRRORED=mirrored,
            SLABS=slab > 0,
            SAMPLES=samples,
            STREAMS=slab > 0 or _rereads(problem, gpu),
        ),
        params=params.of(
            bits,
            vectors=total,
            stride=problem.index_stride,
            axes=params.axes(axes, bits),
            slice_bytes=problem.slice_bytes,
            x_span=params.span(problem.spans[0]),
        ),
        grid=(ceil_div(total, THREADS * items), 1),
        block=(THREADS, 1),
    )


def _rereads(problem: Problem, gpu: Gpu) -> bool:
    """Whether slices are read several times, while a result that exceeds L2 would evict them."""
    repeats = problem.stats and problem.permuted.extent >= 2 * problem.stats.used
    return bool(repeats and problem.word == VECTOR_BYTES and problem.row_bytes > gpu.l2_bytes)


def has_slabs(slices: int, slice_bytes: int, gpu: Gpu) -> bool:
    """Whether L2 keeps the smallest slab of that many slices."""
    share = ALIGNED_SLAB_SHARE if slice_bytes % MIN_SLAB_BYTES == 0 else SLAB_SHARE
    return slices * MIN_SLAB_BYTES <= gpu.l2_bytes // share


def _slab_vectors(problem: Problem, gpu: Gpu, slice_vectors: int) -> int:
    """The 16-byte vectors per slab, or 0 unless slices are read again after L2 has evicted them."""
    stats, room = problem.stats, gpu.l2_bytes // SLAB_SHARE
    if not stats or stats.is_local or problem.pick_stride:
        return 0
    used = stats.used
    misses_l2 = problem.permuted.extent >= 2 * used and used * problem.slice_bytes > 2 * room
    if not (misses_l2 and has_slabs(used, problem.slice_bytes, gpu)):
        return 0
    if problem.slice_bytes % MIN_SLAB_BYTES == 0:  # Other sizes of slab are up to 15% slower.
        slab_bytes = max(MIN_SLAB_BYTES, 1 << (room // used).bit_length() - 1)
        return slab_bytes // VECTOR_BYTES if slab_bytes < problem.slice_bytes else 0
    slabs = ceil_div(slice_vectors, room // used // LINE * LINE // VECTOR_BYTES)
    return round_up(ceil_div(slice_vectors, slabs), LINE // VECTOR_BYTES)


def _has_narrow_slabs(problem: Problem, gpu: Gpu) -> bool:
    """Whether x exceeds L2, but one line of each slice fits. A faster DRAM gains nothing."""
    used, room = problem.stats.used if problem.stats else 0, gpu.l2_bytes // NARROW_SLAB_SHARE
    return (
        not (problem.batch or gpu.has_fast_memory)
        and problem.word == VECTOR_BYTES
        and problem.slice_bytes % LINE == 0
        and used * LINE <= room < used * problem.slice_bytes * 4 // 5
        and problem.permuted.extent >= NARROW_SLAB_READS * used
    )
