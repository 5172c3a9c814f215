"""Programs for the adjoint of a take: a sort of the indices, and then a segmented sum."""

from math import prod

from cuperm._indices.statistics import MAX_SEGMENT
from cuperm._layout import VECTOR_BYTES, Layout
from cuperm._planning import params
from cuperm._planning.builders.base import ProgramBuilder
from cuperm._planning.hardware import Gpu, round_up
from cuperm._planning.kernels import segment_sum, segment_sum_sorted
from cuperm._planning.kernels.device_indices import IndexReader
from cuperm._planning.kernels.sort import Sorting
from cuperm._planning.problem import UNIT_AXIS, Axis, Problem, merged, simplify, worst_case_stats
from cuperm._planning.program import INDICES, Ref, X
from cuperm._planning.select import fills_gpu
from cuperm._task import Task

WIDE_BYTES = 256  # from this slice size on, zeroing y costs more than finding segment starts


class TakeAdjointBuilder(ProgramBuilder):
    """The result is always a new array.

    x is summed along the axes of the indices, and along those that the take broadcast. Along any
    other axis in which the indices vary, each group of rows is sorted by itself.
    """

    def __init__(self, task: Task, gpu: Gpu) -> None:
        super().__init__(task, gpu)
        assert task.lookup and task.lookup.device_indices
        self.axis, self.indices = task.lookup.axis, task.lookup.device_indices

    def write(self, y: Layout, at: Ref) -> None:
        x, axis, size = self.x, self.axis, y.shape[self.axis]
        if not x.nbytes:
            self.run.cleared = y.nbytes
            return
        indices, long = self.indices.layout.broadcast(x.shape), _long_axes(x)
        summed = [a for a in long if a == axis or y.shape[a] == 1]
        grouped = [a for a in long if a not in summed and indices.strides[a]]
        sorting = Sorting(_axes(indices, summed), _axes(indices, grouped), size, self.gpu)
        terms, source = self._terms(summed)
        numbers = [0] * len(x.shape)
        for position, a in enumerate(grouped):
            numbers[a] = prod(x.shape[inner] for inner in grouped[:position])
        groups = Layout(y.shape, tuple(numbers), 1, 0) if grouped else None
        stats = worst_case_stats(sorting.positions, size)
        self._add(simplify(terms, y, axis, self.epilogue, stats, groups), sorting, source, at)

    def _terms(self, summed: list[int]) -> tuple[Layout, Ref]:
        """x with its summed axes flattened into one. It is copied if its strides forbid that."""
        x, source = self.x, X
        if len(merged(_axes(x, summed))) > 1:
            others = [a for a in range(len(x.shape)) if a not in summed]
            before = sum(a < self.axis for a in others)
            order = [*others[:before], *summed[::-1], *others[before:]]
            ranks = tuple(len(order) - order.index(a) for a in range(len(order)))
            x, source = x.ordered_like(x._replace(strides=ranks)), self.run.new_scratch(x.nbytes)
            self.copy(self.x, X, x, source)
        flat = (*merged(_axes(x, summed)), UNIT_AXIS)[0]
        for a in summed:
            x = x.with_axis(a, 1, 0)
        return x.with_axis(self.axis, flat.extent, flat.x_stride), source

    def _add(self, problem: Problem, sorting: Sorting, x: Ref, y: Ref) -> None:
        count, size = sorting.positions, sorting.size
        levels: list[tuple[int, int]] = []
        while count > MAX_SEGMENT ** (level := len(levels) + 1):
            levels.append((count // (MAX_SEGMENT**level // 2), level))
        partials = sum(sums for sums, _ in levels)
        staged = segment_sum_sorted.plan(problem, self.gpu, 8 * sorting.word, partials)
        staged = staged if staged and fills_gpu(staged, self.gpu) else None
        # With segment starts, a thread takes an element of the result. Without them, it takes an
        # index, and the result is zeroed first.
        is_wide = problem.slice_bytes >= WIDE_BYTES
        has_starts = bool(staged) or (size <= 32 * count if is_wide else 2 * size <= count)
        starts_at = round_up(sorting.count * sorting.word, VECTOR_BYTES)
        table = self.program.new_prepared(starts_at + (4 * sorting.starts if has_starts else 0))
        self._sort(sorting, table)

        source = segment_sum.Source(8 * sorting.word, size, tuple(levels))
        arguments = params.of(64, positions=count, size=size, position_bits=sorting.position_bits)
        arguments += params.of(64, starts_at=starts_at)
        lookup = f"SortedSegments<u{8 * sorting.word}, {str(has_starts).lower()}>", arguments
        if has_starts:
            self.prepare.launch(sorting.offsets_config().with_lookup(*lookup), table, table)
        else:
            self.run.cleared = self.y.nbytes
            source = source._replace(segments=count, y_step=problem.permuted.y_stride)
        self.sum(problem, source, x, y, table, staged, lookup)

    def _sort(self, sorting: Sorting, table: Ref) -> None:
        """Each pass reads what the one before wrote, and the last writes the table."""
        passes, stage = sorting.passes(), self.prepare
        counts = None if sorting.is_whole else stage.new_scratch(sorting.counts_bytes)
        spare = stage.new_scratch(sorting.count * sorting.word) if len(passes) > 1 else table
        reader, source = IndexReader.of(self.indices, 0, sorting.size), INDICES
        for number, configs in enumerate(passes):
            target = table if (len(passes) - number) % 2 else spare
            for config in configs if number else map(reader.as_lookup_of, configs):
                stage.launch(config, source, target, counts=counts)
            source = target


def _long_axes(array: Layout) -> list[int]:
    """The axes whose extent exceeds 1, last first."""
    return [a for a in reversed(range(len(array.shape))) if array.shape[a] > 1]


def _axes(array: Layout, which: list[int]) -> list[Axis]:
    return [Axis(array.shape[a], array.strides[a], 0) for a in which]
