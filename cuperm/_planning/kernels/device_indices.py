"""Describes how a kernel reads device indices; see `DeviceIndices` in kernels/lookups.cuh."""

from typing import Literal, NamedTuple

from cuperm._planning import params
from cuperm._planning.program import KernelConfig
from cuperm._task import DeviceIndices

NO_PAD = -(2**63)  # this index is out of range anyway


class IndexReader(NamedTuple):
    use: Literal["TakeIndices", "PermuteIndices", "InverseIndices"]
    entry: str
    step: int
    size: int
    pad: int = NO_PAD
    asserts: bool = False  # whether this launch also checks the indices

    @classmethod
    def of(cls, indices: DeviceIndices, step: int, size: int) -> "IndexReader":
        entry = f"{'i' if indices.is_signed else 'u'}{8 * indices.layout.itemsize}"
        pad = NO_PAD if indices.pad is None else indices.pad
        return cls("PermuteIndices" if indices.permutes else "TakeIndices", entry, step, size, pad)

    @property
    def lookup(self) -> str:
        return f"{self.use}<{self.entry}{', true' * self.asserts}>"

    @property
    def bounds(self) -> params.Params:
        """An `IndexBounds`."""
        return params.of(64, step=self.step, size=self.size, pad=self.pad)

    def as_lookup_of(self, config: KernelConfig) -> KernelConfig:
        return config.with_lookup(self.lookup, self.bounds)
