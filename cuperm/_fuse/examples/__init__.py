"""What `fuse` needs of an array library: for NumPy, and for the others as far as they agree."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from cuperm._backends import backend_for
from cuperm._dynamo import untraced
from cuperm._ops import rules

# A function, and its arguments after the array
Called = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]

CHUNK = 2**25  # elements that are worked on at once, which bounds the temporaries


class RefusedError(ValueError):
    """A function does more than move elements. The cause goes on from "it"."""

    def __str__(self) -> str:
        cause, name = (*self.args, "the function")[:2]
        return f"{name} cannot be fused: it {cause}"


class UnvouchedError(Exception):
    """A function may do more than move elements, so it must run. The message goes on from "it"."""


def refuse_result(y: object) -> NoReturn:
    what = "None" if y is None else f"a {type(y).__name__}"
    if isinstance(y, tuple | list):
        what = f"{len(y)} results"
    raise RefusedError(f"returns {what}; it must return one array like its input, on its device")


def position_type(count: int) -> str:
    """The dtype that counts so many places, from 0 or from 1."""
    return "int32" if count < 2**31 - 1 else "int64"


def chunks(length: int, each: int = 0) -> Iterator[slice]:
    each = each or CHUNK
    return (slice(start, min(start + each, length)) for start in range(0, length, each))


class Examples:
    """Makes arrays like a given one, and runs a user's function on them."""

    xp: Any = np
    has_kernels = False
    has_hooks: Any = staticmethod(bool)  # whether anybody is told of what autograd saves
    without_autocast: Any = nullcontext
    unhooked: Any = nullcontext  # within which autograd tells nobody of what it saves

    def __init__(self, like: Any) -> None:
        if isinstance(like.dtype, np.dtype):
            rules.check_numpy_dtype(like.dtype)
        self.shape, self.dtype, self.kind = tuple(like.shape), like.dtype, type(like)
        self.dtype_name = str(like.dtype).removeprefix("torch.")
        self.backend = backend_for(like)
        self._on: dict[str, Any] = {}  # what says where a new array is made

    @classmethod
    def situation(cls, x: Any) -> tuple[Any, ...] | None:
        """All of x that is learned apart; its strides, unless it is to count as contiguous; and
        whether it needs a gradient. None where the function itself must run."""
        if x.__class__ != cls.xp.ndarray:
            return None
        is_dense = x.flags.c_contiguous or any(stride % x.itemsize for stride in x.strides)
        strides = None if is_dense else tuple([stride // x.itemsize for stride in x.strides])
        device = None if cls.xp is np else x.data.device_id
        return (cls, x.shape, x.dtype, device), strides, False

    @classmethod
    @untraced
    def itself(cls, called: Called, x: Any, is_pure: bool, shows_saved: bool = False) -> Any:
        """The function's own result, but fresh and C-contiguous.

        Unless it `is_pure`, it may write to its input, or return an array that it keeps.
        """
        (function, further, options), xp = called, cls.xp
        given = x if x.flags.c_contiguous else x.copy()
        may_write = given is not x and not (is_pure or 0 in x.strides or x.dtype.hasobject)
        before = given.copy() if may_write and getattr(x.flags, "writeable", True) else None
        y = function(given, *further, **options)
        if before is not None:  # what it wrote to the copy was meant for x
            old, new = (xp.asarray(each)[..., None].view("uint8") for each in (before, given))
            xp.copyto(x, given, where=(old != new).any(-1))
        y = xp.asanyarray(y if hasattr(y, "dtype") else refuse_result(y))
        is_fresh = y.flags.c_contiguous and not xp.may_share_memory(x, y)
        return y if is_fresh and is_pure else y.copy(order="C")

    def upload(self, values: NDArray[Any]) -> Any:
        return self.xp.asarray(values, **self._on)

    def download(self, integers: Any) -> NDArray[np.int64]:
        return np.asarray(integers, np.int64)

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Any:
        return self.xp.empty(shape, dtype=self._dtype(dtype), **self._on)

    def counting(self, start: int, stop: int, dtype: str) -> Any:
        return self.xp.arange(start, stop, dtype=self._dtype(dtype), **self._on)

    def cast(self, array: Any, dtype: str) -> Any:
        return self.xp.asarray(array, dtype=self._dtype(dtype), **self._on)

    def dense(self, array: Any) -> Any:
        """A new C-contiguous copy."""
        copy = self.empty(tuple(array.shape), array.dtype)
        copy[...] = array
        return copy

    def bits(self, dense: Any, dtype: str = "uint8") -> Any:
        """The memory of an array from `empty`, flat."""
        flat = dense.reshape(-1)
        return flat.view(self._dtype(dtype)) if len(flat) else self.empty((0,), dtype)

    def filled(self, pattern: NDArray[Any]) -> Any:
        """An example through which these bytes repeat. They are a whole number of any items."""
        memory = self.bits(x := self.empty(self.shape, self.dtype))
        block = self.upload((pattern & 1 if self.dtype_name == "bool" else pattern)[: len(memory)])
        if whole := len(memory) - len(memory) % len(pattern):
            rows = memory[:whole].view(self.xp.int64).reshape(-1, len(pattern) // 8)
            rows[...] = block.view(self.xp.int64)
        memory[whole:] = block[: len(memory) - whole]
        return x

    def apart(self) -> AbstractContextManager[Any]:
        """Within this, learning neither sees nor disturbs the modes that the caller is in."""
        return nullcontext()

    def call(self, function: Callable[[Any], Any], x: Any) -> Any:
        with np.errstate(all="ignore"):  # an example holds all kinds of values
            y = function(x)
        return np.asarray(y) if isinstance(y, np.generic) else y

    def is_like(self, y: Any) -> bool:
        """Whether it is an array of the same library, on the same device."""
        return type(y) is self.kind

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, MemoryError)

    def is_capturing(self) -> bool:
        return False

    def wait(self) -> None:
        """Until the device has done what it was given."""

    def note_use(self, array: Any) -> None:
        """The current stream reads an array that may be dropped before it has."""

    def _dtype(self, dtype: Any) -> Any:
        return getattr(self.xp, dtype) if isinstance(dtype, str) else dtype


def examples_for(x: object) -> type[Examples]:
    name = backend_for(x).name
    if name == "torch":
        from cuperm._fuse.examples.torch_tensors import TorchExamples

        return TorchExamples
    if name == "cupy":
        from cuperm._fuse.examples.cupy_arrays import CupyExamples

        return CupyExamples
    return Examples
