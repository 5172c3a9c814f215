"""Configures kernels/rows.cu. The constants were measured on an H100."""

from dataclasses import dataclass
from math import lcm

from cuperm._layout import VECTOR_BYTES
from cuperm._planning import params
from cuperm._planning.hardware import MAX_THREADS, WARP, Gpu, ceil_div, gcd, round_up
from cuperm._planning.kernels import staging
from cuperm._planning.problem import Problem
from cuperm._planning.program import KernelConfig
from cuperm._planning.symbolic import symbolic
from cuperm._planning.tables import index_type


@dataclass(frozen=True)
class Tuning:
    """Upper limits for a launch."""

    tile_bytes: int  # a tile is larger only if one row is
    threads: int  # threads per block
    columns: int  # COLUMNS in the kernel
    vector_words: int  # words per store
    parts: int = 1  # blocks that share a tile


def _tuning(problem: Problem, gpu: Gpu, in_place: bool) -> Tuning:
    row_bytes = (problem.x_row_bytes + problem.row_bytes) // 2
    load = problem.rows * row_bytes
    is_unaligned = problem.y_alignment(problem.row_bytes) < VECTOR_BYTES
    is_bytes, widest_store = problem.word == 1, min(VECTOR_BYTES, 8 * problem.word)
    # Unaligned rows repeat their access pattern only after this many bytes.
    band_bytes = symbolic(lcm)(problem.row_bytes, widest_store) if is_unaligned else 0
    has_long_bands = problem.word < 4 and band_bytes > (2560 if is_bytes else 2048)
    # Where a vector takes more instructions, a thread's setup must be amortized over more bytes.
    has_slices = problem.slice_bytes > problem.word
    is_costly = has_long_bands or is_bytes or has_slices
    columns = 2 if is_costly or is_unaligned else 4  # more would take registers and lower occupancy
    vector_words = 8 if is_unaligned else 16  # 16 unaligned indices would take three wide loads
    fills = bool(problem.stats and problem.stats.fills)
    has_wide_indices = index_type(problem.x_extent, fills).itemsize > 2
    if has_wide_indices:  # any more of these would spill
        columns, vector_words = (1, 8) if is_unaligned else (2, 4 * problem.word)

    parts = min(8 if row_bytes <= 65536 else 4, gpu.multiprocessors // problem.rows)
    if parts > 1 and row_bytes > 16384 and not in_place:
        # Gathering from one long row takes longer than loading that row again on an idle SM.
        threads = 256 if row_bytes <= 65536 else 512
        return Tuning(row_bytes, threads, min(columns, 2), vector_words, parts)
    # In this case a block has its SM to itself, or nearly.
    if 2 * problem.x_row_bytes > gpu.shared_bytes or has_wide_indices:
        return Tuning(row_bytes, MAX_THREADS, min(columns, 2), vector_words)
    if load <= gpu.multiprocessors * 65536:  # small tiles spread the work over every SM
        threads = 256 if row_bytes < 8192 else min(512, round_up(row_bytes // 64, 128))
        return Tuning(4096, threads, columns, vector_words)
    if staging.stacks_picks(problem):
        return Tuning(32768 if problem.word < 4 else 16384, 256, columns, vector_words)
    if problem.pick_stride:  # a block first waits for its pick, so more blocks must be resident
        threads = min(512, round_up(ceil_div(row_bytes, 80), 2 * WARP))
        return Tuning(row_bytes, threads, columns, vector_words)
    is_expanding = problem.word < 4 and problem.row_bytes > problem.x_row_bytes
    if not (problem.is_compiled_in or has_slices) and (problem.word < 4 or is_unaligned):
        return Tuning(*_for_table(problem, gpu, band_bytes), columns, vector_words)
    if is_expanding and (has_long_bands or has_slices):
        return Tuning(32768, 512, columns, vector_words)  # few bytes are read per lookup
    # About 40 KB in flight per SM is best. More lowers DRAM throughput by 1 to 2%.
    tile_bytes = 8192 if is_costly or band_bytes > 1024 or gpu.has_fast_memory else 5120
    thread_bytes = 64 if has_slices or (is_bytes and row_bytes > 2048) else 32
    if has_long_bands:  # two or more bands are best, or else one row, so that no vector spans two
        stacks = band_bytes <= 16384 if is_bytes else row_bytes <= 4096
        tile_bytes = row_bytes if not stacks else 32768 if is_bytes and band_bytes > 8192 else 16384
        thread_bytes = 128 if is_bytes else 64
    elif is_bytes and row_bytes > 2048 and gpu.has_fast_memory:  # rows share a read of the indices
        tile_bytes = 32768
    threads = min(512, round_up(max(tile_bytes, row_bytes) // thread_bytes, 128))
    return Tuning(tile_bytes, threads, columns, vector_words)


def _for_table(problem: Problem, gpu: Gpu, band_bytes: int) -> tuple[int, int]:
    """Bytes per tile and threads, for narrow or unaligned words whose indices are not compiled in.

    None of a thread's setup then folds away, so it must be amortized over more bytes.
    """
    word, row_bytes = problem.word, problem.row_bytes
    if word > 1 and row_bytes > 32768:
        return 32768, 512
    if word > 2:
        return 16384, 256
    if row_bytes > problem.x_row_bytes or any(axis.x_stride == 0 for axis in problem.batch):
        return 32768, 512 if band_bytes and word == 2 else 256  # x is read more than once
    if word == 1 and row_bytes <= 4096 and band_bytes <= 2560:
        return 8192, 128
    if band_bytes > 16384:
        return (min(65536, gpu.shared_bytes // 2), 256) if word == 1 else (16384, 128)
    if word == 1 or band_bytes > 2048:
        return 32768, 256
    return 16384 if gpu.has_fast_memory else 8192, 256


def plan(problem: Problem, gpu: Gpu, *, in_place: bool = False) -> KernelConfig | None:
    """Returns None if a row is not contiguous, or is too long for shared memory."""
    if not staging.suits(problem, gpu):
        return None
    tuned = _tuning(problem, gpu, in_place)
    word, row_bytes = problem.word, problem.row_bytes
    stacked, pitch = staging.stacked(problem), staging.pitch(problem)
    y_alignment = problem.y_alignment(row_bytes)
    # A tile's size is counted as the mean of the bytes that it reads and writes.
    mean_pitch = pitch + (row_bytes - problem.x_row_bytes) // 2
    rows = staging.at_most(problem, max(1, tuned.tile_bytes // mean_pitch))
    # A tile can use only one section of the table, or one long picked row.
    if (problem.pick_stride or stacked.z_stride) and not staging.stacks_picks(problem):
        rows = 1
    # Vectors can span rows only if the tile is contiguous in y.
    one_run = rows == 1 or stacked.y_stride == row_bytes
    vector_bytes = min(tuned.vector_words * word, VECTOR_BYTES if one_run else y_alignment)
    band_rows = min(vector_bytes // gcd(vector_bytes, row_bytes), rows)
    rows -= rows % band_rows
    band_vectors = ceil_div(band_rows * row_bytes, vector_bytes)
    block = _block(band_vectors, rows // band_rows, tuned)
    if problem.x_row_bytes > row_bytes and block[0] * block[1] < tuned.threads // 2:
        block = block[0], tuned.threads // block[0]  # the extra threads only help to load
    steps = ceil_div(band_vectors, block[0])
    columns = min(steps, tuned.columns)

    vector, slice_words = vector_bytes // word, problem.slice_bytes // word
    wide_lookups = slice_words == 1 and problem.permuted.extent >= vector
    staged = staging.Staging(problem, rows, block, band_rows)
    zeros = 0
    # Fills read from one vector of zeros per band, and those are as far apart as the bands.
    if problem.stats and problem.stats.fills:
        zeros = round_up((rows - band_rows + 1) * pitch - problem.x_row_bytes, VECTOR_BYTES)
        zeros += 2 * VECTOR_BYTES
    config = KernelConfig(
        family="rows",
        reason=staged.reason,
        word=word,
        template_args=dict(
            RANK=len(staged.tiles),
            VECTOR=vector,
            COLUMNS=columns,
            SLICE=0 if wide_lookups else min(slice_words, vector),
            UNALIGNED=y_alignment < vector_bytes,
        ),
        params=staged.params,
        grid=(staged.blocks, min(tuned.parts, ceil_div(steps, columns))),
        block=block,
        shared_bytes=staged.shared_bytes + zeros,
        # With slices, the row's length may depend on a batch size, so it is not compiled in.
        compiled_in_args=dict(TILE=params.of(32, **staged.tile)) if slice_words == 1 else {},
    )
    return staging.if_fits(config, gpu)


def _block(band_vectors: int, bands: int, tuned: Tuning) -> tuple[int, int]:
    threads = tuned.threads
    if band_vectors > threads:
        steps = ceil_div(band_vectors, threads)
        if steps == 3 and tuned.columns == 2 and threads < 512:  # a second pass would be half idle
            steps = 2
        return round_up(ceil_div(band_vectors, steps), WARP), 1
    height = max(min(threads // band_vectors, bands), ceil_div(WARP, band_vectors))
    # Where possible, each round of stores ends on a 128-byte line.
    trimmed = height - height % (8 // gcd(8, band_vectors))
    return band_vectors, trimmed if trimmed * band_vectors >= WARP else height
