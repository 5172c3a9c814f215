"""The array operations that `fuse` needs in order to build and run examples.

The base class serves NumPy, and the torch and CuPy subclasses override what differs.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuperm._backends import backend_for
from cuperm._dynamo import untraced
from cuperm._fuse.errors import refuse_result
from cuperm._ops import rules
from cuperm._ops.epilogue import dtype_name

# The user's function, with the positional and keyword arguments that follow the array
UserCall = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]

CHUNK = 2**25  # The number of elements processed at once, which limits the size of temporaries


def index_dtype(count: int) -> str:
    """Returns an integer dtype that can number `count` elements, starting from either 0 or 1."""
    return "int32" if count < 2**31 - 1 else "int64"


def chunks(length: int, each: int = 0) -> Iterator[slice]:
    each = each or CHUNK
    return (slice(start, min(start + each, length)) for start in range(0, length, each))


class Examples:
    """Creates arrays like a given array, and runs the user's function on them."""

    xp: Any = np
    has_kernels = False
    # Returns whether autograd's saved-tensor hooks are active. `bool()` is a fast False.
    has_hooks: Any = staticmethod(bool)
    without_autocast: Any = nullcontext
    unhooked: Any = nullcontext  # A context that hides saved tensors from those hooks

    def __init__(self, like: Any) -> None:
        if isinstance(like.dtype, np.dtype):
            rules.check_numpy_dtype(like.dtype)
        self.shape, self.dtype, self.kind = tuple(like.shape), like.dtype, type(like)
        self.dtype_name = dtype_name(like.dtype)
        self.backend = backend_for(like)
        self._on: dict[str, Any] = {}  # The keyword arguments that select a new array's device

    @classmethod
    def signature(cls, x: Any) -> tuple[Any, ...] | None:
        """Returns what learning depends on, or None if the function must run unfused for `x`.

        The result holds the cache key of `x`, its strides or None if it counts as contiguous, and
        whether it needs a gradient.
        """
        if x.__class__ != cls.xp.ndarray:
            return None
        is_dense = x.flags.c_contiguous or any(stride % x.itemsize for stride in x.strides)
        strides = None if is_dense else tuple([stride // x.itemsize for stride in x.strides])
        device = None if cls.xp is np else x.data.device_id
        return (cls, x.shape, x.dtype, device), strides, False

    @classmethod
    @untraced
    def run_unfused(cls, call: UserCall, x: Any, is_pure: bool, shows_saved: bool = False) -> Any:
        """Runs the original function, and returns its result as a new C-contiguous array.

        Unless `is_pure` is set, the function may write to its input or keep a reference to its
        result.
        """
        (function, args, kwargs), xp = call, cls.xp
        argument = x if x.flags.c_contiguous else x.copy()
        may_write = argument is not x and not (is_pure or 0 in x.strides or x.dtype.hasobject)
        before = argument.copy() if may_write and getattr(x.flags, "writeable", True) else None
        y = function(argument, *args, **kwargs)
        if before is not None:  # Anything that the function wrote to the copy belongs in x.
            old, new = (xp.asarray(each)[..., None].view("uint8") for each in (before, argument))
            xp.copyto(x, argument, where=(old != new).any(-1))
        y = xp.asanyarray(y if hasattr(y, "dtype") else refuse_result(y))
        is_fresh = y.flags.c_contiguous and not xp.may_share_memory(x, y)
        return y if is_fresh and is_pure else y.copy(order="C")

    def upload(self, values: NDArray[Any]) -> Any:
        return self.xp.asarray(values, **self._on)

    def download(self, integers: Any) -> NDArray[np.int64]:
        return np.asarray(integers, np.int64)

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Any:
        return self.xp.empty(shape, dtype=self._dtype(dtype), **self._on)

    def arange(self, start: int, stop: int, dtype: str) -> Any:
        return self.xp.arange(start, stop, dtype=self._dtype(dtype), **self._on)

    def cast(self, array: Any, dtype: str) -> Any:
        return self.xp.asarray(array, dtype=self._dtype(dtype), **self._on)

    def dense(self, array: Any) -> Any:
        """Returns a new C-contiguous copy."""
        copy = self.empty(tuple(array.shape), array.dtype)
        copy[...] = array
        return copy

    def bits(self, dense: Any, dtype: str = "uint8") -> Any:
        """Returns a flat view, with this dtype, of the memory of an array that `empty` created."""
        flat = dense.reshape(-1)
        return flat.view(self._dtype(dtype)) if len(flat) else self.empty((0,), dtype)

    def filled(self, pattern: NDArray[Any]) -> Any:
        """Returns an example that is filled by repeating these bytes.

        The pattern must hold a whole number of elements of every size.
        """
        memory = self.bits(x := self.empty(self.shape, self.dtype))
        block = self.upload((pattern & 1 if self.dtype_name == "bool" else pattern)[: len(memory)])
        if whole := len(memory) - len(memory) % len(pattern):
            rows = memory[:whole].view(self.xp.int64).reshape(-1, len(pattern) // 8)
            rows[...] = block.view(self.xp.int64)
        memory[whole:] = block[: len(memory) - whole]
        return x

    def isolated(self) -> AbstractContextManager[Any]:
        """Returns a context in which learning neither sees nor disturbs the caller's modes."""
        return nullcontext()

    def call(self, function: Callable[[Any], Any], x: Any) -> Any:
        with np.errstate(all="ignore"):  # An example holds arbitrary bit patterns.
            y = function(x)
        return np.asarray(y) if isinstance(y, np.generic) else y

    def is_like(self, y: Any) -> bool:
        """Returns whether `y` is an array of the same library, on the same device."""
        return type(y) is self.kind

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, MemoryError)

    def is_capturing(self) -> bool:
        return False

    def wait(self) -> None:
        """Waits for the work that is queued on the current stream."""

    def note_use(self, array: Any) -> None:
        """Records that the current stream reads an array that may be freed before it finishes."""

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
