"""Scatters and their gradients in an array library's own functions, for where no kernel runs.

All arrays have the same rank, and broadcast as in `take_along_axis`.
"""

from collections.abc import Iterator, Sequence
from math import inf, nan, prod
from typing import Any

from cuperm._indices.statistics import FILL
from cuperm._ops.epilogue import dtype_name
from cuperm._ops.op import Primitives, Reading

_CHUNK_ELEMENTS = 2**18  # of the terms that a source takes at once, unless the result has more


def have_same_bits(xp: Any, a: Any, b: Any) -> Any:
    bits = getattr(xp, f"int{8 * a.itemsize}")
    return a.view(bits) == b.view(bits)


def _ties(xp: Any, a: Any, b: Any) -> Any:
    """Where neither of two floats would beat the other in a maximum."""
    return have_same_bits(xp, a, b) | (xp.isnan(a) & xp.isnan(b))


def positions(
    library: Primitives, readings: Sequence[Reading], lengths: Sequence[int], *indices: Any
) -> tuple[Any, Any]:
    """Those of the indices, with FILL for each skipped term, and those of the source or None."""
    targets = library.positions(indices[0], lengths[0], readings[0].pad)
    if len(readings) == 1:
        return targets, None
    sources = library.positions(indices[1], lengths[1], readings[1].pad)
    return library.xp.where(sources == FILL, FILL, targets), sources


def compacted(library: Primitives, targets: Any) -> tuple[Any, Any]:
    """The distinct positions, and each target's place among them or else -1."""
    distinct, places = library.xp.unique(targets, return_inverse=True)
    touched = distinct[distinct != FILL]
    places = library.xp.asarray(places - (len(distinct) - len(touched)))
    return touched, places.reshape(targets.shape)


class Terms:
    """The terms of a scatter into `size` positions, from its inputs by name."""

    def __init__(
        self,
        library: Primitives,
        axis: int,
        size: int,
        readings: Sequence[Reading],
        arrays: dict[str, Any],
    ) -> None:
        self.library, self.axis, self.size, self.arrays = library, axis, size, arrays
        self.x, indices = arrays["x"], (arrays["indices"], arrays.get("source"))
        lengths = size, self.x.shape[axis]
        self.targets, self.sources = positions(library, readings, lengths, *indices)

    def chunks(self, x: Any) -> Iterator[tuple[tuple[slice, ...], Any]]:
        """Parts of the indices, each with its terms from an array that stands for x."""
        if self.sources is None:
            yield (), x
            return
        parts: list[tuple[slice, ...]] = [()]
        if self.library.is_concrete(x):
            features = prod(n for a, n in enumerate(x.shape) if a != self.axis)
            step = max(self.size, _CHUNK_ELEMENTS // max(features, 1), 1)
            starts = range(0, self.targets.shape[self.axis], step)
            parts = [_part(self.axis, slice(at, at + step)) for at in starts] or parts
        for part in parts:
            yield part, self.library.take_along_or_fill(x, self.sources[part], self.axis)

    def at_targets(self, array: Any, part: tuple[slice, ...]) -> Any:
        return self.library.take_along_or_fill(array, self.targets[part], self.axis)

    def counts(self) -> Any:
        ones = self.library.xp.ones_like(self.targets)
        totals = _Totals(self.library, ones, self.axis, self.size, 0, "sum")
        return totals.add(self.targets, ones).result()


class _Totals:
    """Running results for terms like an array, and one more position for the skipped terms."""

    def __init__(
        self, library: Primitives, like: Any, axis: int, size: int, start: float, reduce: str
    ) -> None:
        self._library, self._axis, self._size, self._reduce = library, axis, size, reduce
        shape = (*like.shape[:axis], size + 1, *like.shape[axis + 1 :])
        self._totals = library.xp.full(shape, start, dtype=like.dtype, device=like.device)

    def add(self, targets: Any, terms: Any) -> "_Totals":
        targets = self._library.xp.where(targets == FILL, self._size, targets)
        self._totals = self._library.reduce_at(
            self._totals, targets, terms, self._axis, self._reduce
        )
        return self

    def result(self) -> Any:
        return self._totals[_part(self._axis, slice(self._size))]


def scatter(terms: Terms, reduce: str, base: Any) -> Any:
    library, xp = terms.library, terms.library.xp
    if reduce == "last":
        return _last(terms, base)
    wide_base = None if base is None else _widened(library, base)
    if reduce in ("sum", "mean"):
        y = _sum(terms, _widened(library, terms.x))
        y = _divided(library, y, terms.counts()) if reduce == "mean" else y
        if base is None:
            return library.cast(y, terms.x.dtype)
        y = y + wide_base
    else:
        y = _extreme(terms, reduce, wide_base)
    # Widening may change a NaN's bits, but no integer's, and torch 2.11 selects no wide unsigned.
    if "int" in dtype_name(terms.x.dtype):
        base = wide_base
    else:
        y = library.cast(y, terms.x.dtype)
    y = xp.where(terms.counts() > 0, y, xp.zeros_like(y) if base is None else base)
    return library.cast(y, terms.x.dtype)


def _sum(terms: Terms, x: Any) -> Any:
    library, arrays = terms.library, terms.arrays
    totals = _Totals(library, x, terms.axis, terms.size, 0, "sum")
    for part, chunk in terms.chunks(x):
        if "weights" in arrays:
            chunk = chunk * library.cast(arrays["weights"][part], x.dtype)
        if "x_gate" in arrays:
            gate = library.take_along_or_fill(arrays["x_gate"], terms.sources[part], terms.axis)
            is_open = _ties(library.xp, gate, terms.at_targets(arrays["y_gate"], part))
            chunk = library.xp.where(is_open, chunk, 0)
        totals.add(terms.targets[part], chunk)
    return totals.result()


def _divided(library: Primitives, totals: Any, counts: Any) -> Any:
    counts = library.cast(counts.clip(1, None), totals.real.dtype)
    if "complex" not in dtype_name(totals.dtype):
        return totals / counts
    totals.real /= counts  # a complex division would round twice
    totals.imag /= counts
    return totals


def _extreme(terms: Terms, reduce: str, base: Any) -> Any:
    """A minimum is the maximum in the reverse order."""
    library, name = terms.library, dtype_name(terms.x.dtype)

    def mapped(x: Any) -> Any:  # which is its own inverse
        if "float" in name:
            return -x if reduce == "min" else x
        x = x ^ -(2**63) if name == "uint64" else x
        return -1 - x if reduce == "min" else x

    x, base = mapped(_widened(library, terms.x)), None if base is None else mapped(base)
    if "float" not in name:
        return mapped(_greatest(terms, x, base, -(2**63), lambda each: each))
    xp = library.xp

    def kinds(each: Any) -> Any:
        """The libraries' own maxima promise nothing about NaNs or the sign of a zero."""
        return xp.where(xp.isnan(each), 2, library.cast(1 / each > 0, xp.int32))

    y = _greatest(terms, x, base, -inf, lambda each: xp.where(xp.isnan(each), -inf, each))
    kind = _greatest(terms, x, base, 0, kinds)
    return xp.where(kind == 2, nan, mapped(abs(y) * xp.where(kind + (y > 0) > 0, 1, -1)))


def _greatest(terms: Terms, x: Any, base: Any, least: float, key: Any) -> Any:
    keys = key(x)
    totals = _Totals(terms.library, keys, terms.axis, terms.size, least, "max")
    for part, chunk in terms.chunks(keys):
        totals.add(terms.targets[part], chunk)
    return totals.result() if base is None else terms.library.xp.maximum(totals.result(), key(base))


def _last(terms: Terms, base: Any) -> Any:
    library, axis = terms.library, terms.axis
    chosen, _ = _last_occurrences(library, terms.targets, axis, terms.size)
    rows = chosen
    if terms.sources is not None:
        rows = library.take_along_or_fill(terms.sources, chosen, axis)
        rows = library.xp.where(chosen == FILL, FILL, rows)
    y = library.take_along_or_fill(terms.x, rows, axis)
    return y if base is None else library.xp.where(chosen == FILL, base, y)


def winners(library: Primitives, targets: Any, axis: int, size: int) -> Any:
    chosen, order = _last_occurrences(library, targets, axis, size)
    wins = (library.take_along_or_fill(chosen, targets, axis) == order) & (targets != FILL)
    return library.xp.where(wins, targets, size)


def _last_occurrences(library: Primitives, targets: Any, axis: int, size: int) -> tuple[Any, Any]:
    """For each position, the number of its last term or FILL. Then the number of each term."""
    xp, shape = library.xp, [n if a == axis else 1 for a, n in enumerate(targets.shape)]
    order = xp.arange(shape[axis], dtype=targets.dtype, device=targets.device).reshape(shape)
    order = xp.broadcast_to(order, targets.shape)
    return _Totals(library, order, axis, size, FILL, "max").add(targets, order).result(), order


def weighted_take(library: Primitives, axis: int, reading: Reading, arrays: dict[str, Any]) -> Any:
    x = _widened(library, arrays["x"])
    targets = library.positions(arrays["indices"], x.shape[axis], reading.pad)
    y = library.take_along_or_fill(x, targets, axis) * library.cast(arrays["weights"], x.dtype)
    return library.cast(library.xp.where(targets == FILL, 0, y), arrays["x"].dtype)


def dots(terms: Terms, target: Any) -> Any:
    library, xp = terms.library, terms.library.xp
    summed = tuple(a for a, n in enumerate(terms.targets.shape) if a != terms.axis and n == 1)
    target, parts = _widened(library, target), []
    for part, chunk in terms.chunks(_widened(library, terms.x)):
        products = chunk * terms.at_targets(target, part)
        parts.append(products.sum(summed, keepdims=True) if summed else products)
    return xp.where(terms.targets == FILL, 0, xp.concatenate(parts, terms.axis))


def _widened(library: Primitives, x: Any) -> Any:
    """In the accumulator's type. Narrow integers wrap alike when they are cast back."""
    name = dtype_name(x.dtype)
    if name in ("float16", "bfloat16"):
        return library.cast(x, library.xp.float32)
    return x if "float" in name or "complex" in name else library.cast(x, library.xp.int64)


def _part(axis: int, which: slice) -> tuple[slice, ...]:
    return (*[slice(None)] * axis, which)
