"""What each case computes, as other libraries do it at their best, for `run` and `bench`.

That means with indices that are already on the GPU, and compiled for the exact shape.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import singledispatch
from importlib import import_module
from importlib.util import find_spec
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cuperm import Permutation
from cuperm._backends.torch.primitives import raw
from cuperm._commands import cases
from cuperm._commands.cases.indices import needed_bytes
from cuperm._commands.timing import Work, wall_times
from cuperm._layout import SECTOR

Function = Callable[[Tensor], Tensor]
ForeignFunction = Callable[[Any, Any], Any]

# Each peer, and the module that it needs
PEERS = {"torch": "torch", "torch.compile": "triton", "cupy": "cupy", "jax": "jax"}

# Above this rank, torch.compile and JAX take minutes to compile a transposition.
MAX_COMPILED_RANK = 8


@dataclass(frozen=True)
class Peers:
    """The same operation in other libraries, as functions of x."""

    eager: dict[str, Function]  # The first is also the reference, and the one that is compiled.
    operand: Tensor  # CuPy's and JAX's functions take this too, in their own library.
    in_cupy: ForeignFunction | None = None
    in_jax: ForeignFunction | None = None
    copy: Function = Tensor.clone  # Shares are fractions of this function's speed.
    moved_bytes: int = 0  # If set, the case moves this many bytes and not all of each array.
    inverse: Function | None = None  # It is the exact backward pass of a permutation.


def is_installed(peer: str) -> bool:
    return find_spec(PEERS[peer]) is not None


@singledispatch
def peers_of(case: cases.Case, x: Tensor, *operands: Tensor, backward: bool = False) -> Peers:
    """Returns the peers for inputs like these. `backward` decides only `moved_bytes`."""
    raise TypeError(f"{case} has no peers")


def _selecting(axis: int, indices: Tensor, is_unique: bool = False) -> Peers:
    before = (slice(None),) * axis
    selection: Any = (*before, indices)
    return Peers(
        eager={
            "index_select": lambda x: x.index_select(axis, indices).contiguous(),
            "torch indexing": lambda x: x[selection].contiguous(),
        },
        operand=indices.int(),
        in_cupy=lambda x, indices: x.take(indices, axis),
        in_jax=lambda x, indices: x.at[(*before, indices)].get(
            unique_indices=is_unique, mode="promise_in_bounds", wrap_negative_indices=False
        ),
    )


@peers_of.register
def _permuting(case: cases.PermutationCase, x: Tensor, **_: bool) -> Peers:
    axis, indices = case.axis % x.ndim, torch.tensor(case.reordering().indices, device=x.device)
    peers = _selecting(axis, indices, is_unique=True)
    eager = dict(reversed(peers.eager.items()))
    return replace(peers, eager=eager, inverse=lambda y: y.index_select(axis, indices.argsort()))


@peers_of.register
def _mapping(case: cases.IndexMapCase, x: Tensor, backward: bool = False) -> Peers:
    m, axis, result = case.reordering(), case.axis % x.ndim, case.result_shape()
    kept = np.arange(len(m)) if m.mask is None else np.flatnonzero(m.mask)
    if backward:
        moved = needed_bytes(kept, result, axis, x.itemsize) + x.nbytes
    else:
        moved = needed_bytes(m.indices[kept], x.shape, axis, x.itemsize) + prod(result) * x.itemsize
    sources = torch.tensor(m.indices[kept], device=x.device)
    if m.mask is None:
        return replace(_selecting(axis, sources), moved_bytes=moved)
    targets, selection = torch.tensor(kept, device=x.device), (*[slice(None)] * axis, sources)
    eager = {"torch": lambda x: x.new_zeros(result).index_copy(axis, targets, x[selection])}
    return Peers(eager, sources, moved_bytes=moved)


@peers_of.register
def _indexing(case: cases.DeviceIndexCase, x: Tensor, indices: Tensor, backward: bool) -> Peers:
    axis = case.axis % x.ndim
    along = indices if indices.ndim > 1 else indices.view(-1, *[1] * (x.ndim - axis - 1))
    expanded = along.expand(*x.shape[:axis], -1, *x.shape[axis + 1 :])

    def gather(x: Tensor) -> Tensor:
        return x.gather(axis, expanded)

    def scatter(x: Tensor) -> Tensor:
        return torch.empty_like(x).scatter_(axis, expanded, x)

    def in_cupy(x: Any, indices: Any) -> Any:
        return import_module("cupy").take_along_axis(x, indices, axis)

    def in_jax(x: Any, indices: Any) -> Any:
        jnp = import_module("jax.numpy")
        return jnp.take_along_axis(x, indices, axis, mode="promise_in_bounds")

    x_bytes = x.nbytes
    if not (case.permutes or backward):  # Only the sectors that hold a taken element are read.
        is_read = torch.zeros_like(x, dtype=torch.bool).scatter_(axis, expanded, True).view(-1)
        in_sector = SECTOR // x.itemsize
        x_bytes = SECTOR * int(is_read.unfold(0, in_sector, in_sector).any(1).sum())
    moved = x_bytes + indices.nbytes + expanded.numel() * x.itemsize
    if case.function == "inverse":
        return Peers({"scatter": scatter}, indices, moved_bytes=moved, inverse=gather)
    peers = Peers({"gather": gather}, indices.int(), in_cupy, in_jax)
    peers = peers if indices.ndim > 1 else _selecting(axis, indices)
    return replace(peers, moved_bytes=moved, inverse=scatter if case.permutes else None)


@peers_of.register
def _transposing(case: cases.TransposeCase, x: Tensor, **_: bool) -> Peers:
    axes = case.axes
    return Peers(
        eager={"torch": lambda x: x.permute(axes).clone(memory_format=torch.contiguous_format)},
        operand=torch.zeros(1, device=x.device),
        in_cupy=lambda x, _: x.transpose(axes).copy(),
        in_jax=lambda x, _: x.transpose(axes),
    )


@peers_of.register
def _adding(case: cases.AddCase, x: Tensor, addend: Tensor, **_: bool) -> Peers:
    b = addend.T  # The benchmark's addends are transposed, and JAX takes only contiguous arrays.
    return Peers(
        eager={"torch": lambda a: (a + b.T).contiguous()},
        operand=b,
        # CuPy is handed raw words, and would add them as integers.
        in_cupy=(lambda a, b: a.view("f4") + b.view("f4").T) if b.dtype == torch.float32 else None,
        in_jax=lambda a, b: a + b.T,
        copy=lambda a: a + b.view(a.shape),
    )


@peers_of.register
def _chaining(case: cases.ChainCase, x: Tensor, **_: bool) -> Peers:
    function = _relabelling(x.shape[-1]) if case.steps == "relabelled" else case.function()
    moved = x.nbytes + function(x).nbytes  # Each of these chains reads all of x.
    return Peers({"torch": lambda x: function(x).contiguous()}, x, moved_bytes=moved)


def _relabelling(n: int) -> Function:
    """Indexes by a tensor, as torch users would, where `fuse` needs a `Permutation`."""
    order = torch.tensor(Permutation.random(n, seed=0).indices, device="cuda")
    return lambda x: x[..., order[:, None], order]


def cupy_work(function: ForeignFunction, x: Tensor, operand: Tensor) -> Work:
    import cupy

    arrays = cupy.from_dlpack(raw(x)), cupy.from_dlpack(raw(operand))
    return lambda: function(*arrays)


def jax_time(function: ForeignFunction, x: Tensor, operand: Tensor) -> float | None:
    """Times JAX on the host, since it has its own stream. Returns None if JAX has no GPU."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    if jax.default_backend() != "gpu":
        return None
    jitted, arrays = jax.jit(function), [jax.dlpack.from_dlpack(each) for each in (x, operand)]
    latest = [jitted(*arrays)]

    def call() -> None:
        latest[0] = jitted(*arrays)

    return wall_times({"jax": call}, lambda: latest[0].block_until_ready(), rounds=3)["jax"]
