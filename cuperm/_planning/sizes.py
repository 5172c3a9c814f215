"""CUDA's fixed sizes, and rounding to them."""

WARP = 32
BANKS = 32  # of shared memory, each 4 bytes wide
MAX_THREADS = 1024
MAX_BLOCKS = 2**31 - 1
RESERVED_BYTES = 1024  # of shared memory, which CUDA keeps for each block


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple
