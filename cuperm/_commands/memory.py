"""Refuses a shape that the host cannot hold. Linux would grant the memory, and then kill us."""

import re
from collections.abc import Iterator
from contextlib import suppress
from math import prod
from pathlib import Path

from cuperm._commands.machine import Machine, UnusableError

GROUP = Path("/sys/fs/cgroup")
INDEX_BYTES = 40  # on the host, while a permutation is made and planned


def require_room(machine: Machine, shape: tuple[int, ...], itemsize: int, indices: int) -> None:
    # Both results and their comparison; and without a GPU, the input too
    needed = prod(shape) * itemsize * (3 if machine.gpu else 4) + indices * INDEX_BYTES
    if needed > (free := min(_free_bytes(), default=needed)):
        raise UnusableError(
            f"shape {shape} needs about {needed / 1e9:,.1f} GB, and the host has {free / 1e9:,.1f} "
            "GB of free memory; use a smaller --shape"
        )


def _free_bytes() -> Iterator[int]:
    with suppress(OSError):
        if found := re.search(r"MemAvailable: *(\d+) kB", Path("/proc/meminfo").read_text()):
            yield 1024 * int(found[1])
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):  # of a container
        with suppress(OSError, ValueError):
            yield int((GROUP / limit).read_text())
