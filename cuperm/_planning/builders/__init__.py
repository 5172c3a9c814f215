"""From a piece to a program: the launches that a call needs, and the memory between them."""

from cuperm._layout import overlap
from cuperm._planning.builders.base import Writer
from cuperm._planning.builders.device import GivenWriter
from cuperm._planning.builders.static import FixedWriter
from cuperm._planning.builders.take_adjoint import SumWriter
from cuperm._planning.builders.views import ChainWriter
from cuperm._planning.hardware import Gpu
from cuperm._planning.program import Program, Y
from cuperm._task import Piece

# y's address less x's and less the operand's, each only if the two arrays' spans intersect
Near = tuple[int | None, int | None]
APART: Near = (None, None)


def schedule(piece: Piece, gpu: Gpu, near: Near = APART) -> Program:
    writer = _writer_for(piece)(piece, gpu)
    if piece.y.nbytes and not _write_over_inputs(writer, piece, near):
        temporary, at = piece.y.fresh(), writer.new_scratch(piece.y.nbytes)
        writer.write(temporary, at)
        writer.copy(temporary, at, piece.y, Y)
    return writer.program()


def _writer_for(piece: Piece) -> type[Writer]:
    if piece.lookup and piece.lookup.given:
        return SumWriter if piece.finish else GivenWriter
    return ChainWriter if piece.views else FixedWriter


def _write_over_inputs(writer: Writer, piece: Piece, near: Near) -> bool:
    """Writes y itself, unless that could destroy an input before it is read."""
    y, is_in_place = piece.y, False
    for x, distance in zip((piece.x, piece.finish and piece.finish.addend), near, strict=True):
        if x and distance == 0 and x.walks_like(y):
            is_in_place = True
        elif distance is not None and (not x or overlap(x, y, distance)):
            return False
    if is_in_place and (piece.lookup or piece.views):
        return writer.write_in_place()
    writer.write(y, Y)  # each thread reads an element before it writes it
    return True
