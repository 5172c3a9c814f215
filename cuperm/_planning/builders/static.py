"""Programs for fixed indices, and for none."""

from cuperm._indices.structure import Structure
from cuperm._layout import Layout
from cuperm._planning import select_map, structured
from cuperm._planning.builders.base import ProgramBuilder
from cuperm._planning.kernels import segment_sum
from cuperm._planning.kernels.tiles import groups
from cuperm._planning.problem import Problem, simplify
from cuperm._planning.program import OPERAND, KernelConfig, Launch, Ref, Table, X, Y
from cuperm._planning.select import in_place, select_kernel
from cuperm._planning.tables import SHORT_LENGTH, sparse
from cuperm._planning.tables.segments import Segments
from cuperm._task import Lookup


class StaticBuilder(ProgramBuilder):
    source = X  # where x is
    is_frugal = True  # an IndexMap promises how small its tables are

    def write_in_place(self) -> bool:
        lookup = self.lookup
        assert lookup
        if lookup.stats:
            return False
        problem = simplify(self.y, self.y, lookup.axis)
        if config := in_place(problem, self.gpu, may_plan=bool(lookup.structure)):
            self._look_up(config, Y)
        return bool(config)

    def write(self, y: Layout, at: Ref) -> None:
        if self.lookup and self.lookup.stats:
            self._write_mapped(self.lookup, y, at)
        elif self.epilogue and self.epilogue.addend:
            problem, x, z = simplify(self.x, y, None, self.epilogue), X, OPERAND
            if not groups.is_transposition(problem):  # only the first can be a reason for staging
                problem = simplify(
                    self.epilogue.addend, y, None, self.epilogue._replace(addend=self.x)
                )
                x, z = z, x
            self.launches.append(Launch(select_kernel(problem, self.gpu), x, at, extra=z))
        elif not self.lookup:
            self.copy(self.x, self.source, y, at)
        elif self.lookup.structure:
            self._write_knowing(self.lookup.structure, self.lookup.axis, y, at)
        else:
            self._look_up(select_kernel(simplify(self.x, y, self.lookup.axis), self.gpu), at)

    def _write_mapped(self, lookup: Lookup, y: Layout, at: Ref, may_turn: bool = True) -> None:
        gpu, problem = self.gpu, simplify(self.x, y, lookup.axis, self.epilogue, lookup.stats)
        is_sparse = lookup.inverse and sparse.suits(problem.permuted.extent, problem.x_extent)
        is_plain = not (self.epilogue or is_sparse)
        if may_turn and select_map.needs_two_passes(problem, gpu, has_plain_table=is_plain):
            # Two passes that coalesce beat one that does not: look up in x's order, then transpose.
            temporary, between = y.ordered_like(self.x), self.new_scratch(y.nbytes)
            self._write_mapped(lookup, temporary, between, may_turn=False)
            self.copy(temporary, between, y, at)
        elif self.epilogue:
            self._write_sums(problem, at)
        elif is_sparse:
            config = select_map.select_kernel(problem, gpu, has_plain_table=False)
            table = self.new_table(Table(format=sparse.Sparse(problem.permuted.extent)))
            self.launches.append(Launch(config, self.source, at, table, lookup="Sparse"))
        else:
            config = select_map.select_kernel(problem, gpu, has_plain_table=True)
            self.launches.append(
                Launch(config, self.source, at, self.new_table(Table(inverse=lookup.inverse)))
            )

    def _write_sums(self, problem: Problem, at: Ref) -> None:
        assert problem.stats
        if quicker := select_map.quicker_sum(problem, self.gpu, is_frugal=self.is_frugal):
            table = self.new_table(Table(format=quicker.tables))
            return self.launches.append(Launch(quicker, self.source, at, table))
        lists = Segments.of(problem)
        source = segment_sum.Source.of_table(lists, problem.stats.levels)
        self.launches += self.sums(
            problem, source, self.source, at, self.new_table(Table(format=lists))
        )
        return None

    def _write_knowing(self, structure: Structure, axis: int, y: Layout, at: Ref) -> None:
        x, gpu = self.x, self.gpu
        problem = simplify(x, y, axis)
        by_index = select_kernel(problem, gpu, may_plan=True)
        is_slowed = by_index.family == "rows" and structured.crowds_banks(structure, problem)
        if x.shape[axis] <= SHORT_LENGTH and not (by_index.tables or is_slowed):
            return self._look_up(by_index, at)
        if structure.views:
            for copy, x_offset, y_offset in structured.as_copies(x, y, axis, structure.views):
                source, target = self.source.past(x_offset), at.past(y_offset)
                self.launches.append(Launch(select_kernel(copy, gpu), source, target))
            return None
        if structure.run > 1:
            by_runs = select_kernel(
                structured.in_runs(x, y, axis, structure.run), gpu, may_plan=True
            )
            if by_runs.family != "gather" or not by_index.tables:
                return self._look_up(by_runs, at, by_runs=True)
        return self._look_up(by_index, at)

    def _look_up(self, config: KernelConfig, at: Ref, by_runs: bool = False) -> None:
        table = self.new_table(Table(by_runs, config.scatters, config.tables))
        self.launches.append(Launch(config, self.source, at, table, self.counters(config)))
