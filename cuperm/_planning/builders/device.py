"""Programs for indices that are given on the device. The constants were measured on an H100.

Nothing is known of their values. Kernels read them as they are, or where many rows share them,
through a table that an earlier launch makes.
"""

from dataclasses import replace

from cuperm._layout import SECTOR, Layout
from cuperm._planning import select_map
from cuperm._planning.builders.base import ProgramBuilder
from cuperm._planning.hardware import MAX_THREADS, Gpu, ceil_div
from cuperm._planning.kernels import (
    build_plain,
    build_tables,
    gather,
    per_row,
    slices,
    tiles,
    validate,
)
from cuperm._planning.kernels.device_indices import IndexReader
from cuperm._planning.problem import Problem, simplify, worst_case_stats
from cuperm._planning.program import KEPT, OPERAND, KernelConfig, Launch, Program, Ref, X, Y
from cuperm._planning.select import fills_gpu, in_place, is_small, select_kernel
from cuperm._planning.symbolic import greatest
from cuperm._planning.tables import index_type
from cuperm._task import Task

# In rows of up to so many words, and with under so many for each SM, the direct gather has finished
# before a table is made and the rows are staged.
DIRECT_WORDS = {1024: 24_576, 4096: 6144}
TABLE_ROWS = 4  # that must share a table, if it only spares a direct kernel some work
# Tables for long rows pay from this many words for each SM. Those of two passes also take as long
# to build as some rows take to gather.
PLANNED_WORDS, DEALT_ROWS = 40_000, 16


class DeviceBuilder(ProgramBuilder):
    def __init__(self, task: Task, gpu: Gpu) -> None:
        super().__init__(task, gpu)
        assert task.lookup and task.lookup.given
        self.axis, self.inverse = task.lookup.axis, task.lookup.inverse
        self.given, self.size = task.lookup.given, task.x.shape[self.axis]
        self._owes_assertion = self.given.asserts

    def program(self) -> Program:
        given = self.given
        if given.keeps and given.layout.nbytes and not any(a.config.keeps for a in self.launches):
            self.copy(given.layout, OPERAND, given.layout.fresh(), KEPT)
        is_due = given.checks or self._owes_assertion
        check = validate.program(given, self.axis, self.size, self.gpu) if is_due else None
        if check and given.asserts:
            marks = self.new_scratch(*check.scratch[0]) if check.scratch else None
            self.launches.insert(0, check.launches[0]._replace(extra=marks))
            check = None
        return super().program()._replace(check=check)

    def write_in_place(self) -> bool:
        problem, reader = self._problem(self.x, self.y)
        if not problem.has_row_orders:
            config = in_place(problem, self.gpu, may_plan=self.given.permutes)
            if config and problem.permutes:
                self._write_by_table(config, problem, reader, X, Y)
            return bool(config) or not problem.permutes
        if config := self._staged(replace(problem, scatters=self.inverse), reader, in_place=True):
            self._write_directly(config, problem, reader, Y)
        return bool(config)

    def write(self, y: Layout, at: Ref, may_turn: bool = True) -> None:
        (problem, reader), gpu = self._problem(self.x, y), self.gpu
        if not problem.permutes:
            return self.copy(self.x, X, y, at)
        direct = replace(problem, scatters=self.inverse)
        if problem.has_row_orders:
            config = None if is_small(problem, gpu) else self._staged(direct, reader)
            if slices.suits(direct, can_stage=config is not None):
                config = None
            return self._write_directly(config or self._direct(direct), problem, reader, at)
        if (
            may_turn
            and problem.stats
            and select_map.needs_two_passes(problem, gpu, has_plain_table=False)
        ):
            temporary, between = y.ordered_like(self.x), self.new_scratch(y.nbytes)
            self.write(temporary, between, may_turn=False)
            return self.copy(temporary, between, y, at)
        if config := self._with_table(problem):
            return self._write_by_table(config, problem, reader, X, at)
        return self._write_directly(self._direct(direct), problem, reader, at)

    def _problem(self, x: Layout, y: Layout) -> tuple[Problem, IndexReader]:
        axis, indices = self.axis, self.given.layout.broadcast(y.shape)
        x = x.broadcast(y.shape).with_axis(axis, self.size, x.strides[axis])
        # Indices of several axes count as one list, if they and y lie that way.
        for outer in range(axis - 1, -1, -1) if not self.given.permutes else ():
            length = y.shape[axis]
            follows = all(a.strides[outer] == length * a.strides[axis] for a in (y, indices))
            if x.strides[outer] == 0 and y.shape[outer] > 1 and (follows or length == 1):
                inner = outer if length == 1 else axis
                y, indices = (
                    a.with_axis(axis, length * y.shape[outer], a.strides[inner]).with_axis(
                        outer, 1, 0
                    )
                    for a in (y, indices)
                )
        stats = None if self.given.permutes else worst_case_stats(self.size, y.shape[axis])
        rows = indices.with_axis(axis, 1, 0)
        problem = simplify(x, y, axis, None, stats, rows if any(rows.strides) else None)
        return problem, IndexReader.of(self.given, indices.strides[axis], self.size)

    def _staged(
        self, problem: Problem, reader: IndexReader, in_place: bool = False
    ) -> KernelConfig | None:
        if reader.step != self.given.layout.itemsize:
            return None
        config = per_row.plan(problem, self.gpu, in_place=in_place)
        return config if config and (in_place or fills_gpu(config, self.gpu)) else None

    def _direct(self, problem: Problem) -> KernelConfig:
        if slices.suits(problem, can_stage=False):
            return slices.plan(problem, self.gpu)
        # Word by word, a warp reads the indices in order, and one kernel serves every length.
        may_vectorize = problem.permuted.extent > max(DIRECT_WORDS) and not problem.has_row_orders
        reason = "a table would not pay"
        return gather.plan(
            problem, self.gpu, reason, may_vectorize=may_vectorize, may_keep=self.given.keeps
        )

    def _with_table(self, problem: Problem) -> KernelConfig | None:
        """The plan that fixed indices would get, if it is worth a table at each call."""
        gpu, rows, length = self.gpu, problem.rows, problem.permuted.extent
        if greatest(length, self.size) >= 2**31 or is_small(problem, gpu):
            return None
        words = problem.row_bytes // problem.word
        least = next((n for most, n in DIRECT_WORDS.items() if words <= most), 0)
        if rows * words < gpu.multiprocessors * least and not tiles.suits(problem):
            return None
        if problem.stats:
            config = select_map.select_kernel(problem, gpu, has_plain_table=True)
        else:
            config = select_kernel(
                problem, gpu, may_plan=rows * length >= gpu.multiprocessors * PLANNED_WORDS
            )
        if config.tables and config.family == "two_pass":
            fits = build_tables.plan(config.tables)[0].shared_bytes <= gpu.shared_bytes
            config = config if fits and rows >= DEALT_ROWS else select_kernel(problem, gpu)
        match config.family:
            case "columns":
                pays = rows >= TABLE_ROWS
            case "gather" | "slices":  # a scatter must not leave many sectors partly written
                is_whole = problem.slice_bytes % SECTOR == 0 or problem.slice_bytes >= 16 * SECTOR
                pays = self.inverse and not is_whole and rows >= TABLE_ROWS
            case _:
                pays = True
        return config if pays else None

    def _asserting(
        self,
        config: KernelConfig,
        reader: IndexReader,
        nbytes: int = 0,
        has_row_orders: bool = False,
    ) -> tuple[KernelConfig, IndexReader]:
        """Gives any assertion to this launch, which reads all indices and writes `nbytes`, if it
        can take it; see kernels/assertions.cuh."""
        if not self._owes_assertion:
            return config, reader
        checking: KernelConfig | None = config
        if self.given.permutes and has_row_orders:
            shared_bytes = config.shared_bytes + config.bitmap_bytes
            fits = config.bitmap_bytes and shared_bytes <= self.gpu.shared_bytes
            checking = replace(config, shared_bytes=shared_bytes) if fits else None
        elif self.given.permutes:
            checking = validate.with_checking_block(config, self.size, nbytes)
        self._owes_assertion = checking is None
        return checking or config, reader._replace(asserts=checking is not None)

    def _write_directly(
        self, config: KernelConfig, problem: Problem, reader: IndexReader, y: Ref
    ) -> None:
        reader = reader._replace(use="InverseIndices") if self.inverse else reader
        config, reader = self._asserting(config, reader, self.y.nbytes, problem.has_row_orders)
        self.launches.append(reader.launch(config, X, y, OPERAND, KEPT if config.keeps else None))

    def _write_by_table(
        self, config: KernelConfig, problem: Problem, reader: IndexReader, x: Ref, y: Ref
    ) -> None:
        length, entry = problem.permuted.extent, index_type(self.size, bool(problem.stats))
        if config.tables:
            table, lookup = self._planned(config, reader), "RunTime<u16>"
        else:
            inverse = self.inverse != config.scatters
            is_checking = self._owes_assertion and self.given.permutes  # so one block reads all
            threads = MAX_THREADS if is_checking else build_plain.THREADS
            making, nbytes = build_plain.plan(length, entry.itemsize, inverse, threads)
            making, reader = self._asserting(making, reader)
            table = self.new_scratch(nbytes, is_zeroed=inverse)  # its reader trusts every entry
            self.launches.append(reader.launch(making, OPERAND, table))
            lookup = f"RunTime<{entry.kind}{8 * entry.itemsize}>"
        self.launches.append(Launch(config, x, y, table, self.counters(config), lookup))

    def _planned(self, config: KernelConfig, reader: IndexReader) -> Ref:
        """The builders are told where each word goes, which is the inverse of where it is from."""
        assert config.tables
        (building, nbytes), targets = build_tables.plan(config.tables), OPERAND
        asserts = self._owes_assertion and not self.inverse
        table = self.new_scratch(nbytes + 4 * ceil_div(self.size, 32) * asserts, is_zeroed=True)
        if not self.inverse:
            inverting, inverse_bytes = build_plain.plan(
                self.size, 4, True, bitmap_at=nbytes * asserts
            )
            targets, reader = self.new_scratch(inverse_bytes), reader._replace(asserts=asserts)
            self.launches.append(reader.launch(inverting, OPERAND, targets, extra=table))
            reader, self._owes_assertion = IndexReader("PermuteIndices", "u32", 4, self.size), False
        self.launches.append(reader.launch(building, targets, table))
        return table
