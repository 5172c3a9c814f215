"""Where each element of a result comes from, as a sum with one term for each digit of its place."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cuperm._indices.statistics import FILL

Offsets = NDArray[np.int64]


class Factor(NamedTuple):
    """One digit, whose term is a multiple of a stride or an entry of a table.

    A table with several sections stands for three digits: the section, then `steps` of the stride,
    and then the entry.
    """

    steps: int = 1
    stride: int = 0
    table: Offsets | None = None  # a row for each section; its least entry is 0, but for FILL

    @property
    def extent(self) -> int:
        return self.steps * (1 if self.table is None else self.table.size)

    @property
    def lead(self) -> int:
        """What a negative stride starts from, so that no term is negative."""
        return max(0, (1 - self.steps) * self.stride)

    @property
    def reach(self) -> int:
        """The greatest term."""
        greatest_entry = 0 if self.table is None else int(self.table.max())
        return (self.steps - 1) * abs(self.stride) + greatest_entry

    def terms(self) -> Offsets:
        stepped = self.lead + self.stride * np.arange(self.steps)
        if self.table is None:
            return stepped
        entries = self.table[:, None]
        return np.where(entries == FILL, FILL, entries + stepped[:, None]).ravel()

    def __str__(self) -> str:
        if self.table is None:
            return f"{self.steps:,} steps of {self.stride:,}"
        sections, length = self.table.shape
        around = f" in {sections:,} sections, around {self._replace(table=None)}"
        return f"a table of {length:,}{around if sections > 1 else ''}"


class Factors(NamedTuple):
    """An element is zero if any term is FILL. Otherwise it lies `base` and all terms into x."""

    base: int
    each: tuple[Factor, ...]  # slowest first

    @property
    def tables(self) -> list[Offsets]:
        return [factor.table for factor in self.each if factor.table is not None]

    def offsets(self) -> Offsets:
        offsets: Offsets = summed([np.array([self.base]), *(each.terms() for each in self.each)])
        return offsets

    def __str__(self) -> str:
        return "; ".join(map(str, self.each)) or "one element"


def summed(terms: Sequence[Any], where: Any = np.where) -> Any:
    """Each place's offset, from each digit's terms, in the library of `where`."""
    total, *others = terms
    for inner in others:
        outer = total[:, None]
        total = where((outer == FILL) | (inner == FILL), FILL, outer + inner).reshape(-1)
    return total
