"""What all builders of programs share."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from cuperm._layout import Layout
from cuperm._planning import select_map
from cuperm._planning.hardware import Gpu
from cuperm._planning.kernels.tiles import groups
from cuperm._planning.problem import Problem, simplify
from cuperm._planning.program import Program, Ref, Stage
from cuperm._planning.select import select_kernel
from cuperm._task import Task

# For each input whose address range intersects y's: its name, and y's address minus its own
Near = tuple[tuple[str, int], ...]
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
        launch_copy(self.run, self.gpu, x, source, y, target)


def launch_copy(stage: Stage, gpu: Gpu, x: Layout, source: Ref, y: Layout, target: Ref) -> None:
    problem, x_offset, y_offset = groups.read_forwards(simplify(x, y, None))
    stage.launch(select_kernel(problem, gpu), source.past(x_offset), target.past(y_offset))
