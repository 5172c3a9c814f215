"""Plans and tables for kernels/cluster.cu. The constants were measured on an H100."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cuperm._layout import LINE, SLOT
from cuperm._planning import arguments
from cuperm._planning.families import long_rows
from cuperm._planning.hardware import BANKS, WARP, Gpu, ceil_div, round_up
from cuperm._planning.problem import Problem
from cuperm._planning.program import Plan

Numbers = NDArray[np.int64]

NOWHERE, RECEIVER, SEND, DELIVERIES_BYTES = 2**32 - 1, 2**28, 2**18, 128  # as in the kernel
PIECE_PACKS = 1024
STAGES = 4  # which keeps up to 64 KB in flight on an SM
SIZES = (2, 4, 8, 16)  # other sizes leave more SMs idle

# A chunk's tables stay in registers. Past the first of these lengths that takes fewer, fatter
# threads, and past the second it spills so much that two passes are faster.
FAT_WORDS, MAX_WORDS = 38_000, 50_000


def plan(problem: Problem, gpu: Gpu) -> Plan | None:
    """On the smallest cluster that holds a row with ease. The batch has no say, so that one set of
    tables serves every batch size."""
    for blocks in SIZES:
        words = ceil_div(problem.permuted.extent, blocks)
        is_wanted = words <= _most_words(blocks, problem.word, gpu) and gpu.clusters(blocks)
        if is_wanted and (planned := _plan_with(problem, gpu, blocks)):
            return planned
    return None


def pays(problem: Problem, planned: Plan, gpu: Gpu) -> bool:
    """Whether there are enough rows to beat the direct gather, which suits wide words best."""
    busy_share = {8: 0.48, 16: 3.8}.get(problem.word, 0.24)
    return problem.rows * min(planned.cluster, 8) >= busy_share * gpu.multiprocessors


def _most_words(blocks: int, word: int, gpu: Gpu) -> int:
    if blocks == SIZES[-1]:
        return MAX_WORDS
    # A row that is bound by its gathers, not by DRAM, loses by every further partial pack.
    is_bound = word == 1 or (word == 2 and gpu.has_fast_memory)
    return min(32_768 if blocks == 8 or is_bound else 32_000, 2**17 // word)


def _plan_with(problem: Problem, gpu: Gpu, blocks: int) -> Plan | None:
    length, word, line = problem.permuted.extent, problem.word, LINE // problem.word
    chunk = round_up(ceil_div(length, blocks), line)
    room = (PIECE_PACKS - blocks - 1) * SLOT // LINE * line
    piece = round_up(ceil_div(chunk, ceil_div(chunk, room)), line)
    tables = Exchange(length, word, blocks, chunk, piece)
    stage_bytes = piece * word + LINE
    wanted = 2 * STAGES if word >= 4 and gpu.has_fast_memory else STAGES
    stages = min(wanted, (gpu.shared_bytes - DELIVERIES_BYTES - tables.inbox_bytes) // stage_bytes)
    if stages < 2 or (blocks - 1) * chunk >= length:
        return None
    threads = 256 if chunk > FAT_WORDS else 512
    items, steps = PIECE_PACKS // threads, ceil_div(chunk * word, SLOT * threads)
    fields = (length, chunk, piece, tables.packs, stage_bytes, *tables.starts[1:])
    return Plan(
        family="cluster",
        reason=f"a row of {problem.row_bytes:,} bytes fits in a cluster of {blocks} blocks",
        word=word,
        constants=(
            *(long_rows.rank(problem), blocks, threads),
            *(tables.pieces, items, steps, stages, long_rows.are_ragged(problem)),
        ),
        grid=(min(problem.rows, gpu.clusters(blocks)) * blocks, 1),
        block=(threads, 1),
        shared_bytes=gpu.shared_bytes,  # so that no two blocks share an SM while others idle
        shape=long_rows.packed(problem) + arguments.packed(32, fields),
        tables=tables,
        cluster=blocks,
    )


@dataclass(frozen=True)
class Exchange:
    """A run is the words of one piece that are bound for one block. The sections are:

    takes:     u16 for each word of y, its place in its block's inbox
    sends:     u16 for each word of each pack of each piece, its place in that piece
    addresses: u32 for each pack, 2^28 times the receiving block plus the byte in its inbox
    totals:    u32 for each block, the bytes that it receives

    A pack of one word has its send in its address, times 2^18, to stay under 8 bytes an index.
    """

    length: int
    word: int
    blocks: int
    chunk: int  # words in a block
    piece: int  # words

    @property
    def pieces(self) -> int:
        return ceil_div(self.chunk, self.piece)

    @property
    def packs(self) -> int:
        """For each piece: its words, a partial pack for each receiver, and one that is unused."""
        return round_up(self.piece * self.word // SLOT + self.blocks + 1, WARP)

    @property
    def inbox_bytes(self) -> int:
        return self.chunk * self.word + self.blocks * self.pieces * SLOT

    @property
    def starts(self) -> tuple[int, ...]:
        packs = self.blocks * self.pieces * self.packs
        sends = packs * SLOT // self.word if self.word < SLOT else 0
        return long_rows.starts(self.length, 2 * sends, 4 * packs)

    def build(self, indices: Numbers) -> NDArray[np.uint8]:
        blocks, pack = self.blocks, SLOT // self.word
        sender, in_chunk = np.divmod(indices, self.chunk)
        piece, in_piece = np.divmod(in_chunk, self.piece)
        # Each block starts with the next, so that they do not all send to one at once.
        turn = (np.arange(self.length) // self.chunk - sender - 1) % blocks
        run = (sender * self.pieces + piece) * blocks + turn
        runs = np.arange(blocks * self.pieces * blocks)
        receiver = (runs // (self.pieces * blocks) + 1 + runs) % blocks
        words = np.bincount(run, minlength=len(runs))
        packs = -(-words // pack)

        # Every pack that is sent: its run, its place in the table, and its place in the inbox
        owner = np.repeat(runs, packs)
        sent = owner // blocks * self.packs + _ranks(owner // blocks)
        landed = _ranks(receiver[owner])
        addresses = np.full(blocks * self.pieces * self.packs, NOWHERE, np.uint32)
        addresses[sent] = receiver[owner] * RECEIVER + landed * SLOT
        totals = SLOT * np.bincount(receiver[owner], minlength=blocks).astype(np.uint32)

        # Within a run the order is free. A warp's gather, of one word for each of 32 packs, is
        # spared most bank conflicts if successive gathers get the run's words bank by bank.
        bank = in_piece * self.word // 4 % BANKS
        by_turns = np.argsort((run * self.piece + _ranks(run * BANKS + bank)) * BANKS + bank)
        gathers = (owner * len(addresses) + sent // WARP)[:, None] * pack + np.arange(pack)
        cells = np.argsort(gathers, axis=None, kind="stable")
        of_run = owner[cells // pack]
        filled, k = np.divmod(cells[_ranks(of_run) < words[of_run]], pack)

        bound_for = np.full((len(addresses), pack), self.length)  # a place in y, or past its end
        bound_for[sent[filled], k] = by_turns
        if self.word < 4:  # wider words take fewer gathers than DRAM has time for
            self._spread(bound_for, addresses)

        sends = np.append(in_piece, 0).astype(np.uint16)[bound_for]
        takes = np.empty(self.length + 1, np.uint16)
        takes[bound_for] = (addresses % SEND // self.word)[:, None] + np.arange(pack)
        if pack == 1:
            addresses |= sends[:, 0].astype(np.uint32) * SEND
            sends = sends[:0]
        return long_rows.joined(self.starts, takes[:-1], sends, addresses, totals)

    def _spread(self, bound_for: Numbers, addresses: NDArray[np.uint32]) -> None:
        """Spares the second gather two fifths of its bank conflicts, and adds none to the first.

        Lanes of one gather may trade words that are bound for one block. Each round of trades
        halves, by one more bit of their bank, the words that a warp will take together.
        """
        pack = SLOT // self.word
        block, within = np.divmod(np.arange(self.length + 1), self.chunk)
        taken_with = block * self.chunk + within - within % (WARP * pack) + within % pack
        slots, receivers = (addresses // SLOT)[:, None], addresses // RECEIVER
        for apart in (1, 2, 4):
            banks = slots % apart * 4 + np.arange(pack) * self.word // 4
            partners = np.arange(bound_for.size).reshape(-1, 2, apart * pack)[:, ::-1].ravel()
            sides = _halves(taken_with[bound_for] * BANKS + banks, partners).reshape(-1, pack)
            stays = (addresses == NOWHERE) | (receivers != receivers[np.arange(len(slots)) ^ apart])
            stays |= stays[np.arange(len(slots)) ^ apart]
            trades = (sides != slots // apart % 2) & ~stays[:, None]
            bound_for[trades] = bound_for.ravel()[partners[trades.ravel()]]


def _halves(groups: Numbers, partners: Numbers) -> NDArray[np.bool_]:
    """Sides that differ between partners, and that nearly halve each group.

    Pairing off each group as well links the entries into cycles, along which the sides alternate.
    The lowest entry within 64 steps says which comes first.
    """
    pairs = np.argsort(groups, axis=None).reshape(-1, 2)
    mates = np.empty_like(partners)
    mates[pairs] = pairs[:, ::-1]
    ahead, lowest = mates[partners], np.arange(len(partners))
    for _ in range(6):
        lowest, ahead = np.minimum(lowest, lowest[ahead]), ahead[ahead]
    lowest[ahead] = np.minimum(lowest[ahead], lowest)
    return lowest < lowest[partners]


def _ranks(groups: Numbers) -> Numbers:
    """For each entry, how many before it are in the same group."""
    sizes = np.bincount(groups)
    narrow = groups.astype(np.min_scalar_type(len(sizes)))  # which NumPy sorts by radix
    ranks = np.empty_like(groups)
    firsts = np.repeat(np.cumsum(sizes) - sizes, sizes)
    ranks[np.argsort(narrow, kind="stable")] = np.arange(len(groups)) - firsts
    return ranks
