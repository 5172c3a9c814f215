"""`cuperm check`, which compares the cases with NumPy, on the GPU or on the CPU path."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch

import cuperm
from cuperm._commands.backends import array_in, bytes_of, numpy_like
from cuperm._commands.cases import Case, PermutationCase
from cuperm._commands.check.quick_cases import quick_cases
from cuperm._commands.check.random_cases import random_case
from cuperm._commands.machine import Machine, UnusableError
from cuperm._commands.report import Result
from cuperm._planning.hardware import H100, Gpu
from cuperm._runtime import source

BATCH = 256  # This many cases are made and compiled at once.

# Each has an offset or a count that does not fit in 32 bits, or a long grid.
HUGE_CASES = [
    *(PermutationCase((65537, n), "uint8", axis) for n in (65536, 65535) for axis in (0, 1)),
    PermutationCase((2, 2**28), "uint8", axis=0),
    PermutationCase((16385, 2**18), "uint8", axis=1),
]

Check = Callable[[], Result]


def checks(machine: Machine, count: int | None, seed: int, only: int | None) -> list[Check]:
    """Lists all checks, of which `count` are random, or `only` the one with that number."""
    quick = list(quick_cases() if machine.gpu else quick_cases(fill_bytes=30_000))
    small, max_bytes = len(quick) + (count or 0), 4_000_000 if machine.gpu else 100_000
    total = small + len(HUGE_CASES) * bool(machine.gpu and count is not None)
    if only is not None and only >= total:
        raise UnusableError(f"--case is {only}; the cases are numbered from 0 to {total - 1}")

    @lru_cache(BATCH)  # It is bounded, since a chain's case keeps its tables.
    def case(number: int) -> Case:
        drawn = number - len(quick)
        return quick[number] if drawn < 0 else random_case(seed, drawn, max_bytes)

    def numbered(number: int) -> Result:
        if machine.gpu and only is None and number % BATCH == 0:
            _compile_ahead([case(n) for n in range(number, min(small, number + BATCH))])
        if number < small:
            result = check_case(case(number), machine)
        else:
            result = check_huge(HUGE_CASES[number - small])
        options = f"--full {count or 0} --device {machine.device} --seed {seed} --case {number}"
        return result if result["ok"] else result | {"repeat": f"cuperm check {options}"}

    return [partial(numbered, n) for n in (range(total) if only is None else [only])]


def _compile_ahead(cases: list[Case]) -> None:
    """Compiles in threads, since that is most of a check's time and NVRTC releases the GIL."""
    from cuperm._runtime import driver

    device = driver.device(torch.cuda.current_device())
    pool = ThreadPoolExecutor(min(16, os.cpu_count() or 1))
    try:
        list(pool.map(device.load, {k for case in cases for k in case.kernels(device.gpu)}))
    finally:
        pool.shutdown(cancel_futures=True)


def check_case(case: Case, machine: Machine) -> Result:
    """Runs a case in each library that can express it. torch has no negative strides."""
    case = case if machine.gpu else case.on_cpu_path()
    before, wanted = case.contents()
    memories = {}
    if all(s >= 0 for each in (*case.arena.inputs, case.arena.y) for s in each.layout.strides):
        memories[torch] = torch.tensor(before, device=machine.device)
    if not case.is_torch_only():
        library = numpy_like(machine.device)
        memories[library] = library.array(before)
    for library, memory in memories.items():
        for after in arenas_after(case, case.call(machine.device), memory):
            if wrong := case.arena.mismatch(after, wanted):
                return {"name": str(case), "ok": False, "mismatch": f"{library.__name__}: {wrong}"}
    return {"name": str(case), "ok": True}


def arenas_after(case: Case, call: Callable[..., Any], memory: Any) -> Iterator[Any]:
    """Yields the arena's bytes after a call with `out`, and after a call without it.

    The second call is made only if the case names no `out`. Its result is copied to where y lies.
    """
    inputs, y = [array_in(memory, each) for each in case.arena.inputs], case.arena.y
    if case.takes_out():
        call(*inputs, out=array_in(memory, y))
        yield bytes_of(memory)
    if not case.out:
        fresh, after = bytes_of(call(*inputs)), bytes_of(memory).copy()
        after[y.offset : y.offset + len(fresh)] = fresh
        yield after


def check_huge(case: PermutationCase) -> Result:
    """Checks a matrix of bytes on the GPU, a band at a time, against torch's index_select."""
    name, shape, axis = str(case), case.shape, case.axis
    if torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() < 3 * shape[0] * shape[1]:
        return {"name": name, "ok": True, "skipped": "too little free GPU memory"}
    generator = torch.Generator("cuda").manual_seed(0)
    x = torch.randint(256, shape, dtype=torch.uint8, device="cuda", generator=generator)
    indices = np.roll(np.random.default_rng(0).permutation(shape[axis]), 1)
    y = cuperm.Permutation(indices)(x, axis, out=torch.zeros_like(x))
    on_gpu = torch.tensor(indices, device="cuda")
    bands = zip(x.chunk(16, 1 - axis), y.chunk(16, 1 - axis), strict=True)
    for band, (part, got) in enumerate(bands):
        wanted = part.index_select(axis, on_gpu)
        if not torch.equal(got, wanted):
            at = divmod(int((got != wanted).flatten().byte().argmax()), got.shape[1])
            mismatch = f"torch: {list(at)} of band {band} is {int(got[at])}, not {int(wanted[at])}"
            return {"name": name, "ok": False, "mismatch": mismatch}
    return {"name": name, "ok": True}


def compile_for_hopper() -> int:
    return compile_kernels(quick_cases(), H100, 90)


def compile_kernels(cases: Iterable[Case], gpu: Gpu, architecture: int) -> int:
    """Compiles what the cases would run on such a GPU, and counts the kernels."""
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
