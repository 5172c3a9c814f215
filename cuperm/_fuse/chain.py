"""The operation that `fuse` learns: a strided view of x, with index tables on up to two axes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from math import prod
from typing import Any

import numpy as np

from cuperm._fuse.factors import Factors, Offsets
from cuperm._indices.static import StaticIndices, by_name, inverse_indices
from cuperm._indices.statistics import FILL
from cuperm._layout import VECTOR_BYTES, Layout
from cuperm._ops.epilogue import number_type, summing
from cuperm._ops.op import Array, Caller, Calls, Dtypes, Op, Primitives, Shape
from cuperm._task import IDENTITY, Lookup, Task, Views

Axes = tuple[tuple[int, int], ...]  # The extent of each axis, and its stride in elements

_SUM = "the backward pass of a chain with repeats"

_numbers = count()


@dataclass(eq=False)
class Route:
    """The views and index tables that take one input layout to a C-contiguous result.

    The route owns its cached calls, so they are freed with it.
    """

    x: Axes
    y: Axes
    origin: int = 0  # The offset in the input, in elements, at which the view `x` starts
    lookup: Lookup | None = None
    static: StaticIndices | None = None
    is_dense: bool = True  # The input must be C-contiguous, and is copied first if it is not.
    calls: Calls = field(default_factory=Calls)


class Chain:
    """The mapping that a function applies to a C-contiguous input of one shape, and its routes."""

    def __init__(self, shapes: tuple[Shape, Shape], factors: Factors, forward: Route) -> None:
        # `shapes` holds the shape of the input and then that of the result.
        self.shapes, self.size = shapes, prod(shapes[0])
        self.factors, self.forward = factors, forward
        self.backward: Route | None = None  # This is None until a gradient is required.
        # A compiled backward pass refers to the chain by this key. Such a graph may be cached on
        # disk, so the key includes the shapes, which are all that the graph knows of the chain.
        self.key = f"chain:{next(_numbers)}:{shapes}"
        by_name[self.key] = self

    @cached_property
    def as_take(self) -> tuple[tuple[int, int, int], Offsets]:
        """The chain as a take, for when no kernel runs.

        This is a 3-D shape for the input, and the indices to take along its second axis.
        """
        base, (*each,) = self.factors
        if 0 in self.shapes[1]:
            return (1, self.size, 1), np.empty(0, np.int64)
        rows = run = 1
        if each and each[0].table is None and 0 < each[0].stride * each[0].steps == self.size:
            is_batch_axis = base + sum(factor.reach for factor in each[1:]) < each[0].stride
            rows = each.pop(0).steps if is_batch_axis else 1
        if each and each[-1].table is None and each[-1].stride == 1:
            offsets = Factors(base, tuple(each[:-1])).offsets()
            is_aligned = not (offsets[offsets != FILL] % each[-1].steps).any()
            if is_aligned and self.size // rows % each[-1].steps == 0:
                run = each.pop().steps
        offsets = Factors(base, tuple(each)).offsets()
        # Floor division leaves FILL, which is -1, unchanged.
        return (rows, self.size // rows // run, run), offsets // run

    @cached_property
    def inverse_take(self) -> Offsets:
        """The inverse of the indices in `as_take`, which must not repeat."""
        (_, size, _), indices = self.as_take
        return inverse_indices(indices, size)


class ChainOp(Op):
    """Applies a chain or, with `inverse`, its adjoint.

    For an input of another layout, `route` replaces the chain's own route.
    """

    is_exportable = False

    def __init__(self, chain: Chain, inverse: bool, route: Route | None = None) -> None:
        if route is None:
            route = chain.backward if inverse else chain.forward
        assert route is not None
        self.chain, self.route, self.inverse, self.settings = chain, route, inverse, (inverse,)
        self.static, self.calls = route.static, route.calls
        self.sums = route.lookup is not None and route.lookup.inverse

    @property
    def is_warm(self) -> bool:
        return bool(self.chain.forward.calls or self.calls)

    @property
    def constant(self) -> Chain:
        return self.chain

    def result(self, x: Array) -> Shape:
        if tuple(x.shape) != (learned := self.chain.shapes[self.inverse]):
            raise ValueError(f"x has shape {tuple(x.shape)}; this was learned for {learned}")
        if self.sums:
            number_type(x.dtype, "the gradient", _SUM)
        return self.chain.shapes[not self.inverse]

    def lower(self, dtypes: Dtypes, x: Layout, y: Layout) -> Task:
        route, size = self.route, x.itemsize
        x_view, y_view = (
            Layout(tuple(n for n, _ in axes), tuple(size * s for _, s in axes), size, misalignment)
            for axes, misalignment in ((route.x, size * route.origin % VECTOR_BYTES), (route.y, 0))
        )
        epilogue = summing(dtypes["x"], _SUM, x, y) if self.sums else IDENTITY
        views = Views(x_view, y_view, size * route.origin, route.is_dense)
        return Task(x, y, route.lookup, epilogue, views)

    def reference(self, library: Primitives, x: Any) -> Any:
        (rows, size, run), indices = self.chain.as_take
        if not self.inverse:
            y = library.take_or_fill(x.reshape(rows, size, run), indices, 1)
        elif self.sums:
            y = library.add_at(x.reshape(rows, len(indices), run), indices, size, 1)
        else:
            y = library.take_or_fill(x.reshape(rows, len(indices), run), self.chain.inverse_take, 1)
        return y.reshape(self.chain.shapes[not self.inverse])

    def adjoint(self, shape: Sequence[int]) -> Op:
        return ChainOp(self.chain, not self.inverse)

    def batched(self, call: Caller, count: int, x: Any) -> Any:
        raise NotImplementedError("under a transform, fuse runs the function itself")
