"""Plans for kernels/validate.cu."""

from dataclasses import replace

from cuperm._piece import Given
from cuperm._planning import arguments
from cuperm._planning.families.reading import Reading
from cuperm._planning.hardware import MAX_THREADS, Gpu, ceil_div
from cuperm._planning.problem import UNIT_AXIS, Axis, merged
from cuperm._planning.program import Plan, Program, Ref, Scratch, X, Y

THREADS, ITEMS = 256, 4  # the second as in the kernel
ONE_BLOCK_LENGTH = 2 * ITEMS * MAX_THREADS  # up to here, that beats zeroing marks in memory


def program(given: Given, axis: int, size: int, gpu: Gpu) -> Program | None:
    """Each index is read once, however often it is broadcast. None if there are none."""
    layout = given.layout
    if not layout.nbytes:
        return None
    each = [Axis(n, stride, 0) for n, stride in zip(layout.shape, layout.strides, strict=True)]
    along = [each.pop(axis)] if given.permutes else []
    rows = merged(sorted((a for a in each if a.extent > 1 and a.x_stride), key=_nearness))
    count, share, threads, marks = size if along else 1, ITEMS * THREADS, THREADS, "NONE"
    for at, row in enumerate(rows):
        rows[at], count = replace(row, y_stride=count if along else 0), count * row.extent
    axes = sorted([*along, *rows], key=_nearness) or [UNIT_AXIS]
    if along:
        has_rows = 2 * count >= gpu.multiprocessors * size and size <= 4 * gpu.shared_bytes
        is_local = axes[0] is along[0] and (size <= ONE_BLOCK_LENGTH or has_rows)
        marks = "IN_BLOCK" if is_local else "IN_MEMORY"
        if is_local:
            share, threads = max(1, share // size) * size, THREADS if size <= share else MAX_THREADS
    bits = arguments.integer_bits(count, layout.span)
    plan = Plan(
        family="validate",
        reason="the indices are checked",
        word=4,
        constants=(f"i{bits}", len(axes), marks, given.pad is not None),
        grid=(ceil_div(count, share), 1),
        block=(threads, 1),
        shared_bytes=4 * ceil_div(share, 32) if marks == "IN_BLOCK" else 0,
        shape=arguments.packed(bits, [count, share, *arguments.axes(axes, bits)]),
    )
    scratch = (Scratch(4 * ceil_div(count, 32), True),) if marks == "IN_MEMORY" else ()
    launch = Reading.of(given, 0, size).launch(
        plan, X, Y, extra=Ref("scratch") if scratch else None
    )
    return Program((launch,), scratch)


def _nearness(axis: Axis) -> int:
    return abs(axis.x_stride)
