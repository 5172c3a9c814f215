"""`cuperm run`: one permutation of one random array, checked and timed."""

import re
import time
from math import prod
from typing import Any

import numpy as np
import torch

from cuperm import Permutation, _rules
from cuperm._commands.backends import Backend, NumpyLikeBackend, TorchBackend, random_tensor
from cuperm._commands.machine import Machine
from cuperm._commands.timing import Work, wall_times

REFERENCE_SHAPE = (10, 36)
LARGE_BYTES = 1_000_000  # below this, a call's time says nothing about bandwidth

DTYPES = [
    *["bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"],
    *["float16", "float32", "float64", "complex64", "complex128"],
]
TORCH_ONLY_DTYPES = ["bfloat16", "float8_e4m3fn", "float8_e5m2"]


def parse_problem(
    shape: tuple[int, ...] | None, axis: int, perm: str, seed: int, one_based: bool
) -> tuple[tuple[int, ...], Permutation]:
    """The shape and the permutation that the options describe."""
    named = {
        "random": lambda n: Permutation.random(n, seed),
        "reverse": Permutation.reverse,
        "interleave": Permutation.interleave,
        "bit-reversal": Permutation.bit_reversal,
    }
    extents = list(shape or REFERENCE_SHAPE)
    axis = np.lib.array_utils.normalize_axis_index(axis, len(extents))
    if perm in named:
        if one_based:
            raise ValueError("--one-based goes with a list of indices")
        permutation = named[perm](extents[axis])
    else:
        permutation = _listed(perm, one_based, list(named))
        if shape is None:
            extents[axis] = len(permutation)
    _rules.checked_axis(extents, axis, len(permutation))
    return tuple(extents), permutation


def _listed(perm: str, one_based: bool, names: list[str]) -> Permutation:
    cells = re.split(r"\s*,\s*|\s+", perm.strip("[](), "))
    if not all(re.fullmatch(r"-?[0-9]+", cell) for cell in cells):
        raise ValueError(f"--perm is {perm!r}; it must be {', '.join(names)} or a list like 2,0,1")
    indices = [int(cell) for cell in cells]
    if sorted(indices) == list(range(1, len(indices) + 1)):
        if not one_based:
            raise ValueError(
                f"--perm holds 1 to {len(indices)}, so it is one-based; add --one-based"
            )
        return Permutation([index - 1 for index in indices])
    if one_based:
        raise ValueError(f"with --one-based, --perm must hold each of 1 to {len(indices)} once")
    return Permutation(indices)


def parse_dtype(name: str, backend: str) -> torch.dtype:
    known = DTYPES + (TORCH_ONLY_DTYPES if backend == "torch" else [])
    if name not in known:
        raise ValueError(
            f"--dtype is {name!r}; with {backend} it must be one of {', '.join(known)}"
        )
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def run(
    machine: Machine,
    backend_name: str,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    axis: int,
    permutation: Permutation,
    seed: int,
) -> dict[str, Any]:
    backend: Backend = (TorchBackend if backend_name == "torch" else NumpyLikeBackend)(
        machine.device
    )
    tensor = random_tensor(shape, dtype, machine.device, seed)
    x = backend.from_tensor(tensor)
    indexable, indices = backend.indexable(x), backend.from_host(permutation.indices)
    wait: Work = torch.cuda.synchronize if machine.gpu else lambda: None
    rivals: dict[str, Work] = {
        "cuperm": lambda: permutation(x, axis),
        "reference": lambda: backend.reference(indexable, indices, axis % len(shape)),
    }
    nbytes = prod(shape) * dtype.itemsize
    if nbytes >= LARGE_BYTES:
        rivals["copy"] = tensor.clone

    explanation = permutation.explain(x, axis)
    wait()
    start = time.perf_counter()
    got = rivals["cuperm"]()
    first_call = time.perf_counter() - start
    mismatch = _mismatch(backend.bytes_of(got), backend.bytes_of(rivals["reference"]()), tensor)
    del got
    times = wall_times(rivals, wait)

    expression = re.search(r"^name expression: (.*)$", explanation, re.MULTILINE)
    result = {
        "ok": mismatch is None,
        "shape": list(shape),
        "dtype": str(dtype).removeprefix("torch."),
        "axis": axis,
        "backend": backend.name,
        "name_expression": expression[1] if expression else None,
        "explanation": explanation,
        "compile_seconds": first_call if expression else None,
        "microseconds": times["cuperm"],
        "reference": backend.reference_name,
        "reference_microseconds": times["reference"],
        "speedup": times["reference"] / times["cuperm"],
    }
    if "copy" in times:
        result["gigabytes_per_second"] = 2 * nbytes / times["cuperm"] / 1e3
        result["share"] = times["copy"] / times["cuperm"]
    return result | ({"mismatch": mismatch} if mismatch else {})


def _mismatch(got: Any, wanted: Any, like: torch.Tensor) -> str | None:
    if np.array_equal(got, wanted):
        return None
    element = int((got != wanted).argmax()) // like.itemsize
    bits, right = (
        a.reshape(-1, like.itemsize)[element][::-1].tobytes().hex() for a in (got, wanted)
    )
    return f"y{[int(i) for i in np.unravel_index(element, like.shape)]} is 0x{bits}, not 0x{right}"
