"""Workloads that follow from a rule or a seed. A random one's name begins with its kind."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import cycle, islice
from math import prod
from random import Random

from cuperm._commands.bench.workloads import Workload, case_of, with_gradients

LENGTHS_BYTES = 2**28
RANDOM_BYTES = 200_000_000
STAGED_BYTES = 230_000  # A row of this size fits in an H100's shared memory.
DTYPES = {1: "uint8", 2: "bfloat16", 4: "float32"}


def workloads(seed: int) -> list[Workload]:
    draw = Random(seed)
    return [
        *_lengths(),
        *_transpositions("random-axes", Random(0), 4, 60),
        *(each for size in DTYPES for each in _transpositions("sweep", draw, size, 100)),
        *(each for size in DTYPES for each in _rows(draw, size, 50)),
        *with_gradients(_lookups(draw, ["maps"], 24)),
        *with_gradients(_lookups(draw, ["per-row", "live", "live"], 36)),
        *with_gradients(_chains(draw)),
    ]


def _lengths() -> Iterator[Workload]:
    """Yields rows whose lengths are the powers of two, in arrays of one size."""
    for size in (2, 4):
        for power in range(1, 27):
            shape, dtype = [LENGTHS_BYTES // size >> power, 2**power], DTYPES[size]
            case = case_of("permutation", shape, dtype, axis=1)
            yield Workload("lengths", f"2^{power} {dtype}", case)


def _transpositions(group: str, draw: Random, size: int, count: int) -> list[Workload]:
    """In the first half, x's and y's innermost extents are multiples of 16."""
    words, drawn = RANDOM_BYTES // size, list[Workload]()
    while len(drawn) < count:
        is_aligned, rank = 2 * len(drawn) < count, 2 + len(drawn) % 5
        axes = draw.sample(range(rank), rank)
        weights = [draw.random() ** 2 for _ in axes]
        least = draw.choice([3, 10, 10]) if group == "sweep" else 10
        spare = words / least**rank
        shape = [round(least * spare ** (weight / sum(weights))) for weight in weights]
        for innermost in (rank - 1, axes[-1]) if is_aligned else ():
            shape[innermost] = 16 * max(1, round(shape[innermost] / 16))
        is_even = group == "sweep" or max(shape) < (10_000 if rank == 2 else 5000)
        if is_even and 0.8 < prod(shape) / words < 1.2 and axes != sorted(axes):
            kind = f"axes-{size}B" if group == "sweep" else "aligned" if is_aligned else "any"
            name = f"{kind} {spelled(shape)} to {''.join(map(str, axes))}"
            case = case_of("transpose", shape, DTYPES[size], axes=axes)
            drawn.append(Workload(group, name, case))
    return drawn


def _rows(draw: Random, size: int, count: int) -> Iterator[Workload]:
    for _ in range(count):
        length = random_extent(draw, 2, STAGED_BYTES // size)
        shape = [RANDOM_BYTES // size // length, length]
        case = case_of("permutation", shape, DTYPES[size], axis=1)
        yield Workload("sweep", f"rows-{size}B {spelled(shape)}", case)


def _lookups(draw: Random, families: list[str], count: int) -> Iterator[Workload]:
    """Yields maps or device indices, on the last axis or the one before, in rows up to 200 KB."""
    for family, size in islice(zip(cycle(families), cycle([2, 4, 2, 1])), count):
        inner = draw.choice([1, random_extent(draw, 2, 2048)])
        length = random_extent(draw, 16, max(256, 200_000 // size // inner))
        shape = [RANDOM_BYTES // 2 // (size * length * inner), length, *[inner] * (inner > 1)]
        others = ["sorted", "runs", "stretched"] if family == "maps" else ["permutation"]
        kind, dtype = draw.choice(["distinct", "random", *others]), DTYPES[size]
        most = 2 * length if kind in ("random", "stretched") else length
        taken = length if kind == "permutation" else draw.randint(length // 4, most)
        indices = kind if kind == "permutation" else f"{kind} {taken}"
        index_shape = [shape[0], taken, 1][: len(shape)] if family == "per-row" else [taken]
        device = partial(case_of, "device indices", shape, dtype, axis=1, index_shape=index_shape)
        if family == "maps":
            case = case_of("index map", shape, dtype, axis=1, indices=indices)
        elif kind == "permutation":
            case = device(function="permute")
        else:
            case = device(function="take" if family == "live" else "take_along_axis", indices=kind)
        yield Workload("sweep-wide", f"{family} {spelled(shape)} {dtype} {indices}", case)


def _chains(draw: Random) -> Iterator[Workload]:
    chains = ["windows", "merged", "patches", "scans", "fftshift", "reflect", "turn", "relabelled"]
    for chain, size in islice(zip(cycle(chains), cycle([2, 4, 1])), 24):
        multiple = {"merged": 2, "patches": 16}.get(chain, 1)
        least, most = 12 // multiple + 1, 400 // multiple
        height, width = (multiple * random_extent(draw, least, most) for _ in range(2))
        channels = random_extent(draw, 3, 128)
        item = {
            "windows": [height, width, channels],
            "merged": [height, width, channels],
            "fftshift": [height, width],
            "relabelled": [width, width],
        }.get(chain, [channels, height, width])
        nbytes = RANDOM_BYTES // (8 if chain == "scans" else 2)
        shape = [max(1, nbytes // size // prod(item)), *item]
        name = f"chains {spelled(shape)} {DTYPES[size]} {chain}"
        yield Workload("sweep-wide", name, case_of("chain", shape, DTYPES[size], steps=chain))


def random_extent(draw: Random, least: int, most: int) -> int:
    """Draws evenly on a log scale. A third are multiples of 16, as many real extents are."""
    extent: int = round(least * (most / least) ** draw.random())
    return extent - extent % 16 if draw.random() < 1 / 3 and extent > 16 else extent


def spelled(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))
