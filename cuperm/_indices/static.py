"""Fixed indices, which are already checked, and the names that traced programs give them."""

import base64
import hashlib
from functools import cached_property, lru_cache
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from cuperm._cache import Cache
from cuperm._indices.statistics import FILL, stats_of
from cuperm._indices.structure import Structure, structure_of
from cuperm._indices.validation import checked_indices, checked_length, checked_map

_tables: WeakValueDictionary[str, Cache] = WeakValueDictionary()
# torch operators cannot take Python objects, so they take these names as strings.
by_name: WeakValueDictionary[str, Any] = WeakValueDictionary()


class StaticIndices:
    """What the layers below `Permutation` and `IndexMap` work with.

    Without a `size` the indices are a permutation. With one they may be, and may hold FILL.
    """

    def __init__(self, indices: NDArray[np.int64], specialize: bool, size: int | None = None):
        self.indices = np.array(indices, dtype=np.int64)
        self.indices.flags.writeable = False
        self.length, self.specialize = len(indices), specialize
        self.size = self.length if size is None else size
        self.stats = None if size is None else stats_of(self.indices)  # None for a permutation
        if self.stats and self.stats.used == self.length == size:
            self.stats = None
        # Two ways for a traced program to name this order; see `named`.
        digest = hashlib.sha256(self.indices.data).hexdigest()[:32]
        self.key = f"key:{int(specialize)}{digest}:{self.size}"
        self.text = ""
        self.calls = Cache()  # of each operation that uses them
        # What the launcher makes of the indices. An inverse shares this rather than the whole
        # order, which would make a cycle.
        self.tables = _tables.setdefault(self.key, Cache())

    @cached_property
    def structure(self) -> Structure:
        return structure_of(self.indices)

    @cached_property
    def hashed(self) -> int:
        return hash(self.indices.tobytes())

    @cached_property
    def inverse(self) -> "StaticIndices":
        """Of indices with no repeats. It holds no way back, so that tables are freed without
        waiting for the collector."""
        inverse = inverse_indices(self.indices, self.size)
        return StaticIndices(inverse, self.specialize, self.length if self.stats else None)

    @cached_property
    def of_runs(self) -> "StaticIndices":
        run = self.structure.run
        return StaticIndices(self.indices[::run] // run, self.specialize)

    def spell_out(self) -> str:
        """Stored data: see "Exported programs" in docs/torch.md before changing this."""
        if not self.text:
            dtype = "i4" if self.stats else "u2" if self.length <= 2**16 else "u4"
            encoded = base64.b64encode(self.indices.astype(f"<{dtype}").tobytes()).decode()
            start = f"map1:{self.size}" if self.stats else "v1"
            self.text = f"{start}:{'constant' if self.specialize else 'table'}:{dtype}:{encoded}"
            by_name[self.text] = self
        return self.text


def inverse_indices(indices: NDArray[np.int64], size: int) -> NDArray[np.int64]:
    """Inverts indices that do not repeat. A position that no index names gets FILL."""
    inverse = np.full(size + 1, FILL)  # FILL is -1, so it writes to the spare last element.
    inverse[indices] = np.arange(len(indices))
    return inverse[:-1]


def shared_indices(
    indices: NDArray[np.int64], specialize: bool, size: int | None = None
) -> StaticIndices:
    """The one live Order with these indices, so that equal permutations share their calls."""
    order = StaticIndices(indices, specialize, size)
    return by_name.setdefault(order.key, order)  # type: ignore[no-any-return]


def named(name: str) -> Any:
    """The order with this `key`, which must be alive, or this `text`, which stands for itself."""
    if order := by_name.get(name):
        return order
    if name.startswith("key:"):
        raise ValueError(
            "this graph names a Permutation of another process; save models with torch.export"
        )
    return _parsed(name)


@lru_cache(maxsize=256)  # in place of an owner, which a loaded program cannot be
def _parsed(text: str) -> StaticIndices:
    match text.split(":"):
        case ["v1", "constant" | "table" as kind, "u2" | "u4" as dtype, encoded]:
            indices = np.frombuffer(base64.b64decode(encoded, validate=True), f"<{dtype}")
            return shared_indices(checked_indices(indices, "order"), kind == "constant")
        case ["map1", digits, "constant" | "table" as kind, "i4", encoded]:
            indices = np.frombuffer(base64.b64decode(encoded, validate=True), "<i4")
            size = checked_length(int(digits), "size")
            checked = checked_map(indices, size, indices != FILL)
            return shared_indices(checked, kind == "constant", size)
    raise ValueError(f"order is {text!r:.40}, which this version of cuperm cannot read")
