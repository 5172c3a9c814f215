"""A bounded cache."""

from collections import deque
from typing import Any

MAX_CACHED = 1024


class Cache(dict[Any, Any]):
    """A dictionary that evicts its oldest entry when it has more than `limit` entries.

    A limit of 0 means MAX_CACHED.
    """

    # Slots keep `get` as fast as it is on a plain dictionary.
    __slots__ = ("__weakref__", "_ages", "_limit")

    def __init__(self, limit: int = 0) -> None:
        self._limit = limit
        self._ages: deque[object] = deque()

    def add(self, key: object, value: Any) -> Any:
        """Stores and returns the value for a new key.

        If another thread has just added the same key, the entry is merely evicted sooner.
        """
        self[key] = value
        self._ages.append(key)
        if len(self._ages) > (self._limit or MAX_CACHED):
            self.pop(self._ages.popleft(), None)
        return value
