"""Converts factors to the views and index tables that the planners take."""

from itertools import pairwise
from math import gcd, inf, prod

import numpy as np

from cuperm._fuse.chain import Route
from cuperm._fuse.factors import Factor, Factors, Offsets, summed
from cuperm._indices.static import StaticIndices
from cuperm._indices.statistics import FILL, stats_of
from cuperm._layout import dense_strides
from cuperm._ops.static import SEARCHED_LENGTH
from cuperm._task import Lookup, Outer

# This limits the tables that the host handles, so that learning stays under a second.
MAX_ENTRIES = 2**22
# Two tables are merged into one if that has at most MERGED_ENTRIES entries, because more kernels
# accept a single table. If the inner table is scattered along both arrays, the merged table is only
# as fast while a plane fits in shared memory, so the limit is MERGED_ROWS.
MERGED_ROWS, MERGED_ENTRIES = 2**14, 2**18
MERGED_FRAGMENTS = 2**15


def forward_route(factors: Factors, origin: int = 0, is_dense: bool = True) -> Route | None:
    """Returns the route for these factors, or None if a table would be too large.

    The offsets count from element `origin` of the input.
    """
    if (each := _with_few_tables(list(factors.each))) is None:
        return None
    x: list[tuple[int, int]] = []
    extents: list[int] = []
    tables: list[tuple[int, Offsets]] = []  # Each table with its axis
    outer = None
    for factor in each:
        if factor.table is not None and len(factor.table) > 1:
            outer = Outer(len(x), "sections")
            x, extents = [*x, (1, 0)], [*extents, len(factor.table)]
        if factor.table is None or factor.steps > 1:
            x, extents = [*x, (factor.steps, factor.stride)], [*extents, factor.steps]
        if factor.table is not None:
            tables.append((len(x), factor.table.ravel()))
            x, extents = [*x, (0, 0)], [*extents, factor.table.shape[1]]
    origin += factors.base + sum(factor.lead for factor in each)
    y = tuple(zip(extents, dense_strides(tuple(extents)), strict=True))
    if not tables:
        return Route(tuple(x), y, origin, is_dense=is_dense)

    # The inner table is the one with the smaller unit, and its unit must divide that of the outer
    # table. A table that only fills has no unit, and takes that of the inner table.
    tables.sort(key=lambda pair: _unit(pair[1]) or inf)
    units = [gcd(*(_unit(table) for _, table in tables)) or 1]
    units += [_unit(table) or units[0] for _, table in tables[1:]]
    indices = [table // unit for (_, table), unit in zip(tables, units, strict=True)]
    for (axis, _), unit, own in zip(tables, units, indices, strict=True):
        x[axis] = int(own.max()) + 1, unit
    axis, size = tables[0][0], x[tables[0][0]][0]
    if max(x[at][0] for at, _ in tables) >= 2**31:
        return None
    static = StaticIndices(np.concatenate(indices), False, max(x[at][0] for at, _ in tables))
    if outer := outer or (Outer(tables[1][0], "picks") if len(tables) > 1 else None):
        stats = stats_of(indices[0][: extents[axis]])
        stats = stats._replace(fills=bool((static.indices == FILL).any()))
        lookup = Lookup(axis, stats=stats, outer=outer)
    elif static.stats:
        lookup = Lookup(axis, stats=static.stats)
    else:
        lookup = Lookup(axis, static.structure if size > SEARCHED_LENGTH else None)
    return Route(tuple(x), y, origin, lookup, static, is_dense)


def _unit(table: Offsets) -> int:
    """Returns a table's unit, which is the greatest common divisor of its entries."""
    return int(np.gcd.reduce(table[table != FILL]))


def _with_few_tables(each: list[Factor]) -> list[Factor] | None:
    """Merges tables, and the strides between them, until the kernels can handle what is left."""
    while len(at := [a for a, factor in enumerate(each) if factor.table is not None]) > 1:
        pairs = (each[a : b + 1] for a, b in pairwise(at))
        sizes = [prod(factor.extent for factor in pair) for pair in pairs]
        first = sizes.index(least := min(sizes))
        inner = each[-1].table
        is_scattered = inner is not None and _unit(inner) == 1 and not stats_of(inner[0]).is_in_runs
        limit = MERGED_ROWS if is_scattered else MERGED_ENTRIES
        if len(at) == 2 and least > limit and all(each[a].steps == 1 for a in at):
            break
        if least > MAX_ENTRIES:
            return None
        merged = slice(at[first], at[first + 1] + 1)
        each[merged] = [Factor(table=Factors(0, tuple(each[merged])).offsets()[None])]
    return each


def summing_route(factors: Factors, size: int) -> Route | None:
    """Returns the adjoint's route for a chain that repeats elements, or None if it is too large.

    The chain's input has `size` elements. A digit of the result is *free* if its stride walks one
    digit of the input that no other term touches. Free digits remain strides. All the other digits
    are combined into one map, which reads one axis of the input.
    """
    digits = _digits(factors)
    extents = [digit.steps for digit in digits]
    y_strides = dense_strides(tuple(extents))
    free = {at for at, digit in enumerate(digits) if _is_free(at, digits, factors, size)}
    while True:
        gaps, groups = _gaps([digits[at] for at in free], size), _groups(len(digits), free)
        between = {at for at in free if groups and groups[0][0] < at < groups[-1][0]}
        whole = prod(extents[groups[0][0] : groups[-1][-1] + 1]) if groups else 1
        if len(gaps) > 1:
            free -= {at for at in free if gaps[0][1] < digits[at].stride < gaps[-1][1]}
        elif len(groups) > 2 or (between and whole <= MERGED_FRAGMENTS):
            free -= between
        else:
            break
    map_size, unit = (*gaps, (1, 1))[0]
    counts = [prod(extents[at] for at in group) for group in groups]
    if max(map_size, prod(counts)) > MAX_ENTRIES:
        return None
    terms, at = [np.array([factors.base])], 0
    for factor in factors.each:
        is_sectioned = factor.table is not None and factor.steps > 1
        if at + is_sectioned not in free:
            terms.append(factor.terms())
        elif is_sectioned:
            terms.append(factor._replace(steps=1).terms())
        at += 3 if is_sectioned else 1
    static = StaticIndices(summed(terms) // unit, False, map_size)
    assert static.stats

    x = [(extents[at], y_strides[at]) for at in sorted(free)]
    y = [(extents[at], digits[at].stride) for at in sorted(free)]
    x += [(count, y_strides[group[-1]]) for count, group in zip(counts, groups, strict=True)]
    y += [(1, 0)] * (len(groups) - 1) + [(map_size, unit)]
    outer = Outer(len(x) - 2, "fragments") if len(groups) > 1 else None
    lookup = Lookup(len(x) - 1, inverse=True, stats=static.stats.inverted(map_size), outer=outer)
    return Route(tuple(x), tuple(y), 0, lookup, static)


def _digits(factors: Factors) -> list[Factor]:
    """Returns one factor for each digit of the result.

    A digit that indexes a table has its extent in `steps`, and keeps that table.
    """
    digits = []
    for factor in factors.each:
        if factor.table is None:
            digits.append(factor)
            continue
        sections, length = factor.table.shape
        if factor.steps > 1:
            digits += [Factor(sections, 0, factor.table), Factor(factor.steps, factor.stride)]
        digits.append(Factor(length, 0, factor.table))
    return digits


def _is_free(at: int, digits: list[Factor], factors: Factors, size: int) -> bool:
    steps, stride, table = digits[at]
    if table is not None or stride <= 0 or size % (period := steps * stride):
        return False
    below = factors.base % period
    below += sum(int((each[each != FILL] % period).max(initial=0)) for each in factors.tables)
    for other in digits[:at] + digits[at + 1 :]:
        if other.table is None and other.stride % period:
            other_period = other.steps * other.stride
            if other.stride > 0 and stride % other_period and size % other_period == 0:
                return False  # The two could not both be digits of the input.
            below += (other.steps - 1) * abs(other.stride)
    return below < stride


def _gaps(free: list[Factor], size: int) -> list[tuple[int, int]]:
    """Returns each run of input digits that are not free, as extent and stride, fastest first."""
    gaps, reached = [], 1
    for steps, stride, _ in [*sorted(free, key=lambda digit: digit.stride), Factor(1, size)]:
        if stride > reached:
            gaps.append((stride // reached, reached))
        reached = stride * steps
    return gaps


def _groups(count: int, free: set[int]) -> list[list[int]]:
    """Returns the runs of consecutive digits of the result that are not free."""
    groups: list[list[int]] = []
    for at in sorted(set(range(count)) - free):
        if not groups or groups[-1][-1] + 1 < at:
            groups.append([])
        groups[-1].append(at)
    return groups
