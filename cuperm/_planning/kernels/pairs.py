"""Configures kernels/pairs.cu. The constants were measured on an H100."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from cuperm._planning import params
from cuperm._planning.hardware import Gpu, ceil_div
from cuperm._planning.kernels.claim import ClaimTable
from cuperm._planning.problem import Axis, merged
from cuperm._planning.program import KernelConfig
from cuperm._planning.terms import Columns

Mode = Literal["CLAIMED", "CLAIMING", "DISTINCT", "SORTED"]

THREADS = 256
WIDE_ITEMS, ITEMS = 2, 4  # per thread, for 16-byte words and for others
_REASONS = {
    "CLAIMED": "each term that has won is copied to its position",
    "CLAIMING": "there are so few terms that each block finds the winners itself",
    "DISTINCT": "no index repeats, so each term is copied to its position",
    "SORTED": "in the order of the sorted indices, each slice is read from DRAM only once",
}


def plan(
    mode: Mode,
    claims: ClaimTable,
    columns: Columns,
    groups: Sequence[Axis],
    steps: tuple[int, int],
    spans: tuple[tuple[int, int], ...],
    gpu: Gpu,
) -> KernelConfig:
    """`steps` and `spans` are x's and y's."""
    terms, inner = claims.terms, columns.within(steps[1])
    axes = [*inner, Axis(terms.positions, 0, 0, 1), *columns.axes[len(inner) :]]
    number, numbered = terms.positions, []
    for axis in groups:
        numbered.append(replace(axis, z_stride=number))
        number *= axis.extent
    axes += merged(numbered)
    words = terms.count * columns.total
    items = WIDE_ITEMS if columns.word == 16 else ITEMS
    items = items if gpu.has_spare(words, items) else 1
    bits = max(terms.bits, params.integer_bits(words, *spans))
    return KernelConfig(
        family="pairs",
        reason=_REASONS[mode],
        word=columns.word,
        template_args=dict(
            Int=f"i{bits}",
            RANK=len(axes),
            AXIS=len(inner),
            ITEMS=items,
            MODE=mode,
            HASHES=claims.hashes and mode in ("CLAIMED", "CLAIMING"),
        ),
        params=params.of(
            bits,
            claims=claims.params(bits),
            words=words,
            x_step=steps[0],
            y_step=steps[1],
            axes=params.axes(axes, bits),
        ),
        grid=(ceil_div(words, THREADS * items), 1),
        block=(THREADS, 1),
        shared_bytes=claims.nbytes if mode == "CLAIMING" else 0,
        further_pointers=("source", "table"),
    )
