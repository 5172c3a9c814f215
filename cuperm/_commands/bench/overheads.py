"""Measures what a call costs the host, and what a first call costs in compiling."""

import functools
import json
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib import import_module
from itertools import cycle, starmap
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import cuperm
from cuperm import Permutation
from cuperm._commands.backends import random_tensor
from cuperm._commands.cases.chains import windows
from cuperm._commands.cases.indices import index_map_of
from cuperm._commands.options import DEFAULT_SHAPE
from cuperm._commands.report import Result
from cuperm._commands.timing import Work, timed, wall_times
from cuperm.nn import Permute

Call = Callable[..., Any]

GRAPH_BATCHES = 1000


def _host_time(name: str, ours: Call, peers: dict[str, Call], inputs: Sequence[Any] = ()) -> Result:
    """Checks and times the functions. If there are `inputs`, they cycle through those arguments."""
    pairs = ((ours(*each), peer(*each)) for each in inputs or [()] for peer in peers.values())
    is_right = all(a.shape == b.shape and bool((a == b).all()) for a, b in pairs)
    works = {"cuperm": ours} | peers
    if inputs:
        works = {key: starmap(call, cycle(inputs)).__next__ for key, call in works.items()}
    return _host_result(name, is_right, works)


def _host_result(name: str, is_right: bool, works: dict[str, Work]) -> Result:
    times = wall_times(works, torch.cuda.synchronize, rounds=21)
    result = {"group": "calls", "name": name, "ok": is_right}
    return result | {"microseconds": times.pop("cuperm"), "peer_microseconds": times}


def _random(*shape: int, dtype: torch.dtype = torch.float32, seed: int = 0) -> Tensor:
    return random_tensor(shape, dtype, "cuda", seed)


def _sizes(most: int) -> Iterable[int]:
    """Shuffles the sizes up to `most`. Each then recurs only long after the cache dropped it."""
    return Permutation.random(most, seed=0).indices + 1


def host_times() -> list[Result]:
    return [*_default_case(), *_static_indices(), *_device_indices(), *_graphs(), *_training()]


def _default_case() -> Iterator[Result]:
    import cupy

    x, p = _random(*DEFAULT_SHAPE, seed=10), Permutation.random(DEFAULT_SHAPE[1], seed=10)
    on_cpu = torch.tensor(p.indices)
    on_gpu = on_cpu.cuda()
    array, taken = cupy.from_dlpack(x), cupy.from_dlpack(on_gpu)
    peers = {
        "index_select": lambda: x.index_select(1, on_gpu),
        "x[:, perm.to(x.device)]": lambda: x[:, on_cpu.to(x.device)],
    }
    yield _host_time("torch", lambda: p(x), peers)
    yield _host_time("cupy", lambda: p(array), {"cupy.take": lambda: cupy.take(array, taken, 1)})
    peers = {"x.T.contiguous()": lambda: x.T.contiguous()}
    yield _host_time("transpose", lambda: cuperm.transpose(x), peers)


def _static_indices() -> Iterator[Result]:
    p, rows = Permutation.random(512, seed=0), _random(6000, 512)
    indices, x = torch.tensor(p.indices, device="cuda"), rows[:8].clone()
    inputs = {
        "repeated": [(x,)],
        "requires_grad": [(x.clone().requires_grad_(),)],
        "new size": [(rows[:n],) for n in _sizes(len(rows))],
    }
    for name, call, peers in (
        ("p(x)", lambda x: p(x), {"index_select": lambda x: x.index_select(1, indices)}),
        ("transpose(x)", cuperm.transpose, {"x.T.contiguous()": lambda x: x.T.contiguous()}),
    ):
        yield from (_host_time(f"{name}, {how}", call, peers, inputs[how]) for how in inputs)
    ours, theirs = torch.empty_like(x), torch.empty_like(x)
    into = {"index_select": lambda: torch.index_select(x, 1, indices, out=theirs)}
    yield _host_time("p(x, out=y)", lambda: p(x, out=ours), into)
    m = index_map_of("random 384", 512, np.random.default_rng(0))
    taken = torch.tensor(m.indices, device="cuda")
    yield _host_time("IndexMap", lambda: m(x), {"index_select": lambda: x.index_select(1, taken)})


def _device_indices() -> Iterator[Result]:
    rows, layer = _random(6000, 512), Permute(range(512)).cuda()
    order, x = layer.get_buffer("indices").copy_(torch.randperm(512)), rows[:8].clone()
    sizes, drawn = _sizes(len(rows)), order[torch.arange(6000) % 512]

    def take(x: Tensor, indices: Tensor) -> Tensor:
        return cuperm.take(x, indices, 1, check=False)

    calls: dict[str, tuple[Call, list[tuple[Tensor, Tensor]]]] = {
        "take": (take, [(x, order)]),
        "take, asserted": (lambda x, i: cuperm.take(x, i, 1, check="assert"), [(x, order)]),
        "take, new size": (take, [(rows[:n], order) for n in sizes]),
        "take, new count": (take, [(x, drawn[:n]) for n in sizes]),
        "permute, asserted": (lambda x, i: cuperm.permute(x, i, check="assert"), [(x, order)]),
        "permute, checked": (lambda x, i: cuperm.permute(x, i), [(x, order)]),
        "Permute": (lambda x, _: layer(x), [(x, order)]),
        "Permute, requires_grad": (lambda x, _: layer(x), [(x.clone().requires_grad_(), order)]),
    }
    for name, (call, inputs) in calls.items():
        yield _host_time(name, call, {"index_select": lambda x, i: x.index_select(1, i)}, inputs)


def _graphs() -> Iterator[Result]:
    """Each batch of graphs has a new number of nodes and a new number of edges."""
    x, ends = _random(4000, 64), torch.randint(500, (8000,), device="cuda")
    sizes = np.random.default_rng(0).integers((500, 1000), (4000, 8000), (6000, 2))
    batches = [(x[:nodes], ends[:edges]) for nodes, edges in sizes]
    peers = {"index_select": lambda x, i: x.index_select(0, i)}
    for name, inputs in (("edges, repeated", batches[:1]), ("edges, two new sizes", batches)):
        yield _host_time(name, lambda x, i: cuperm.take(x, i, 0, check="assert"), peers, inputs)


def _training() -> Iterator[Result]:
    x, p = _random(512, 64).requires_grad_(), Permutation.random(64, seed=0)
    gradient, layer = torch.randn_like(x), Permute(p).cuda()
    indices = layer.get_buffer("indices")

    def both_passes(forward: Call) -> Work:
        return lambda: torch.autograd.grad(forward(x), x, gradient)[0]

    indexing = {"x[:, perm]": both_passes(lambda x: x[:, indices])}
    yield _host_time("forward and backward", both_passes(p), indexing)
    yield _host_time("Permute, both passes", both_passes(layer), indexing)
    selecting = {"index_select": both_passes(lambda x: x.index_select(1, indices))}
    yield _host_time("p(x), both passes", both_passes(p), selecting)


def cpu_times() -> list[Result]:
    """No kernel runs here, so these show what cuperm adds to torch's own work."""

    def compared(name: str, reordering: Any, *shape: int) -> Result:
        x, indices = random_tensor(shape, torch.float32, "cpu", 0), torch.tensor(reordering.indices)
        peers = {"index_select": lambda: x.index_select(1, indices)}
        return _host_time(name, lambda: reordering(x), peers)

    m = index_map_of("random 30336", 8704, np.random.default_rng(0))
    return [
        compared("p(x) on the CPU", Permutation.random(DEFAULT_SHAPE[1], seed=10), *DEFAULT_SHAPE),
        compared("a large IndexMap on the CPU", m, 4096, 8704),
    ]


def fuse_host_times() -> list[Result]:
    """Unfused, `windows` is three kernels: a roll on each axis, and a copy."""
    x, fused = _random(2, 14, 14, 32, dtype=torch.float16), cuperm.fuse(windows)
    repeated = _host_time("fuse", lambda: fused(x), {"the chain": lambda: windows(x)})
    rows = _random(3000, 14, 14, 8, dtype=torch.float16)
    batches = [rows[:n] for n in _sizes(len(rows))]
    ours, theirs = (map(each, cycle(batches)).__next__ for each in (cuperm.fuse(windows), windows))
    with warnings.catch_warnings(action="ignore"):
        for _ in range(100):
            ours(), theirs()
        return [repeated, _host_time("fuse, new size", ours, {"the chain": theirs})]


def scatter_host_times() -> list[Result]:
    keys, slots = _random(64, 512), torch.randperm(4096, device="cuda")[:64]
    ours, theirs = _random(4096, 512), _random(4096, 512)
    results = [
        _host_time(
            "cache write",
            lambda: cuperm.scatter(keys, slots, 0, into=ours, reduce="last", check=False),
            {"index_copy_": lambda: theirs.index_copy_(0, slots, keys)},
        )
    ]
    # The 1,024 newest calls are cached, so there must be more batches for each to count as new.
    batches = _graph_batches(3 * GRAPH_BATCHES)
    middle = sorted(batches, key=lambda batch: len(batch[1]))[len(batches) // 2]
    for name, call in _MESSAGE_PASSES.items():
        works: dict[str, Work] = {
            "cuperm": starmap(call, cycle(batches)).__next__,
            "a repeated call": starmap(call, cycle([middle])).__next__,
            "torch": starmap(_messages_in_torch, cycle(batches)).__next__,
        }
        is_right = all(torch.equal(call(*each), _messages_in_torch(*each)) for each in batches)
        results.append(_host_result(f"{name}, two new sizes", is_right, works))
    return results


def _graph_batches(count: int) -> list[tuple[Tensor, ...]]:
    """Returns the features, targets, sources and weights of graphs, whose sums are all exact."""
    x, weights = _random(4000, 64).round(), _random(8000).round()
    ends = torch.randint(2**30, (2, 8000), device="cuda")
    sizes = np.random.default_rng(0).integers((500, 1000), (4000, 8000), (count, 2)).tolist()
    return [(x[:n], ends[0, :e] % n, ends[1, :e] % n, weights[:e]) for n, e in sizes]


def _messages(x: Tensor, target: Any, source: Any, weights: Tensor) -> Any:
    return cuperm.scatter(x, target, 0, size=len(x), source=source, weights=weights, check="assert")


def _messages_by_new_indices(x: Tensor, target: Tensor, source: Tensor, weights: Tensor) -> Any:
    to, origin = (cuperm.Indices(each, len(x), check="assert") for each in (target, source))
    return cuperm.scatter(x, to, 0, source=origin, weights=weights)


def _messages_in_torch(x: Tensor, target: Tensor, source: Tensor, weights: Tensor) -> Tensor:
    return torch.zeros_like(x).index_add_(0, target, x[source] * weights[:, None])


_MESSAGE_PASSES: dict[str, Call] = {
    "messages": _messages,
    "messages, new Indices": _messages_by_new_indices,
}


def environment_with_cache(cache: str) -> dict[str, str]:
    """For a process that imports this cuperm, and keeps its kernels in that folder alone."""
    root = str(Path(cuperm.__file__).parent.parent)
    return os.environ | {
        "CUPY_CACHE_DIR": cache,
        "CUDA_CACHE_DISABLE": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, [root, os.environ.get("PYTHONPATH")])),
    }


def startup(function: str = "first_calls") -> list[Result]:
    """Runs a function of this module in a new process, with an empty kernel cache."""
    with tempfile.TemporaryDirectory() as cache:
        environment = environment_with_cache(cache)
        script = f"import json, {__name__} as m; print(json.dumps([*m.{function}({cache!r})]))"
        command = [sys.executable, "-c", script]
        ran = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True)
    return list(json.loads(ran.stdout))


def _record(cache: str, name: str, *calls: tuple[Work, Work]) -> Result:
    """Times the calls, each of which comes with its reference, and counts their kernels."""
    before, total, is_right = len(list(Path(cache).glob("*.cubin"))), 0.0, True
    for call, reference in calls:
        y, seconds = timed(call, torch.cuda.synchronize)
        total, is_right = total + seconds, bool((y == reference()).all()) and is_right
    count = len(list(Path(cache).glob("*.cubin"))) - before
    return dict(group="startup", name=name, ok=is_right, seconds=total, kernels=count)


def first_graph_batches(cache: str) -> Iterator[Result]:
    """The second way to pass messages counts only the kernels that the first did not need."""
    batches, bind = _graph_batches(GRAPH_BATCHES), functools.partial
    for name, call in _MESSAGE_PASSES.items():
        calls = ((bind(call, *each), bind(_messages_in_torch, *each)) for each in batches)
        yield _record(cache, f"{GRAPH_BATCHES} graphs, {name}", *calls)


def first_calls(cache: str) -> Iterator[Result]:
    record = functools.partial(_record, cache)

    def permuting(x: Tensor, perm: Any) -> tuple[Work, Work]:
        indices = perm.indices if isinstance(perm, Permutation) else perm
        return lambda: cuperm.permute(x, perm), lambda: x[:, torch.tensor(indices)]

    def taking(x: Tensor, indices: Tensor) -> tuple[Work, Work]:
        return lambda: cuperm.take(x, indices, 0, check=False), lambda: x[indices]

    def transposing(x: Tensor, *axes: int) -> tuple[Work, Work]:
        return lambda: cuperm.transpose(x, axes), lambda: x.permute(axes)

    def planning(n: int) -> tuple[Work, Work]:
        x, p = _random(2**26 // n, n), functools.cache(lambda: Permutation.random(n))
        return lambda: p()(x), lambda: x[:, torch.tensor(p().indices)]

    x = _random(600, 65536, dtype=torch.float16)
    _, seconds = timed(lambda: import_module("cupy"), torch.cuda.synchronize)
    yield dict(group="startup", name="import cupy", ok=True, seconds=seconds, kernels=0)
    yield record("first in the process", permuting(x[:10, :36], Permutation.random(36)))
    for n in (1024, 4096, 50257, 65536):
        yield record(f"new permutation of {n}", permuting(x[:, :n], Permutation.random(n)))
    p, rows, batches = Permutation.random(4096), x.view(-1, 4096), range(1, 601)
    yield record("600 batch sizes", *(permuting(rows[:n], p) for n in batches))
    one_offs = [Permutation.random(n).indices for n in range(1000, 1300)]
    yield record("300 one-offs", *(permuting(x[:, : len(i)].contiguous(), i) for i in one_offs))
    drawn, tokens = torch.randint(4096, (40_000,), device="cuda"), rows[:4096, :256].contiguous()
    counts = range(3, 40_000, 40)
    yield record("1000 counts of indices", *(taking(tokens, drawn[:n]) for n in counts))
    for power in (17, 20, 26):
        yield record(f"make and plan 2^{power}", planning(2**power))
    long = random_tensor((16, 2**20), torch.int32, "cuda", seed=0)
    taken = torch.randint(2**20, (2**20,), device="cuda")
    m = functools.cache(lambda: cuperm.IndexMap(taken, 2**20))  # The first timed call makes it.
    yield record("make and call a map of 2^20", (lambda: m()(long), lambda: long[:, taken]))
    adjoint = (lambda: m().adjoint(long), lambda: torch.zeros_like(long).index_add_(1, taken, long))
    yield record("its adjoint", adjoint)
    for shape in ((2048, 2048), (41, 43, 45, 47)):
        y = x.view(-1)[: prod(shape)].view(shape)
        yield record(f"new transpose, rank {y.ndim}", transposing(y, *reversed(range(y.ndim))))
    images = x.view(600, 64, 1024)
    yield record("600 batches, axes 0,2,1", *(transposing(images[:n], 0, 2, 1) for n in batches))
    yield record("600 batches, axes 1,0", *(transposing(rows[:n], 1, 0) for n in batches))
