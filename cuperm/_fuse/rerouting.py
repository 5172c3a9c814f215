"""Routes for other input layouts and for the adjoint, found by factoring new offsets."""

from typing import Any

from cuperm._fuse.chain import Chain, Route
from cuperm._fuse.examples import Examples, chunks, index_dtype
from cuperm._fuse.factoring import expanded, factored
from cuperm._fuse.routes import forward_route, summing_route
from cuperm._indices.statistics import FILL
from cuperm._layout import Layout, dense_strides


def route_for_strides(chain: Chain, strides: tuple[int, ...], arrays: Examples) -> Route | None:
    """Returns the route from an input with these strides, which are in elements.

    Returns None if such an input must first be copied to a contiguous array.
    """
    shape, result_shape = chain.shapes
    if 0 in (*shape, *result_shape):
        return None
    lowest, end = Layout(shape, strides, 1, 0).span
    offsets = expanded(chain.factors, arrays, max(chain.size, end - lowest))
    for part in chunks(len(offsets)):
        positions, total = offsets[part], -lowest
        for extent, dense, stride in zip(shape, dense_strides(shape), strides, strict=True):
            total = total + positions // dense % extent * (stride if extent > 1 else 0)
        offsets[part] = arrays.xp.where(positions == FILL, FILL, total)
    factors = factored(offsets, arrays)
    return factors and forward_route(factors, lowest, is_dense=False)


def adjoint_route(chain: Chain, arrays: Examples) -> Route | None:
    """Returns the route of the backward pass, or None if its table would be too large.

    If no element is repeated, the adjoint is itself a chain.
    """
    inverse = inverse_of(expanded(chain.factors, arrays, chain.size), chain.size, arrays)
    if inverse is None:
        return summing_route(chain.factors, chain.size)
    factors = factored(inverse, arrays)
    return factors and forward_route(factors)


def inverse_of(sources: Any, size: int, arrays: Examples) -> Any:
    """Returns the inverse mapping, or None if a source repeats."""
    inverse = arrays.empty((size + 1,), dtype := index_dtype(len(sources)))
    inverse[...] = FILL
    for part in chunks(len(sources)):  # FILL is -1, so it writes to the spare last element.
        inverse[sources[part]] = arrays.arange(part.start, part.stop, dtype)
    return inverse[:-1] if count_copies(inverse[:-1]) == count_copies(sources) else None


def count_copies(sources: Any) -> int:
    """Counts the elements that are copied from the input, as opposed to filled with zero."""
    return sum(int((sources[part] != FILL).sum()) for part in chunks(len(sources)))
