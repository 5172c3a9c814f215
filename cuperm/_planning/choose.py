"""Which kernel family takes a problem, and how many launches a call needs."""

from dataclasses import dataclass
from functools import lru_cache

from cuperm._planning import gather, groups, rows, slices, tiles
from cuperm._planning.layout import Layout, overlap
from cuperm._planning.plan import Gpu, Plan
from cuperm._planning.problem import Problem, simplify

# Under this for each SM, the direct gather has finished before a staged tile is in (on an H100).
SMALL_BYTES = 2048


@dataclass(frozen=True)
class Route:
    """`first` writes the output; or a C-contiguous temporary, which `copy_back` then moves."""

    first: Plan
    copy_back: Plan | None = None
    swapped: bool = False  # a sum's operands go to the kernel in the other order


@lru_cache(maxsize=1024)
def route(
    inputs: tuple[Layout, ...],
    y: Layout,
    axis: int | None,
    gpu: Gpu,
    distances: tuple[int | None, ...] = (),
) -> Route:
    """Plans to permute one input on `axis`; or with no axis, to copy one or add two.

    `distances` are y's address less each input's, where their spans intersect.
    """
    overlapping = [
        (x, distance)
        for x, distance in zip(inputs, distances, strict=False)
        if distance is not None and overlap(x, y, distance)
    ]
    if all(distance == 0 and x.walks_like(y) for x, distance in overlapping):
        if not overlapping or axis is None:  # each thread reads an element before it writes it
            return _direct(inputs, y, axis, gpu)
        if in_place := rows.plan(simplify(y, y, axis), gpu, in_place=True):
            return Route(in_place)
    temporary = y.fresh()
    direct = _direct(inputs, temporary, axis, gpu)
    return Route(direct.first, choose(simplify(temporary, y, None), gpu), direct.swapped)


def _direct(inputs: tuple[Layout, ...], y: Layout, axis: int | None, gpu: Gpu) -> Route:
    problem = simplify(inputs[0], y, axis, *inputs[1:])
    if problem.adds and not groups.is_transposition(problem):
        # Only the first operand can be the reason for staging.
        return Route(choose(simplify(inputs[1], y, None, inputs[0]), gpu), swapped=True)
    return Route(choose(problem, gpu))


def choose(problem: Problem, gpu: Gpu) -> Plan:
    is_small = problem.rows * problem.row_bytes < gpu.multiprocessors * SMALL_BYTES
    if not is_small and tiles.suits(problem):
        return tiles.plan(problem, gpu)
    staged = None if is_small or not problem.permutes else rows.plan(problem, gpu)
    if not problem.adds and slices.suits(problem, can_stage=staged is not None):
        return slices.plan(problem)
    if staged and staged.grid[0] * staged.grid[1] >= gpu.multiprocessors // 4:
        return staged
    if staged or is_small:
        return gather.plan(problem, gpu, "there are too few rows for staging to pay")
    return gather.plan(problem, gpu, "a row is not contiguous, or exceeds shared memory")
