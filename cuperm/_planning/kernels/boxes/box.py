"""The extents of a box for kernels/boxes.cu, its contiguous runs, and its cut axes.

An axis is referred to by its position in `Box.axes`, where the fastest axis of y comes first.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from cuperm._layout import SECTOR
from cuperm._planning import params
from cuperm._planning.hardware import ceil_div, gcd, round_up
from cuperm._planning.problem import Axis, Problem

HALO_RUNS = range(3 * SECTOR, 1024)  # in bytes; longer runs of y have too few ends to need a halo


class Box:
    """A box grows along y up to the wanted run, then along x, and then along y again.

    `x_run` and `y_run` list the axes that form a contiguous run of the box in each array.
    """

    X, Y = 0, 1  # the two sides, as positions in `Axis.strides`

    def __init__(self, problem: Problem, box_bytes: int, y_run_bytes: int) -> None:
        self.problem, word = problem, problem.word
        slices = [Axis(problem.slice_bytes // word, word, word)] * (problem.slice_bytes > word)
        self.axes = [*slices, *problem.batch]
        self.sizes = [1] * len(self.axes)
        in_x, in_y = self._contiguous(Box.X), self._contiguous(Box.Y)
        for order, run_bytes in ((in_y, y_run_bytes), (in_x, box_bytes), (in_y, box_bytes)):
            self._grow(order, run_bytes // word, box_bytes // word)
        self.x_run, self.y_run = self._run(in_x), self._run(in_y)
        # If both runs end on the same axis, x's run may stop short of it to allow a halo.
        shorter = self.x_run[:-1]
        ends_alike = self.x_run[-1:] == self.y_run[-1:] and self.words(shorter) * word >= SECTOR
        if ends_alike and self._halo_beside(shorter):
            self.x_run = shorter
        self.shared = [a for a in self.y_run if a in self.x_run]

    def words(self, axes: list[int]) -> int:
        return prod(self.sizes[a] for a in axes)

    def is_cut(self, a: int) -> bool:
        return self.sizes[a] < self.axes[a].extent

    def slack(self, boundary: int, side: int, run: list[int]) -> int:
        """How many bytes past a multiple of `boundary` such a run may start, in any box."""
        steps = [self.problem.x_misalignment if side == Box.X else self.problem.y_misalignment]
        for a, (axis, size) in enumerate(zip(self.axes, self.sizes, strict=True)):
            if a not in run:
                steps.append(axis.strides[side])
            elif self.is_cut(a):
                steps += [size * axis.strides[side], axis.extent * axis.strides[side]]
        return boundary - gcd(boundary, *steps)

    @property
    def halo(self) -> int:
        """The most words from the end of a run of y to a sector boundary.

        It is 0 unless further runs of x can supply those words.
        """
        return self._halo_beside(self.x_run)

    def _halo_beside(self, x_run: list[int]) -> int:
        word, shared = self.problem.word, [a for a in self.y_run if a in x_run]
        ends_apart = self.is_cut(self.y_run[-1]) and shared == self.y_run[:-1][: len(shared)]
        if not (ends_apart and self.words(self.y_run) * word in HALO_RUNS):
            return 0
        return self.slack(SECTOR, Box.Y, self.y_run) // word

    def _contiguous(self, side: int) -> list[int]:
        order, run_bytes = [], self.problem.word
        for a, axis in sorted(enumerate(self.axes), key=lambda pair: abs(pair[1].strides[side])):
            if axis.strides[side] == run_bytes:
                order.append(a)
                run_bytes *= axis.extent
        return order

    def _grow(self, order: list[int], wanted: int, capacity: int) -> None:
        sizes = self.sizes
        for a in order:
            room = min(wanted, capacity * sizes[a] // prod(sizes))
            if 2 * room >= 3 * sizes[a]:
                sizes[a] = max(sizes[a], fitted(self.axes[a].extent, room))
            if self.is_cut(a):
                return
            wanted = (wanted + sizes[a] // 2) // sizes[a]

    def _run(self, order: list[int]) -> list[int]:
        return order[: 1 + next((at for at, a in enumerate(order) if self.is_cut(a)), len(order))]


def fitted(extent: int, room: int) -> int:
    """A size near `room` whose pieces overlap little. Similar extents get the same size."""
    if room <= 1 or 2 * extent <= 3 * room:
        return 1 if room <= 1 else int(extent)
    grain = 1 << max(0, room.bit_length() - 5)
    if extent > 32 * room:
        return room - room % (grain * min(4, grain))
    fewest = max(2, int(extent // room) - 1)
    sizes = (int(round_up(ceil_div(extent, n), grain)) for n in range(fewest, fewest + 4))
    return min(
        (size for size in sizes if 2 * size <= 3 * room),
        key=lambda size: int(round_up(extent, size)) * (8 * room + abs(size - room)),
    )


class Cut(NamedTuple):
    """An axis that is cut into pieces of `size` steps, as `Cut` in the kernel."""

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


def piece_offsets(cuts: Sequence[Cut], index: int) -> tuple[int, int]:
    """The source and destination offsets of a piece, as `Pieces::operator[]` computes them."""
    source = target = 0
    for cut in cuts:
        index, piece = divmod(index, cut.pieces)
        at = min(piece * cut.size, cut.extent - cut.size)
        source, target = source + at * cut.from_stride, target + at * cut.to_stride
    return source, target


def pieces(cuts: Sequence[Cut], used: int, bits: int) -> params.Members:
    """The members of a `Pieces` struct that has the first `used` pieces of these cuts."""

    def of(cut: Cut) -> params.Members:
        stride = {"from": cut.from_stride, "to": cut.to_stride, "in_line": cut.line_stride}
        divisor = params.fast_divmod(cut.pieces, bits)
        return dict(pieces=divisor, size=cut.size, last=cut.extent - cut.size, stride=stride)

    return dict(count=used, cuts=[of(cut) for cut in cuts or [Cut(1, 1, 0, 0)]])
