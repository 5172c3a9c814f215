"""Where a case's arrays lie in memory.

A checked call has all its arrays in one arena of random bytes, with guards between them. Comparing
the whole arena afterwards reveals a wrong result, a missed element and a stray write alike.
"""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from cuperm._layout import VECTOR_BYTES, Layout
from cuperm._planning.hardware import round_up

GUARD_BYTES = 64

Shape = tuple[int, ...]
Dtype = str | int  # the name of a dtype, or the size in bytes of words that have none


def itemsize_of(dtype: Dtype) -> int:
    return dtype if isinstance(dtype, int) else int(getattr(torch, dtype).itemsize)


def with_extent(shape: Shape, axis: int, extent: int) -> Shape:
    return tuple(extent if at == axis % len(shape) else n for at, n in enumerate(shape))


class View(NamedTuple):
    """How an array lies in a buffer of its own, counted in elements."""

    strides: tuple[int, ...]
    offset: int
    buffer_size: int


class Placed(NamedTuple):
    """An array in an arena. Offsets count bytes."""

    layout: Layout
    dtype: Dtype
    offset: int  # of the first element
    end: int  # of the guard that follows the array

    def within(self, memory: NDArray[np.uint8]) -> NDArray[Any]:
        """Returns the array's elements as opaque words."""
        shape, strides = self.layout.shape, self.layout.strides
        return np.ndarray(shape, f"V{self.layout.itemsize}", memory, self.offset, strides)


class Arena(NamedTuple):
    inputs: tuple[Placed, ...]  # x, and then the operands
    y: Placed
    size: int

    def mismatch(self, got: NDArray[np.uint8], wanted: NDArray[np.uint8]) -> str | None:
        """Describes the first difference between two states of the arena, if there is one."""
        if np.array_equal(got, wanted):
            return None
        byte = int((got != wanted).argmax())
        outside = f"a byte {byte - self.y.offset} from y, outside it,"
        wrong_element = first_difference(self.y.within(got), self.y.within(wanted))
        return wrong_element or f"{outside} is {got[byte]}, not {wanted[byte]}"


def first_difference(got: NDArray[Any], wanted: NDArray[Any]) -> str | None:
    """Describes the first element in which two results, given as opaque words, differ."""
    if not (differs := got != wanted).any():
        return None
    position = np.unravel_index(differs.argmax(), differs.shape)
    bits, right = (bytes(y[position])[::-1].hex() for y in (got, wanted))
    return f"y{[int(i) for i in position]} is 0x{bits}, not 0x{right}"


def place(shape: Shape, dtype: Dtype, view: str, start: int) -> Placed:
    """Lays out an array whose buffer begins `start` bytes into an arena."""
    lying, itemsize = view_of(view, shape), itemsize_of(dtype)
    offset = start + lying.offset * itemsize
    strides = tuple(stride * itemsize for stride in lying.strides)
    end = round_up(start + lying.buffer_size * itemsize, VECTOR_BYTES) + GUARD_BYTES
    return Placed(Layout(shape, strides, itemsize, offset % VECTOR_BYTES), dtype, offset, end)


def view_of(name: str, shape: Sequence[int]) -> View:
    axes = list(range(len(shape)))
    dense = _stored(shape, axes)
    if not shape:
        return dense
    *outer, last = shape
    match name:
        case "dense":
            return dense
        case "offset":  # one element into its buffer
            return View(dense.strides, 1, dense.buffer_size + 1)
        case "columns":  # the middle third of rows three times as wide
            return _stored([*outer, 3 * last], axes)._replace(offset=last)
        case "padded":  # rows one element longer
            return _stored([*outer, last + 1], axes)
        case "stepped":  # every other element
            return View(tuple(2 * s for s in dense.strides), 0, 2 * dense.buffer_size)
        case "swap01" | "transposed":
            return _stored(shape, [*axes[:2][::-1], *axes[2:]])
        case "flipped":  # the last two axes exchanged
            return _stored(shape, [*axes[:-2], *axes[-2:][::-1]])
        case "reversed":  # Fortran's order
            return _stored(shape, axes[::-1])
        case "channels_last":
            return _stored(shape, [0, *axes[2:], *axes[1:2]])
        case "broadcast":  # along the first axis
            return View((0, *dense.strides[1:]), 0, dense.buffer_size)
        case "upside_down" | "mirrored":  # x[::-1] and x[..., ::-1]
            flipped = 0 if name == "upside_down" else -1
            strides = list(dense.strides)
            strides[flipped] *= -1
            offset = max(0, shape[flipped] - 1) * dense.strides[flipped]
            return View(tuple(strides), offset, dense.buffer_size)
    raise ValueError(f"no view is called {name!r}")


def _stored(shape: Sequence[int], slowest_first: list[int]) -> View:
    strides = [
        prod(shape[inner] for inner in slowest_first[slowest_first.index(axis) + 1 :])
        for axis in range(len(shape))
    ]
    return View(tuple(strides), 0, prod(shape))
