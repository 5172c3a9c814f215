"""Configures kernels/scatter_per_row.cu. The constants were measured on an H100."""

from dataclasses import replace
from math import prod

from cuperm._indices.statistics import MAX_SEGMENT
from cuperm._layout import VECTOR_BYTES
from cuperm._planning import params
from cuperm._planning.hardware import WARP, Gpu, ceil_div, round_up
from cuperm._planning.problem import UNIT_AXIS, merged
from cuperm._planning.program import KernelConfig
from cuperm._planning.reduction import Reduction

MAX_TERMS = MAX_SEGMENT**3  # in a row, as in the kernel
TILE_TERMS, TILE_POSITIONS = 256, 1024  # the most in a tile of several rows
WARPS = 4  # per block
MIN_RESIDENT, CROWDED_WARPS = 2, 6  # warps per SM
FEW = 1024  # one warp goes through this many terms or positions in the time of a sort


def _beats_sorting(reduction: Reduction, rows: int, gpu: Gpu) -> bool:
    size, count = reduction.terms.size, reduction.terms.positions
    # A warp takes several times as long over indices that repeat within its 32.
    is_crowded = size < FEW and reduction.reduce != "last"
    if rows < gpu.multiprocessors * (CROWDED_WARPS if is_crowded else 1):
        return max(size, count) <= FEW
    return not reduction.is_sparse


def plan(reduction: Reduction, gpu: Gpu) -> KernelConfig | None:
    """Returns None unless indices select single words, in enough rows that fit in shared memory."""
    terms, columns, size = reduction.terms, reduction.columns, reduction.terms.size
    along = merged(terms.position_axes) or [UNIT_AXIS]
    # Where the rows that share indices are innermost, the loads of scatter.cu coalesce.
    is_inner = columns.total > 1 and columns.within(reduction.y_step)
    if is_inner or len(along) > 1 or terms.positions > MAX_TERMS:
        return None
    pairs = zip(reduction.groups, terms.group_axes, strict=True)
    axes = [*columns.axes, *(replace(axis, z_stride=own.x_stride) for axis, own in pairs)]
    axes = merged(sorted((a for a in axes if a.extent > 1), key=lambda a: abs(a.y_stride)))
    rows = prod(axis.extent for axis in axes)
    if not _beats_sorting(reduction, rows, gpu):
        return None
    tile_rows = min(TILE_TERMS // terms.positions, TILE_POSITIONS // size)
    is_stacked = tile_rows > 1 and rows >= tile_rows * WARP * gpu.multiprocessors
    tile_rows = tile_rows if is_stacked else 1
    total = reduction.accumulator_bytes
    states_at = round_up(tile_rows * size * total, VECTOR_BYTES)
    overflows_at = round_up(states_at + 2 * tile_rows * size + 4, VECTOR_BYTES)
    overflow = round_up(round_up(2 * total, 4) + 4, min(total, VECTOR_BYTES))
    overflows = tile_rows * (terms.positions // (MAX_SEGMENT + 1))
    warp_bytes = round_up(overflows_at + overflows * overflow, VECTOR_BYTES)
    if MIN_RESIDENT * warp_bytes > gpu.shared_bytes:
        return None
    # If few warps fit on an SM, blocks of one waste no room, and each needs more loads in flight.
    is_large = WARP * warp_bytes > gpu.shared_bytes or rows < WARPS * gpu.multiprocessors
    warps = 1 if is_large else WARPS
    bits = max(terms.bits, params.integer_bits(rows, reduction.x.span, reduction.y.span))
    config = KernelConfig(
        family="scatter_per_row",
        reason="a row's totals fit in shared memory, so its indices need no sort",
        word=columns.word,
        template_args=dict(
            Number=reduction.number_type,
            Int=f"i{bits}",
            RANK=max(1, len(axes)),
            BITS=next(n for n in (10, 11, 13, 16) if tile_rows * size < 2**n),
            ITEMS=16 if is_large and total <= 8 else 8 if total <= 8 else 4,
            STACKED=is_stacked,
            UPDATES=reduction.updates,
        ),
        params=params.of(
            bits,
            rows=rows,
            x_step=reduction.x_step,
            y_step=reduction.y_step,
            axes=params.axes(axes or [UNIT_AXIS], bits),
        )
        + params.of(
            32,
            row_terms=params.fast_divmod(terms.positions),
            row_positions=params.fast_divmod(size),
            tile_rows=tile_rows,
            states_at=states_at,
            overflows_at=overflows_at,
            warp_bytes=warp_bytes,
        ),
        grid=(ceil_div(rows, tile_rows * warps), 1),
        block=(WARP * warps, 1),
        shared_bytes=warps * warp_bytes,
    )
    return terms.targets._replace(step=along[0].x_stride).as_lookup_of(config)
