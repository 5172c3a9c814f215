"""What each workload computes: by cuperm, and by the rivals, each at its best.

That is with indices already on the GPU, and compiled for the very shape.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.util import find_spec
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

import cuperm
from cuperm._backends.torch.tensors import raw
from cuperm._commands.bench.workloads import Workload
from cuperm._commands.indices import map_of, needed_bytes
from cuperm._commands.timing import Work, wall_times
from cuperm.nn import Permute

Function = Callable[[Tensor], Tensor]

# Each peer, and the module it needs
PEERS = {"torch": "torch", "torch.compile": "triton", "cupy": "cupy", "jax": "jax"}

# Above this rank, torch.compile and JAX take minutes to compile a transposition.
MAX_COMPILED_RANK = 8


@dataclass(frozen=True)
class Rivals:
    """Functions of x. CuPy's and JAX's also take `other`, in their own library."""

    ours: Function
    copy: Function  # what moves as many bytes, for a contiguous x
    eager: dict[str, Function]  # the first is also the reference, and the one that is compiled
    other: Tensor
    in_cupy: Callable[[Any, Any], Any] | None
    in_jax: Callable[[Any, Any], Any] | None
    undo: Function | None = None  # the backward pass, exactly
    moved_bytes: int = 0  # that the job must read and write, unless `copy` moves as many


def is_installed(peer: str) -> bool:
    return find_spec(PEERS[peer]) is not None


def rivals(workload: Workload) -> Rivals:
    ops = {"permute": _permuting, "take": _taking, "transpose": _transposing, "add": _adding}
    alone = ops[workload.op](workload)
    return _after_a_kernel(alone) if workload.call == "pair" else alone


def _after_a_kernel(alone: Rivals) -> Rivals:
    """Each waits for an elementwise kernel, as it would in a model."""

    def paired(function: Function) -> Function:
        return lambda x: function(x.neg())

    eager = {name: paired(function) for name, function in alone.eager.items()}
    return replace(alone, ours=paired(alone.ours), copy=paired(alone.copy), eager=eager)


def _permuting(workload: Workload) -> Rivals:
    p, axis = workload.permutation(), workload.axis % len(workload.shape)
    indices, before = torch.tensor(p.indices, device="cuda"), (slice(None),) * axis
    selection: Any = (*before, indices)

    def ours(x: Tensor) -> Tensor:
        return p(x, axis, out=x if workload.view == "inplace" else None)

    return Rivals(
        ours=Permute(indices, axis) if workload.group == "module" else ours,
        copy=Tensor.clone,
        eager={
            "torch indexing": lambda x: x[selection].contiguous(),
            "index_select": lambda x: x.index_select(axis, indices).contiguous(),
        },
        other=indices.int(),
        in_cupy=lambda x, taken: x.take(taken, axis),
        in_jax=lambda x, taken: x.at[(*before, taken)].get(
            unique_indices=True, mode="promise_in_bounds", wrap_negative_indices=False
        ),
        # torch's backward pass adds to zeros, which turns -0.0 into 0.0.
        undo=lambda y: y.index_select(axis, indices.argsort()),
    )


def _taking(workload: Workload) -> Rivals:
    shape, axis = workload.shape, workload.axis % len(workload.shape)
    m, itemsize = map_of(workload.take, shape[axis], np.random.default_rng(0)), workload.itemsize
    kept = np.arange(len(m)) if m.mask is None else np.flatnonzero(m.mask)
    places, taken = (torch.tensor(each, device="cuda") for each in (kept, m.indices[kept]))
    mapped, before = [*shape[:axis], len(m), *shape[axis + 1 :]], (slice(None),) * axis
    selection: Any = (*before, taken)
    eager: dict[str, Function] = {
        "index_select": lambda x: x.index_select(axis, taken),
        "torch indexing": lambda x: x[selection].contiguous(),
    }
    if m.mask is not None:
        eager = {"torch": lambda x: x.new_zeros(mapped).index_copy(axis, places, x[selection])}
    moved = needed_bytes(m.indices[kept], shape, axis, itemsize) + prod(mapped) * itemsize
    if workload.view == "grad":
        moved = needed_bytes(kept, mapped, axis, itemsize) + prod(shape) * itemsize

    def undo(y: Tensor) -> Tensor:
        totals = y.new_zeros(shape, dtype=torch.float32)
        return totals.index_add_(axis, taken, y.index_select(axis, places).float()).to(y.dtype)

    def in_jax(x: Any, taken: Any) -> Any:
        return x.at[(*before, taken)].get(mode="promise_in_bounds", wrap_negative_indices=False)

    return Rivals(
        ours=lambda x: m(x, axis),
        copy=Tensor.clone,
        eager=eager,
        other=taken.int(),
        in_cupy=(lambda x, taken: x.take(taken, axis)) if m.mask is None else None,
        in_jax=in_jax if m.mask is None else None,
        undo=undo,
        moved_bytes=moved,
    )


def _transposing(workload: Workload) -> Rivals:
    axes = tuple(workload.axes or ())
    return Rivals(
        ours=lambda x: cuperm.transpose(x, axes),
        copy=Tensor.clone,
        eager={"torch": lambda x: x.permute(axes).contiguous()},
        other=torch.zeros(1, device="cuda"),
        in_cupy=lambda x, _: x.transpose(axes).copy(),
        in_jax=lambda x, _: x.transpose(axes),
    )


def _adding(workload: Workload) -> Rivals:
    b = workload.input(seed=1).view(workload.shape[::-1])
    return Rivals(
        ours=lambda a: cuperm.add(a, b.T),
        copy=lambda a: a + b.view(a.shape),
        eager={"torch": lambda a: (a + b.T).contiguous()},
        other=b,
        # CuPy gets raw words, and so would add integers.
        in_cupy=(lambda a, b: a.view("f4") + b.view("f4").T) if b.dtype == torch.float32 else None,
        in_jax=lambda a, b: a + b.T,
    )


def compiled(function: Function) -> Function:
    torch.compiler.reset()
    return torch.compile(function, dynamic=False)


def cupy_work(function: Callable[[Any, Any], Any], x: Tensor, other: Tensor) -> Work:
    import cupy

    arrays = cupy.from_dlpack(raw(x)), cupy.from_dlpack(raw(other))
    return lambda: function(*arrays)


def jax_time(function: Callable[[Any, Any], Any], x: Tensor, other: Tensor) -> float | None:
    """JAX has its own stream, so the host times it. None if it has no GPU."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    if jax.default_backend() != "gpu":
        return None
    jitted, arrays = jax.jit(function), [jax.dlpack.from_dlpack(each) for each in (x, other)]
    latest = [jitted(*arrays)]

    def call() -> None:
        latest[0] = jitted(*arrays)

    return wall_times({"jax": call}, lambda: latest[0].block_until_ready(), rounds=3)["jax"]
