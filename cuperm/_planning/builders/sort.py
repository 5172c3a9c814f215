"""The program of a sort that several scatters share, and the layout of what it writes.

A compiled graph allocates that array by the number of terms alone. Of each term's bytes, 8 are its
item, under 2 its share of the lists, up to 6 the CSR offsets, and the last 4 its source.
"""

from dataclasses import replace

from cuperm._planning.builders.base import Near
from cuperm._planning.builders.terms import TermsBuilder, long_axes
from cuperm._planning.hardware import Gpu
from cuperm._planning.kernels.segments import SegmentTable
from cuperm._planning.kernels.sort import Sorting
from cuperm._planning.program import Ref, Y
from cuperm._planning.terms import Terms
from cuperm._task import SORTED_TERM_BYTES, SortTask

SORTED = Ref("sorted")
OFFSET_BYTES = 6
LEAST_TERMS = 32  # With fewer, the table's fixed parts would not fit.


def shared_table(terms: Terms, gpu: Gpu) -> SegmentTable | None:
    """None if each scatter must sort for itself."""
    if terms.count < LEAST_TERMS or terms.groups > 1:
        return None
    return SegmentTable(terms, Sorting(terms, gpu, may_narrow=False), OFFSET_BYTES, has_lists=True)


def sources_offset(terms: Terms) -> int:
    return (SORTED_TERM_BYTES - 4) * terms.count


class SortBuilder(TermsBuilder):
    def __init__(self, task: SortTask, gpu: Gpu, near: Near) -> None:
        super().__init__(task.y, gpu, near)
        self.shape = task.indices.layout.shape
        self.use_indices("indices", task.indices, task.size, name="x")
        self.use_indices("source", task.source, task.source_size)

    def write(self) -> None:
        terms, run = self.terms(self.shape, long_axes(self.shape)), self.program.run
        if not (terms.size and (table := shared_table(replace(terms, sources=None), self.gpu))):
            return
        self.sort_into(run, table, Y, spare=Y.past(table.lists_at))
        if terms.sources:
            self.sort_sources(run, terms, table, Y, Y.past(sources_offset(terms)))
