"""Plans and tables for kernels/passes.cu. The constants were measured on an H100."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cuperm._layout import SECTOR, SLOT
from cuperm._planning import arguments
from cuperm._planning.families import long_rows
from cuperm._planning.hardware import WARP, Gpu, ceil_div, round_up
from cuperm._planning.problem import Problem
from cuperm._planning.program import Plan

RESIDENT_THREADS, HAND = 1024, 8  # as in the kernel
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
    length, word, row_bytes = problem.permuted.extent, problem.word, problem.row_bytes
    grain = SECTOR // word
    has_long_runs = chunk**2 >= 8 * grain * length and row_bytes % SECTOR == 0
    tables, threads = (
        Deal(length, chunk, grain if has_long_runs else 1),
        chunk * max(word, 4) // THREAD_BYTES,
    )
    # Narrow words are outweighed by their tables, so two rows share a read of those.
    is_stacked = word < 4 and 16 * row_bytes <= gpu.l2_bytes and problem.rows >= 16
    rows = 2 if is_stacked and 2 * chunk * word + 3 * SLOT <= gpu.shared_bytes else 1
    stacks = ceil_div(problem.rows, rows)
    # Up to a third of L2, the intermediate stays there if the tables make way. Once it leaves
    # anyway, they are better kept.
    leaves_l2 = (3 if word >= 4 else 4) * row_bytes > gpu.l2_bytes
    streams_tables = 4 * row_bytes > gpu.l2_bytes and not leaves_l2
    band = min(stacks, 4) if leaves_l2 else 1
    tasks = round_up(stacks, band) * tables.chunks
    running = gpu.multiprocessors * RESIDENT_THREADS // threads
    # A longer lead spares the settling blocks their wait, and leaves them less of L2.
    eighths = 5 if 8 * rows * row_bytes <= gpu.l2_bytes else 2 if streams_tables else 3
    lead = min(tasks, band * tables.chunks + running * eighths // 8)
    divisors = (*arguments.divisor(band, 32), *arguments.divisor(tables.chunks, 32))
    return Plan(
        family="passes",
        reason=f"a row of {problem.row_bytes:,} bytes takes {tables.chunks:,} chunks",
        word=problem.word,
        constants=(
            *(long_rows.rank(problem), chunk, threads, rows),
            *(long_rows.are_ragged(problem), streams_tables),
        ),
        grid=(2 * tasks, 1),
        block=(threads, 1),
        shared_bytes=rows * (chunk * problem.word + SLOT) + SLOT,
        shape=long_rows.packed(problem)
        + arguments.packed(64, tables.starts[1:])
        + arguments.packed(32, [tables.length, tasks, lead, *divisors, 0]),
        tables=tables,
        counters=1 + stacks,
    )


@dataclass(frozen=True)
class Deal:
    """A slot is a place in a sorted chunk of x, and a run its words that are bound for one chunk.
    Its whole grains and its rest are each a run of their own, so that most stores fill sectors.

    takes:  u16 for each word of y, its place in its chunk of the intermediate
    sends:  u16 for each slot, its word's place in the chunk; one thread's HAND slots are adjacent
    marks:  a bit for each slot, set where a run starts
    firsts: i32 for each HAND * WARP slots, the last run that starts before them
    shifts: i32 for each run, its place in the intermediate less its place in the sorted chunk
    """

    length: int
    chunk: int
    grain: int  # words in a sector, or 1

    @property
    def chunks(self) -> int:
        return ceil_div(self.length, self.chunk)

    @property
    def starts(self) -> tuple[int, ...]:
        slots = self.chunks * self.chunk
        return long_rows.starts(self.length, 2 * slots, slots // 8, 4 * slots // (HAND * WARP))

    def build(self, indices: NDArray[np.int64]) -> NDArray[np.uint8]:
        chunk, slots = self.chunk, self.chunks * self.chunk
        within = np.uint32(chunk - 1)  # a mask, as a chunk is a power of two
        places = np.arange(chunk, dtype=np.uint32)
        takes, sends = np.empty(self.length, np.uint16), np.zeros(slots, np.uint16)
        starts_run, shifts = np.zeros(slots, bool), np.empty(slots, np.int32)
        # In each sorted chunk of x, the whole grains fill slots from the front, and the rests from
        # the back.
        fronts = np.arange(0, slots, chunk)
        backs = np.minimum(fronts + chunk, self.length)

        # A chunk of y at a time, which keeps all the scattered accesses in the CPU's cache
        for start in range(0, self.length, chunk):
            sources = indices[start : start + chunk].astype(np.uint32)
            counting = places[: len(sources)]
            arrivals = np.sort(sources & ~within | counting)
            place, sender = (arrivals & within).astype(np.intp), arrivals // chunk
            firsts = np.flatnonzero(np.append(True, sender[1:] != sender[:-1]))
            lengths, senders = np.diff(firsts, append=len(sources)), sender[firsts]
            rests = lengths % self.grain
            is_rest = np.repeat(firsts + lengths - rests, lengths) <= counting
            place = np.append(place[~is_rest], place[is_rest])
            takes[start : start + chunk][place] = counting

            backs[senders] -= rests
            first_slots = np.append(fronts[senders], backs[senders])
            fronts[senders] += lengths - rests
            lengths = np.append(lengths - rests, rests)
            first_slots, lengths = first_slots[lengths > 0], lengths[lengths > 0]
            firsts = np.cumsum(lengths) - lengths
            sends[np.repeat(first_slots - firsts, lengths) + counting] = sources[place] & within
            starts_run[first_slots] = True
            shifts[first_slots] = start + firsts - first_slots % chunk

        marks = np.packbits(starts_run, bitorder="little")
        counts = np.bitwise_count(marks).reshape(-1, HAND * WARP // 8).sum(axis=1)
        last_runs = (np.cumsum(counts) - counts).astype(np.int32) - 1
        hands = sends.reshape(-1, HAND, WARP).swapaxes(1, 2)
        return long_rows.joined(self.starts, takes, hands, marks, last_runs, shifts[starts_run])
