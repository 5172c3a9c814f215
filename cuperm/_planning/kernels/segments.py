"""Lays out the table of kernels/sorted_segments.cuh, and configures kernels/segments.cu."""

from cuperm._indices.statistics import MAX_SEGMENT
from cuperm._layout import VECTOR_BYTES
from cuperm._planning import params
from cuperm._planning.hardware import WARP, ceil_div, round_up
from cuperm._planning.kernels.sort import Sorting
from cuperm._planning.program import KernelConfig
from cuperm._planning.symbolic import greatest
from cuperm._planning.terms import Terms

THREADS = 256
UNLISTED = 4 * MAX_SEGMENT  # up to here, one thread adds a segment sooner than two launches would
CHUNK_BYTES = 16  # of an entry of a list


def partial_slots(positions: int) -> int:
    """The slots for the partial sums of one group, on all levels."""
    return positions // (MAX_SEGMENT // 2 - 1) if positions > MAX_SEGMENT else 0


class SegmentTable:
    """The CSR offsets are coarse if they would take more than `offset_bytes` per term."""

    def __init__(self, terms: Terms, sorting: Sorting, offset_bytes: int, has_lists: bool) -> None:
        self.terms, self.sorting, positions = terms, sorting, terms.positions
        self.has_lists = has_lists and positions > UNLISTED
        chunks = terms.groups * (positions // (MAX_SEGMENT // 2)) if self.has_lists else 0
        start_bytes = sorting.word // 2
        most = offset_bytes * positions // start_bytes + 1
        self.nodes = terms.groups * (positions // (MAX_SEGMENT + 1)) if self.has_lists else 0
        self.coarse_bits = (terms.size // most).bit_length() if offset_bytes else 0
        self._offsets = (terms.size - 1) // (1 << self.coarse_bits) + 2 if offset_bytes else 0
        self.items_bytes = terms.count * sorting.word
        self.lists_at = round_up(self.items_bytes + 8, VECTOR_BYTES)
        self._nodes_at = self.lists_at + CHUNK_BYTES * chunks
        self._starts_at = self._nodes_at + CHUNK_BYTES * self.nodes
        self.nbytes = self._starts_at + start_bytes * terms.groups * self._offsets

    def as_lookup_of(self, config: KernelConfig) -> KernelConfig:
        arguments = params.of(
            64,
            positions=self.terms.positions,
            size=self.terms.size,
            position_bits=self.sorting.position_bits,
            starts=self._offsets,
            coarse_bits=self.coarse_bits,
            starts_at=self._starts_at,
            counts_at=self.items_bytes,
            chunks_at=self.lists_at,
            nodes_at=self._nodes_at,
        )
        return config.with_lookup(f"SortedSegments<u{8 * self.sorting.word}>", arguments)

    def completion(self) -> KernelConfig | None:
        """The launch that follows the sort, unless the items are all that the table has."""
        if not (self._offsets or self.has_lists):
            return None
        each = ceil_div(self.terms.positions, MAX_SEGMENT) if self.has_lists else 0
        samples, offsets = self.terms.groups * each, self.terms.groups * self._offsets
        config = KernelConfig(
            family="segments",
            reason="a segmented reduction needs to know where the segments are",
            word=self.sorting.word,
            template_args={},
            params=params.of(
                64,
                samples=samples,
                offsets=offsets,
                sampling_blocks=ceil_div(samples, THREADS),
                group_samples=self.terms.by_group(greatest(each, 1)),
                group_offsets=self.terms.by_group(greatest(self._offsets, 1)),
            ),
            grid=(ceil_div(samples, THREADS) + ceil_div(offsets, THREADS), 1),
            block=(THREADS, 1),
            shared_bytes=4 * (WARP + 2),
        )
        return self.as_lookup_of(config)
