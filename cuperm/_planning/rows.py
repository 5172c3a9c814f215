"""Plans for kernels/rows.cu. The constants were measured on an H100."""

from dataclasses import dataclass
from math import gcd, prod

from cuperm._planning import arguments
from cuperm._planning.layout import SLOT
from cuperm._planning.plan import MAX_BLOCKS, MAX_THREADS, WARP, Gpu, Plan, ceil_div, round_up
from cuperm._planning.problem import Axis, Problem


@dataclass(frozen=True)
class Tuning:
    tile_bytes: int  # at most, unless one row is longer
    threads: int  # at most
    columns: int  # at most
    parts: int = 1  # blocks that share a tile, at most
    pack_words: int = 16  # at most


def tuning(problem: Problem, gpu: Gpu, in_place: bool) -> Tuning:
    tile_bytes = 16384 if problem.rows * problem.row_bytes > gpu.multiprocessors * 65536 else 4096
    ragged = _y_alignment(problem) < SLOT
    parts = 1 if in_place else gpu.multiprocessors // problem.rows
    if parts > 1:
        return Tuning(tile_bytes, 512, 1, parts)
    per_thread = 64 if problem.word == 1 or problem.row_bytes > 16384 else 32
    threads = min(MAX_THREADS, round_up(max(tile_bytes, problem.row_bytes) // per_thread, 128))
    return Tuning(tile_bytes, threads, 2 if ragged or problem.word == 1 else 4)


def plan(problem: Problem, gpu: Gpu, *, in_place: bool = False) -> Plan | None:
    """A plan, unless a row is scattered or too long for shared memory."""
    if not problem.permuted.x_stride == problem.permuted.y_stride == problem.slice_bytes:
        return None
    if problem.row_bytes > gpu.shared_bytes:
        return None
    staged = plan_with(problem, tuning(problem, gpu, in_place))
    fits = staged.shared_bytes <= gpu.shared_bytes and staged.grid[0] <= MAX_BLOCKS
    return staged if fits else None


def plan_with(problem: Problem, tuned: Tuning) -> Plan:
    word, row_bytes, stacked = problem.word, problem.row_bytes, _stacked(problem)
    pitch, slack = _pitch(problem), _x_slack(problem)
    rows = max(1, tuned.tile_bytes // pitch)
    if len(problem.batch) > 1:  # a power of two, so that few extents need kernels of their own
        rows = min(rows, 1 << (stacked.extent - 1).bit_length())
    # Only a tile that is one run of y can have packs that span rows.
    one_run = rows == 1 or stacked.y_stride == row_bytes
    pack_bytes = min(tuned.pack_words * word, SLOT if one_run else _y_alignment(problem))
    band_rows = min(pack_bytes // gcd(pack_bytes, row_bytes), rows)
    rows -= rows % band_rows
    band_packs = ceil_div(band_rows * row_bytes, pack_bytes)
    block = _block(band_packs, rows // band_rows, tuned.threads)
    steps = ceil_div(band_packs, block[0])
    columns = min(steps, tuned.columns)

    x_is_dense = stacked.x_stride == row_bytes
    run_slots = ceil_div(slack + (rows if x_is_dense else 1) * row_bytes, SLOT)
    pack, slice_words = pack_bytes // word, problem.slice_bytes // word
    wide_lookups = slice_words == 1 and problem.permuted.extent >= pack
    tile = (
        *block,
        *(rows, row_bytes // word, pitch, band_rows),
        *(int(x_is_dense), int(slack > 0 or row_bytes % SLOT > 0)),
        *arguments.divisor(run_slots, 32),
        *arguments.divisor(problem.permuted.extent, 32),
        *arguments.divisor(slice_words, 32),
    )
    tiles = (
        Axis(ceil_div(stacked.extent, rows), rows * stacked.x_stride, rows * stacked.y_stride),
        *problem.batch[1:],
    )
    batch = (stacked.extent, stacked.x_stride, stacked.y_stride, *problem.x_span)
    return Plan(
        family="rows",
        reason=f"a row of {row_bytes:,} bytes fits in shared memory, {rows:,} to a block",
        word=word,
        constants=(
            *(len(tiles), pack, columns),
            0 if wide_lookups else min(slice_words, pack),
            _y_alignment(problem) < pack_bytes,
        ),
        grid=(prod(axis.extent for axis in tiles), min(tuned.parts, ceil_div(steps, columns))),
        block=block,
        shared_bytes=round_up(slack + (rows - 1) * pitch + row_bytes, SLOT),
        # The last zero pads the struct to 8 bytes, as the compiler does.
        shape=arguments.packed(64, [*arguments.axes(tiles, 64), *batch])
        + arguments.packed(32, [*tile, 0]),
        # With a slice, the row's length may follow a batch size.
        fixed=tile if slice_words == 1 else (),
    )


def _block(band_packs: int, bands: int, threads: int) -> tuple[int, int]:
    if band_packs > threads:
        return round_up(ceil_div(band_packs, ceil_div(band_packs, threads)), WARP), 1
    height = max(min(threads // band_packs, bands), ceil_div(WARP, band_packs))
    # Where it can, each round of stores ends on a 128-byte line.
    trimmed = height - height % (8 // gcd(8, band_packs))
    return band_packs, trimmed if trimmed * band_packs >= WARP else height


def _stacked(problem: Problem) -> Axis:
    """The axis along which a tile's rows lie."""
    return problem.batch[0] if problem.batch else Axis(1, problem.row_bytes, problem.row_bytes)


def _y_alignment(problem: Problem) -> int:
    return gcd(SLOT, problem.row_bytes, problem.y_phase, *(a.y_stride for a in problem.batch))


def _x_slack(problem: Problem) -> int:
    """How far past a multiple of 16 bytes a row of x may start."""
    strides = (axis.x_stride for axis in (_stacked(problem), *problem.batch))
    return SLOT - gcd(SLOT, problem.x_phase, *strides)


def _pitch(problem: Problem) -> int:
    """Bytes from one row of a tile to the next in shared memory."""
    stride = _stacked(problem).x_stride
    if stride == problem.row_bytes:
        return stride
    # Far enough apart that no 16-byte slot covers bytes of two rows
    least = problem.row_bytes + _x_slack(problem)
    return least + (stride - least) % SLOT
