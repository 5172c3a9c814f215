"""Configures kernels/per_row.cu. The constants were measured on an H100."""

from cuperm._layout import LINE, SECTOR, VECTOR_BYTES
from cuperm._planning import params
from cuperm._planning.hardware import MAX_THREADS, WARP, Gpu, ceil_div, round_up
from cuperm._planning.kernels import staging
from cuperm._planning.problem import Problem
from cuperm._planning.program import KernelConfig

REGISTER_ITEMS = 32  # items per thread if a row comes in pieces, which fill half of its registers
TILE_WORDS = 2048  # a tile is larger only if one row is
MAX_WORDS = 2**30  # the most words in a row of y, and the most bytes that a tile of rows may span
MAX_PARTS = 8  # with more, reading the row again for each part costs more than a sector per word


def plan(problem: Problem, gpu: Gpu, *, in_place: bool = False) -> KernelConfig | None:
    """Returns None if rows are not contiguous, or if the direct gather is faster.

    The indices must be contiguous.
    """
    if not problem.permuted.x_stride == problem.permuted.y_stride == problem.slice_bytes:
        return None
    # In this case DRAM would fetch less for the single words than for the whole row.
    reads_little = problem.permuted.extent * (problem.slice_bytes + SECTOR) < problem.x_row_bytes
    if reads_little or not problem.x_row_bytes or problem.row_bytes > MAX_WORDS * problem.word:
        return None
    if problem.x_row_bytes + 3 * VECTOR_BYTES <= gpu.shared_bytes:
        return _whole_rows(problem, gpu, in_place)
    return None if in_place else _long_rows(problem, gpu)


def _items(problem: Problem, rows: int) -> int:
    """The items per thread, which are as many as its registers hold."""
    narrow_items = 12 if rows == 1 and problem.slice_bytes == problem.word else 8
    return narrow_items * 4 // max(4, problem.word)


def _whole_rows(problem: Problem, gpu: Gpu, in_place: bool) -> KernelConfig | None:
    row_words = problem.row_bytes // problem.word
    longest = max(row_words, staging.pitch(problem) // problem.word)
    rows = staging.at_most(problem, max(1, TILE_WORDS * 4 // max(4, problem.word) // longest))
    if rows * max(map(abs, staging.stacked(problem).strides)) > MAX_WORDS:
        rows = 1
    words, parts = rows * row_words, 1
    if not (in_place or problem.scatters):  # if there are few rows, several blocks share each
        wanted = ceil_div(2 * gpu.multiprocessors, problem.rows)
        parts = max(1, min(wanted, words // (8 * MAX_THREADS)))
    part_words = round_up(ceil_div(words, parts), WARP)
    threads = round_up(ceil_div(part_words, _items(problem, rows)), 4 * WARP)
    # Few blocks with long rows fit on an SM, so each needs enough threads for them to fill it.
    threads = max(threads, round_up(problem.x_row_bytes * MAX_THREADS // gpu.shared_bytes, WARP))
    return staging.if_fits(_plan_with(problem, rows, min(threads, MAX_THREADS), part_words), gpu)


def _long_rows(problem: Problem, gpu: Gpu) -> KernelConfig | None:
    word, row_words = problem.word, problem.row_bytes // problem.word
    if word > 4 or problem.slice_bytes > word:  # the direct gather wastes little of a sector
        return None
    pieces = ceil_div(problem.x_row_bytes, (gpu.shared_bytes - 3 * VECTOR_BYTES) // LINE * LINE)
    piece = round_up(ceil_div(problem.x_row_bytes, pieces), LINE)
    if problem.scatters:
        parts, part_words = pieces, piece // word
        pays = parts <= MAX_PARTS
    else:
        parts = ceil_div(row_words, REGISTER_ITEMS * MAX_THREADS)
        part_words = round_up(ceil_div(row_words, parts), WARP)
        pays = parts * problem.x_row_bytes <= MAX_PARTS * 4 * row_words
    if not pays or 2 * parts * problem.rows < gpu.multiprocessors:
        return None
    return staging.if_fits(_plan_with(problem, 1, MAX_THREADS, part_words, piece), gpu)


def _plan_with(
    problem: Problem, rows: int, threads: int, part_words: int, piece: int = 0
) -> KernelConfig:
    word, row_words = problem.word, problem.row_bytes // problem.word
    staged = staging.Staging(problem, rows, (threads, 1), piece=piece)
    parts, in_pieces = ceil_div(rows * row_words, part_words), bool(piece) and not problem.scatters
    items = REGISTER_ITEMS if in_pieces else _items(problem, rows)
    # With slices, the indices are little of the traffic, and checking them here would spill.
    sees_repeats = problem.slice_bytes == word and (problem.scatters or (parts == 1 and not piece))
    return KernelConfig(
        family="per_row",
        reason="each row has its own indices",
        word=word,
        template_args=dict(
            RANK=len(staged.tiles),
            ITEMS=items,
            STACKED=rows > 1,
            SLICES=problem.slice_bytes > word,
            IN_PIECES=in_pieces,
        ),
        params=params.of(64, rows=staged.params, z_row_stride=staging.stacked(problem).z_stride)
        + params.of(32, row_words=params.fast_divmod(row_words), parts=params.fast_divmod(parts))
        + params.of(32, part_words=part_words, piece_words=piece // word)
        + params.of(64, bitmap_at=staged.shared_bytes),
        grid=(staged.blocks * parts, 1),
        block=(threads, 1),
        shared_bytes=staged.shared_bytes,
        bitmap_bytes=4 * ceil_div(part_words, 32) if sees_repeats else 0,
    )
