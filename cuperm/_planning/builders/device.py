"""Programs for device indices. The constants were measured on an H100.

Nothing is known of the indices' values. Kernels read them directly or, where many rows share them,
through a table that the prepare stage builds.
"""

from dataclasses import replace

from cuperm._layout import SECTOR, Layout
from cuperm._planning import select_map
from cuperm._planning.builders.base import ProgramBuilder
from cuperm._planning.hardware import MAX_THREADS, Gpu, ceil_div
from cuperm._planning.kernels import (
    build_tables,
    gather,
    per_row,
    sections,
    slices,
    tiles,
    validate,
)
from cuperm._planning.kernels.device_indices import IndexReader
from cuperm._planning.problem import Problem, simplify, worst_case_stats
from cuperm._planning.program import INDICES, KEPT_INDICES, KernelConfig, Program, Ref, X, Y
from cuperm._planning.select import fills_gpu, in_place, is_small, select_kernel
from cuperm._planning.symbolic import greatest
from cuperm._planning.tables import index_type
from cuperm._task import IDENTITY, Task

# A row length in words, and the words per SM below which a direct gather of such rows finishes
# before a table has been built and the rows have been staged
DIRECT_WORDS = {1024: 24_576, 4096: 6144}
TABLE_ROWS = 4  # the rows that must share a table that only spares a direct kernel some work
# Tables for long rows pay off from this many words per SM. Those of two_pass.cu also need this many
# rows, since building them takes as long as gathering a few.
PLANNED_WORDS, TWO_PASS_ROWS = 40_000, 16


class DeviceBuilder(ProgramBuilder):
    def __init__(
        self,
        task: Task,
        gpu: Gpu,
        program: Program | None = None,
        x: Ref = X,
        indices: Ref = INDICES,
    ) -> None:
        """As one step of another `program`, it may find its inputs in that program's buffers."""
        super().__init__(task, gpu, program)
        self._x, self._indices = x, indices
        assert task.lookup and task.lookup.device_indices
        self.axis, self.inverse = task.lookup.axis, task.lookup.inverse
        self.indices, self.size = task.lookup.device_indices, task.x.shape[self.axis]
        self._owes_assertion, self._owes_copy = self.indices.asserts, self.indices.keeps

    def finish(self) -> None:
        indices = self.indices
        if not indices.layout.nbytes:
            return
        if self._owes_copy:
            self.copy(indices.layout, self._indices, indices.layout.contiguous(), KEPT_INDICES)
        if indices.checks or self._owes_assertion:
            stage = self.program.check if indices.checks else self.prepare
            validate.launch(stage, indices, self.axis, self.size, self.gpu)

    def write_in_place(self) -> bool:
        problem, reader = self._problem(self.x, self.y)
        if not problem.has_per_row_indices:
            config = in_place(problem, self.gpu, may_plan=self.indices.permutes)
            if config and problem.permutes:
                self._write_by_table(config, problem, reader, self._x, Y)
            return bool(config) or not problem.permutes
        if config := self._staged(replace(problem, scatters=self.inverse), reader, in_place=True):
            self._write_directly(config, problem, reader, Y)
        return bool(config)

    def write(self, y: Layout, at: Ref) -> None:
        (problem, reader), gpu = self._problem(self.x, y), self.gpu
        if not problem.permutes:
            return self.copy(self.x, self._x, y, at)
        direct = replace(problem, scatters=self.inverse)
        if problem.has_per_row_indices:
            config = None if is_small(problem, gpu) else self._staged(direct, reader)
            if slices.suits(direct, can_stage=config is not None):
                config = None
            elif sectioned := sections.plan(direct, gpu):
                return self._write_by_sections(sectioned, reader, at)
            return self._write_directly(config or self._direct(direct), problem, reader, at)
        if problem.stats and self.write_and_transpose(problem, y, at, self.write):
            return None
        if config := self._with_table(problem):
            return self._write_by_table(config, problem, reader, self._x, at)
        return self._write_directly(self._direct(direct), problem, reader, at)

    def _problem(self, x: Layout, y: Layout) -> tuple[Problem, IndexReader]:
        axis, indices = self.axis, self.indices.layout.broadcast(y.shape)
        x = x.broadcast(y.shape).with_axis(axis, self.size, x.strides[axis])
        # Several axes of indices are flattened into one, if their strides and y's allow it.
        for outer in range(axis - 1, -1, -1) if not self.indices.permutes else ():
            length = y.shape[axis]
            follows = all(a.strides[outer] == length * a.strides[axis] for a in (y, indices))
            if x.strides[outer] == 0 and y.shape[outer] > 1 and (follows or length == 1):
                inner = outer if length == 1 else axis
                length *= y.shape[outer]
                flat = (a.with_axis(axis, length, a.strides[inner]) for a in (y, indices))
                y, indices = (a.with_axis(outer, 1, 0) for a in flat)
        stats = None if self.indices.permutes else worst_case_stats(self.size, y.shape[axis])
        rows = indices.with_axis(axis, 1, 0)
        problem = simplify(x, y, axis, IDENTITY, stats, rows if any(rows.strides) else None)
        return problem, IndexReader.of(self.indices, indices.strides[axis], self.size)

    def _staged(
        self, problem: Problem, reader: IndexReader, in_place: bool = False
    ) -> KernelConfig | None:
        if reader.step != self.indices.layout.itemsize:
            return None
        config = per_row.plan(problem, self.gpu, in_place=in_place)
        return config if config and (in_place or fills_gpu(config, self.gpu)) else None

    def _direct(self, problem: Problem) -> KernelConfig:
        if slices.suits(problem, can_stage=False):
            return slices.plan(problem, self.gpu, may_sample=True)
        # Word by word, a warp reads the indices in order, and one kernel serves every length.
        may_vectorize = (
            problem.permuted.extent > max(DIRECT_WORDS) and not problem.has_per_row_indices
        )
        reason, keeps = "a table would not pay", self.indices.keeps
        return gather.plan(problem, self.gpu, reason, may_vectorize=may_vectorize, may_keep=keeps)

    def _with_table(self, problem: Problem) -> KernelConfig | None:
        """The kernel that static indices would get, if that is worth building a table per call."""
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
            may_plan = rows * length >= gpu.multiprocessors * PLANNED_WORDS
            config = select_kernel(problem, gpu, may_plan=may_plan)
        if config.tables:
            building, _ = build_tables.for_long_rows(config.tables, gpu)
            has_rows = config.family != "two_pass" or rows >= TWO_PASS_ROWS
            fits = building.shared_bytes <= gpu.shared_bytes
            config = config if fits and has_rows else select_kernel(problem, gpu)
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
        self, config: KernelConfig, reader: IndexReader, nbytes: int = 0, is_per_row: bool = False
    ) -> tuple[KernelConfig, IndexReader]:
        """Adds a pending assertion to this launch if it can; see kernels/assertions.cuh.

        The launch reads all indices, and writes `nbytes` bytes.
        """
        if not self._owes_assertion:
            return config, reader
        checking: KernelConfig | None = config
        if self.indices.permutes and is_per_row:
            shared_bytes = config.shared_bytes + config.bitmap_bytes
            fits = config.bitmap_bytes and shared_bytes <= self.gpu.shared_bytes
            checking = replace(config, shared_bytes=shared_bytes) if fits else None
        elif self.indices.permutes:
            checking = validate.with_checking_block(config, self.size, nbytes)
        self._owes_assertion = checking is None
        return checking or config, reader._replace(asserts=checking is not None)

    def _write_directly(
        self, config: KernelConfig, problem: Problem, reader: IndexReader, y: Ref
    ) -> None:
        reader = reader._replace(use="InverseIndices") if self.inverse else reader
        config, reader = self._asserting(config, reader, self.y.nbytes, problem.has_per_row_indices)
        kept = KEPT_INDICES if config.template_args.get("KEEPS") else None
        self._owes_copy &= not kept
        self.run.launch(reader.as_lookup_of(config), self._x, y, self._indices, kept_indices=kept)

    def _write_by_table(
        self, config: KernelConfig, problem: Problem, reader: IndexReader, x: Ref, y: Ref
    ) -> None:
        length, entry = problem.permuted.extent, index_type(self.size, bool(problem.stats))
        if config.tables:
            table, lookup = self._planned(config, reader), "RunTime<u16>"
        else:
            inverse = self.inverse != config.scatters
            is_checking = self._owes_assertion and self.indices.permutes  # so one block reads all
            threads = MAX_THREADS if is_checking else build_tables.PLAIN_THREADS
            making, nbytes = build_tables.plain(length, entry.itemsize, inverse, threads)
            making, reader = self._asserting(making, reader)
            table = self.program.new_prepared(nbytes, inverse)  # its reader trusts every entry
            self.prepare.launch(reader.as_lookup_of(making), self._indices, table)
            lookup = f"RunTime<{entry.kind}{8 * entry.itemsize}>"
        self.run.launch(config.with_lookup(lookup), x, y, table)

    def _write_by_sections(self, plan: sections.Plan, reader: IndexReader, y: Ref) -> None:
        building, table = plan.building, self.program.new_prepared(plan.table_bytes)
        if not self.indices.permutes:  # `finish` asserts permutations, which takes a bitmap each
            building, reader = self._asserting(building, reader)
        self.prepare.launch(reader.as_lookup_of(building), self._indices, table)
        self.run.launch(plan.moving, self._x, y, table)

    def _planned(self, config: KernelConfig, reader: IndexReader) -> Ref:
        """Builds the tables for long rows, from where each word goes: the inverse permutation."""
        assert config.tables
        building, nbytes = build_tables.for_long_rows(config.tables, self.gpu)
        targets = self._indices
        asserts = self._owes_assertion and not self.inverse
        table = self.program.new_prepared(nbytes + 4 * ceil_div(self.size, 32) * asserts, True)
        if not self.inverse:
            inverting, size = build_tables.plain(self.size, 4, True, bitmap_at=nbytes * asserts)
            targets, reader = self.prepare.new_scratch(size), reader._replace(asserts=asserts)
            zeroed = table if asserts else None
            self.prepare.launch(
                reader.as_lookup_of(inverting), self._indices, targets, zeroed=zeroed
            )
            reader, self._owes_assertion = IndexReader("PermuteIndices", "u32", 4, self.size), False
        self.prepare.launch(reader.as_lookup_of(building), targets, table)
        return table
