"""Validates indices and other arguments from the user, and converts indices to int64 arrays."""

import operator
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuperm._dynamo import untraced
from cuperm._indices.statistics import FILL
from cuperm._layout import check_storage

MAX_LENGTH = 2**31 - 1

_TORCH_KINDS = {f"torch.{name}": name[0] for name in ("bool", "int", "uint", "float", "complex")}
_NONZERO = ". For the positions where a mask is True, pass what nonzero gives"


# Gives the name that an error message uses for the index at a position
Label = Callable[[Any], str]


class BadIndexError(ValueError):
    """An index is invalid. `position` lets a file reader report the line that holds it."""

    def __init__(self, message: str, position: int = 0) -> None:
        super().__init__(message)
        self.position = position


class OneBasedError(ValueError):
    """The indices count from 1, but the caller did not say so."""


@untraced
def checked_indices(
    indices: object, name: str = "indices", *, one_based: bool = False, label: Label | None = None
) -> NDArray[np.int64]:
    """Validates a permutation, and returns a new array that holds each of 0 to n - 1 once.

    `name` is the name of the argument, for error messages.
    """
    raw = _on_host(indices, name)
    n, label = len(raw), label or (lambda at: f"{name}[{at}]")
    lowest, highest = (1, n) if one_based else (-n, n - 1)
    least = int(raw.min()) if n else 0
    if n and not (lowest <= least and int(raw.max()) <= highest):
        raise _out_of_range(raw, lowest, highest, name, label)
    checked = raw.astype(np.int64)
    if one_based:
        checked -= 1
    if least < 0:
        np.add(checked, n, out=checked, where=checked < 0)
    used = np.zeros(n, dtype=bool)
    used[checked] = True
    if np.count_nonzero(used) < n:
        raise _repeated(raw, checked, int(used.argmin()) + one_based, label)
    return checked


def checked_map(indices: object, size: int, mask: object) -> NDArray[np.int64]:
    """Validates a map, and returns new indices from 0 to size - 1, or FILL where masked."""
    raw = _on_host(indices.data if isinstance(indices, np.ma.MaskedArray) else indices, "indices")
    is_kept = np.ones(len(raw), bool) if mask is None else _on_host(mask, "mask", "b")
    if len(is_kept) != len(raw):
        raise ValueError(f"mask has {len(is_kept)} flags; it must have {len(raw)}, one per index")
    if isinstance(indices, np.ma.MaskedArray):
        refuse_masked(indices[is_kept], "indices")
    if (is_wrong := is_kept & ((raw < -size) | (raw >= size))).any():
        at, allowed = int(is_wrong.argmax()), f"each is from {-size} to {size - 1}"
        allowed = allowed if size else "each must be masked"
        raise BadIndexError(f"indices[{at}] is {raw[at]}; with size {size}, {allowed}", at)
    checked = np.where(is_kept, raw, 0).astype(np.int64)
    np.add(checked, size, out=checked, where=checked < 0)
    checked[~is_kept] = FILL
    return checked


@untraced
def on_host(indices: Any, name: str) -> NDArray[Any]:
    """Converts integer indices of any shape to a NumPy array.

    If some Python integers are too large for int64, the array has dtype object.
    """
    if isinstance(indices, int | np.generic):
        return _from_sequence([indices], name).reshape(())
    if not (isinstance(indices, list | tuple) and indices and has_rows(indices[0])):
        return _on_host(indices, name, is_flat=False)
    rows = [on_host(row, f"{name}[{at}]") for at, row in enumerate(indices)]
    if len(shapes := {row.shape for row in rows}) > 1:
        raise ValueError(f"{name} has rows of shapes {sorted(shapes)}; they must all be the same")
    return np.stack(rows)


def from_floats(values: NDArray[Any], name: str, dtype: object, eps: float) -> NDArray[np.int64]:
    """Converts a permutation that was stored as the float `dtype`, whose epsilon is `eps`."""
    if len(values) - 1 > 2 / eps:
        raise BadIndexError(
            f"{name} has dtype {dtype}, which rounds whole numbers above {2 / eps:,.0f}, and "
            f"there are {len(values):,} indices; store them as integers"
        )
    if not (is_index := are_whole(values)).all():
        at = int(is_index.argmin())
        raise BadIndexError(
            f"{name}[{at}] is {values[at]}; each must be a whole number in range", at
        )
    return values.astype(np.int64)


def are_whole(values: NDArray[Any]) -> Any:
    """Returns a mask of the floats that are whole numbers and small enough to be indices."""
    return (np.abs(values) <= np.float64(MAX_LENGTH)) & (values == np.rint(values))


def checked_flag(value: object, name: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} is {value!r:.60}; it must be True or False")
    return bool(value)


def checked_integer(value: Any, name: str) -> int:
    refuse_masked(value, name)
    # `operator.index` would accept both a Python bool and a torch bool tensor.
    if not _is_boolean(value):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise TypeError(f"{name} is {value!r:.60}; it must be an integer")


def checked_length(n: object, name: str = "n") -> int:
    length = checked_integer(n, name)
    if not 0 <= length <= MAX_LENGTH:
        raise ValueError(f"{name} is {length:,}; it must be from 0 to {MAX_LENGTH:,}")
    return length


def _on_host(values: Any, name: str, kinds: str = "iu", is_flat: bool = True) -> NDArray[Any]:
    """Converts to a NumPy array of one of the dtype `kinds`: "iu" (integers) or "b" (booleans)."""
    if isinstance(values, range):
        checked_length(max(0, -((values.start - values.stop) // values.step)), f"len({name})")
        if kinds != "b" and max(abs(values.start), abs(values.stop), abs(values.step)) < 2**62:
            return np.arange(values.start, values.stop, values.step, dtype=np.int64)
    if isinstance(values, list | tuple | range):
        return _from_flags(values, name) if kinds == "b" else _from_sequence(values, name)
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    is_torch = torch is not None and isinstance(values, torch.Tensor)
    is_cupy = cupy is not None and isinstance(values, cupy.ndarray)
    if not (is_torch or is_cupy or isinstance(values, np.ndarray)):
        raise TypeError(
            f"{name} is of type {type(values).__name__}; it must be a list, tuple or range, "
            "or a NumPy, torch or CuPy array"
        )
    if is_flat and values.ndim != 1:
        raise ValueError(f"{name} has shape {tuple(values.shape)}; it must have one dimension")
    if is_flat:
        checked_length(len(values), f"len({name})")
    if 0 in values.shape:
        return np.empty(tuple(values.shape), bool if kinds == "b" else np.int64)
    if is_torch and not has_values(values):
        raise ValueError(f"{name} is a meta or fake tensor and has no values; make it on the CPU")
    dtype = values.dtype
    kind = _TORCH_KINDS.get(str(dtype).rstrip("123468"), "V") if is_torch else dtype.kind
    if kind not in kinds:
        is_shown = kind != "V" and values.ndim == 1
        first = f", and {name}[0] is {values[:1].tolist()[0]!r:.60}" if is_shown else ""
        wanted = "booleans" if kinds == "b" else "integers" + _NONZERO * (kind == "b")
        raise TypeError(f"{name} has dtype {dtype}{first}; it must hold {wanted}")
    if not is_torch:
        refuse_masked(values, name)
        return np.asarray(values.get() if is_cupy else values)
    with suppress(NotImplementedError):  # torch.func's wrapper tensors expose no storage.
        check_storage(values, values.untyped_storage().nbytes(), name)
    return np.asarray(values.numpy(force=True))


def refuse_masked(values: Any, name: str) -> None:
    """Rejects masked entries, which a conversion would silently turn into ordinary indices."""
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        raise ValueError(
            f"{name} is a masked array, and its mask hides some entries; pass {name}.filled(n) "
            "with pad_index=n to take, or give an IndexMap the mask"
        )


def _from_flags(flags: Sequence[Any], name: str) -> NDArray[np.bool_]:
    if set(map(type, flags)) - {bool}:
        plain = (f.item() if _is_boolean(f) and hasattr(f, "item") else f for f in flags)
        flags = [checked_flag(flag, f"{name}[{at}]") for at, flag in enumerate(plain)]
    return np.array(flags, dtype=bool)


def _from_sequence(indices: Sequence[Any], name: str) -> NDArray[Any]:
    if set(map(type, indices)) - {int}:
        if isinstance(indices[0], list | tuple):
            raise ValueError(f"{name} is nested; it must have one dimension")
        if _is_boolean(indices[0]):
            raise TypeError(f"{name}[0] is {indices[0]!r}; it must be an integer{_NONZERO}")
        indices = [checked_integer(value, f"{name}[{at}]") for at, value in enumerate(indices)]
    try:
        return np.array(indices, dtype=np.int64)
    except OverflowError:
        return np.array(indices, dtype=object)


def has_values(tensor: Any) -> bool:
    """Returns False for meta and fake tensors.

    A fake tensor reports a real device, but its storage is on the meta device.
    """
    with suppress(RuntimeError):  # torch.func's wrapper tensors expose no storage.
        return bool(tensor.untyped_storage().device.type != "meta")
    return not tensor.is_meta


def has_rows(value: object) -> bool:
    return isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0


def _is_boolean(value: object) -> bool:
    return isinstance(value, bool) or str(getattr(value, "dtype", "")) in ("bool", "torch.bool")


def _out_of_range(
    raw: NDArray[Any], lowest: int, highest: int, name: str, label: Label
) -> ValueError:
    n = len(raw)
    if raw.min() == 1 and int(raw.max()) == n and len(np.unique(raw)) == n:
        return OneBasedError(
            f"{name} holds 1 to {n}, so it is one-based; subtract 1 from each index"
        )
    at = int(((raw < lowest) | (raw > highest)).argmax())
    return BadIndexError(
        f"{label(at)} is {raw[at]}; with {n} indices, each is from {lowest} to {highest}", at
    )


def _repeated(
    raw: NDArray[Any], checked: NDArray[np.int64], missing: int, label: Label
) -> ValueError:
    positions = np.arange(len(checked))
    first_use = np.full(len(checked), len(checked))
    np.minimum.at(first_use, checked, positions)
    at = int((first_use[checked] != positions).argmax())
    return BadIndexError(
        f"{label(at)} is {raw[at]}, already used at {label(first_use[checked[at]])}; "
        f"{missing} is missing",
        at,
    )
