"""Configures kernels/segment_sum_rows.cu. The constants were measured on an H100."""

from dataclasses import replace

from cuperm._layout import VECTOR_BYTES
from cuperm._planning import hardware, params
from cuperm._planning.hardware import MAX_THREADS, WARP, Gpu, ceil_div, gcd, round_up
from cuperm._planning.kernels import staging
from cuperm._planning.problem import Problem
from cuperm._planning.program import KernelConfig
from cuperm._planning.tables import index_type
from cuperm._planning.tables.segment_groups import SegmentGroups

USED_ENTRIES = 27  # how many of a segment group's 32 entries are typically used
TILE_BYTES = 16384  # for x and y together; a tile is larger only if one row is


def plan(problem: Problem, gpu: Gpu, fragments: tuple[int, int] = (1, 0)) -> KernelConfig | None:
    """Returns None if a row is not contiguous, or is too long for shared memory.

    A row of x may also consist of aligned `fragments`, given as their number and their stride.
    """
    if not staging.suits(problem, gpu):
        return None
    fragment_bytes, is_fragmented = problem.x_row_bytes // fragments[0], fragments[0] > 1
    if is_fragmented and problem.x_alignment(fragment_bytes, fragments[1]) < VECTOR_BYTES:
        return None
    # A group of wide words would not fit in registers, and they are no faster in shared memory.
    problem = replace(problem, widest=max(4, problem.epilogue.number.itemsize))
    assert problem.stats
    word, row_bytes, levels = problem.word, problem.row_bytes, problem.stats.levels
    groups = SegmentGroups(problem.permuted.extent, problem.x_extent)
    slice_words = problem.slice_bytes // word
    partial_words = sum(levels) * slice_words
    partial_bytes = partial_words * problem.accumulator_bytes
    tile_bytes = 2 * TILE_BYTES if word == 1 else TILE_BYTES
    rows = max(1, tile_bytes // (staging.pitch(problem) + row_bytes + partial_bytes))
    rows = staging.at_most(problem, rows)
    band = VECTOR_BYTES // gcd(VECTOR_BYTES, row_bytes)
    if rows >= band:  # so that every tile starts on a 16-byte vector of y
        rows -= rows % band
    y_stride = staging.stacked(problem).y_stride
    steps = [rows * y_stride] if y_stride == row_bytes else [y_stride, row_bytes]
    steps += [axis.y_stride for axis in problem.batch[1:]]
    vector_bytes = gcd(VECTOR_BYTES, problem.y_misalignment, *steps)

    empty_segments = groups.size - problem.stats.used
    tasks = rows * slice_words * ceil_div(groups.length + empty_segments, USED_ENTRIES)
    # Each thread takes this many tasks.
    rounds = max(2 if word < 4 and rows > 1 else 1, ceil_div(tasks, MAX_THREADS))
    threads = max(2 * WARP, round_up(ceil_div(tasks, rounds), WARP))
    staged = staging.Staging(problem, rows, (threads, 1))
    partials_at = staged.shared_bytes + round_up(rows * row_bytes, VECTOR_BYTES)
    shared_bytes = partials_at + rows * partial_bytes
    with_room = gpu.shared_bytes // (shared_bytes + hardware.RESERVED_BYTES)
    resident = min(MAX_THREADS // threads, with_room)
    lookahead = gpu.multiprocessors * max(1, resident) if rows == 1 and not is_fragmented else 0
    config = KernelConfig(
        family="segment_sum_rows",
        reason=f"indices repeat, and {staged.reason}",
        word=word,
        template_args=dict(
            Number=problem.epilogue.number.name,
            Index=f"u{8 * index_type(groups.length).itemsize}",
            LEVELS=len(levels),
            RANK=len(staged.tiles),
            VECTOR=vector_bytes // word,
            SLICES=slice_words > 1,
            FRAGMENTS=is_fragmented,
        ),
        params=params.of(64, rows=staged.params, fragment_stride=fragments[1])
        + params.of(
            32,
            row_words=params.fast_divmod(row_bytes // word),
            result_at=staged.shared_bytes,
            partials_at=partials_at,
            partial_words=partial_words,
            lookahead=lookahead,
            fragment_vectors=params.fast_divmod(max(1, fragment_bytes // VECTOR_BYTES)),
        ),
        grid=(staged.blocks, 1),
        block=(threads, 1),
        shared_bytes=shared_bytes,
        tables=groups,
    )
    return staging.if_fits(config, gpu)
