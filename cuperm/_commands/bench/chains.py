"""The workloads of `fuse`, as torch users write them."""

import warnings
from itertools import cycle
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

import cuperm
from cuperm._commands.backends import random_tensor
from cuperm._commands.bench.overheads import host_case
from cuperm._commands.bench.peers import Function, Rivals
from cuperm._commands.bench.workloads import Workload


def windows(x: Tensor, side: int = 7) -> Tensor:
    if x.shape[1] % side or x.shape[2] % side:
        x = pad(x, (0, 0, 0, -x.shape[2] % side, 0, -x.shape[1] % side))
    batch, height, width, channels = x.shape
    rolled = torch.roll(x, (-(side // 2), -(side // 2)), (1, 2))
    tiles = rolled.view(batch, height // side, side, width // side, side, channels)
    return tiles.transpose(2, 3).reshape(-1, side * side, channels)


def merged(x: Tensor) -> Tensor:
    return torch.cat([x[:, row::2, column::2] for column in (0, 1) for row in (0, 1)], -1)


def patches(x: Tensor, side: int = 16) -> Tensor:
    batch, channels, height, width = x.shape
    grid = x.view(batch, channels, height // side, side, width // side, side)
    return grid.permute(0, 2, 4, 3, 5, 1).reshape(batch, -1, side * side * channels)


def scans(x: Tensor) -> Tensor:
    rising = torch.stack([x.flatten(2), x.transpose(2, 3).flatten(2)], 1)
    return torch.cat([rising, rising.flip(-1)], 1)


def _relabelled(n: int) -> Function:
    """As torch users write it. `fuse` is given the same by a `Permutation`."""
    order = torch.tensor(cuperm.Permutation.random(n, seed=0).indices, device="cuda")
    return lambda x: x[..., order[:, None], order]


def _relabelled_by_permutation(n: int) -> Function:
    p = cuperm.Permutation.random(n, seed=0)
    return lambda x: p(p(x), -2)


_CHAINS: dict[str, Function] = {
    "windows": windows,
    "merged": merged,
    "patches": patches,
    "scans": scans,
    "fftshift": lambda x: torch.fft.fftshift(x, (1, 2)),
    "reflect": lambda x: pad(x, (3, 3, 3, 3), mode="reflect"),
    "turn": lambda x: torch.rot90(x, 1, (2, 3)),
}


def rivals(workload: Workload) -> Rivals:
    function = _CHAINS.get(workload.call) or _relabelled(workload.shape[-1])
    x = workload.input()

    def undo(y: Tensor) -> Tensor:
        return torch.autograd.grad(function(leaf := x.detach().requires_grad_()), leaf, y)[0]

    return Rivals(
        ours=cuperm.fuse(_CHAINS.get(workload.call) or _relabelled_by_permutation(x.shape[-1])),
        copy=Tensor.clone,
        eager={"torch": lambda x: function(x).contiguous()},
        other=x,
        in_cupy=None,
        in_jax=None,
        undo=undo,
        moved_bytes=x.nbytes + function(x).nbytes,  # each of these reads all of x
    )


def host_times() -> list[dict[str, Any]]:
    """`windows` is three kernels: a roll on each axis, and a copy."""
    x = random_tensor((2, 14, 14, 32), torch.float16, "cuda", seed=0)
    rows, fused = (
        random_tensor((3000, 14, 14, 8), torch.float16, "cuda", seed=0),
        cuperm.fuse(windows),
    )
    repeated = host_case("fuse", lambda: fused(x), {"the chain": lambda: windows(x)})
    # Each size comes again only long after it is forgotten.
    batches = [rows[: n + 1] for n in cuperm.Permutation.random(len(rows), seed=0).indices]
    ours, theirs = (map(each, cycle(batches)).__next__ for each in (cuperm.fuse(windows), windows))
    with warnings.catch_warnings(action="ignore"):
        for _ in range(100):
            ours(), theirs()
        return [repeated, host_case("fuse, new size", ours, {"the chain": theirs})]
