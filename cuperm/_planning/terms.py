"""The terms of a scatter and the columns of their slices; see kernels/terms.cuh."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

from cuperm._layout import VECTOR_BYTES, Layout
from cuperm._planning import params
from cuperm._planning.hardware import gcd
from cuperm._planning.kernels.device_indices import IndexReader
from cuperm._planning.problem import UNIT_AXIS, Axis, merged
from cuperm._planning.program import KernelConfig


def axes_of(shape: Sequence[int], which: Iterable[int], *arrays: Layout | None) -> list[Axis]:
    """Those axes of `shape`, with the strides of up to three arrays that broadcast to it."""
    strides = [array and array.broadcast(tuple(shape)).strides for array in arrays]
    return [Axis(shape[a], *(each[a] if each else 0 for each in strides)) for a in which]


@dataclass(frozen=True)
class Terms:
    """Axes come fastest first. Their x is the indices, their y the source, and z the weights."""

    position_axes: Sequence[Axis]  # count the terms of a group
    group_axes: Sequence[Axis]
    targets: IndexReader
    sources: IndexReader | None = None

    @cached_property
    def positions(self) -> int:
        return prod(axis.extent for axis in self.position_axes)

    @cached_property
    def groups(self) -> int:
        return prod(axis.extent for axis in self.group_axes)

    @cached_property
    def axes(self) -> list[Axis]:
        return merged([*self.position_axes, *self.group_axes]) or [UNIT_AXIS]

    @property
    def count(self) -> int:
        return self.positions * self.groups

    @property
    def size(self) -> int:
        return self.targets.size

    @cached_property
    def bits(self) -> int:
        """The width of the kernels' integers, which also address 8 bytes for each term."""
        reaches = (sum(a.extent * abs(a.strides[n]) for a in self.axes) for n in range(3))
        sizes = self.size, self.sources.size if self.sources else 0
        return params.integer_bits(8 * self.count, *((0, n) for n in (*reaches, *sizes)))

    def by_group(self, each: int, bits: int = 64) -> params.Members:
        """A `FastDivmod` that splits a count into groups of `each`.

        With one group it is a constant, which a new number of terms need not compute again.
        """
        return params.fast_divmod(each if self.groups > 1 else 2 ** (bits - 1) - 1, bits)

    def as_lookup_of(self, config: KernelConfig) -> KernelConfig:
        sources = self.sources or self.targets
        readers = f"{self.targets.lookup}, {sources.lookup if self.sources else 'NoLookup'}"
        arguments = params.of(64, targets=self.targets.bounds, sources=sources.bounds)
        arguments += params.of(self.bits, term_axes=params.axes(self.axes, self.bits))
        return config.with_lookup(f"Terms<{readers}, i{self.bits}, {len(self.axes)}>", arguments)


class Columns(NamedTuple):
    """The words that one index selects."""

    word: int
    axes: list[Axis]  # fastest first
    slice_words: int  # of those, how many are contiguous in all arrays

    @classmethod
    def of(
        cls,
        shape: Sequence[int],
        which: Sequence[int],
        *arrays: Layout | None,
        steps: Sequence[int],
    ) -> "Columns":
        """The columns lie along the axes `which`, and `steps` are the arrays' other strides."""
        present = [array for array in arrays if array]
        axes = axes_of(shape, which, *arrays)
        axes.sort(key=lambda axis: abs(axis.y_stride or axis.x_stride))
        # An element is an axis of bytes, and what merges with it is the slice.
        element = Axis(present[0].itemsize, *(int(bool(array)) for array in arrays))
        inner, *outer = merged([element, *axes])
        strides = (stride for axis in outer for stride in axis.strides)
        word = gcd(VECTOR_BYTES, inner.extent, *(a.misalignment for a in present), *steps, *strides)
        words = Axis(inner.extent // word, *(word * stride for stride in inner.strides))
        return cls(word, [words, *outer] if words.extent > 1 or not outer else outer, words.extent)

    def split_by(
        self, shape: Sequence[int], which: Sequence[int], x: Layout, y: Layout, weights: Layout
    ) -> "Columns":
        """The same bytes, in words that have one weight each. The axes' z is the weights."""
        axes = sorted(axes_of(shape, which, x, y, weights), key=lambda axis: abs(axis.y_stride))
        inner, *outer = merged([Axis(x.itemsize, 1, 1, 0), *axes])
        word = gcd(self.word, inner.extent)
        words = [Axis(inner.extent // word, word, word)] * (inner.extent > word)
        return Columns(word, [*words, *outer], self.slice_bytes // word)

    @property
    def have_own_weights(self) -> bool:
        return any(axis.z_stride for axis in self.axes)

    @property
    def total(self) -> int:
        return prod(axis.extent for axis in self.axes)

    @property
    def slice_bytes(self) -> int:
        return self.slice_words * self.word

    def within(self, y_step: int) -> list[Axis]:
        """The axes that come before the indexed one in y's memory order."""
        inner = [axis for axis in self.axes if abs(axis.y_stride) < abs(y_step)]
        return inner or self.axes[: self.slice_words > 1]
