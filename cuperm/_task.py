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
    is_owned: bool = False  # they never change, and their `Indices` keeps what is derived from them
    is_clean: bool = False  # an earlier check has shown that none is out of range or the pad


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
    is_compiled_in: bool = False  # static indices are a constant of the kernel


class Number(NamedTuple):
    """A type of kernels/epilogues.cuh that adds one dtype."""

    name: str = ""
    itemsize: int = 1
    widening: int = 1  # its accumulator is this many times as wide
    is_signed: bool = True


class Epilogue(NamedTuple):
    """What happens to the data between their loads and their store.

    identity: nothing, so that bits move as they are.
    add:      the operation's addend is added to them.
    sum:      all that go to one element of y are added up. Only static indices have this.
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

    With device indices, x may be broadcast.
    """

    x: Layout
    y: Layout
    lookup: Lookup | None = None
    epilogue: Epilogue = IDENTITY
    views: Views | None = None


class Block(NamedTuple):
    """A strided part of x, and the part of y that it goes to."""

    x: Layout
    y: Layout
    x_offset: int  # in bytes from the array's first element
    y_offset: int


class BlocksTask(NamedTuple):
    """Copies blocks that together fill a y which overlaps no input."""

    blocks: tuple[Block, ...]


Reduce = Literal["sum", "mean", "max", "min", "last"]


class Weights(NamedTuple):
    layout: Layout
    number: Number


class Cast(NamedTuple):
    """The float type of a sum's result. Like the values', it accumulates in float32."""

    number: Number
    rounds_terms: bool  # each is rounded to that type before it is added


# What a `SortTask` has put in order: the terms, or also their sources
Presorted = Literal["terms", "sources"]
SORTED_TERM_BYTES = 20  # of its y


class SortTask(NamedTuple):
    """Sorts the terms of several scatters ahead of them. Here the input x is the indices.

    It makes their assertions too. A source has the shape of the indices, and may skip no term.
    """

    y: Layout
    indices: DeviceIndices
    size: int
    source: DeviceIndices | None = None
    source_size: int = 0


class ScatterTask(NamedTuple):
    """Reduces terms into the positions of y that the indices name along `axis`.

    All layouts have the same rank. The terms are x, or with a `source` the take of x along `axis`.
    The indices, the source and the weights broadcast to the terms. The terms are reduced along
    `axis` and along any axis in which y has extent 1, in C order.
    """

    x: Layout
    y: Layout
    axis: int
    indices: DeviceIndices
    reduce: Reduce = "sum"
    number: Number = Number()  # unused by "last", which moves bits
    source: DeviceIndices | None = None
    weights: Weights | None = None
    # With a source: "x_gate" has x's shape and dtype, and "y_gate" has y's. A term is added only
    # where its element of x_gate ties with its position's element of y_gate.
    gates: tuple[Layout, Layout] | None = None
    updates: bool = False  # y's own values take part, and positions without a term keep theirs
    are_distinct: bool = False  # no two terms have one target
    cast: Cast | None = None
    presorted: Presorted | None = None  # in the input "sorted"


class ProductsTask(NamedTuple):
    """The gradients of a weighted scatter. Both start from the take of x along `axis`.

    With `weights`, y is that take times the weights. With `values`, there is a dot product for each
    index, of that take and the values, or of their own take if there is a `source`. The products
    are y if there are no weights, and otherwise the side output "dots", shaped like the weights.
    They sum over the axes in which they have extent 1. A skipped index gives zeros.

    All layouts have the same rank, and broadcast as in `take_along_axis`.
    """

    x: Layout
    y: Layout
    axis: int
    indices: DeviceIndices
    number: Number  # of x and the values
    weight_number: Number  # of the weights and the dot products
    weights: Layout | None = None
    values: Layout | None = None
    source: DeviceIndices | None = None  # never with weights


class WinnersTask(NamedTuple):
    """Finds the indices that win a scatter with reduce="last". Here the input x is the indices.

    y is int64. It has the position that an index names, or `size` if the index is skipped or a
    later one along `axis` names that position too. The indices and any source broadcast to y.
    """

    y: Layout
    axis: int
    indices: DeviceIndices
    size: int
    source: DeviceIndices | None = None
    source_size: int = 0


AnyTask = Task | BlocksTask | SortTask | ScatterTask | ProductsTask | WinnersTask
