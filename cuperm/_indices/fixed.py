"""Fixed indices, which are already checked, and the names that traced programs give them."""

import base64
import hashlib
from functools import cached_property, lru_cache
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from cuperm._cache import Cache
from cuperm._indices import recognise
from cuperm._indices.checked import checked_indices
from cuperm._indices.structure import Structure

_tables: WeakValueDictionary[str, Cache] = WeakValueDictionary()
_by_name: WeakValueDictionary[str, "Order"] = WeakValueDictionary()


class Order:
    """What the layers below `Permutation` work with."""

    def __init__(self, indices: NDArray[np.int64], specialize: bool) -> None:
        self.indices = np.array(indices, dtype=np.int64)
        self.indices.flags.writeable = False
        self.length, self.specialize = len(indices), specialize
        # Two ways for a traced program to name this order; see `named`.
        self.key = f"key:{int(specialize)}{hashlib.sha256(self.indices.data).hexdigest()[:32]}"
        self.text = ""
        self.caches = Cache()  # of the operations that use it
        # What the launcher makes of the indices. An inverse shares this rather than the whole
        # order, which would make a cycle.
        self.tables = _tables.setdefault(self.key, Cache())

    @cached_property
    def structure(self) -> Structure:
        return recognise.structure_of(self.indices)

    @cached_property
    def hashed(self) -> int:
        return hash(self.indices.tobytes())

    @cached_property
    def inverse(self) -> "Order":
        """It holds no way back, so that tables are freed without waiting for the collector."""
        inverted = np.empty_like(self.indices)
        inverted[self.indices] = np.arange(self.length)
        return Order(inverted, self.specialize)

    @cached_property
    def of_runs(self) -> "Order":
        run = self.structure.run
        return Order(self.indices[::run] // run, self.specialize)

    def spell_out(self) -> str:
        """Stored data: see "Exported programs" in docs/torch.md before changing this."""
        if not self.text:
            width = 2 if self.length <= 2**16 else 4
            encoded = base64.b64encode(self.indices.astype(f"<u{width}").tobytes()).decode()
            self.text = f"v1:{'constant' if self.specialize else 'table'}:u{width}:{encoded}"
            _by_name[self.text] = self
        return self.text


def shared_order(indices: NDArray[np.int64], specialize: bool) -> Order:
    """The one live Order with these indices, so that equal permutations share their calls."""
    order = Order(indices, specialize)
    return _by_name.setdefault(order.key, order)


def named(name: str) -> Order:
    """The order with this `key`, which must be alive, or this `text`, which stands for itself."""
    if order := _by_name.get(name):
        return order
    if name.startswith("key:"):
        raise ValueError(
            "this graph names a Permutation of another process; save models with torch.export"
        )
    return _parsed(name)


@lru_cache(maxsize=256)  # in place of an owner, which a loaded program cannot be
def _parsed(text: str) -> Order:
    match text.split(":"):
        case ["v1", "constant" | "table" as kind, "u2" | "u4" as dtype, encoded]:
            indices = np.frombuffer(base64.b64decode(encoded, validate=True), f"<{dtype}")
            return shared_order(checked_indices(indices, "order"), kind == "constant")
    raise ValueError(f"order is {text!r:.40}, which this version of cuperm cannot read")
