"""GPUs to plan for."""

from cuperm._planning.plan import H100, Gpu

__all__ = ["ANY_SIZE", "FEW", "H100", "T4", "TINY"]

T4 = Gpu(multiprocessors=40, shared_bytes=65_536)
# So few multiprocessors that small arrays take the paths of large ones.
TINY = Gpu(multiprocessors=1, shared_bytes=232_448)
FEW = Gpu(multiprocessors=6, shared_bytes=232_448)
ANY_SIZE = Gpu(multiprocessors=0, shared_bytes=232_448)  # no array counts as small
