"""The benchmark's cases, and the arrays they describe."""

import json
import random
from dataclasses import dataclass
from math import prod
from pathlib import Path

import numpy as np
import torch

from cuperm import Permutation
from cuperm._commands.backends import random_tensor
from cuperm._commands.views import view

BLOCK = 128  # neighbours that move together in a "blocks" permutation
RANDOM_ELEMENTS = 50_000_000


@dataclass(frozen=True)
class Workload:
    group: str
    name: str
    op: str
    shape: list[int]
    dtype: str
    axis: int = -1
    perm: str = "random"
    view: str = "dense"  # a name from views.py, or "inplace", or "grad" for the backward pass
    axes: list[int] | None = None

    def input(self, seed: int = 0) -> torch.Tensor:
        lying = view("dense" if self.view in ("inplace", "grad") else self.view, self.shape)
        buffer = random_tensor((lying.buffer_size,), getattr(torch, self.dtype), "cuda", seed)
        return buffer.as_strided(self.shape, lying.strides, lying.offset)

    def permutation(self) -> Permutation:
        n = self.shape[self.axis]
        if self.perm == "random":
            return Permutation.random(n, seed=0)
        if self.perm == "blocks":
            starts = Permutation.random(n // BLOCK, seed=0).indices * BLOCK
            return Permutation(np.add.outer(starts, np.arange(BLOCK)).ravel())
        named: Permutation = getattr(Permutation, self.perm)(n)
        return named


def load_workloads() -> list[Workload]:
    listed = json.loads(Path(__file__).with_suffix(".json").read_text(encoding="utf-8"))
    return [Workload(**fields) for fields in listed] + _random_axes()


def _random_axes() -> list[Workload]:
    """Seeded transpositions of about 200 MB. In the aligned half, x's and y's innermost extents are
    multiples of 16."""
    draw = random.Random(0)
    workloads: list[Workload] = []
    while len(workloads) < 60:
        is_aligned, rank = len(workloads) < 30, 2 + len(workloads) % 5
        axes = draw.sample(range(rank), rank)
        weights = [draw.random() ** 2 for _ in axes]
        spare = RANDOM_ELEMENTS / 10**rank
        shape = [round(10 * spare ** (weight / sum(weights))) for weight in weights]
        for innermost in (rank - 1, axes[-1]) if is_aligned else ():
            shape[innermost] = 16 * max(1, round(shape[innermost] / 16))
        fits = (
            max(shape) < (10_000 if rank == 2 else 5000)
            and 0.8 < prod(shape) / RANDOM_ELEMENTS < 1.2
        )
        if fits and axes != sorted(axes):
            name = f"{'aligned' if is_aligned else 'any'} {'x'.join(map(str, shape))} to "
            name += "".join(map(str, axes))
            workloads.append(
                Workload("random-axes", name, "transpose", shape, "float32", axes=axes)
            )
    return workloads
