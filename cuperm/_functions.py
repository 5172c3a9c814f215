"""The public functions."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from cuperm._backends import Array, Ops, backend_for
from cuperm._dynamo import is_compiling
from cuperm._indices.validation import checked_flag, checked_integer, has_rows
from cuperm._ops.copy import Add, Transpose
from cuperm._ops.device import DevicePermute, Take
from cuperm._permutation import Permutation

Check = bool | Literal["assert"]

_SEQUENCES = (tuple, list, range, np.ndarray)
_TRANSPOSES, _ADDS = Ops(Transpose), Ops(lambda _: Add())
_PERMUTES = Ops(lambda key: DevicePermute(*key))
_TAKES = Ops(lambda key: Take(*key))


def permute(
    x: Array,
    perm: Any,
    axis: int | None = None,
    *,
    out: Array | None = None,
    inverse: bool = False,
    check: Check = True,
) -> Array:
    """Reorders one axis of `x`, by default the last: ``y[..., j] = x[..., perm[j]]``.

    `perm` is a `Permutation`, or indices that may be new at each call and compile nothing. With
    the rank of `x` they are one order for each row, as `argsort` gives. `inverse` undoes them.

    Indices on the device of `x` stay there. If they are no permutation, `check=True` waits for
    the GPU and raises ValueError, `check="assert"` fails a device-side assertion without waiting,
    and `check=False` gives an unspecified result.

    >>> import numpy as np
    >>> permute(np.array([[1, 2], [3, 4]]), [1, 0], axis=0)
    array([[3, 4],
           [1, 2]])
    >>> permute(np.array([[5, 6, 7], [5, 6, 7]]), [[2, 0, 1], [0, 2, 1]], inverse=True)
    array([[6, 7, 5],
           [5, 7, 6]])
    """
    if type(inverse) is not bool:
        inverse = checked_flag(inverse, "inverse")
    if type(check) is not bool:
        check = _checked_mode(check)
    if isinstance(perm, Permutation):
        return (perm.inverse if inverse else perm)(x, -1 if axis is None else axis, out=out)
    if axis is None:
        _refuse_axis_order(x, perm)
        axis = -1
    elif type(axis) is not int:
        axis = checked_integer(axis, "axis")
    return _PERMUTES.apply((axis, inverse, check), x, (perm,), out)


def _checked_mode(check: object) -> Check:
    if isinstance(check, str) and check == "assert":
        return "assert"
    if not isinstance(check, bool | np.bool_):
        raise TypeError(f'check is {check!r:.60}; it must be True, False or "assert"')
    return bool(check)


def _rank(x: object) -> int | None:
    """Returns the number of axes, or None under `torch.fx.symbolic_trace`."""
    rank = getattr(x, "ndim", 1)
    return rank if type(rank) is int else None


def _recorded(function: Callable[..., Array], x: Array, *indices: Any, **options: Any) -> Array:
    """Records the call as one node of a torch.fx graph."""
    backend_for(x)  # This raises unless x is a torch.fx proxy.
    from cuperm._backends.torch.proxies import record

    y: Array = record(function, x, *indices, **options)
    return y


def _refuse_axis_order(x: Any, perm: object) -> None:
    is_as_long = isinstance(perm, tuple | list) and len(perm) >= 3 and len(perm) == _rank(x)
    if is_as_long and not has_rows(perm[0]):  # type: ignore[index]
        raise ValueError(
            f"perm is {perm}, as long as x has axes, but permute reorders the elements along one "
            "axis. To reorder the axes, use cuperm.transpose; for the last axis, pass axis=-1"
        )


def take(
    x: Array,
    indices: Any,
    axis: int | None = None,
    *,
    out: Array | None = None,
    pad_index: int | None = None,
    check: Check = True,
) -> Array:
    """As `numpy.take`: the indices, of any shape, stand in the place of `axis`.

    `axis` may be left out only if `x` has one. An index equal to `pad_index` gives zero. Indices
    on the device of `x` stay there. For one that is out of range, `check=True` waits for the GPU
    and raises ValueError, `check="assert"` fails a device-side assertion without waiting, and
    `check=False` gives zero. The backward pass adds in the same order on every run.

    >>> import numpy as np
    >>> take(np.array([10, 20, 30]), [[2, 2], [0, -1]], pad_index=-1)
    array([[30, 30],
           [10,  0]])
    """
    if type(axis) is not int:
        if axis is None and _rank(x) is None:
            return _recorded(take, x, indices, out=out, pad_index=pad_index, check=check)
        axis = _only_axis(x) if axis is None else checked_integer(axis, "axis")
    if type(check) is not bool:
        check = _checked_mode(check)
    if pad_index is not None:
        return _take_with_pad(x, indices, axis, False, out, pad_index, check)
    return _TAKES.apply((axis, False, None, check), x, (indices,), out)


def take_along_axis(
    x: Array,
    indices: Any,
    axis: int = -1,
    *,
    out: Array | None = None,
    pad_index: int | None = None,
    check: Check = True,
) -> Array:
    """As `numpy.take_along_axis`: each row along `axis` has indices of its own.

    They have the rank of `x`, and on the other axes the two broadcast. All else is as in `take`.

    >>> import numpy as np
    >>> take_along_axis(np.array([[1, 2, 3], [4, 5, 6]]), [[2, 0], [1, 1]])
    array([[3, 1],
           [5, 5]])
    """
    if type(axis) is not int:
        axis = checked_integer(axis, "axis")
    if type(check) is not bool:
        check = _checked_mode(check)
    if pad_index is not None:
        return _take_with_pad(x, indices, axis, True, out, pad_index, check)
    return _TAKES.apply((axis, True, None, check), x, (indices,), out)


def _only_axis(x: Any) -> int:
    if _rank(x) != 1:
        raise ValueError(f"x has shape {tuple(x.shape)}; take needs an axis unless x has just one")
    return 0


def _take_with_pad(
    x: Array, indices: Any, axis: int, along: bool, out: Any, pad: Any, check: Check
) -> Array:
    if type(pad).__name__ == "SymInt":  # torch.export passes a dynamic size as a SymInt.
        y: Array = backend_for(x).apply(_TAKES.make((axis, along, pad, check)), x, (indices,), out)
        return y
    if type(pad) is not int:
        checked_integer(pad, "pad_index")
        pad = int(pad)  # Here torch.jit.trace warns that the value becomes a constant.
    if not is_compiling() and not -(2**63) <= pad < 2**63:
        raise ValueError(f"pad_index is {pad}; it must fit in an int64")
    return _TAKES.apply((axis, along, pad, check), x, (indices,), out)


def transpose(x: Array, axes: Sequence[int] | None = None, *, out: Array | None = None) -> Array:
    """Reorders the axes of `x` as `numpy.transpose` does, by default reversing them.

    Unlike that, it moves the data: the result is C-contiguous.

    >>> import numpy as np
    >>> transpose(np.zeros((2, 3, 4)), (0, 2, 1)).shape
    (2, 4, 3)
    """
    if axes is None:
        if (rank := _rank(x)) is None:
            return _recorded(transpose, x, out=out)
        order = tuple(range(rank - 1, -1, -1))
    elif isinstance(axes, _SEQUENCES):
        order = tuple([a if type(a) is int else checked_integer(a, "an axis") for a in axes])
    else:
        raise TypeError(f"axes is {axes!r:.60}; it must be a tuple or list of axes, or None")
    return _TRANSPOSES.apply(order, x, (), out)


def copy(x: Array, *, out: Array | None = None) -> Array:
    """Copies any view into a new C-contiguous array, or into the layout of `out`.

    >>> import numpy as np
    >>> copy(np.eye(3)[::-1].T).flags.c_contiguous
    True
    """
    if (rank := _rank(x)) is None:
        return _recorded(copy, x, out=out)
    return _TRANSPOSES.apply(tuple(range(rank)), x, (), out)


def add(a: Array, b: Array, *, out: Array | None = None) -> Array:
    """``a + b`` in one pass whatever their layouts. Both have one shape and one dtype.

    >>> import numpy as np
    >>> a = np.array([[1, 2], [3, 4]])
    >>> add(a, a.T)
    array([[2, 5],
           [5, 8]])
    """
    return _ADDS.apply(None, a, (b,), out)
