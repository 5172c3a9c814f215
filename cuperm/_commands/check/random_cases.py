"""The random cases of `cuperm check --full`. Each follows from the seed and its number alone."""

from dataclasses import asdict, replace
from math import prod
from random import Random

import numpy as np

from cuperm._commands.chains import random_steps
from cuperm._commands.check.case import Case
from cuperm._commands.check.chain_case import ChainCase
from cuperm._commands.check.given_case import GivenCase
from cuperm._commands.check.given_cases import ENTRIES
from cuperm._commands.indices import BLOCK

# Repeats are weights.
_WRITABLE_VIEWS = [
    *["dense"] * 10,
    *["columns", "padded", "swap01"] * 2,
    *["stepped", "reversed", "channels_last", "upside_down", "mirrored"],
]
_EXTENTS = [1, 2, 3, 4, 5, 7, 8, 15, 16, 17, 31, 33, 46, 64, 100, 129, 255, 256, 257, 1001, 2051]
_LONG_EXTENTS = [
    4096,
    14_336,
    50_257,
    65_536,
    65_537,
    76_800,
    2**17,
    151_937,
    250_000,
    900_001,
    2**20,
    1_200_001,
]
_FUNCTIONS = [
    *["table", "transpose"] * 4,
    *["compiled in", "one-off", "copy", "add"] * 2,
    *["forward", "inverse"],
    *["map"] * 4,
    *["adjoint"] * 5,
    *["given"] * 10,
    *["chain"] * 5,
]
_SUMMABLE = [
    *["uint8", "int8", "float16", "int16", "uint16", "float32", "int32", "uint32"],
    *["float64", "int64", "uint64"],
]
_ITEM_SIZES = {
    **{name: int(name.lstrip("uintfloa")) // 8 for name in _SUMMABLE},
    **{"bool": 1, "float8_e4m3fn": 1, "bfloat16": 2, "complex64": 8, "complex128": 16},
}


def random_case(seed: int, number: int, max_bytes: int) -> Case:
    draw = Random(f"{seed} {number}")
    function = draw.choice(_FUNCTIONS)
    dtype = draw.choice(_SUMMABLE if function == "add" else [*_ITEM_SIZES, "complex128"])
    shape = _shape(draw, max_bytes // _ITEM_SIZES[dtype])
    x = draw.choice([*_WRITABLE_VIEWS, "broadcast"])
    aliases = [] if x == "broadcast" else ["x", "x", "x", "shifted"]
    out = draw.choice([*[None] * 8, *_WRITABLE_VIEWS, *aliases])
    offsets = [draw.choice([0, 0, draw.randrange(16)]) for _ in range(2)]
    case = Case(
        shape,
        _ITEM_SIZES[dtype],
        x=x,
        out=out,
        dtype=dtype,
        offsets=(offsets[0], offsets[1] if out else 0),
    )
    axes = range(len(shape))
    match function:
        case "transpose":
            return replace(case, axes=tuple(draw.sample(axes, len(axes))))
        case "copy":
            return replace(case, axes=tuple(axes))
        case "chain":
            if prod(shape) > 2**20:  # so that its table is one that the host makes
                case = replace(case, shape=_shape(draw, 2**20))
            is_adjoint = dtype in (*_SUMMABLE, "complex128") and draw.random() < 0.5
            chained = ChainCase(**asdict(case), steps=random_steps(draw, case.shape))
            return replace(chained, adjoint=is_adjoint)
        case "add":
            z = draw.choice([*_WRITABLE_VIEWS, "broadcast", *["flipped"] * 6])
            return replace(case, add=dtype, dtype=None, z=z)
    axis = draw.choice([-1, -1, draw.choice(axes)])
    if function in ("map", "adjoint"):
        return _as_map(draw, replace(case, axis=axis, adjoint=function == "adjoint"))
    case = replace(case, axis=axis, perm=_pattern(draw, shape[axis]))
    if function == "given":
        return _with_given_indices(draw, GivenCase(**asdict(case)))
    if function in ("forward", "inverse"):  # which takes neither `out` nor a negative stride
        x = "dense" if x in ("upside_down", "mirrored") else x
        case = replace(case, x=x, out=None, offsets=(offsets[0], 0))
        return replace(case, module="forward" if function == "forward" else "inverse")
    return replace(case, specialize=function == "compiled in", one_off=function == "one-off")


def _as_map(draw: Random, case: Case) -> Case:
    kinds = ["distinct", "sorted", "runs"]
    if not case.adjoint or case.dtype in (*_SUMMABLE, "complex64", "complex128"):
        kinds += ["random", "random", "skewed", "stretched"]
    size, kind = case.shape[case.axis], draw.choice(kinds)
    count = max(1, round(size * draw.choice([0.01, 0.3, 0.7, 1, 1, 1.3, 2])))
    if prod(case.shape) < 2000 and draw.random() < 0.5:
        count *= 20
    take = f"{draw.choice(['', '', 'masked '])}{kind} {count}"
    return replace(case, take=take, specialize=draw.random() < 0.25)


def _with_given_indices(draw: Random, case: GivenCase) -> GivenCase:
    shape, axis, size = list(case.shape), case.axis % len(case.shape), case.shape[case.axis]
    function = draw.choice(["permute", "inverse", "take", "take_along_axis"])
    own_axes = draw.choice([0, axis + 1, axis + 1, len(shape)])
    given = [n if a < own_axes and draw.random() < 0.9 else 1 for a, n in enumerate(shape)]
    given[axis], views = size, [*_WRITABLE_VIEWS, *["dense"] * 20]
    entry = draw.choice([e for e in [*ENTRIES[:2] * 5, *ENTRIES] if size <= np.iinfo(e).max])
    chance = draw.random()
    check = chance < 0.25 or (chance < 0.6 and "assert")
    case = replace(case, function=function, entry=entry, check=check)  # type: ignore[arg-type]
    if function in ("permute", "inverse"):
        return replace(case, given=tuple(given) if own_axes else (size,), z=draw.choice(views))

    given[axis] = count = max(1, round(size * draw.choice([0.01, 0.3, 0.7, 1, 1, 2])))
    if function == "take":
        given = draw.choice([[count], [count], [count // 3 + 1, 3], [2, 1, count // 2 + 1]])
    elif (other := draw.randrange(len(shape))) != axis and draw.random() < 0.3:
        shape[other] = 1
    case = replace(
        case, shape=tuple(shape), given=tuple(given), z=draw.choice([*views, "broadcast"])
    )
    pad = draw.choice([None, None, size, 0 if entry[0] == "u" else -1])
    case = replace(case, pad=pad, take=draw.choice(["random", "skewed", "stretched", "distinct"]))
    if case.dtype not in (*_SUMMABLE, "complex64", "complex128") or draw.random() < 0.4:
        return case
    # A backward pass takes neither `out` nor a negative stride.
    x, z = ("dense" if v in ("upside_down", "mirrored") else v for v in (case.x, case.z))
    return replace(case, adjoint=True, x=x, z=z, out=None, offsets=(case.offsets[0], 0))


def _shape(draw: Random, max_items: int) -> tuple[int, ...]:
    if (length := draw.choice(_LONG_EXTENTS)) <= max_items and draw.random() < 0.35:
        most = max_items // length
        return draw.choice([most, most, draw.randint(1, most)]), length
    while True:
        shape = draw.choices(_EXTENTS, k=draw.choice([1, 2, 2, 2, 3, 3, 4, 5]))
        if prod(shape) <= max_items:
            break
    if draw.random() < 0.7:  # or most would be small enough for the direct gather
        shape[0] *= max(1, max_items // prod(shape) // draw.randint(1, 8))
    return tuple(shape)


def _pattern(draw: Random, n: int) -> str:
    patterns = ["reverse", "roll", "negation"]
    patterns += ["interleave", "pairs"] * (n % 2 == 0) + ["blocks"] * (n % BLOCK == 0)
    pattern = draw.choice(patterns + ["bit_reversal"] * (n.bit_count() == 1))
    return draw.choice(["random", "random", pattern, f"nearly {pattern}"])
