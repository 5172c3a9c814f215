"""The cases of `cuperm check` whose indices are on the device."""

from collections.abc import Iterator
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from cuperm._commands.check.given_case import GivenCase

ENTRIES = ["int64", "int32", "uint16", "int16", "uint64", "uint32", "int8", "uint8"]


def given_cases(fill_bytes: int) -> Iterator[GivenCase]:
    for case in (*_shared(fill_bytes), *_for_each_row(fill_bytes // 2)):
        yield case
        if (case.check or case.itemsize in (2, 4)) and case.shape[case.axis]:
            yield replace(case, check="assert")
    yield from _sums(fill_bytes // 2)


def _rows(row: tuple[int, ...], size: int, fill_bytes: int) -> int:
    return max(fill_bytes // (prod(row) * size), fill_bytes // 10_000, 3) | 1


def _shared(fill_bytes: int) -> Iterator[GivenCase]:
    def each_way(shape: tuple[int, ...], size: int, axis: int, **how: Any) -> Iterator[GivenCase]:
        for function in ("permute", "inverse"):
            yield GivenCase(shape, size, axis, function=function, given=(shape[axis],), **how)

    def taking(shape: tuple[int, ...], size: int, given: tuple[int, ...], **how: Any) -> GivenCase:
        return GivenCase(shape, size, function="take", given=given, **how)

    for size, entry in zip((1, 2, 4, 8, 16), ENTRIES, strict=False):
        yield from each_way((2, 100), size, 1, entry=entry, z="stepped", check=True)
        yield from each_way((37, 515), size, 0, entry=entry, out="padded")
        yield taking((37, 515), size, (3, 20), axis=0, entry=entry, pad=5, check=True)
        yield taking((fill_bytes // 2000, 1001), size, (1200,), entry=entry)
    for entry in ENTRIES[4:]:
        yield taking((3, 100), 4, (5, 7), entry=entry, z="transposed")
    yield from each_way((fill_bytes // 4000, 2001), 2, 1, out="x", check=True)
    yield from each_way((fill_bytes // 900, 50, 7), 2, 1, x="stepped")
    yield taking((fill_bytes // 2000, 64, 40), 2, (70,), axis=1, x="channels_last", pad=-1)
    yield taking((fill_bytes // 9000 + 4, 9000), 4, (301,))
    yield taking((9, 4), 4, (), axis=0)
    yield taking((3, 0), 4, (5,))
    yield taking((0, 5), 4, (5,), check=True)
    # In slabs, since x exceeds L2
    for extra in (0, 1):
        rows = max(40, fill_bytes // 2000)
        yield taking((rows, 2400 + extra), 4, (2 * rows,), axis=0)
    # Long rows, whose tables are built on the device
    for length, size in ((128_256, 2), (70_001, 4), (250_001, 1), (20_000, 16)):
        yield from each_way((max(2, 3 * fill_bytes // length), length), size, 1, check=size == 2)
    yield GivenCase((2, 70_001), 4, out="x", given=(70_001,), perm="nearly roll")
    if fill_bytes > 1_000_000:
        yield from each_way((16, 800_001), 2, 1, entry="int32")


def _for_each_row(fill_bytes: int) -> Iterator[GivenCase]:
    def each_way(row: tuple[int, ...], size: int, rows: int = 0, **how: Any) -> Iterator[GivenCase]:
        shape, ones = (rows or _rows(row, size, fill_bytes), *row), (1,) * (len(row) - 1)
        for function in ("permute", "inverse"):
            yield GivenCase(shape, size, 1, function=function, given=(*shape[:2], *ones), **how)
        given = (shape[0], 2 * row[0] // 3, *ones)
        yield GivenCase(shape, size, 1, function="take_along_axis", given=given, pad=-1, **how)

    for size in (1, 2, 4, 8, 16):
        yield from each_way((257,), size, x="offset", out="padded", check=size == 4)
    yield from each_way((3001,), 4, entry="int32", z="padded", check=True)
    yield from each_way((3001,), 2, out="x")
    yield from each_way((50, 3), 4, entry="int16")
    yield from each_way((9, 515), 2)
    yield from each_way((40,), 4, x="stepped", z="transposed", check=True)
    # Rows that exceed shared memory
    for length, size in ((70_001, 4), (128_256, 2)):
        yield from each_way((length,), size, max(2, fill_bytes // 25_000), x="offset", check=True)
    along: dict[str, Any] = {"function": "take_along_axis", "axis": 1}
    yield GivenCase(
        (fill_bytes // 25_000 + 2, 100), 4, given=(fill_bytes // 25_000 + 2, 20_000), **along
    )
    yield GivenCase((1, 30, 1, 4), 2, given=(5, 20, 3, 1), **along)
    yield GivenCase((6, 30, 16), 2, given=(6, 20, 16), z="broadcast", check=True, **along)


def _sums(fill_bytes: int) -> Iterator[GivenCase]:
    def summed(
        shape: tuple[int, ...], given: tuple[int, ...], dtype: str = "float32", **how: Any
    ) -> GivenCase:
        how.setdefault("function", "take_along_axis")
        how.setdefault("axis", 1)
        size = np.dtype(dtype).itemsize
        return GivenCase(shape, size, given=given, dtype=dtype, adjoint=True, **how)

    shared: dict[str, Any] = {"function": "take", "axis": 0}
    for dtype in ("float16", "float32", "float64", "complex128"):
        yield summed((20, 128), (7, 30), dtype, take="skewed", pad=3, **shared)
        yield summed((_rows((90,), 4, fill_bytes), 100), (_rows((90,), 4, fill_bytes), 90), dtype)
    # Sorted by several blocks, and with three levels of partial sums
    yield summed((300, 2), (40_000,), take="skewed", entry="int32", **shared)
    yield summed((70_000,), (33_000,), take="skewed", **shared)
    yield summed((2, 50), (2, 9000), take="stretched")
    yield summed((3, 900), (3, 3000), take="skewed", entry="uint16")
    yield summed((9, 14, 64), (9, 5, 1), "float16", x="offset")
    yield summed((9, 5000), (9, 1))
    # Rows that share their indices, in shared memory
    yield summed((fill_bytes // 100, 40), (70,), function="take")
    for dtype, row in (("float16", (301,)), ("float32", (50, 3)), ("complex128", (90,))):
        for count, take in ((61, "random"), (1100, "skewed")):
            how: dict[str, Any] = {"function": "take", "take": take, "x": "offset", "pad": 3}
            yield summed((fill_bytes // 700 + 9, *row), (count,), dtype, **how)
    yield summed((1, 30, 1, 4), (5, 20, 3, 1), z="transposed")
    yield summed((6, 30, 16), (6, 20, 16), z="broadcast", x="broadcast")
    yield summed((4, 5), (4, 0))
    yield summed((9, 4), (), **shared)
