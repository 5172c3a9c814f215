"""Configures kernels/gather.cu. The constants were measured on an H100."""

from math import prod

from cuperm._layout import VECTOR_BYTES
from cuperm._planning import params
from cuperm._planning.hardware import Gpu, ceil_div
from cuperm._planning.problem import Axis, Problem
from cuperm._planning.program import KernelConfig

THREADS = 256


def plan(
    problem: Problem, gpu: Gpu, reason: str, *, may_vectorize: bool = True, may_keep: bool = False
) -> KernelConfig:
    """With `may_keep`, the launch also copies the device indices, if it has a thread for each."""
    word = problem.word
    axes, position = problem.walk()
    vector = 1
    # One word per thread has the lowest latency, as long as that does not fill the GPU.
    is_tiny = problem.rows * problem.row_bytes // word <= gpu.multiprocessors * THREADS
    if problem.slice_bytes > word:
        inner = Axis(problem.slice_bytes // word, word, word, word * problem.adds)
        axes, position = problem.walk(inner)
    elif problem.permuted.y_stride == word and may_vectorize and not (is_tiny or problem.scatters):
        vector = problem.y_alignment(problem.row_bytes) // word
        axes = (Axis(axes[0].extent // vector, 0, vector * word), *axes[1:])
    vectors = prod(axis.extent for axis in axes)
    # On a full GPU, narrow words need several loads in flight per thread.
    is_narrow = vector * word < VECTOR_BYTES and vector <= 2
    items = 4 if is_narrow and vectors > gpu.multiprocessors * 2048 else 1
    threads = THREADS // 2 if is_tiny else THREADS
    bits = params.integer_bits(vectors, *problem.spans, (0, problem.x_extent))
    return KernelConfig(
        family="gather",
        reason=reason,
        word=word,
        template_args=dict(
            Epilogue=problem.epilogue,
            Int=f"i{bits}",
            RANK=len(axes),
            AXIS=position,
            VECTOR=vector,
            ITEMS=items,
            KEEPS=may_keep and vector == items == 1,
        ),
        params=params.of(
            bits, vectors=vectors, stride=problem.index_stride, axes=params.axes(axes, bits)
        ),
        grid=(ceil_div(vectors, threads * items), 1),
        block=(threads, 1),
        further_pointers=("kept_indices", "addend"),
    )
