"""The random cases of `cuperm check --full`. Each follows from the seed and its number alone."""

from dataclasses import replace
from math import prod
from random import Random
from typing import Any

import numpy as np

from cuperm._commands import cases
from cuperm._commands.cases.arena import Shape, itemsize_of, with_extent
from cuperm._commands.cases.chains import random_steps
from cuperm._commands.cases.indices import BLOCK
from cuperm._commands.cases.private import CopySlicesCase, FlipCase, FusedSumCase
from cuperm._commands.check.quick_cases import INDEX_DTYPES

# In these lists, an entry that is repeated is drawn more often.
_WRITABLE_VIEWS = [
    *["dense"] * 10,
    *["columns", "padded", "swap01"] * 2,
    *["stepped", "reversed", "channels_last", "upside_down", "mirrored"],
]
_EXTENTS = [1, 2, 3, 4, 5, 7, 8, 15, 16, 17, 31, 33, 46, 64, 100, 129, 255, 256, 257, 1001, 2051]
_LONG_EXTENTS = [
    *[4096, 14_336, 50_257, 65_536, 65_537, 76_800],
    *[2**17, 151_937, 250_000, 900_001, 2**20, 1_200_001],
]
_OPERATIONS = [
    *["table", "transpose"] * 4,
    *["compiled in", "permute", "copy", "add"] * 2,
    *["Permute.forward", "Permute.inverse"],
    *["map"] * 4,
    *["map adjoint"] * 5,
    *["device indices"] * 10,
    *["chain"] * 5,
    *["flip", "roll", "fused sum", "fused sum", "fused sum", "copy slices"],
]
_REALS = [
    *["uint8", "int8", "float16", "int16", "uint16", "float32", "int32", "uint32"],
    *["float64", "int64", "uint64"],
]
_SUMMABLE = [*_REALS, "complex64", "complex128"]
_DTYPES = [*_REALS, "bool", "float8_e4m3fn", "bfloat16", "complex64", *["complex128"] * 2]
_FLOATS = ["float32", "float32", "float16", "bfloat16", "float64"]
_FUSED_FLOATS = ["float32", "float16", "bfloat16"]
_SCATTER_PERIOD = 5  # One case in so many is a scatter.


def random_case(seed: int, number: int, max_bytes: int) -> cases.Case:
    draw = Random(f"{seed} {number}")
    operation = "scatter" if (number + 1) % _SCATTER_PERIOD == 0 else draw.choice(_OPERATIONS)
    dtypes = {"add": _REALS, "scatter": _DTYPES + _FLOATS * 6, "fused sum": _FUSED_FLOATS}
    dtype = draw.choice(dtypes.get(operation, _DTYPES))
    shape = _shape(draw, max_bytes // itemsize_of(dtype))
    view = draw.choice([*_WRITABLE_VIEWS, "broadcast"])
    aliases = [] if view == "broadcast" else ["x", "x", "x", "shifted"]
    out = draw.choice([*[None] * 8, *_WRITABLE_VIEWS, *aliases])
    before_x, before_y = (draw.choice([0, 0, draw.randrange(16)]) for _ in range(2))
    layout: dict[str, Any] = dict(view=view, out=out, offsets=(before_x, before_y if out else 0))
    axes = range(len(shape))
    match operation:
        case "transpose":
            return cases.TransposeCase(shape, dtype, tuple(draw.sample(axes, len(axes))), **layout)
        case "copy":
            return cases.TransposeCase(shape, dtype, tuple(axes), **layout)
        case "chain":
            if prod(shape) > 2**20:  # Only smaller tables are made on the host.
                shape = _shape(draw, 2**20)
            layout["adjoint"] = dtype in (*_REALS, "complex128") and draw.random() < 0.5
            return cases.ChainCase(shape, dtype, random_steps(draw, shape), **layout)
        case "scatter":
            return _scatter_case(draw, shape, dtype, layout)
        case "flip" | "roll":
            return _flip_case(draw, shape, dtype, operation == "roll", _without_overlap(layout))
        case "fused sum":
            return _fused_sum_case(draw, shape, dtype, _without_overlap(layout))
        case "copy slices":
            return _copy_slices_case(draw, shape, dtype, _without_overlap(layout))
        case "add":
            addend_view = draw.choice([*_WRITABLE_VIEWS, "broadcast", *["flipped"] * 6])
            return cases.AddCase(shape, dtype, addend_view, **layout)
    axis = draw.choice([-1, -1, draw.choice(axes)])
    if operation in ("map", "map adjoint"):
        adjoint = operation == "map adjoint"
        kind = _map_kind(draw, shape, axis, may_repeat=not adjoint or dtype in _SUMMABLE)
        layout |= {"adjoint": adjoint, "specialize": draw.random() < 0.25}
        return cases.IndexMapCase(shape, dtype, axis, kind, **layout)
    layout["indices"] = _permutation_kind(draw, shape[axis])
    if operation == "device indices":
        return _device_index_case(draw, shape, dtype, axis, layout)
    if operation in ("table", "compiled in"):
        return cases.PermutationCase(shape, dtype, axis, specialize=operation != "table", **layout)
    return _suited_to_torch(cases.PermutationCase(shape, dtype, axis, function=operation, **layout))


def _device_index_case(
    draw: Random, shape: Shape, dtype: str, axis: int, options: dict[str, Any]
) -> cases.Case:
    size, positive_axis, views = shape[axis], axis % len(shape), _WRITABLE_VIEWS + ["dense"] * 20
    function = draw.choice(["permute", "inverse", "take", "take_along_axis"])
    own_axes = draw.choice([0, positive_axis + 1, positive_axis + 1, len(shape)])
    extents = [n if a < own_axes and draw.random() < 0.9 else 1 for a, n in enumerate(shape)]
    index_dtypes = INDEX_DTYPES[:2] * 5 + INDEX_DTYPES
    index_dtype = draw.choice([each for each in index_dtypes if size <= np.iinfo(each).max])
    chance = draw.random()
    options |= {"index_dtype": index_dtype, "check": chance < 0.25 or (chance < 0.6 and "assert")}
    if function in ("permute", "inverse"):
        extents[axis], options["index_view"] = size, draw.choice(views)
        index_shape = tuple(extents) if own_axes else (size,)
        return cases.DeviceIndexCase(shape, dtype, axis, function, index_shape, **options)

    extents[axis] = count = max(1, round(size * draw.choice([0.01, 0.3, 0.7, 1, 1, 2])))
    if function == "take":
        extents = draw.choice([[count], [count], [count // 3 + 1, 3], [2, 1, count // 2 + 1]])
    elif (other := draw.randrange(len(shape))) != positive_axis and draw.random() < 0.3:
        shape = with_extent(shape, other, 1)  # x is then broadcast along that axis.
    options["index_view"] = draw.choice([*views, "broadcast"])
    options["pad_index"] = draw.choice([None, None, size, 0 if index_dtype[0] == "u" else -1])
    options["indices"] = draw.choice(["random", "skewed", "stretched", "distinct"])
    options["adjoint"] = dtype in _SUMMABLE and draw.random() >= 0.4
    options["owned"] = function == "take" and not options["adjoint"] and draw.random() < 0.5
    case = cases.DeviceIndexCase(shape, dtype, axis, function, tuple(extents), **options)
    return _suited_to_torch(case)


def _scatter_case(draw: Random, shape: Shape, dtype: str, options: dict[str, Any]) -> cases.Case:
    is_float, axis = dtype in _FLOATS, draw.choice([0, draw.randrange(len(shape)), len(shape) - 1])
    reduces = ["last", *["sum"] * 3 * (is_float or dtype in _SUMMABLE), *["mean"] * is_float]
    options["reduce"] = draw.choice(reduces + ["max", "min"] * (is_float or dtype in _REALS))
    length, growth = shape[axis], draw.choice([0.0005, 0.01, 0.1, 0.3, 1, 1, 2])
    size = max(1, round(length * growth * (10 if prod(shape) < 2000 else 1)))
    if draw.random() < 0.3:
        options["function"], own_axes = "scatter_along_axis", draw.choice([axis + 1, len(shape)])
        is_own = [a == axis or (a < own_axes and draw.random() < 0.8) for a in range(len(shape))]
        index_shape = tuple(n if own else 1 for n, own in zip(shape, is_own, strict=True))
    else:
        index_shape = shape[axis : axis + draw.choice([1, 1, 1, 2])]
        if has_source := draw.random() < 0.3:
            count = max(1, round(length * draw.choice([0.3, 1, 2])))
            index_shape = draw.choice([(count,), (count,), (count // 3 + 1, 3)])
        if is_float and options["reduce"] in ("sum", "mean"):
            options["weights"] = draw.choice([None, dtype, "float32"])
        owned = draw.choice([None, None, "indices", *["source", "both", "both"] * has_source])
        options |= {"source": has_source, "owned": owned}

    fitting = [each for each in INDEX_DTYPES if max(size, length) <= np.iinfo(each).max]
    options["index_dtype"] = index_dtype = draw.choice(INDEX_DTYPES[:2] * 5 + fitting)
    options["index_view"] = draw.choice([*_WRITABLE_VIEWS, *["dense"] * 20, "broadcast"])
    options["pad_index"] = draw.choice([None, None, size, 0 if index_dtype[0] == "u" else -1])
    kind = draw.choice(["random", "random", "skewed", "hubs", "hub", "dealt", "distinct"])
    options["indices"] = draw.choice(["", "", "sorted "]) + kind
    options["check"] = draw.choice([False, False, True, "assert"])
    options["wild"] = not options["check"] and draw.random() < 0.6
    if is_float and draw.random() < 0.25:
        options["of"] = draw.choice(["values", "weights" if options.get("weights") else "values"])
        # A gradient is a multiple of the number of terms that share it, which must not round.
        if itemsize_of(dtype) > 2 or options["reduce"] in ("sum", "last"):
            gradient = cases.ScatterGradientCase(shape, dtype, axis, index_shape, size, **options)
            return _suited_to_torch(gradient)
        del options["of"]
    options["into"] = options["reduce"] != "mean" and draw.random() < 0.35
    return _suited_to_torch(cases.ScatterCase(shape, dtype, axis, index_shape, size, **options))


def _without_overlap(layout: dict[str, Any]) -> dict[str, Any]:
    return layout | {"out": "dense"} if layout["out"] in ("x", "shifted") else layout


def _flip_case(
    draw: Random, shape: Shape, dtype: str, rolls: bool, layout: dict[str, Any]
) -> cases.Case:
    long_axes = [axis for axis, extent in enumerate(shape) if extent > 1]
    axes = tuple(sorted(draw.sample(long_axes, min(len(long_axes), draw.randint(1, 3)))))
    shifts = tuple(draw.randrange(1, shape[axis]) for axis in axes if rolls)
    return FlipCase(shape, dtype, axes, shifts, **layout)


def _fused_sum_case(draw: Random, shape: Shape, dtype: str, options: dict[str, Any]) -> cases.Case:
    axis, has_source = draw.choice([0, draw.randrange(len(shape))]), draw.random() < 0.6
    count = max(1, round(shape[axis] * draw.choice([0.3, 1, 2]))) if has_source else shape[axis]
    size = max(1, round(shape[axis] * draw.choice([0.01, 0.1, 0.3, 1, 2])))
    options["into"] = draw.random() < 0.25
    options["result_dtype"] = result = dtype if options["into"] else draw.choice(_FUSED_FLOATS)
    options["rounds_terms"] = result != "float32" and draw.random() < 0.5
    options["presorted"] = draw.choice([None, "terms", "sources" if has_source else "terms"])
    options["weights"] = draw.choice([None, dtype, "float32"])
    options["indices"] = draw.choice(["random", "sorted random", "skewed", "hubs", "hub"])
    options |= {"source": has_source, "index_dtype": draw.choice(INDEX_DTYPES[:2])}
    case = FusedSumCase(shape, dtype, axis, (count,), size, check="assert", **options)
    return _suited_to_torch(case)


def _copy_slices_case(draw: Random, shape: Shape, dtype: str, layout: dict[str, Any]) -> cases.Case:
    axis = draw.randrange(len(shape))
    size = max(1, round(shape[axis] * draw.choice([0.3, 1, 2])))
    how: dict[str, Any] = dict(reduce="last", into=True, source=True, indices="distinct")
    case = CopySlicesCase(shape, dtype, axis, (draw.randint(1, size),), size, **how | layout)
    return _suited_to_torch(case)


def _suited_to_torch(case: cases.Case) -> cases.Case:
    """Removes negative strides from a case whose call needs tensors, and `out` if it takes none."""
    if not case.is_torch_only():
        return case
    negative = ("upside_down", "mirrored")
    views: Any = {name: "dense" for name, value in vars(case).items() if value in negative}
    no_out = {} if case.takes_out() else {"out": None, "offsets": (case.offsets[0], 0)}
    return replace(case, **views | no_out)


def _shape(draw: Random, max_elements: int) -> Shape:
    if (length := draw.choice(_LONG_EXTENTS)) <= max_elements and draw.random() < 0.35:
        most = max_elements // length
        return draw.choice([most, most, draw.randint(1, most)]), length
    while True:
        shape = draw.choices(_EXTENTS, k=draw.choice([1, 2, 2, 2, 3, 3, 4, 5]))
        if prod(shape) <= max_elements:
            break
    if draw.random() < 0.7:  # Otherwise most would be small enough for the direct gather.
        shape[0] *= max(1, max_elements // prod(shape) // draw.randint(1, 8))
    return tuple(shape)


def _permutation_kind(draw: Random, n: int) -> str:
    patterns = ["reverse", "roll", "negation"]
    patterns += ["interleave", "pairs"] * (n % 2 == 0) + ["blocks"] * (n % BLOCK == 0)
    pattern = draw.choice(patterns + ["bit_reversal"] * (n.bit_count() == 1))
    return draw.choice(["random", "random", pattern, f"nearly {pattern}"])


def _map_kind(draw: Random, shape: Shape, axis: int, may_repeat: bool) -> str:
    repeating = ["random", "random", "skewed", "stretched"] if may_repeat else []
    kind = draw.choice(["distinct", "sorted", "runs", *repeating])
    count = max(1, round(shape[axis] * draw.choice([0.01, 0.3, 0.7, 1, 1, 1.3, 2])))
    if prod(shape) < 2000 and draw.random() < 0.5:
        count *= 20
    return f"{draw.choice(['', '', 'masked '])}{kind} {count}"
