"""The public functions."""

from typing import Any

from cuperm._arrays import adapter_for
from cuperm._indices import checked_integer
from cuperm._permutation import Array, Permutation


def permute(x: Array, perm: Any, axis: int | None = None, *, out: Array | None = None) -> Array:
    """Reorders one axis of `x`, by default the last: ``y[..., j] = x[..., perm[j]]``.

    `perm` is a `Permutation`, or plain indices for a one-off. Those compile nothing of their own,
    but are read, checked and sent to the GPU on every call.

    >>> import numpy as np
    >>> permute(np.array([[1, 2], [3, 4]]), [1, 0], axis=0)
    array([[3, 4],
           [1, 2]])
    """
    if isinstance(perm, Permutation):
        return perm(x, -1 if axis is None else axis, out=out)
    adapter = adapter_for(x)
    if axis is None:
        _refuse_axis_order(x, perm)
        axis = -1
    result: Array = adapter.permute_once(perm, x, checked_integer(axis, "axis"), out)
    return result


def _refuse_axis_order(x: Any, perm: object) -> None:
    if isinstance(perm, tuple | list) and len(perm) == x.ndim >= 3:
        raise ValueError(
            f"perm is {perm}, as long as x has axes, but permute reorders the elements along one "
            "axis. To reorder the axes, use transpose; to reorder the last axis, pass axis=-1"
        )
