"""Configures kernels/sorted_terms.cu."""

from cuperm._planning import params
from cuperm._planning.hardware import ceil_div
from cuperm._planning.kernels.segments import SegmentTable
from cuperm._planning.program import KernelConfig

THREADS, ITEMS = 256, 4  # ITEMS is as in the kernel


def plan(table: SegmentTable, weight_bytes: int = 0) -> KernelConfig:
    """Gathers weights of that size, or else the sources."""
    terms, what = table.terms, "weights" if weight_bytes else "sources"
    return KernelConfig(
        family="sorted_terms",
        reason=f"the {what} are read in the order of the sorted terms",
        word=table.sorting.word,
        template_args=dict(Bits=f"u{8 * (weight_bytes or 4)}", OF_WEIGHTS=bool(weight_bytes)),
        params=params.of(
            64,
            terms=terms.count,
            positions=terms.by_group(terms.positions),
            position_bits=table.sorting.position_bits,
        ),
        grid=(ceil_div(terms.count, THREADS * ITEMS), 1),
        block=(THREADS, 1),
        further_pointers=("source", "weights"),
    )
