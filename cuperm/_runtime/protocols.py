"""What the executor needs from an array library, and from a device."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from cuperm._planning.hardware import Gpu
from cuperm._runtime.source import Kernel

# The grid's two extents, the block's two, the bytes of shared memory, and the packed parameters
Size = tuple[int, int, int, int, int, bytes]

# Takes a Size, the stream, and the kernel's pointers. Any that are left out at the end are null.
Launcher = Callable[[Size, int, tuple[int, ...]], None]

MAX_POINTERS = 12  # that a kernel takes


class Signature(NamedTuple):
    """All of an array that a call depends on."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any
    device: int
    misalignment: int  # its address modulo 16


# The description of an array whose values are not in a device's memory as they are
IRREGULAR = ((), (), None, None, 0), 0, 0


class ErrorFlag(Protocol):
    """A word of the host's memory, which a kernel sets if it finds a fault."""

    address: int

    def mark(self, stream: int) -> None:
        """The kernel is on this stream."""

    def is_set(self) -> bool:
        """Waits for the kernel, and for nothing after it. The word then serves another call."""


class Device(Protocol):
    index: int
    gpu: Gpu

    def launcher(self, kernel: Kernel, pointers: int, params_bytes: int) -> Launcher:
        """Compiles a kernel, for launches that give it this many pointers and bytes."""

    def current(self) -> AbstractContextManager[None]:
        """Within this, memory is allocated and written here."""

    def zero(self, address: int, nbytes: int, stream: int) -> None: ...

    def upload(self, values: NDArray[Any], address: int, stream: int) -> None: ...

    def upload_beside_capture(self, values: NDArray[Any]) -> tuple[Any, int]:
        """Copies to new memory, outside the graph: its owner and address."""

    def runs_clusters(self, blocks: int, stream: int) -> bool:
        """The stream of a green context has only some of the SMs that `gpu` describes."""

    def is_capturing(self, stream: int) -> bool: ...

    def event(self) -> Any:
        """A point in a stream's work, with `place(stream)` and `is_passed()`."""

    def error_flag(self) -> ErrorFlag:
        """One that no other call is using, cleared."""


class DeviceArrays(Protocol):
    # Whether memory that is allocated and freed during a graph capture stays the graph's
    reserves_captured_memory: bool

    def describe(self, x: Any, /) -> tuple[tuple[Any, ...], int, int]:
        """The fields of its Signature, its address, and the bytes of memory from there on."""

    def irregular(self, op: Any, x: Any, operands: tuple[Any, ...], out: Any) -> Any:
        """Takes over a call in which an array is not regular, has too little memory, or holds
        indices that are not integers on x's device."""
        raise ValueError("an array's values are not in its memory")

    def stride_unit(self, dtype: Any) -> int:
        """In bytes. Raises for a dtype that is not plain data."""

    def device(self, index: int, /) -> Device: ...

    def stream(self, index: int, /) -> int:
        """The handle of the library's current stream on a device."""

    def allocator(self, index: int) -> Callable[[tuple[int, ...], tuple[int, ...], Any], Any]:
        """What makes a C-contiguous array on a device, from its shape, item strides and dtype."""

    def address(self, fresh: Any, /) -> int:
        """Of an array from `allocator`."""

    def allocate(self, nbytes: int, index: int, *, lasting: bool = False) -> tuple[Any, int]:
        """Memory on the current stream, which if `lasting` outlives the call: owner and address."""
