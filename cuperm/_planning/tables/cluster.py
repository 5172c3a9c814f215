"""The tables of kernels/cluster.cu."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cuperm._layout import VECTOR_BYTES
from cuperm._planning.hardware import BANKS, WARP, ceil_div, round_up
from cuperm._planning.tables import GATHER_PADDING, Bytes, Int64s, joined, sections

NOT_SENT, RECEIVER, SOURCE, MBARRIERS_BYTES = 2**32 - 1, 2**28, 2**18, 128  # as in the kernel


@dataclass(frozen=True)
class ClusterTables:
    """A run is the words of one piece that go to the same block. The sections are:

    gathers:   A u16 for each word of y, which is its position in its block's inbox.
    sends:     A u16 for each word of each vector of each piece, which is its position in the piece.
    addresses: A u32 for each vector: 2^28 times the receiving block, plus the byte offset in its
               inbox.
    totals:    A u32 for each block, which is the number of bytes that it receives.

    If a vector is a single word, there is no `sends` section. Its address also holds 2^18 times
    that position instead, which keeps the tables under 8 bytes per index.
    """

    length: int
    word: int
    blocks: int
    chunk: int  # words per block
    piece: int  # words per piece
    rows: int = 1  # that share a word, but are staged apart

    @property
    def pieces(self) -> int:
        return ceil_div(self.chunk, self.piece)

    @property
    def vectors(self) -> int:
        """Vectors per piece: the full ones, a partial one per receiver, and one that is unused."""
        return round_up(self.piece * self.word // VECTOR_BYTES + self.blocks + 1, WARP)

    @property
    def inbox_bytes(self) -> int:
        return self.chunk * self.word + self.blocks * self.pieces * VECTOR_BYTES

    @property
    def sections(self) -> dict[str, int]:
        vectors = self.blocks * self.pieces * self.vectors
        sends = vectors * VECTOR_BYTES // self.word if self.word < VECTOR_BYTES else 0
        gathers = self.length + GATHER_PADDING
        return sections(sends_at=2 * gathers, addresses_at=2 * sends, totals_at=4 * vectors)

    def build(self, indices: Int64s) -> Bytes:
        blocks, vector = self.blocks, VECTOR_BYTES // self.word
        sender, in_chunk = np.divmod(indices, self.chunk)
        piece, in_piece = np.divmod(in_chunk, self.piece)
        # Each block sends to its successor first, so that they do not all send to one at once.
        turn = (np.arange(self.length) // self.chunk - sender - 1) % blocks
        run = (sender * self.pieces + piece) * blocks + turn
        runs = np.arange(blocks * self.pieces * blocks)
        receiver = (runs // (self.pieces * blocks) + 1 + runs) % blocks
        words = np.bincount(run, minlength=len(runs))
        vectors = -(-words // vector)

        # For each vector that is sent, find its run, and its positions in the table and the inbox.
        owner = np.repeat(runs, vectors)
        sent = owner // blocks * self.vectors + _ranks(owner // blocks)
        in_inbox = _ranks(receiver[owner])
        addresses = np.full(blocks * self.pieces * self.vectors, NOT_SENT, np.uint32)
        addresses[sent] = receiver[owner] * RECEIVER + in_inbox * VECTOR_BYTES
        totals = VECTOR_BYTES * np.bincount(receiver[owner], minlength=blocks).astype(np.uint32)

        # The order within a run is free. Each of a warp's gathers reads one word for each of 32
        # vectors. It avoids most bank conflicts if successive gathers take the run's words bank by
        # bank.
        bank = in_piece * (self.word // self.rows) // 4 % BANKS
        interleaved = np.argsort((run * self.piece + _ranks(run * BANKS + bank)) * BANKS + bank)
        warp_gathers = (owner * len(addresses) + sent // WARP)[:, None] * vector + np.arange(vector)
        cells = np.argsort(warp_gathers, axis=None, kind="stable")
        of_run = owner[cells // vector]
        filled, k = np.divmod(cells[_ranks(of_run) < words[of_run]], vector)

        # Positions in y; `length` if unused.
        targets = np.full((len(addresses), vector), self.length)
        targets[sent[filled], k] = interleaved
        if self.word < 4:  # wider words need so few gathers that DRAM is the bottleneck
            self._spread_banks(targets, addresses)

        sends = np.append(in_piece, 0).astype(np.uint16)[targets]
        gathers = np.empty(self.length + 1, np.uint16)
        gathers[targets] = (addresses % SOURCE // self.word)[:, None] + np.arange(vector)
        if vector == 1:
            addresses |= sends[:, 0].astype(np.uint32) * SOURCE
            sends = sends[:0]
        return joined((0, *self.sections.values()), gathers[:-1], sends, addresses, totals)

    def _spread_banks(self, targets: Int64s, addresses: NDArray[np.uint32]) -> None:
        """Removes two fifths of the second gather's bank conflicts, and adds none to the first.

        Two lanes of one gather may swap words that go to the same block. Each round of swaps halves
        the words that a warp will gather together, by one more bit of their bank.
        """
        vector = VECTOR_BYTES // self.word
        block, within = np.divmod(np.arange(self.length + 1), self.chunk)
        gathered_with = block * self.chunk + within - within % (WARP * vector) + within % vector
        in_inbox, receivers = (addresses // VECTOR_BYTES)[:, None], addresses // RECEIVER
        for gap in (1, 2, 4):
            banks = in_inbox % gap * 4 + np.arange(vector) * self.word // 4
            partners = np.arange(targets.size).reshape(-1, 2, gap * vector)[:, ::-1].ravel()
            sides = _halves(gathered_with[targets] * BANKS + banks, partners).reshape(-1, vector)
            other_lane = np.arange(len(addresses)) ^ gap
            stays = (addresses == NOT_SENT) | (receivers != receivers[other_lane])
            stays |= stays[other_lane]
            trades = (sides != in_inbox // gap % 2) & ~stays[:, None]
            targets[trades] = targets.ravel()[partners[trades.ravel()]]


def _halves(groups: Int64s, partners: Int64s) -> NDArray[np.bool_]:
    """A two-colouring in which partners differ, and which nearly halves each group.

    Also pairing off the entries of each group links all entries into cycles, along which the
    colours alternate. The lowest entry within 64 steps decides which colour comes first.
    """
    pairs = np.argsort(groups, axis=None).reshape(-1, 2)
    mates = np.empty_like(partners)
    mates[pairs] = pairs[:, ::-1]
    ahead, lowest = mates[partners], np.arange(len(partners))
    for _ in range(6):
        lowest, ahead = np.minimum(lowest, lowest[ahead]), ahead[ahead]
    lowest[ahead] = np.minimum(lowest[ahead], lowest)
    return lowest < lowest[partners]


def _ranks(groups: Int64s) -> Int64s:
    """For each entry, the number of earlier entries in the same group."""
    sizes = np.bincount(groups)
    narrow = groups.astype(np.min_scalar_type(len(sizes)))  # NumPy radix-sorts narrow dtypes
    ranks = np.empty_like(groups)
    firsts = np.repeat(np.cumsum(sizes) - sizes, sizes)
    ranks[np.argsort(narrow, kind="stable")] = np.arange(len(groups)) - firsts
    return ranks
