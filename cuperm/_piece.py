"""What an operation asks of the planner. The two know nothing else of each other."""

from typing import NamedTuple

from cuperm._indices.mapping import Mapping
from cuperm._indices.structure import Structure
from cuperm._layout import Layout


class Lookup(NamedTuple):
    """Along `axis`, y's place j comes from x's place indices[j]."""

    axis: int
    structure: Structure | None = None  # without one, no tables are planned from the indices
    is_buffer: bool = False  # they are the operand: contiguous int64, which may hold anything
    inverse: bool = False  # of that buffer, or of a map
    mapping: Mapping | None = None  # unless they are a permutation


class Finish(NamedTuple):
    """The operand is added to what was moved. With none, what a map's inverse repeats is added."""

    addend: Layout | None
    number: str  # a type of kernels/finishes.cuh


class Piece(NamedTuple):
    """Moves x into y, which has its shape on all axes but a map's."""

    x: Layout
    y: Layout
    lookup: Lookup | None = None
    finish: Finish | None = None
