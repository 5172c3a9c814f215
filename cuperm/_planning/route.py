"""The launches that a call needs."""

from dataclasses import dataclass, replace
from functools import lru_cache

from cuperm._planning import groups, patterns
from cuperm._planning.choose import choose, in_place
from cuperm._planning.layout import Layout, overlap
from cuperm._planning.long_rows import SHORT_LENGTH
from cuperm._planning.plan import Gpu, Plan
from cuperm._planning.problem import simplify
from cuperm._planning.structure import Structure


@dataclass(frozen=True)
class Route:
    """`plans` write the output; or a C-contiguous temporary, which `copy_back` then moves."""

    plans: tuple[Plan, ...]
    copy_back: Plan | None = None
    swapped: bool = False  # a sum's operands go to the kernel in the other order


@lru_cache(maxsize=1024)
def route(
    inputs: tuple[Layout, ...],
    y: Layout,
    axis: int | None,
    gpu: Gpu,
    distances: tuple[int | None, ...] = (),
    structure: Structure | None = None,
) -> Route:
    """Plans to permute one input on `axis`; or with no axis, to copy one or add two.

    `distances` are y's address less each input's, where their spans intersect. With no `structure`,
    nothing is known of the indices and nothing can be planned from them.
    """
    overlapping = [
        (x, distance)
        for x, distance in zip(inputs, distances, strict=False)
        if distance is not None and overlap(x, y, distance)
    ]
    if all(distance == 0 and x.walks_like(y) for x, distance in overlapping):
        if not overlapping or axis is None:  # each thread reads an element before it writes it
            return _direct(inputs, y, axis, gpu, structure)
        if plan := in_place(simplify(y, y, axis), gpu, may_plan=structure is not None):
            return Route((plan,))
    temporary = y.fresh()
    direct = _direct(inputs, temporary, axis, gpu, structure)
    return replace(direct, copy_back=choose(simplify(temporary, y, None), gpu))


def _direct(
    inputs: tuple[Layout, ...], y: Layout, axis: int | None, gpu: Gpu, structure: Structure | None
) -> Route:
    if structure and axis is not None:
        return Route(_knowing(structure, inputs[0], y, axis, gpu))
    problem = simplify(inputs[0], y, axis, *inputs[1:])
    if problem.adds and not groups.is_transposition(problem):
        # Only the first operand can be the reason for staging.
        return Route((choose(simplify(inputs[1], y, None, inputs[0]), gpu),), swapped=True)
    return Route((choose(problem, gpu),))


def _knowing(structure: Structure, x: Layout, y: Layout, axis: int, gpu: Gpu) -> tuple[Plan, ...]:
    problem = simplify(x, y, axis)
    by_index = choose(problem, gpu, may_plan=True)
    is_slowed = by_index.family == "rows" and patterns.crowds_banks(structure, problem)
    if x.shape[axis] <= SHORT_LENGTH and not (by_index.tables or is_slowed):
        return (by_index,)
    if structure.views:
        copies = patterns.as_copies(x, y, axis, structure.views)
        return tuple(
            replace(choose(copy, gpu), offsets=offsets, view=view)
            for view, (copy, offsets) in zip(structure.views, copies, strict=True)
        )
    if structure.run > 1:
        by_runs = choose(patterns.in_runs(x, y, axis, structure.run), gpu, may_plan=True)
        if by_runs.family != "gather" or not by_index.tables:
            return (replace(by_runs, by_runs=True),)
    return (by_index,)
