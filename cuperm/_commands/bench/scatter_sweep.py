"""Random scatters that follow from a seed. A name begins with the kind of scatter."""

from collections.abc import Iterator
from math import prod
from random import Random

from cuperm._commands.bench.sweeps import random_extent, spelled
from cuperm._commands.bench.workloads import Workload
from cuperm._commands.cases import ScatterCase

COUNT = 200
LEAST_BYTES, MOST_BYTES = 50_000_000, 200_000_000
MAX_INDICES = 2**24  # torch, which gives the reference, counts the terms of a mean in float32.
MAX_TERM_BYTES = 2**30  # With a source, torch stores all terms.
_KINDS = [*["rows"] * 4, *["inner"] * 2, "weighted", "source", "per-row", "shared"]
_DTYPES = [*["bfloat16", "float32"] * 4, "float16", "float16", "float64", "int32", "int64"]


def workloads(seed: int) -> Iterator[Workload]:
    draw = Random(f"scatter {seed}")
    for number in range(COUNT):
        kind = _KINDS[number % len(_KINDS)]
        while not _is_in_bounds(case := _case(draw, kind)):
            pass
        name = f"{kind} {spelled(case.shape)} {case.dtype} axis {case.axis}"
        name += f", {spelled(case.index_shape)} {case.indices} to {case.size}, {case.reduce}"
        name += " into" * case.into + f" by {case.weights}" * bool(case.weights)
        name += " reused" * bool(case.owned)
        yield Workload("sweep-scatter", name, case, moved_bytes=(_moved_bytes(case),))


def _case(draw: Random, kind: str) -> ScatterCase:
    is_along = kind in ("per-row", "shared")
    has_weights = kind == "weighted" or (kind == "source" and draw.random() < 0.6)
    dtype = draw.choice([each for each in _DTYPES if "float" in each or not has_weights])
    reduces = ["sum"] * 5 + ["mean"] * ("float" in dtype)
    reduce = draw.choice(reduces if has_weights else [*reduces, "max", "min", "last", "last"])

    # The values are `outer` x `count` x `width`, with one or two outer axes or none.
    elements = random_extent(draw, 2**19, 2**26)
    width = 1 if draw.random() < (0.7 if is_along else 0.1) else random_extent(draw, 2, 4096)
    count, outer = max(1, elements // width), []
    if kind == "inner" or is_along or (kind != "rows" and draw.random() < 0.2):
        width = 1 if kind == "inner" and draw.random() < 0.5 else width
        count = random_extent(draw, 8, max(8, min(200_000, elements // width // 4)))
        outer = [max(2, elements // width // count)]
    index_shape = [*outer, count, 1] if is_along else [count]
    if kind == "shared":
        batch = random_extent(draw, 2, 512)
        outer, order = [batch, max(2, outer[0] // batch)], draw.choice([1, 1, -1])
        outer, index_shape = outer[::order], [*[1, outer[1]][::order], count, 1]

    terms_each = 0.05 * 80_000 ** draw.random() ** 1.5  # from 0.05 to 4,000
    size = max(1, round(count / terms_each))
    length = max(1, count // random_extent(draw, 1, 50)) if kind == "source" else count
    shape = (*outer, length, width)[: len(outer) + 1 + (width > 1)]
    skews = ["random", "random", "hubs", "hubs", "hub", "dealt"]
    indices = draw.choice(skews + ["distinct"] * 3 * (count <= size and not is_along))
    is_reused = not is_along and draw.random() < 0.35
    return ScatterCase(
        *(shape, dtype, len(outer), tuple(index_shape[: len(shape)]), size),
        function="scatter_along_axis" if is_along else "scatter",
        reduce=reduce,
        into=reduce != "mean" and draw.random() < 0.25,
        weights=draw.choice([dtype, "float32"]) if has_weights else None,
        source=kind == "source",
        owned=("both" if kind == "source" else "indices") if is_reused else None,
        indices="sorted " * (draw.random() < 0.2) + indices,
        check=is_reused,
        seed=0,
    )


def _is_in_bounds(case: ScatterCase) -> bool:
    count = prod(case.index_shape)
    term_bytes = prod(case.shape) // case.shape[case.axis] * count * case.itemsize * case.source
    is_small = count < MAX_INDICES and term_bytes <= MAX_TERM_BYTES
    return case.size > 1 and is_small and LEAST_BYTES <= _moved_bytes(case) <= MOST_BYTES


def _moved_bytes(case: ScatterCase) -> int:
    """Counts each array once. With `into`, it counts as much of y as the terms could reach."""
    y_bytes = prod(case.result_shape()) * case.itemsize
    if case.into:
        count = case.index_shape[case.axis if case.is_along else 0]
        y_bytes = y_bytes // case.size * min(case.size, count) * (1 if case.reduce == "last" else 2)
    return y_bytes + sum(each.layout.nbytes for each in case.arena.inputs)
