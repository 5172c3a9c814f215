"""Indices that come with a call, checked on the host. A GPU only says whether they are right."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuperm._indices.validation import BadIndexError, checked_indices


def check_places(indices: NDArray[Any], size: int, pad: int | None) -> None:
    indices = indices[stored_part(indices.strides)]
    if not indices.size or (-size <= int(indices.min()) and int(indices.max()) < size):
        return
    is_wrong = ((indices < -size) | (indices >= size)) & (True if pad is None else indices != pad)
    if np.any(is_wrong):
        at = np.unravel_index(np.argmax(is_wrong), indices.shape)
        allowed = f"each is from {-size} to {size - 1}" if size else "none is in range"
        padding = "" if pad is None else f", or the pad_index {pad}"
        raise BadIndexError(
            f"{_named('indices', at)} is {indices[at]}; for an axis of length {size}, "
            f"{allowed}{padding}"
        )


def check_orders(perm: NDArray[Any], axis: int) -> None:
    """Each row along the axis must be a permutation."""
    if perm.ndim == 1:
        checked_indices(perm.tolist() if perm.dtype.hasobject else perm, "perm")
        return
    n, axis = perm.shape[axis], axis % perm.ndim
    rows = np.moveaxis(perm[stored_part(perm.strides, axis)], axis, -1)
    used, is_in_range = np.zeros((*rows.shape[:-1], n + 1), bool), (rows >= -n) & (rows < n)
    places = np.where(is_in_range, rows, 0).astype(np.int64) % max(n, 1)
    np.put_along_axis(used, np.where(is_in_range, places, n), True, -1)
    if len(wrong := np.argwhere(~used[..., :n].all(-1))):
        row = tuple(wrong[0])

        def place(at: Any) -> str:
            return _named("perm", (*row[:axis], at, *row[axis:]))

        checked_indices(rows[row].tolist(), place(":"), place=place)


def stored_part(strides: tuple[int, ...], whole: int | None = None) -> tuple[Any, ...]:
    """What selects one place of each axis that is broadcast, except for one that must stay."""
    return (*(slice(None if s or a == whole else 1) for a, s in enumerate(strides)), ...)


def _named(name: str, at: tuple[Any, ...]) -> str:
    return f"{name}[{', '.join(map(str, at))}]" if at else name
