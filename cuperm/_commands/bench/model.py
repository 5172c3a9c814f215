"""The benchmark's training step: layers that permute the last axis, work on it and undo that."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cuperm import Permutation
from cuperm._commands.backends import random_tensor
from cuperm._commands.timing import device_time
from cuperm.nn import Permute

SHAPE = (64, 3072, 1024)
LAYERS = 4
TOLERANCE = 0.01  # torch.compile rounds float16 at other places; without it the steps are equal


class Indexing(torch.nn.Module):
    """What Permute replaces."""

    indices: Tensor
    undo: Tensor

    def __init__(self, order: Permutation) -> None:
        super().__init__()
        self.register_buffer("indices", torch.tensor(order.indices))
        self.register_buffer("undo", torch.tensor(order.inverse.indices))

    def forward(self, x: Tensor) -> Tensor:
        return x[..., self.indices]

    def inverse(self, y: Tensor) -> Tensor:
        return y[..., self.undo]


class Layer(torch.nn.Module):
    def __init__(self, reorder: Indexing | Permute, linear: torch.nn.Linear) -> None:
        super().__init__()
        self.reorder, self.linear = reorder, copy.deepcopy(linear)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.reorder.inverse(self.linear(self.reorder(x)))


def training_step(
    peers: list[str], shape: tuple[int, ...] = SHAPE, device: str = "cuda"
) -> list[dict[str, Any]]:
    n = shape[-1]
    x = random_tensor(shape, torch.float16, device, seed=0).requires_grad_()
    torch.manual_seed(0)
    linears = [torch.nn.Linear(n, n) for _ in range(LAYERS)]

    def step_with(kind: type[Indexing | Permute], compiled: bool) -> Callable[[], list[Tensor]]:
        layers = (Layer(kind(Permutation.random(n, s)), each) for s, each in enumerate(linears))
        stack = torch.nn.Sequential(*layers).to(device, torch.float16)
        forward = torch.compile(stack, fullgraph=True) if compiled else stack
        return partial(_step, forward, x, list(stack.parameters()))

    steps = {"cuperm": step_with(Permute, False), "torch indexing": step_with(Indexing, False)}
    if "torch.compile" in peers:
        torch.compiler.reset()
        steps["torch.compile"] = step_with(Indexing, True)
    results = {name: step() for name, step in steps.items()}
    errors = {name: largest_error(results["cuperm"], theirs) for name, theirs in results.items()}
    times = {name: device_time(step) for name, step in steps.items()}
    case = {
        "group": "model",
        "name": "training step",
        "ok": errors["torch indexing"] == 0 and all(e <= TOLERANCE for e in errors.values()),
        "losses": {name: float(result[0]) for name, result in results.items()},
        "relative_errors": errors,
        "microseconds": times.pop("cuperm"),
        "peer_microseconds": times,
    }
    return [case]


def _step(forward: Callable[[Tensor], Tensor], x: Tensor, weights: list[Any]) -> list[Tensor]:
    """The loss and all gradients. The scale keeps float16 from overflowing and underflowing."""
    loss = forward(x).square().sum(dtype=torch.float32) / 4096
    return [loss.detach(), *torch.autograd.grad(loss, [x, *weights])]


def largest_error(ours: list[Tensor], theirs: list[Tensor]) -> float:
    pairs = ((a.float(), b.float()) for a, b in zip(ours, theirs, strict=True))
    return float(torch.stack([(a - b).norm() / b.norm() for a, b in pairs]).max())
