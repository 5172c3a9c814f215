"""What a planner is told about a GPU, and what it answers."""

from dataclasses import dataclass

WARP = 32
MAX_THREADS = 1024
MAX_BLOCKS = 2**31 - 1


@dataclass(frozen=True)
class Gpu:
    multiprocessors: int
    shared_bytes: int  # the most that one block may ask for


H100 = Gpu(multiprocessors=132, shared_bytes=232_448)


@dataclass(frozen=True)
class Plan:
    """One launch, less its addresses, its stream and its indices."""

    family: str  # the kernel's name, and its file's
    reason: str
    word: int  # in bytes
    constants: tuple[int | bool | str, ...]  # the template arguments after Word and Order
    grid: tuple[int, int]
    block: tuple[int, int]
    shared_bytes: int
    shape: bytes  # the kernel's last argument
    fixed: tuple[int, ...] = ()  # further template arguments, if the indices are compiled in
    scatters: bool = False  # the kernel wants the inverse of the indices


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple
