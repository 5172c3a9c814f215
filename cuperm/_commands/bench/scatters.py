"""Checks and times a scatter. Its axis counts from the front, and `scatter` has 1-D indices.

All arrays are drawn on the GPU. Whatever is added is a small integer, so that torch's atomics give
cuperm's bits if they add in float32.
"""

import gc
import warnings
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from cuperm._commands.backends import random_tensor
from cuperm._commands.bench.checking import checked, held_bytes
from cuperm._commands.bench.scatter_peers import Scatter, eager_lines, reference, sparse_product
from cuperm._commands.bench.workloads import Workload
from cuperm._commands.cases import ScatterCase
from cuperm._commands.cases.indices import SKEWS
from cuperm._commands.report import Result
from cuperm._commands.timing import SLOW_SECONDS, Work, device_time, timed

DEVICE = "cuda"


def measure(workload: Workload, peer_names: list[str]) -> list[Result]:
    torch.cuda.empty_cache()
    case, backward, random = workload.case, workload.backward, torch.Generator(DEVICE)
    assert isinstance(case, ScatterCase)
    indices, source = _indices(case, random.manual_seed(0)), None
    if case.source:
        source = torch.randint(
            case.shape[case.axis], indices.shape, generator=random, device=DEVICE
        )
    arrays = _arrays(case, backward, random)

    ours, kept_bytes = _used_once(case, indices, source, arrays)
    wanted = _wanted(case, reference(case, indices, source), arrays)
    is_right, extra_bytes = checked(_work(case, ours, **arrays), *wanted, in_place=case.into)
    del wanted

    moved = workload.moved_bytes[backward]
    copy_time = device_time(random_tensor((moved // 2,), torch.uint8, DEVICE, seed=0).clone)
    our_time = device_time(_work(case, ours, **arrays))
    is_swept, lines = workload.group != "scatter", eager_lines(case, indices, source)
    in_torch = dict(lines) if "torch" in peer_names else {}
    if "torch.compile" in peer_names and not is_swept:
        torch.compiler.reset()
        in_torch["torch.compile"] = torch.compile(next(iter(lines.values())), dynamic=False)
    times = {name: _peer_time(_work(case, line, **arrays)) for name, line in in_torch.items()}
    if "torch" in peer_names and not is_swept:
        times |= _sparse_time(case, indices, source, arrays)
    result = {
        "group": workload.group,
        "name": workload.name,
        "ok": is_right,
        "shape": case.shape,
        "dtype": case.dtype,
        "microseconds": our_time,
        "copy_microseconds": copy_time,
        "gigabytes_per_second": moved / our_time / 1e3,
        "share": copy_time / our_time,
        "extra_bytes": extra_bytes,
        "index_count": indices.numel(),
        "size": case.size,
        "peers": {name: copy_time / took for name, took in times.items()},
    }
    return [result | ({"kept_bytes": kept_bytes} if case.owned else {})]


def _indices(case: ScatterCase, random: torch.Generator) -> Tensor:
    kind, size = case.indices.removeprefix("sorted "), case.size
    count, on_gpu = prod(case.index_shape), dict[str, Any](generator=random, device=DEVICE)
    if kind in SKEWS:
        ranks = torch.rand(count, dtype=torch.float64, **on_gpu) ** SKEWS[kind] * size
        drawn = torch.randperm(size, **on_gpu)[ranks.long()]
    elif kind == "random":
        drawn = torch.randint(size, (count,), **on_gpu)
    elif kind == "dealt":
        drawn = torch.randperm(count, **on_gpu) * size // count
    elif kind == "distinct":
        drawn = torch.randperm(size, **on_gpu)[:count].clone()
    else:
        return torch.tensor(case.plain_indices(case.random()), device=DEVICE)
    drawn = drawn.view(case.index_shape)
    if kind == case.indices:
        return drawn
    return drawn.sort(case.axis if case.is_along else 0).values.contiguous()


def _arrays(case: ScatterCase, backward: bool, random: torch.Generator) -> dict[str, Tensor]:
    """Draws the arguments of `_work`. They have no zeros, on whose ties torch differs."""
    most = 3 if case.reduce in ("sum", "mean") else 120

    def draw(shape: tuple[int, ...], dtype: object, least: int = -most) -> Tensor:
        drawn = torch.randint(least, most, shape, generator=random, dtype=torch.int8, device=DEVICE)
        return drawn.add_(drawn >= 0).to(getattr(torch, str(dtype)))

    arrays = {"x": draw(case.shape, case.dtype)}
    if case.weights:
        arrays["weights"] = draw(case.index_shape, case.weights)
    if case.into:
        arrays["into"] = draw(case.result_shape(), case.dtype)
    if backward:
        arrays["gradient"] = draw(case.result_shape(), case.dtype, least=0)
    return arrays


def _work(
    case: ScatterCase, scatter: Scatter, x: Tensor, gradient: Tensor | None = None, **more: Tensor
) -> Work:
    """Returns the forward pass or, with a gradient, the backward pass.

    A combine learns its weights, whereas those of a graph's edges are fixed.
    """
    if gradient is None:
        return partial(scatter, x, **more)
    leaves = [x.detach().requires_grad_()]
    if case.weights and not case.source:
        leaves.append(more["weights"].detach().requires_grad_())
        more["weights"] = leaves[1]
    y = scatter(leaves[0], **more)
    return lambda: torch.autograd.grad(y, leaves, gradient, retain_graph=True)


def _used_once(
    case: ScatterCase, indices: Tensor, source: Tensor | None, arrays: dict[str, Tensor]
) -> tuple[Scatter, int]:
    """Returns cuperm's scatter, and the bytes that any `Indices` of it keep after a first call."""
    if not case.owned:
        return case.by(indices, source), 0
    gc.collect()
    before = held_bytes()
    ours = case.by(indices, source)
    _work(case, ours, **arrays)()
    gc.collect()
    return ours, held_bytes() - before


def _wanted(case: ScatterCase, line: Scatter, arrays: dict[str, Tensor]) -> list[Tensor]:
    def widened(name: str, array: Tensor) -> Tensor:
        is_narrow = case.reduce != "last" and array.is_floating_point() and array.itemsize < 4
        return array.to(torch.float32 if is_narrow else array.dtype, copy=name == "into")

    results = _work(case, line, **{name: widened(name, a) for name, a in arrays.items()})()
    results = results if isinstance(results, tuple) else (results,)
    return [a.to(arrays[name].dtype) for a, name in zip(results, ("x", "weights"), strict=False)]


def _peer_time(work: Work) -> float:
    work()
    _, seconds = timed(work, torch.cuda.synchronize)
    return 1e6 * seconds if seconds > SLOW_SECONDS else device_time(work)


def _sparse_time(
    case: ScatterCase, indices: Tensor, source: Tensor | None, arrays: dict[str, Tensor]
) -> dict[str, float]:
    """Times cuSPARSE wherever cuperm, too, may prepare its indices beforehand."""
    x, backward = arrays["x"], "gradient" in arrays
    if not case.owned or case.reduce != "sum" or (backward and case.weights and not case.source):
        return {}
    weights = arrays["weights"] if case.weights else x.new_ones(len(indices))
    try:
        product = sparse_product(case, indices, source, weights, backward)
        return {"cuSPARSE": _peer_time(partial(product, arrays.get("gradient", x)))}
    except RuntimeError as error:  # It lacks some dtypes on some GPUs.
        warnings.warn(f"cuSPARSE was not timed on {case}: {error}", stacklevel=1)
        return {}
