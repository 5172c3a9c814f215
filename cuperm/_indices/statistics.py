"""Statistics of indices that drop, repeat or pad. Planners see these instead of the indices."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

FILL = -1  # The index of an output element that is filled with zero
# The number of terms that one thread adds in sequence. Changing it changes how sums are rounded.
MAX_SEGMENT = 32
NEAR = 64  # Indices at most this far apart still tend to fall within a cache line or two.


class IndexStats(NamedTuple):
    fills: bool
    repeats: bool
    used: int  # The number of distinct input positions that are read
    # For aligned blocks of 1, 2, 4, ... 64 input positions, the number of blocks that are read.
    # This is empty for an adjoint.
    read: tuple[int, ...]
    is_local: bool  # Most indices are near the previous index.
    levels: tuple[int, ...] = ()  # The number of partial sums at each level of the adjoint
    is_in_runs: bool = False  # Few indices repeat, and most are the previous index plus one.

    def inverted(self, size: int) -> "IndexStats":
        """Returns the statistics of the adjoint, which reads all of its input.

        If no index repeats, the adjoint is a map too.
        """
        return self._replace(fills=self.used < size, read=())

    def __str__(self) -> str:
        traits = ["repeats"] * self.repeats + ["pads"] * self.fills
        kind = "neighbouring" if self.is_local else "scattered"
        return " and ".join([f"a map that reads {self.used:,} {kind} elements", *traits])


def stats_of(indices: NDArray[np.int64]) -> IndexStats:
    taken = indices[indices != FILL]
    ascending = np.sort(taken)
    starts = np.flatnonzero(np.diff(ascending, prepend=FILL))
    used, counts = ascending[starts], np.diff(starts, append=len(ascending))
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
