"""What every array library requires of `x`, `axis` and `out`, in the same words."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cuperm._planning.layout import Layout, overlaps_itself

ITEM_SIZES = (1, 2, 4, 8, 16)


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


def check_out(x: Any, out: Any, library: type[Any]) -> None:
    if not isinstance(out, library):
        raise TypeError(
            f"out is of type {_type_name(type(out))}; like x, it must be a {_type_name(library)}"
        )
    if out.dtype != x.dtype:
        raise TypeError(f"out has dtype {out.dtype}; it must have x's, {x.dtype}")
    if out.shape != x.shape:
        raise ValueError(f"out has shape {tuple(out.shape)}; it must have {tuple(x.shape)}")
    if out.device != x.device:
        raise ValueError(f"out is on {out.device}; it must be on x's device, {x.device}")


def check_out_layout(layout: Layout) -> None:
    if overlaps_itself(layout):
        raise ValueError(
            f"out has shape {layout.shape} and strides of {layout.strides} bytes, so it overlaps "
            "itself; each element needs memory of its own"
        )


def _type_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}".removeprefix("builtins.")
