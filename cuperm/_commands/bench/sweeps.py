"""Workloads that come from a rule or a seed. The first word of a random one's name is its kind."""

from collections.abc import Iterator
from itertools import cycle, islice
from math import prod
from random import Random

from cuperm._commands.bench.workloads import Workload, with_gradients

LENGTHS_BYTES = 2**28
RANDOM_BYTES = 200_000_000
STAGED_BYTES = 230_000  # a row of so many fits in an H100's shared memory
DTYPES = {1: "uint8", 2: "bfloat16", 4: "float32"}


def workloads(seed: int) -> list[Workload]:
    draw = Random(seed)
    return [
        *_lengths(),
        *_transpositions("random-axes", Random(0), 4, 60),
        *(each for size in DTYPES for each in _transpositions("sweep", draw, size, 100)),
        *(each for size in DTYPES for each in _rows(draw, size, 50)),
        *with_gradients(
            [*_lookups(draw, "take", 24), *_lookups(draw, "given", 36), *_chains(draw)]
        ),
    ]


def _lengths() -> Iterator[Workload]:
    """Rows of every power of two, in arrays of one size."""
    for size in (2, 4):
        for power in range(1, 27):
            shape, dtype = [LENGTHS_BYTES // size >> power, 2**power], DTYPES[size]
            yield Workload("lengths", f"2^{power} {dtype}", "permute", shape, dtype)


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
            name = f"{kind} {_spelled(shape)} to {''.join(map(str, axes))}"
            drawn.append(Workload(group, name, "transpose", shape, DTYPES[size], axes=axes))
    return drawn


def _rows(draw: Random, size: int, count: int) -> Iterator[Workload]:
    for _ in range(count):
        length = _extent(draw, 2, STAGED_BYTES // size)
        shape = [RANDOM_BYTES // size // length, length]
        yield Workload("sweep", f"rows-{size}B {_spelled(shape)}", "permute", shape, DTYPES[size])


def _lookups(draw: Random, op: str, count: int) -> Iterator[Workload]:
    """Maps, or given indices: on the last axis or on the one before, in rows of up to 200 KB."""
    for at, size in enumerate(islice(cycle([2, 4, 2, 1]), count)):
        inner = draw.choice([1, _extent(draw, 2, 2048)])
        length = _extent(draw, 16, max(256, 200_000 // size // inner))
        shape = [RANDOM_BYTES // 2 // (size * length * inner), length, *[inner] * (inner > 1)]
        per_row = op == "given" and at % 3 == 0
        kinds = ["distinct", "random", *["sorted", "runs", "stretched"] * (op == "take")]
        kind = draw.choice(kinds + [""] * (op == "given"))
        most = 2 * length if kind in ("random", "stretched") else length
        take = kind and f"{kind} {draw.randint(length // 4, most)}"
        family = "maps" if op == "take" else "per-row" if per_row else "live"
        name = f"{family} {_spelled(shape)} {DTYPES[size]} {take or 'permutation'}"
        yield Workload("sweep-wide", name, op, shape, DTYPES[size], 1, take=take, per_row=per_row)


def _chains(draw: Random) -> Iterator[Workload]:
    calls = ["windows", "merged", "patches", "scans", "fftshift", "reflect", "turn", "relabelled"]
    for call, size in islice(zip(cycle(calls), cycle([2, 4, 1])), 24):
        multiple = {"merged": 2, "patches": 16}.get(call, 1)
        height, width = (
            multiple * _extent(draw, 12 // multiple + 1, 400 // multiple) for _ in "hw"
        )
        channels = _extent(draw, 3, 128)
        item = {
            "windows": [height, width, channels],
            "merged": [height, width, channels],
            "fftshift": [height, width],
            "relabelled": [width, width],
        }.get(call, [channels, height, width])
        nbytes = RANDOM_BYTES // (8 if call == "scans" else 2)
        shape = [max(1, nbytes // size // prod(item)), *item]
        name = f"chains {_spelled(shape)} {DTYPES[size]} {call}"
        yield Workload("sweep-wide", name, "fuse", shape, DTYPES[size], call=call)


def _extent(draw: Random, least: int, most: int) -> int:
    """Even on a logarithmic scale. A third are multiples of 16, as so many real ones are."""
    extent: int = round(least * (most / least) ** draw.random())
    return extent - extent % 16 if draw.random() < 1 / 3 and extent > 16 else extent


def _spelled(shape: list[int]) -> str:
    return "x".join(map(str, shape))
