"""Configures kernels/products.cu. The constants were measured on an H100."""

from collections.abc import Sequence

from cuperm._layout import LINE
from cuperm._planning import params
from cuperm._planning.hardware import WARP, Gpu, ceil_div
from cuperm._planning.problem import UNIT_AXIS, Axis
from cuperm._planning.program import KernelConfig
from cuperm._planning.terms import Columns, Terms
from cuperm._task import ProductsTask

THREADS, MAX_TEAM, ITEMS = 64, 256, 4
LONG_SLICE = 512  # words, from which the last warps take so long that they leave the GPU idle


def _team(terms: Terms, columns: Columns, gpu: Gpu) -> int:
    """The threads per term. Several warps need a barrier, so they are the exception."""
    wanted = max(
        ceil_div(columns.slice_words, ITEMS), min(columns.slice_words, LINE // columns.word)
    )
    most, team = 2 * WARP if columns.slice_words >= LONG_SLICE else WARP, 1
    while team < min(wanted, most) or (
        team < min(columns.total, MAX_TEAM) and not gpu.has_spare(terms.count * team, 2)
    ):
        team *= 2
    return team


def plan(
    task: ProductsTask,
    terms: Terms,
    columns: Columns,
    origins: Sequence[Axis],
    steps: Sequence[int],
    gpu: Gpu,
    position_bits: int | None,
) -> KernelConfig:
    """`origins` count the terms, and `steps` are those of x and the values along the indexed axis.

    With `position_bits`, the terms are taken in sorted order.
    """
    team, origins = _team(terms, columns, gpu), origins or [UNIT_AXIS]
    threads = max(THREADS, team)
    spans = (each.span for each in (task.x, task.y, task.values) if each)
    bits = max(terms.bits, params.integer_bits(terms.count, *spans, (0, columns.total)))
    return KernelConfig(
        family="products",
        reason="the gradients of a weighted scatter start from the same take",
        word=columns.word,
        template_args=dict(
            Number=task.number.name,
            Weight=task.weight_number.name,
            Int=f"i{bits}",
            RANK=len(columns.axes),
            TERM_RANK=len(origins),
            ITEMS=ITEMS if columns.total > 2 * team else 2 if columns.total > team else 1,
            SCALES=bool(task.weights),
            DOTS=bool(task.values),
            SORTED=position_bits is not None,
        ),
        params=params.of(
            bits,
            count=terms.count,
            columns=columns.total,
            team_bits=team.bit_length() - 1,
            position_bits=position_bits or 0,
            x_step=steps[0],
            source_step=steps[1],
            axes=params.axes(columns.axes, bits),
            terms=params.axes(origins, bits),
        ),
        grid=(ceil_div(terms.count, threads // team), 1),
        block=(threads, 1),
        shared_bytes=8 * threads // WARP,
        further_pointers=("source", "weights", "values", "dots", "table"),
    )
