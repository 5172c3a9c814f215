"""A training step that sends tokens to their experts and back, another number each time."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import cuperm
from cuperm._commands.backends import random_tensor
from cuperm._commands.bench.model import largest_error

TOKENS, WIDTH, EXPERTS, CHOSEN = 8192, 4096, 64, 8
STEPS = 40
TOLERANCE = 0.02  # torch rounds to bfloat16 after each term of a gradient

Layer = Callable[[Tensor, Tensor, Tensor], Tensor]


def by_cuperm(x: Tensor, router: Tensor, expert: Tensor) -> Tensor:
    gates, order = _routed(x, router)
    sent = cuperm.take(x, order // CHOSEN, 0, check=False)
    return _mixed(cuperm.permute(sent @ expert, order, 0, inverse=True, check=False), gates)


def by_torch(x: Tensor, router: Tensor, expert: Tensor) -> Tensor:
    gates, order = _routed(x, router)
    done = x.index_select(0, order // CHOSEN) @ expert
    return _mixed(torch.empty_like(done).index_copy(0, order, done), gates)


def _routed(x: Tensor, router: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's gates, and the order that brings each expert's tokens together."""
    gates, experts = (x.float() @ router).topk(CHOSEN)
    return gates.sigmoid().to(x.dtype), experts.flatten().argsort(stable=True)


def _mixed(outputs: Tensor, gates: Tensor) -> Tensor:
    return (outputs.view(*gates.shape, -1) * gates[..., None]).sum(1)


def training_steps(
    peers: list[str], tokens: int = TOKENS, width: int = WIDTH, device: str = "cuda"
) -> list[dict[str, Any]]:
    """One matrix stands for all experts: a grouped product would cost every rival the same."""
    x = random_tensor((tokens, width), torch.bfloat16, device, seed=0)
    router = random_tensor((width, EXPERTS), torch.float32, device, seed=1) / width**0.5
    expert = random_tensor((width, width), torch.bfloat16, device, seed=2) / width**0.5
    weights = router.requires_grad_(), expert.requires_grad_()
    counts = (
        tokens - torch.randperm(tokens // 2, generator=torch.Generator().manual_seed(0))
    ).tolist()
    layers: dict[str, Layer] = {"cuperm": by_cuperm, "torch": by_torch}
    if "torch.compile" in peers:
        torch.compiler.reset()
        layers["torch.compile"] = torch.compile(by_torch, fullgraph=True)

    def step(layer: Layer, count: int) -> list[Tensor]:
        batch = x[:count].detach().requires_grad_()
        loss = layer(batch, *weights).square().sum(dtype=torch.float32)
        return [loss.detach(), *torch.autograd.grad(loss, [batch, *weights])]

    def mean_time(work: Callable[[int], list[Tensor]]) -> float:
        """By the host's clock, so that planning for new counts is in it."""
        float([work(count)[0] for count in (tokens, *counts[-4:])][-1])
        start = time.perf_counter()
        float([work(count)[0] for count in counts[:STEPS]][-1])
        return 1e6 * (time.perf_counter() - start) / len(counts[:STEPS])

    times = {name: mean_time(partial(step, layer)) for name, layer in layers.items()}
    results = {name: step(layer, counts[0]) for name, layer in layers.items()}
    errors = {name: largest_error(results["cuperm"], theirs) for name, theirs in results.items()}
    case = {
        "group": "model",
        "name": "experts",
        "ok": all(error <= TOLERANCE for error in errors.values()),
        "losses": {name: float(result[0]) for name, result in results.items()},
        "relative_errors": errors,
        "microseconds": times.pop("cuperm"),
        "peer_microseconds": times,
    }
    return [case]
