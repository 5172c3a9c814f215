"""Configures kernels/cluster.cu. The constants were measured on an H100 and an H200."""

from cuperm._layout import LINE, VECTOR_BYTES
from cuperm._planning import params
from cuperm._planning.hardware import Gpu, ceil_div, round_up
from cuperm._planning.kernels import long_rows
from cuperm._planning.problem import Problem
from cuperm._planning.program import KernelConfig
from cuperm._planning.tables.cluster import MBARRIERS_BYTES, ClusterTables

PIECE_VECTORS = 1024
BYTES_IN_FLIGHT = 52_000  # per SM; more lowers DRAM throughput by up to 7%
MAX_STAGES = 8
STAGES_BESIDE_INBOXES = 4  # A second inbox pays only if it leaves room for this many.
SIZES = (2, 4, 8, 16)  # blocks per cluster; other sizes leave more SMs idle

# A chunk's tables stay in registers. Above the first of these chunk lengths, that takes fewer
# threads with more registers each. Above the second, it spills so much that two_pass is faster.
MANY_WORDS, MAX_WORDS = 38_000, 50_000


def plan(problem: Problem, gpu: Gpu) -> KernelConfig | None:
    """Uses the smallest cluster that holds a row comfortably, or else the largest that holds it.

    The choice ignores the batch size, so that one set of tables serves every batch size.
    """
    config = None
    for blocks in SIZES:
        words = ceil_div(problem.permuted.extent, blocks)
        if words <= MAX_WORDS and gpu.clusters(blocks):
            config = _plan_with(problem, gpu, blocks) or config
            if config and config.cluster == blocks and _is_comfortable(problem, config, gpu):
                break
    return config


def pays(problem: Problem, config: KernelConfig, gpu: Gpu) -> bool:
    """Whether there are enough rows to beat the direct gather, which does best with wide words."""
    busy_share = {8: 0.48, 16: 3.8}.get(problem.word, 0.24)
    return problem.rows * min(config.cluster, 8) >= busy_share * gpu.multiprocessors


def _is_comfortable(problem: Problem, config: KernelConfig, gpu: Gpu) -> bool:
    """Short chunks keep DRAM busier, but take more instructions per word."""
    words = ceil_div(problem.permuted.extent, config.cluster)
    if config.cluster >= 8:  # Clusters of 16 leave more SMs idle, so they are the last resort.
        return words <= MANY_WORDS and (problem.word < 4 or config.template_args["INBOXES"] == 2)
    if problem.word >= 4:
        return words <= 16_384
    if not gpu.has_fast_memory:
        return words <= 20_000
    return words <= (32_768 if problem.word == 1 or problem.row_bytes % VECTOR_BYTES else 28_000)


def _plan_with(problem: Problem, gpu: Gpu, blocks: int) -> KernelConfig | None:
    rows = 2 if problem.word == 1 else 1  # ROWS in the kernel
    length, word, line = problem.permuted.extent, rows * problem.word, LINE // problem.word
    chunk = round_up(ceil_div(length, blocks), line)
    room = (PIECE_VECTORS - blocks - 1) * VECTOR_BYTES // word // line * line
    piece = round_up(ceil_div(chunk, ceil_div(chunk, room)), line)
    tables = ClusterTables(length, word, blocks, chunk, piece, rows)
    is_unaligned = long_rows.are_unaligned(problem)  # A load then reaches past its piece's ends.
    stage_bytes = piece * word + rows * (2 * LINE if is_unaligned else LINE)
    free_bytes = gpu.shared_bytes - MBARRIERS_BYTES
    has_room = 2 * tables.inbox_bytes + STAGES_BESIDE_INBOXES * stage_bytes <= free_bytes
    inboxes = 2 if has_room else 1
    wanted = max(gpu.resident(BYTES_IN_FLIGHT, stage_bytes), 2 + rows)
    stages = min(wanted, MAX_STAGES, (free_bytes - inboxes * tables.inbox_bytes) // stage_bytes)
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
            INBOXES=inboxes,
            ROWS=rows,
            UNALIGNED=is_unaligned,
        ),
        params=params.of(64, rows=long_rows.members(problem))
        + params.of(32, length=length, chunk=chunk, piece=piece, vectors=tables.vectors)
        + params.of(32, stage_bytes=stage_bytes // rows, inbox_bytes=tables.inbox_bytes)
        + params.of(32, **tables.sections),
        grid=(min(ceil_div(problem.rows, rows), gpu.clusters(blocks)) * blocks, 1),
        block=(threads, 1),
        shared_bytes=gpu.shared_bytes,  # so that no two blocks share an SM while other SMs idle
        tables=tables,
        cluster=blocks,
    )
