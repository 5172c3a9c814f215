"""Configures kernels/sort.cu. The constants were measured on an H100."""

from cuperm._planning import params
from cuperm._planning.hardware import MAX_THREADS, WARP, Gpu, ceil_div, round_up
from cuperm._planning.program import KernelConfig
from cuperm._planning.terms import Terms

BAND = 16  # as in the kernel
BITS, WIDE_BITS = 8, 9  # of a digit, which is wide if that saves a pass
# Per thread. A large tile has long runs of each digit, which leave few sectors partly written.
ITEMS, LARGE_ITEMS = 8, 12
GROUP_WAVES = 8  # of blocks, if they do not divide evenly among the SMs


class Sorting:
    """The launches that sort each group's terms. Items are u64 unless `may_narrow` and they fit."""

    def __init__(self, terms: Terms, gpu: Gpu, may_narrow: bool) -> None:
        self._terms, positions, groups = terms, terms.positions, terms.groups
        self.position_bits, self._key_bits = (positions - 1).bit_length(), terms.size.bit_length()
        max_threads = MAX_THREADS if gpu.shared_bytes >= 2**17 else 2**BITS
        self.is_whole = positions <= ITEMS * max_threads
        self._bits, self._items, self._blocks, self._passes, tile_bits = BITS, ITEMS, 1, 1, 0
        if self.is_whole:
            self._threads = max(2**BITS, round_up(ceil_div(positions, ITEMS), WARP))
            # Idle SMs cost less than sorting by another digit.
            in_tile = 1 if groups <= gpu.multiprocessors else ITEMS * self._threads // positions
            self._share, tile_bits = in_tile * positions, (in_tile - 1).bit_length()
        else:
            self._passes = int(ceil_div(self._key_bits, WIDE_BITS if max_threads > 256 else BITS))
            self._bits = BITS if self._key_bits <= BITS * self._passes else WIDE_BITS
            blocks = max(
                1, ceil_div(gpu.multiprocessors * (1 if groups == 1 else GROUP_WAVES), groups)
            )
            self._threads = 2**self._bits
            if terms.count > 2 * gpu.multiprocessors * ITEMS * 2**WIDE_BITS:
                self._threads = min(2**WIDE_BITS, max_threads)
                # The registers hold fewer items beside sources or wide offsets.
                self._items = ITEMS if terms.sources or terms.bits > 32 else LARGE_ITEMS
            else:
                blocks *= 2
            self._share = round_up(ceil_div(positions, blocks), self._items * self._threads)
            self._blocks = ceil_div(positions, self._share)
        self._end_bit = self.position_bits + self._key_bits + tile_bits
        self.word = 4 if may_narrow and positions < 2**16 and self._end_bit < 32 else 8
        self.counts_bytes = 4 * (self._bands_at(self._passes) + 1)

    def _bands_at(self, digit: int) -> int:
        rows = self._blocks + digit * ceil_div(self._blocks, BAND)
        return self._terms.groups * rows * (1 << self._bits)

    def passes(self) -> list[list[KernelConfig]]:
        """The launches of each pass. The first pass reads the indices."""
        steps = ["WHOLE"] if self.is_whole else ["HISTOGRAM", "SCATTER"]
        return [[self._plan(step, digit) for step in steps] for digit in range(self._passes)]

    def _plan(self, step: str, digit: int) -> KernelConfig:
        terms, threads, digits = self._terms, self._threads, 2**self._bits
        blocks = (
            ceil_div(terms.count, self._share) if self.is_whole else self._blocks * terms.groups
        )
        tile_bytes = (
            0 if step == "HISTOGRAM" else threads * (2 * digits // WARP + self._items * self.word)
        )
        return KernelConfig(
            family="sort",
            reason="a segmented reduction needs the terms sorted by index",
            word=self.word,
            template_args=dict(Int=f"i{terms.bits}", STEP=step, BITS=self._bits, ITEMS=self._items),
            params=params.of(
                terms.bits,
                items=terms.count,
                positions=params.fast_divmod(terms.positions, terms.bits),
                blocks=params.fast_divmod(self._blocks, terms.bits),
                share=self._share,
                size=terms.size,
                position_bits=self.position_bits,
                key_bits=self._key_bits,
                first_bit=self.position_bits + self._bits * digit,
                end_bit=self._end_bit,
                bands_at=self._bands_at(digit),
                flag_at=self._bands_at(self._passes),
            ),
            grid=(blocks, 1),
            block=(threads, 1),
            shared_bytes=4 * (WARP + 2 * digits) + tile_bytes,
            further_pointers=("source", "table", "counts"),
        )
