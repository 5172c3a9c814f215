"""`cuperm check`: the cases against NumPy, on the GPU or on the CPU path."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch

import cuperm
from cuperm._commands.backends import Backend, NumpyLikeBackend, TorchBackend
from cuperm._commands.check.case import Case
from cuperm._commands.check.cases import quick_cases
from cuperm._commands.check.random_cases import random_case
from cuperm._commands.machine import Machine, UnusableError
from cuperm._planning.hardware import H100, Gpu
from cuperm._runtime import source

BATCH = 256  # cases that are made and compiled at once

# Each has an offset or a count that does not fit in 32 bits, or a long grid.
HUGE_CASES = [
    ((65537, 65536), 0),
    ((65537, 65536), 1),
    ((65537, 65535), 0),
    ((65537, 65535), 1),
    ((2, 2**28), 0),
    ((16385, 2**18), 1),
]

Check = Callable[[], dict[str, Any]]


def checks(machine: Machine, count: int | None, seed: int, only: int | None) -> list[Check]:
    """All of them, or `only` the one with that number. A full check has `count` random cases."""
    quick = list(quick_cases() if machine.gpu else quick_cases(fill_bytes=30_000))
    small, max_bytes = len(quick) + (count or 0), 4_000_000 if machine.gpu else 100_000
    total = small + len(HUGE_CASES) * bool(machine.gpu and count is not None)
    if only is not None and only >= total:
        raise UnusableError(f"--case is {only}; the cases are numbered from 0 to {total - 1}")

    @lru_cache(BATCH)  # since a case holds on to its indices
    def case(number: int) -> Case:
        drawn = number - len(quick)
        return quick[number] if drawn < 0 else random_case(seed, drawn, max_bytes)

    def numbered(number: int) -> dict[str, Any]:
        if machine.gpu and only is None and number % BATCH == 0:
            _compile_ahead([case(n) for n in range(number, min(small, number + BATCH))])
        if number < small:
            result = check_case(case(number), machine)
        else:
            result = check_huge(*HUGE_CASES[number - small])
        options = f"--full {count or 0} --device {machine.device} --seed {seed} --case {number}"
        return result if result["ok"] else result | {"repeat": f"cuperm check {options}"}

    return [partial(numbered, n) for n in (range(total) if only is None else [only])]


def _compile_ahead(cases: list[Case]) -> None:
    """Compiling is most of a check's time, and NVRTC runs beside the interpreter."""
    from cuperm._runtime import driver

    device = driver.device(torch.cuda.current_device())
    pool = ThreadPoolExecutor(min(16, os.cpu_count() or 1))
    try:
        list(pool.map(device.load, {k for case in cases for k in case.kernels(device.gpu)}))
    finally:
        pool.shutdown(cancel_futures=True)


def check_case(case: Case, machine: Machine) -> dict[str, Any]:
    """Runs a case in each library that can express it."""
    before, wanted = case.contents()
    backends: list[Backend] = []
    arrays = (*case.arena.inputs, case.arena.y)
    if all(stride >= 0 for each in arrays for stride in each.layout.strides):  # as torch needs
        backends.append(TorchBackend(machine.device))
    if not case.is_torch_only:
        backends.append(NumpyLikeBackend(machine.device))
    for backend in backends:
        for after in arenas_after(case, case.call(machine.device), backend, before):
            if mismatch := case.mismatch(after, wanted):
                return {"name": str(case), "ok": False, "mismatch": f"{backend.name}: {mismatch}"}
    return {"name": str(case), "ok": True}


def arenas_after(
    case: Case, call: Callable[..., Any], backend: Backend, before: Any
) -> Iterator[Any]:
    """After a call with `out`; and unless the case names that, as if a fresh result lay there."""
    arena = backend.from_host(before)
    dtype, y = case.dtypes[0], case.arena.y
    inputs = [backend.place(arena, *x) for x in zip(case.arena.inputs, case.dtypes, strict=True)]
    if not case.is_torch_only:
        call(*inputs, out=backend.place(arena, y, dtype))
        yield backend.bytes_of(arena)
    if not case.out:
        fresh = backend.bytes_of(call(*inputs))
        after = backend.bytes_of(arena).copy()
        after[y.offset : y.offset + len(fresh)] = fresh
        yield after


def check_huge(shape: tuple[int, int], axis: int) -> dict[str, Any]:
    """Checks a matrix of bytes on the GPU, a band at a time, against torch's index_select."""
    name = f"{shape} of 1 B, axis {axis}"
    if torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() < 3 * shape[0] * shape[1]:
        return {"name": name, "ok": True, "skipped": "too little free GPU memory"}
    generator = torch.Generator("cuda").manual_seed(0)
    x = torch.randint(256, shape, dtype=torch.uint8, device="cuda", generator=generator)
    indices = np.roll(np.random.default_rng(0).permutation(shape[axis]), 1)
    y = cuperm.Permutation(indices)(x, axis, out=torch.zeros_like(x))
    on_gpu = torch.tensor(indices, device="cuda")
    for band, (part, got) in enumerate(
        zip(x.chunk(16, 1 - axis), y.chunk(16, 1 - axis), strict=True)
    ):
        wanted = part.index_select(axis, on_gpu)
        if not torch.equal(got, wanted):
            at = divmod(int((got != wanted).flatten().byte().argmax()), got.shape[1])
            mismatch = f"torch: {list(at)} of band {band} is {int(got[at])}, not {int(wanted[at])}"
            return {"name": name, "ok": False, "mismatch": mismatch}
    return {"name": name, "ok": True}


def compile_for_hopper() -> int:
    return compile_kernels(quick_cases(), H100, 90)


def compile_kernels(cases: Iterable[Case], gpu: Gpu, architecture: int) -> int:
    """Compiles what the cases would run on such a GPU, and counts the kernels. Needs no GPU."""
    from cuperm._runtime import driver

    families: dict[str, dict[str, str]] = defaultdict(dict)
    for case in cases:
        for kernel in case.kernels(gpu):
            families[kernel.family][kernel.expression] = kernel.declaration
    for family, kernels in families.items():
        code = source.family_source(family) + "".join(set(kernels.values()))
        if errors := driver.compile_errors(code, list(kernels), architecture):
            raise UnusableError(f"NVRTC cannot compile {family}.cu for sm_{architecture}: {errors}")
    return sum(map(len, families.values()))
