"""Gathers the launches of a program, and the memory between them."""

from abc import ABC, abstractmethod

from cuperm._layout import Layout
from cuperm._planning.hardware import Gpu
from cuperm._planning.kernels import segment_sum
from cuperm._planning.kernels.tiles import groups
from cuperm._planning.problem import Problem, simplify
from cuperm._planning.program import KernelConfig, Launch, Program, Ref, Scratch, Table
from cuperm._planning.select import select_kernel
from cuperm._task import Task


class ProgramBuilder(ABC):
    def __init__(self, task: Task, gpu: Gpu) -> None:
        self.x, self.y, self.lookup, self.epilogue, _ = task
        self.gpu = gpu
        self.launches: list[Launch] = []
        self.scratch: list[Scratch] = []
        self.tables: list[Table] = []

    @abstractmethod
    def write(self, y: Layout, at: Ref) -> None:
        """Writes the result in this layout, which is not empty, and apart from the inputs."""

    def write_in_place(self) -> bool:
        """Writes a result that is looked up over x, if a kernel can."""
        return False

    def program(self) -> Program:
        return Program(tuple(self.launches), tuple(self.scratch), tuple(self.tables))

    def new_scratch(self, nbytes: int, is_zeroed: bool = False) -> Ref:
        self.scratch.append(Scratch(nbytes, is_zeroed))
        return Ref("scratch", len(self.scratch) - 1)

    def new_table(self, table: Table) -> Ref:
        self.tables.append(table)
        return Ref("table", len(self.tables) - 1)

    def counters(self, config: KernelConfig) -> Ref | None:
        return self.new_scratch(4 * config.counters, True) if config.counters else None

    def copy(self, x: Layout, source: Ref, y: Layout, target: Ref) -> None:
        problem, x_offset, y_offset = groups.read_forwards(simplify(x, y, None))
        config = select_kernel(problem, self.gpu)
        self.launches.append(Launch(config, source.past(x_offset), target.past(y_offset)))

    def sums(
        self,
        problem: Problem,
        source: segment_sum.Source,
        x: Ref,
        y: Ref,
        lists: Ref,
        staged: KernelConfig | None = None,
    ) -> list[Launch]:
        """A launch for each level of partial sums, and the result's, which may be `staged`."""
        levels, last, nbytes = segment_sum.plans(problem, self.gpu, source, bool(staged))
        last = staged or last
        if not levels:
            return [Launch(last, x, y, lists)]
        partials = self.new_scratch(nbytes)
        steps = [*((config, partials.past(at)) for config, at in levels), (last, y)]
        return [Launch(config, x, target, lists, partials) for config, target in steps]
