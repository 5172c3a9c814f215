"""Plans for kernels/slices.cu. The constants were measured on an H100."""

from dataclasses import replace
from math import prod

from cuperm._layout import SLOT
from cuperm._planning import arguments
from cuperm._planning.hardware import ceil_div, gcd
from cuperm._planning.problem import Axis, Problem
from cuperm._planning.program import Plan

THREADS = 256


def suits(problem: Problem, can_stage: bool) -> bool:
    """Short slices waste sectors, and unaligned ones are mostly ends, stored word by word."""
    if problem.word == SLOT:
        return problem.slice_bytes >= (256 if can_stage else 32)
    return problem.slice_bytes >= (1024 if can_stage else 48 if problem.word >= 4 else 192)


def unmirrored(problem: Problem) -> Problem | None:
    """If y's fastest axis runs backwards through x, the problem whose slices span that axis."""
    element = problem.slice_bytes
    if not (problem.batch and element == problem.word < SLOT):
        return None
    inner, *batch = problem.batch
    if (inner.x_stride, inner.y_stride) != (-element, element):
        return None
    end = (problem.x_phase + element) % SLOT  # which is what has to be aligned
    return replace(problem, batch=tuple(batch), slice_bytes=inner.extent * element, x_phase=end)


def plan(problem: Problem, mirrored: int = 0) -> Plan:
    """For a problem from `unmirrored`, `mirrored` is the size of an element."""
    y_alignment = gcd(SLOT, problem.y_phase, *(axis.y_stride for axis in problem.axes))
    slots = ceil_div(problem.slice_bytes + SLOT - y_alignment, SLOT)
    axes, position = problem.walk(Axis(slots, -SLOT if mirrored else SLOT, SLOT))
    total = prod(axis.extent for axis in axes)
    # One load a thread is best, by 1%, unless it is slow: shifted, or from all over memory.
    is_scattered = problem.row_bytes > 2**26 and problem.slice_bytes < 2**20
    items = 2 if problem.word < SLOT or is_scattered else 1
    bits = arguments.integer_bits(total, *problem.spans)
    fields = [total, problem.permuted.x_stride, *arguments.axes(axes, bits)]
    return Plan(
        family="slices",
        reason=f"the data moves in runs of {problem.slice_bytes:,} bytes",
        word=problem.word,
        constants=(f"i{bits}", len(axes), position, items, mirrored),
        grid=(ceil_div(total, THREADS * items), 1),
        block=(THREADS, 1),
        shared_bytes=0,
        shape=arguments.packed(bits, [*fields, problem.slice_bytes, *problem.spans[0]]),
    )
