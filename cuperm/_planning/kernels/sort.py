"""Configures kernels/sort.cu. The constants were measured on an H100."""

from typing import NamedTuple

from cuperm._planning import params
from cuperm._planning.hardware import MAX_THREADS, WARP, Gpu, ceil_div, round_up
from cuperm._planning.program import KernelConfig
from cuperm._planning.terms import Terms

BAND = 16  # as in the kernel
BITS, WIDE_BITS = 8, 9  # of a digit, which is wide if that saves a pass
# Per thread. A large tile has long runs of each digit, which leave few sectors partly written.
ITEMS, LARGE_ITEMS = 8, 12
GROUP_WAVES = 8  # of blocks, if they do not divide evenly among the SMs


class Tiling(NamedTuple):
    threads: int
    items: int  # per thread
    share: int  # items per block
    bits: int = BITS
    passes: int = 1
    blocks: int = 1  # per group
    group_bits: int = 0  # above the key, if a tile holds several groups


def _whole(terms: Terms, gpu: Gpu) -> Tiling:
    """Each block sorts whole groups."""
    threads = max(2**BITS, round_up(ceil_div(terms.positions, ITEMS), WARP))
    # Idle SMs cost less than sorting by another digit.
    groups = 1 if terms.groups <= gpu.multiprocessors else ITEMS * threads // terms.positions
    return Tiling(threads, ITEMS, groups * terms.positions, group_bits=(groups - 1).bit_length())


def _in_passes(terms: Terms, gpu: Gpu, max_threads: int) -> Tiling:
    key_bits = terms.size.bit_length()
    passes = int(ceil_div(key_bits, WIDE_BITS if max_threads >= 2**WIDE_BITS else BITS))
    bits = BITS if key_bits <= BITS * passes else WIDE_BITS
    waves = 1 if terms.groups == 1 else GROUP_WAVES
    blocks = max(1, ceil_div(waves * gpu.multiprocessors, terms.groups))
    if terms.count > 2 * gpu.multiprocessors * ITEMS * 2**WIDE_BITS:
        # The registers hold fewer items beside sources or wide offsets.
        items = ITEMS if terms.sources or terms.bits > 32 else LARGE_ITEMS
        threads = min(2**WIDE_BITS, max_threads)
    else:  # small tiles finish sooner, and two fit on an SM
        items, threads, blocks = ITEMS, 1 << bits, 2 * blocks
    share = round_up(ceil_div(terms.positions, blocks), items * threads)
    return Tiling(threads, items, share, bits, passes, ceil_div(terms.positions, share))


class Sorting:
    """The launches that sort each group's terms. Items are u64 unless `may_narrow` and they fit."""

    def __init__(self, terms: Terms, gpu: Gpu, may_narrow: bool) -> None:
        self._terms, positions = terms, terms.positions
        self.position_bits, self._key_bits = (positions - 1).bit_length(), terms.size.bit_length()
        max_threads = MAX_THREADS if gpu.shared_bytes >= 2**17 else 2**BITS
        self.is_whole = positions <= ITEMS * max_threads
        self._tiling = _whole(terms, gpu) if self.is_whole else _in_passes(terms, gpu, max_threads)
        self.has_several_passes = self._tiling.passes > 1
        self._end_bit = self.position_bits + self._key_bits + self._tiling.group_bits
        self.word = 4 if may_narrow and positions < 2**16 and self._end_bit < 32 else 8
        self.counts_bytes = 4 * (self._bands_at(self._tiling.passes) + 1)

    def _bands_at(self, digit: int) -> int:
        rows = self._tiling.blocks + digit * ceil_div(self._tiling.blocks, BAND)
        return self._terms.groups * rows * (1 << self._tiling.bits)

    def passes(self) -> list[list[KernelConfig]]:
        """The launches of each pass. The first pass reads the indices."""
        steps = ["WHOLE"] if self.is_whole else ["HISTOGRAM", "SCATTER"]
        return [[self._plan(step, digit) for step in steps] for digit in range(self._tiling.passes)]

    def _plan(self, step: str, digit: int) -> KernelConfig:
        terms, tiling, digits = self._terms, self._tiling, 1 << self._tiling.bits
        threads, blocks = tiling.threads, tiling.blocks * terms.groups
        blocks = ceil_div(terms.count, tiling.share) if self.is_whole else blocks
        tile_bytes = threads * (2 * digits // WARP + tiling.items * self.word)
        return KernelConfig(
            family="sort",
            reason="a segmented reduction needs the terms sorted by index",
            word=self.word,
            template_args=dict(
                Int=f"i{terms.bits}", STEP=step, BITS=tiling.bits, ITEMS=tiling.items
            ),
            params=params.of(
                terms.bits,
                items=terms.count,
                positions=params.fast_divmod(terms.positions, terms.bits),
                blocks=params.fast_divmod(tiling.blocks, terms.bits),
                share=tiling.share,
                size=terms.size,
                position_bits=self.position_bits,
                key_bits=self._key_bits,
                first_bit=self.position_bits + tiling.bits * digit,
                end_bit=self._end_bit,
                bands_at=self._bands_at(digit),
                flag_at=self._bands_at(tiling.passes),
            ),
            grid=(blocks, 1),
            block=(threads, 1),
            shared_bytes=4 * (WARP + 2 * digits) + (0 if step == "HISTOGRAM" else tile_bytes),
            further_pointers=("source", "table", "counts"),
        )
