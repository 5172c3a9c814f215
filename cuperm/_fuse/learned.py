"""What a function does to arrays of one shape, and the quickest way to do the same."""

import time
from functools import partial
from math import prod
from typing import Any, NamedTuple

from cuperm._cache import Cache
from cuperm._functions import take
from cuperm._fuse.factoring import expanded, factored
from cuperm._fuse.learning import Function, Teacher
from cuperm._fuse.rearranging import adjoint_route, fitted_route, inverse_of
from cuperm._fuse.routes import forward_route
from cuperm._indices.mapping import FILL
from cuperm._launch.tables import captured
from cuperm._libraries.examples import Examples, position_type
from cuperm._ops.chains import ByChain, Chain

Strides = tuple[int, ...] | None  # in items; None if C-contiguous

TIMED_ENTRIES = 2**18  # a table this long may be slower than the function itself
MARGIN = 1.2  # by which the function must win, since one timing is not exact
MAX_WAYS = 16


class Way(NamedTuple):
    """`apply(how, x, None, out)` gives the result."""

    apply: Any
    how: Any

    def run(self, x: Any) -> Any:
        return self.apply(self.how, x, None, None)


class Learned:
    """It holds neither the function nor any array of the caller's."""

    def __init__(self, function: Function, arrays: Examples, adapter: Any) -> None:
        self._arrays, self._adapter, self.refund = arrays, adapter, 0.0
        # For each layout and need of a gradient; None where the function itself is quicker
        self.ways = Cache(MAX_WAYS)
        teacher = Teacher(function, arrays)
        sources, self._shape = teacher.sources()
        factors = factored(sources, arrays)
        forward = factors and forward_route(factors)
        self._chain = (
            Chain((arrays.shape, self._shape), factors, forward) if factors and forward else None
        )
        self._flat = None if self._chain else sources.reshape(self._shape)
        self._has_gradient = False
        del sources
        teacher.verify(self._way(None, False).run)

    def prepare(self, function: Function, strides: Strides, differentiates: bool) -> Way | None:
        arrays, chain = self._arrays, self._chain
        if differentiates and not self._has_gradient:
            if chain:
                chain.backward = adjoint_route(chain, arrays)
            if chain and not chain.backward:
                sources = expanded(chain.factors, arrays, position_type(chain.size))
                self._flat = sources.reshape(self._shape)
            Teacher(function, arrays).verify_gradient(self._way(None, True).run, self._shape)
            self._has_gradient = True
        is_slower = self._is_doubtful(differentiates) and self._is_slower(function, differentiates)
        way = None if is_slower else self._way(strides, differentiates)
        arrays.wait()  # so that any stream may read a flat table
        self.ways.add((strides, differentiates), way)
        return way

    def explain(self, x: Any, way: Way | None) -> str:
        lines, entries = [], prod(self._shape)
        if self._chain:
            lines.append(f"learned: {self._chain.factors}")
            entries = max((table.size for table in self._chain.factors.tables), default=0)
        nbytes = 4 * entries if self._flat is None else self._flat.nbytes
        size = f"a flat table of {entries:,} entries, in up to {nbytes:,} bytes"
        if entries >= TIMED_ENTRIES or entries == prod(self._shape) > 1:
            lines.append(f"it does not factor{' further' * bool(lines)}: {size}")
        if way is None:
            lines.append("no kernel: the function itself is faster, so it runs")
        elif isinstance(way.how, ByChain):
            lines.append(self._adapter.explain(way.how, x))
        else:
            lines.append(f"it runs as a take, by a flat table of {nbytes:,} bytes")
        return "\n".join(lines)

    def _way(self, strides: Strides, differentiates: bool) -> Way:
        chain = self._chain
        if not chain or (differentiates and not chain.backward):
            return Way(partial(_by_flat_table, self._arrays), self._flat)
        route = fitted_route(chain, strides, self._arrays) if strides else None
        return Way(self._adapter.apply, ByChain(chain, False, route))

    def _is_doubtful(self, differentiates: bool) -> bool:
        chain = self._chain
        # The function's own sums may be neither repeatable nor rounded once.
        if differentiates and self._sums():
            return False
        routes = [chain.forward, *[chain.backward] * differentiates] if chain else [None]
        return any(not r or (r.order and r.order.length >= TIMED_ENTRIES) for r in routes)

    def _sums(self) -> bool:
        if self._chain and self._chain.backward:
            return ByChain(self._chain, True).sums
        assert self._flat is not None
        return inverse_of(self._flat.reshape(-1), prod(self._arrays.shape), self._arrays) is None

    def _is_slower(self, function: Function, differentiates: bool) -> bool:
        arrays: Any = self._arrays
        x, y = (arrays.empty(shape, arrays.dtype) for shape in (arrays.shape, self._shape))
        arrays.bits(x)[...] = arrays.bits(y)[...] = 0

        def seconds(f: Function) -> float:
            arrays.wait()
            start = time.perf_counter()
            arrays.gradient(f, x, y) if differentiates else f(x)
            arrays.wait()
            return time.perf_counter() - start

        rivals = (
            self._way(None, differentiates).run,
            lambda x: self._adapter.itself(function, x, (), {}),
        )
        ours, theirs = (min(seconds(each) for _ in range(3)) for each in rivals)
        return ours > MARGIN * theirs


def _by_flat_table(arrays: Examples, table: Any, x: Any, _: None, out: Any) -> Any:
    if not arrays.is_capturing():
        arrays.note_use(table)
    elif not any(each is table for each in captured):
        captured.append(table)
    with arrays.unhooked():
        return take(x.reshape(-1), table, pad_index=FILL, check=False, out=out)
