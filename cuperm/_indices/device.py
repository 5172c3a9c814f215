"""Checks on the host for indices that are passed with each call.

A kernel only reports whether device indices are valid. These functions also say which one is not.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuperm._indices.validation import BadIndexError, checked_indices


def native(indices: NDArray[Any]) -> NDArray[Any]:
    """Returns the indices in an integer dtype that every library and kernel can read."""
    if indices.dtype.hasobject:  # Python's integers, of which some exceed 64 bits
        return np.asarray(indices.clip(-(2**63), 2**63 - 1), np.int64)
    dtype = f"{indices.dtype.kind}{indices.itemsize}"
    return indices.astype(dtype, copy=False).view(dtype)


def check_in_range(
    indices: NDArray[Any], size: int, pad: int | None, name: str = "indices"
) -> None:
    """Raises BadIndexError for the first index that is neither in range nor equal to `pad`."""
    indices = indices[unbroadcast_index(indices.strides)]
    if not indices.size or (-size <= int(indices.min()) and int(indices.max()) < size):
        return
    is_wrong = ((indices < -size) | (indices >= size)) & (True if pad is None else indices != pad)
    if np.any(is_wrong):
        at = np.unravel_index(np.argmax(is_wrong), indices.shape)
        allowed = f"each is from {-size} to {size - 1}" if size else "none is in range"
        padding = "" if pad is None else f", or the pad_index {pad}"
        raise BadIndexError(
            f"{_named(name, at)} is {indices[at]}; for an axis of length {size}, {allowed}{padding}"
        )


def check_permutations(perm: NDArray[Any], axis: int) -> None:
    """Raises ValueError unless each row along the axis is a permutation."""
    if perm.ndim == 1:
        checked_indices(perm.tolist() if perm.dtype.hasobject else perm, "perm")
        return
    n, axis = perm.shape[axis], axis % perm.ndim
    rows = np.moveaxis(perm[unbroadcast_index(perm.strides, axis)], axis, -1)
    used, is_in_range = np.zeros((*rows.shape[:-1], n + 1), bool), (rows >= -n) & (rows < n)
    positions = np.where(is_in_range, rows, 0).astype(np.int64) % max(n, 1)
    np.put_along_axis(used, np.where(is_in_range, positions, n), True, -1)
    if len(wrong := np.argwhere(~used[..., :n].all(-1))):
        row = tuple(wrong[0])

        def label(at: Any) -> str:
            return _named("perm", (*row[:axis], at, *row[axis:]))

        checked_indices(rows[row].tolist(), label(":"), label=label)


def unbroadcast_index(strides: tuple[int, ...], whole: int | None = None) -> tuple[Any, ...]:
    """Returns an index that cuts each broadcast axis down to one element, except axis `whole`."""
    return (*(slice(None if s or a == whole else 1) for a, s in enumerate(strides)), ...)


def _named(name: str, at: tuple[Any, ...]) -> str:
    return f"{name}[{', '.join(map(str, at))}]" if at else name
