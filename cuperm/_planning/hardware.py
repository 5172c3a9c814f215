"""What a planner is told about a GPU, CUDA's fixed sizes, and rounding to them."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from cuperm._planning.symbolic import symbolic

WARP = 32
BANKS = 32  # of shared memory, each 4 bytes wide
MAX_THREADS = 1024
MAX_BLOCKS = 2**31 - 1
RESERVED_BYTES = 1024  # of shared memory, which CUDA keeps for each block


@dataclass(frozen=True)
class Gpu:
    multiprocessors: int
    shared_bytes: int  # the most that one block may ask for
    l2_bytes: int
    # How many clusters of so many blocks run at once, if each block has an SM to itself. It is a
    # function because the answer takes a compilation, which only long rows are worth.
    clusters: Callable[[int], int] = lambda blocks: 0
    bandwidth_per_sm: float = 1.0  # of DRAM, relative to an H100's, and at least 1
    generation: int = 9  # the major number of its compute capability
    bandwidth: float = 3.35e12  # of DRAM at its peak, in bytes per second

    @property
    def has_fast_memory(self) -> bool:
        """Then kernels are bound by their instructions and their latency, not by DRAM."""
        return self.bandwidth_per_sm > 1.2

    def resident(self, bytes_in_flight: int, block_bytes: int) -> int:
        """The blocks per SM that keep an H100's `bytes_in_flight`, scaled to this bandwidth."""
        wanted = round(bytes_in_flight * self.bandwidth_per_sm)
        return max(2, (wanted + block_bytes // 2) // block_bytes)

    def smem_for(self, resident: int) -> int:
        """Asking for this much shared memory is the way to limit an SM to so many blocks."""
        return self.shared_bytes // resident - RESERVED_BYTES

    def has_spare(self, tasks: int, each: int) -> bool:
        """Whether the GPU is still full if each thread takes `each` of the tasks."""
        return tasks >= each * self.multiprocessors * MAX_THREADS


H100 = Gpu(
    multiprocessors=132,
    shared_bytes=232_448,
    l2_bytes=50 * 2**20,
    clusters={2: 66, 4: 30, 8: 15, 16: 7}.__getitem__,
)
H100_RATE = 25.4e9  # DRAM bytes per second per SM


def ceil_div(a: int, b: int) -> int:
    return (a + (b - 1)) // b


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def gcd(*numbers: int) -> int:
    """Unlike `math.gcd`, it guards on the result rather than on the value of a symbolic size."""
    common = math.gcd(*[number for number in numbers if isinstance(number, int)])
    for number in numbers:
        if not isinstance(number, int) and common > 1:
            common = int(symbolic(math.gcd)(common, number))
    return common
