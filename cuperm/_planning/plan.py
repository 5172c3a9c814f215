"""What a planner is told about a GPU, and what it answers."""

from collections.abc import Callable
from dataclasses import dataclass

from cuperm._planning.formats import Deal, Exchange
from cuperm._planning.structure import Strided


@dataclass(frozen=True)
class Gpu:
    multiprocessors: int
    shared_bytes: int  # the most that one block may ask for
    l2_bytes: int
    # How many clusters of so many blocks run at once, if each block has an SM to itself. It is a
    # function because the answer takes a compilation, which only long rows are worth.
    clusters: Callable[[int], int] = lambda blocks: 0


H100 = Gpu(
    multiprocessors=132,
    shared_bytes=232_448,
    l2_bytes=50 * 2**20,
    clusters={2: 66, 4: 30, 8: 15, 16: 7}.__getitem__,
)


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
    shape: bytes  # the kernel's argument after the arrays and the indices
    fixed: tuple[int, ...] = ()  # further template arguments, if the indices are compiled in
    cluster: int = 1  # blocks in one
    counters: int = 0  # zeroed u32 that the kernel needs, as one more argument
    offsets: tuple[int, int] = (0, 0)  # bytes to add to the addresses of x and y

    # What the kernel wants in place of the plain indices
    by_runs: bool = False  # one index for each run of neighbours
    scatters: bool = False  # their inverse
    tables: Exchange | Deal | None = None
    view: Strided | None = None  # nothing: it copies this view
