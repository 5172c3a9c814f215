"""What `fuse` needs of an array library: for NumPy, and for the others as far as they agree."""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuperm._ops import rules

CHUNK = 2**25  # elements that are worked on at once, which bounds the temporaries


class RefusedError(ValueError):
    """A function does more than move elements. The message goes on from "it"."""


def situation_of(x: Any, kind: Any, device: object) -> tuple[Any, ...] | None:
    """All of x that is learned apart, its strides unless it is to count as contiguous, and that it
    needs no gradient. None where the function itself must run."""
    if x.__class__ != kind:
        return None
    is_dense = x.flags.c_contiguous or any(stride % x.itemsize for stride in x.strides)
    strides = None if is_dense else tuple([stride // x.itemsize for stride in x.strides])
    return (kind, x.shape, x.dtype, device), strides, False


def fresh_result(xp: Any, function: Callable[..., Any], x: Any, further: Any, options: Any) -> Any:
    """The function's own result, but fresh and C-contiguous."""
    y = xp.asanyarray(function(x if x.flags.c_contiguous else x.copy(), *further, **options))
    is_fresh = y.flags.c_contiguous and not xp.may_share_memory(x, y)
    return y if is_fresh else y.copy(order="C")


def position_type(count: int) -> str:
    """The dtype that counts so many places, from 0 or from 1."""
    return "int32" if count < 2**31 - 1 else "int64"


def chunks(length: int, each: int = 0) -> Iterator[slice]:
    each = each or CHUNK
    return (slice(start, min(start + each, length)) for start in range(0, length, each))


class Examples:
    """Makes arrays like a given one, and runs a user's function on them."""

    xp: Any = np
    unhooked: Any = nullcontext  # within which autograd tells nobody of what it saves

    def __init__(self, like: Any) -> None:
        if isinstance(like.dtype, np.dtype):
            rules.check_numpy_dtype(like.dtype)
        self.shape, self.dtype, self.kind = tuple(like.shape), like.dtype, type(like)
        self.dtype_name = str(like.dtype).removeprefix("torch.")
        self._on: dict[str, Any] = {}  # what says where a new array is made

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

    def random_states(self) -> dict[str, tuple[Any, Callable[[], object]]]:
        """For each global generator, what compares equal while it rests, and what restores it."""
        python, numpy = random.getstate(), np.random.get_state(legacy=False)
        states: dict[str, tuple[Any, Callable[[], object]]] = {
            "Python's": (python, lambda: random.setstate(python)),
            "NumPy's": (_frozen(numpy), lambda: np.random.set_state(numpy)),
        }
        if torch := sys.modules.get("torch"):
            state = torch.get_rng_state()
            states["torch's"] = state.numpy().tobytes(), lambda: torch.set_rng_state(state)
        return states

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


def _frozen(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _frozen(value) for key, value in state.items()}
    return state.tobytes() if isinstance(state, np.ndarray) else state
