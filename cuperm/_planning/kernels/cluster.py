"""Configures kernels/cluster.cu. The constants were measured on an H100."""

from cuperm._layout import LINE, VECTOR_BYTES
from cuperm._planning import params
from cuperm._planning.hardware import Gpu, ceil_div, round_up
from cuperm._planning.kernels import long_rows
from cuperm._planning.problem import Problem
from cuperm._planning.program import KernelConfig
from cuperm._planning.tables.cluster import MBARRIERS_BYTES, ClusterTables

PIECE_VECTORS = 1024
STAGES = 4  # this keeps up to 64 KB in flight per SM
SIZES = (2, 4, 8, 16)  # blocks per cluster; other sizes leave more SMs idle

# A chunk's tables stay in registers. Above the first of these chunk lengths, that takes fewer
# threads with more registers each. Above the second, it spills so much that two_pass is faster.
MANY_WORDS, MAX_WORDS = 38_000, 50_000


def plan(problem: Problem, gpu: Gpu) -> KernelConfig | None:
    """Uses the smallest cluster that holds a row comfortably, or returns None if none does.

    The choice ignores the batch size, so that one set of tables serves every batch size.
    """
    for blocks in SIZES:
        words = ceil_div(problem.permuted.extent, blocks)
        is_wanted = words <= _max_words(blocks, problem.word, gpu) and gpu.clusters(blocks)
        if is_wanted and (config := _plan_with(problem, gpu, blocks)):
            return config
    return None


def pays(problem: Problem, config: KernelConfig, gpu: Gpu) -> bool:
    """Whether there are enough rows to beat the direct gather, which does best with wide words."""
    busy_share = {8: 0.48, 16: 3.8}.get(problem.word, 0.24)
    return problem.rows * min(config.cluster, 8) >= busy_share * gpu.multiprocessors


def _max_words(blocks: int, word: int, gpu: Gpu) -> int:
    if blocks == SIZES[-1]:
        return MAX_WORDS
    # If the gathers are the bottleneck rather than DRAM, every further partial vector costs time.
    is_bound = word == 1 or (word == 2 and gpu.has_fast_memory)
    return min(32_768 if blocks == 8 or is_bound else 32_000, 2**17 // word)


def _plan_with(problem: Problem, gpu: Gpu, blocks: int) -> KernelConfig | None:
    length, word, line = problem.permuted.extent, problem.word, LINE // problem.word
    chunk = round_up(ceil_div(length, blocks), line)
    room = (PIECE_VECTORS - blocks - 1) * VECTOR_BYTES // LINE * line
    piece = round_up(ceil_div(chunk, ceil_div(chunk, room)), line)
    tables = ClusterTables(length, word, blocks, chunk, piece)
    stage_bytes = piece * word + LINE
    wanted = 2 * STAGES if word >= 4 and gpu.has_fast_memory else STAGES
    stages = min(wanted, (gpu.shared_bytes - MBARRIERS_BYTES - tables.inbox_bytes) // stage_bytes)
    if stages < 2 or (blocks - 1) * chunk >= length:
        return None
    threads = 256 if chunk > MANY_WORDS else 512
    items, steps = PIECE_VECTORS // threads, ceil_div(chunk * word, VECTOR_BYTES * threads)
    return KernelConfig(
        family="cluster",
        reason=f"a row of {problem.row_bytes:,} bytes fits in a cluster of {blocks} blocks",
        word=word,
        template_args=dict(
            RANK=max(1, len(problem.batch)),
            BLOCKS=blocks,
            THREADS=threads,
            PIECES=tables.pieces,
            ITEMS=items,
            STEPS=steps,
            STAGES=stages,
            UNALIGNED=long_rows.are_unaligned(problem),
        ),
        params=params.of(64, rows=long_rows.members(problem))
        + params.of(32, length=length, chunk=chunk, piece=piece, vectors=tables.vectors)
        + params.of(32, stage_bytes=stage_bytes, **tables.sections),
        grid=(min(problem.rows, gpu.clusters(blocks)) * blocks, 1),
        block=(threads, 1),
        shared_bytes=gpu.shared_bytes,  # so that no two blocks share an SM while other SMs idle
        tables=tables,
        cluster=blocks,
    )
