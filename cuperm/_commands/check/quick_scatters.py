"""The scatters of `cuperm check`, which reach each of their kernels and each way through them."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from cuperm._commands.cases import Case, ScatterCase, ScatterGradientCase
from cuperm._commands.cases.arena import Shape


def scatter_cases(fill_bytes: int) -> Iterator[Case]:
    yield from _segments(fill_bytes)
    yield from _short_rows(fill_bytes)
    yield from _assignments(fill_bytes)
    yield from _gradients()


def _rows(count: int, width: int, dtype: str, size: int, **how: Any) -> ScatterCase:
    """With `source`, the values have that many rows."""
    kind = ScatterGradientCase if "of" in how else ScatterCase
    length, how["source"] = how.get("source", count), "source" in how
    return kind((length, width), dtype, 0, (count,), size, wild=True, **how)


def _along(shape: Shape, dtype: str, size: int, shared: Shape = (), **how: Any) -> ScatterCase:
    how |= dict(function="scatter_along_axis", wild=True)
    return ScatterCase(shape, dtype, 1, shared or shape, size, **how)


def _segments(fill_bytes: int) -> Iterator[Case]:
    skewed = partial(_rows, indices="skewed")
    for dtype, reduce in (
        ("bfloat16", "sum"),
        ("float16", "mean"),
        ("bfloat16", "max"),
        ("float32", "min"),
        ("float64", "max"),
        ("int8", "min"),
        ("complex64", "mean"),
    ):
        yield skewed(2500, 16, dtype, 40, reduce=reduce, pad_index=3)
    # Three levels of partial sums, and a sort by wide digits; keys that are sorted already
    yield skewed(70_000, 2, "float32", 70_000, owned="indices", check=True)
    yield replace(_rows(9000, 3, "float16", 300, indices="sorted skewed"), check="assert")
    # Coarse offsets, and none; several columns for each thread
    many = max(40, fill_bytes // 1000)
    yield _rows(many, 512, "float32", 9 * many)
    yield _rows(2 * many, 512, "float16", many, weights="float32", out="padded")
    yield _rows(many, 509, "float16", many // 8, view="offset")
    yield skewed(90, 5, "float32", 5000, out="stepped")
    yield skewed(90, 8, "float16", 5000, into=True, reduce="max")
    yield _rows(60, 8, "float32", 60, into=True, out="x")
    # Weights and sources
    for owned in (None, "indices", "both"):
        yield skewed(900, 24, "float16", 50, source=70, weights="float16", owned=owned)
    yield skewed(900, 8, "float64", 50, source=70, weights="float32", check="assert", into=True)
    yield _rows(2000, 96, "float32", 300, source=400, weights="float32", owned="both", check=True)
    yield ScatterCase(
        (3, 5, 40, 2), "float32", 1, (5, 40), 9, weights="float32", index_view="swap01"
    )
    yield _along((3, 200, 8), "float32", 7, (3, 200, 1), indices="skewed", reduce="mean")


def _short_rows(fill_bytes: int) -> Iterator[Case]:
    rows = max(9, fill_bytes // 1500)
    # Each row has its own indices.
    yield _along((rows, 1100), "float32", 70, indices="skewed", check="assert")
    yield _along((rows, 2200), "float16", 3000, indices="skewed", reduce="mean")
    yield _along((fill_bytes // 5 + 900, 11), "int16", 6, reduce="max", into=True)
    yield _along((5, 300), "complex128", 40, view="transposed", pad_index=-1)
    yield _along((5, 300), "complex128", 400, reduce="last", index_dtype="int16")
    # Many rows share them.
    yield _along((rows, 300), "float32", 50, (1, 300), reduce="min", into=True, out="padded")
    yield _along((rows, 1100, 3), "float16", 9, (1, 1100, 1), indices="skewed", reduce="mean")
    yield replace(_along((19, 40, 70), "float16", 200, (1, 40, 70), indices="skewed"), axis=2)


def _assignments(fill_bytes: int) -> Iterator[Case]:
    last = partial(_rows, reduce="last", indices="skewed")
    for count in (64, 1500):  # each block finds the winners, or a launch does
        yield last(count, 24, "float16", 9000, into=True, check="assert")
        yield last(count, 3, "uint8", 9000, source=50, out="padded")
    yield last(max(1500, fill_bytes // 100), 128, "float32", 900, into=True, owned="indices")
    yield last(1500, 40, "float16", 2000, pad_index=3)
    yield _along((3, 700, 8), "float16", 500, (3, 700, 1), reduce="last")
    yield _along((3, 700, 8), "float16", 5000, (3, 700, 1), reduce="last", into=True)


def _gradients() -> Iterator[Case]:
    for of in ("values", "weights"):
        yield _rows(60, 2048, "float16", 30, weights="float32", of=of)
        yield _rows(300, 5, "float64", 30, weights="float32", source=40, of=of)
    yield _rows(300, 512, "float16", 140, weights="float16", of="weights", owned="indices")
    yield _rows(900, 96, "float32", 400, of="values", owned="indices")
    yield _rows(300, 8, "float32", 30, reduce="max", source=40, of="values")
    yield _rows(300, 8, "float16", 3000, reduce="last", of="values")
