"""Programs for scatters, which include the backward pass of a take.

The terms are reduced along the axes of the indices, and along those that a take has broadcast.
Along any other axis in which the indices or the source vary, each group of rows has its own terms.
"""

from collections.abc import Iterable
from dataclasses import replace

from cuperm._layout import SECTOR, VECTOR_BYTES, Layout
from cuperm._planning.builders.base import Near, launch_copy
from cuperm._planning.builders.device import DeviceBuilder
from cuperm._planning.builders.sort import SORTED, shared_table, sources_offset
from cuperm._planning.builders.terms import TermsBuilder, broadcast_shape, long_axes
from cuperm._planning.hardware import Gpu, round_up
from cuperm._planning.kernels import pairs, scatter, scatter_per_row, scatter_rows, sorted_terms
from cuperm._planning.kernels.claim import ClaimTable
from cuperm._planning.kernels.segments import SegmentTable
from cuperm._planning.kernels.sort import Sorting
from cuperm._planning.problem import UNIT_AXIS, merged
from cuperm._planning.program import KernelConfig, Ref, Y
from cuperm._planning.reduction import Reduction
from cuperm._planning.select import fills_gpu
from cuperm._planning.terms import Columns, Terms, axes_of
from cuperm._task import DeviceIndices, Lookup, ScatterTask, Task

# Scratch memory is at most 17 bytes per term. Beside the items and the lists, this many are left
# for the CSR offsets and for the sorted sources and weights.
SPARE_BYTES = 7
# From this slice size on, a memset of y costs more than CSR offsets. That holds up to so many
# positions per term, by the size of the words in which threads would store the zeros.
WIDE_BYTES, WIDE_POSITIONS = 256, {1: 2, 2: 2, 4: 6, 8: 12, 16: 12}
SHARING_ROWS = 2  # from here on, rows are better served by a take of their common winners
FEW_TERMS, FEW_BYTES = 1024, 2**22  # up to these, each block finds the last terms itself


def _vary(arrays: Iterable[Layout | None], axis: int) -> bool:
    return any(each and each.shape[axis] > 1 and each.strides[axis] for each in arrays)


def _with_itemsize(y: Layout, itemsize: int) -> Layout:
    *strides, misalignment = (n * itemsize // y.itemsize for n in (*y.strides, y.misalignment))
    return Layout(y.shape, tuple(strides), itemsize, misalignment % VECTOR_BYTES)


class ScatterBuilder(TermsBuilder):
    def __init__(self, task: ScatterTask, gpu: Gpu, near: Near) -> None:
        super().__init__(task.y, gpu, near)
        self.task, axis = task, task.axis
        self.use_indices("indices", task.indices, task.y.shape[axis])
        self.use_indices("source", task.source, task.x.shape[axis])
        self.weights = task.weights and self.input("weights", task.weights.layout)
        values = task.x.with_axis(axis, 1, 0) if task.source else task.x
        arrays = values, self.layout_of("indices"), self.layout_of("source"), self.weights
        shapes = (each.shape for each in (*arrays, task.y.with_axis(axis, 1, 0)) if each)
        self.shape = broadcast_shape(*shapes)

    def write(self) -> None:
        task = self.task
        if 0 in self.shape or not (task.x.nbytes and self.y.nbytes):
            return None if task.updates else self.clear()
        long = long_axes(self.shape)
        summed = [a for a in long if a == task.axis or self.y.shape[a] == 1]
        # Columns can have their own weights only if one stride leads from a term's to the next's.
        arrays = [self.layout_of("indices"), self.layout_of("source")]
        arrays += [self.weights] * (len(summed) > 1)
        self.grouped = [a for a in long if a not in summed and _vary(arrays, a)]
        reduction = self._reduction(summed, [a for a in long if a not in summed + self.grouped])
        is_plain = not (task.source or task.weights or task.cast)
        columns, terms, is_last = reduction.columns, reduction.terms, task.reduce == "last"
        # For "last", a take by the winners beats both kernels wherever rows share enough of them.
        can_take = not (task.updates or ClaimTable(terms).hashes)
        is_shared = columns.total >= SHARING_ROWS * columns.slice_words
        if is_last and (can_take if is_shared else not self.grouped):
            return self._last(reduction)
        staged = scatter_rows.plan(reduction, self.gpu) if is_plain else None
        if staged and fills_gpu(staged, self.gpu):
            return self._staged(reduction, staged)
        if is_plain and scatter_per_row.plan(reduction, self.gpu):
            return self._per_row(reduction)
        return self._last(reduction) if is_last else self._direct(reduction)

    def _reduction(self, summed: list[int], shared: list[int]) -> Reduction:
        task, shape = self.task, self.shape
        y = _with_itemsize(self.y, task.x.itemsize) if task.cast else self.y
        if task.gates:  # the kernel finds each gate at its array's offsets
            x = self.input("x", task.x, task.x.contiguous())
            self.input("x_gate", task.gates[0], x)
            self.input("y_gate", task.gates[1], y)
        else:
            x = self.input("x", task.x)
        if task.source:
            assert all(a == task.axis or x.shape[a] == 1 for a in summed)
            x_step = x.broadcast(x.shape).strides[task.axis]
        else:
            x = self._flattened(x, summed)
            x_step = (*merged(axes_of(shape, summed, x, None)), UNIT_AXIS)[0].x_stride
        y_step = y.broadcast(y.shape).strides[task.axis]
        steps = [x_step, y_step]
        steps += [s for axis in axes_of(shape, self.grouped, x, y) for s in axis.strides]
        columns = Columns.of(shape, shared, x, y, steps=steps)
        if self.weights and any(_vary([self.weights], a) for a in shared):
            columns = columns.split_by(shape, shared, x, y, self.weights)
        return Reduction(
            x=x,
            y=y,
            terms=self.terms(shape, summed, self.grouped, self.weights),
            columns=columns,
            groups=axes_of(shape, self.grouped, x, y, self.weights),
            x_step=x_step,
            y_step=y_step,
            reduce=task.reduce,
            number=task.number,
            weight=task.weights and task.weights.number,
            is_gated=bool(task.gates),
            updates=task.updates,
            cast=task.cast,
        )

    def _flattened(self, x: Layout, summed: list[int]) -> Layout:
        """x with one stride for all summed axes. It is copied if its strides forbid that."""
        if len(merged(axes_of(self.shape, summed, x, None))) <= 1:
            return x
        others = [a for a in range(len(x.shape)) if a not in summed]
        before = sum(a < self.task.axis for a in others)
        order = [*others[:before], *summed[::-1], *others[before:]]
        ranks = tuple(len(order) - order.index(a) for a in range(len(order)))
        x = x.broadcast(self.shape)
        copy, source = x.ordered_like(x._replace(strides=ranks)), self.refs["x"]
        self.refs["x"] = self.program.new_prepared(copy.nbytes)
        launch_copy(self.program.prepare, self.gpu, x, source, copy, self.refs["x"])
        return copy

    def _per_row(self, reduction: Reduction) -> None:
        reading = replace(reduction, terms=self.asserting(reduction.terms))
        config = scatter_per_row.plan(reading, self.gpu)
        assert config
        self.program.run.launch(config, self.refs["x"], Y, self.refs["indices"])

    def _table(self, terms: Terms, offset_bytes: int, is_staged: bool = False) -> SegmentTable:
        """`offset_bytes` is the room for CSR offsets beside u64 items, per term."""
        may_narrow = is_staged or terms.groups > 1  # elsewhere, one width means fewer kernels
        if self.is_kept(terms):
            return self.kept_table(terms)
        sorting = Sorting(terms, self.gpu, may_narrow)
        room = offset_bytes and offset_bytes + 8 - sorting.word
        return SegmentTable(terms, sorting, room, has_lists=not is_staged)

    def _staged(self, reduction: Reduction, config: KernelConfig) -> None:
        table = self._table(reduction.terms, SPARE_BYTES + 1, is_staged=True)
        self.program.run.launch(table.as_lookup_of(config), self.refs["x"], Y, self.sort(table))

    def _has_starts(self, reduction: Reduction) -> bool:
        """Whether a thread takes a position of y. Otherwise it takes a term."""
        size, count = reduction.terms.size, reduction.terms.positions
        if reduction.columns.slice_bytes >= WIDE_BYTES and not reduction.updates:
            return size <= WIDE_POSITIONS[reduction.columns.word] * count
        is_cheap = reduction.columns.slice_bytes >= SECTOR or self.is_kept(reduction.terms)
        return size <= 2 * count if is_cheap else 2 * size <= count

    def _sorts_weights(self, reduction: Reduction) -> bool:
        """That pays if each slab would gather the weights, or if they are much of the data."""
        terms, weight = reduction.terms, reduction.weight
        has_room = weight and weight.itemsize <= 4 and 4 * terms.size <= terms.positions
        if not (has_room and terms.sources) or reduction.columns.have_own_weights:
            return False
        is_narrow = reduction.columns.total * reduction.columns.word <= 2 * SECTOR
        is_large = self.gpu.has_spare(terms.count, 8)
        return bool(scatter.slab_words(reduction, self.gpu)) or (is_narrow and is_large)

    def _sorted(self, terms: Terms, has_starts: bool) -> tuple[SegmentTable, Ref, Ref | None]:
        """Builds the table and any sorted sources, and says where they are."""
        if self.task.presorted and (shared := shared_table(self.deciding(terms), self.gpu)):
            return self._presorted(terms, shared)
        room = SPARE_BYTES - (4 if terms.sources else 0)
        table = self._table(self.deciding(terms), room if has_starts else 0)
        if not terms.sources:
            return table, self.sort(table), None
        if self.is_kept(table.terms):
            items = self.sort(table)
            stage, sources = self.new_buffer(terms, "sources", "sources", 4 * terms.count)
        else:  # they share the table's buffer, and so the sort's spare room
            sources_at = round_up(table.nbytes, VECTOR_BYTES)
            items = self.sort(table, sources_at - table.nbytes + 4 * terms.count)
            stage, sources = self.program.prepare, items.past(sources_at)
        self.sort_sources(stage, terms, table, items, sources)
        return table, items, sources

    def _presorted(self, terms: Terms, table: SegmentTable) -> tuple[SegmentTable, Ref, Ref | None]:
        del self._owed["indices"]  # which the sort has asserted
        if not terms.sources:
            return table, SORTED, None
        if self.task.presorted == "sources":
            del self._owed["source"]
            return table, SORTED, SORTED.past(sources_offset(terms))
        sources = self.program.new_prepared(4 * terms.count)
        self.sort_sources(self.program.prepare, terms, table, SORTED, sources)
        return table, SORTED, sources

    def _direct(self, reduction: Reduction) -> None:
        terms, run, weight = reduction.terms, self.program.run, reduction.weight
        has_starts = self._has_starts(reduction)
        flat = merged(replace(axis, x_stride=0, y_stride=0) for axis in terms.position_axes)
        by_item = weight is not None and (len(flat) > 1 or self._sorts_weights(reduction))
        table, items, sources = self._sorted(terms, has_starts)
        further = {name: self.refs.get(name) for name in ("weights", "x_gate", "y_gate")}
        further["sources"] = sources
        if weight and by_item:
            config, weights = sorted_terms.plan(table, weight.itemsize), further["weights"]
            further["weights"] = in_order = run.new_scratch(weight.itemsize * terms.count)
            self.launch(run, terms, config, items, in_order, weights=weights)
        partials = {}
        if table.has_lists:
            sums_bytes, arrivals_bytes = scatter.partials_bytes(reduction)
            sums = run.new_scratch(sums_bytes + arrivals_bytes + 4)
            partials = dict(partials=sums, arrivals=sums.past(sums_bytes))
        if not (has_starts or reduction.updates):
            self.clear()
        first, finishing = scatter.plans(reduction, table, self.gpu, has_starts, by_item)
        run.launch(first, self.refs["x"], Y, items, **further, **partials)
        if finishing:
            run.launch(finishing, items, Y, items, **partials)

    def _last(self, reduction: Reduction) -> None:
        terms, columns = reduction.terms, reduction.columns
        is_small = terms.count * columns.total * columns.word <= FEW_BYTES
        is_few = terms.count <= (FEW_TERMS if is_small else pairs.THREADS)
        claims = ClaimTable(terms)
        if not (reduction.updates or terms.sources or (is_few and is_small) or claims.hashes):
            return self._take_winners(reduction, self.claim(claims))
        mode: pairs.Mode = (
            "DISTINCT" if self.task.are_distinct else "CLAIMING" if is_few else "CLAIMED"
        )
        claims = ClaimTable(terms, True) if mode == "CLAIMING" else claims
        table = self.claim(claims) if mode == "CLAIMED" else None
        if not reduction.updates:
            self.clear()
        config = pairs.plan(
            mode,
            claims,
            columns,
            reduction.groups,
            (reduction.x_step, reduction.y_step),
            (reduction.x.span, self.y.span),
            self.gpu,
        )
        run, reading = self.program.run, self.asserting(terms)
        return self.launch(run, reading, config, self.refs["x"], Y, table=table)

    def _take_winners(self, reduction: Reduction, claims: Ref) -> None:
        """A table with a claim for each position is the indices of a take; see claims.cuh."""
        axis, y, x = self.task.axis, self.y, reduction.x.broadcast(self.shape)
        for a, extent in enumerate(y.shape):
            x = x.with_axis(a, 1, 0) if extent == 1 else x
        x = x.with_axis(axis, reduction.terms.positions, reduction.x_step)
        table, stride = Layout((1,) * len(y.shape), (0,) * len(y.shape), 4, 0), 4
        for a in (axis, *self.grouped):
            table, stride = table.with_axis(a, y.shape[a], stride), stride * y.shape[a]
        lookup = Lookup(axis, device_indices=DeviceIndices(table, True, permutes=False, pad=0))
        taking = DeviceBuilder(Task(x, y, lookup), self.gpu, self.program, self.refs["x"], claims)
        taking.write(y, Y)
