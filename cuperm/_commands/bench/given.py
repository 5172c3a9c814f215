"""The workloads whose indices are on the device, by cuperm and by the rivals."""

from functools import partial
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

import cuperm
from cuperm._commands.bench.peers import Function, Rivals
from cuperm._commands.bench.workloads import Workload
from cuperm._commands.indices import taken_of
from cuperm._layout import SECTOR
from cuperm.nn import Permute


def rivals(workload: Workload) -> Rivals:
    shape, axis = workload.shape, workload.axis % len(workload.shape)
    indices, inverse = _indices(workload, axis), workload.call == "inverse"
    ones = [1] * (len(shape) - axis - 1)
    along = indices if workload.per_row else indices.view(*[1] * axis, -1, *ones)
    wide = along.expand(*shape[:axis], -1, *shape[axis + 1 :])
    before = (slice(None),) * axis
    selection: Any = (*before, indices)

    def scattered(x: Tensor) -> Tensor:
        return torch.empty_like(x).scatter_(axis, wide, x)

    def summed(y: Tensor) -> Tensor:
        return (
            y.new_zeros(shape, dtype=torch.float32).scatter_add_(axis, wide, y.float()).to(y.dtype)
        )

    def in_cupy(x: Any, taken: Any) -> Any:
        import cupy

        return (cupy.take_along_axis if workload.per_row else cupy.take)(x, taken, axis)

    def in_jax(x: Any, taken: Any) -> Any:
        import jax.numpy as jnp

        if workload.per_row:
            return jnp.take_along_axis(x, taken, axis, mode="promise_in_bounds")
        return x.at[(*before, taken)].get(mode="promise_in_bounds", wrap_negative_indices=False)

    eager: dict[str, Function] = {"gather": lambda x: x.gather(axis, wide)}
    undo = summed if workload.take else eager["gather"] if inverse else scattered
    if inverse:
        eager = {"scatter": scattered}
    elif not workload.per_row:
        eager = {
            "index_select": lambda x: x.index_select(axis, indices),
            "torch indexing": lambda x: x[selection].contiguous(),
        }
    x_bytes = prod(shape) * workload.itemsize
    if workload.take and workload.view != "grad":
        is_read = torch.zeros(shape, dtype=torch.bool, device="cuda").scatter_(axis, wide, True)
        in_sector = SECTOR // workload.itemsize
        sectors = is_read.view(-1)[: is_read.numel() // in_sector * in_sector].view(-1, in_sector)
        x_bytes = SECTOR * int(sectors.any(1).sum())
    return Rivals(
        ours=_ours(workload, indices, axis),
        copy=Tensor.clone,
        eager=eager,
        other=indices.int(),
        in_cupy=None if inverse else in_cupy,
        in_jax=None if inverse else in_jax,
        undo=undo,
        moved_bytes=x_bytes + indices.nbytes + wide.numel() * workload.itemsize,
    )


def _indices(workload: Workload, axis: int) -> Tensor:
    shape, size = workload.shape, workload.shape[axis]
    if not workload.per_row:
        kind = workload.take or f"distinct {size}"
        return torch.tensor(taken_of(kind, size, np.random.default_rng(0)), device="cuda")
    kind, _, count = (workload.take or f"distinct {size}").partition(" ")
    drawing: dict[str, Any] = {
        "device": "cuda",
        "generator": torch.Generator("cuda").manual_seed(0),
    }
    if kind == "distinct":
        drawn = (
            torch.rand(shape[: axis + 1], **drawing).argsort(axis)[..., : int(count)].contiguous()
        )
    else:
        drawn = torch.randint(size, (*shape[:axis], int(count)), **drawing)
    return drawn.view(*drawn.shape, *[1] * (len(shape) - axis - 1))


def _ours(workload: Workload, indices: Tensor, axis: int) -> Function:
    if workload.call == "Permute":
        return Permute(indices, axis)
    check: Any = "assert" if workload.group == "asserted" else workload.call == "checked"
    if workload.take:
        function = cuperm.take_along_axis if workload.per_row else cuperm.take
        return partial(function, indices=indices, axis=axis, check=check)
    inverse = workload.call == "inverse"
    return partial(cuperm.permute, perm=indices, axis=axis, inverse=inverse, check=check)
