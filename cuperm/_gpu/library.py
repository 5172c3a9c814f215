"""What the launcher needs from an array library."""

from collections.abc import Callable, Hashable
from typing import Any, Protocol

from cuperm._planning.layout import Layout


class Library(Protocol):
    # Whether memory that is allocated and freed during a graph capture stays the graph's.
    reserves_captured_memory: bool

    def signature(self, x: Any) -> tuple[Hashable, ...]:
        """Equal for two arrays only if their shapes, strides, dtypes and devices are."""

    def layout(self, x: Any, address: int) -> Layout: ...

    def device(self, x: Any) -> int: ...

    def stream(self, device: int, /) -> int:
        """The handle of the library's current stream."""

    def allocator(self, x: Any, shape: tuple[int, ...]) -> Callable[[], Any]:
        """What makes new C-contiguous arrays of this shape, with x's dtype and device."""

    def address(self, fresh: Any, /) -> int:
        """Of an array from `allocator`."""

    def allocate(self, nbytes: int, device: int, *, lasting: bool = False) -> tuple[Any, int]:
        """Memory on the current stream, which if `lasting` outlives the call: owner and address."""
