"""What a call costs the host, and what a first call costs in compiling."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import cycle, starmap
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import torch

import cuperm
from cuperm import Permutation
from cuperm._commands.backends import random_tensor
from cuperm._commands.bench.peers import Function
from cuperm._commands.indices import map_of
from cuperm._commands.options import REFERENCE_SHAPE
from cuperm._commands.timing import Work, wall_times
from cuperm.nn import Permute


def host_times() -> list[dict[str, Any]]:
    import cupy

    x = random_tensor(REFERENCE_SHAPE, torch.float32, "cuda", seed=10)
    p = Permutation.random(REFERENCE_SHAPE[1], seed=10)
    on_cpu = torch.tensor(p.indices)
    on_gpu = on_cpu.cuda()
    array, taken = cupy.from_dlpack(x), cupy.from_dlpack(on_gpu)
    torch_rivals: dict[str, Work] = {
        "index_select": lambda: x.index_select(1, on_gpu),
        "x[:, perm.to(x.device)]": lambda: x[:, on_cpu.to(x.device)],
    }
    return [
        host_case("torch", lambda: p(x), torch_rivals),
        host_case("cupy", lambda: p(array), {"cupy.take": lambda: cupy.take(array, taken, 1)}),
        host_case(
            "transpose", lambda: cuperm.transpose(x), {"x.T.contiguous()": lambda: x.T.contiguous()}
        ),
        *_serving_host_times(),
        *_given_host_times(),
        *_graph_host_times(),
        *_training_host_times(),
    ]


def _serving_host_times() -> Iterator[dict[str, Any]]:
    p, rows = Permutation.random(512, seed=0), random_tensor((6000, 512), torch.float32, "cuda", 0)
    indices, x = torch.tensor(p.indices, device="cuda"), rows[:8].clone()
    tracked, ours, theirs = x.clone().requires_grad_(), torch.empty_like(x), torch.empty_like(x)
    # Each size comes again only long after the cache has dropped it.
    batches = [rows[: n + 1] for n in Permutation.random(len(rows), seed=0).indices]
    pairs: dict[tuple[str, str], tuple[Function, Function]] = {
        ("p(x)", "index_select"): (lambda x: p(x), lambda x: x.index_select(1, indices)),
        ("transpose(x)", "x.T.contiguous()"): (cuperm.transpose, lambda x: x.T.contiguous()),
    }
    for (name, rival), (call, other) in pairs.items():
        is_right = all(torch.equal(call(each), other(each)) for each in batches)
        for how, inputs in (("repeated", [x]), ("requires_grad", [tracked]), ("new size", batches)):
            work, rivals_work = (map(each, cycle(inputs)).__next__ for each in (call, other))
            case = host_case(f"{name}, {how}", work, {rival: rivals_work})
            yield case | {"ok": case["ok"] and is_right}
    into: dict[str, Work] = {"index_select": lambda: torch.index_select(x, 1, indices, out=theirs)}
    yield host_case("p(x, out=y)", lambda: p(x, out=ours), into)
    m = map_of("random 384", 512, np.random.default_rng(0))
    taken = torch.tensor(m.indices, device="cuda")
    yield host_case("IndexMap", lambda: m(x), {"index_select": lambda: x.index_select(1, taken)})


def _given_host_times() -> Iterator[dict[str, Any]]:
    rows, layer = random_tensor((6000, 512), torch.float32, "cuda", 0), Permute(range(512)).cuda()
    order, x = layer.get_buffer("indices").copy_(torch.randperm(512)), rows[:8].clone()
    sizes, drawn = (
        Permutation.random(len(rows), seed=0).indices + 1,
        order[torch.arange(6000) % 512],
    )

    def taking(x: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        return cuperm.take(x, indices, 1, check=False)

    def asserting(x: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        return cuperm.take(x, indices, 1, check="assert")

    calls: dict[str, tuple[Callable[..., Any], list[tuple[torch.Tensor, torch.Tensor]]]] = {
        "take": (taking, [(x, order)]),
        "take, asserted": (asserting, [(x, order)]),
        "take, new size": (taking, [(rows[:n], order) for n in sizes]),
        "take, new count": (taking, [(x, drawn[:n]) for n in sizes]),
        "permute, asserted": (lambda x, i: cuperm.permute(x, i, check="assert"), [(x, order)]),
        "permute, checked": (lambda x, order: cuperm.permute(x, order), [(x, order)]),
        "Permute": (lambda x, _: layer(x), [(x, order)]),
        "Permute, requires_grad": (lambda x, _: layer(x), [(x.clone().requires_grad_(), order)]),
    }
    for name, (call, inputs) in calls.items():
        is_right = all(torch.equal(call(x, i), x.index_select(1, i)) for x, i in inputs)
        work, rivals_work = (
            starmap(each, cycle(inputs)).__next__
            for each in (call, lambda x, indices: x.index_select(1, indices))
        )
        case = host_case(name, work, {"index_select": rivals_work})
        yield case | {"ok": case["ok"] and is_right}


def _graph_host_times() -> Iterator[dict[str, Any]]:
    """Each batch of graphs has a new number of nodes and of edges."""
    draw, x = np.random.default_rng(0), random_tensor((4000, 64), torch.float32, "cuda", seed=0)
    ends = torch.randint(500, (8000,), device="cuda")
    batches = [(x[:n], ends[:m]) for n, m in draw.integers((500, 1000), (4000, 8000), (6000, 2))]
    calls: tuple[Callable[..., Any], ...] = (
        lambda x, i: cuperm.take(x, i, 0, check="assert"),
        lambda x, i: x.index_select(0, i),
    )
    is_right = all(torch.equal(*(call(*batch) for call in calls)) for batch in batches)
    for how, inputs in (("repeated", batches[:1]), ("two new sizes", batches)):
        work, rivals_work = (starmap(call, cycle(inputs)).__next__ for call in calls)
        case = host_case(f"edges, {how}", work, {"index_select": rivals_work})
        yield case | {"ok": case["ok"] and is_right}


def _training_host_times() -> Iterator[dict[str, Any]]:
    x = random_tensor((512, 64), torch.float32, "cuda", seed=0).requires_grad_()
    gradient, p = torch.randn_like(x), Permutation.random(64, seed=0)
    layer = Permute(p).cuda()
    indices = layer.get_buffer("indices")

    def both_passes(forward: Function) -> Work:
        return lambda: torch.autograd.grad(forward(x), x, gradient)[0]

    rivals = {"x[:, perm]": both_passes(lambda x: x[:, indices])}
    yield host_case("forward and backward", both_passes(p), rivals)
    yield host_case("Permute, both passes", both_passes(layer), rivals)


def host_case(name: str, ours: Callable[[], Any], rivals: dict[str, Work]) -> dict[str, Any]:
    is_right = all(bool((ours() == rival()).all()) for rival in rivals.values())
    times = wall_times({"cuperm": ours} | rivals, torch.cuda.synchronize, rounds=21)
    return {
        "group": "calls",
        "name": name,
        "ok": is_right,
        "microseconds": times.pop("cuperm"),
        "peer_microseconds": times,
    }


def startup() -> list[dict[str, Any]]:
    """Measures in a new process, with an empty kernel cache."""
    with tempfile.TemporaryDirectory() as cache:
        root = str(Path(cuperm.__file__).parent.parent)
        environment = os.environ | {
            "CUPY_CACHE_DIR": cache,
            "CUDA_CACHE_DISABLE": "1",
            "PYTHONPATH": os.pathsep.join(filter(None, [root, os.environ.get("PYTHONPATH")])),
        }
        script = f"import json, {__name__} as m; print(json.dumps(m.first_calls({cache!r})))"
        command = [sys.executable, "-c", script]
        ran = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True)
    cases: list[dict[str, Any]] = json.loads(ran.stdout)
    return cases


def first_calls(cache: str) -> list[dict[str, Any]]:
    cases = []

    def record(name: str, calls: list[tuple[Work, Work]]) -> None:
        """Each call comes with its reference."""
        kernels = len(list(Path(cache).glob("*.cubin")))
        seconds, is_right = 0.0, True
        for call, reference in calls:
            torch.cuda.synchronize()
            start = time.perf_counter()
            y: Any = call()
            torch.cuda.synchronize()
            seconds += time.perf_counter() - start
            is_right &= bool((y == reference()).all())
        kernels = len(list(Path(cache).glob("*.cubin"))) - kernels
        cases.append(
            {
                "group": "startup",
                "name": name,
                "ok": is_right,
                "seconds": seconds,
                "kernels": kernels,
            }
        )

    def permuting(x: torch.Tensor, perm: Any) -> tuple[Work, Work]:
        indices = perm.indices if isinstance(perm, Permutation) else perm
        return lambda: cuperm.permute(x, perm), lambda: x[:, torch.tensor(indices)]

    def taking(x: torch.Tensor, indices: torch.Tensor) -> tuple[Work, Work]:
        return lambda: cuperm.take(x, indices, 0, check=False), lambda: x[indices]

    def planning(n: int) -> tuple[Work, Work]:
        x, made = random_tensor((2**26 // n, n), torch.float32, "cuda", seed=0), []

        def call() -> torch.Tensor:
            made.append(Permutation.random(n))
            return made[0](x)

        return call, lambda: x[:, torch.tensor(made[0].indices)]

    def mapping(n: int) -> list[tuple[Work, Work]]:
        x, taken = (
            random_tensor((16, n), torch.int32, "cuda", 0),
            torch.randint(n, (n,), device="cuda"),
        )
        made = []

        def call() -> torch.Tensor:
            made.append(cuperm.IndexMap(taken, n))
            return made[0](x)

        return [
            (call, lambda: x[:, taken]),
            (lambda: made[0].adjoint(x), lambda: torch.zeros_like(x).index_add_(1, taken, x)),
        ]

    def transposing(x: torch.Tensor, *axes: int) -> tuple[Work, Work]:
        return lambda: cuperm.transpose(x, axes), lambda: x.permute(axes)

    x = random_tensor((600, 65536), torch.float16, "cuda", seed=0)
    start = time.perf_counter()
    import cupy  # noqa: F401

    seconds = time.perf_counter() - start
    cases.append(
        {"group": "startup", "name": "import cupy", "ok": True, "seconds": seconds, "kernels": 0}
    )
    record("first in the process", [permuting(x[:10, :36], Permutation.random(36))])
    for n in (1024, 4096, 50257, 65536):
        record(f"new permutation of {n}", [permuting(x[:, :n], Permutation.random(n))])
    p, rows = Permutation.random(4096), x.view(-1, 4096)
    record("600 batch sizes", [permuting(rows[:batch], p) for batch in range(1, 601)])
    one_offs = [Permutation.random(n).indices for n in range(1000, 1300)]
    record("300 one-offs", [permuting(x[:, : len(perm)].contiguous(), perm) for perm in one_offs])
    drawn = torch.randint(4096, (40_000,), device="cuda")
    tokens = rows[:4096, :256].contiguous()
    record("1000 counts of indices", [taking(tokens, drawn[:n]) for n in range(3, 40_000, 40)])
    for power in (17, 20, 26):
        record(f"make and plan 2^{power}", [planning(2**power)])
    for name, calls in zip(
        ("make and call a map of 2^20", "its adjoint"), mapping(2**20), strict=True
    ):
        record(name, [calls])
    for shape in ((2048, 2048), (41, 43, 45, 47)):
        y = x.view(-1)[: prod(shape)].view(shape)
        record(f"new transpose, rank {y.ndim}", [transposing(y, *reversed(range(y.ndim)))])
    images = x.view(600, 64, 1024)
    record("600 batches, axes 0,2,1", [transposing(images[:n], 0, 2, 1) for n in range(1, 601)])
    record("600 batches, axes 1,0", [transposing(rows[:n], 1, 0) for n in range(1, 601)])
    return cases
