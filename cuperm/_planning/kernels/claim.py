"""Sizes the table of kernels/claims.cuh, and configures kernels/claim.cu."""

from collections.abc import Sequence

from cuperm._planning import params
from cuperm._planning.hardware import ceil_div
from cuperm._planning.params import Params
from cuperm._planning.problem import UNIT_AXIS, Axis
from cuperm._planning.program import KernelConfig
from cuperm._planning.terms import Terms

THREADS = 256
SLOTS = 4  # the most per term


class ClaimTable:
    def __init__(self, terms: Terms, always_hashes: bool = False) -> None:
        self.terms = terms
        self.hashes = always_hashes or terms.size > SLOTS * terms.positions
        self._slots = SLOTS * terms.positions if self.hashes else terms.size
        self.nbytes = 4 * terms.groups * self._slots

    def params(self, bits: int) -> Params:
        """A `ClaimsParams`."""
        positions = params.fast_divmod(self.terms.positions, bits)
        return params.of(bits, terms=self.terms.count, positions=positions, slots=self._slots)

    def plan(self, begin: int, end: int, winners: Sequence[Axis] = ()) -> KernelConfig:
        """Lets a range of terms claim, or resolves it into an array with the axes `winners`."""
        bits, axes = self.terms.bits, winners or [UNIT_AXIS]
        return KernelConfig(
            family="claim",
            reason="of the terms for one position, only the last may be written",
            word=4,
            template_args=dict(RANK=len(axes), HASHES=self.hashes, RESOLVES=bool(winners)),
            params=params.of(
                bits,
                claims=self.params(bits),
                begin=begin,
                end=end,
                winners=params.axes(axes, bits),
            ),
            grid=(ceil_div(end - begin, THREADS), 1),
            block=(THREADS, 1),
            further_pointers=("source",),
        )
