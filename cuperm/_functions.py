"""The public functions."""

from collections.abc import Sequence
from typing import Any, Never

import numpy as np

from cuperm._arguments import ASSERT, checked_int64, checked_mode, is_symbolic, recorded
from cuperm._arguments import Check as Check
from cuperm._backends import Array, Ops, backend_for
from cuperm._indices.validation import checked_flag, checked_integer, has_rows
from cuperm._ops.copy import Add, Transpose
from cuperm._ops.device import DevicePermute, Take
from cuperm._owned_indices import Indices, refuse_pad
from cuperm._permutation import Permutation
from cuperm._torch_spellings import hides_catch_alls, refuse_keywords

_SEQUENCES = (tuple, list, range, np.ndarray)
_TRANSPOSES, _ADDS = Ops(Transpose), Ops(lambda _: Add())
_PERMUTES = Ops(lambda key: DevicePermute(*key))
_TAKES = Ops(lambda key: Take(*key))


@hides_catch_alls
def permute(
    x: Array,
    perm: Any,
    axis: int | None = None,
    *,
    out: Array | None = None,
    inverse: bool = False,
    check: Check = True,
    **unknown: Never,
) -> Array:
    """Reorders the elements along one axis, so that ``y[..., j] == x[..., perm[j]]``.

    Indices on the same device as `x` are read where they are, and new index values never cause a
    compilation. Other indices are copied through the host at each call.

    Args:
        x: A torch, CuPy or NumPy array.
        perm: A `Permutation`, a 1-D permutation that all rows share, or an array of the same rank
            as `x` that holds a permutation for each row, as `argsort` returns. Such an array
            broadcasts to `x` on the other axes. Negative indices count from the end.
        axis: The axis to reorder. None means the last axis.
        out: An array to write the result to. It must have the result's shape, dtype, library and
            device, and it may overlap the input.
        inverse: Whether to undo the permutation instead of applying it.
        check: How to handle indices that are not a permutation. True waits for the GPU and raises
            ValueError. "assert" does not wait, and fails a device-side assertion; if the indices
            are on the host or the call does not run on a GPU, it raises ValueError instead. False
            gives a result with unspecified values.

    Returns:
        `out` if it was passed, and otherwise a new C-contiguous array with the shape and dtype of
        `x`.

    Raises:
        TypeError: An argument has an unsupported type or dtype.
        ValueError: `perm` is not a permutation or does not match the shape of `x`, or `out` has the
            wrong shape or device, is read-only or overlaps itself. This is also raised if `axis` is
            None and `perm` looks like the axes of `torch.permute`: a flat tuple or list of
            ``x.ndim`` items, where that is 3 or more.
        numpy.exceptions.AxisError: `axis` is out of range.
        RuntimeError: `out` is passed although a gradient is required, or a CUDA graph is being
            captured and the call has ``check=True`` or indices that come from the host.

    Example:
        >>> import numpy as np
        >>> permute(np.array([[1, 2], [3, 4]]), [1, 0], axis=0)
        array([[3, 4],
               [1, 2]])
        >>> permute(np.array([[5, 6, 7], [5, 6, 7]]), [[2, 0, 1], [0, 2, 1]], inverse=True)
        array([[6, 7, 5],
               [5, 7, 6]])
    """
    if unknown:
        refuse_keywords(permute, unknown)
    if type(inverse) is not bool:
        inverse = checked_flag(inverse, "inverse")
    if check is not ASSERT and type(check) is not bool:
        check = checked_mode(check)
    if isinstance(perm, Permutation):
        return (perm.inverse if inverse else perm)(x, -1 if axis is None else axis, out=out)
    if axis is None:
        if isinstance(perm, (tuple, list)):
            _refuse_axis_order(x, perm)
        axis = -1
    elif type(axis) is not int:
        axis = checked_integer(axis, "axis")
    return _PERMUTES.apply((axis, inverse, check), x, (perm,), out)


def _rank(x: object) -> int | None:
    """Returns the number of axes, or None under `torch.fx.symbolic_trace`."""
    rank = getattr(x, "ndim", 1)
    return rank if type(rank) is int else None


def _refuse_axis_order(x: Any, perm: Sequence[Any]) -> None:
    if len(perm) >= 3 and len(perm) == _rank(x) and not has_rows(perm[0]):
        raise ValueError(
            f"perm is {perm}, as long as x has axes, but permute reorders the elements along one "
            "axis. To reorder the axes, use cuperm.transpose; for the last axis, pass axis=-1"
        )


@hides_catch_alls
def take(
    x: Array,
    indices: Any,
    axis: int | None = None,
    *,
    out: Array | None = None,
    pad_index: int | None = None,
    check: Check = True,
    **unknown: Never,
) -> Array:
    """Selects elements along one axis, as `numpy.take` does.

    Indices on the same device as `x` are read where they are. Other indices are copied through the
    host at each call. The backward pass adds in the same order on every run.

    Args:
        x: A torch, CuPy or NumPy array.
        indices: Integers of any shape, as an array or as nested lists. They may drop or repeat
            elements. Negative indices count from the end. An `Indices` brings its own pad, is not
            checked again, and must have the axis's length as its size.
        axis: The axis to select from. It may be None only if `x` is 1-D.
        out: An array to write the result to. It must have the result's shape, dtype, library and
            device, and it may overlap the input.
        pad_index: An index value that gives zero in the result and passes no gradient back.
        check: How to handle an index that is out of range. True waits for the GPU and raises
            ValueError. "assert" does not wait, and fails a device-side assertion; if the indices
            are on the host or the call does not run on a GPU, it raises ValueError instead. False
            gives zero for that index.

    Returns:
        `out` if it was passed, and otherwise a new C-contiguous array. Its shape is that of `x`,
        with `axis` replaced by the shape of `indices`.

    Raises:
        TypeError: An argument has an unsupported type or dtype, or `pad_index` is passed with an
            `Indices`.
        ValueError: An index is out of range, an `Indices` has another size, `axis` is None although
            `x` is not 1-D, `pad_index` does not fit in an int64, or `out` has the wrong shape or
            device, is read-only or overlaps itself.
        numpy.exceptions.AxisError: `axis` is out of range.
        RuntimeError: `out` is passed although a gradient is required, or a CUDA graph is being
            captured and the call has ``check=True`` or indices that come from the host.

    Example:
        >>> import numpy as np
        >>> take(np.array([10, 20, 30]), [[2, 2], [0, -1]], pad_index=-1)
        array([[30, 30],
               [10,  0]])
    """
    if unknown:
        refuse_keywords(take, unknown)
    if type(axis) is not int:
        if axis is None and _rank(x) is None:
            return recorded(take, x, indices, out=out, pad_index=pad_index, check=check)
        axis = _only_axis(x) if axis is None else checked_integer(axis, "axis")
    if check is not ASSERT and type(check) is not bool:
        check = checked_mode(check)
    if type(indices) is Indices:
        return _take_owned(x, indices, axis, out, pad_index)
    if pad_index is not None:
        return _take_with_pad(x, indices, axis, False, out, pad_index, check)
    return _TAKES.apply((axis, False, None, check), x, (indices,), out)


@hides_catch_alls
def take_along_axis(
    x: Array,
    indices: Any,
    axis: int = -1,
    *,
    out: Array | None = None,
    pad_index: int | None = None,
    check: Check = True,
    **unknown: Never,
) -> Array:
    """Selects elements by separate indices for each row, as `numpy.take_along_axis` does.

    The indices are read, and the backward pass adds, in the same way as for `take`.

    Args:
        x: A torch, CuPy or NumPy array.
        indices: Integers with the same rank as `x`. The two arrays broadcast against each other on
            all axes except `axis`. Negative indices count from the end.
        axis: The axis to select from.
        out: An array to write the result to. It must have the result's shape, dtype, library and
            device, and it may overlap the input.
        pad_index: An index value that gives zero in the result and passes no gradient back.
        check: How to handle an index that is out of range. True waits for the GPU and raises
            ValueError. "assert" does not wait, and fails a device-side assertion; if the indices
            are on the host or the call does not run on a GPU, it raises ValueError instead. False
            gives zero for that index.

    Returns:
        `out` if it was passed, and otherwise a new C-contiguous array. It has the length of
        `indices` along `axis`, and the broadcast shape on the other axes.

    Raises:
        TypeError: An argument has an unsupported type or dtype.
        ValueError: An index is out of range, the ranks differ, the shapes do not broadcast,
            `pad_index` does not fit in an int64, or `out` has the wrong shape or device, is
            read-only or overlaps itself.
        numpy.exceptions.AxisError: `axis` is out of range.
        RuntimeError: `out` is passed although a gradient is required, or a CUDA graph is being
            captured and the call has ``check=True`` or indices that come from the host.

    Example:
        >>> import numpy as np
        >>> take_along_axis(np.array([[1, 2, 3], [4, 5, 6]]), [[2, 0], [1, 1]])
        array([[3, 1],
               [5, 5]])
    """
    if unknown:
        refuse_keywords(take_along_axis, unknown)
    if type(axis) is not int:
        axis = checked_integer(axis, "axis")
    if check is not ASSERT and type(check) is not bool:
        check = checked_mode(check)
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
    key = axis, along, checked_int64(pad, "pad_index"), check
    if is_symbolic(pad):
        y: Array = backend_for(x).apply(_TAKES.make(key), x, (indices,), out)
        return y
    return _TAKES.apply(key, x, (indices,), out)


def _take_owned(x: Array, indices: Indices, axis: int, out: Any, pad: Any) -> Array:
    refuse_pad(pad)
    if not indices._suits(x, axis, "x", "indices"):
        return recorded(take, x, indices, axis=axis, out=out)
    key, operands = (axis, False, *indices._reading), (indices._operand(),)
    if is_symbolic(indices._reading.pad):
        y: Array = backend_for(x).apply(_TAKES.make(key), x, operands, out)
        return y
    return _TAKES.apply(key, x, operands, out)


@hides_catch_alls
def transpose(
    x: Array,
    axes: Sequence[int] | None = None,
    *more: Never,
    out: Array | None = None,
    **unknown: Never,
) -> Array:
    """Reorders the axes as `numpy.transpose` does, but moves the data instead of viewing it.

    Args:
        x: A torch, CuPy or NumPy array.
        axes: For each axis of the result, the axis of `x` that it comes from. Negative axes count
            from the end. None reverses the axes.
        out: An array to write the result to. It must have the result's shape, dtype, library and
            device, and it may overlap the input.

    Returns:
        `out` if it was passed, and otherwise a new C-contiguous array.

    Raises:
        TypeError: An argument has an unsupported type or dtype.
        ValueError: `axes` does not name each axis exactly once, or `out` has the wrong shape or
            device, is read-only or overlaps itself.
        numpy.exceptions.AxisError: One of `axes` is out of range.
        RuntimeError: `out` is passed although a gradient is required.

    Example:
        >>> import numpy as np
        >>> y = transpose(np.zeros((2, 3, 4)), (0, 2, 1))
        >>> y.shape, y.flags.c_contiguous
        ((2, 4, 3), True)
    """
    if unknown:
        refuse_keywords(transpose, unknown)
    if more:
        raise TypeError(
            "transpose takes the new order of all axes as one tuple. For torch's "
            "x.transpose(0, 1) of a matrix, or x.permute(1, 0), write cuperm.transpose(x, (1, 0))"
        )
    if axes is None:
        if (rank := _rank(x)) is None:
            return recorded(transpose, x, out=out)
        order = tuple(range(rank - 1, -1, -1))
    elif isinstance(axes, _SEQUENCES):
        order = tuple([a if type(a) is int else checked_integer(a, "an axis") for a in axes])
    else:
        raise TypeError(f"axes is {axes!r:.60}; it must be a tuple or list of axes, or None")
    return _TRANSPOSES.apply(order, x, (), out)


def copy(x: Array, *, out: Array | None = None) -> Array:
    """Copies an array of any layout into C order, or into the layout of `out`.

    Args:
        x: A torch, CuPy or NumPy array, with any strides.
        out: An array to write the result to. It must have the result's shape, dtype, library and
            device, and it may overlap the input.

    Returns:
        `out` if it was passed, and otherwise a new C-contiguous array.

    Raises:
        TypeError: An argument has an unsupported type or dtype.
        ValueError: `out` has the wrong shape or device, is read-only or overlaps itself.
        RuntimeError: `out` is passed although a gradient is required.

    Example:
        >>> import numpy as np
        >>> copy(np.eye(3)[::-1].T).flags.c_contiguous
        True
    """
    if (rank := _rank(x)) is None:
        return recorded(copy, x, out=out)
    return _TRANSPOSES.apply(tuple(range(rank)), x, (), out)


def add(a: Array, b: Array, *, out: Array | None = None) -> Array:
    """Computes ``a + b`` in one pass, even if the two arrays have different layouts.

    Args:
        a: A torch, CuPy or NumPy array of float16, bfloat16, float32, float64 or an integer type.
        b: An array with the same shape, dtype, library and device as `a`. There is no broadcasting.
        out: An array to write the result to. It must have the result's shape, dtype, library and
            device, and it may overlap the inputs.

    Returns:
        `out` if it was passed, and otherwise a new C-contiguous array.

    Raises:
        TypeError: An argument has an unsupported type or dtype, or the dtypes or libraries differ.
        ValueError: The shapes or devices differ, or `out` is read-only or overlaps itself.
        RuntimeError: `out` is passed although a gradient is required.

    Example:
        >>> import numpy as np
        >>> a = np.array([[1, 2], [3, 4]])
        >>> add(a, a.T)
        array([[2, 5],
               [5, 8]])
    """
    return _ADDS.apply(None, a, (b,), out)
