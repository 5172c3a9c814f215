"""Plans for kernels/build_plain.cu."""

from cuperm._planning import params
from cuperm._planning.hardware import ceil_div
from cuperm._planning.program import KernelConfig
from cuperm._planning.tables import TABLE_PADDING

THREADS = 256


def plan(
    length: int, index_bytes: int, inverse: bool, threads: int = THREADS, bitmap_at: int = 0
) -> tuple[KernelConfig, int]:
    """The launch, and the table's bytes."""
    making = KernelConfig(
        family="build_plain",
        reason="the indices are on the device",
        word=index_bytes,
        constants=(inverse, *[True] * bool(bitmap_at)),
        grid=(ceil_div(length, threads), 1),
        block=(threads, 1),
        shared_bytes=0,
        params=params.packed(64, [length, bitmap_at]),
    )
    return making, (length + TABLE_PADDING) * index_bytes
