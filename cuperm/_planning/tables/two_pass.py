"""The tables of kernels/two_pass.cu."""

from dataclasses import dataclass

import numpy as np

from cuperm._planning.hardware import WARP, ceil_div
from cuperm._planning.tables import TAKES_PADDING, Bytes, Int64s, joined, sections

HAND = 8  # as in the kernel


@dataclass(frozen=True)
class TwoPassTables:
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
    def sections(self) -> dict[str, int]:
        slots = self.chunks * self.chunk
        takes, firsts = self.length + TAKES_PADDING, slots // (HAND * WARP)
        return sections(
            sends_at=2 * takes, marks_at=2 * slots, firsts_at=slots // 8, shifts_at=4 * firsts
        )

    def build(self, indices: Int64s) -> Bytes:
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
        starts = 0, *self.sections.values()
        return joined(starts, takes, hands, marks, last_runs, shifts[starts_run])
