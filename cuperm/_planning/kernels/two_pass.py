"""Configures kernels/two_pass.cu. The constants were measured on an H100."""

from cuperm._layout import SECTOR, VECTOR_BYTES
from cuperm._planning import params
from cuperm._planning.hardware import Gpu, ceil_div, round_up
from cuperm._planning.kernels import long_rows
from cuperm._planning.problem import Problem
from cuperm._planning.program import KernelConfig
from cuperm._planning.tables.two_pass import TwoPassTables

RESIDENT_THREADS = 1024  # as in the kernel
THREAD_BYTES = 128  # a chunk's bytes per thread, counting a narrow word as a whole register


def plan(problem: Problem, gpu: Gpu) -> KernelConfig | None:
    """Returns None if the direct gather is faster."""
    length, word = problem.permuted.extent, problem.word
    if word >= 8 and 2 * problem.row_bytes <= gpu.l2_bytes:  # a gather wastes little of a sector
        return None
    if problem.rows * length <= gpu.multiprocessors * 8192:
        return None
    chunk = RESIDENT_THREADS * THREAD_BYTES // max(word, 4)
    # The runs of a random permutation have chunk * chunk / length words. Small chunks overlap their
    # phases better, but short runs are slowed by the partly written sectors at their ends.
    long_run = 128 if word >= 4 else 64
    if chunk > 8192 and (chunk // 2) ** 2 >= long_run * length:
        chunk //= 2
    while chunk * word + 2 * VECTOR_BYTES > gpu.shared_bytes:
        chunk //= 2
    # This condition also keeps the tables under 8 bytes per index.
    return _plan_with(problem, gpu, chunk) if chunk**2 >= 2 * length else None


def _plan_with(problem: Problem, gpu: Gpu, chunk: int) -> KernelConfig:
    length, word, row_bytes = problem.permuted.extent, problem.word, problem.row_bytes
    grain = SECTOR // word
    has_long_runs = chunk**2 >= 8 * grain * length and row_bytes % SECTOR == 0
    tables = TwoPassTables(length, chunk, grain if has_long_runs else 1)
    threads = chunk * max(word, 4) // THREAD_BYTES
    # For narrow words the tables are larger than the data, so two rows share one read of them.
    pairs_rows = word < 4 and 16 * row_bytes <= gpu.l2_bytes and problem.rows >= 16
    rows = 2 if pairs_rows and 2 * chunk * word + 3 * VECTOR_BYTES <= gpu.shared_bytes else 1
    row_groups = ceil_div(problem.rows, rows)
    # An intermediate of up to a third of L2 stays there if the tables are evicted first. If it
    # leaves L2 anyway, it is better to keep the tables.
    leaves_l2 = (3 if word >= 4 else 4) * row_bytes > gpu.l2_bytes
    streams_tables = 4 * row_bytes > gpu.l2_bytes and not leaves_l2
    band = min(row_groups, 4) if leaves_l2 else 1
    tasks = round_up(row_groups, band) * tables.chunks
    running = gpu.multiprocessors * RESIDENT_THREADS // threads
    # With a longer lead the local sorts wait less, but less of their input is still in L2.
    eighths = 5 if 8 * rows * row_bytes <= gpu.l2_bytes else 2 if streams_tables else 3
    lead = min(tasks, band * tables.chunks + running * eighths // 8)
    return KernelConfig(
        family="two_pass",
        reason=f"a row of {problem.row_bytes:,} bytes is split into {tables.chunks:,} chunks",
        word=problem.word,
        template_args=dict(
            RANK=max(1, len(problem.batch)),
            CHUNK=chunk,
            THREADS=threads,
            ROWS=rows,
            UNALIGNED=long_rows.are_unaligned(problem),
            STREAMS_TABLES=streams_tables,
        ),
        params=params.of(64, rows=long_rows.members(problem), **tables.sections)
        + params.of(32, length=length, tasks=tasks, lead=lead)
        + params.of(32, band=params.fast_divmod(band), chunks=params.fast_divmod(tables.chunks)),
        grid=(2 * tasks, 1),
        block=(threads, 1),
        shared_bytes=rows * (chunk * problem.word + VECTOR_BYTES) + VECTOR_BYTES,
        tables=tables,
        counters=1 + row_groups,
        further_pointers=("counters",),
    )
