"""Configures kernels/sort.cu and segment_starts.cu. The constants were measured on an H100."""

from collections.abc import Sequence
from math import prod

from cuperm._planning import params
from cuperm._planning.hardware import MAX_THREADS, WARP, Gpu, ceil_div, round_up
from cuperm._planning.problem import UNIT_AXIS, Axis, merged
from cuperm._planning.program import KernelConfig

BITS, DIGITS = 8, 256  # as in the kernel
THREADS, ITEMS = DIGITS, 8


class Sorting:
    """The launches that sort indices that are below `size`.

    Each of the `groups` is sorted separately, and `positions` are those within a group. Both
    are given as axes, fastest first, whose x strides are those of the indices.
    """

    def __init__(
        self, positions: Sequence[Axis], groups: Sequence[Axis], size: int, gpu: Gpu
    ) -> None:
        self.positions, self.groups = (prod(a.extent for a in axes) for axes in (positions, groups))
        self.count, self.size = self.positions * self.groups, size
        self.position_bits, self._key_bits = (self.positions - 1).bit_length(), size.bit_length()
        self._axes = merged([*positions, *groups]) or [UNIT_AXIS]
        max_threads = MAX_THREADS if gpu.shared_bytes >= 2**17 else THREADS
        self.is_whole = self.positions <= ITEMS * max_threads
        self._threads, self._blocks, tile_bits = THREADS, 1, 0
        # While some SMs are idle, shorter tiles finish sooner.
        is_few = self.count <= gpu.multiprocessors * THREADS * ITEMS // 2
        stays_whole = not self.is_whole or self.positions <= THREADS * ITEMS // 2
        self._items = items = ITEMS // 2 if is_few and stays_whole else ITEMS
        if self.is_whole:
            self._threads = max(THREADS, round_up(ceil_div(self.positions, items), WARP))
            in_tile = min(self.groups, items * self._threads // self.positions)
            # Idle SMs cost less than sorting by another digit.
            if self.groups <= gpu.multiprocessors:
                in_tile = 1
            self._share, tile_bits = in_tile * self.positions, (in_tile - 1).bit_length()
        else:
            # Each block reads the histograms of all the others, so there should be few.
            blocks = max(1, ceil_div(2 * gpu.multiprocessors, self.groups))
            is_one_tile = self.positions <= blocks * items * THREADS
            self._threads = THREADS if is_one_tile else min(2 * THREADS, max_threads)
            self._share = round_up(ceil_div(self.positions, blocks), items * self._threads)
            self._blocks = ceil_div(self.positions, self._share)
        self._end_bit = self.position_bits + self._key_bits + tile_bits
        self.word = 4 if self._end_bit < 32 else 8
        self.counts_bytes = 4 * DIGITS * self._blocks * self.groups
        self.starts = self.groups * (size + 1)

    def passes(self) -> list[list[KernelConfig]]:
        """The launches of each pass. The first pass reads the indices."""
        if self.is_whole:
            return [[self._plan("WHOLE", 0)]]
        digits = range(ceil_div(self._key_bits, BITS))
        return [[self._plan(step, digit) for step in ("HISTOGRAM", "SCATTER")] for digit in digits]

    def _plan(self, step: str, digit: int) -> KernelConfig:
        axes = [UNIT_AXIS] if digit else self._axes
        reach = sum((a.extent - 1) * abs(a.x_stride) for a in axes)
        bits = params.integer_bits(self.count, (0, self.size), (0, reach))
        threads = self._threads
        blocks = ceil_div(self.count, self._share) if self.is_whole else self._blocks * self.groups
        return KernelConfig(
            family="sort",
            reason="a segmented sum needs the positions sorted by index",
            word=self.word,
            template_args=dict(Int=f"i{bits}", RANK=len(axes), STEP=step, ITEMS=self._items),
            params=params.of(
                bits,
                items=self.count,
                positions=params.fast_divmod(self.positions, bits),
                blocks=params.fast_divmod(self._blocks, bits),
                share=self._share,
                position_bits=self.position_bits,
                key_bits=self._key_bits,
                first_bit=self.position_bits + BITS * digit,
                end_bit=self._end_bit,
                axes=params.axes(axes, bits),
            ),
            grid=(blocks, 1),
            block=(threads, 1),
            shared_bytes=4 * (WARP + 2 * DIGITS)
            + threads * (4 * DIGITS // WARP + self._items * self.word),
            further_pointers=("counts",),
        )

    def offsets_config(self) -> KernelConfig:
        return KernelConfig(
            family="segment_starts",
            reason="the sum has a thread for each segment, which needs that segment's start",
            word=self.word,
            template_args={},
            params=params.of(64, count=self.starts, in_group=params.fast_divmod(self.size + 1, 64)),
            grid=(ceil_div(self.starts, THREADS), 1),
            block=(THREADS, 1),
        )
