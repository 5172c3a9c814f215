"""The cases of `cuperm check`: every kernel, across word sizes, layouts and edges.

A case's arrays lie in one arena of random bytes with guards between them. Comparing the whole
arena afterwards shows a wrong result, a missed element and a stray write alike.
"""

import random
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from cuperm._commands.views import view
from cuperm._gpu import buffers, source
from cuperm._order import Order
from cuperm._planning.choose import route
from cuperm._planning.layout import SLOT, Layout
from cuperm._planning.plan import Gpu, Plan, round_up

GUARD_BYTES = 64

# Repeats are weights.
_WRITABLE_VIEWS = [
    *["dense"] * 4,
    *["offset", "columns", "padded", "swap01"] * 2,
    *["stepped", "reversed", "channels_last", "upside_down", "mirrored"],
]
_EXTENTS = [1, 2, 3, 4, 5, 7, 8, 15, 16, 17, 31, 33, 46, 64, 100, 129, 255, 256, 257, 1001, 2051]


@dataclass(frozen=True)
class Placed:
    """An array in an arena."""

    layout: Layout
    offset: int  # of its first element, in bytes

    def within(self, arena: NDArray[np.uint8]) -> NDArray[Any]:
        shape, strides = self.layout.shape, self.layout.strides
        return np.ndarray(shape, f"V{self.layout.itemsize}", arena, self.offset, strides)


@dataclass(frozen=True)
class Case:
    shape: tuple[int, ...]
    itemsize: int
    axis: int = -1
    x: str = "dense"  # a view's name
    out: str | None = None  # a view's name, "x" for in place, or "shifted" by one element over x
    specialize: bool = False
    module: Literal["forward", "inverse", None] = None  # a method of Permute to call instead

    def __str__(self) -> str:
        out = f", out {self.out}" if self.out else ""
        order = "compiled in" if self.specialize else "a table"
        order = f"Permute.{self.module}" if self.module else order
        return f"{self.shape} of {self.itemsize} B, axis {self.axis}, x {self.x}{out}, {order}"

    def indices(self) -> NDArray[np.int64]:
        return self._random().permutation(self.shape[self.axis])

    def buffer(self) -> NDArray[np.int64]:
        """What a Permute must hold for `module` to apply `indices`."""
        return np.argsort(self.indices()) if self.module == "inverse" else self.indices()

    def launches(self, gpu: Gpu) -> list[tuple[Plan, source.OrderType]]:
        """What the call would run on such a GPU."""
        x, y, _ = self.arrays()
        axis = self.axis % len(self.shape)
        if not x.layout.nbytes:
            return []
        if self.module:
            return buffers.steps(x.layout, axis, self.module == "inverse", gpu)
        plans = route(x.layout, y.layout, axis, gpu, y.offset - x.offset)
        first = plans.permute, Order(self.indices(), self.specialize).kernel_type
        return [first, (plans.copy_back, source.IDENTITY)] if plans.copy_back else [first]

    def arrays(self) -> tuple[Placed, Placed, int]:
        """x, the output, and the arena's size."""
        x, end = self._place(self.x, GUARD_BYTES)
        if self.out == "x":
            return x, x, end
        if self.out == "shifted":
            return x, *self._place(self.x, GUARD_BYTES + self.itemsize)
        return x, *self._place(self.out or "dense", end)

    def arenas(self) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
        """The arena before the call, and as it must be after it."""
        x, y, size = self.arrays()
        before = np.frombuffer(self._random().bytes(size), np.uint8).copy()
        after = before.copy()
        y.within(after)[...] = x.within(before).take(self.indices(), self.axis)
        return before, after

    def mismatch(self, got: NDArray[np.uint8], wanted: NDArray[np.uint8]) -> str | None:
        """The first difference between two arenas, in words."""
        if np.array_equal(got, wanted):
            return None
        y = self.arrays()[1]
        if len(wrong := np.argwhere(y.within(got) != y.within(wanted))):
            at = tuple(wrong[0].tolist())
            bits, right = (bytes(y.within(arena)[at])[::-1].hex() for arena in (got, wanted))
            return f"y{list(at)} is 0x{bits}, not 0x{right}"
        byte = int((got != wanted).argmax())
        return f"a byte {byte - y.offset} from y, outside it, is {got[byte]}, not {wanted[byte]}"

    def _random(self) -> np.random.Generator:
        return np.random.default_rng(zlib.crc32(str(self).encode()))

    def _place(self, name: str, start: int) -> tuple[Placed, int]:
        lying = view(name, self.shape)
        offset = start + lying.offset * self.itemsize
        strides = tuple(stride * self.itemsize for stride in lying.strides)
        end = round_up(start + lying.buffer_size * self.itemsize, SLOT) + GUARD_BYTES
        return Placed(Layout(self.shape, strides, self.itemsize, offset % SLOT), offset), end


def quick_cases(fill_bytes: int = 2_000_000) -> Iterator[Case]:
    """`fill_bytes` is the size from which an array counts as many rows on the GPU in hand."""

    def many(row: tuple[int, ...], itemsize: int, **options: Any) -> Case:
        rows = max(fill_bytes // (prod(row) * itemsize), fill_bytes // 10_000, 3) | 1
        return Case((rows, *row), itemsize, axis=1, **options)

    for size in (1, 2, 4, 8, 16):
        # Rows in shared memory
        for length in (3, 36, 256, 1001, 4096):
            yield many((length,), size)
        yield many((256,), size, x="offset", out="offset")
        yield many((46,), size, x="padded", out="columns")
        yield many((257,), size, x="columns", out="x")
        yield many((20, 7), size)
        # Whole slices
        yield Case((37, 512), size, axis=0)
        yield Case((37, 515), size, axis=0, x="offset", out="padded")
        # The direct gather
        yield Case((2, 256), size)
        yield Case((3, 255), size, x="stepped")
    yield Case((10, 36), 4, specialize=True)
    for length in (2, 255, 1024, 1025):
        yield many((length,), 2, specialize=True)
    yield Case((2, 65536), 1, out="x", specialize=True)
    yield Case((2, 65537), 2, out="x", specialize=True)
    yield Case((2, 300_000), 4)
    for length in (14336, 14337):  # blocks that share a row
        yield Case((max(2, fill_bytes // 60_000), length), 2, specialize=True)
    yield Case((3, 50, 96), 2, axis=1, specialize=True)
    yield Case((3, 5, 2), 8, axis=1)
    yield many((3, 3), 1)
    yield many((464, 49), 2)
    yield Case((max(3, fill_bytes // 20_000), 21, 256), 4, x="swap01")
    yield Case((4, 24, 5, 7), 2, axis=1, x="channels_last")
    for name in ("transposed", "broadcast", "upside_down", "mirrored"):
        yield many((64,), 4, x=name)
    for name in ("transposed", "upside_down", "shifted"):
        yield many((64,), 4, out=name)
    yield Case((37, 512), 4, axis=0, out="x")
    for method in ("forward", "inverse"):
        yield many((1001,), 2, module=method)
        yield Case((37, 515), 2, axis=0, module=method)
        yield Case((2, 256), 2, module=method)
        yield Case((1, 65537), 2, module=method)
    for shape in ((0, 8), (6, 0, 6), (4, 0), (5, 1)):
        yield Case(shape, 4)


def random_cases(count: int, seed: int, max_bytes: int) -> Iterator[Case]:
    draw = random.Random(seed)
    while count:
        shape = tuple(draw.choices(_EXTENTS, k=draw.choice([1, 2, 2, 2, 3, 3, 4, 5])))
        itemsize = draw.choice([1, 2, 4, 8, 16])
        if prod(shape) * itemsize > max_bytes:
            continue
        x = draw.choice([*_WRITABLE_VIEWS, "broadcast"])
        aliases = [] if x == "broadcast" else ["x", "x", "x", "shifted"]
        out = draw.choice([*[None] * 6, *_WRITABLE_VIEWS, *aliases])
        yield Case(shape, itemsize, draw.choice([-1, draw.randrange(len(shape))]), x, out)
        count -= 1
