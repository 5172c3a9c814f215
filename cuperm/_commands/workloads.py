"""The benchmark's cases, and the arrays they describe."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from cuperm import Permutation
from cuperm._commands.backends import random_tensor
from cuperm._commands.views import view

BLOCK = 128  # neighbours that move together in a "blocks" permutation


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
    return [Workload(**fields) for fields in listed]
