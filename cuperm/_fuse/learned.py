"""What a function does to arrays of one shape, and the quickest way to do the same."""

import time
from functools import partial
from math import prod
from typing import Any, NamedTuple

from cuperm._cache import Cache
from cuperm._functions import take
from cuperm._fuse.chain import Chain, ChainOp
from cuperm._fuse.examples import Called, Examples, RefusedError, UnvouchedError
from cuperm._fuse.factoring import expanded, factored
from cuperm._fuse.learning import Function, Teacher
from cuperm._fuse.rearranging import adjoint_route, count_copies, fitted_route, inverse_of
from cuperm._fuse.routes import forward_route
from cuperm._indices.statistics import FILL
from cuperm._runtime.tables import captured

Strides = tuple[int, ...] | None  # in items; None if C-contiguous

TIMED_ENTRIES = 2**18  # a table this long may be slower than the function itself
MARGIN = 1.2  # by which the function must win, since one timing is not exact
MAX_WAYS = 16


class Way(NamedTuple):
    """`apply(how, x, (), out)` gives the result."""

    apply: Any
    how: Any


class Learned:
    """It holds no array of the caller's. With a `doubt`, the function itself must run."""

    def __init__(self, arrays: Examples) -> None:
        self._arrays, self.refund, self.doubt = arrays, 0.0, ""
        self.ways = Cache(MAX_WAYS)  # for each layout and need of a gradient, or None
        self._guards: list[tuple[Any, object]] = []
        self._shape: Any = None
        self._has_gradient, self._copies = False, 0

    def still_holds(self) -> bool:
        """Whether all that the function has read is what it was."""
        try:
            for read, value in self._guards:
                if read() is not value:
                    return False
        except ValueError:  # a variable in its closure has been deleted
            return False
        return True

    def prepare(self, called: Called, strides: Strides, differentiates: bool) -> Way | None:
        """None if the function itself is to run."""
        arrays = self._arrays
        if self._shape is None:
            self._learn(called)
        if differentiates and not self._has_gradient:
            Teacher(called, arrays).verify_gradient(self._shape, self._copies)
            if (chain := self._chain) and arrays.has_kernels:
                chain.backward = adjoint_route(chain, arrays)
                if not chain.backward:
                    self._flat = expanded(chain.factors, arrays, chain.size).reshape(self._shape)
            self._has_gradient = True
        if not arrays.has_kernels or self._is_slower(called, differentiates):
            return None
        way = self._way(strides, differentiates)
        arrays.wait()  # so that any stream may read a flat table
        return way

    def _learn(self, called: Called) -> None:
        arrays = self._arrays
        try:
            sources = (teacher := Teacher(called, arrays)).sources()
        except RefusedError:
            with arrays.without_autocast():  # which leaves only the function's own faults
                Teacher(called, arrays).sources()
            raise UnvouchedError("is cast by autocast") from None
        shapes, factors = (arrays.shape, teacher.result_shape), factored(sources, arrays)
        forward = factors and forward_route(factors)
        self._chain = Chain(shapes, factors, forward) if factors and forward else None
        self._flat = sources.reshape(shapes[1]) if arrays.has_kernels and not forward else None
        self._copies = count_copies(sources)
        self._guards, self._shape = [*teacher.sandbox.guards.values()], shapes[1]

    def explain(self, x: Any, way: Way | None) -> str:
        if self.doubt and way is None:
            return f"nothing is learned: the function {self.doubt}, so it runs"
        lines, entries = [], prod(self._shape)
        if self._chain:
            lines.append(f"learned: {self._chain.factors}")
            entries = max((table.size for table in self._chain.factors.tables), default=0)
        nbytes = 4 * entries if self._flat is None else self._flat.nbytes
        size = f"a flat table of {entries:,} entries, in up to {nbytes:,} bytes"
        if entries >= TIMED_ENTRIES or entries == prod(self._shape) > 1:
            lines.append(f"it does not factor{' further' * bool(lines)}: {size}")
        if way is None:
            on_gpu = self._arrays.has_kernels
            why = "the function itself is faster" if on_gpu else "x is on no NVIDIA GPU"
            lines.append(f"no kernel: {why}, so the function runs")
        elif isinstance(way.how, ChainOp):
            lines.append(self._arrays.backend.explain(way.how, x))
        else:
            lines.append(f"it runs as a take, by a flat table of {nbytes:,} bytes")
        return "\n".join(lines)

    def _way(self, strides: Strides, differentiates: bool) -> Way:
        chain = self._chain
        if not chain or (differentiates and not chain.backward):
            return Way(partial(_by_flat_table, self._arrays), self._flat)
        route = fitted_route(chain, strides, self._arrays) if strides else None
        return Way(self._arrays.backend.apply, ChainOp(chain, False, route))

    def _sums(self) -> bool:
        if self._chain and self._chain.backward:
            return ChainOp(self._chain, True).sums
        assert self._flat is not None
        return inverse_of(self._flat.reshape(-1), prod(self._arrays.shape), self._arrays) is None

    def _is_slower(self, called: Called, differentiates: bool) -> bool:
        arrays: Any = self._arrays
        chain = self._chain
        routes = [chain.forward, *[chain.backward] * differentiates] if chain else [None]
        is_long = any(not r or (r.static and r.static.length >= TIMED_ENTRIES) for r in routes)
        # The function's own sums may be neither repeatable nor rounded once.
        if not is_long or (differentiates and self._sums()):
            return False
        x, y = (arrays.empty(shape, arrays.dtype) for shape in (arrays.shape, self._shape))
        arrays.bits(x)[...] = arrays.bits(y)[...] = 0

        def seconds(f: Function) -> float:
            arrays.wait()
            start = time.perf_counter()
            arrays.gradient(f, x, y) if differentiates else f(x)
            arrays.wait()
            return time.perf_counter() - start

        apply, how = self._way(None, differentiates)
        rivals = (lambda x: apply(how, x, (), None), lambda x: arrays.itself(called, x, True))
        ours, theirs = (min(seconds(each) for _ in range(3)) for each in rivals)
        return ours > MARGIN * theirs


def _by_flat_table(arrays: Examples, table: Any, x: Any, _: object, out: Any) -> Any:
    if not arrays.is_capturing():
        arrays.note_use(table)
    elif not any(each is table for each in captured):
        captured.append(table)
    with arrays.unhooked():
        return take(x.reshape(-1), table, pad_index=FILL, check=False, out=out)
