"""Programs for a take that reads each slice many times, from an array that exceeds L2.

In the order of the sorted indices, each slice leaves DRAM once, and it is the writes that are
scattered. The constants were measured on an H100.
"""

from cuperm._indices.validation import MAX_LENGTH
from cuperm._layout import VECTOR_BYTES
from cuperm._planning.builders.base import Near
from cuperm._planning.builders.terms import TermsBuilder, long_axes
from cuperm._planning.hardware import Gpu
from cuperm._planning.kernels import pairs, slices
from cuperm._planning.kernels.claim import ClaimTable
from cuperm._planning.problem import merged
from cuperm._planning.program import Y
from cuperm._planning.terms import Columns, Terms, axes_of
from cuperm._task import Task

READS = 2  # of each slice, on average
KEPT_SLICE_BYTES, SLICE_BYTES = 128, 1024  # the least, if the sort is kept and if it is not
RESULT_L2S = 5  # a smaller result, in sizes of L2, takes too little time to pay for a sort
# From this result on, slices.cu needs 64-bit offsets, and is so slow that shorter slices pay too.
LONG_RESULT_BYTES, LONG_RESULT_SLICE_BYTES = 2**31, 256
L2_SHARE = 2  # 1 / L2_SHARE of L2 keeps an array that all SMs read


def sorting_pays(
    terms: Terms, columns: Columns, is_kept: bool, gpu: Gpu, least_bytes: int = SLICE_BYTES
) -> bool:
    """Whether taking the terms in sorted order saves more than it costs."""
    slice_bytes = columns.slice_bytes
    stays_in_l2 = terms.size * slice_bytes <= gpu.l2_bytes // L2_SHARE
    if stays_in_l2 or not READS * terms.size <= terms.count <= MAX_LENGTH:
        return False
    if is_kept:
        return slice_bytes >= KEPT_SLICE_BYTES
    return slice_bytes >= least_bytes and terms.count * slice_bytes >= RESULT_L2S * gpu.l2_bytes


class SortedTakeBuilder(TermsBuilder):
    def __init__(self, task: Task, gpu: Gpu, near: Near) -> None:
        super().__init__(task.y, gpu, near)
        assert task.lookup
        axis, shape = task.lookup.axis, task.y.shape
        self.use_indices("indices", indices := task.lookup.device_indices, task.x.shape[axis])
        assert indices
        self.x, strides = self.input("x", task.x), indices.layout.broadcast(shape).strides
        counted = [a for a in long_axes(shape) if a == axis or strides[a]]
        self._terms = self.terms(shape, counted)
        self._axes = merged(axes_of(shape, counted, self.x.with_axis(axis, 1, 0), self.y))
        self._steps = self.x.strides[axis], self._axes[0].y_stride if self._axes else 0
        others = [a for a in long_axes(shape) if a not in counted]
        self._columns = Columns.of(shape, others, self.x, self.y, steps=self._steps)

    @classmethod
    def suits(cls, task: Task, gpu: Gpu) -> bool:
        indices = task.lookup and task.lookup.device_indices
        if not indices or indices.permutes:
            return False
        if task.x.nbytes <= gpu.l2_bytes // L2_SHARE or not task.y.nbytes:
            return False
        trial = cls(task, gpu, ())
        terms, columns = trial._terms, trial._columns
        # All indices must be for the same rows of x, and have one stride in y.
        if len(trial._axes) != 1 or trial._axes[0].x_stride or columns.word < VECTOR_BYTES:
            return False
        is_kept = trial.is_kept(terms)
        has_slabs = slices.has_slabs(terms.size, columns.slice_bytes, gpu)
        least = LONG_RESULT_SLICE_BYTES if task.y.nbytes >= LONG_RESULT_BYTES else SLICE_BYTES
        return (is_kept or not has_slabs) and sorting_pays(terms, columns, is_kept, gpu, least)

    def write(self) -> None:
        table, items = self.sorted_items(self._terms)
        spans = self.x.span, self.y.span
        claims = ClaimTable(self._terms)
        config = pairs.plan("SORTED", claims, self._columns, (), self._steps, spans, self.gpu)
        self.program.run.launch(table.as_lookup_of(config), self.refs["x"], Y, items, table=items)
