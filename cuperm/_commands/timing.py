"""Three clocks: the GPU's, the GPU's under a CUDA graph, and the host's. All give microseconds."""

import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from statistics import median

import torch

Work = Callable[[], object]

MAX_REPEATS = 50
SECONDS_A_CASE = 0.1
HEAD_START = 500_000  # cycles for each call at least, so that the GPU never waits for the host
CYCLES = 3e9  # in a second, on any GPU at most


def device_time(work: Work) -> float:
    """The median between CUDA events, on a stream that earlier calls keep busy."""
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
    """The time of one call, when all are replayed from a graph with no host in between."""
    for call in calls:
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    return device_time(graph.replay) / len(calls)


def wall_times(rivals: dict[str, Work], wait: Work, rounds: int = 9) -> dict[str, float]:
    """The host's time for a whole call, the GPU's work included if that takes longer.

    Rivals take turns, so a drift in the host's speed touches them all alike.
    """

    def batch(work: Work, calls: int) -> float:
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        wait()
        return 1e6 * (time.perf_counter() - start) / calls

    sizes = {}
    for name, work in rivals.items():
        work()
        sizes[name] = max(1, min(500, int(10_000 / batch(work, 2))))
    turns = [{n: batch(work, sizes[n]) for n, work in rivals.items()} for _ in range(rounds)]
    return {name: median(turn[name] for turn in turns) for name in rivals}
