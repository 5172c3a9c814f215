"""A compact form for the input offset that each element of a result comes from.

An element's flat position in the result is written as a mixed-radix number. Each digit of that
number contributes one term to the offset, and a `Factor` describes those terms.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cuperm._indices.statistics import FILL

Offsets = NDArray[np.int64]


class Factor(NamedTuple):
    """One digit, whose term is either a multiple of a stride or an entry of a table.

    A table with several rows, called sections, covers three digits. From slowest to fastest, they
    select the section, one of `steps` multiples of the stride, and the entry within the section.
    """

    steps: int = 1
    stride: int = 0
    table: Offsets | None = None  # One row for each section. The least entry other than FILL is 0.

    @property
    def extent(self) -> int:
        return self.steps * (1 if self.table is None else self.table.size)

    @property
    def lead(self) -> int:
        """The term at which a negative stride starts, so that no term is negative."""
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
    """The factors of a whole result.

    An output element is zero if any of its terms is FILL. Otherwise its offset in x is `base` plus
    the sum of its terms.
    """

    base: int
    each: tuple[Factor, ...]  # Slowest digit first

    @property
    def tables(self) -> list[Offsets]:
        return [factor.table for factor in self.each if factor.table is not None]

    def offsets(self) -> Offsets:
        offsets: Offsets = summed([np.array([self.base]), *(each.terms() for each in self.each)])
        return offsets

    def __str__(self) -> str:
        return "; ".join(map(str, self.each)) or "one element"


def summed(terms: Sequence[Any], where: Any = np.where) -> Any:
    """Returns every element's offset, given the terms of each digit.

    `where` must come from the same array library as the terms.
    """
    total, *others = terms
    for inner in others:
        outer = total[:, None]
        total = where((outer == FILL) | (inner == FILL), FILL, outer + inner).reshape(-1)
    return total
