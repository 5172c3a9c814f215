"""What a planner may be told about indices that drop, repeat or pad."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

FILL = -1  # the index of a place that gets zero
MAX_SEGMENT = 32  # terms that one thread adds in a row; this is part of a sum's result
NEAR = 64  # places between neighbours that still tend to share a cache line or two


class IndexStats(NamedTuple):
    fills: bool
    repeats: bool
    used: int  # places that are read
    read: tuple[int, ...]  # blocks of 1, 2, 4, ... 64 places that hold one; none for an inverse
    is_local: bool  # most indices are near the one before
    levels: tuple[int, ...] = ()  # of the adjoint's partial sums: how many each has
    is_in_runs: bool = False  # few repeat, and most are one past the one before

    def inverted(self, size: int) -> "IndexStats":
        """Of the adjoint, which is a map too if nothing repeats. It reads all of its input."""
        return self._replace(fills=self.used < size, read=())

    def __str__(self) -> str:
        does = [word for word, holds in (("repeats", self.repeats), ("pads", self.fills)) if holds]
        kind = "neighbouring" if self.is_local else "scattered"
        return " and ".join([f"a map that reads {self.used:,} {kind} places", *does])


def stats_of(indices: NDArray[np.int64]) -> IndexStats:
    taken = indices[indices != FILL]
    rising = np.sort(taken)
    firsts = np.flatnonzero(np.diff(rising, prepend=FILL))
    used, counts = rising[firsts], np.diff(firsts, append=len(rising))
    steps, levels = np.diff(taken), []
    while len(counts := -(-counts[counts > MAX_SEGMENT] // MAX_SEGMENT)):
        levels.append(int(counts.sum()))
    return IndexStats(
        fills=len(taken) < len(indices),
        repeats=len(used) < len(taken),
        used=len(used),
        read=tuple(int(np.count_nonzero(np.diff(used >> k, prepend=FILL))) for k in range(7)),
        is_local=8 * int(np.count_nonzero(np.abs(steps) > NEAR)) <= len(taken),
        levels=tuple(levels),
        is_in_runs=4 * (int(np.count_nonzero(steps != 1)) + len(taken) - len(used)) <= len(taken),
    )
