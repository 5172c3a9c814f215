"""The `Pieces` of kernels/boxes.cu: axes that are cut into pieces of one size, fastest first."""

from collections.abc import Sequence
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


def members(cuts: Sequence[Cut], used: int, bits: int) -> params.Members:
    """A `Pieces` that has the first `used` of these."""

    def of(cut: Cut) -> params.Members:
        stride = {"from": cut.from_stride, "to": cut.to_stride, "in_line": cut.line_stride}
        pieces = params.fast_divmod(cut.pieces, bits)
        return dict(pieces=pieces, size=cut.size, last=cut.extent - cut.size, stride=stride)

    return dict(count=used, cuts=[of(cut) for cut in cuts or [Cut(1, 1, 0, 0)]])
