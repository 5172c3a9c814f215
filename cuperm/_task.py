"""What an operation asks of the planner. The two know nothing else of each other."""

from typing import Literal, NamedTuple

from cuperm._indices.statistics import IndexStats
from cuperm._indices.structure import Structure
from cuperm._layout import Layout


class DeviceIndices(NamedTuple):
    """Indices that are an input of the call. Only kernels read them, and they may hold anything."""

    layout: Layout  # it has x's rank, and rows share their indices along each axis of extent 1
    is_signed: bool
    permutes: bool  # otherwise they may drop and repeat, and one that is out of range gives zero
    pad: int | None = None  # an index that gives zero although it may be in range
    checks: bool = False  # the host waits for a check of them, and raises if it fails
    asserts: bool = False  # a device-side assertion fails unless they are valid
    keeps: bool = False  # they are also copied, for a backward pass


class Outer(NamedTuple):
    """A second axis that static indices depend on, in a chain that `fuse` has learned.

    picks:     it is gathered too, by a second table that follows the first in the indices.
    sections:  each position along it has its own section of the indices.
    fragments: in a sum, the terms of one row of y lie in all rows of x along it.
    """

    axis: int
    kind: Literal["picks", "sections", "fragments"]


class Lookup(NamedTuple):
    """Along `axis`, element j of y comes from element indices[j] of x."""

    axis: int
    structure: Structure | None = None  # without one, no tables are planned from the indices
    device_indices: DeviceIndices | None = None  # None if the indices are static
    inverse: bool = False  # apply the inverse of device indices, or the adjoint of a map
    stats: IndexStats | None = None  # of static indices, unless they are a permutation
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
    """Strided views that the kernels use instead of x and y. y's is a view of a dense result."""

    x: Layout
    y: Layout
    origin: int  # bytes from x's first element to its view's
    is_dense: bool  # x's view also assumes a C-contiguous array


class Task(NamedTuple):
    """Moves x into y, which has its shape on the axes that are not looked up.

    With device indices, x may be broadcast, and the adjoint then sums over that axis too.
    """

    x: Layout
    y: Layout
    lookup: Lookup | None = None
    epilogue: Epilogue = IDENTITY
    views: Views | None = None
