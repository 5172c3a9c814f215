"""A permutation's indices, and everything that has been prepared from them."""

import weakref
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from cuperm._gpu import source

if TYPE_CHECKING:
    from cuperm._gpu.calls import Call
    from cuperm._gpu.tables import DeviceTable


class Order:
    """What the layers below `Permutation` work with. The indices are already checked."""

    def __init__(self, indices: NDArray[np.int64], specialize: bool, *, one_off: bool = False):
        # An array over bytes cannot be made writable again.
        self.raw = indices.astype(np.int64, copy=False).tobytes()
        self.indices = np.frombuffer(self.raw, dtype=np.int64)
        self.length = len(indices)
        self.specialize = specialize
        self.is_compiled_in = specialize and self.length <= source.NAMED_LIMIT
        self.one_off = one_off
        self.calls: dict[Any, Call] = {}
        self.tables: dict[int, DeviceTable] = {}
        self._inverse: Order | None = None
        self._inverse_of: weakref.ref[Order] | None = None

    @cached_property
    def kernel_type(self) -> source.OrderType:
        if self.is_compiled_in:
            return source.compiled_in(self.indices)
        return source.run_time(self.length)

    def inverse(self) -> "Order":
        # The way back is weak, so that device tables are freed without waiting for the collector.
        if self._inverse_of and (original := self._inverse_of()):
            return original
        if self._inverse is None:
            inverted = np.empty_like(self.indices)
            inverted[self.indices] = np.arange(self.length)
            self._inverse = Order(inverted, self.specialize, one_off=self.one_off)
            self._inverse._inverse_of = weakref.ref(self)
        return self._inverse
