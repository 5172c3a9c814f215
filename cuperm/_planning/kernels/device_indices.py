"""How a kernel reads given indices; see `Given` in kernels/lookups.cuh."""

from dataclasses import replace
from typing import Literal, NamedTuple

from cuperm._planning import params
from cuperm._planning.program import Launch, Plan, Ref
from cuperm._task import Given

NO_PAD = -(2**63)  # which is out of range anyway


class Reading(NamedTuple):
    use: Literal["Taking", "Permuting", "Undoing"]
    entry: str
    step: int
    size: int
    pad: int = NO_PAD
    asserts: bool = False  # this launch also checks the indices

    @classmethod
    def of(cls, given: Given, step: int, size: int) -> "Reading":
        entry = f"{'i' if given.is_signed else 'u'}{8 * given.layout.itemsize}"
        pad = NO_PAD if given.pad is None else given.pad
        return cls("Permuting" if given.permutes else "Taking", entry, step, size, pad)

    def launch(
        self, plan: Plan, x: Ref, y: Ref, indices: Ref | None = None, extra: Ref | None = None
    ) -> Launch:
        shape = params.joined(params.packed(64, [self.step, self.size, self.pad]), plan.shape)
        lookup = f"{self.use}<{self.entry}{', true' * self.asserts}>"
        return Launch(replace(plan, shape=shape), x, y, indices, extra, lookup)
