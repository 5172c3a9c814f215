"""Plans one rank's part in a gather along an axis that is sharded over several ranks.

A rank packs the slices that others need, one all-to-all delivers them, and it then writes its shard
of the result from those and from the slices that it kept. Each rank plans alone, by one pass over
all indices and a sort of its own share of them.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cuperm._indices.static import StaticIndices
from cuperm._indices.statistics import FILL

Positions = NDArray[np.int64]

NO_POSITIONS: Positions = np.empty(0, np.int64)


class Sharding(NamedTuple):
    """How an axis of any length is cut. It is split as by `torch.chunk`, once for each count."""

    counts: tuple[int, ...]
    ranks: tuple[int, ...]  # that hold the shards, in the order of the axis
    rank: int  # this one

    def bounds(self, length: int) -> Positions:
        """Where each shard starts, and where the last one ends."""
        lengths = np.array([length])
        for count in self.counts:
            ends = np.minimum(np.outer(-(-lengths // count), range(count + 1)), lengths[:, None])
            lengths = np.diff(ends).ravel()
        return np.cumsum([0, *lengths])

    def own(self, length: int) -> range:
        at = self.ranks.index(self.rank)
        return range(*self.bounds(length)[at : at + 2])

    def holders(self, positions: Positions, length: int) -> Positions:
        return np.array(self.ranks)[self.bounds(length).searchsorted(positions, "right") - 1]


class Moves(NamedTuple):
    """Slice `sources[k]` of one array goes to slice `targets[k]` of another."""

    sources: Positions
    targets: Positions

    def reversed(self) -> "Moves":
        return Moves(self.targets, self.sources)

    def where(self, chosen: NDArray[np.bool_]) -> "Moves":
        return Moves(self.sources[chosen], self.targets[chosen])


class Route(NamedTuple):
    """One direction of an exchange. The rows of both buffers are slices, in the order of the ranks.

    If it `sums`, the terms of each target are added in the order of their moves, and the buffers
    hold partial sums. Both then end with `own_rows`, which do not travel.
    """

    packed: (
        Moves  # from the input's shard to the outgoing buffer. Without sums, the targets count up.
    )
    unpacked: Moves  # from the incoming buffer to the result's shard
    kept: Moves  # from shard to shard
    zeros: Positions  # of the result, which no move writes. Sums need no such list.
    send_counts: Sequence[int]
    receive_counts: Sequence[int]
    input_length: int  # of the shard
    length: int  # of the result's shard
    sums: bool = False
    own_rows: int = 0


class Exchange:
    def __init__(self, static: StaticIndices, sharding: Sharding) -> None:
        indices, size, length = static.indices, static.size, static.length
        self._sums, self._rank = bool(static.stats and static.stats.repeats), sharding.rank
        inputs, outputs = sharding.own(size), sharding.own(length)

        wanted = indices[outputs.start : outputs.stop]
        is_kept = (wanted >= inputs.start) & (wanted < inputs.stop)
        kept, imported = np.flatnonzero(is_kept), np.flatnonzero(~is_kept & (wanted != FILL))
        # Both sides put the slices between two ranks in the input's order, and list each once.
        holders = sharding.holders(wanted[imported], size)
        imports, rows = np.unique(holders * size + wanted[imported], return_inverse=True)

        is_exported = (indices >= inputs.start) & (indices < inputs.stop)
        is_exported[outputs.start : outputs.stop] = False
        readers = np.flatnonzero(is_exported)
        exports = _distinct(sharding.holders(readers, length) * size + indices[readers])

        def counts(keys: Positions) -> list[int]:
            firsts = size * np.arange(len(sharding.ranks) + 1)
            return [*map(int, np.diff(keys.searchsorted(firsts)))]

        self.forward = Route(
            packed=Moves(exports % (size or 1) - inputs.start, np.arange(len(exports))),
            unpacked=Moves(rows, imported),
            kept=Moves(wanted[kept] - inputs.start, kept),
            zeros=np.flatnonzero(wanted == FILL),
            send_counts=counts(exports),
            receive_counts=counts(imports),
            input_length=len(inputs),
            length=len(outputs),
        )

    @cached_property
    def adjoint(self) -> Route:
        forward, length = self.forward, self.forward.input_length
        packed, unpacked, kept = (
            m.reversed() for m in (forward.unpacked, forward.packed, forward.kept)
        )
        sizes = forward.receive_counts, forward.send_counts, forward.length, length
        if self._sums:
            return self._with_own_rows(Route(packed, unpacked, kept, NO_POSITIONS, *sizes, True))
        in_order, is_zero = np.empty_like(packed.sources), np.ones(length, bool)
        in_order[packed.targets] = packed.sources
        is_zero[unpacked.targets] = is_zero[kept.targets] = False
        packed = Moves(in_order, np.arange(len(in_order)))
        return Route(packed, unpacked, kept, np.flatnonzero(is_zero), *sizes)

    def _with_own_rows(self, route: Route) -> Route:
        """Where other ranks add to a position too, this rank's partial sum waits for its turn."""
        is_shared = np.zeros(route.length, bool)
        is_shared[route.unpacked.targets] = True
        waits = is_shared[route.kept.targets]
        waiting = route.kept.where(waits)
        targets, rows = np.unique(waiting.targets, return_inverse=True)
        packed = waiting.sources, sum(route.send_counts) + rows
        unpacked = sum(route.receive_counts) + np.arange(len(targets)), targets
        turn = sum(route.receive_counts[: self._rank])
        return route._replace(
            packed=Moves(*map(np.append, route.packed, packed)),
            unpacked=Moves(
                *(np.insert(a, turn, b) for a, b in zip(route.unpacked, unpacked, strict=True))
            ),
            kept=route.kept.where(~waits),
            own_rows=len(targets),
        )


def _distinct(keys: Positions) -> Positions:
    """`np.unique` hashes where it needs no inverse, which is many times slower."""
    keys = np.sort(keys)
    return keys.compress(np.diff(keys, prepend=-1) != 0)
