"""Chains of moves as data, which run in torch, CuPy and NumPy, for the checks and the tests."""

from math import prod
from random import Random
from typing import Any

import numpy as np
import torch

Step = tuple[Any, ...]  # a name and its arguments

# NumPy's name for each, and torch's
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
            return xp.pad(
                x, [(before, after) if a == axis else (0, 0) for a in range(x.ndim)], mode
            )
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
    """The result is at most a few times as large."""
    x, steps = np.zeros(shape, np.uint8), list[Step]()
    for _ in range(draw.randint(1, 5)):
        n, may_grow = x.shape[axis := draw.randrange(x.ndim)], x.size < 2 * prod(shape)
        mode, width = draw.choice([*dict(_MODES)]), min(n - 1, 4)
        choices: list[Step] = [
            (
                "slice",
                axis,
                draw.randrange(n // 4 + 1),
                n - draw.randrange(n // 4 + 1),
                draw.choice([1, 1, 2]),
            ),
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
    """With an axis and the next joined, and maybe split elsewhere."""
    joined = prod(shape[axis : axis + 2])
    inner = draw.choice([d for d in range(1, min(joined, 64) + 1) if joined % d == 0])
    return *shape[:axis], joined // inner, *[inner] * (inner > 1), *shape[axis + 2 :]
