"""The tables of kernels/two_pass.cu."""

from dataclasses import dataclass

import numpy as np

from cuperm._planning.hardware import WARP, ceil_div
from cuperm._planning.tables import GATHER_PADDING, Bytes, Int64s, joined, sections

ITEMS_PER_LOAD = 8  # as in the kernel


@dataclass(frozen=True)
class TwoPassTables:
    """A partitioned chunk is a chunk of x whose words are grouped by their chunk of y.

    A run is the words in it that go to the same chunk. Their whole grains and their remainder form
    two separate runs, so that most stores fill whole sectors. The sections are:

    gathers: A u16 for each word of y, which is its position in its chunk of the intermediate.
    sends:   A u16 for each position of a partitioned chunk, which is its word's position in the
             chunk of x. The ITEMS_PER_LOAD entries of one thread are adjacent.
    heads:   A head flag, one bit, for each such position. It is set where a run starts.
    bases:   An i32 for every ITEMS_PER_LOAD * WARP positions: the last run that starts before them.
    shifts:  An i32 for each run: its position in the intermediate, minus its position in the
             partitioned chunk.
    """

    length: int
    chunk: int
    grain: int  # words per sector, or 1

    @property
    def chunks(self) -> int:
        return ceil_div(self.length, self.chunk)

    @property
    def sections(self) -> dict[str, int]:
        padded = self.chunks * self.chunk
        gathers, firsts = self.length + GATHER_PADDING, padded // (ITEMS_PER_LOAD * WARP)
        return sections(
            sends_at=2 * gathers, heads_at=2 * padded, bases_at=padded // 8, shifts_at=4 * firsts
        )

    def build(self, indices: Int64s) -> Bytes:
        chunk, padded = self.chunk, self.chunks * self.chunk
        within = np.uint32(chunk - 1)  # this is a mask, since a chunk is a power of two
        positions = np.arange(chunk, dtype=np.uint32)
        gathers, sends = np.empty(self.length, np.uint16), np.zeros(padded, np.uint16)
        starts_run, shifts = np.zeros(padded, bool), np.empty(padded, np.int32)
        # Each partitioned chunk is filled from the front with whole grains, and from the back with
        # remainders.
        fronts = np.arange(0, padded, chunk)
        backs = np.minimum(fronts + chunk, self.length)

        # Going through y a chunk at a time keeps all the scattered accesses in the CPU's cache.
        for start in range(0, self.length, chunk):
            sources = indices[start : start + chunk].astype(np.uint32)
            counting = positions[: len(sources)]
            arrivals = np.sort(sources & ~within | counting)
            position, sender = (arrivals & within).astype(np.intp), arrivals // chunk
            firsts = np.flatnonzero(np.append(True, sender[1:] != sender[:-1]))
            lengths, senders = np.diff(firsts, append=len(sources)), sender[firsts]
            remainders = lengths % self.grain
            is_remainder = np.repeat(firsts + lengths - remainders, lengths) <= counting
            position = np.append(position[~is_remainder], position[is_remainder])
            gathers[start : start + chunk][position] = counting

            backs[senders] -= remainders
            run_starts = np.append(fronts[senders], backs[senders])
            fronts[senders] += lengths - remainders
            lengths = np.append(lengths - remainders, remainders)
            run_starts, lengths = run_starts[lengths > 0], lengths[lengths > 0]
            firsts = np.cumsum(lengths) - lengths
            sends[np.repeat(run_starts - firsts, lengths) + counting] = sources[position] & within
            starts_run[run_starts] = True
            shifts[run_starts] = start + firsts - run_starts % chunk

        heads = np.packbits(starts_run, bitorder="little")
        counts = np.bitwise_count(heads).reshape(-1, ITEMS_PER_LOAD * WARP // 8).sum(axis=1)
        bases = (np.cumsum(counts) - counts).astype(np.int32) - 1
        by_thread = sends.reshape(-1, ITEMS_PER_LOAD, WARP).swapaxes(1, 2)
        starts = 0, *self.sections.values()
        return joined(starts, gathers, by_thread, heads, bases, shifts[starts_run])
