"""Programs for those parts of a scatter's backward pass that are neither a take nor a scatter."""

from cuperm._planning.builders.base import Near
from cuperm._planning.builders.sorted_take import sorting_pays
from cuperm._planning.builders.terms import TermsBuilder, broadcast_shape, long_axes
from cuperm._planning.hardware import Gpu
from cuperm._planning.kernels import products
from cuperm._planning.kernels.claim import ClaimTable
from cuperm._planning.problem import UNIT_AXIS, merged
from cuperm._planning.program import Ref, Y
from cuperm._planning.terms import Columns, axes_of
from cuperm._task import ProductsTask, WinnersTask

DOTS = Ref("dots")


class ProductsBuilder(TermsBuilder):
    """There is a term for each element of the weights or of the dot products."""

    def __init__(self, task: ProductsTask, gpu: Gpu, near: Near) -> None:
        super().__init__(task.y, gpu, near)
        self.task = task
        self.use_indices("indices", task.indices, task.x.shape[task.axis])
        self.use_indices("source", task.source, task.values.shape[task.axis] if task.values else 0)

    def write(self) -> None:
        task, axis, run = self.task, self.task.axis, self.program.run
        x, y = self.input("x", task.x), task.y if task.weights else None
        weights = task.weights and self.input("weights", task.weights)
        values = task.values and self.input("values", task.values)
        per_term = broadcast_shape((weights or task.y).shape, task.indices.layout.shape)
        if 0 in per_term:
            return
        indexed = (each.with_axis(axis, 1, 0).shape for each in (x, values) if each)
        shape = broadcast_shape(per_term, task.y.shape, *indexed)
        counted = long_axes(per_term)
        terms = self.terms(shape, counted, weights=weights)
        # The indices give the position along the axis in x, and a source gives that in the values.
        looked_up = x, values if task.source else None
        steps = [each.broadcast(each.shape).strides[axis] if each else 0 for each in looked_up]
        x = x.with_axis(axis, 1, 0)
        values = values.with_axis(axis, 1, 0) if values and task.source else values
        origins = merged(axes_of(shape, counted, x, y, values))
        others = [a for a, extent in enumerate(shape) if extent != 1 and a not in counted]
        strides = [*steps, *(stride for each in origins for stride in each.strides)]
        columns = Columns.of(shape, others, x, y, values, steps=strides)

        # Only where x does not move with the term do equal indices read the same slice.
        table = items = None
        deciding = self.deciding(terms)
        is_shared = not any(each.x_stride for each in origins)
        if is_shared and sorting_pays(terms, columns, self.is_kept(deciding), self.gpu):
            table, items = self.sorted_items(deciding)
        position_bits = table.sorting.position_bits if table else None
        config = products.plan(task, terms, columns, origins, steps, self.gpu, position_bits)
        further = {name: self.refs.get(name) for name in ("weights", "values")}
        further |= {"dots": (DOTS if weights else Y) if values else None, "table": items}
        self.launch(run, self.asserting(terms), config, self.refs["x"], Y, **further)


class WinnersBuilder(TermsBuilder):
    def __init__(self, task: WinnersTask, gpu: Gpu, near: Near) -> None:
        super().__init__(task.y, gpu, near)
        self.axis = task.axis
        self.use_indices("indices", task.indices, task.size, name="x")
        self.use_indices("source", task.source, task.source_size)

    def write(self) -> None:
        if not self.y.nbytes:
            return
        shape = self.y.shape
        groups = [a for a in long_axes(shape) if a != self.axis]
        table = ClaimTable(self.terms(shape, [self.axis], groups))
        winners = merged(axes_of(shape, [self.axis, *groups], None, self.y)) or [UNIT_AXIS]
        self.launch(
            self.program.run,
            table.terms,
            table.plan(0, table.terms.count, winners),
            self.claim(table),
            Y,
        )
