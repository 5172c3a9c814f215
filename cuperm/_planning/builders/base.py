"""What all builders of programs share."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from cuperm._layout import Layout
from cuperm._planning import select_map
from cuperm._planning.hardware import Gpu
from cuperm._planning.kernels import segment_sum
from cuperm._planning.kernels.tiles import groups
from cuperm._planning.params import Params
from cuperm._planning.problem import Problem, simplify
from cuperm._planning.program import KernelConfig, Program, Ref
from cuperm._planning.select import select_kernel
from cuperm._task import Task

Write = Callable[[Layout, Ref], None]


class ProgramBuilder(ABC):
    """Collects the launches of one task, and the memory between them."""

    _may_transpose = True

    def __init__(self, task: Task, gpu: Gpu, program: Program | None = None) -> None:
        self.x, self.y, self.lookup, self.epilogue, _ = task
        self.gpu, self.program = gpu, program or Program()
        self.prepare, self.run = self.program.prepare, self.program.run

    @abstractmethod
    def write(self, y: Layout, at: Ref) -> None:
        """Writes the result in this layout, which is not empty and overlaps no input."""

    def write_in_place(self) -> bool:
        """Reorders x in place if a kernel can do that, and says whether one could."""
        return False

    def finish(self) -> None:
        """Adds whatever is still due once the result is written, or if it is empty."""
        return

    def write_through(self, temporary: Layout, y: Layout, at: Ref, write: Write) -> None:
        """Writes the result to scratch memory in another layout, and then copies that to y."""
        write(temporary, between := self.run.new_scratch(y.nbytes))
        self.copy(temporary, between, y, at)

    def write_and_transpose(
        self, problem: Problem, y: Layout, at: Ref, write: Write, *, has_plain_table: bool = False
    ) -> bool:
        """Looks up in x's memory order and then transposes, if one pass would not coalesce."""
        if not self._may_transpose or select_map.coalesces(problem, self.gpu, has_plain_table):
            return False
        self._may_transpose = False  # as `write` comes back here
        self.write_through(y.ordered_like(self.x), y, at, write)
        return True

    def copy(self, x: Layout, source: Ref, y: Layout, target: Ref) -> None:
        problem, x_offset, y_offset = groups.read_forwards(simplify(x, y, None))
        config = select_kernel(problem, self.gpu)
        self.run.launch(config, source.past(x_offset), target.past(y_offset))

    def sum(
        self,
        problem: Problem,
        source: segment_sum.Source,
        x: Ref,
        y: Ref,
        segments: Ref,
        staged: KernelConfig | None = None,
        lookup: tuple[str, Params] = ("", ()),
    ) -> None:
        """Launches each level of partial sums, and then the final sum, which may be `staged`."""
        levels, last, nbytes = segment_sum.plans(problem, self.gpu, source, bool(staged))
        partials = self.run.new_scratch(nbytes) if levels else None
        steps = [(config, partials.past(at)) for config, at in levels] if partials else []
        for config, target in (*steps, (staged or last, y)):
            self.run.launch(config.with_lookup(*lookup), x, target, segments, partials=partials)
