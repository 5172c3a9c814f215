"""Plans for kernels/gather.cu."""

from math import gcd, prod

from cuperm._planning import arguments
from cuperm._planning.layout import SLOT
from cuperm._planning.plan import Gpu, Plan, ceil_div
from cuperm._planning.problem import Axis, Problem

THREADS = 256
ITEMS = 4


def plan(
    problem: Problem,
    gpu: Gpu,
    reason: str,
    pack_cap: int = 16,
    items: int | None = None,
    threads: int = THREADS,
) -> Plan:
    word = problem.word
    axes, position = problem.walk()
    pack = 1
    if items is None and problem.rows * problem.row_bytes // word <= gpu.multiprocessors * 256:
        pack_cap, threads = 1, 128
    if problem.slice_bytes > word:
        axes, position = (Axis(problem.slice_bytes // word, word, word), *axes), position + 1
    elif axes[position].y_stride == word:
        strides = (axis.y_stride for axis in problem.batch)
        pack = min(gcd(SLOT, problem.row_bytes, problem.y_phase, *strides) // word, pack_cap)
        axes = (Axis(axes[0].extent // pack, 0, pack * word), *axes[1:])
    packs = prod(axis.extent for axis in axes)
    if items is None:
        items = ITEMS if pack == 1 and packs > gpu.multiprocessors * 2048 else 1
    bits = arguments.integer_bits(packs, problem.x_span, problem.y_span)
    fields = [packs, problem.permuted.x_stride, *arguments.axes(axes, bits)]
    return Plan(
        family="gather",
        reason=reason,
        word=word,
        constants=(f"i{bits}", len(axes), position, pack, items),
        grid=(ceil_div(packs, threads * items), 1),
        block=(threads, 1),
        shared_bytes=0,
        shape=arguments.packed(bits, fields),
    )
