"""What the builders that work on a scatter's terms share: their inputs, checks and tables."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from cuperm._layout import VECTOR_BYTES, Layout, overlap
from cuperm._planning.builders.base import Near, launch_copy
from cuperm._planning.hardware import Gpu
from cuperm._planning.kernels import sorted_terms, validate
from cuperm._planning.kernels.claim import ClaimTable
from cuperm._planning.kernels.device_indices import IndexReader
from cuperm._planning.kernels.segments import SegmentTable
from cuperm._planning.kernels.sort import Sorting
from cuperm._planning.program import Derived, KernelConfig, Program, Ref, Stage, Y
from cuperm._planning.symbolic import greatest
from cuperm._planning.terms import Terms, axes_of
from cuperm._task import DeviceIndices

KEPT_OFFSET_BYTES = 64  # the most per term, of the CSR offsets that an `Indices` keeps
LEADING_TERMS = 4096  # the claims that go first, if many terms compete for each position


def broadcast_shape(*shapes: Sequence[int]) -> tuple[int, ...]:
    return tuple(next((n for n in each if n != 1), 1) for each in zip(*shapes, strict=True))


def long_axes(shape: Sequence[int]) -> list[int]:
    """The axes whose extent exceeds 1, last first."""
    return [a for a in reversed(range(len(shape))) if shape[a] > 1]


class TermsBuilder(ABC):
    """`refs` says where each input is read, which is in a copy if the input overlaps y."""

    def __init__(self, y: Layout, gpu: Gpu, near: Near) -> None:
        self.y, self.gpu, self.program = y, gpu, Program()
        self.refs: dict[str, Ref] = {}
        self._near = dict(near)
        self._indices: dict[str, tuple[DeviceIndices, int]] = {}  # each with its axis's size
        self._owed: dict[str, tuple[DeviceIndices, int, Ref]] = {}  # assertions still to be made

    @abstractmethod
    def write(self) -> None:
        """Adds the launches that write the result."""

    def build(self) -> Program:
        self.write()
        for indices, size, ref in self._owed.values():
            validate.launch(self.program.prepare, indices, 0, size, self.gpu, ref)
        return self.program

    def input(self, name: str, layout: Layout, like: Layout | None = None) -> Layout:
        """Gives the layout in which the kernels find an input, which is `like` if that is given."""
        self.refs[name], wanted = Ref(name), like or layout
        overlaps = name in self._near and overlap(layout, self.y, self._near[name])
        is_alike = layout.has_same_offsets(wanted) and layout.misalignment == wanted.misalignment
        if not layout.nbytes or (is_alike and not overlaps):
            return layout
        if not like:  # a broadcast axis stays one
            pairs = zip(layout.shape, layout.strides, strict=True)
            layout = layout._replace(shape=tuple(n if stride else 1 for n, stride in pairs))
        copy = like or layout.ordered_like(layout)
        self.refs[name] = self.program.new_prepared(copy.nbytes)
        launch_copy(self.program.prepare, self.gpu, layout, Ref(name), copy, self.refs[name])
        return copy.broadcast(wanted.shape)

    def use_indices(
        self, role: str, indices: DeviceIndices | None, size: int, name: str | None = None
    ) -> None:
        """Registers the "indices" or the "source", for an axis of this size, and their check."""
        if not indices:
            return
        name = name or role
        if indices.layout.nbytes and indices.checks:
            validate.launch(self.program.check, indices, 0, size, self.gpu, Ref(name))
        elif indices.layout.nbytes and indices.asserts:
            self._owed[role] = indices, size, Ref(name)
        self._indices[role] = indices._replace(layout=self.input(name, indices.layout)), size
        self.refs[role] = self.refs[name]

    def terms(
        self,
        shape: Sequence[int],
        positions: Sequence[int],
        groups: Sequence[int] = (),
        weights: Layout | None = None,
    ) -> Terms:
        """The terms that those axes of `shape` count."""
        readers = [IndexReader.of(indices, 0, size) for indices, size in self._indices.values()]
        layouts = self.layout_of("indices"), self.layout_of("source"), weights
        along, across = (axes_of(shape, which, *layouts) for which in (positions, groups))
        return Terms(along, across, *readers)

    def layout_of(self, role: str) -> Layout | None:
        return self._indices[role][0].layout if role in self._indices else None

    def is_owned(self, role: str) -> bool:
        return role in self._indices and self._indices[role][0].is_owned

    def asserting(self, terms: Terms, reads_targets: bool = True) -> Terms:
        """Hands the pending assertions to a launch that reads all of those indices."""
        targets, sources = terms.targets, terms.sources
        if reads_targets:
            targets = targets._replace(asserts=bool(self._owed.pop("indices", None)))
        if sources:
            sources = sources._replace(asserts=bool(self._owed.pop("source", None)))
        return replace(terms, targets=targets, sources=sources)

    def launch(
        self, stage: Stage, terms: Terms, config: KernelConfig, x: Ref, y: Ref, **further: Any
    ) -> None:
        """Launches a kernel whose lookup is the terms."""
        source = self.refs["source"] if terms.sources else None
        stage.launch(
            terms.as_lookup_of(config), x, y, self.refs["indices"], source=source, **further
        )

    def clear(self) -> None:
        """Zeroes y before the other launches of the run stage."""
        y, run = self.y, self.program.run
        if y.has_same_offsets(y.contiguous()):
            run.cleared = y.nbytes
        elif y.nbytes:
            zeros = Layout(y.shape, (0,) * len(y.shape), y.itemsize, 0)
            launch_copy(run, self.gpu, zeros, run.new_scratch(VECTOR_BYTES, is_zeroed=True), y, Y)

    def deciding(self, terms: Terms) -> Terms:
        """The terms without their source, unless that may skip some."""
        source = self._indices["source"][0] if terms.sources else None
        if source and (
            source.is_clean or (source.pad is None and (source.checks or source.asserts))
        ):
            return replace(terms, sources=None)
        return terms

    def is_kept(self, terms: Terms) -> bool:
        """Whether an `Indices` keeps what is derived from these terms."""
        is_owned = self.is_owned("indices") and (not terms.sources or self.is_owned("source"))
        return is_owned and terms.groups == 1

    def new_buffer(
        self, terms: Terms, slot: str, kind: str, nbytes: int, is_zeroed: bool = False
    ) -> tuple[Stage, Ref]:
        """Memory for something that depends only on the terms, and the stage that must fill it."""
        if not self.is_kept(terms):
            return self.program.prepare, self.program.new_prepared(nbytes, is_zeroed)
        derived = Derived(slot, (kind, terms.positions), nbytes, bool(terms.sources), is_zeroed)
        return derived.stage, self.program.new_derived(derived)

    def kept_table(self, terms: Terms) -> SegmentTable:
        """The table of an `Indices`, which has everything that any of its calls may need."""
        sorting = Sorting(terms, self.gpu, may_narrow=False)
        return SegmentTable(terms, sorting, KEPT_OFFSET_BYTES, has_lists=True)

    def sorted_items(self, terms: Terms) -> tuple[SegmentTable, Ref]:
        """For a kernel that only takes the terms in sorted order."""
        if self.is_kept(terms):
            table = self.kept_table(terms)
        else:
            table = SegmentTable(terms, Sorting(terms, self.gpu, False), 0, has_lists=False)
        return table, self.sort(table)

    def sort(self, table: SegmentTable, extra_bytes: int = 0) -> Ref:
        """Builds the table, in a buffer that has room for `extra_bytes` after it."""
        nbytes, has_passes = table.nbytes + extra_bytes, table.sorting.has_several_passes
        # Between passes, the items lie where the rest of the table will, unless that is kept.
        if is_overlaid := has_passes and not self.is_kept(table.terms):
            nbytes = greatest(nbytes, table.lists_at + table.items_bytes)
        stage, ref = self.new_buffer(table.terms, "table", "sort", nbytes)
        spare = ref.past(table.lists_at)
        if has_passes and not is_overlaid:
            spare = stage.new_scratch(table.items_bytes)
        self.sort_into(stage, table, ref, spare)
        return ref

    def sort_into(self, stage: Stage, table: SegmentTable, ref: Ref, spare: Ref) -> None:
        """`spare` holds the items between passes."""
        terms, sorting, passes = table.terms, table.sorting, table.sorting.passes()
        counts = None if sorting.is_whole else stage.new_scratch(sorting.counts_bytes, True)
        written, other = (ref, spare) if len(passes) % 2 else (spare, ref)
        for config in passes[0]:
            self.launch(
                stage, self.asserting(terms), config, ref, written, table=ref, counts=counts
            )
        for configs in passes[1:]:
            for config in configs:
                stage.launch(config, written, other, table=ref, counts=counts)
            written, other = other, written
        if completion := table.completion():
            stage.launch(completion, ref, ref)

    def sort_sources(
        self, stage: Stage, terms: Terms, table: SegmentTable, items: Ref, sources: Ref
    ) -> None:
        reading = self.asserting(terms, reads_targets=False)
        self.launch(stage, reading, sorted_terms.plan(table), items, sources)

    def claim(self, table: ClaimTable) -> Ref:
        """Lets every term claim its target."""
        terms = table.terms
        stage, ref = self.new_buffer(terms, "table", "claims", table.nbytes, is_zeroed=True)
        # All resident threads would otherwise find the table empty, and queue at a few addresses.
        reading, end = self.asserting(terms), terms.count
        if terms.groups == 1 and end >= 8 * greatest(terms.size, LEADING_TERMS):
            end -= greatest(terms.size, LEADING_TERMS)
            self.launch(stage, reading, table.plan(end, terms.count), ref, ref)
        self.launch(stage, reading, table.plan(0, end), ref, ref)
        return ref
