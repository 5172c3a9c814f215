"""Plans and tables for kernels/accumulate.cu. The constants were measured on an H100."""

from dataclasses import dataclass, replace
from math import prod

import numpy as np
from numpy.typing import NDArray

from cuperm._layout import SECTOR, SLOT
from cuperm._planning import arguments
from cuperm._planning.families.lists import levels_of, total_bytes
from cuperm._planning.families.long_rows import joined
from cuperm._planning.hardware import WARP, Gpu, ceil_div, round_up
from cuperm._planning.problem import Axis, Problem
from cuperm._planning.program import Plan

THREADS = 256
OF_PARTIALS = 2**31  # as in the kernel


def _shared_rows(problem: Problem) -> int:
    """That one thread adds up, for one read of its list."""
    is_coalesced = problem.slice_bytes >= SECTOR or (problem.mapping and problem.mapping.is_local)
    if problem.word == SLOT or not is_coalesced:  # scattered reads of more rows would flush L1
        return 1
    return 2 if problem.word >= 4 and problem.x_extent >= 4 * problem.permuted.extent else 4


def plans(problem: Problem, gpu: Gpu) -> tuple[list[tuple[Plan, int]], Plan, int]:
    """Each level's launch and its offset in the scratch memory; the result's; and that memory."""
    assert problem.mapping
    word, lists, shared = problem.word, Lists.of(problem), _shared_rows(problem)
    inner = [Axis(problem.slice_bytes // word, word, word)] if problem.slice_bytes > word else []
    walked, position = problem.walk(*inner)
    # The partial sums lie as the result does, with their own number in place of its lists.
    axes, nbytes = [], total_bytes(problem)
    for at, axis in enumerate(walked):
        axes.append(replace(axis, z_stride=nbytes if lists.partials else 0))
        nbytes *= lists.partials if at == position else axis.extent
    z_step = axes[position].z_stride
    axes[position] = replace(axes[position], z_stride=0)

    def plan(axes: list[Axis], first: int, reason: str) -> Plan:
        is_long = inner and inner[0].extent >= 2 * WARP
        along = 0 if is_long else next(a for a in range(len(inner), len(axes)) if a != position)
        rows = shared if gpu.has_spare(prod(axis.extent for axis in axes), shared) else 1
        axes[along], rows, spread = arguments.spread(axes[along], rows, 8 if is_long else 1)
        threads = prod(axis.extent for axis in axes)
        bits = arguments.integer_bits(max(threads, lists.units_at), *problem.spans, (0, nbytes))
        fields = [threads, problem.permuted.x_stride, z_step, first, lists.units_at]
        return Plan(
            family="accumulate",
            reason=reason,
            word=word,
            constants=(
                *(problem.finish, f"u{lists.entry_bits}", lists.partials > 0),
                *(f"i{bits}", len(axes), position, along, rows, first > 0),
            ),
            grid=(ceil_div(threads, THREADS), 1),
            block=(THREADS, 1),
            shared_bytes=0,
            shape=arguments.packed(bits, [*fields, *arguments.axes(axes, bits), *spread]),
            tables=lists,
        )

    levels, made = [], 0
    for count in problem.mapping.levels:
        into_scratch = [replace(axis, y_stride=axis.z_stride) for axis in axes]
        into_scratch[position] = Axis(count, 0, z_step)
        reason = f"long sums are cut into {count:,} pieces"
        levels.append((plan(into_scratch, lists.size + made, reason), made * z_step))
        made += count
    return levels, plan(axes, 0, "indices repeat, and rows are not staged"), nbytes


@dataclass(frozen=True)
class Lists:
    """A list for each place of the result, and then for each partial sum. The sections are:

    starts: u32 for each list and one more, its first unit; plus 2^31 if it adds partial sums
    units:  the entries, which are places of x in rising order, or numbers of partial sums

    A unit is one 32-bit entry, or four 16-bit ones of which the last may be all ones, for none.
    """

    size: int  # places of the result
    length: int  # places of x
    partials: int

    @classmethod
    def of(cls, problem: Problem) -> "Lists":
        assert problem.mapping
        return cls(problem.permuted.extent, problem.x_extent, sum(problem.mapping.levels))

    @property
    def entry_bits(self) -> int:
        return 16 if self.length < 2**16 else 32

    @property
    def units_at(self) -> int:
        return round_up(4 * (self.size + self.partials + 1), 8)

    def build(self, indices: NDArray[np.int64]) -> NDArray[np.uint8]:
        levels = zip(*levels_of(indices, self.size), strict=True)
        counts, entries, of_partials = map(np.concatenate, levels)
        unit = 4 if self.entry_bits == 16 else 1
        starts = np.append(0, np.cumsum(-(-counts // unit)))
        padding_before = unit * starts[:-1] - (np.cumsum(counts) - counts)
        units = np.full(unit * starts[-1], 2**self.entry_bits - 1, f"u{self.entry_bits // 8}")
        units[np.repeat(padding_before, counts) + np.arange(len(entries))] = entries
        starts[:-1] += OF_PARTIALS * of_partials
        return joined((0, self.units_at), starts.astype(np.uint32), units)
