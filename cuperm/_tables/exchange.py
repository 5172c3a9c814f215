"""Builds the tables of kernels/cluster.cu. A run is the words of one piece bound for one block."""

import numpy as np
from numpy.typing import NDArray

from cuperm._planning.formats import Exchange
from cuperm._planning.layout import SLOT
from cuperm._planning.sizes import BANKS, WARP
from cuperm._tables.sections import joined

NOWHERE, RECEIVER, SEND = 2**32 - 1, 2**28, 2**18  # as in the kernel

Numbers = NDArray[np.int64]


def build(indices: Numbers, form: Exchange) -> NDArray[np.uint8]:
    blocks, pack = form.blocks, SLOT // form.word
    sender, in_chunk = np.divmod(indices, form.chunk)
    piece, in_piece = np.divmod(in_chunk, form.piece)
    # Each block starts with the next, so that they do not all send to one at once.
    turn = (np.arange(form.length) // form.chunk - sender - 1) % blocks
    run = (sender * form.pieces + piece) * blocks + turn
    runs = np.arange(blocks * form.pieces * blocks)
    receiver = (runs // (form.pieces * blocks) + 1 + runs) % blocks
    words = np.bincount(run, minlength=len(runs))
    packs = -(-words // pack)

    # Every pack that is sent: its run, its place in the table, and its place in the inbox
    owner = np.repeat(runs, packs)
    sent = owner // blocks * form.packs + _ranks(owner // blocks)
    landed = _ranks(receiver[owner])
    addresses = np.full(blocks * form.pieces * form.packs, NOWHERE, np.uint32)
    addresses[sent] = receiver[owner] * RECEIVER + landed * SLOT
    totals = SLOT * np.bincount(receiver[owner], minlength=blocks).astype(np.uint32)

    # Within a run the order is free. A warp's gather, of one word for each of 32 packs, is spared
    # most bank conflicts if successive gathers get the run's words one from each bank in turn.
    bank = in_piece * form.word // 4 % BANKS
    by_turns = np.argsort((run * form.piece + _ranks(run * BANKS + bank)) * BANKS + bank)
    gathers = (owner * len(addresses) + sent // WARP)[:, None] * pack + np.arange(pack)
    cells = np.argsort(gathers, axis=None, kind="stable")
    of_run = owner[cells // pack]
    filled, k = np.divmod(cells[_ranks(of_run) < words[of_run]], pack)

    sends = np.zeros((len(addresses), pack), np.uint16)
    sends[sent[filled], k] = in_piece[by_turns]
    takes = np.empty(form.length, np.uint16)
    takes[by_turns] = landed[filled] * pack + k
    if pack == 1:
        addresses |= sends[:, 0].astype(np.uint32) * SEND
        sends = sends[:0]
    return joined(form.starts, takes, sends, addresses, totals)


def _ranks(groups: Numbers) -> Numbers:
    """For each entry, how many before it are in the same group."""
    sizes = np.bincount(groups)
    narrow = groups.astype(np.min_scalar_type(len(sizes)))  # which NumPy sorts by radix
    ranks = np.empty_like(groups)
    firsts = np.repeat(np.cumsum(sizes) - sizes, sizes)
    ranks[np.argsort(narrow, kind="stable")] = np.arange(len(groups)) - firsts
    return ranks
