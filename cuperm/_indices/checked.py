"""From whatever a user calls a permutation to checked int64 indices."""

import operator
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuperm._dynamo import untraced

MAX_LENGTH = 2**31 - 1


class BadIndexError(ValueError):
    def __init__(self, message: str, position: int = 0) -> None:
        super().__init__(message)
        self.position = position


class OneBasedError(ValueError):
    """The indices count from 1, and nobody said so."""


@untraced
def checked_indices(
    indices: object, name: str = "indices", *, one_based: bool = False
) -> NDArray[np.int64]:
    """A new array that holds each of 0..n-1 once. `name` is the argument's, for messages."""
    given = _on_host(indices, name)
    n = len(given)
    lowest, highest = (1, n) if one_based else (-n, n - 1)
    if n and not (lowest <= int(given.min()) and int(given.max()) <= highest):
        raise _out_of_range(given, lowest, highest, name)
    checked = given.astype(np.int64)
    if one_based:
        checked -= 1
    np.add(checked, n, out=checked, where=checked < 0)
    used = np.zeros(n, dtype=bool)
    used[checked] = True
    if not used.all():
        raise _repeated(given, checked, int(used.argmin()) + one_based, name)
    return checked


@untraced
def checked_for_one_call(perm: object, is_capturing: bool) -> NDArray[np.int64]:
    # Before the indices are read: if they are on the GPU, that alone would ruin the capture.
    if is_capturing:
        raise RuntimeError(
            "plain indices cannot be captured in a CUDA graph; make a cuperm.Permutation of "
            "them and call it once before the capture"
        )
    return checked_indices(perm, "perm")


def checked_flag(value: object, name: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} is {value!r:.60}; it must be True or False")
    return bool(value)


def checked_integer(value: Any, name: str) -> int:
    # torch lets a bool tensor pass for an index, as Python does a bool.
    if not (isinstance(value, bool) or str(getattr(value, "dtype", "")) == "torch.bool"):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise TypeError(f"{name} is {value!r:.60}; it must be an integer")


def checked_length(n: object, name: str = "n") -> int:
    length = checked_integer(n, name)
    if not 0 <= length <= MAX_LENGTH:
        raise ValueError(f"{name} is {length:,}; a permutation has 0 to {MAX_LENGTH:,} indices")
    return length


def _on_host(indices: Any, name: str) -> NDArray[Any]:
    if isinstance(indices, range):
        checked_length(max(0, -((indices.start - indices.stop) // indices.step)), f"len({name})")
        if max(abs(indices.start), abs(indices.stop), abs(indices.step)) < 2**62:
            return np.arange(indices.start, indices.stop, indices.step, dtype=np.int64)
    if isinstance(indices, list | tuple | range):
        return _from_sequence(indices, name)
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    is_torch = torch is not None and isinstance(indices, torch.Tensor)
    is_cupy = cupy is not None and isinstance(indices, cupy.ndarray)
    if not (is_torch or is_cupy or isinstance(indices, np.ndarray)):
        raise TypeError(
            f"{name} is of type {type(indices).__name__}; it must be a list, tuple or range, "
            "or a NumPy, torch or CuPy array"
        )
    if indices.ndim != 1:
        raise ValueError(f"{name} has shape {tuple(indices.shape)}; it must have one dimension")
    if checked_length(len(indices), f"len({name})") == 0:
        return np.empty(0, np.int64)
    if is_torch:
        return _from_tensor(indices, name)
    if indices.dtype.kind not in "iu":
        raise _not_integers(indices.dtype, name)
    return np.asarray(indices.get() if is_cupy else indices)


def _from_tensor(indices: Any, name: str) -> NDArray[Any]:
    if not str(indices.dtype).startswith(("torch.int", "torch.uint")):
        raise _not_integers(indices.dtype, name)
    if indices.is_meta:
        raise ValueError(f"{name} is on the meta device and has no values; make it on the CPU")
    return np.asarray(indices.numpy(force=True))


def _from_sequence(indices: Sequence[Any], name: str) -> NDArray[Any]:
    if set(map(type, indices)) - {int}:
        if isinstance(indices[0], list | tuple):
            raise ValueError(f"{name} is nested; it must have one dimension")
        indices = [checked_integer(value, f"{name}[{at}]") for at, value in enumerate(indices)]
    try:
        return np.array(indices, dtype=np.int64)
    except OverflowError:
        return np.array(indices, dtype=object)


def _not_integers(dtype: object, name: str) -> TypeError:
    return TypeError(f"{name} has dtype {dtype}; it must hold integers")


def _out_of_range(given: NDArray[Any], lowest: int, highest: int, name: str) -> ValueError:
    n = len(given)
    if given.min() == 1 and int(given.max()) == n and len(np.unique(given)) == n:
        return OneBasedError(
            f"{name} holds 1 to {n}, so it is one-based; subtract 1 from each index"
        )
    at = int(((given < lowest) | (given > highest)).argmax())
    return BadIndexError(
        f"{name}[{at}] is {given[at]}; with {n} indices, each is from {lowest} to {highest}", at
    )


def _repeated(
    given: NDArray[Any], checked: NDArray[np.int64], missing: int, name: str
) -> ValueError:
    positions = np.arange(len(checked))
    first_use = np.full(len(checked), len(checked))
    np.minimum.at(first_use, checked, positions)
    at = int((first_use[checked] != positions).argmax())
    return BadIndexError(
        f"{name}[{at}] is {given[at]}, already used at {name}[{first_use[checked[at]]}]; "
        f"{missing} is missing",
        at,
    )
