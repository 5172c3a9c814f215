"""The public functions."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cuperm._indices.checked import checked_integer
from cuperm._libraries import Array, Ops, adapter_for
from cuperm._ops.finishes import Add
from cuperm._ops.views import Transpose
from cuperm._permutation import Permutation

_SEQUENCES = (tuple, list, range, np.ndarray)
_TRANSPOSES, _SUMS = Ops(Transpose), Ops(lambda _: Add())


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
    axis = checked_integer(axis, "axis")
    kind, indices = adapter.plain_indices(perm, x)
    return adapter.apply(kind(axis, False), x, indices, out)  # type: ignore[no-any-return]


def _refuse_axis_order(x: Any, perm: object) -> None:
    if isinstance(perm, tuple | list) and len(perm) == x.ndim >= 3:
        raise ValueError(
            f"perm is {perm}, as long as x has axes, but permute reorders the elements along one "
            "axis. To reorder the axes, use cuperm.transpose; for the last axis, pass axis=-1"
        )


def transpose(x: Array, axes: Sequence[int] | None = None, *, out: Array | None = None) -> Array:
    """Reorders the axes of `x` as `numpy.transpose` does, by default reversing them.

    Unlike that, it moves the data: the result is C-contiguous.

    >>> import numpy as np
    >>> transpose(np.zeros((2, 3, 4)), (0, 2, 1)).shape
    (2, 4, 3)
    """
    if axes is None:
        order = tuple(range(getattr(x, "ndim", 0) - 1, -1, -1))
    elif isinstance(axes, _SEQUENCES):
        order = tuple([a if type(a) is int else checked_integer(a, "an axis") for a in axes])
    else:
        raise TypeError(f"axes is {axes!r:.60}; it must be a tuple or list of axes, or None")
    return _TRANSPOSES.apply(order, x, None, out)


def copy(x: Array, *, out: Array | None = None) -> Array:
    """Copies any view into a new C-contiguous array, or into the layout of `out`.

    >>> import numpy as np
    >>> copy(np.eye(3)[::-1].T).flags.c_contiguous
    True
    """
    return _TRANSPOSES.apply(tuple(range(getattr(x, "ndim", 0))), x, None, out)


def add(a: Array, b: Array, *, out: Array | None = None) -> Array:
    """``a + b`` in one pass whatever their layouts. Both have one shape and one dtype.

    >>> import numpy as np
    >>> a = np.array([[1, 2], [3, 4]])
    >>> add(a, a.T)
    array([[2, 5],
           [5, 8]])
    """
    return _SUMS.apply(None, a, b, out)
