"""What every array library requires of its arguments, in the same words."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cuperm._layout import Layout, overlaps_itself
from cuperm._ops.extents import must_be_alike, must_equal
from cuperm._ops.op import Op, Operands

ITEM_SIZES = (1, 2, 4, 8, 16)

_FOR_OTHER_INDICES = "To drop or repeat elements, use take or an IndexMap"


def axis_within(rank: int, axis: int) -> int:
    if not -rank <= axis < rank:
        raise np.exceptions.AxisError(axis, rank)
    return axis % rank


def check_axis(
    shape: Sequence[int], axis: int, length: int, why: str = "", name: str = "x"
) -> None:
    """`why` has a field for the length, which Dynamo cannot format while it is symbolic."""
    if not must_equal(shape[axis_within(len(shape), axis)], length):
        raise ValueError(
            f"{name} has shape {tuple(shape)}, so axis {axis} has length {shape[axis]}; "
            + (why.format(length) or f"the permutation has {length} indices. {_FOR_OTHER_INDICES}")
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


def check_numpy_dtype(dtype: np.dtype[Any], name: str = "x") -> None:
    if dtype.hasobject or dtype.itemsize not in ITEM_SIZES:
        raise TypeError(
            f"{name} has dtype {dtype}; its items must be plain data of 1, 2, 4, 8 or 16 bytes"
        )


def check_library(library: type[Any], op: Op, operands: Operands, out: object) -> None:
    pairs = zip(op.operands, operands, strict=True)
    arrays = [(operand.argument, array) for operand, array in pairs if not operand.is_indices]
    for name, other in arrays if out is None else [*arrays, (op.output_name, out)]:
        if not isinstance(other, library):
            raise TypeError(
                f"{name} is of type {_type_name(type(other))}; like the input, it must be a "
                f"{_type_name(library)}"
            )


def check_like(x: Any, shape: tuple[int, ...], other: Any, name: str) -> None:
    if other.dtype != x.dtype:
        raise TypeError(f"{name} has dtype {other.dtype}; it must have the input's, {x.dtype}")
    if not must_be_alike(other.shape, shape):
        raise ValueError(f"{name} has shape {tuple(other.shape)}; it must have {shape}")
    check_device(x, other, name)


def check_device(x: Any, other: Any, name: str) -> None:
    if other.device != x.device:
        raise ValueError(f"{name} is on device {other.device}; the input is on device {x.device}")


def are_indices_for(x: Any, indices: Any) -> bool:
    """Whether a kernel can read the indices directly: they are integers on x's device."""
    name = str(indices.dtype).removeprefix("torch.").removeprefix("u")
    return name in ("int8", "int16", "int32", "int64") and indices.device == x.device


def refuse_upload(is_capturing: bool) -> None:
    if is_capturing:
        raise RuntimeError(
            "indices that are not on x's device cannot be captured in a CUDA graph; put them there "
            'and pass check="assert" or check=False, or make a cuperm.Permutation of them and call '
            "it once before the capture"
        )


def check_out_layout(layout: Layout, name: str) -> None:
    if overlaps_itself(layout):
        raise ValueError(
            f"{name} has shape {layout.shape} and overlaps itself; "
            "each element needs memory of its own"
        )


def _type_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}".removeprefix("builtins.")
