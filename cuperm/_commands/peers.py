"""The rivals, each at its best: indices already on the GPU, and compiled for the very shape."""

import os
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from cuperm._arrays.torch_tensors import raw
from cuperm._commands.timing import Work, wall_times

Function = Callable[[Tensor], Tensor]

# Each peer, and the module it needs
PEERS = {"torch": "torch", "torch.compile": "triton", "cupy": "cupy", "jax": "jax"}


def is_installed(peer: str) -> bool:
    return find_spec(PEERS[peer]) is not None


def torch_functions(peers: list[str], indices: Tensor, axis: int) -> dict[str, Function]:
    def indexing(x: Tensor) -> Tensor:
        return x[(slice(None),) * axis + (indices,)].contiguous()

    functions: dict[str, Function] = {}
    if "torch" in peers:
        functions["torch indexing"] = indexing
        functions["index_select"] = lambda x: x.index_select(axis, indices).contiguous()
    if "torch.compile" in peers:
        torch.compiler.reset()
        functions["torch.compile"] = torch.compile(indexing, dynamic=False)
    return functions


def cupy_take(x: Tensor, indices: Tensor, axis: int) -> Work:
    import cupy

    array, taken = cupy.from_dlpack(raw(x)), cupy.from_dlpack(indices)
    return lambda: cupy.take(array, taken, axis)


def jax_time(x: Tensor, indices: Tensor, axis: int) -> float | None:
    """JAX has its own stream, so the host times it. None if it has no GPU."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    if jax.default_backend() != "gpu":
        return None

    @jax.jit  # type: ignore[untyped-decorator]
    def take(array: Any, taken: Any) -> Any:
        return array.at[(slice(None),) * axis + (taken,)].get(
            unique_indices=True, mode="promise_in_bounds", wrap_negative_indices=False
        )

    array, taken = jax.dlpack.from_dlpack(x), jax.dlpack.from_dlpack(indices.int())
    latest = [take(array, taken)]

    def call() -> None:
        latest[0] = take(array, taken)

    return wall_times({"jax": call}, lambda: latest[0].block_until_ready(), rounds=3)["jax"]
