"""Splits a problem's axes into the three groups of kernels/tiles.cu."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod

from cuperm._layout import LINE, SECTOR, VECTOR_BYTES
from cuperm._planning.hardware import gcd
from cuperm._planning.problem import UNIT_AXIS, Axis, Problem

# A group that has reached this extent wastes little on its last, partial tile.
LONG_ENOUGH = 2048
WHOLE_TILES = 256  # a multiple of this extent has no partial tile


@dataclass(frozen=True)
class Groups:
    """The groups A, B and M. Each lists its fastest axis first."""

    a: tuple[Axis, ...]  # contiguous in x
    b: tuple[Axis, ...]  # contiguous in y
    m: tuple[Axis, ...]
    a_bytes: int  # the length of a run of x along all of A
    b_bytes: int  # the same for y and B
    z_is_staged: bool  # there is an addend, and it is traversed like x rather than like y
    x_alignment: int  # the alignment of the runs along A, in bytes, up to a cache line
    y_alignment: int  # the same for the runs along B


def extent(group: Sequence[Axis]) -> int:
    return prod(axis.extent for axis in group)


def nearness(stride: int) -> int:
    """A sort key that puts the fastest axis first. A broadcast axis is never worth following."""
    return abs(stride) or 2**64


def fastest(problem: Problem, stride: Callable[[Axis], int]) -> Axis:
    return min(problem.axes or [UNIT_AXIS], key=lambda axis: nearness(stride(axis)))


def is_transposition(problem: Problem) -> bool:
    return fastest(problem, lambda a: a.x_stride) is not fastest(problem, lambda a: a.y_stride)


def read_forwards(copy: Problem) -> tuple[Problem, int, int]:
    """Flips an axis if needed, so that tiles read x at ascending addresses.

    Returns the equivalent copy, and the byte offsets at which its x and y start.
    """
    axis = fastest(copy, lambda a: a.x_stride)
    if axis.x_stride >= 0 or not is_transposition(copy):
        return copy, 0, 0
    offsets = x, y = (axis.extent - 1) * axis.x_stride, (axis.extent - 1) * axis.y_stride
    flipped = Axis(axis.extent, -axis.x_stride, -axis.y_stride)
    spans = ((begin - by, end - by) for (begin, end), by in zip(copy.spans, offsets, strict=True))
    batch = tuple(flipped if each is axis else each for each in copy.batch)
    copy = replace(copy, x_misalignment=(copy.x_misalignment + x) % VECTOR_BYTES)
    copy = replace(copy, y_misalignment=(copy.y_misalignment + y) % VECTOR_BYTES)
    return replace(copy, batch=batch, spans=tuple(spans)), x, y


def split(problem: Problem) -> Groups:
    """Grows A and B in turn, until each is long, is a whole number of tiles, or cannot grow."""
    a, b = [fastest(problem, lambda a: a.x_stride)], [fastest(problem, lambda a: a.y_stride)]
    z_is_staged = problem.adds and nearness(a[0].z_stride) < nearness(b[0].z_stride)
    rest = [axis for axis in problem.axes if axis is not a[0] and axis is not b[0]]

    def continuation(group: list[Axis]) -> Axis | None:
        so_far, first = extent(group), group[0]
        if not rest or so_far >= LONG_ENOUGH or so_far % WHOLE_TILES == 0:
            return None
        side = 0 if group is a else 1  # x or y, in `Axis.strides`
        z_goes_along = (group is a) == z_is_staged
        for axis in rest:
            follows = axis.strides[side] == so_far * first.strides[side]
            if follows and (not z_goes_along or axis.z_stride == so_far * first.z_stride):
                return axis
        return None

    while growing := [(group, axis) for group in (a, b) if (axis := continuation(group))]:
        group, axis = min(growing, key=lambda pair: extent(pair[0]))
        group.append(axis)
        rest = [other for other in rest if other is not axis]
    # Ordering M like y gains up to 6%. Shorter runs of x share sectors, and longer ones gain
    # nothing from it.
    if 2 * SECTOR <= extent(a) * problem.slice_bytes < 2048:
        rest.sort(key=lambda axis: nearness(axis.y_stride))
    else:
        rest.sort(key=lambda axis: min(nearness(axis.x_stride), nearness(axis.y_stride)))
    return Groups(
        a=tuple(a),
        b=tuple(b),
        m=tuple(rest) or (Axis(1, 0, 0),),  # UNIT_AXIS itself could be taken for `permuted`
        a_bytes=extent(a) * problem.slice_bytes,
        b_bytes=extent(b) * problem.slice_bytes,
        z_is_staged=z_is_staged,
        x_alignment=gcd(LINE, problem.x_misalignment, *(axis.x_stride for axis in (*b, *rest))),
        y_alignment=gcd(LINE, problem.y_misalignment, *(axis.y_stride for axis in (*a, *rest))),
    )
