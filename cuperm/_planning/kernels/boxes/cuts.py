"""The `Pieces` of kernels/boxes.cu: axes that are cut into pieces of one size, fastest first."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

from cuperm._planning import params
from cuperm._planning.hardware import ceil_div


class Cut(NamedTuple):
    extent: int
    size: int
    from_stride: int
    to_stride: int
    line_stride: int = 0

    @property
    def pieces(self) -> int:
        return ceil_div(self.extent, self.size)


def count(cuts: Sequence[Cut]) -> int:
    return prod(cut.pieces for cut in cuts)


def start(cuts: Sequence[Cut], index: int) -> tuple[int, int]:
    """A piece's offsets, from and to."""
    source = target = 0
    for cut in cuts:
        index, piece = divmod(index, cut.pieces)
        at = min(piece * cut.size, cut.extent - cut.size)
        source, target = source + at * cut.from_stride, target + at * cut.to_stride
    return source, target


def fields(cuts: Sequence[Cut], used: int, bits: int) -> Iterator[int]:
    yield used
    for cut in cuts or [Cut(1, 1, 0, 0)]:
        yield from (*params.divisor(cut.pieces, bits), cut.size, cut.extent - cut.size, *cut[2:])
