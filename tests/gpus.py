"""GPUs to plan for."""

from dataclasses import replace

from cuperm._planning.hardware import H100, Gpu

__all__ = ["ANY_SIZE", "CRAMPED", "CRAMPED_CLUSTERS", "FEW", "H100", "H200", "T4", "TINY"]

T4 = Gpu(multiprocessors=40, shared_bytes=65_536, l2_bytes=4 * 2**20)
H200 = replace(H100, l2_bytes=60 * 2**20, bandwidth_per_sm=1.4)
# So few multiprocessors that small arrays take the paths of large ones.
TINY = replace(H100, multiprocessors=1, l2_bytes=2**18, clusters=lambda blocks: 1)
FEW = replace(H100, multiprocessors=6)
ANY_SIZE = replace(H100, multiprocessors=0)  # no array counts as small
# So little shared memory that rows of some thousand words are long.
CRAMPED = Gpu(multiprocessors=1, shared_bytes=20_000, l2_bytes=2**15)
CRAMPED_CLUSTERS = replace(CRAMPED, clusters=lambda blocks: 2)
