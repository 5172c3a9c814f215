"""The cases of `scatter` and `scatter_along_axis`, and of their gradients."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

import cuperm
from cuperm._arguments import Check
from cuperm._commands.cases import reductions
from cuperm._commands.cases.arena import Placed, Shape, place, with_extent
from cuperm._commands.cases.case import Case, Operand, reading_of
from cuperm._commands.cases.indices import as_given, positions_of, selection_of
from cuperm._commands.cases.reductions import Array, rounded, widened
from cuperm._indices.statistics import FILL
from cuperm._ops.op import Op, Reading
from cuperm._ops.scatter import GatedSum, Scatter, ScatterInto
from cuperm._ops.scatter_gradients import Dots, WeightedTakeAndDots, Winners


class Matrix(NamedTuple):
    """Sees an array as a matrix, whose rows are counted by some of its axes."""

    shape: Shape
    row_axes: tuple[int, ...]

    @property
    def _order(self) -> list[int]:
        return [*self.row_axes, *(a for a in range(len(self.shape)) if a not in self.row_axes)]

    def of(self, array: Array) -> Array:
        extents, rank = [self.shape[axis] for axis in self._order], len(self.row_axes)
        moved = np.broadcast_to(array, self.shape).transpose(self._order)
        return moved.copy().reshape(prod(extents[:rank]), prod(extents[rank:]))

    def array(self, matrix: Array) -> Array:
        extents = [self.shape[axis] for axis in self._order]
        return matrix.reshape(extents).transpose(np.argsort(self._order))


class Terms(NamedTuple):
    """The terms that are not skipped, sorted stably by their row of y."""

    numbers: Array  # which of all terms each is
    x_rows: Array
    y_rows: Array  # each of them once
    counts: Array  # of the terms in each of those


@dataclass(frozen=True)
class ScatterCase(Case):
    """A scatter of values that have the case's shape.

    The operands are the indices, any source and any weights. All have `index_shape`.
    """

    axis: int
    index_shape: Shape
    size: int
    _: KW_ONLY
    function: str = "scatter"  # or "scatter_along_axis"
    reduce: str = "sum"
    into: bool = False  # The array that `out` names, by default a dense one, is passed as `into`.
    weights: str | None = None  # their dtype
    source: bool = False
    owned: str | None = None  # which are an `Indices`: "indices", "source" or "both"
    indices: str = "random"  # a kind, which the word "sorted" may precede; a source is random
    index_dtype: str = "int64"
    index_view: str = "dense"  # also of the source and the weights
    pad_index: int | None = None
    check: Check = False
    wild: bool = False  # Unless they are checked, some indices are out of range.
    exact: bool = False  # Floats are small integers, whose sums are the same in any order.

    def __post_init__(self) -> None:
        if self.into and not self.out:
            object.__setattr__(self, "out", "dense")

    @property
    def is_along(self) -> bool:
        return self.function == "scatter_along_axis"

    @property
    def _index_axes(self) -> range:
        """The axes of the values that the scatter replaces by one."""
        rank = 1 if self.is_along or self.source else len(self.index_shape)
        first = self.axis % (len(self.shape) - rank + 1)
        return range(first, first + rank)

    def result_shape(self) -> Shape:
        axes = self._index_axes
        return *self.shape[: axes.start], self.size, *self.shape[axes.stop :]

    def operands(self) -> tuple[Operand, ...]:
        dtypes = self.index_dtype, self.source and self.index_dtype, self.weights
        return tuple(Operand(self.index_shape, each, self.index_view) for each in dtypes if each)

    def _named(self, operands: tuple[Any, ...]) -> tuple[Any, Any, Any]:
        """Returns the indices, the source and the weights, with None for what the case lacks."""
        indices, source = operands[0], operands[1] if self.source else None
        return indices, source, operands[1 + self.source] if self.weights else None

    def is_torch_only(self) -> bool:
        return self.dtype == "bfloat16" and self.reduce != "last"

    def takes_out(self) -> bool:
        return True

    def on_cpu_path(self) -> Case:
        return replace(self, exact=True) if self.reduce in ("sum", "mean") else self

    def by(self, indices: Any, source: Any = None) -> Callable[..., Any]:
        """Returns the scatter by these arrays, of which it has made any `Indices` already."""
        reading: dict[str, Any] = dict(pad_index=self.pad_index, check=self.check)
        options: dict[str, Any] = dict(axis=self.axis, size=self.size, reduce=self.reduce)
        if self.owned in ("indices", "both"):
            indices = cuperm.Indices(indices, self.size, **reading)
        if self.owned in ("source", "both"):
            source = cuperm.Indices(source, self.shape[self.axis], **reading)
        if self.source:
            options["source"] = source
        if self.owned != ("both" if self.source else "indices"):
            options |= reading
        return partial(getattr(cuperm, self.function), indices=indices, **options)

    def call(self, device: str) -> Callable[..., Any]:
        def scatter(x: Any, *operands: Any, out: Any = None) -> Any:
            indices, source, weights = self._named(operands)
            function = self.by(indices, source)
            function = partial(function, weights=weights) if self.weights else function
            if self.into:
                return function(x, into=out)
            if self.owned:  # The call that counts then uses what the first one left behind.
                function(x)
            return function(x, out=out)

        return scatter

    def op(self) -> Op:
        kind, extras = ScatterInto if self.into else Scatter, ("weights",) if self.weights else ()
        return kind(self.axis, self.is_along, self._readings(), extras, self.reduce, self.size)

    def _readings(self) -> tuple[Reading, ...]:
        owned = (self.owned in (name, "both") for name in ("indices", "source")[: 1 + self.source])
        return tuple(reading_of(self.pad_index, self.check, is_owned) for is_owned in owned)

    def plain_indices(self, random: np.random.Generator) -> NDArray[np.int64]:
        """Draws indices that are all in range and count from the front."""
        kind = self.indices.removeprefix("sorted ")
        drawn = self._drawn(kind, self.size, random)
        if not self.indices.startswith("sorted"):
            return drawn
        return np.sort(drawn, self.axis if self.is_along else None).reshape(self.index_shape)

    def _drawn(self, kind: str, size: int, random: np.random.Generator) -> NDArray[np.int64]:
        size = min(size, np.iinfo(self.index_dtype).max)
        drawn = selection_of(f"{kind} {prod(self.index_shape)}", size, random)
        return np.resize(drawn, self.index_shape)

    def prepare(self, memory: NDArray[np.uint8]) -> None:
        random, (x, *operands) = self.random(), self.arena.inputs
        indices, source, weights = self._named(tuple(operands))
        drawn = [(indices, self.plain_indices(random), self.size)]
        if source:
            length = self.shape[self.axis]
            drawn.append((source, self._drawn("random", length, random), length))
        is_wild = self.wild and not self.check
        for placed, plain, size in drawn:
            given = as_given(plain, size, self.index_dtype, self.pad_index, is_wild, random)
            placed.within(memory).view(self.index_dtype)[...] = given
        if self.reduce != "last":
            for placed in filter(None, (self.arena.y if self.into else None, x, weights)):
                self._draw_floats(placed, memory, random)

    def _draw_floats(self, placed: Placed, memory: Array, random: np.random.Generator) -> None:
        dtype, shape = str(placed.dtype), placed.layout.shape
        if not dtype.startswith(("float", "bfloat", "complex")):
            return
        draw: Callable[[Shape], Any] = random.standard_normal
        if self.exact:  # Without zeros, no product is -0.0.
            draw = partial(random.choice, [-3.0, -2.0, -1.0, 1.0, 2.0, 3.0])
        numbers = draw(shape) + 1j * draw(shape) if dtype.startswith("complex") else draw(shape)
        if self.reduce in ("max", "min") and not self.exact:
            edges = random.choice([0.0, -0.0, 0.0, -0.0, np.inf, -np.inf], shape)
            numbers = np.where(random.random(shape) < 0.05, edges, numbers)
        placed.within(memory)[...] = rounded(np.asarray(numbers), dtype)

    def _matrix(self, shape: Shape) -> Matrix:
        """For x or y. A term is one row, which for `scatter_along_axis` is one element."""
        first = self._index_axes.start
        if self.is_along:
            return Matrix(shape, (*(a for a in range(len(shape)) if a != first), first))
        rank = 1 + len(shape) - len(self.result_shape())
        return Matrix(shape, tuple(range(first, first + rank)))

    def _terms(self, indices: Array, source: Array | None) -> Terms:
        y_rows = positions_of(indices.view(self.index_dtype), self.size, self.pad_index)
        if self.is_along:
            others = with_extent(self.shape, self.axis, 1)
            starts = self.size * np.arange(prod(others)).reshape(others)
            y_rows = self._matrix(self.shape).of(np.where(y_rows == FILL, FILL, starts + y_rows))
        y_rows, x_rows = y_rows.ravel(), np.arange(y_rows.size)
        if source is not None:
            length = self.shape[self.axis]
            x_rows = positions_of(source.view(self.index_dtype), length, self.pad_index).ravel()
        kept = np.flatnonzero((y_rows != FILL) & (x_rows != FILL))
        kept = kept[y_rows[kept].argsort(kind="stable")]
        return Terms(kept, x_rows[kept], *np.unique(y_rows[kept], return_counts=True))

    def expected(self, before: NDArray[np.uint8]) -> NDArray[Any]:
        inputs = (each.within(before) for each in self.arena.inputs)
        return self.reference(*inputs, into=self.arena.y.within(before) if self.into else None)

    def reference(self, x: Array, *operands: Any, into: Array | None = None) -> Array:
        indices, source, weights = self._named(operands)
        terms, result = self._terms(indices, source), self._matrix(self.result_shape())
        dtype = str(self.arena.y.dtype)
        y = result.of(np.zeros((), f"V{self.arena.y.layout.itemsize}") if into is None else into)
        words = self._matrix(self.shape).of(x)[terms.x_rows]
        if self.reduce == "last":
            y[terms.y_rows] = words[terms.counts.cumsum() - 1]
        elif words.size:
            numbers = widened(words, str(self.dtype))
            if weights is not None:
                numbers *= widened(weights.ravel()[terms.numbers, None], str(self.weights))
            own = widened(y[terms.y_rows], dtype) if self.into else None
            y[terms.y_rows] = rounded(self._reduced(numbers, terms.counts, own), dtype)
        return result.array(y)

    def _reduced(self, numbers: Array, counts: Array, own: Array | None) -> Array:
        if self.reduce in ("max", "min"):
            if own is not None:
                numbers, counts = np.insert(numbers, counts.cumsum(), own, 0), counts + 1
            return reductions.extremes(numbers, counts, self.reduce)
        totals = reductions.sums(numbers, counts)
        if self.reduce == "mean":
            parts = totals.view(totals.real.dtype)  # A complex division would round twice.
            parts /= counts[:, None].astype(parts.dtype)
        return totals if own is None else totals + own


@dataclass(frozen=True)
class ScatterGradientCase(ScatterCase):
    """One gradient of a scatter without `into`, through autograd. y's gradient is the last operand.

    Any weights require a gradient too, so the backward pass computes both.
    """

    _: KW_ONLY
    of: str = "values"  # or "weights"
    exact: bool = True

    def operands(self) -> tuple[Operand, ...]:
        return *super().operands(), Operand(self.result_shape(), self.dtype, "dense")

    def output(self) -> tuple[Shape, Any]:
        return (self.shape, self.dtype) if self.of == "values" else (self.index_shape, self.weights)

    def is_torch_only(self) -> bool:
        return True

    def takes_out(self) -> bool:
        return False

    def call(self, device: str) -> Callable[..., Any]:
        def gradient(x: Any, *operands: Any) -> Any:
            indices, source, weights = self._named(operands)
            given = {"values": x} | ({"weights": weights} if self.weights else {})
            leaves = {name: each.detach().requires_grad_() for name, each in given.items()}
            y = self.by(indices, source)(**leaves)
            gradients = torch.autograd.grad(y, list(leaves.values()), operands[-1])
            return gradients[self.of == "weights"]

        return gradient

    def op(self) -> Op:
        """Returns the operation that only this backward pass has, or else the forward one."""
        axis, readings = self._index_axes.start, tuple(r.unchecked() for r in self._readings())
        if self.weights and self.source:
            return Dots(axis, False, readings, ("values",), getattr(torch, self.weights))
        if self.weights:
            return WeightedTakeAndDots(axis, False, readings, ("weights", "values"))
        if self.reduce == "last":
            lengths = self.size, self.shape[axis] if self.source else 0
            return Winners(axis if self.is_along else 0, True, readings, (), *lengths, torch.int64)
        if self.source and self.reduce in ("max", "min"):
            gates = "x_gate", "y_gate"
            return GatedSum(axis, False, readings[::-1], gates, "sum", self.shape[axis])
        return super().op()

    def arrays(self, op: Op) -> dict[str, Placed]:
        values, *operands, gradient = self.arena.inputs
        indices, source, weights = self._named((*operands,))
        new = partial(place, view="dense", start=self.arena.size)
        named = dict(x=gradient, indices=indices, source=source, weights=weights, values=values)
        match op:
            case Dots():
                named["y"] = new(self.index_shape, str(self.weights))
            case WeightedTakeAndDots():
                named["y"] = self.arena.y if self.of == "values" else new(self.shape, self.dtype)
            case Winners():
                shape = self.index_shape if self.is_along else (prod(self.index_shape),)
                flat = new(shape, self.index_dtype)
                named |= dict(x=flat, source=flat, y=new(shape, "int64"))
            case GatedSum():  # It runs from y to the values, in the accumulator's type.
                wide = "float64" if self.dtype == "float64" else "float32"
                x, y = new(self.result_shape(), wide), new(self.shape, wide)
                named |= dict(x=x, x_gate=x, y=y, y_gate=y, indices=source, source=indices)
            case _:
                named |= dict(x=values, y=gradient)
        return {name: named[name] for name in ("x", *(each.name for each in op.operands), "y")}

    def prepare(self, memory: NDArray[np.uint8]) -> None:
        """Makes y's gradient a multiple of the number of terms that share it, so none rounds."""
        super().prepare(memory)
        x, *operands, gradient = (each.within(memory) for each in self.arena.inputs)
        result, terms = self._matrix(gradient.shape), self._terms(*self._named((*operands,))[:2])
        numbers = result.of(self.random().integers(1, 4, gradient.shape))
        numbers[terms.y_rows] *= self._sharers(x, terms)[1]
        gradient[...] = rounded(result.array(numbers), str(self.dtype))

    def _sharers(self, x: Array, terms: Terms) -> tuple[Array, Array]:
        """Says which terms get a gradient, and by how much that of each row of y is divided."""
        numbers = widened(self._matrix(self.shape).of(x)[terms.x_rows], str(self.dtype))
        ends, shares = terms.counts.cumsum(), np.ones(numbers.shape, bool)
        if self.reduce in ("max", "min") and numbers.size:
            best = reductions.extremes(numbers, terms.counts, self.reduce)
            shares = numbers == best.repeat(terms.counts, 0)
            return shares, np.add.reduceat(shares, ends - terms.counts, dtype=int)
        if self.reduce == "last":
            shares &= np.isin(np.arange(len(numbers)), ends - 1)[:, None]
        return shares, terms.counts[:, None] ** (self.reduce == "mean")

    def reference(self, x: Array, *operands: Any, into: Array | None = None) -> Array:
        indices, source, weights = self._named(operands)
        dtype, terms, values = str(self.dtype), self._terms(indices, source), self._matrix(x.shape)
        shares, divisors = self._sharers(x, terms)
        incoming = widened(self._matrix(self.result_shape()).of(operands[-1]), dtype)
        gradients = shares * (incoming[terms.y_rows] / divisors).repeat(terms.counts, 0)
        if self.of == "weights":
            dots = np.zeros(weights.size)
            dots[terms.numbers] += (gradients * widened(values.of(x), dtype)[terms.x_rows]).sum(1)
            return rounded(dots, str(self.weights)).reshape(self.index_shape)
        if weights is not None:
            gradients *= widened(weights.ravel()[terms.numbers, None], str(self.weights))
        totals = values.of(np.zeros(()))
        np.add.at(totals, terms.x_rows, gradients)
        return rounded(values.array(totals), dtype)
