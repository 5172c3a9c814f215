"""The cases of `cuperm check`: every kernel, across word sizes, layouts and edges."""

from collections.abc import Iterator
from dataclasses import replace
from math import isqrt, prod
from typing import Any

import numpy as np

from cuperm._commands.check.case import Case
from cuperm._commands.check.chain_case import chain_cases
from cuperm._commands.check.given_cases import given_cases


def quick_cases(fill_bytes: int = 2_000_000) -> Iterator[Case]:
    """`fill_bytes` is the size from which an array counts as large on the GPU in hand."""
    yield from _permutations(fill_bytes)
    yield from _long_rows(fill_bytes)
    yield from _transpositions(fill_bytes // 4)
    yield from _maps(fill_bytes // 2)
    yield from _sums(fill_bytes // 2)
    yield from given_cases(fill_bytes)
    yield from chain_cases(fill_bytes // 2)


def _mapped(row: tuple[int, ...], size: int, take: str, fill_bytes: int, **options: Any) -> Case:
    rows = max(fill_bytes // (prod(row) * size), fill_bytes // 20_000, 3) | 1
    return Case((rows, *row), size, axis=1, take=take, **options)


def _maps(fill_bytes: int) -> Iterator[Case]:
    def both_ways(row: tuple[int, ...], size: int, take: str, **options: Any) -> Iterator[Case]:
        return (
            _mapped(row, size, take, fill_bytes, adjoint=way, **options) for way in (False, True)
        )

    for size in (1, 2, 4, 8, 16):
        # Rows in shared memory
        yield from both_ways((256,), size, "sorted 192")
        yield from both_ways((257,), size, "masked distinct 255", x="offset", out="padded")
        yield _mapped((20, 7), size, "masked random 33", fill_bytes)
        # Whole slices, and the direct gather
        yield from both_ways((9, 515), size, "masked distinct 6")
        yield Case((2, 40), size, take="masked random 48", x="stepped")
        # Rows that are scattered, or read too sparsely to stage
        yield _mapped((700,), size, "masked stretched 301", 3 * fill_bytes, x="stepped")
        yield Case(
            (fill_bytes // 2000 + 3, 16_000 // size),
            size,
            take=f"runs {2001 // size}",
            out="offset",
        )
    for take in ("masked random 1024", "random 1025", "masked random 3"):
        yield _mapped((40,), 2, take, fill_bytes, specialize=True)
    yield _mapped((64,), 4, "masked random 64", fill_bytes, out="x")
    for x in ("transposed", "channels_last"):
        yield from both_ways((40, 5, 8), 2, "distinct 24", x=x)
    # Long rows. Their indices need 32 bits however few they are, and their inverses are sparse.
    for row, take in (((70_001,), "sorted 20001"), ((66_000, 3), "masked runs 40000")):
        for adjoint in (False, True):
            yield Case((max(2, fill_bytes // 40_000), *row), 2, 1, take=take, adjoint=adjoint)
    yield Case((fill_bytes // 330 + 8, 6001), 2, take="masked stretched 1501", x="stepped")
    yield Case((fill_bytes // 9000 + 4, 70_002), 4, take="runs 9000", adjoint=True)
    yield Case((66_000, 8), 4, axis=0, take="distinct 999", adjoint=True)
    yield Case((2, 70_001), 1, take="distinct 9", specialize=True)
    yield Case((2, 40_000), 1, take="masked distinct 39000", specialize=True)
    for shape, take in (((3, 0), "random 5"), ((3, 5), "random 0"), ((3, 1), "random 4")):
        yield Case(shape, 4, take=take)
    yield from (Case((3, 5), 4, take=f"distinct {n}", adjoint=True) for n in (0, 1))


def _sums(fill_bytes: int) -> Iterator[Case]:
    def summed(row: tuple[int, ...], dtype: str, take: str, **options: Any) -> Case:
        size = np.dtype(dtype).itemsize
        return _mapped(row, size, take, fill_bytes, adjoint=True, dtype=dtype, **options)

    for dtype in ("int8", "float16", "float32", "float64", "complex128"):
        # Rows in shared memory, and straight from global memory
        yield summed((100,), dtype, "masked random 257")
        yield summed((5, 3), dtype, "skewed 150", x="offset", out="offset")
        yield summed((4, 256), dtype, "skewed 80")
        yield summed((30,), dtype, "masked random 70", x="stepped")
    yield summed((1000,), "uint32", "skewed 3000", specialize=True)
    yield summed((64,), "complex64", "random 64", out="x")
    yield summed((40, 5, 8), "float16", "random 50", x="channels_last")
    yield summed((3, 1027), "float16", "random 130")
    yield Case((2, 7), 4, take="skewed 70000", adjoint=True, dtype="float32")
    yield Case((9, 70_000), 4, take="stretched 90000", adjoint=True, dtype="float32")


def _long_rows(fill_bytes: int) -> Iterator[Case]:
    def many(length: int, itemsize: int, **options: Any) -> Case:
        return Case((max(2, 2 * fill_bytes // length), length), itemsize, **options)

    # On a cluster
    yield many(128_256, 2)
    yield many(70_001, 4, x="offset", perm="nearly roll")
    yield many(250_001, 1, out="x")
    yield many(30_000, 8, specialize=True)
    yield many(20_000, 16)
    # In two passes
    yield many(900_000, 2)
    yield many(800_001, 4, out="offset")
    if fill_bytes > 1_000_000:
        yield Case((17, 800_001), 1, x="offset")  # in stacks
        yield Case((2, 3_500_000), 4)  # with tables that stream
    # With structure
    for size in (1, 4):
        yield Case((2, 80_000), size, perm="reverse")
    yield Case((2, 70_001), 2, perm="reverse", x="offset", specialize=True)
    yield Case((2, 70_001), 4, perm="roll")
    yield Case((2, 2**17), 4, perm="bit_reversal", specialize=True)
    yield Case((2, 76_800), 2, perm="blocks", specialize=True)


def _transpositions(fill_bytes: int) -> Iterator[Case]:
    def many(item: tuple[int, ...], itemsize: int, fills: int = 1, **options: Any) -> Case:
        """A batch of items, which by default have their two axes exchanged."""
        batch = max(fills * fill_bytes // (prod(item) * itemsize), 1) + 1
        return replace(Case((batch, *item), itemsize, axes=(0, 2, 1)), **options)

    for size in (1, 2, 4, 8, 16):
        yield many((144, 80), size)
        yield many((67, 131), size, x="offset", out="padded")
    for size in (1, 4):
        yield many((400, 3), size)
        yield many((3, 400), size)
        yield many((30, 20, 3), size, axes=(0, 2, 1, 3))
    # So large that they get the tiles that are tuned for DRAM
    side = 32 * (isqrt(10 * fill_bytes) // 32 + 1)
    for rows, columns in ((side, side), (side + 1, side), (side + 1, side + 1)):
        yield Case((rows, columns), 4, axes=(1, 0))
    yield Case((side * side // 2, 2), 4, axes=(1, 0))
    for size in (1, 2):
        yield many((259, 131), size, x="offset", fills=40)  # ragged rows
        yield many((256, 49), size, fills=40)  # short rows that one load spans
        yield many((259, 128), size, fills=40)  # narrow stores
        # Boxes: with halos, with an axis that both runs need, and with long runs of y
        yield many((1001, 77), size, x="upside_down", out="offset", fills=40)
        yield many((13, 41, 160), size, axes=(0, 3, 2, 1), out="padded", fills=40)
        yield many((29, 7, 19, 9), size, axes=(2, 4, 0, 3, 1), fills=40)
        yield many((3, 2001), size, x="offset", fills=40)
    yield many((9, 40, 11), 2, axes=(0, 2, 1, 3), fills=40)
    yield many((301, 70, 3), 1, axes=(0, 2, 1, 3), fills=40)
    yield Case((side + 1, side + 1), 4, axis=0, x="transposed")
    yield Case((side + 1, side + 1), 4, axis=1, x="transposed")
    yield Case((side // 32 + 1, side, 32), 4, axes=(1, 0, 2))
    yield many((16, 16), 4)
    yield many((3, 3), 4, out="x")
    yield many((2, 2, 16, 32), 2, axes=(0, 3, 1, 4, 2))
    yield many((5, 6, 7, 9), 4, axes=(4, 3, 2, 1, 0))
    yield many((2,) * 12, 8, axes=tuple(range(12, -1, -1)))
    yield many((5, 7, 128), 2, axes=(0, 2, 1, 3))
    yield many((40, 50), 4, x="mirrored", out="upside_down")
    yield many((40, 51), 2, axes=(0, 1, 2), x="offset")
    yield many((40, 51), 2, axes=(0, 1, 2), x="stepped")
    yield Case((10, 36), 4, axes=(1, 0))
    yield Case((0, 36), 4, axes=(1, 0))
    for dtype, size in (("uint8", 1), ("float16", 2), ("float32", 4), ("float64", 8)):
        yield many((144, 80), size, axes=None, add=dtype, z="flipped")
        yield Case((9, 32), size, add=dtype)
    yield many((67, 131), 4, axes=None, add="float32", z="flipped", out="x")
    yield many((48, 80), 4, axes=None, add="int32", x="flipped", z="flipped")
    yield Case((64, 64), 4, add="float32", z="transposed", out="shifted")


def _permutations(fill_bytes: int) -> Iterator[Case]:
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
    yield many((24, 5, 8), 2, x="channels_last", specialize=True)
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
        yield many((24, 5, 8), 2, x="channels_last", module=method)
    for shape in ((0, 8), (6, 0, 6), (4, 0), (5, 1)):
        yield Case(shape, 4)
