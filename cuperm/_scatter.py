"""The public functions that write by index."""

from typing import Any, Never

import numpy as np

from cuperm._arguments import (
    ASSERT,
    Check,
    axis_length,
    checked_int64,
    checked_mode,
    checked_size,
    is_proxy,
    is_symbolic,
    recorded,
)
from cuperm._backends import Array, Ops, backend_for
from cuperm._dynamo import is_compiling
from cuperm._indices.validation import checked_integer
from cuperm._ops.extents import is_known, must_equal
from cuperm._ops.op import Op, Operands, Reading
from cuperm._ops.scatter import Scatter, ScatterInto
from cuperm._owned_indices import Indices, refuse_pad
from cuperm._task import Reduce
from cuperm._torch_spellings import hides_catch_alls, refuse_keywords

_SEQUENCES = (list, tuple, range)


def _made(key: tuple[Any, ...]) -> Op:
    updates, axis, along, readings, is_weighted, reduce, size = key
    kind, extras = ScatterInto if updates else Scatter, ("weights",) if is_weighted else ()
    return kind(axis, along, tuple([Reading(*each) for each in readings]), extras, reduce, size)


_SCATTERS = Ops(_made)


@hides_catch_alls
def scatter(
    values: Array,
    indices: Any,
    axis: int | None = None,
    *,
    size: int | None = None,
    into: Array | None = None,
    reduce: Reduce = "sum",
    weights: Array | None = None,
    source: Any = None,
    out: Array | None = None,
    pad_index: int | None = None,
    check: Check = True,
    **unknown: Never,
) -> Array:
    """Reduces elements into the positions that the indices name along one axis.

    With ``reduce="sum"`` it is the adjoint of `take`. It uses no floating-point atomics, so every
    result and gradient has the same bits on every run.

    Args:
        values: A torch, CuPy or NumPy array. Without `source`, it has the shape that a take from
            the result would have.
        indices: Integers of any shape, as an array, as nested lists or as an `Indices`. Negative
            indices count from the end.
        axis: The axis of the result that the indices index. It may be None only if the result is
            1-D.
        size: The result's length along `axis`. A position that receives nothing is zero. It may be
            left out only if `into` is passed or `indices` is an `Indices`.
        into: An array to update in place. Its own values take part in a sum, maximum or minimum,
            and positions that receive nothing are not touched. It may overlap the inputs.
        reduce: "sum", "mean", "max", "min" or "last". In a maximum or minimum a NaN wins, +0.0 is
            above -0.0, and tied terms share the gradient equally. With "last", the last occurrence
            in `indices` wins, and any dtype is accepted.
        weights: One factor for each index, with the dtype of `values` or float32. It needs "sum" or
            "mean", and `values` must then be real floats.
        source: Indices with the shape of `indices`. The terms are then
            ``take(values, source, axis)``, which is never stored.
        out: An array to write the result to. It must have the result's shape, dtype, library and
            device, and it may overlap the inputs.
        pad_index: An index value whose term is skipped. It applies to whichever of `indices` and
            `source` is not an `Indices`, and so does `check`.
        check: How to handle an index that is out of range. True waits for the GPU and raises
            ValueError, and leaves `into` and `out` untouched. "assert" does not wait, and fails a
            device-side assertion; if the indices are on the host or the call does not run on a GPU,
            it raises ValueError instead. False skips that term.

    Returns:
        `into` or `out` if one was passed, and otherwise a new C-contiguous array.

    Raises:
        TypeError: An argument has an unsupported type or dtype, `size` is missing, or `pad_index`
            is passed although there are no plain indices.
        ValueError: An index is out of range, shapes or sizes disagree, `reduce` is unknown or does
            not go with `weights` or `into`, both `into` and `out` are passed, or either has the
            wrong shape or device, is read-only or overlaps itself.
        numpy.exceptions.AxisError: `axis` is out of range.
        RuntimeError: `out` is passed although a gradient is required, `into` is a leaf that
            requires grad, or a CUDA graph is being captured and the call has ``check=True`` or
            indices that come from the host.

    Example:
        >>> import numpy as np
        >>> scatter(np.array([1, 2, 3]), [2, 0, 2], size=4)
        array([2, 0, 4, 0])
        >>> scatter(np.array([1.0, 2.0]), [0, 0, 1], size=2, source=[0, 1, 1], reduce="mean")
        array([1.5, 2. ])
        >>> scatter(np.array([1, 2, 3]), [2, 0, 2], into=np.full(4, 9), reduce="last")
        array([2, 9, 3, 9])
    """
    if unknown:
        refuse_keywords(scatter, unknown)
    return _scatter(
        False, values, indices, axis, size, into, reduce, weights, source, out, pad_index, check
    )


@hides_catch_alls
def scatter_along_axis(
    values: Array,
    indices: Any,
    axis: int = -1,
    *,
    size: int | None = None,
    into: Array | None = None,
    reduce: Reduce = "sum",
    out: Array | None = None,
    pad_index: int | None = None,
    check: Check = True,
    **unknown: Never,
) -> Array:
    """Reduces elements by separate indices for each row.

    With ``reduce="sum"`` it is the adjoint of `take_along_axis`. The reductions are those of
    `scatter`.

    Args:
        values: A torch, CuPy or NumPy array. The result has its shape on all axes except `axis`.
        indices: Integers with the rank of `values`, which broadcast to it. Negative indices count
            from the end.
        axis: The axis that the indices index.
        size: The result's length along `axis`. A position that receives nothing is zero. It may be
            left out only if `into` is passed.
        into: An array to update in place. Its own values take part in a sum, maximum or minimum,
            and positions that receive nothing are not touched. It may overlap the inputs.
        reduce: "sum", "mean", "max", "min" or "last".
        out: An array to write the result to. It must have the result's shape, dtype, library and
            device, and it may overlap the inputs.
        pad_index: An index value whose element is skipped.
        check: How to handle an index that is out of range. True waits for the GPU and raises
            ValueError, and leaves `into` and `out` untouched. "assert" does not wait, and fails a
            device-side assertion; if the indices are on the host or the call does not run on a GPU,
            it raises ValueError instead. False skips that element.

    Returns:
        `into` or `out` if one was passed, and otherwise a new C-contiguous array.

    Raises:
        TypeError: An argument has an unsupported type or dtype, `indices` is an `Indices`, or
            `size` is missing.
        ValueError: An index is out of range, shapes or sizes disagree, `reduce` is unknown or does
            not go with `into`, both `into` and `out` are passed, or either has the wrong shape or
            device, is read-only or overlaps itself.
        numpy.exceptions.AxisError: `axis` is out of range.
        RuntimeError: `out` is passed although a gradient is required, `into` is a leaf that
            requires grad, or a CUDA graph is being captured and the call has ``check=True`` or
            indices that come from the host.

    Example:
        >>> import numpy as np
        >>> scatter_along_axis(np.array([[1, 2], [3, 4]]), [[2, 0], [1, 1]], size=3)
        array([[2, 0, 1],
               [0, 7, 0]])
    """
    if unknown:
        refuse_keywords(scatter_along_axis, unknown)
    if type(indices) is Indices:
        raise TypeError("indices is an Indices, which scatter_along_axis does not take")
    if type(axis) is not int:
        axis = checked_integer(axis, "axis")
    shape = _shape(indices)
    if shape is None or (-len(shape) <= axis < len(shape) and is_known(shape[axis] == 1)):
        if (count := axis_length(values, axis, "values")) is None or is_proxy(indices):
            options = dict(size=size, into=into, reduce=reduce, out=out, pad_index=pad_index)
            return recorded(scatter_along_axis, values, indices, axis=axis, check=check, **options)
        if shape and len(shape) == values.ndim:  # type: ignore[attr-defined]
            indices = _stretched(indices, axis % len(shape), count)
    return _scatter(
        True, values, indices, axis, size, into, reduce, None, None, out, pad_index, check
    )


def _shape(indices: Any) -> tuple[int, ...] | None:
    """Nested lists are judged by their first row. A torch.fx proxy shows no shape."""
    if isinstance(indices, _SEQUENCES):
        return (len(indices), *(_shape(indices[0]) or ())) if indices else (0,)
    shape = None if type(indices) is int else getattr(indices, "shape", None)
    return shape if isinstance(shape, tuple) else None


def _stretched(indices: Any, axis: int, count: int) -> Any:
    """Broadcasts an extent of 1 along `axis`. The operation itself broadcasts the other axes."""
    if isinstance(indices, _SEQUENCES) and axis:
        return [_stretched(row, axis - 1, count) for row in indices]
    if len(found := _shape(indices) or ()) <= axis:  # a ragged list, which is refused later
        return indices
    shape = (*found[:axis], count, *found[axis + 1 :])
    if isinstance(indices, _SEQUENCES):
        return list(indices) * count if count else np.empty(shape, int)
    if isinstance(indices, np.ndarray):  # `broadcast_to` would drop a mask
        return indices.repeat(count, axis)
    return indices.expand(shape) if hasattr(indices, "expand") else np.broadcast_to(indices, shape)


def _scatter(
    along: bool,
    values: Array,
    indices: Any,
    axis: int | None,
    size: Any,
    into: Any,
    reduce: Reduce,
    weights: Any,
    source: Any,
    out: Any,
    pad: Any,
    check: Check,
) -> Array:
    if type(axis) is not int and axis is not None:
        axis = checked_integer(axis, "axis")
    if check is not ASSERT and type(check) is not bool:
        check = checked_mode(check)
    if type(reduce) is not str:
        reduce = _checked_name(reduce)
    if into is not None and out is not None:
        raise ValueError("into and out are both passed; into is updated, and out is overwritten")
    if size is None and into is not None and type(indices) is not Indices:
        length = axis_length(into, axis, "into")
    else:
        length = _length(indices, axis, size, into)
    if length is None or (
        type(source) is Indices and not source._suits(values, axis, "values", "source")
    ):
        options = dict(axis=axis, size=size, into=into, reduce=reduce, out=out)
        options |= dict(pad_index=pad, check=check)
        if along:
            return recorded(scatter_along_axis, values, indices, **options)
        return recorded(scatter, values, indices, weights=weights, source=source, **options)

    plain = (None if pad is None else checked_int64(pad, "pad_index"), check)
    readings: tuple[tuple[Any, ...], ...] = (plain,)
    operands: Operands = (indices,)
    if type(indices) is Indices:
        readings, operands = (indices._reading,), (indices._operand(),)
        if source is None or type(source) is Indices:
            refuse_pad(pad)
    if type(source) is Indices:
        readings, operands = (*readings, source._reading), (*operands, source._operand())
    elif source is not None:
        readings, operands = (*readings, plain), (*operands, source)
    if weights is not None:
        operands = (*operands, weights)
    key = into is not None, axis, along, readings, weights is not None, reduce, length
    out = out if into is None else into
    if type(length) is int and readings[0][0] is None and readings[-1][0] is None:
        return _SCATTERS.apply(key, values, operands, out)
    if any(map(is_symbolic, (length, readings[0][0], readings[-1][0]))):
        y: Array = backend_for(values).apply(_made(key), values, operands, out)
        return y
    return _SCATTERS.apply(key, values, operands, out)


def _checked_name(reduce: object) -> Any:
    if not isinstance(reduce, str):
        raise TypeError(f'reduce is {reduce!r:.60}; it must be a string, such as "sum"')
    return str.__str__(reduce)


def _length(indices: Any, axis: int | None, size: Any, into: Any) -> Any:
    """Returns the result's length along the axis, or None under `torch.fx.symbolic_trace`."""
    if size is not None and not (type(size) is int and not is_compiling() and 0 <= size < 2**63):
        if is_proxy(size):
            return None
        size = checked_size(size)
    if type(indices) is Indices:
        if indices._is_proxy:
            return None
        if size is not None and not must_equal(size, indices._size):
            raise ValueError(f"size is {size}, but indices is an Indices of size {indices._size}")
        size = indices._size
    if into is None:
        if size is None:
            raise TypeError(
                "size is missing; pass it, into or an Indices, since finding it from the indices "
                "would wait for the GPU"
            )
        return size
    length = axis_length(into, axis, "into")
    if length is None:
        return None
    if not must_equal(size, length):
        given = "indices is an Indices of size" if type(indices) is Indices else "size is"
        raise ValueError(f"{given} {size}, but axis {axis or 0} of into has length {length}")
    return size
