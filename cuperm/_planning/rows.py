"""Plans for kernels/rows.cu."""

from dataclasses import dataclass
from math import gcd, prod

from cuperm._planning import arguments
from cuperm._planning.layout import SLOT
from cuperm._planning.plan import Gpu, Plan, ceil_div, round_up
from cuperm._planning.problem import Axis, Problem

TILE_BYTES = 8192
THREADS = 256
WARP = 32
MAX_BLOCKS = 2**31 - 1


@dataclass(frozen=True)
class Tiling:
    pack_bytes: int
    band_rows: int
    tile_rows: int
    block: tuple[int, int]
    columns: int
    parts: int = 1


def plan(problem: Problem, gpu: Gpu, **tuning) -> Plan | None:
    """A plan, unless a row is scattered or too long for shared memory."""
    if not problem.permuted.x_stride == problem.permuted.y_stride == problem.slice_bytes:
        return None
    if problem.row_bytes > gpu.shared_bytes:
        return None
    staged = _plan_tiles(problem, _tiling(problem, **tuning))
    fits = staged.shared_bytes <= gpu.shared_bytes and staged.grid[0] <= MAX_BLOCKS
    return staged if fits else None


def _stacked(problem: Problem) -> Axis:
    """The axis along which a tile's rows lie."""
    return problem.batch[0] if problem.batch else Axis(1, problem.row_bytes, problem.row_bytes)


def _y_alignment(problem: Problem) -> int:
    return gcd(SLOT, problem.row_bytes, problem.y_phase, *(a.y_stride for a in problem.batch))


def _tiling(
    problem: Problem, tile_bytes=TILE_BYTES, threads=None, columns=None, pack_cap=16, parts=1
) -> Tiling:
    row_bytes, stacked = problem.row_bytes, _stacked(problem)
    wanted = max(1, tile_bytes // _pitch(problem))
    one_run = wanted == 1 or stacked.y_stride == row_bytes
    pack_bytes = max(problem.word, min(pack_cap, SLOT if one_run else _y_alignment(problem)))
    band_rows = min(pack_bytes // gcd(pack_bytes, row_bytes), wanted)
    tile_rows = wanted // band_rows * band_rows
    band_packs = ceil_div(band_rows * row_bytes, pack_bytes)
    if threads is None:
        threads = min(1024, max(THREADS, round_up(row_bytes // 128, 128)))
    if band_packs <= threads:
        height = max(min(threads // band_packs, tile_rows // band_rows), ceil_div(WARP, band_packs))
        step = 8 // gcd(8, band_packs)
        if height > step and height // step * step * band_packs >= WARP:
            height = height // step * step
        return Tiling(pack_bytes, band_rows, tile_rows, (band_packs, height), 1)
    passes = ceil_div(band_packs, threads)
    width = round_up(ceil_div(band_packs, passes), WARP)
    columns = min(passes, columns or 2)
    return Tiling(
        pack_bytes, band_rows, tile_rows, (width, 1), columns, min(parts, ceil_div(passes, columns))
    )


def _x_slack(problem: Problem) -> int:
    """How far past a multiple of 16 bytes a row of x may start."""
    return SLOT - gcd(SLOT, problem.x_phase, *(axis.x_stride for axis in problem.batch))


def _pitch(problem: Problem) -> int:
    """Bytes from one row of a tile to the next in shared memory."""
    stride = _stacked(problem).x_stride
    if stride == problem.row_bytes:
        return stride
    # Far enough apart that no 16-byte slot covers bytes of two rows.
    least = problem.row_bytes + _x_slack(problem)
    return least + (stride - least) % SLOT


def _plan_tiles(problem: Problem, tiling: Tiling) -> Plan:
    word, row_bytes, stacked = problem.word, problem.row_bytes, _stacked(problem)
    rows, pitch, slack = tiling.tile_rows, _pitch(problem), _x_slack(problem)
    tiles = (
        Axis(ceil_div(stacked.extent, rows), rows * stacked.x_stride, rows * stacked.y_stride),
        *problem.batch[1:],
    )
    x_is_dense = stacked.x_stride == row_bytes
    run_slots = ceil_div(slack + (rows if x_is_dense else 1) * row_bytes, SLOT)
    pack, slice_words = tiling.pack_bytes // word, problem.slice_bytes // word
    wide_lookups = slice_words == 1 and problem.permuted.extent >= pack
    ragged = _y_alignment(problem) < tiling.pack_bytes
    tile = (
        *tiling.block,
        rows,
        row_bytes // word,
        pitch,
        tiling.band_rows,
        int(x_is_dense),
        int(slack > 0 or row_bytes % SLOT > 0),
        *arguments.divisor(run_slots, 32),
        *arguments.divisor(problem.permuted.extent, 32),
        *arguments.divisor(slice_words, 32),
    )
    batch = (stacked.extent, stacked.x_stride, stacked.y_stride, *problem.x_span)
    shape = arguments.packed(64, [*arguments.axes(tiles, 64), *batch])
    shape += arguments.packed(32, [*tile, 0])  # padded to 8 bytes, as the compiler pads it
    return Plan(
        family="rows",
        reason=f"a row of {row_bytes:,} bytes fits in shared memory, {rows:,} to a block",
        word=word,
        constants=(
            len(tiles),
            pack,
            tiling.columns,
            0 if wide_lookups else min(slice_words, pack),
            ragged,
        ),
        grid=(prod(axis.extent for axis in tiles), tiling.parts),
        block=tiling.block,
        shared_bytes=round_up(slack + (rows - 1) * pitch + row_bytes, SLOT),
        shape=shape,
        fixed=tile,
    )
