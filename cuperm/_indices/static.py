"""Validated static indices, and the strings by which traced programs refer to them."""

import base64
import hashlib
from functools import cached_property, lru_cache
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from cuperm._cache import Cache
from cuperm._indices.statistics import FILL, stats_of
from cuperm._indices.structure import Structure, structure_of
from cuperm._indices.validation import checked_indices, checked_length, checked_map

NAMED_LIMIT = 65536  # the most indices that are compiled into a kernel

_tables: WeakValueDictionary[str, Cache] = WeakValueDictionary()
# torch operators cannot take Python objects, so they take these names as strings.
by_name: WeakValueDictionary[str, Any] = WeakValueDictionary()
_serials = count()


class StaticIndices:
    """The form in which the layers below `Permutation` and `IndexMap` see static indices.

    Without a `size`, the indices must be a permutation. With one, they may also drop or repeat
    elements and contain FILL. `stats` is None exactly when they are a permutation.
    """

    def __init__(self, indices: NDArray[np.int64], specialize: bool, size: int | None = None):
        self.indices = np.array(indices, dtype=np.int64)
        self.indices.flags.writeable = False
        self.length, self.specialize = len(indices), specialize
        self.size = self.length if size is None else size
        self.stats = None if size is None else stats_of(self.indices)
        if self.stats and self.stats.used == self.length == size:
            self.stats = None
        # A traced program can refer to these indices by `key` or by `text`; see `named`.
        self.digest = digest = hashlib.sha256(self.indices.data).hexdigest()[:32]
        self.key = f"key:{int(specialize)}{digest}:{self.size}"
        self.text = ""
        self.calls = Cache()  # The cached calls of each operation that uses these indices
        # The tables that the runtime builds from the indices. An inverse shares this cache instead
        # of referring to this whole object, which would create a reference cycle.
        self.tables = _tables.setdefault(self.key, Cache())

    @property
    def is_constant(self) -> bool:
        """Whether kernels are compiled for these very indices."""
        return self.specialize and self.length <= NAMED_LIMIT

    @cached_property
    def structure(self) -> Structure:
        return structure_of(self.indices)

    @cached_property
    def hashed(self) -> int:
        return hash(self.indices.tobytes())

    @cached_property
    def inverse(self) -> "StaticIndices":
        """The inverse, for indices that do not repeat.

        It has no reference back to this object, so tables are freed without waiting for the garbage
        collector.
        """
        inverse = inverse_indices(self.indices, self.size)
        return StaticIndices(inverse, self.specialize, self.length if self.stats else None)

    @cached_property
    def of_runs(self) -> "StaticIndices":
        """The same permutation, with one index for each run of consecutive indices."""
        run = self.structure.run
        return StaticIndices(self.indices[::run] // run, self.specialize)

    def serialize(self) -> str:
        """Returns a string that encodes all the indices, so that another process can read them.

        This is a stored format. See "Exported programs" in docs/torch.md before changing it.
        """
        if not self.text:
            dtype = "i4" if self.stats else "u2" if self.length <= 2**16 else "u4"
            encoded = base64.b64encode(self.indices.astype(f"<{dtype}").tobytes()).decode()
            start = f"map1:{self.size}" if self.stats else "v1"
            self.text = f"{start}:{'constant' if self.specialize else 'table'}:{dtype}:{encoded}"
            by_name[self.text] = self
        return self.text


class Holder:
    """Stands for one `Permutation` or `IndexMap` among the equal ones that share their indices.

    It is an object so that torch.compile tells holders apart only where their `name` is read.
    """

    def __init__(self) -> None:
        self.name = f"holder:{next(_serials)}"
        self.plans: dict[object, Any] = {}  # for sharded axes, once all ranks have agreed
        by_name[self.name] = self


def inverse_indices(indices: NDArray[np.int64], size: int) -> NDArray[np.int64]:
    """Inverts indices that do not repeat. A position that no index names gets FILL."""
    inverse = np.full(size + 1, FILL)  # FILL is -1, so it writes to the spare last element.
    inverse[indices] = np.arange(len(indices))
    return inverse[:-1]


def shared_indices(
    indices: NDArray[np.int64], specialize: bool, size: int | None = None
) -> StaticIndices:
    """Returns the one live object for these indices, so that equal ones share cached calls."""
    static = StaticIndices(indices, specialize, size)
    return by_name.setdefault(static.key, static)  # type: ignore[no-any-return]


def named(name: str) -> Any:
    """Returns the object that a traced program refers to by this name.

    A `key` works only while its object is alive. A `text` holds the indices, so it always works.
    """
    if static := by_name.get(name):
        return static
    if name.startswith("key:"):
        raise ValueError(
            "this graph names a Permutation of another process; save models with torch.export"
        )
    return _parsed(name)


@lru_cache(maxsize=256)  # A loaded program cannot own its indices, so this keeps them alive.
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
