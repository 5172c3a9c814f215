"""Chains of moves for `fuse`.

A chain is either a tuple of steps, which runs in torch, CuPy and NumPy, or one of the named
functions at the end, which are written as torch users write them.
"""

from collections.abc import Callable
from math import prod
from random import Random
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from cuperm import Permutation

Step = tuple[Any, ...]  # a name and its arguments

# The padding modes, each by its name in NumPy and in torch
_MODES = (("constant",) * 2, ("reflect",) * 2, ("edge", "replicate"), ("wrap", "circular"))


def moved(x: Any, steps: tuple[Step, ...]) -> Any:
    for step in steps:
        x = _stepped(_library_of(x), x, *step)
    return x


def _library_of(x: Any) -> Any:
    if isinstance(x, (torch.Tensor, np.ndarray)):
        return torch if isinstance(x, torch.Tensor) else np
    import cupy

    return cupy


def _stepped(xp: Any, x: Any, name: str, *how: Any) -> Any:
    is_torch = xp is torch
    match name, how:
        case "slice", (axis, *bounds):
            return x[(slice(None),) * axis + (slice(*bounds),)]
        case "flip", (axis,):
            return xp.flip(x, (axis,))
        case "roll", (axis, shift):
            return xp.roll(x, shift, axis)
        case "shuffle", (axis,):  # by a hash, since a fused function may use no generator
            order = sorted(range(x.shape[axis]), key=lambda at: pow(at + 2, 17, 2**31 - 1))
            return x[(slice(None),) * axis + (order,)]
        case "pad", (axis, before, after, mode) if is_torch:
            last = x.movedim(axis, -1)
            rows = last.reshape(1, -1, last.shape[-1])
            padded = xp.nn.functional.pad(rows, (before, after), dict(_MODES)[mode])
            return padded.view(*last.shape[:-1], -1).movedim(-1, axis)
        case "pad", (axis, before, after, mode):
            widths = [(before, after) if a == axis else (0, 0) for a in range(x.ndim)]
            return xp.pad(x, widths, mode)
        case "cat", (axis, *others):
            return xp.concatenate([x, *(moved(x, steps) for steps in others)], axis)
        case "repeat", (axis, times):
            return x.repeat_interleave(times, axis) if is_torch else x.repeat(times, axis)
        case "reshape", shape:
            return x.reshape(shape)
        case "transpose", axes:
            return x.permute(axes) if is_torch else x.transpose(axes)
    raise ValueError(f"no move is called {name!r}")


def random_steps(draw: Random, shape: tuple[int, ...]) -> tuple[Step, ...]:
    """Draws a chain whose result is at most a few times as large as its input."""
    x, steps = np.zeros(shape, np.uint8), list[Step]()
    for _ in range(draw.randint(1, 5)):
        n, may_grow = x.shape[axis := draw.randrange(x.ndim)], x.size < 2 * prod(shape)
        mode, width = draw.choice([*dict(_MODES)]), min(n - 1, 4)
        start, stop = draw.randrange(n // 4 + 1), n - draw.randrange(n // 4 + 1)
        choices: list[Step] = [
            ("slice", axis, start, stop, draw.choice([1, 1, 2])),
            ("flip", axis),
            ("roll", axis, draw.randrange(n)),
            ("shuffle", axis),
            ("reshape", *_regrouped(draw, x.shape, axis)),
            ("transpose", *draw.sample(range(x.ndim), x.ndim)),
        ]
        growing: list[Step] = [
            *[("pad", axis, draw.randint(0, width), draw.randint(0, width), mode)] * 2,
            ("cat", axis, (("flip", draw.randrange(x.ndim)),)),
            ("repeat", axis, 2),
        ]
        steps.append(draw.choice(choices + growing * may_grow))
        x = moved(x, (steps[-1],))
    return tuple(steps)


def _regrouped(draw: Random, shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    """Joins an axis with the next one, and maybe splits them again elsewhere."""
    joined = prod(shape[axis : axis + 2])
    inner = draw.choice([d for d in range(1, min(joined, 64) + 1) if joined % d == 0])
    return *shape[:axis], joined // inner, *[inner] * (inner > 1), *shape[axis + 2 :]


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


def named(name: str, shape: tuple[int, ...]) -> Callable[[Tensor], Tensor]:
    if name == "relabelled":  # as the nodes of an adjacency matrix are
        p = Permutation.random(shape[-1], seed=0)
        return lambda x: p(p(x), -2)
    functions: dict[str, Callable[[Tensor], Tensor]] = {
        "windows": windows,
        "merged": merged,
        "patches": patches,
        "scans": scans,
        "fftshift": lambda x: torch.fft.fftshift(x, (1, 2)),
        "reflect": lambda x: pad(x, (3, 3, 3, 3), mode="reflect"),
        "turn": lambda x: torch.rot90(x, 1, (2, 3)),
    }
    return functions[name]
