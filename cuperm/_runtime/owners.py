"""What an `Indices` keeps on its device: its copy of the indices, and what calls derive from it.

Calls pass that copy as a plain array, and find its owner by its address.
"""

import weakref
from math import prod
from typing import Any

from cuperm._ops.op import Reading
from cuperm._runtime.lasting import LastingMemory, free_retired
from cuperm._runtime.protocols import Device, DeviceArrays, Signature


class Filled(LastingMemory):
    """Memory that the work so far on `stream` fills, and that never changes afterwards."""

    def __init__(
        self, device: Device, stream: int, memory: object, address: int, form: object = None
    ) -> None:
        super().__init__(device, stream)
        self._memory, self.address, self.form = memory, address, form
        self._capture, self._ready = device.capture_id(stream), device.event()
        self._ready.record(stream)
        if self._capture is None:
            free_retired()
        else:
            self.note_use(stream)

    def wait(self, stream: int, capture: int | None) -> None:
        """Makes the memory safe to read on a stream, which may be in a capture."""
        if capture == self._capture:
            if stream != self._home:
                self._ready.block(stream)
        elif self._capture is None:  # a graph cannot depend on an event from outside it
            self._ready.synchronize_beside_capture()
        else:
            raise RuntimeError(
                "this Indices was made during a CUDA graph capture, so it has values only within "
                "that graph; make it before the capture to use it elsewhere"
            )


class Owner:
    """Threads need no lock: a buffer is stored only once its launches are queued, and a call holds
    the buffers that it uses. At worst, two threads both build one."""

    def __init__(self, copy: Filled, array: Signature, size: int, reading: Reading) -> None:
        self.copy, self.size, self.reading = copy, size, reading
        self.count, self.dtype = prod(array.shape), array.dtype
        self.identity = object()  # which, unlike an address or an id, is never reused
        # By the capture that built them, if any, and their slot
        self._derived: dict[tuple[int | None, str], Filled] = {}

    def find(self, slot: str, form: object, capture: int | None) -> Filled | None:
        for key in (None, slot), (capture, slot):
            if (found := self._derived.get(key)) and found.form == form:
                return found
        return None

    def keep(self, slot: str, capture: int | None, derived: Filled) -> None:
        self._derived[capture, slot] = derived


by_address: dict[int, Owner] = {}


def register(library: DeviceArrays, memory: Any, view: Any, size: int, reading: Reading) -> None:
    """Gives an owner to a new copy of indices, for as long as `view`, which is all of it, lives.

    Autograd may save the view, and so keeps the owner for a backward pass.
    """
    fields, address, _ = library.describe(memory)
    array = Signature(*fields)
    if array.dtype is not None and 0 not in array.shape:
        device = library.device(array.device)
        copy = Filled(device, library.stream(device.index), memory, address)
        by_address[address] = Owner(copy, array, size, reading)
        weakref.finalize(view, by_address.pop, address)
