"""`cuperm run`: one reordering of one random array, checked and timed."""

import re
import time
from typing import Any

import numpy as np
import torch

import cuperm
from cuperm._backends import backend_for
from cuperm._commands.backends import Backend, NumpyLikeBackend, TorchBackend, random_tensor
from cuperm._commands.indices import needed_bytes
from cuperm._commands.machine import Machine
from cuperm._commands.options import Request
from cuperm._commands.timing import Work, wall_times
from cuperm._ops.copy import Transpose

LARGE_BYTES = 1_000_000  # below this, a call's time says nothing about bandwidth


def run(
    machine: Machine, backend_name: str, asked: Request, dtype: torch.dtype, seed: int
) -> dict[str, Any]:
    kind = TorchBackend if backend_name == "torch" else NumpyLikeBackend
    backend: Backend = kind(machine.device)
    tensor = random_tensor(asked.shape, dtype, machine.device, seed)
    x = backend.from_tensor(tensor)
    plain = backend.indexable(x)
    rivals: dict[str, Work]
    if asked.permutation is not None and asked.axis is not None:
        p, axis = asked.permutation, asked.axis
        indices = backend.from_host(p.indices)
        rivals = {
            "cuperm": lambda: p(x, axis),
            "reference": lambda: backend.take(plain, indices, axis),
        }
        explanation = p.explain(x, axis)
    else:
        rivals = {
            "cuperm": lambda: cuperm.transpose(x, asked.axes),
            "reference": lambda: backend.transpose(plain, asked.axes),
        }
        explanation = backend_for(x).explain(Transpose(asked.axes), x)

    wait: Work = torch.cuda.synchronize if machine.gpu else lambda: None
    wait()
    start = time.perf_counter()
    got: Any = rivals["cuperm"]()
    first_call = time.perf_counter() - start
    mismatch = _mismatch(backend, got, rivals["reference"]())
    read = tensor.nbytes
    if isinstance(m := asked.permutation, cuperm.IndexMap) and asked.axis is not None:
        read = needed_bytes(m.indices, asked.shape, asked.axis, tensor.itemsize)
    nbytes = (read + got.nbytes) // 2  # of a copy that moves as much
    del got
    if nbytes >= LARGE_BYTES:
        rivals["copy"] = torch.ones(nbytes, dtype=torch.uint8, device=machine.device).clone
    times = wall_times(rivals, wait)

    expression = re.search(r"^name expression: (.*)$", explanation, re.MULTILINE)
    result = {
        "ok": mismatch is None,
        "shape": list(asked.shape),
        "dtype": str(dtype).removeprefix("torch."),
        "axis": asked.axis,
        "axes": list(asked.axes) or None,
        "take": len(asked.permutation) if isinstance(asked.permutation, cuperm.IndexMap) else None,
        "backend": backend.name,
        "name_expression": expression[1] if expression else None,
        "explanation": explanation,
        "compile_seconds": first_call if expression else None,
        "microseconds": times["cuperm"],
        "reference_microseconds": times["reference"],
        "speedup": times["reference"] / times["cuperm"],
    }
    if "copy" in times:
        result["gigabytes_per_second"] = 2 * nbytes / times["cuperm"] / 1e3
        result["share"] = times["copy"] / times["cuperm"]
    return result | ({"mismatch": mismatch} if mismatch else {})


def _mismatch(backend: Backend, got: Any, wanted: Any) -> str | None:
    if got.shape != wanted.shape:
        return f"y has shape {tuple(got.shape)}, not {tuple(wanted.shape)}"
    ours, theirs = (backend.bytes_of(y).reshape(-1, got.itemsize) for y in (got, wanted))
    if np.array_equal(ours, theirs):
        return None
    element = int((ours != theirs).any(axis=1).argmax())
    bits, right = (y[element][::-1].tobytes().hex() for y in (ours, theirs))
    return f"y{[int(i) for i in np.unravel_index(element, got.shape)]} is 0x{bits}, not 0x{right}"
