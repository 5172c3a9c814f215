"""Programs for static indices, and for operations without indices."""

from dataclasses import replace
from functools import partial

from cuperm._indices.structure import Structure
from cuperm._layout import Layout
from cuperm._planning import select_map, structured
from cuperm._planning.builders.base import ProgramBuilder
from cuperm._planning.kernels import segment_sum
from cuperm._planning.kernels.tiles import groups
from cuperm._planning.problem import Problem, simplify
from cuperm._planning.program import ADDEND, KernelConfig, Ref, Table, X, Y
from cuperm._planning.select import in_place, select_kernel
from cuperm._planning.tables import SHORT_LENGTH, sparse
from cuperm._planning.tables.segments import Segments
from cuperm._task import Lookup


class StaticBuilder(ProgramBuilder):
    source = X  # the address of x
    is_frugal = True  # an IndexMap promises how small its tables are

    def write_in_place(self) -> bool:
        lookup = self.lookup
        assert lookup
        if lookup.stats:
            return False
        problem = self._problem(self.y, self.y)
        if config := in_place(problem, self.gpu, may_plan=bool(lookup.structure)):
            self._look_up(config, Y)
        return bool(config)

    def write(self, y: Layout, at: Ref) -> None:
        if self.lookup and self.lookup.stats:
            self._write_mapped(self.lookup, y, at)
        elif addend := self.epilogue.addend:
            problem, x, z = simplify(self.x, y, None, self.epilogue), X, ADDEND
            if not groups.is_transposition(problem):  # tiles.cu stages only its first input
                problem = simplify(addend, y, None, self.epilogue._replace(addend=self.x))
                x, z = z, x
            self.run.launch(select_kernel(problem, self.gpu), x, at, addend=z)
        elif not self.lookup:
            self.copy(self.x, self.source, y, at)
        elif self.lookup.structure:
            self._write_structured(self.lookup.structure, self.lookup.axis, y, at)
        else:
            self._look_up(select_kernel(self._problem(self.x, y), self.gpu), at)

    def _problem(self, x: Layout, y: Layout, lookup: Lookup | None = None) -> Problem:
        lookup = lookup or self.lookup
        assert lookup
        problem = simplify(x, y, lookup.axis, self.epilogue, lookup.stats)
        return replace(problem, is_compiled_in=lookup.is_compiled_in)

    def _write_mapped(self, lookup: Lookup, y: Layout, at: Ref) -> None:
        gpu, problem = self.gpu, self._problem(self.x, y, lookup)
        is_sparse = lookup.inverse and sparse.suits(problem.permuted.extent, problem.x_extent)
        sums = self.epilogue.kind == "sum"
        write = partial(self._write_mapped, lookup)
        if self.write_and_transpose(problem, y, at, write, has_plain_table=not (sums or is_sparse)):
            return
        if sums:
            self._write_sums(problem, at)
        elif is_sparse:
            config = select_map.select_kernel(problem, gpu, has_plain_table=False)
            table = Table(format=sparse.Sparse(problem.permuted.extent))
            self._look_up(config.with_lookup("Sparse"), at, table)
        else:
            config = select_map.select_kernel(problem, gpu, has_plain_table=True)
            self._look_up(config, at, Table(inverse=lookup.inverse))

    def _write_sums(self, problem: Problem, at: Ref) -> None:
        assert problem.stats
        if quicker := select_map.quicker_sum(problem, self.gpu, is_frugal=self.is_frugal):
            return self._look_up(quicker, at)
        segments = Segments.of(problem)
        table = self.program.new_table(Table(format=segments))
        levels, last, nbytes = segment_sum.plans(problem, self.gpu, segments, problem.stats.levels)
        partials = self.run.new_scratch(nbytes) if levels else None
        steps = [(config, partials.past(offset)) for config, offset in levels] if partials else []
        for config, target in (*steps, (last, at)):
            self.run.launch(config, self.source, target, table, partials=partials)
        return None

    def _write_structured(self, structure: Structure, axis: int, y: Layout, at: Ref) -> None:
        x, gpu = self.x, self.gpu
        problem = self._problem(x, y)
        by_index = select_kernel(problem, gpu, may_plan=True)
        is_slowed = by_index.family == "rows" and structured.crowds_banks(structure, problem)
        if x.shape[axis] <= SHORT_LENGTH and not (by_index.tables or is_slowed):
            return self._look_up(by_index, at)
        if structure.views:
            for copy, x_offset, y_offset in structured.as_copies(x, y, axis, structure.views):
                source, target = self.source.past(x_offset), at.past(y_offset)
                self.run.launch(select_kernel(copy, gpu), source, target)
            return None
        if structure.run > 1:
            runs = structured.in_runs(x, y, axis, structure.run)
            by_runs = select_kernel(runs, gpu, may_plan=True)
            if by_runs.family != "gather" or not by_index.tables:
                return self._look_up(by_runs, at, Table(True, by_runs.scatters, by_runs.tables))
        return self._look_up(by_index, at)

    def _look_up(self, config: KernelConfig, at: Ref, table: Table | None = None) -> None:
        table = table or Table(inverse=config.scatters, format=config.tables)
        self.run.launch(config, self.source, at, self.program.new_table(table))
