"""Plans for kernels/slices.cu."""

from math import gcd, prod

from cuperm._planning import arguments
from cuperm._planning.layout import SLOT
from cuperm._planning.plan import Plan, ceil_div
from cuperm._planning.problem import Axis, Problem

THREADS = 128
ITEMS = 1


def suits(problem: Problem, can_stage: bool) -> bool:
    if problem.word == SLOT:
        return problem.slice_bytes >= (256 if can_stage else 32)
    return problem.slice_bytes >= (1024 if can_stage else 48)


def plan(problem: Problem, items: int = ITEMS, threads: int = THREADS) -> Plan:
    outer, position = problem.walk()
    y_alignment = gcd(SLOT, problem.y_phase, *(axis.y_stride for axis in outer))
    slots = ceil_div(problem.slice_bytes + SLOT - y_alignment, SLOT)
    axes = (Axis(slots, SLOT, SLOT), *outer)
    total = prod(axis.extent for axis in axes)
    bits = arguments.integer_bits(total, problem.x_span, problem.y_span)
    fields = [total, problem.permuted.x_stride, *arguments.axes(axes, bits)]
    return Plan(
        family="slices",
        reason=f"each index selects {problem.slice_bytes:,} contiguous bytes",
        word=problem.word,
        constants=(f"i{bits}", len(axes), position + 1, items),
        grid=(ceil_div(total, threads * items), 1),
        block=(threads, 1),
        shared_bytes=0,
        shape=arguments.packed(bits, [*fields, problem.slice_bytes, *problem.x_span]),
    )
