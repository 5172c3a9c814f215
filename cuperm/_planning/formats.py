"""The tables that the kernels for long rows read. cuperm/_tables builds them from the indices.

Each is one block of memory with several sections, which start on a cache line.
"""

from dataclasses import dataclass
from itertools import accumulate

from cuperm._planning.layout import LINE, SLOT
from cuperm._planning.sizes import WARP, ceil_div, round_up

TAKES_PADDING = 32  # entries, since a wide load may start at the row's end
HAND = 8  # as in kernels/passes.cu


@dataclass(frozen=True)
class Exchange:
    """For kernels/cluster.cu. The sections are:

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
        return _starts(self.length, 2 * sends, 4 * packs)


@dataclass(frozen=True)
class Deal:
    """For kernels/passes.cu. A slot is a place in a sorted chunk of x. The sections are:

    takes:  u16 for each word of y, its place in its chunk of the intermediate
    sends:  u16 for each slot, its word's place in the chunk; one thread's HAND slots are adjacent
    marks:  a bit for each slot, set where a run starts
    firsts: i32 for each HAND * WARP slots, the last run that starts before them
    shifts: i32 for each run, its place in the intermediate less its place in the sorted chunk
    """

    length: int
    chunk: int

    @property
    def chunks(self) -> int:
        return ceil_div(self.length, self.chunk)

    @property
    def starts(self) -> tuple[int, ...]:
        slots = self.chunks * self.chunk
        return _starts(self.length, 2 * slots, slots // 8, 4 * slots // (HAND * WARP))


def _starts(length: int, *sizes: int) -> tuple[int, ...]:
    """The bytes before each section, from the sizes of those between the first and the last."""
    all_but_last = (2 * (length + TAKES_PADDING), *sizes)
    return tuple(accumulate((round_up(size, LINE) for size in all_but_last), initial=0))
