"""How a kernel reads given indices; see `DeviceIndices` in kernels/lookups.cuh."""

from dataclasses import replace
from typing import Literal, NamedTuple

from cuperm._planning import params
from cuperm._planning.program import KernelConfig, Launch, Ref
from cuperm._task import DeviceIndices

NO_PAD = -(2**63)  # which is out of range anyway


class IndexReader(NamedTuple):
    use: Literal["TakeIndices", "PermuteIndices", "InverseIndices"]
    entry: str
    step: int
    size: int
    pad: int = NO_PAD
    asserts: bool = False  # this launch also checks the indices

    @classmethod
    def of(cls, given: DeviceIndices, step: int, size: int) -> "IndexReader":
        entry = f"{'i' if given.is_signed else 'u'}{8 * given.layout.itemsize}"
        pad = NO_PAD if given.pad is None else given.pad
        return cls("PermuteIndices" if given.permutes else "TakeIndices", entry, step, size, pad)

    def launch(
        self,
        config: KernelConfig,
        x: Ref,
        y: Ref,
        indices: Ref | None = None,
        extra: Ref | None = None,
    ) -> Launch:
        shape = params.joined(params.packed(64, [self.step, self.size, self.pad]), config.params)
        lookup = f"{self.use}<{self.entry}{', true' * self.asserts}>"
        return Launch(replace(config, params=shape), x, y, indices, extra, lookup)
