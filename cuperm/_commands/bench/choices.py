"""Checks the rule by which `accelerate` takes a call, by timing the call both ways."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

import cuperm
from cuperm._commands.bench.operator_calls import Call
from cuperm._commands.report import Result
from cuperm._commands.timing import SLOW_SECONDS, Work, device_time, timed, wall_times

HOST_CALLS = 9

Times = tuple[float, float]  # the GPU's microseconds on a busy stream, and the host's


def measure(call: Call) -> list[Result]:
    torch.manual_seed(0)
    arguments, options = call.arguments("cuda")
    wanted = _result(call, _widened(arguments), options)

    def work() -> Any:
        return call.operator(*arguments, **options)

    with _deterministic(call.is_deterministic):
        with cuperm.accelerate(force=True) as forced:
            got = _result(call, arguments, options)
            ours = _times(work)
        with cuperm.accelerate() as switch:
            work()
        theirs = _times(work)
    tolerance = 2 * torch.finfo(got.dtype).eps if " mean" in call.name else 0
    ok = bool(forced.taken) and torch.allclose(got, wanted.to(got.dtype), rtol=tolerance, atol=0)
    result = {"group": "accelerate", "ok": ok, "is_taken": bool(switch.taken)}
    return [result | _figures(call, got, ours, theirs)]


def measure_compiled(call: Call) -> list[Result]:
    torch.manual_seed(0)
    arguments, _ = call.arguments("cuda")

    def compiled() -> Work:
        torch.compiler.reset()
        return partial(torch.compile(call.operator, fullgraph=True, dynamic=False), *arguments)

    with cuperm.accelerate(force=True) as forced:
        got, ours = (work := compiled())(), _times(work)
    with cuperm.accelerate() as switch:
        compiled()()
    ok = bool(forced.taken) and torch.equal(got, call.operator(*_widened(arguments)).to(got.dtype))
    result = {"group": "accelerate-compiled", "ok": ok, "is_taken": bool(switch.taken)}
    return [result | _figures(call, got, ours, _times(compiled()))]


def _figures(call: Call, got: Tensor, ours: Times, theirs: Times) -> Result:
    is_16_bit_sum = got.itemsize == 2 and any(w in call.name for w in ("add", "accumul", "mean"))
    return {
        "name": call.name,
        "is_16_bit_sum": is_16_bit_sum,
        "microseconds": ours[0],
        "host_microseconds": ours[1],
        "peer_microseconds": {"torch": theirs[0]},
        "peer_host_microseconds": {"torch": theirs[1]},
    }


def host_times() -> list[Result]:
    """Times small calls, which `accelerate` declines, beside the same calls before it was on."""
    x, index = torch.randn(8, 512, device="cuda"), torch.randint(8, (8,), device="cuda")
    y, swapped, spread = torch.zeros_like(x), x.t(), index[:, None].expand_as(x)
    works: dict[str, Work] = {
        "contiguous": swapped.contiguous,
        "index_select": lambda: x.index_select(0, index),
        "x[index]": lambda: x[index],
        "gather": lambda: x.gather(0, spread),
        "index_add_": lambda: y.index_add_(0, index, x),
        "scatter_add_": lambda: y.scatter_add_(0, spread, x),
    }
    before = wall_times(works, torch.cuda.synchronize, rounds=21)
    with cuperm.accelerate() as switch:
        after = wall_times(works, torch.cuda.synchronize, rounds=21)
    return [
        {"group": "calls", "name": f"declined {name}", "ok": not switch.taken}
        | {"microseconds": after[name], "peer_microseconds": {"torch": before[name]}}
        for name in works
    ]


def _result(call: Call, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    x, *others = arguments
    return call.operator(x.clone() if call.name.split()[0].endswith("_") else x, *others, **options)


def _widened(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """torch's sums of small integers are exact only in float32."""
    return tuple(a.float() if isinstance(a, Tensor) and a.itemsize == 2 else a for a in arguments)


def _times(work: Work) -> Times:
    work()
    if (seconds := timed(work, torch.cuda.synchronize)[1]) > SLOW_SECONDS:
        return 1e6 * seconds, 0.0
    host_times = []
    for _ in range(HOST_CALLS):
        start = time.perf_counter()
        work()
        host_times.append(1e6 * (time.perf_counter() - start))
    return device_time(work), sorted(host_times)[HOST_CALLS // 2]


@contextmanager
def _deterministic(is_on: bool) -> Iterator[None]:
    torch.use_deterministic_algorithms(is_on)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
