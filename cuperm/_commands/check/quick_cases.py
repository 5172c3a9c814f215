"""The cases of `cuperm check`, which reach every kernel across word sizes, layouts and edges."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from math import isqrt, prod
from typing import Any

from cuperm._commands.cases import (
    AddCase,
    Case,
    ChainCase,
    DeviceIndexCase,
    IndexMapCase,
    PermutationCase,
    TransposeCase,
)
from cuperm._commands.cases.arena import Dtype, Shape, itemsize_of
from cuperm._commands.cases.chains import Step
from cuperm._commands.check.quick_scatters import scatter_cases

WORD_SIZES = (1, 2, 4, 8, 16)
INDEX_DTYPES = ["int64", "int32", "uint16", "int16", "uint64", "uint32", "int8", "uint8"]


def quick_cases(fill_bytes: int = 2_000_000) -> Iterator[Case]:
    """Lists the cases. `fill_bytes` is the size from which an array fills the GPU in question."""
    yield from _permutations(fill_bytes)
    yield from _long_rows(fill_bytes)
    yield from _transpositions(fill_bytes // 4)
    yield from _maps(fill_bytes // 2)
    yield from _map_sums(fill_bytes // 2)
    yield from device_index_cases(fill_bytes)
    yield from scatter_cases(fill_bytes // 2)
    yield from chain_cases(fill_bytes // 2)


def _filling(row: Shape, dtype: Dtype, fill_bytes: int, bytes_a_row: int = 10_000) -> Shape:
    """Stacks an odd number of rows, of which none counts as more than `bytes_a_row`."""
    return max(fill_bytes // min(prod(row) * itemsize_of(dtype), bytes_a_row), 3) | 1, *row


def _permutations(fill_bytes: int) -> Iterator[Case]:
    def many(row: Shape, size: int, **options: Any) -> Case:
        return PermutationCase(_filling(row, size, fill_bytes), size, axis=1, **options)

    for size in WORD_SIZES:
        # Rows in shared memory
        for length in (3, 36, 256, 1001, 4096):
            yield many((length,), size)
        yield many((256,), size, view="offset", out="offset")
        yield many((46,), size, view="padded", out="columns")
        yield many((257,), size, view="columns", out="x")
        yield many((20, 7), size)
        # Whole slices
        yield PermutationCase((37, 512), size, axis=0)
        yield PermutationCase((37, 515), size, axis=0, view="offset", out="padded")
        # The direct gather
        yield PermutationCase((2, 256), size)
        yield PermutationCase((3, 255), size, view="stepped")
    yield PermutationCase((10, 36), 4, specialize=True)
    for length in (2, 255, 1024, 1025):
        yield many((length,), 2, specialize=True)
    yield PermutationCase((2, 65536), 1, out="x", specialize=True)
    yield PermutationCase((2, 65537), 2, out="x", specialize=True)
    yield PermutationCase((2, 300_000), 4)
    for length in (14336, 14337):  # blocks that share a row
        yield PermutationCase((max(2, fill_bytes // 60_000), length), 2, specialize=True)
    yield PermutationCase((3, 50, 96), 2, axis=1, specialize=True)
    yield PermutationCase((3, 5, 2), 8, axis=1)
    yield many((3, 3), 1)
    yield many((464, 49), 2)
    yield PermutationCase((max(3, fill_bytes // 20_000), 21, 256), 4, view="swap01")
    yield many((24, 5, 8), 2, view="channels_last", specialize=True)
    yield PermutationCase((4, 24, 5, 7), 2, axis=1, view="channels_last")
    for view in ("transposed", "broadcast", "upside_down", "mirrored"):
        yield many((64,), 4, view=view)
    for out in ("transposed", "upside_down", "shifted"):
        yield many((64,), 4, out=out)
    yield PermutationCase((37, 512), 4, axis=0, out="x")
    for method in ("Permute.forward", "Permute.inverse"):
        yield many((1001,), 2, function=method)
        yield PermutationCase((37, 515), 2, axis=0, function=method)
        yield PermutationCase((2, 256), 2, function=method)
        yield PermutationCase((1, 65537), 2, function=method)
        yield many((24, 5, 8), 2, view="channels_last", function=method)
    for shape in ((0, 8), (6, 0, 6), (4, 0), (5, 1)):
        yield PermutationCase(shape, 4)


def _long_rows(fill_bytes: int) -> Iterator[Case]:
    def many(length: int, size: int, **options: Any) -> Case:
        return PermutationCase((max(2, 2 * fill_bytes // length), length), size, **options)

    # On a cluster
    yield many(128_256, 2)
    yield many(70_001, 4, view="offset", indices="nearly roll")
    yield many(250_001, 1, out="x")
    yield many(180_000, 1)
    yield many(30_000, 8, specialize=True)
    yield many(20_000, 16)
    # In two passes
    yield many(900_000, 2)
    yield many(800_001, 4, out="offset")
    if fill_bytes > 1_000_000:
        yield PermutationCase((17, 800_001), 1, view="offset")  # in stacks of rows
        yield PermutationCase((2, 3_500_000), 4)  # with tables that are streamed
    # With structure
    for size in (1, 4):
        yield PermutationCase((2, 80_000), size, indices="reverse")
    yield PermutationCase((2, 70_001), 2, indices="reverse", view="offset", specialize=True)
    yield PermutationCase((2, 70_001), 4, indices="roll")
    yield PermutationCase((2, 2**17), 4, indices="bit_reversal", specialize=True)
    yield PermutationCase((2, 76_800), 2, indices="blocks", specialize=True)


def _transpositions(fill_bytes: int) -> Iterator[Case]:
    def batch(item: Shape, dtype: Dtype, fills: int = 1) -> Shape:
        return max(fills * fill_bytes // (prod(item) * itemsize_of(dtype)), 1) + 1, *item

    def many(item: Shape, size: int, axes: Shape = (0, 2, 1), fills: int = 1, **how: Any) -> Case:
        return TransposeCase(batch(item, size, fills), size, axes, **how)

    for size in WORD_SIZES:
        yield many((144, 80), size)
        yield many((67, 131), size, view="offset", out="padded")
    for size in (1, 4):
        yield many((400, 3), size)
        yield many((3, 400), size)
        yield many((30, 20, 3), size, axes=(0, 2, 1, 3))
    # These are so large that they get the tiles that are tuned for DRAM.
    side = 32 * (isqrt(10 * fill_bytes) // 32 + 1)
    for shape in ((side, side), (side + 1, side), (side + 1, side + 1), (side * side // 2, 2)):
        yield TransposeCase(shape, 4, axes=(1, 0))
    for size in (1, 2):
        yield many((259, 131), size, view="offset", fills=40)  # unaligned rows
        yield many((256, 49), size, fills=40)  # short rows that one load spans
        yield many((259, 128), size, fills=40)  # narrow stores
        # Boxes: with halos, with an axis that both runs need, and with long runs of y
        yield many((1001, 77), size, view="upside_down", out="offset", fills=40)
        yield many((13, 41, 160), size, axes=(0, 3, 2, 1), out="padded", fills=40)
        yield many((29, 7, 19, 9), size, axes=(2, 4, 0, 3, 1), fills=40)
        yield many((3, 2001), size, view="offset", fills=40)
    yield many((9, 40, 11), 2, axes=(0, 2, 1, 3), fills=40)
    yield many((301, 70, 3), 1, axes=(0, 2, 1, 3), fills=40)
    yield PermutationCase((side + 1, side + 1), 4, axis=0, view="transposed")
    yield PermutationCase((side + 1, side + 1), 4, axis=1, view="transposed")
    yield TransposeCase((side // 32 + 1, side, 32), 4, axes=(1, 0, 2))
    yield many((16, 16), 4)
    yield many((3, 3), 4, out="x")
    yield many((2, 2, 16, 32), 2, axes=(0, 3, 1, 4, 2))
    yield many((5, 6, 7, 9), 4, axes=(4, 3, 2, 1, 0))
    yield many((2,) * 12, 8, axes=tuple(range(12, -1, -1)))
    yield many((5, 7, 128), 2, axes=(0, 2, 1, 3))
    yield many((40, 50), 4, view="mirrored", out="upside_down")
    yield many((40, 51), 2, axes=(0, 1, 2), view="offset")
    yield many((40, 51), 2, axes=(0, 1, 2), view="stepped")
    yield TransposeCase((10, 36), 4, axes=(1, 0))
    yield TransposeCase((0, 36), 4, axes=(1, 0))
    for dtype in ("uint8", "float16", "float32", "float64"):
        yield AddCase(batch((144, 80), dtype), dtype, addend_view="flipped")
        yield AddCase((9, 32), dtype)
    yield AddCase(batch((67, 131), 4), "float32", addend_view="flipped", out="x")
    yield AddCase(batch((48, 80), 4), "int32", view="flipped", addend_view="flipped")
    yield AddCase((64, 64), "float32", addend_view="transposed", out="shifted")


def _mapped(row: Shape, dtype: Dtype, indices: str, fill_bytes: int, **options: Any) -> Case:
    return IndexMapCase(_filling(row, dtype, fill_bytes, 20_000), dtype, 1, indices, **options)


def _both_ways(case: Case) -> tuple[Case, Case]:
    return case, replace(case, adjoint=True)


def _maps(fill_bytes: int) -> Iterator[Case]:
    def many(row: Shape, size: int, indices: str, **options: Any) -> Case:
        return _mapped(row, size, indices, fill_bytes, **options)

    for size in WORD_SIZES:
        # Rows in shared memory
        yield from _both_ways(many((256,), size, "sorted 192"))
        yield from _both_ways(
            many((257,), size, "masked distinct 255", view="offset", out="padded")
        )
        yield many((20, 7), size, "masked random 33", seed=1)  # Other seeds may miss `rows`.
        # Whole slices, and the direct gather
        yield from _both_ways(many((9, 515), size, "masked distinct 6"))
        yield IndexMapCase((2, 40), size, -1, "masked random 48", view="stepped")
        # Rows that are scattered, or read too sparsely to stage
        yield _mapped((700,), size, "masked stretched 301", 3 * fill_bytes, view="stepped")
        shape = fill_bytes // 2000 + 3, 16_000 // size
        yield IndexMapCase(shape, size, -1, f"runs {2001 // size}", out="offset")
    for indices in ("masked random 1024", "random 1025", "masked random 3"):
        yield many((40,), 2, indices, specialize=True)
    yield many((64,), 4, "masked random 64", out="x")
    for view in ("transposed", "channels_last"):
        yield from _both_ways(many((40, 5, 8), 2, "distinct 24", view=view))
    # The indices of long rows need 32 bits however few they are, and their inverses are sparse.
    for row, indices in (((70_001,), "sorted 20001"), ((66_000, 3), "masked runs 40000")):
        yield from _both_ways(IndexMapCase((max(2, fill_bytes // 40_000), *row), 2, 1, indices))
    yield IndexMapCase(
        (fill_bytes // 330 + 8, 6001), 2, -1, "masked stretched 1501", view="stepped"
    )
    yield IndexMapCase((fill_bytes // 9000 + 4, 70_002), 4, -1, "runs 9000", adjoint=True)
    yield IndexMapCase((66_000, 8), 4, 0, "distinct 999", adjoint=True)
    yield IndexMapCase((2, 70_001), 1, -1, "distinct 9", specialize=True)
    yield IndexMapCase((2, 40_000), 1, -1, "masked distinct 39000", specialize=True)
    for shape, indices in (((3, 0), "random 5"), ((3, 5), "random 0"), ((3, 1), "random 4")):
        yield IndexMapCase(shape, 4, -1, indices)
    yield from (IndexMapCase((3, 5), 4, -1, f"distinct {n}", adjoint=True) for n in (0, 1))


def _map_sums(fill_bytes: int) -> Iterator[Case]:
    def summed(row: Shape, dtype: str, indices: str, **options: Any) -> Case:
        return _mapped(row, dtype, indices, fill_bytes, adjoint=True, **options)

    for dtype in ("int8", "float16", "float32", "float64", "complex128"):
        # Rows in shared memory, and straight from global memory
        yield summed((100,), dtype, "masked random 257", seed=0)  # Other seeds may not stage.
        yield summed((5, 3), dtype, "skewed 150", view="offset", out="offset")
        yield summed((4, 256), dtype, "skewed 80")
        yield summed((30,), dtype, "masked random 70", view="stepped")
    yield summed((1000,), "uint32", "skewed 3000", specialize=True)
    yield summed((64,), "complex64", "random 64", out="x")
    yield summed((40, 5, 8), "float16", "random 50", view="channels_last")
    yield summed((3, 1027), "float16", "random 130")
    yield IndexMapCase((2, 7), "float32", -1, "skewed 70000", adjoint=True)
    yield IndexMapCase((9, 70_000), "float32", -1, "stretched 90000", adjoint=True)


def device_index_cases(fill_bytes: int) -> Iterator[DeviceIndexCase]:
    for case in (*_shared_by_all_rows(fill_bytes), *_for_each_row(fill_bytes // 2)):
        yield case
        if (case.check or case.itemsize in (2, 4)) and case.shape[case.axis]:
            yield replace(case, check="assert")
    yield from _take_sums(fill_bytes // 2)


def _take(shape: Shape, dtype: Dtype, axis: int, index_shape: Shape, **how: Any) -> DeviceIndexCase:
    return DeviceIndexCase(shape, dtype, axis, "take", index_shape, **how)


def _take_along(shape: Shape, dtype: Dtype, index_shape: Shape, **how: Any) -> DeviceIndexCase:
    return DeviceIndexCase(shape, dtype, 1, "take_along_axis", index_shape, **how)


def _shared_by_all_rows(fill_bytes: int) -> Iterator[DeviceIndexCase]:
    def each_way(shape: Shape, size: int, axis: int, **how: Any) -> Iterator[DeviceIndexCase]:
        for function in ("permute", "inverse"):
            yield DeviceIndexCase(shape, size, axis, function, (shape[axis],), **how)

    for size, dtype in zip(WORD_SIZES, INDEX_DTYPES, strict=False):
        yield from each_way((2, 100), size, 1, index_dtype=dtype, index_view="stepped", check=True)
        yield from each_way((37, 515), size, 0, index_dtype=dtype, out="padded")
        yield _take((37, 515), size, 0, (3, 20), index_dtype=dtype, pad_index=5, check=True)
        yield _take((fill_bytes // 2000, 1001), size, -1, (1200,), index_dtype=dtype)
    for dtype in INDEX_DTYPES[4:]:
        yield _take((3, 100), 4, -1, (5, 7), index_dtype=dtype, index_view="transposed")
    yield from each_way((fill_bytes // 4000, 2001), 2, 1, out="x", check=True)
    yield from each_way((fill_bytes // 900, 50, 7), 2, 1, view="stepped")
    yield _take((fill_bytes // 2000, 64, 40), 2, 1, (70,), view="channels_last", pad_index=-1)
    yield _take((fill_bytes // 9000 + 4, 9000), 4, -1, (301,))
    yield _take((9, 4), 4, 0, ())
    yield _take((3, 0), 4, -1, (5,))
    yield _take((0, 5), 4, -1, (5,), check=True)
    # In slabs, since x exceeds L2
    rows = max(40, fill_bytes // 2000)
    yield from (_take((rows, length), 4, 0, (2 * rows,)) for length in (2400, 2401))
    # Long rows, whose tables are built on the device
    for length, size in ((128_256, 2), (70_001, 4), (250_001, 1), (20_000, 16)):
        yield from each_way((max(2, 3 * fill_bytes // length), length), size, 1, check=size == 2)
    yield DeviceIndexCase((2, 70_001), 4, -1, "permute", (70_001,), indices="nearly roll", out="x")
    if fill_bytes > 1_000_000:
        yield from each_way((16, 800_001), 2, 1, index_dtype="int32")


def _for_each_row(fill_bytes: int) -> Iterator[DeviceIndexCase]:
    def each_way(row: Shape, size: int, rows: int = 0, **how: Any) -> Iterator[DeviceIndexCase]:
        shape, ones = (rows, *row) if rows else _filling(row, size, fill_bytes), [1] * len(row[1:])
        for function in ("permute", "inverse"):
            yield DeviceIndexCase(shape, size, 1, function, (*shape[:2], *ones), **how)
        yield _take_along(shape, size, (shape[0], 2 * row[0] // 3, *ones), pad_index=-1, **how)

    for size in WORD_SIZES:
        yield from each_way((257,), size, view="offset", out="padded", check=size == 4)
    yield from each_way((3001,), 4, index_dtype="int32", index_view="padded", check=True)
    yield from each_way((3001,), 2, out="x")
    yield from each_way((50, 3), 4, index_dtype="int16")
    yield from each_way((9, 515), 2)
    yield from each_way((40,), 4, view="stepped", index_view="transposed", check=True)
    # Rows that exceed shared memory
    few = fill_bytes // 25_000
    for length, size in ((70_001, 4), (128_256, 2)):
        yield from each_way((length,), size, max(2, few), view="offset", check=True)
    # A batch shares them, so they become a table.
    heads = max(17, fill_bytes // 10_000) | 1
    for size, length, how in ((2, 512, dict(pad_index=-1)), (1, 515, dict(view="offset"))):
        yield replace(_take_along((heads, 67, length), size, (1, 67, length), **how), axis=2)
    yield _take_along((few + 2, 100), 4, (few + 2, 20_000))
    yield _take_along((1, 30, 1, 4), 2, (5, 20, 3, 1))
    yield _take_along((6, 30, 16), 2, (6, 20, 16), index_view="broadcast", check=True)


def _take_sums(fill_bytes: int) -> Iterator[DeviceIndexCase]:
    take, along = partial(_take, adjoint=True), partial(_take_along, adjoint=True)
    rows = _filling((90,), 4, fill_bytes)[0]
    for dtype in ("float16", "float32", "float64", "complex128"):
        yield take((20, 128), dtype, 0, (7, 30), indices="skewed", pad_index=3)
        yield along((rows, 100), dtype, (rows, 90))
    # Sorted by several blocks, and with three levels of partial sums
    yield take((300, 2), "float32", 0, (40_000,), indices="skewed", index_dtype="int32")
    yield take((70_000,), "float32", 0, (33_000,), indices="skewed")
    yield along((2, 50), "float32", (2, 9000), indices="stretched")
    yield along((3, 900), "float32", (3, 3000), indices="skewed", index_dtype="uint16")
    yield along((9, 14, 64), "float16", (9, 5, 1), view="offset")
    yield along((9, 5000), "float32", (9, 1))
    # Rows that share their indices, in shared memory
    yield take((fill_bytes // 100, 40), "float32", 1, (70,))
    for dtype, row in (("float16", (301,)), ("float32", (50, 3)), ("complex128", (90,))):
        shape = fill_bytes // 700 + 9, *row
        for count, kind in ((61, "random"), (1100, "skewed")):
            yield take(shape, dtype, 1, (count,), indices=kind, view="offset", pad_index=3)
    yield along((1, 30, 1, 4), "float32", (5, 20, 3, 1), index_view="transposed")
    yield along((6, 30, 16), "float32", (6, 20, 16), index_view="broadcast", view="broadcast")
    yield along((4, 5), "float32", (4, 0))
    yield take((9, 4), "float32", 0, ())


def chain_cases(fill_bytes: int) -> Iterator[Case]:
    def both_ways(item: Shape, dtype: str, *steps: Step, **how: Any) -> tuple[Case, Case]:
        shape = max(2, fill_bytes // (prod(item) * itemsize_of(dtype))), *item
        return _both_ways(ChainCase(shape, dtype, steps, **how))

    def pads(before: int, after: int, mode: str) -> list[Step]:
        return [("pad", axis, before, after, mode) for axis in (1, 2)]

    rolls, shuffle = (("roll", 1, 3), ("roll", 2, 5)), ("shuffle", 2)
    for dtype in ("uint8", "float16", "float32", "float64", "complex128"):
        # One table picks the row, and another picks within it.
        yield from both_ways((131, 144), dtype, ("shuffle", 1), shuffle)
        yield from both_ways((130, 129), dtype, *pads(2, 3, "constant"), shuffle, view="offset")
        wide = 2100 // itemsize_of(dtype) + 1
        yield from both_ways((131, wide), dtype, ("pad", 1, 1, 2, "constant"), shuffle)
    yield from both_ways((131, 129), "float16", *pads(3, 3, "reflect"))
    yield from both_ways((132, 128), "float16", *pads(3, 3, "reflect"))
    # Sums in runs
    for dtype, mode in (("int8", "reflect"), ("float32", "edge"), ("complex64", "wrap")):
        yield from both_ways((91, 101), dtype, *pads(2, 3, mode), out="offset")
    steps = ("roll", 1, 3), ("pad", 3, 1, 0, "constant"), ("shuffle", 3)
    yield from both_ways((131, 3, 129), "float32", *steps)
    yield from both_ways((2400, 7), "uint8", ("pad", 1, 1, 0, "constant"), shuffle)
    yield from both_ways((521, 511, 2), "uint8", *rolls, ("transpose", 0, 3, 2, 1))
    three_rolls = *rolls, ("roll", 3, 1)
    yield from both_ways((7, 2, 11, 16), "float32", *three_rolls, view="padded", out="padded")
    # A table for each section, whose adjoint adds segments
    for length, dtype in ((200, "float16"), (201, "float32")):
        yield from both_ways((90, length), dtype, ("cat", 1, (shuffle,)))
    # Tiles that flip
    for dtype in ("uint8", "float32"):
        yield from both_ways((144, 80), dtype, ("flip", 2), ("transpose", 0, 2, 1), out="x")
    yield from both_ways((40, 50, 3), "uint8", ("flip", 2), ("transpose", 0, 2, 1, 3))
    yield from both_ways((30, 20), "float32", ("repeat", 1, 2), ("repeat", 2, 2), view="transposed")
    windows = ("reshape", -1, 2, 7, 2, 7, 32), ("transpose", 0, 1, 3, 2, 4, 5)
    yield ChainCase((9, 14, 14, 32), "float16", (*rolls, *windows), fused=True)
