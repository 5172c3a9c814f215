"""What the options of `cuperm run` describe."""

import os
import re
from dataclasses import dataclass

import numpy as np
import torch

from cuperm import IndexMap, Permutation, _files
from cuperm._commands.indices import map_of
from cuperm._indices.validation import checked_length
from cuperm._ops import rules

REFERENCE_SHAPE = (10, 36)

DTYPES = [
    *["bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"],
    *["float16", "float32", "float64", "complex64", "complex128"],
]
TORCH_ONLY_DTYPES = ["bfloat16", "float8_e4m3fn", "float8_e5m2"]


@dataclass(frozen=True)
class Request:
    """A permutation or a map of `axis`, or if there is none, a transposition by `axes`."""

    shape: tuple[int, ...]
    permutation: Permutation | IndexMap | None = None
    axis: int | None = None
    axes: tuple[int, ...] = ()


def parse_transposition(shape: tuple[int, ...] | None, axes: tuple[int, ...]) -> Request:
    if shape is None and len(axes) != len(REFERENCE_SHAPE):
        raise ValueError(f"--transpose names {len(axes)} axes; give a --shape with as many")
    shape = shape or REFERENCE_SHAPE
    return Request(shape, axes=rules.checked_axes(len(shape), axes))


def index_count(shape: tuple[int, ...] | None, axis: int) -> int:
    """Before any is made."""
    extents = shape or REFERENCE_SHAPE
    return checked_length(extents[rules.axis_within(len(extents), axis)], "the axis's length")


def parse_permutation(
    shape: tuple[int, ...] | None, axis: int, perm: str, seed: int, one_based: bool
) -> Request:
    named = {
        "random": lambda n: Permutation.random(n, seed),
        "reverse": Permutation.reverse,
        "interleave": Permutation.interleave,
        "bit-reversal": Permutation.bit_reversal,
    }
    extents = list(shape or REFERENCE_SHAPE)
    axis = rules.axis_within(len(extents), axis)
    if perm in named:
        if one_based:
            raise ValueError("--one-based goes with a list or a file of indices")
        try:
            permutation = named[perm](extents[axis])
        except ValueError as error:
            raise ValueError(f"--perm {perm} needs another --shape, since {error}") from None
    else:
        permutation = _given(perm, one_based, list(named))
        if shape is None:
            extents[axis] = len(permutation)
    rules.check_axis(extents, axis, len(permutation))
    return Request(tuple(extents), permutation, axis)


def parse_map(shape: tuple[int, ...] | None, axis: int, count: int, seed: int) -> Request:
    shape = shape or REFERENCE_SHAPE
    axis = rules.axis_within(len(shape), axis)
    if count and not shape[axis]:
        raise ValueError(f"--take is {count}, but axis {axis} has no place to take; use 0")
    return Request(shape, map_of(f"random {count}", shape[axis], np.random.default_rng(seed)), axis)


def largest_shape(shape: tuple[int, ...] | None, axis: int, count: int) -> tuple[int, ...]:
    """Of a map's input and its result."""
    extents = list(shape or REFERENCE_SHAPE)
    extents[axis] = max(index_count(shape, axis), count)
    return tuple(extents)


def _given(perm: str, one_based: bool, names: list[str]) -> Permutation:
    if re.fullmatch(r"[-0-9,;\s\[\]()]*", perm):
        return Permutation(_files.parse(perm, one_based, "--perm"))
    if not os.path.exists(perm):
        raise ValueError(
            f"--perm is {perm!r:.200}, and there is no such file; it must be {', '.join(names)}, "
            "a list like 2,0,1, or a file"
        )
    return Permutation.load(perm, one_based=one_based)


def parse_dtype(name: str, backend: str) -> torch.dtype:
    known = DTYPES + (TORCH_ONLY_DTYPES if backend == "torch" else [])
    if name not in known:
        raise ValueError(
            f"--dtype is {name!r}; with {backend} it must be one of {', '.join(known)}"
        )
    dtype: torch.dtype = getattr(torch, name)
    return dtype
