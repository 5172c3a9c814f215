"""The benchmark's cases, and the arrays they describe."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from cuperm import Permutation
from cuperm._commands.backends import random_tensor
from cuperm._commands.indices import indices_of
from cuperm._commands.views import view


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
    call: str = ""  # "inverse", "checked", "Permute", "pair" (after a kernel), or a chain's name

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


def listed() -> list[Workload]:
    cases = json.loads(Path(__file__).with_suffix(".json").read_text(encoding="utf-8"))
    workloads = [Workload(**fields) for fields in cases]
    asserted = (
        replace(each, group="asserted")
        for each in workloads
        if each.op == "given" and each.call not in ("checked", "Permute")
    )
    return [*with_gradients(workloads), *asserted]


def with_gradients(workloads: Iterable[Workload]) -> Iterator[Workload]:
    """Maps, given indices and chains are timed backward as well."""
    for each in workloads:
        yield each
        is_wider = each.take or (each.op in ("given", "fuse") and each.call != "checked")
        if is_wider and "float" in each.dtype:
            yield replace(each, name=f"{each.name}-grad", view="grad")
