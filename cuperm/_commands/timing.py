"""Timers that use the GPU's clock, with or without a CUDA graph, and the host's."""

import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from statistics import median
from typing import Any

import torch

Work = Callable[[], Any]

MAX_REPEATS = 50
SECONDS_A_CASE = 0.1
SLOW_SECONDS = 0.02  # A peer that takes longer, as atomics on one hub do, is timed only once.
HEAD_START = 500_000  # The host gets at least this many cycles ahead for each call.
CYCLES = 3e9  # No GPU has more in a second.


def timed(work: Work, wait: Work) -> tuple[Any, float]:
    """Returns the result of one call, and its seconds by the host's clock."""
    wait()
    start = time.perf_counter()
    result = work()
    wait()
    return result, time.perf_counter() - start


def device_time(work: Work) -> float:
    """Returns the median microseconds between CUDA events, on a stream that is kept busy."""
    work()
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    head_start = max(HEAD_START, round(CYCLES * (time.perf_counter() - start)))
    torch.cuda.synchronize()
    repeats = max(5, min(MAX_REPEATS, int(SECONDS_A_CASE / (time.perf_counter() - start))))
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    torch.cuda._sleep(head_start * repeats)
    work()
    for event in events:
        work()
        event.record()
    events[-1].synchronize()
    return 1e3 * median(float(a.elapsed_time(b)) for a, b in pairwise(events))


def replay_time(calls: Sequence[Work]) -> float:
    """Returns the microseconds of one call, when all are replayed from a CUDA graph."""
    for call in calls:
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    return device_time(graph.replay) / len(calls)


def wall_times(works: dict[str, Work], wait: Work, rounds: int = 9) -> dict[str, float]:
    """Returns the host's microseconds for a whole call, which include any wait for the GPU.

    The functions take turns, so that a drift in the host's speed affects them all alike.
    """

    def batch(work: Work, calls: int) -> float:
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        wait()
        return 1e6 * (time.perf_counter() - start) / calls

    sizes = {}
    for name, work in works.items():
        work()
        sizes[name] = max(1, min(500, int(10_000 / batch(work, 2))))
    turns = [{n: batch(work, sizes[n]) for n, work in works.items()} for _ in range(rounds)]
    return {name: median(turn[name] for turn in turns) for name in works}
