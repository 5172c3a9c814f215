"""Plans for kernels/rows.cu. The constants were measured on an H100."""

from dataclasses import dataclass
from math import lcm, prod

from cuperm._layout import SLOT
from cuperm._planning import arguments
from cuperm._planning.hardware import MAX_BLOCKS, MAX_THREADS, WARP, Gpu, ceil_div, gcd, round_up
from cuperm._planning.problem import Axis, Problem
from cuperm._planning.program import Plan


@dataclass(frozen=True)
class Tuning:
    tile_bytes: int  # at most, unless one row is longer
    threads: int  # at most
    columns: int  # at most
    parts: int  # blocks that share a tile, at most
    pack_words: int  # at most


def _tuning(problem: Problem, gpu: Gpu, in_place: bool) -> Tuning:
    row_bytes, load = problem.row_bytes, problem.rows * problem.row_bytes
    is_ragged, is_bytes = _y_alignment(problem) < SLOT, problem.word == 1
    # Ragged rows repeat their pattern only after this many bytes.
    band_bytes = lcm(row_bytes, SLOT) if is_ragged else 0
    has_long_bands = problem.word < 4 and band_bytes > 2048
    # A thread's set-up must be spread over more bytes where a pack takes more instructions.
    is_costly = has_long_bands or is_bytes or problem.slice_bytes > problem.word
    columns = 2 if is_costly or is_ragged else 4  # more would cost resident blocks, in registers
    pack_words = 8 if is_ragged else 16  # 16 ragged indices take three wide loads
    has_wide_indices = problem.permuted.extent > 2**16
    if has_wide_indices:  # more of them would spill from the registers
        columns, pack_words = (1, 8) if is_ragged else (2, 4 * problem.word)

    parts = min(8 if row_bytes <= 65536 else 4, gpu.multiprocessors // problem.rows)
    if parts > 1 and row_bytes > 16384 and not in_place:
        # The gather from one long row takes longer than loading that row again on an idle SM.
        threads = 256 if row_bytes <= 65536 else 512
        return Tuning(row_bytes, threads, min(columns, 2), parts, pack_words)
    if 2 * row_bytes > gpu.shared_bytes or has_wide_indices:  # alone on its SM, or nearly
        return Tuning(row_bytes, MAX_THREADS, min(columns, 2), 1, pack_words)
    if load <= gpu.multiprocessors * 65536:  # small tiles, to reach every SM
        threads = 256 if row_bytes < 8192 else min(512, round_up(row_bytes // 64, 128))
        return Tuning(4096, threads, columns, 1, pack_words)
    # About 40 KB in flight on an SM is best. More lowers the DRAM's rate by 1 to 2%.
    tile_bytes = 16384 if has_long_bands else 8192 if is_costly or band_bytes > 1024 else 5120
    thread_bytes = 128 if has_long_bands and is_bytes else 64 if is_costly else 32
    threads = min(512, round_up(max(tile_bytes, row_bytes) // thread_bytes, 128))
    return Tuning(tile_bytes, threads, columns, 1, pack_words)


def plan(problem: Problem, gpu: Gpu, *, in_place: bool = False) -> Plan | None:
    """A plan, unless a row is scattered or too long for shared memory."""
    if not problem.permuted.x_stride == problem.permuted.y_stride == problem.slice_bytes:
        return None
    if problem.row_bytes > gpu.shared_bytes:
        return None
    staged = _plan_with(problem, _tuning(problem, gpu, in_place))
    fits = staged.shared_bytes <= gpu.shared_bytes and staged.grid[0] <= MAX_BLOCKS
    return staged if fits else None


def _plan_with(problem: Problem, tuned: Tuning) -> Plan:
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
    batch = (stacked.extent, stacked.x_stride, stacked.y_stride, *problem.spans[0])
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
