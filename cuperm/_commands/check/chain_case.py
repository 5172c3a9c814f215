"""Checked calls of what `fuse` learns."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

import cuperm
from cuperm._backends import backend_for
from cuperm._commands.chains import Step, moved
from cuperm._commands.check.case import Arena, Case
from cuperm._fuse.chain import Chain, ChainOp
from cuperm._fuse.examples import Examples
from cuperm._fuse.factoring import factored
from cuperm._fuse.rearranging import adjoint_route, fitted_route
from cuperm._fuse.routes import forward_route
from cuperm._indices.statistics import FILL


@dataclass(frozen=True)
class ChainCase(Case):
    """Unless it `learns`, it is factored on the host, which spares each library's own kernels."""

    steps: tuple[Step, ...] = ()
    learns: bool = False

    def __str__(self) -> str:
        how = "fused" if self.learns else "the adjoint of" if self.adjoint else "factored"
        return f"{self._arrays()}, {how} {self.steps}"

    @cached_property
    def _sources(self) -> NDArray[np.int64]:
        positions = np.arange(1, prod(self.shape) + 1).reshape(self.shape)
        return np.ascontiguousarray(moved(positions, self.steps) - 1)

    @cached_property
    def arena(self) -> Arena:
        shapes = self.shape, self._sources.shape
        return self._placed(*(shapes[::-1] if self.adjoint else shapes))

    @cached_property
    def _op(self) -> ChainOp:
        arrays, x = Examples(self._sources), self.arena.inputs[0].layout
        factors = factored(self._sources.ravel(), arrays)
        assert factors
        forward = forward_route(factors)
        assert forward
        chain = Chain((self.shape, self._sources.shape), factors, forward)
        chain.backward = adjoint_route(chain, arrays) if self.adjoint else None
        if self.adjoint or x.walks_like(x.fresh()):
            return ChainOp(chain, self.adjoint)
        strides = tuple(stride // self.itemsize for stride in x.strides)
        return ChainOp(chain, False, fitted_route(chain, strides, arrays))

    def op(self) -> ChainOp:
        return self._op

    def call(self, device: str) -> Callable[..., Any]:
        if self.learns:
            return cuperm.fuse(partial(moved, steps=self.steps))
        return lambda x, out=None: backend_for(x).apply(self._op, x, (), out)

    def _result(self, x: NDArray[Any], *others: NDArray[Any]) -> NDArray[Any]:
        sources, spare = self._sources, np.zeros(prod(self.shape) + 1, x.dtype)  # for a FILL
        if not self.adjoint:
            spare[:FILL] = x.ravel()
            return spare[sources]
        if not self._op.sums:
            spare[sources] = x
            return spare[:FILL].reshape(self.shape)
        totals, terms = self._summable(x, spare.shape)
        np.add.at(totals, sources, terms)
        return totals[:FILL].astype(terms.dtype).view(x.dtype).reshape(self.shape)


def chain_cases(fill_bytes: int) -> Iterator[ChainCase]:
    def both_ways(
        item: tuple[int, ...], dtype: str, *steps: Step, **how: Any
    ) -> Iterator[ChainCase]:
        size = np.dtype(dtype).itemsize
        shape = (max(2, fill_bytes // (prod(item) * size)), *item)
        for adjoint in (False, True):
            yield ChainCase(shape, size, steps=steps, dtype=dtype, adjoint=adjoint, **how)

    rolls = ("roll", 1, 3), ("roll", 2, 5)
    for dtype in ("uint8", "float16", "float32", "float64", "complex128"):
        # A table that picks the row, beside one within it
        yield from both_ways((131, 144), dtype, ("shuffle", 1), ("shuffle", 2))
        pads = (("pad", axis, 2, 3, "constant") for axis in (1, 2))
        yield from both_ways((130, 129), dtype, *pads, ("shuffle", 2), x="offset")
        wide = 2100 // np.dtype(dtype).itemsize + 1
        yield from both_ways((131, wide), dtype, ("pad", 1, 1, 2, "constant"), ("shuffle", 2))
    yield from both_ways(
        (131, 129), "float16", *(("pad", axis, 3, 3, "reflect") for axis in (1, 2))
    )
    yield from both_ways(
        (132, 128), "float16", *(("pad", axis, 3, 3, "reflect") for axis in (1, 2))
    )
    # Sums in runs
    for dtype, mode in (("int8", "reflect"), ("float32", "edge"), ("complex64", "wrap")):
        pads = (("pad", axis, 2, 3, mode) for axis in (1, 2))
        yield from both_ways((91, 101), dtype, *pads, out="offset")
    yield from both_ways(
        (131, 3, 129), "float32", ("roll", 1, 3), ("pad", 3, 1, 0, "constant"), ("shuffle", 3)
    )
    yield from both_ways((2400, 7), "uint8", ("pad", 1, 1, 0, "constant"), ("shuffle", 2))
    yield from both_ways((521, 511, 2), "uint8", *rolls, ("transpose", 0, 3, 2, 1))
    yield from both_ways(
        (7, 2, 11, 16), "float32", *rolls, ("roll", 3, 1), x="padded", out="padded"
    )
    # A table for each section, whose adjoint adds segments
    for length, dtype in ((200, "float16"), (201, "float32")):
        yield from both_ways((90, length), dtype, ("cat", 1, (("shuffle", 2),)))
    # Tiles that flip
    for dtype in ("uint8", "float32"):
        yield from both_ways((144, 80), dtype, ("flip", 2), ("transpose", 0, 2, 1), out="x")
    yield from both_ways((40, 50, 3), "uint8", ("flip", 2), ("transpose", 0, 2, 1, 3))
    yield from both_ways((30, 20), "float32", ("repeat", 1, 2), ("repeat", 2, 2), x="transposed")
    windows = ("reshape", -1, 2, 7, 2, 7, 32), ("transpose", 0, 1, 3, 2, 4, 5)
    yield ChainCase((9, 14, 14, 32), 2, steps=(*rolls, *windows), dtype="float16", learns=True)
