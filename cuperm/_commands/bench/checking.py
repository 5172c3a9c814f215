"""Checks a workload's result before it is timed, and measures the memory that it takes."""

import torch
from torch import Tensor

from cuperm._backends.torch.primitives import raw
from cuperm._commands.timing import Work


def held_bytes(statistic: str = "current") -> int:
    """Returns the device memory that torch was asked for, now or at its "peak", plus CuPy's."""
    import cupy

    in_torch = torch.cuda.memory_stats()[f"requested_bytes.all.{statistic}"]
    return int(in_torch + cupy.get_default_memory_pool().total_bytes())


def checked(work: Work, *wanted: Tensor, in_place: bool = False) -> tuple[bool, int]:
    """Tells whether a call gives the `wanted` results, and its peak memory beyond those."""
    import cupy

    # The allocator will hand these blocks to the call, so they must not hold the right answer.
    poisoned = [] if in_place else [torch.full_like(raw(each), 85) for each in wanted]
    del poisoned
    cupy.get_default_memory_pool().free_all_blocks()
    torch.cuda.reset_peak_memory_stats()
    before = held_bytes()
    got = work()
    got = got if isinstance(got, tuple) else (got,)
    extra = held_bytes("peak") - before - (0 if in_place else sum(each.nbytes for each in got))
    pairs = zip(got, wanted, strict=True)
    return all(a.is_contiguous() and torch.equal(raw(a), raw(b)) for a, b in pairs), extra
