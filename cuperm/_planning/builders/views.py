"""Programs for what `fuse` has learned: views of both arrays, which may have a second table."""

from dataclasses import replace
from functools import partial

from cuperm._layout import VECTOR_BYTES, Layout
from cuperm._planning import select_map
from cuperm._planning.builders.static import StaticBuilder
from cuperm._planning.hardware import Gpu
from cuperm._planning.kernels import segment_sum_rows
from cuperm._planning.kernels.staging import stacks_picks
from cuperm._planning.problem import simplify
from cuperm._planning.program import Ref, Table, X
from cuperm._planning.select import fills_gpu
from cuperm._planning.tables import index_type
from cuperm._planning.tables.two_level import TwoLevel
from cuperm._task import IDENTITY, Lookup, Outer, Task


class ViewsBuilder(StaticBuilder):
    is_frugal = False

    def __init__(self, task: Task, gpu: Gpu) -> None:
        super().__init__(task, gpu)
        assert task.views
        self.views = task.views

    def write_in_place(self) -> bool:
        return False

    def write(self, y: Layout, at: Ref) -> None:
        x, views, source = self.x, self.views, X
        if not y.has_same_offsets(y.contiguous()):
            return self.write_through(y.contiguous(), y, at, self.write)
        if views.is_dense and x.nbytes and not x.has_same_offsets(x.contiguous()):
            self.copy(x, X, x.contiguous(), source := self.run.new_scratch(x.nbytes))
            x = x.contiguous()
        self.x = views.x._replace(misalignment=(x.misalignment + views.origin) % VECTOR_BYTES)
        self.source = source.past(views.origin)
        return super().write(views.y._replace(misalignment=y.misalignment), at)

    def _write_mapped(self, lookup: Lookup, y: Layout, at: Ref) -> None:
        if not lookup.outer:
            super()._write_mapped(lookup, y, at)
        elif lookup.outer.kind == "fragments":
            self._write_fragments(lookup, lookup.outer.axis, y, at)
        else:
            self._write_two_level(lookup, lookup.outer, y, at)

    def _write_two_level(self, lookup: Lookup, second: Outer, y: Layout, at: Ref) -> None:
        """The position along the outer axis reaches the kernel as its z offset."""
        x, outer, picks = self.x, second.axis, second.kind == "picks"
        counting = Layout(y.shape, (*(int(a == outer) for a in range(len(y.shape))),), 1, 0)
        problem = simplify(x, y, lookup.axis, IDENTITY, lookup.stats, counting)
        if self.write_and_transpose(problem, y, at, partial(self._write_two_level, lookup, second)):
            return None
        if picks:
            batch = tuple(replace(a, x_stride=0) if a.z_stride else a for a in problem.batch)
            problem = replace(problem, batch=batch, pick_stride=x.strides[outer])
        assert lookup.stats
        entry = index_type(problem.x_extent, lookup.stats.fills)
        unit = x.strides[outer] // x.strides[lookup.axis] if picks else 0
        table = Table(format=TwoLevel(y.shape[lookup.axis], entry.str, unit))
        index, stacks = f"{entry.kind}{8 * entry.itemsize}", str(stacks_picks(problem)).lower()
        name = f"Picked<{index}, {stacks}>" if picks else f"Sectioned<{index}>"
        config = select_map.select_two_level(problem, self.gpu)
        return self._look_up(config.with_lookup(name), at, table)

    def _write_fragments(self, lookup: Lookup, outer: int, y: Layout, at: Ref) -> None:
        """A row's terms lie in several fragments, which shared memory or else a copy joins."""
        x, axis = self.x, lookup.axis
        terms = x.shape[outer] * x.shape[axis]
        problem = replace(simplify(x, y, axis, self.epilogue, lookup.stats), x_extent=terms)
        staged = segment_sum_rows.plan(problem, self.gpu, (x.shape[outer], x.strides[outer]))
        if staged and fills_gpu(staged, self.gpu):
            return self._look_up(staged, at)
        # The outer axis gets the next larger stride after the summed one.
        ranks = [2 * x.strides[axis] + 1 if a == outer else 2 * s for a, s in enumerate(x.strides)]
        joined = x.ordered_like(x._replace(strides=(*ranks,)))
        self.copy(x, self.source, joined, between := self.run.new_scratch(x.nbytes))
        self.x = joined.with_axis(outer, 1, 0).with_axis(axis, terms, joined.strides[axis])
        self.source = between
        return super()._write_mapped(lookup._replace(outer=None), y, at)
