"""Whole training steps of two small models, with cuperm and with torch alone."""

import copy
import time
from collections.abc import Callable

import torch
from torch import Tensor

import cuperm
from cuperm import Permutation
from cuperm._commands.backends import random_tensor
from cuperm._commands.report import Result
from cuperm._commands.timing import Work, device_time
from cuperm.nn import Permute

SHAPE, LAYERS = (64, 3072, 1024), 4
TOKENS, WIDTH, EXPERTS, CHOSEN, STEPS = 8192, 4096, 64, 8, 40


class Indexing(torch.nn.Module):
    """This is the module that Permute replaces."""

    def __init__(self, order: Permutation) -> None:
        super().__init__()
        self.indices = torch.nn.Buffer(torch.tensor(order.indices))
        self.undo = torch.nn.Buffer(torch.tensor(order.inverse.indices))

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
) -> list[Result]:
    """Times layers that permute the last axis, work on it, and undo the permutation."""
    n, x = shape[-1], random_tensor(shape, torch.float16, device, seed=0).requires_grad_()
    torch.manual_seed(0)
    linears = [torch.nn.Linear(n, n) for _ in range(LAYERS)]

    def step_with(kind: type[Indexing | Permute], compiled: bool) -> Work:
        layers = (Layer(kind(Permutation.random(n, s)), each) for s, each in enumerate(linears))
        stack = torch.nn.Sequential(*layers).to(device, torch.float16)
        forward = torch.compile(stack, fullgraph=True) if compiled else stack
        leaves = [x, *stack.parameters()]
        # The scale keeps float16 gradients from overflowing and underflowing.
        return lambda: _with_gradients(_loss(forward(x)) / 4096, leaves)

    steps = {"cuperm": step_with(Permute, False), "torch indexing": step_with(Indexing, False)}
    if "torch.compile" in peers:
        torch.compiler.reset()
        steps["torch.compile"] = step_with(Indexing, True)
    outputs = {name: step() for name, step in steps.items()}
    times = {name: device_time(step) for name, step in steps.items()}
    # The eager steps are equal, but torch.compile rounds to float16 at other points.
    return [_compared("training step", outputs, times, {"torch.compile": 0.01})]


def _experts_by_cuperm(x: Tensor, router: Tensor, expert: Tensor) -> Tensor:
    gates, order = _routed(x, router)
    sent = cuperm.take(x, order // CHOSEN, 0, check=False)
    return _mixed(cuperm.permute(sent @ expert, order, 0, inverse=True, check=False), gates)


def _experts_by_torch(x: Tensor, router: Tensor, expert: Tensor) -> Tensor:
    gates, order = _routed(x, router)
    done = x.index_select(0, order // CHOSEN) @ expert
    return _mixed(torch.empty_like(done).index_copy(0, order, done), gates)


def _routed(x: Tensor, router: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each token's gates, and the order that brings each expert's tokens together."""
    gates, experts = (x.float() @ router).topk(CHOSEN)
    return gates.sigmoid().to(x.dtype), experts.flatten().argsort(stable=True)


def _mixed(outputs: Tensor, gates: Tensor) -> Tensor:
    return (outputs.view(*gates.shape, -1) * gates[..., None]).sum(1)


def expert_steps(
    peers: list[str], tokens: int = TOKENS, width: int = WIDTH, device: str = "cuda"
) -> list[Result]:
    """Times a layer that sends tokens to their experts and back, a new number at each step.

    One matrix stands for all experts, since a grouped product would cost every peer the same.
    """
    x = random_tensor((tokens, width), torch.bfloat16, device, seed=0)
    router = random_tensor((width, EXPERTS), torch.float32, device, seed=1) / width**0.5
    expert = random_tensor((width, width), torch.bfloat16, device, seed=2) / width**0.5
    weights = router.requires_grad_(), expert.requires_grad_()
    generator = torch.Generator().manual_seed(0)
    counts = (tokens - torch.randperm(tokens // 2, generator=generator)).tolist()
    layers = {"cuperm": _experts_by_cuperm, "torch": _experts_by_torch}
    if "torch.compile" in peers:
        torch.compiler.reset()
        layers["torch.compile"] = torch.compile(_experts_by_torch, fullgraph=True)

    def step(layer: Callable[..., Tensor], count: int) -> list[Tensor]:
        batch = x[:count].detach().requires_grad_()
        return _with_gradients(_loss(layer(batch, *weights)), [batch, *weights])

    def mean_time(layer: Callable[..., Tensor]) -> float:
        """Uses the host's clock, which includes planning. Reading a loss waits for the GPU."""
        float([step(layer, count)[0] for count in (tokens, *counts[-4:])][-1])
        start = time.perf_counter()
        float([step(layer, count)[0] for count in counts[:STEPS]][-1])
        return 1e6 * (time.perf_counter() - start) / len(counts[:STEPS])

    times = {name: mean_time(layer) for name, layer in layers.items()}
    outputs = {name: step(layer, counts[0]) for name, layer in layers.items()}
    # torch rounds to bfloat16 after each term of a gradient.
    return [_compared("experts", outputs, times, dict.fromkeys(layers, 0.02))]


def _loss(y: Tensor) -> Tensor:
    return y.square().sum(dtype=torch.float32)


def _with_gradients(loss: Tensor, leaves: list[Tensor]) -> list[Tensor]:
    return [loss.detach(), *torch.autograd.grad(loss, leaves)]


def _compared(
    name: str, outputs: dict[str, list[Tensor]], times: dict[str, float], limits: dict[str, float]
) -> Result:
    """Compares each peer's loss and gradients with cuperm's. An error's default limit is zero."""
    errors = {peer: _largest_error(outputs["cuperm"], theirs) for peer, theirs in outputs.items()}
    return {
        "group": "model",
        "name": name,
        "ok": all(error <= limits.get(peer, 0) for peer, error in errors.items()),
        "losses": {peer: float(output[0]) for peer, output in outputs.items()},
        "relative_errors": errors,
        "microseconds": times.pop("cuperm"),
        "peer_microseconds": times,
    }


def _largest_error(ours: list[Tensor], theirs: list[Tensor]) -> float:
    pairs = ((a.float(), b.float()) for a, b in zip(ours, theirs, strict=True))
    return float(torch.stack([(a - b).norm() / b.norm() for a, b in pairs]).max())
