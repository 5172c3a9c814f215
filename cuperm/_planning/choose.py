"""Which kernel family takes a problem, and how many launches a call needs."""

from dataclasses import dataclass
from functools import lru_cache

from cuperm._planning import gather, rows, slices
from cuperm._planning.layout import Layout, overlap
from cuperm._planning.plan import Gpu, Plan
from cuperm._planning.problem import Problem, simplify


@dataclass(frozen=True)
class Route:
    """`permute` writes the output; or a C-contiguous temporary, which `copy_back` then moves."""

    permute: Plan
    copy_back: Plan | None = None


@lru_cache(maxsize=1024)
def route(x: Layout, y: Layout, axis: int, gpu: Gpu, distance: int | None = None) -> Route:
    """Plans a call. `distance` is y's address less x's, given when their spans intersect."""
    problem = simplify(x, y, axis)
    if distance is None or not overlap(x, y, distance):
        return Route(choose(problem, gpu))
    same_strides = all(a.x_stride == a.y_stride for a in problem.batch)
    if distance == 0 and same_strides and (in_place := rows.plan(problem, gpu, in_place=True)):
        return Route(in_place)
    temporary = x.fresh()
    return Route(
        choose(simplify(x, temporary, axis), gpu), choose(simplify(temporary, y, None), gpu)
    )


def choose(problem: Problem, gpu: Gpu) -> Plan:
    is_small = problem.rows * problem.row_bytes < gpu.multiprocessors * 3072
    staged = None if is_small else rows.plan(problem, gpu)
    if slices.suits(problem, can_stage=staged is not None):
        return slices.plan(problem)
    if staged and staged.grid[0] * staged.grid[1] >= gpu.multiprocessors // 4:
        return staged
    if staged or is_small:
        return gather.plan(problem, gpu, "there are too few rows for staging to pay")
    return gather.plan(problem, gpu, "a row is not contiguous, or exceeds shared memory")
