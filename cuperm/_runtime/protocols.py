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
    """Everything about an array that a program depends on."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any
    device: int
    misalignment: int  # its address modulo 16


# The description of an array whose values are not in a device's memory as they are
IRREGULAR = ((), (), None, None, 0), 0, 0


class Event(Protocol):
    def record(self, stream: int) -> None: ...
    def is_done(self) -> bool: ...

    def block(self, stream: int) -> None:
        """Makes the stream's later work wait for it."""

    def synchronize_beside_capture(self) -> None:
        """Makes the host wait for it, although a graph is being captured."""


class ErrorFlag(Protocol):
    """A word of pinned host memory, which a kernel sets if it finds an invalid index."""

    address: int

    def record(self, stream: int) -> None:
        """Records an event behind the kernel, which is the last launch on this stream."""

    def is_set(self) -> bool:
        """Waits for that event alone. Afterwards, another call may use the flag."""


class Device(Protocol):
    index: int
    gpu: Gpu

    def launcher(self, kernel: Kernel, pointers: int, params_bytes: int) -> Launcher:
        """Compiles a kernel, for launches that give it this many pointers and bytes."""

    def current(self) -> AbstractContextManager[None]:
        """Makes this device current."""

    def zero(self, address: int, nbytes: int, stream: int) -> None: ...

    def upload(self, values: NDArray[Any], address: int, stream: int) -> None: ...

    def upload_beside_capture(self, values: NDArray[Any]) -> tuple[Any, int]:
        """Copies to new memory outside the graph, and gives its owner and its address."""

    def runs_clusters(self, blocks: int, stream: int) -> bool:
        """The stream of a green context has only some of the SMs that `gpu` describes."""

    def is_capturing(self, stream: int) -> bool: ...

    def capture_id(self, stream: int) -> int | None:
        """A number for the capture that the stream is in, which no other capture has."""

    def event(self) -> Event: ...

    def error_flag(self) -> ErrorFlag:
        """A cleared flag that no other call is using."""


class DeviceArrays(Protocol):
    """An array library whose arrays the kernels can use."""

    # Whether memory that is allocated and freed during a graph capture stays the graph's
    reserves_captured_memory: bool

    def describe(self, x: Any, /) -> tuple[tuple[Any, ...], int, int]:
        """The fields of its Signature, its address, and the bytes of memory from there on."""

    def irregular(self, op: Any, x: Any, operands: tuple[Any, ...], out: Any) -> Any:
        """Takes over a call that the kernels cannot run as it is.

        That is one in which an array is IRREGULAR, has too little memory, or holds indices that
        are not integers on x's device.
        """
        raise ValueError("an array's values are not in its memory")

    def stride_unit(self, dtype: Any) -> int:
        """The unit of its strides, in bytes. Raises for a dtype that is not plain data."""

    def device(self, index: int, /) -> Device: ...

    def stream(self, index: int, /) -> int:
        """The handle of the library's current stream on a device."""

    def allocator(self, index: int) -> Callable[[tuple[int, ...], tuple[int, ...], Any], Any]:
        """What makes a C-contiguous array on a device, from its shape, item strides and dtype."""

    def address(self, fresh: Any, /) -> int:
        """The address of an array that `allocator` has made."""

    def allocate(self, nbytes: int, index: int, *, lasting: bool = False) -> tuple[Any, int]:
        """Allocates on the current stream, and gives the memory's owner and its address.

        `lasting` memory outlives the call.
        """
