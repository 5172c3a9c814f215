"""The benchmark's cases, and the arrays they describe."""

import json
import random
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path

import numpy as np
import torch

from cuperm import Permutation
from cuperm._commands.backends import random_tensor
from cuperm._commands.indices import indices_of
from cuperm._commands.views import view

SWEEP_BYTES = 2**28
RANDOM_ELEMENTS = 50_000_000


@dataclass(frozen=True)
class Workload:
    group: str
    name: str
    op: str
    shape: list[int]
    dtype: str
    axis: int = -1
    perm: str = "random"  # a name from indices.py
    view: str = "dense"  # a name from views.py, or "inplace", or "grad" for the backward pass
    axes: list[int] | None = None
    take: str = ""  # a map's name from indices.py
    per_row: bool = False  # of given indices
    call: str = ""  # how they permute: "inverse", "checked" or "Permute"; or a chain's name

    @property
    def itemsize(self) -> int:
        return int(getattr(torch, self.dtype).itemsize)

    def input(self, seed: int = 0) -> torch.Tensor:
        lying = view("dense" if self.view in ("inplace", "grad") else self.view, self.shape)
        buffer = random_tensor((lying.buffer_size,), getattr(torch, self.dtype), "cuda", seed)
        return buffer.as_strided(self.shape, lying.strides, lying.offset)

    def permutation(self) -> Permutation:
        n = self.shape[self.axis]
        if self.perm == "random":
            return Permutation.random(n, seed=0)
        return Permutation(indices_of(self.perm, n, np.random.default_rng(0)))


def load_workloads() -> list[Workload]:
    listed = json.loads(Path(__file__).with_suffix(".json").read_text(encoding="utf-8"))
    workloads = []
    for each in (Workload(**fields) for fields in listed):
        workloads.append(each)
        if each.take or (
            each.op in ("given", "fuse") and each.call != "checked" and "float" in each.dtype
        ):
            workloads.append(replace(each, name=f"{each.name}-grad", view="grad"))
    return workloads + _lengths() + _random_axes()


def _lengths() -> list[Workload]:
    """Rows of every power of two, in arrays of one size."""
    return [
        Workload("lengths", f"2^{power} {dtype}", "permute", [words >> power, 2**power], dtype)
        for dtype, words in (("bfloat16", SWEEP_BYTES // 2), ("float32", SWEEP_BYTES // 4))
        for power in range(1, 27)
    ]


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
