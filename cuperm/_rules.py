"""What every array library requires of its arguments, in the same words."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cuperm._planning.layout import Layout, overlaps_itself

ITEM_SIZES = (1, 2, 4, 8, 16)

_NUMBER_TYPES = {
    "float16": "Float16",
    "bfloat16": "BFloat16",
    "float32": "Float32",
    "float64": "Float64",
} | {f"{sign}int{bits}": f"Integer<u{bits}>" for sign in ("", "u") for bits in (8, 16, 32, 64)}


def axis_within(rank: int, axis: int) -> int:
    if not -rank <= axis < rank:
        raise np.exceptions.AxisError(axis, rank)
    return axis % rank


def checked_axis(shape: Sequence[int], axis: int, length: int) -> int:
    """`axis` counted from the front, if a permutation of this length fits it."""
    from_front = axis_within(len(shape), axis)
    if shape[axis] != length:
        raise ValueError(
            f"x has shape {tuple(shape)}, so axis {axis} has length {shape[axis]}; "
            f"the permutation has {length} indices"
        )
    return from_front


def check_numpy_dtype(dtype: np.dtype[Any]) -> None:
    if dtype.hasobject or dtype.itemsize not in ITEM_SIZES:
        raise TypeError(
            f"x has dtype {dtype}; its items must be plain data of 1, 2, 4, 8 or 16 bytes"
        )


def checked_axes(rank: int, axes: Sequence[int]) -> tuple[int, ...]:
    """`axes` counted from the front, if they name each axis once."""
    if len(axes) != rank:
        raise ValueError(f"axes is {tuple(axes)}; x has {rank} axes, and each must be named once")
    from_front = tuple(axis_within(rank, axis) for axis in axes)
    for axis in range(rank):
        if axis not in from_front:
            raise ValueError(f"axes is {tuple(axes)}, which repeats an axis; {axis} is missing")
    return from_front


def transposed_shape(shape: Sequence[int], axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(shape[axis] for axis in checked_axes(len(shape), axes))


def number_type(dtype: object) -> str:
    """The type in kernels/sums.cuh that adds this torch or NumPy dtype."""
    name = str(dtype).removeprefix("torch.")
    if name not in _NUMBER_TYPES:
        raise TypeError(
            f"a has dtype {dtype}; add takes float16, bfloat16, float32, float64 and the integers"
        )
    return _NUMBER_TYPES[name]


def check_operands(a: Any, b: Any, library: type[Any]) -> None:
    _check_like(a, a.shape, b, "b", library)
    number_type(a.dtype)


def check_out(x: Any, shape: Sequence[int], out: Any, library: type[Any]) -> None:
    _check_like(x, shape, out, "out", library)


def _check_like(x: Any, shape: Sequence[int], other: Any, name: str, library: type[Any]) -> None:
    if not isinstance(other, library):
        raise TypeError(
            f"{name} is of type {_type_name(type(other))}; like the input, it must be a "
            f"{_type_name(library)}"
        )
    if other.dtype != x.dtype:
        raise TypeError(f"{name} has dtype {other.dtype}; it must have the input's, {x.dtype}")
    if other.shape != shape:
        raise ValueError(f"{name} has shape {tuple(other.shape)}; it must have {tuple(shape)}")
    if other.device != x.device:
        raise ValueError(
            f"{name} is on {other.device}; it must be on the input's device, {x.device}"
        )


def check_out_layout(layout: Layout) -> None:
    if overlaps_itself(layout):
        raise ValueError(
            f"out has shape {layout.shape} and overlaps itself; "
            "each element needs memory of its own"
        )


def _type_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}".removeprefix("builtins.")
