"""What an operation asks of the planner. The two know nothing else of each other."""

from typing import Literal, NamedTuple

from cuperm._indices.statistics import IndexStats
from cuperm._indices.structure import Structure
from cuperm._layout import Layout


class DeviceIndices(NamedTuple):
    """Indices that are the operand. They are read on the device, and may hold anything."""

    layout: Layout  # of x's rank; rows share their indices along each axis of extent 1
    is_signed: bool
    permutes: bool  # otherwise they may drop and repeat, and one that names no place gives zero
    pad: int | None = None  # an index that gives zero even so
    checks: bool = False  # nothing is given back unless they are right
    asserts: bool = False  # a device-side assertion fails unless they are right
    keeps: bool = False  # they are also copied, for a backward pass


class Outer(NamedTuple):
    """A second axis that fixed indices concern.

    It "picks" if the indices go on with one for each of its places. It has "sections" if each
    place has its own indices for the first. In a sum, its "fragments" are all terms of one row.
    """

    axis: int
    kind: Literal["picks", "sections", "fragments"]


class Lookup(NamedTuple):
    """Along `axis`, y's place j comes from x's place indices[j]."""

    axis: int
    structure: Structure | None = None  # without one, no tables are planned from the indices
    device_indices: DeviceIndices | None = None  # unless they are fixed
    inverse: bool = False  # of given indices, or of a map
    stats: IndexStats | None = None  # of fixed ones, unless they are a permutation
    outer: Outer | None = None


class Number(NamedTuple):
    """A type of kernels/epilogues.cuh that adds one dtype."""

    name: str = ""
    itemsize: int = 1
    widening: int = 1  # its accumulator is this many times as wide


class Epilogue(NamedTuple):
    """What happens to the data between their loads and their store.

    identity: nothing, so that bits move as they are.
    add:      the operation's addend is added to them.
    sum:      all that go to one element of y are added up.
    """

    kind: Literal["identity", "add", "sum"] = "identity"
    number: Number = Number()
    addend: Layout | None = None

    def __str__(self) -> str:
        """The template argument of a kernel that does not sum."""
        return f"Add<{self.number.name}>" if self.addend else "Identity"


IDENTITY = Epilogue()


class Views(NamedTuple):
    """What the lookup and the move are between, in place of x and y. y's is of a dense result."""

    x: Layout
    y: Layout
    origin: int  # bytes from x's first element to its view's
    is_dense: bool  # x's view, too, is of a C-contiguous array


class Task(NamedTuple):
    """Moves x into y, which has its shape on the axes that are not looked up.

    Given indices may have x broadcast, and their inverse then sums over that axis too.
    """

    x: Layout
    y: Layout
    lookup: Lookup | None = None
    epilogue: Epilogue = IDENTITY
    views: Views | None = None
