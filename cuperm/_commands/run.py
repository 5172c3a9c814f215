"""`cuperm run`, which checks one case on one random array, and times it on a GPU."""

import re
from functools import partial
from typing import Any

import numpy as np
import torch

from cuperm._backends import backend_for
from cuperm._backends.torch.primitives import raw
from cuperm._commands.backends import bytes_of, numpy_like, random_tensor
from cuperm._commands.cases import IndexMapCase, PermutationCase, TransposeCase
from cuperm._commands.cases.arena import first_difference
from cuperm._commands.machine import Machine
from cuperm._commands.peers import peers_of
from cuperm._commands.timing import Work, timed, wall_times

LARGE_BYTES = 1_000_000  # Below this size, a call's time says nothing about bandwidth.
UNTIMED = dict.fromkeys(["microseconds", "reference_microseconds", "speedup"])

RunCase = PermutationCase | IndexMapCase | TransposeCase


def run(machine: Machine, backend: str, case: RunCase, seed: int) -> dict[str, Any]:
    x = random_tensor(case.shape, getattr(torch, str(case.dtype)), machine.device, seed)
    peers, library = peers_of(case, x), torch if backend == "torch" else numpy_like(machine.device)
    if library is torch:  # It cannot index every dtype, so it gets raw words.
        reference = partial(peers.eager.get("torch indexing") or peers.eager["torch"], raw(x))
    else:
        assert peers.in_cupy
        x, indices = library.from_dlpack(x), library.array(peers.operand.cpu().numpy(), np.int64)
        reference = partial(peers.in_cupy, x, indices)
    if isinstance(case, TransposeCase):
        explanation = backend_for(x).explain(case.op(), x)
    else:
        explanation = case.reordering().explain(x, case.axis)

    works: dict[str, Work] = {"cuperm": partial(case.call(machine.device), x), "peer": reference}
    wait: Work = torch.cuda.synchronize if machine.gpu else lambda: None
    got, first_seconds = timed(works["cuperm"], wait)
    mismatch = _mismatch(got, reference())
    del got
    copy_bytes = peers.moved_bytes // 2 if isinstance(case, IndexMapCase) else x.nbytes
    # On the CPU the library does the work on both sides, so times would compare it with itself.
    figures = _figures(works, copy_bytes, machine.device) if machine.gpu else UNTIMED

    expression = re.search(r"^name expression: (.*)$", explanation, re.MULTILINE)
    result = {
        "ok": mismatch is None,
        "shape": case.shape,
        "dtype": case.dtype,
        "axis": getattr(case, "axis", None),
        "axes": getattr(case, "axes", None),
        "take": len(case.reordering()) if isinstance(case, IndexMapCase) else None,
        "backend": library.__name__,
        "name_expression": expression[1] if expression else None,
        "explanation": explanation,
        "compile_seconds": first_seconds if expression else None,
    }
    return result | figures | ({"mismatch": mismatch} if mismatch else {})


def _figures(works: dict[str, Work], copy_bytes: int, device: str) -> dict[str, float]:
    if copy_bytes >= LARGE_BYTES:
        works = works | {"copy": torch.ones(copy_bytes, dtype=torch.uint8, device=device).clone}
    times = wall_times(works, torch.cuda.synchronize)
    figures = {
        "microseconds": times["cuperm"],
        "reference_microseconds": times["peer"],
        "speedup": times["peer"] / times["cuperm"],
    }
    if "copy" in times:
        figures["gigabytes_per_second"] = 2 * copy_bytes / times["cuperm"] / 1e3
        figures["share"] = times["copy"] / times["cuperm"]
    return figures


def _mismatch(got: Any, wanted: Any) -> str | None:
    if got.shape != wanted.shape:
        return f"y has shape {tuple(got.shape)}, not {tuple(wanted.shape)}"
    both = bytes_of(got), bytes_of(wanted)
    if np.array_equal(*both):
        return None
    return first_difference(*(each.view(f"V{got.itemsize}").reshape(got.shape) for each in both))
