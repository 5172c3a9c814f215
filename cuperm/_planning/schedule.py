"""From a piece to a program: the launches that a call needs, and the memory between them."""

from cuperm._indices.structure import Structure
from cuperm._layout import Layout, overlap
from cuperm._piece import Lookup, Piece
from cuperm._planning import maps, patterns
from cuperm._planning.choose import choose, choose_for_buffer, in_place
from cuperm._planning.families import accumulate, sparse, tabulate
from cuperm._planning.families.long_rows import SHORT_LENGTH
from cuperm._planning.families.tiles import groups
from cuperm._planning.hardware import Gpu
from cuperm._planning.problem import Problem, simplify
from cuperm._planning.program import (
    TABLE_PADDING,
    Launch,
    Plan,
    Program,
    Ref,
    Scratch,
    Table,
    index_type,
)

X, Y, OPERAND = Ref("x"), Ref("y"), Ref("operand")

# y's address less x's and less the operand's, each only if the two arrays' spans intersect
Near = tuple[int | None, int | None]
APART: Near = (None, None)


def schedule(piece: Piece, gpu: Gpu, near: Near = APART) -> Program:
    writer = _Writer(piece, gpu)
    if piece.y.nbytes and not writer.write_over_inputs(near):
        temporary, at = piece.y.fresh(), writer.new_scratch(piece.y.nbytes)
        writer.write(temporary, at)
        writer.copy(temporary, at, piece.y, Y)
    return Program(tuple(writer.launches), tuple(writer.scratch), tuple(writer.tables))


class _Writer:
    """Gathers a program."""

    def __init__(self, piece: Piece, gpu: Gpu) -> None:
        self.x, self.y, self.lookup, self.finish = piece
        self.gpu = gpu
        self.launches: list[Launch] = []
        self.scratch: list[Scratch] = []
        self.tables: list[Table] = []

    def new_scratch(self, nbytes: int, is_zeroed: bool = False) -> Ref:
        self.scratch.append(Scratch(nbytes, is_zeroed))
        return Ref("scratch", len(self.scratch) - 1)

    def new_table(self, table: Table) -> Ref:
        self.tables.append(table)
        return Ref("table", len(self.tables) - 1)

    def copy(self, x: Layout, source: Ref, y: Layout, target: Ref) -> None:
        self.launches.append(Launch(choose(simplify(x, y, None), self.gpu), source, target))

    def write_over_inputs(self, near: Near) -> bool:
        """Writes y itself, unless that could destroy an input before it is read."""
        y, lookup, is_in_place = self.y, self.lookup, False
        for x, distance in zip((self.x, self.finish and self.finish.addend), near, strict=True):
            if x and distance == 0 and x.walks_like(y):
                is_in_place = True
            elif distance is not None and (not x or overlap(x, y, distance)):
                return False
        if not (is_in_place and lookup):  # each thread reads an element before it writes it
            self.write(y, Y)
            return True
        if lookup.mapping:
            return False
        plan = in_place(simplify(y, y, lookup.axis), self.gpu, may_plan=bool(lookup.structure))
        if plan:
            self._look_up(plan, Y)
        return bool(plan)

    def write(self, y: Layout, at: Ref) -> None:
        if self.lookup and self.lookup.mapping:
            self._write_mapped(self.lookup, y, at)
        elif self.finish and self.finish.addend:
            problem, x, z = simplify(self.x, y, None, self.finish), X, OPERAND
            if not groups.is_transposition(problem):  # only the first can be a reason for staging
                problem = simplify(self.finish.addend, y, None, self.finish._replace(addend=self.x))
                x, z = z, x
            self.launches.append(Launch(choose(problem, self.gpu), x, at, extra=z))
        elif not self.lookup:
            self.copy(self.x, X, y, at)
        elif self.lookup.structure:
            self._write_knowing(self.lookup.structure, self.lookup.axis, y, at)
        else:
            reads_buffer = self.lookup.is_buffer and not self.lookup.inverse
            chosen = choose_for_buffer if reads_buffer else choose
            self._look_up(chosen(simplify(self.x, y, self.lookup.axis), self.gpu), at)

    def _write_mapped(self, lookup: Lookup, y: Layout, at: Ref, may_turn: bool = True) -> None:
        gpu, problem = self.gpu, simplify(self.x, y, lookup.axis, self.finish, lookup.mapping)
        is_sparse = lookup.inverse and sparse.suits(problem.permuted.extent, problem.x_extent)
        is_plain = not (self.finish or is_sparse)
        if may_turn and maps.needs_two_passes(problem, gpu, has_plain_table=is_plain):
            # Two passes that coalesce beat one that does not: look up in x's order, then transpose.
            temporary, between = y.ordered_like(self.x), self.new_scratch(y.nbytes)
            self._write_mapped(lookup, temporary, between, may_turn=False)
            self.copy(temporary, between, y, at)
        elif self.finish:
            self._write_sums(problem, at)
        elif is_sparse:
            plan = maps.choose(problem, gpu, has_plain_table=False)
            table = self.new_table(Table(format=sparse.Sparse(problem.permuted.extent)))
            self.launches.append(Launch(plan, X, at, table, lookup="Sparse"))
        else:
            plan = maps.choose(problem, gpu, has_plain_table=True)
            self.launches.append(Launch(plan, X, at, self.new_table(Table(inverse=lookup.inverse))))

    def _write_sums(self, problem: Problem, at: Ref) -> None:
        levels, partials = list[tuple[Plan, int]](), None
        if not (last := maps.staged_sum(problem, self.gpu)):
            levels, last, nbytes = accumulate.plans(problem, self.gpu)
        table = self.new_table(Table(format=last.tables))
        for plan, offset in levels:
            partials = partials or self.new_scratch(nbytes)
            self.launches.append(Launch(plan, X, partials._replace(offset=offset), table, partials))
        self.launches.append(Launch(last, X, at, table, partials))

    def _write_knowing(self, structure: Structure, axis: int, y: Layout, at: Ref) -> None:
        x, gpu = self.x, self.gpu
        problem = simplify(x, y, axis)
        by_index = choose(problem, gpu, may_plan=True)
        is_slowed = by_index.family == "rows" and patterns.crowds_banks(structure, problem)
        if x.shape[axis] <= SHORT_LENGTH and not (by_index.tables or is_slowed):
            return self._look_up(by_index, at)
        if structure.views:
            for copy, x_offset, y_offset in patterns.as_copies(x, y, axis, structure.views):
                source, target = X._replace(offset=x_offset), at._replace(offset=y_offset)
                self.launches.append(Launch(choose(copy, gpu), source, target))
            return None
        if structure.run > 1:
            by_runs = choose(patterns.in_runs(x, y, axis, structure.run), gpu, may_plan=True)
            if by_runs.family != "gather" or not by_index.tables:
                return self._look_up(by_runs, at, by_runs=True)
        return self._look_up(by_index, at)

    def _look_up(self, plan: Plan, at: Ref, by_runs: bool = False) -> None:
        """Adds a launch that reads indices, after any that make its table."""
        assert self.lookup
        if not self.lookup.is_buffer:
            table = self.new_table(Table(by_runs, plan.scatters, plan.tables))
            counters = self.new_scratch(4 * plan.counters, True) if plan.counters else None
            return self.launches.append(Launch(plan, X, at, table, counters))
        inverse = self.lookup.inverse != plan.scatters
        # Staged rows would read 8 bytes of buffer for every word, tile after tile.
        if not inverse and plan.family != "rows":
            return self.launches.append(Launch(plan, X, at, OPERAND, None, "Buffer"))
        length = self.x.shape[self.lookup.axis]
        width = index_type(length).itemsize
        table = self.new_scratch((length + TABLE_PADDING) * width)
        for making in tabulate.plans(length, width, inverse):
            self.launches.append(Launch(making, OPERAND, table, lookup="Buffer"))
        return self.launches.append(Launch(plan, X, at, table, None, f"RunTime<u{8 * width}>"))
