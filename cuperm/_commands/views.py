"""Named ways for an array to lie in a buffer, for the checks and the benchmark."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuperm._layout import Layout


@dataclass(frozen=True)
class View:
    """All in elements."""

    strides: tuple[int, ...]
    offset: int
    buffer_size: int


@dataclass(frozen=True)
class Placed:
    """An array in an arena."""

    layout: Layout
    offset: int  # of its first element, in bytes

    def within(self, arena: NDArray[np.uint8]) -> NDArray[Any]:
        shape, strides = self.layout.shape, self.layout.strides
        return np.ndarray(shape, f"V{self.layout.itemsize}", arena, self.offset, strides)


def view(name: str, shape: Sequence[int]) -> View:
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
            return replace(_stored([*outer, 3 * last], axes), offset=last)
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
