"""The tables of `Sectioned` and `Picked` in kernels/lookups.cuh."""

from dataclasses import dataclass

import numpy as np

from cuperm._indices.statistics import FILL
from cuperm._layout import VECTOR_BYTES
from cuperm._planning.hardware import round_up
from cuperm._planning.tables import TABLE_PADDING, Bytes, Int64s, joined, plain_table


@dataclass(frozen=True)
class TwoLevel:
    """The indices start with the `length` indices that apply within a row.

    If `unit` is 0, more sections of that length follow, and each becomes a plain table. Otherwise
    the rest say which row of x each row picks. They are stored as i64 multiplied by `unit`, which
    converts them to the units of the first indices.
    """

    length: int
    entry: str
    unit: int

    def build(self, indices: Int64s) -> Bytes:
        dtype, picks = np.dtype(self.entry), indices[self.length :]
        rows = (indices[: self.length] if self.unit else indices).reshape(-1, self.length)
        sections = [plain_table(row, dtype) for row in rows]
        if self.unit:
            sections.append(np.where(picks == FILL, FILL, picks * self.unit))
        stride = round_up((self.length + TABLE_PADDING) * dtype.itemsize, VECTOR_BYTES)
        return joined(range(0, len(sections) * stride, stride), *sections)
