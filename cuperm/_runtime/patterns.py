"""Calls that differ only in a few sizes, such as a batch's, and so can share one plan."""

from collections.abc import Callable, Iterable
from itertools import combinations, product
from math import prod
from typing import Any

from cuperm._planning.symbolic import ShapeEnv

MAX_SIZES = 3  # that change at once
MAX_GUARDED_CALLS, MAX_PATTERNS, MAX_PLANNED = 64, 32, 8  # since each kind is tried in turn

# A call's key is the inputs that lie near `out` (None if there are none), and then the fields of a
# Signature for each array: x, the operands in order, and any `out`. If the operation has `extents`,
# they come before `out`, as a shape with no strides.
Key = tuple[Any, ...]
Position = tuple[int, int, int]  # of a number in a key: the array, shape or strides, and the axis


class Pattern:
    """Keys in which some extents and strides are multiples of products of the changing sizes."""

    def __init__(self, key: Key, sizes: list[Position], terms: dict[Position, tuple[int, ...]]):
        """`terms` has the numbers of the sizes that each changing extent or stride follows."""
        self._key, self._sizes, self._terms = key, sizes, terms
        self.guarded_calls: list[Callable[..., Any]] = []
        env = ShapeEnv(*(_at(key, position) for position in sizes))
        found = "".join("n{} := key[{}][{}][{}], ".format(n, *at) for n, at in enumerate(sizes))
        holds = f"(sizes := ({found})) and key == {env.text(self.symbolic_key(env))}"
        # A key's sizes, or None if it has another pattern. IndexError if it has other ranks.
        self.sizes_of: Callable[[Key], Any] = env.compiled("key", holds, "sizes")

    def __len__(self) -> int:
        return len(self._sizes)

    def symbolic_key(self, env: ShapeEnv) -> Key:
        """The key with symbolic sizes in it, for the planner."""
        key, first = self._key, [_at(self._key, position) for position in self._sizes]

        def number(*position: Any) -> Any:
            term = self._terms.get(position, ())
            multiple = _at(key, position) // prod(first[n] for n in term)
            return prod((env.times(1, which=n) for n in term), start=multiple)

        def numbers(array: int, field: int) -> tuple[Any, ...]:
            return tuple(number(array, field, axis) for axis in range(len(key[array][field])))

        return key[0], *((numbers(a, 0), numbers(a, 1), *key[a][2:]) for a in range(1, len(key)))

    def call_for(self, key: Key) -> Any:
        try:
            sizes = self.sizes_of(key)
        except IndexError:
            return None
        for guarded in self.guarded_calls if sizes else ():
            if call := guarded(*sizes):
                return call
        return None


class Family:
    """Keys with the same ranks, dtypes and alignments.

    It holds their patterns, and the last few keys that were planned. Both tuples are replaced
    whole, so that threads may share them.
    """

    patterns: tuple[Pattern, ...] = ()
    planned: tuple[Key, ...] = ()

    @staticmethod
    def name_of(key: Key) -> Key:
        return key[0], *[(len(array[0]), array[2:]) for array in key[1:]]

    def known(self, key: Key) -> Pattern | None:
        """The matching pattern with the fewest sizes, whose guards are the quickest."""
        for pattern in self.patterns:
            if pattern.sizes_of(key):
                return pattern
        return None

    def pattern_for(self, key: Key) -> Pattern | None:
        """For a key that is about to be planned. A second key shows which sizes change."""
        earlier, self.planned = self.planned, (key, *self.planned[: MAX_PLANNED - 1])
        known, found = self.known(key), filter(None, (_changes(other, key) for other in earlier))
        fewest = min(found, key=lambda each: len(each[0]), default=None)
        if not fewest or (known and len(known) <= len(fewest[0])):
            return known
        pattern = Pattern(key, *fewest)
        # The widest are kept, since they serve the most keys.
        self.patterns = tuple(sorted((pattern, *self.patterns[1 - MAX_PATTERNS :]), key=len))
        return pattern


def _at(key: Key, position: Position) -> Any:
    array, field, axis = position
    return key[array][field][axis]


def _changes(old: Key, new: Key) -> tuple[list[Position], dict[Position, tuple[int, ...]]] | None:
    """The arguments of the pattern that has both keys, unless that takes too many sizes."""
    changed = sorted(
        (field, abs(now), before, now, (array, field, axis))
        for array, field in product(range(1, len(new)), (0, 1))
        for axis, (before, now) in enumerate(zip(old[array][field], new[array][field], strict=True))
        if before != now
    )
    sizes: list[tuple[int, int, Position]] = []
    terms = {}
    for *_, before, now, position in changed:  # extents before strides, and factors before products
        for term in _subsets(len(sizes)):
            was, became = (prod(sizes[n][when] for n in term) for when in (0, 1))
            if now % became == 0 and before * became == now * was:
                break
        else:
            if min(before, now) < 2 or len(sizes) == MAX_SIZES:
                return None
            term = (len(sizes),)
            sizes.append((before, now, position))
        terms[position] = term
    return ([position for *_, position in sizes], terms) if sizes else None


def _subsets(count: int) -> Iterable[tuple[int, ...]]:
    return (each for n in range(count) for each in combinations(range(count), n + 1))
