"""What to run, as plain data: the planner's answer, and all that the executor is told."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from cuperm._planning.tables import Format


@dataclass(frozen=True)
class KernelConfig:
    """A family's answer: one launch, less its addresses and its indices."""

    family: str  # the kernel's name, and its file's
    reason: str
    word: int  # in bytes
    constants: tuple[int | bool | str, ...]  # the template arguments after Word and Lookup
    grid: tuple[int, int]
    block: tuple[int, int]
    shared_bytes: int
    params: bytes  # the kernel's argument after the arrays and the indices
    fixed: tuple[int, ...] = ()  # further template arguments, if the indices are compiled in
    cluster: int = 1  # blocks in one
    counters: int = 0  # zeroed u32 that the kernel needs
    scatters: bool = False  # it wants the inverse of the indices
    keeps: bool = False  # it copies given indices to its last pointer
    bitmap_bytes: int = 0  # with so much more shared memory, it can assert each row's order
    tables: Format | None = None  # it wants them in this format


class Ref(NamedTuple):
    """An address that is known only when the program runs."""

    space: Literal["x", "y", "operand", "kept", "scratch", "table"]
    number: int = 0  # which scratch or table
    offset: int = 0  # in bytes

    def past(self, nbytes: int) -> "Ref":
        return self._replace(offset=self.offset + nbytes)


X, Y, OPERAND, KEPT = Ref("x"), Ref("y"), Ref("operand"), Ref("kept")


class Scratch(NamedTuple):
    """Memory for one call. Each has its own, as calls may run at the same time."""

    nbytes: int
    is_zeroed: bool = False


class Table(NamedTuple):
    """What is made from the operation's fixed indices, and kept with them."""

    by_runs: bool = False  # one index for each run of neighbours
    inverse: bool = False
    format: Format | None = None


class Launch(NamedTuple):
    config: KernelConfig
    x: Ref
    y: Ref
    indices: Ref | None = None
    extra: Ref | None = None  # such as an addend, or counters
    lookup: str = ""  # a type of kernels/lookups.cuh, unless there is none or a table names its own


class Program(NamedTuple):
    launches: tuple[Launch, ...] = ()
    scratch: tuple[Scratch, ...] = ()
    tables: tuple[Table, ...] = ()
    cleared: int = 0  # bytes of y that are zeroed first
    check: "Program | None" = None  # runs first; its x is the operand, and its y the verdict
