"""A scatter between layouts, reduced to the fewest axes and the widest words."""

from dataclasses import dataclass

from cuperm._layout import Layout
from cuperm._planning.problem import Axis
from cuperm._planning.terms import Columns, Terms
from cuperm._task import Cast, Number, Reduce

_MANTISSAS = {"Float16": 10, "BFloat16": 7, "Float32": 23, "Float64": 52}
_MAX_POSITIONS, _UPDATED_POSITIONS = 16, 4  # per term, for a new result and for `into`


@dataclass(frozen=True)
class Reduction:
    """In every column of every group, the terms are reduced into `terms.size` positions of y."""

    x: Layout
    y: Layout
    terms: Terms
    columns: Columns
    groups: list[Axis]  # fastest first, with the strides of x, y and the weights
    x_step: int  # from one term's slice to the next, or with a source from one source's
    y_step: int
    reduce: Reduce
    number: Number
    weight: Number | None
    is_gated: bool
    updates: bool
    cast: Cast | None  # y is then described as if it had x's type

    @property
    def is_sparse(self) -> bool:
        """Whether the terms are too few to pay for a kernel that visits every position."""
        most = _UPDATED_POSITIONS if self.updates else _MAX_POSITIONS
        return self.terms.size > most * self.terms.positions

    @property
    def number_type(self) -> str:
        """The kernels' `Number`; see kernels/reductions.cuh."""
        name, bits = self.number.name, 8 * self.number.itemsize
        match self.reduce:
            case "sum" if self.cast:
                rounds = str(self.cast.rounds_terms).lower()
                return f"Cast<{name}, {self.cast.number.name}, {rounds}>"
            case "sum":
                return name
            case "mean":
                return f"Mean<{name}>"
            case "last":
                return f"Last<u{8 * self.columns.word}>"
        is_signed, is_min = (str(f).lower() for f in (self.number.is_signed, self.reduce == "min"))
        return f"Extremum<u{bits}, {is_signed}, {_MANTISSAS.get(name, 0)}, {is_min}>"

    @property
    def accumulator_bytes(self) -> int:
        """The bytes of registers that a thread needs to reduce one word."""
        if self.reduce in ("max", "min"):
            return self.columns.word * max(1, 4 // self.number.itemsize)
        return self.columns.word * (1 if self.reduce == "last" else self.number.widening)
