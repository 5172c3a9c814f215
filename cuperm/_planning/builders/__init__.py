"""From a task to a program: the launches that a call needs, and the memory between them."""

from cuperm._layout import overlap
from cuperm._planning.builders.base import Near as Near
from cuperm._planning.builders.base import ProgramBuilder, launch_copy
from cuperm._planning.builders.device import DeviceBuilder
from cuperm._planning.builders.gradients import ProductsBuilder, WinnersBuilder
from cuperm._planning.builders.scatter import ScatterBuilder
from cuperm._planning.builders.sort import SortBuilder
from cuperm._planning.builders.sorted_take import SortedTakeBuilder
from cuperm._planning.builders.static import StaticBuilder
from cuperm._planning.builders.views import ViewsBuilder
from cuperm._planning.hardware import Gpu
from cuperm._planning.program import Program, X, Y
from cuperm._task import AnyTask, BlocksTask, ProductsTask, ScatterTask, SortTask, Task, WinnersTask


def build_program(task: AnyTask, gpu: Gpu, near: Near = ()) -> Program:
    match task:
        case BlocksTask():
            return _copy_blocks(task, gpu)
        case SortTask():
            return SortBuilder(task, gpu, near).build()
        case ScatterTask():
            return ScatterBuilder(task, gpu, near).build()
        case ProductsTask():
            return ProductsBuilder(task, gpu, near).build()
        case WinnersTask():
            return WinnersBuilder(task, gpu, near).build()
    if SortedTakeBuilder.suits(task, gpu):
        return SortedTakeBuilder(task, gpu, near).build()
    assert not (task.lookup and task.epilogue.addend), "no builder passes on both yet"
    builder = _builder_for(task)(task, gpu)
    if task.y.nbytes and not _write_over_inputs(builder, task, near):
        builder.write_through(task.y.contiguous(), task.y, Y, builder.write)
    builder.finish()
    return builder.program


def _copy_blocks(task: BlocksTask, gpu: Gpu) -> Program:
    program = Program()
    for x, y, x_offset, y_offset in task.blocks:
        launch_copy(program.run, gpu, x, X.past(x_offset), y, Y.past(y_offset))
    return program


def _builder_for(task: Task) -> type[ProgramBuilder]:
    if task.lookup and task.lookup.device_indices:
        return DeviceBuilder
    return ViewsBuilder if task.views else StaticBuilder


def _write_over_inputs(builder: ProgramBuilder, task: Task, near: Near) -> bool:
    """Writes y itself, unless that could destroy an input before it is read."""
    y, is_in_place = task.y, False
    for name, distance in near:
        x = {"x": task.x, "addend": task.epilogue.addend}.get(name)
        if x and distance == 0 and x.has_same_offsets(y):
            is_in_place = True
        elif not x or overlap(x, y, distance):
            return False
    if is_in_place and (task.lookup or task.views):
        return builder.write_in_place()
    builder.write(y, Y)  # each thread reads an element before it writes it
    return True
