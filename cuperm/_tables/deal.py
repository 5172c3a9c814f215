"""Builds the tables of kernels/passes.cu. A run is the words of one chunk bound for one chunk."""

import numpy as np
from numpy.typing import NDArray

from cuperm._planning.formats import HAND, Deal
from cuperm._planning.sizes import WARP
from cuperm._tables.sections import joined


def build(indices: NDArray[np.int64], form: Deal) -> NDArray[np.uint8]:
    chunk, slots = form.chunk, form.chunks * form.chunk
    within = np.uint32(chunk - 1)  # a mask, as a chunk is a power of two
    places = np.arange(chunk, dtype=np.uint32)
    takes, sends = np.empty(form.length, np.uint16), np.zeros(slots, np.uint16)
    starts_run, shifts = np.zeros(slots, bool), np.empty(slots, np.int32)
    next_slot = np.arange(0, slots, chunk)  # in each sorted chunk of x

    # A chunk of y at a time, which keeps all the scattered accesses in the CPU's cache
    for start in range(0, form.length, chunk):
        sources = indices[start : start + chunk].astype(np.uint32)
        counting = places[: len(sources)]
        arrivals = np.sort(sources & ~within | counting)
        place, sender = (arrivals & within).astype(np.intp), arrivals // chunk
        takes[start : start + chunk][place] = counting

        firsts = np.flatnonzero(np.append(True, sender[1:] != sender[:-1]))
        lengths, senders = np.diff(firsts, append=len(sources)), sender[firsts]
        first_slots = next_slot[senders]
        next_slot[senders] += lengths
        sends[np.repeat(first_slots - firsts, lengths) + counting] = sources[place] & within
        starts_run[first_slots] = True
        shifts[first_slots] = start + firsts - first_slots % chunk

    marks = np.packbits(starts_run, bitorder="little")
    counts = np.bitwise_count(marks).reshape(-1, HAND * WARP // 8).sum(axis=1)
    last_runs = (np.cumsum(counts) - counts).astype(np.int32) - 1
    hands = sends.reshape(-1, HAND, WARP).swapaxes(1, 2)
    return joined(form.starts, takes, hands, marks, last_runs, shifts[starts_run])
