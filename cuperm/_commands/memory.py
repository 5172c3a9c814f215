"""Refuses a shape that the host cannot hold. Linux would grant the memory, and then kill us."""

import re
from collections.abc import Iterator
from contextlib import suppress
from math import prod
from pathlib import Path

from cuperm._commands.machine import Machine, UnusableError

GROUP = Path("/sys/fs/cgroup")
PROCESS = Path("/proc/self")
INDEX_BYTES = 40  # Each index needs this on the host, while it is made and planned.


def require_room(machine: Machine, itemsize: int, shape: tuple[int, ...], indices: int = 0) -> None:
    # The host holds both results and their comparison, and without a GPU also the input.
    needed = prod(shape) * itemsize * (3 if machine.gpu else 4) + indices * INDEX_BYTES
    if needed > (free := min([*_free_bytes(), 2**63])):
        amount = f"about {needed / 1e9:,.1f}" if needed < 10**18 else "over a billion"
        raise UnusableError(
            f"shape {shape} needs {amount} GB, and this process has {max(free, 0) / 1e9:,.1f} GB "
            "of free memory; use a smaller --shape"
        )


def _free_bytes() -> Iterator[int]:
    with suppress(OSError):
        if found := re.search(r"MemAvailable: *(\d+) kB", Path("/proc/meminfo").read_text()):
            yield 1024 * int(found[1])
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):  # of a container
        with suppress(OSError, ValueError):
            yield int((GROUP / limit).read_text())
    with suppress(OSError):  # as `ulimit -v` and `ulimit -d` set them
        limits, status = ((PROCESS / name).read_text() for name in ("limits", "status"))
        for kind, use in (("address space", "VmSize"), ("data size", "VmData")):
            most = re.search(rf"Max {kind} +(\d+)", limits)
            if most and (used := re.search(rf"{use}:\s*(\d+) kB", status)):
                yield int(most[1]) - 1024 * int(used[1])


def is_exhaustion(error: Exception) -> bool:
    """Goes by the message, since JAX and torch's host allocator raise no type of their own."""
    signs = ("out of memory", "allocate memory", "too little memory")
    return isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in signs)
