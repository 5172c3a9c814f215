"""Turns the options of `cuperm run` into a case."""

import os
import re

import numpy as np

from cuperm import Permutation, _files
from cuperm._commands.backends import DTYPES, TORCH_ONLY_DTYPES
from cuperm._commands.cases import IndexMapCase, PermutationCase, TransposeCase
from cuperm._commands.cases.arena import Shape, with_extent
from cuperm._commands.cases.indices import index_map_of
from cuperm._indices.validation import checked_length
from cuperm._ops import rules

DEFAULT_SHAPE = (10, 36)


def check_dtype(name: str, backend: str) -> None:
    known = DTYPES + (TORCH_ONLY_DTYPES if backend == "torch" else [])
    if name not in known:
        listed = ", ".join(known)
        raise ValueError(f"--dtype is {name!r}; with {backend} it must be one of {listed}")


def transposition(shape: Shape | None, dtype: str, axes: tuple[int, ...]) -> TransposeCase:
    if shape is None and len(axes) != len(DEFAULT_SHAPE):
        raise ValueError(f"--transpose names {len(axes)} axes; give a --shape with as many")
    shape = shape or DEFAULT_SHAPE
    return TransposeCase(shape, dtype, rules.checked_axes(len(shape), axes))


def index_map(shape: Shape | None, dtype: str, axis: int, count: int, seed: int) -> IndexMapCase:
    shape, axis = _shape_and_axis(shape, axis)
    if count and not shape[axis]:
        raise ValueError(f"--take is {count}, but axis {axis} has no place to take; use 0")
    drawn = index_map_of(f"random {count}", shape[axis], np.random.default_rng(seed))
    return IndexMapCase(shape, dtype, axis, drawn)


def permutation(
    shape: Shape | None, dtype: str, axis: int, perm: str, seed: int, one_based: bool
) -> PermutationCase:
    extents, axis = _shape_and_axis(shape, axis)
    p = _permutation(perm, extents[axis], seed, one_based)
    extents = shape or with_extent(extents, axis, len(p))
    rules.check_axis(extents, axis, len(p))
    return PermutationCase(extents, dtype, axis, p)


def demand(shape: Shape | None, axis: int, take: int | None) -> tuple[Shape, int]:
    """Returns the largest array's shape and the number of indices, before either is made."""
    shape, axis = _shape_and_axis(shape, axis)
    count = shape[axis] if take is None else take
    return with_extent(shape, axis, max(shape[axis], count)), count


def _shape_and_axis(shape: Shape | None, axis: int) -> tuple[Shape, int]:
    shape = shape or DEFAULT_SHAPE
    axis = rules.axis_within(len(shape), axis)
    checked_length(shape[axis], "the axis's length")
    return shape, axis


def _permutation(perm: str, length: int, seed: int, one_based: bool) -> Permutation:
    named = {
        "random": lambda n: Permutation.random(n, seed),
        "reverse": Permutation.reverse,
        "interleave": Permutation.interleave,
        "bit-reversal": Permutation.bit_reversal,
    }
    if perm in named:
        if one_based:
            raise ValueError("--one-based goes with a list or a file of indices")
        try:
            return named[perm](length)
        except ValueError as error:
            raise ValueError(f"--perm {perm} needs another --shape, since {error}") from None
    if re.fullmatch(r"[-0-9,;\s\[\]()]*", perm):
        return Permutation(_files.parse(perm, one_based, "--perm"))
    if not os.path.exists(perm):
        raise ValueError(
            f"--perm is {perm!r:.200}, and there is no such file; it must be {', '.join(named)}, "
            "a list like 2,0,1, or a file"
        )
    return Permutation.load(perm, one_based=one_based)
