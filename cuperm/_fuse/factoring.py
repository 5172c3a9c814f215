"""Factors a flat array of offsets into strides and tables, on the device that holds it.

Each candidate digit is tested on a few samples, and then verified against all the offsets.
"""

from collections.abc import Iterator
from itertools import product
from math import isqrt
from typing import Any

import numpy as np

from cuperm._fuse.examples import CHUNK, Examples, chunks, index_dtype
from cuperm._fuse.factors import Factor, Factors, Offsets, summed
from cuperm._fuse.routes import MAX_ENTRIES
from cuperm._indices.statistics import FILL

HOST_LENGTH = 2**18  # Up to this length, the host is faster than waiting for a device.
SECTIONED_LENGTH = 2**14  # A shorter table is not worth splitting into sections.
SAMPLES = 2**16  # The total number of samples for all the candidates of one step

_HOST = Examples(np.empty(0))


def factored(offsets: Any, arrays: Examples) -> Factors | None:
    """Splits off the smallest separable last digit, repeatedly.

    Returns None if the part that does not factor is too large for a table.
    """
    found: list[Factor] = []
    base, first = 0, _find_unfilled(offsets)
    if not len(offsets):
        return Factors(0, (Factor(0),))
    if first is None:  # The whole result is zero.
        return Factors(0, (Factor(len(offsets)), Factor(table=np.array([[FILL]]))))
    while len(offsets) > 1:
        if len(offsets) <= HOST_LENGTH and arrays is not _HOST:
            offsets, arrays = arrays.download(offsets), _HOST
        candidates = [(extent, 1) for extent in _divisors(len(offsets))[1:-1]]
        extent, _ = next(_separable(offsets, first, candidates, arrays), (len(offsets), 1))
        rows, (first, column) = offsets.reshape(-1, extent), divmod(first, extent)
        if (split := _factor_of(rows[first], column, arrays)) is None:
            return None
        factor, least = split
        base += least - int(rows[first, column])
        offsets = arrays.dense(rows[:, column])
        # A stride that continues where the previous one ends merges with it.
        are_strides = found and found[-1].table is None and factor.table is None
        if are_strides and factor.stride == found[-1].steps * found[-1].stride:
            inner = found.pop()
            factor = inner._replace(steps=inner.steps * factor.steps)
        found.append(factor)
    return Factors(base + int(offsets[0]), tuple(reversed(found)))


def expanded(factors: Factors, arrays: Examples, size: int) -> Any:
    """Undoes `factored`. The offsets get a dtype that can count `size` elements."""
    dtype = index_dtype(size)
    terms = [arrays.upload(np.array([factors.base], dtype))]
    for factor in factors.each:
        if factor.table is None:
            terms.append(arrays.arange(0, factor.steps, dtype) * factor.stride + factor.lead)
        else:
            terms.append(arrays.upload(factor.terms().astype(dtype)))
    return summed(terms, arrays.xp.where)


def _find_unfilled(offsets: Any) -> int | None:
    """Returns the position of an offset that is not FILL, or None if there is none."""
    for part in chunks(len(offsets)):
        if offsets[position := part.start + int(offsets[part].argmax())] != FILL:
            return int(position)
    return None


def _factor_of(offsets: Any, first: int, arrays: Examples) -> tuple[Factor, int] | None:
    """Returns one factor for offsets that have no separable last digit, and the least offset.

    Returns None if the table would be too large.
    """
    length, steps, stride, inner = len(offsets), 1, 0, len(offsets)
    if length > SECTIONED_LENGTH:
        divisors = _divisors(length)[1:-1]
        pairs = product(divisors[::-1], divisors)
        candidates = [(n, d) for n, d in pairs if length % (n * d) == 0 and n * d < length]
        for n, d in _separable(offsets, first, candidates[: SAMPLES // 8], arrays):
            box = offsets.reshape(-1, n, d)
            middle = arrays.download(box[first // (n * d), :, first % d])
            if _is_stride(middle):
                steps, stride, inner = n, int(middle[1] - middle[0]), d
                offsets = box[:, 0 if stride > 0 else n - 1]
                break
    if length // steps > MAX_ENTRIES:
        return _long_stride(offsets) if steps == 1 else None
    table = arrays.download(offsets).reshape(-1, inner)
    least = int(table[table != FILL].min())
    if steps == 1 and _is_stride(table[0]):
        return Factor(length, int(table[0, 1] - table[0, 0])), least
    return Factor(steps, stride, np.where(table == FILL, FILL, table - least)), least


def _long_stride(offsets: Any) -> tuple[Factor, int] | None:
    """Recognises a single stride whose extent is a prime that is too large for a table."""
    first, second, last = (int(offsets[at]) for at in (0, 1, -1))
    if min(first, last) != FILL and (offsets[1:] - offsets[:-1] == second - first).all():
        return Factor(len(offsets), second - first), min(first, last)
    return None


def _is_stride(offsets: Offsets) -> bool:
    return bool(offsets.min() != FILL and (np.diff(offsets) == offsets[1] - offsets[0]).all())


def _separable(
    offsets: Any, first: int, candidates: list[tuple[int, int]], arrays: Examples
) -> Iterator[tuple[int, int]]:
    """Yields the candidate digits whose term does not depend on the other digits.

    A candidate is the digit's extent and its step in `offsets`. `first` is the position of an
    offset that is not FILL, which serves as the reference point.
    """
    if not candidates:
        return
    extents, steps = np.array(candidates).T[:, :, None]
    count = max(8, min(256, SAMPLES // len(candidates)))
    samples = np.random.default_rng(0).integers(len(offsets), size=(len(candidates), count))
    moved = (samples // steps % extents - first // steps % extents) * steps
    corners = np.stack([samples, samples - moved, first + moved, np.full_like(samples, first)])
    got, rest, own, start = arrays.download(offsets[arrays.upload(corners)])
    for at in np.flatnonzero(_agrees(got, rest, own, start, np.where).all(1)):
        if _is_separable(offsets, first, *candidates[at], arrays):
            yield candidates[at]


def _is_separable(offsets: Any, first: int, extent: int, step: int, arrays: Examples) -> bool:
    """Verifies against all the offsets that one digit is separable."""
    box = offsets.reshape(-1, extent, step)
    outer, digit, inner = map(int, np.unravel_index(first, tuple(box.shape)))
    own, start = box[outer, :, inner, None], offsets[first]
    return all(
        _agrees(box[part], box[part, digit, None], own, start, arrays.xp.where).all()
        for part in chunks(len(box), max(1, CHUNK // (extent * step)))
    )


def _agrees(got: Any, rest: Any, own: Any, start: Any, where: Any) -> Any:
    """Tests that each offset `got` is the `rest` plus the digit's `own` term.

    A sum that happens to be -1 must not count as FILL.
    """
    is_fill = (rest == FILL) | (own == FILL)
    return where(got == FILL, is_fill, ~is_fill & (got == rest + (own - start)))


def _divisors(number: int) -> list[int]:
    small = np.arange(1, isqrt(number) + 1)
    small = small[number % small == 0]
    return sorted({*small.tolist(), *(number // small).tolist()})
