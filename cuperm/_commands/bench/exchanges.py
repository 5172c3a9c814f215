"""Times one rank's planning and local passes for a sharded axis. Nothing is sent."""

from collections.abc import Iterator
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch

from cuperm._backends.torch.sharding.passes import Plan, pack, unpack
from cuperm._commands.backends import random_tensor
from cuperm._commands.bench.checking import checked
from cuperm._commands.report import Result
from cuperm._commands.timing import device_time, timed
from cuperm._indices.static import StaticIndices
from cuperm._planning.exchange import Exchange, Sharding

PLANNED_INDICES, PLANNED_RANKS = 2**24, (8, 1024)


class Case(NamedTuple):
    name: str
    shard: tuple[int, int, int]  # of bfloat16. The middle axis is the sharded one.
    ranks: int
    is_zigzag: bool = False  # otherwise the order is random


CASES = [
    Case("zigzag-8KB", (2, 16_384, 4096), 8, is_zigzag=True),
    Case("zigzag-256B", (32, 32_768, 128), 8, is_zigzag=True),
    Case("random-2KB", (1, 131_072, 1024), 8),
    Case("random-768B", (1, 350_001, 384), 4),
    Case("random-256B", (1, 2**20, 128), 8),
    Case("random-256B-2-ranks", (1, 2**20, 128), 2),
    Case("last-axis", (32_768, 4096, 1), 8),
]


def jobs() -> Iterator[tuple[str, str, Any]]:
    yield from (("sharded", case.name, partial(measure, case)) for case in CASES)
    yield "sharded-planning", "planning", planning


def _sharding(ranks: int) -> Sharding:
    return Sharding((ranks,), tuple(range(ranks)), 1)


def measure(case: Case) -> list[Result]:
    length = case.shard[1] * case.ranks
    order = np.random.default_rng(0).permutation(length)
    if case.is_zigzag:
        chunks = np.arange(length).reshape(2 * case.ranks, -1)
        order = np.hstack([chunks[: case.ranks], chunks[::-1][: case.ranks]]).ravel()
    plan = Plan.of(StaticIndices(order, specialize=True), _sharding(case.ranks))
    return [*_passes(case, plan, False), *_passes(case, plan, True)]


def _passes(case: Case, plan: Plan, is_adjoint: bool) -> Iterator[Result]:
    """A permutation's rank receives as much as it sends, so its own buffer stands in."""
    x, route = random_tensor(case.shard, torch.bfloat16, "cuda", seed=0), plan.route(is_adjoint)
    rows, how = x.transpose(0, 1), (plan.name, 1, is_adjoint)
    packed, unpacked, kept = (
        [torch.tensor(a, device="cuda") for a in moves] for moves in route[:3]
    )
    sent, y = rows[packed[0]].contiguous(), torch.empty_like(x)
    y.transpose(0, 1)[unpacked[1]], y.transpose(0, 1)[kept[1]] = sent[unpacked[0]], rows[kept[0]]
    buffer = sent.view(torch.uint8).view(-1, prod(sent.shape[1:]) * x.itemsize)
    works = {
        "pack": (partial(pack, x, *how), buffer),
        "unpack": (partial(unpack, x, buffer, *how), y),
    }
    for name, (work, wanted) in works.items():
        is_right, extra_bytes = checked(work, wanted)
        copy_time, our_time = device_time(wanted.clone), device_time(work)
        yield {
            "group": "sharded",
            "name": f"{case.name} {name}" + "-grad" * is_adjoint,
            "ok": is_right,
            "microseconds": our_time,
            "copy_microseconds": copy_time,
            "gigabytes_per_second": 2 * wanted.nbytes / our_time / 1e3,
            "share": copy_time / our_time,
            "extra_bytes": extra_bytes,
            "peers": {},
        }


def planning() -> list[Result]:
    """Of both directions, for a random permutation."""
    results = []
    for count in PLANNED_INDICES // 4, PLANNED_INDICES:
        static = StaticIndices(np.random.default_rng(0).permutation(count), specialize=True)
        for ranks in PLANNED_RANKS:
            route, seconds = timed(partial(_adjoint_route, static, ranks), lambda: None)
            ok = len(route.kept.targets) + sum(route.receive_counts) == count // ranks
            name = f"{count:,} indices on {ranks:,} ranks"
            results.append(
                {"group": "sharded-planning", "name": name, "ok": ok, "seconds": seconds}
            )
    return results


def _adjoint_route(static: StaticIndices, ranks: int) -> Any:
    return Exchange(static, _sharding(ranks)).adjoint
