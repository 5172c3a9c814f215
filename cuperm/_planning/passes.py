"""Plans for kernels/passes.cu. The constants were measured on an H100."""

from cuperm._planning import arguments, long_rows
from cuperm._planning.formats import Deal
from cuperm._planning.layout import SLOT
from cuperm._planning.plan import Gpu, Plan
from cuperm._planning.problem import Problem
from cuperm._planning.sizes import round_up

RESIDENT_THREADS = 1024  # as in the kernel
THREAD_BYTES = 128  # of a chunk, with narrow words counted as the registers that they fill


def plan(problem: Problem, gpu: Gpu) -> Plan | None:
    """A plan, unless the direct gather is faster."""
    length, word = problem.permuted.extent, problem.word
    if word >= 8 and 2 * problem.row_bytes <= gpu.l2_bytes:  # little of a sector is wasted
        return None
    if problem.rows * length <= gpu.multiprocessors * 8192:
        return None
    chunk = RESIDENT_THREADS * THREAD_BYTES // max(word, 4)
    # A random permutation's runs have chunk * chunk / length words. Small chunks overlap better,
    # but short runs lose by the partly written sectors at their ends.
    long_run = 128 if word >= 4 else 64
    if chunk > 8192 and (chunk // 2) ** 2 >= long_run * length:
        chunk //= 2
    while chunk * word + 2 * SLOT > gpu.shared_bytes:
        chunk //= 2
    # This also keeps the tables under 8 bytes an index.
    return _plan_with(problem, gpu, chunk) if chunk**2 >= 2 * length else None


def _plan_with(problem: Problem, gpu: Gpu, chunk: int) -> Plan:
    tables = Deal(problem.permuted.extent, chunk)
    threads = chunk * max(problem.word, 4) // THREAD_BYTES
    # Once the intermediate leaves L2 anyway, the tables are better kept there.
    band = min(problem.rows, 4) if 4 * problem.row_bytes > gpu.l2_bytes else 1
    tasks = round_up(problem.rows, band) * tables.chunks
    running = gpu.multiprocessors * RESIDENT_THREADS // threads
    # A longer lead spares the settling blocks their wait, and leaves them less of L2.
    eighths = 5 if 8 * problem.row_bytes <= gpu.l2_bytes else 3
    lead = min(tasks, band * tables.chunks + running * eighths // 8)
    divisors = (*arguments.divisor(band, 32), *arguments.divisor(tables.chunks, 32))
    return Plan(
        family="passes",
        reason=f"a row of {problem.row_bytes:,} bytes takes {tables.chunks:,} chunks",
        word=problem.word,
        constants=(long_rows.rank(problem), chunk, threads, long_rows.are_ragged(problem)),
        grid=(2 * tasks, 1),
        block=(threads, 1),
        shared_bytes=chunk * problem.word + 2 * SLOT,
        shape=long_rows.packed(problem)
        + arguments.packed(64, tables.starts[1:])
        + arguments.packed(32, [tables.length, tasks, lead, *divisors, 0]),
        tables=tables,
        counters=1 + problem.rows,
    )
