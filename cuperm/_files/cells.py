"""Converts whitespace-separated cells to integers, one block at a time to limit memory use."""

import re
from collections.abc import Iterator
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from cuperm._files.found import UnreadableError
from cuperm._indices.validation import MAX_LENGTH, are_whole

BLOCK = 2**20  # In characters

_CELL, _SPACE = re.compile(r"\S+"), re.compile(r"\s")
LINE = re.compile(r"[^\s,;][^\n]*+")
TWO_CELLS = re.compile(r"[^\S\n](?<=\S.)[^\S\n]*+\S")  # Two cells on the same line
NUMBER = re.compile(r"[-+]?+(?:[0-9]++\.?+[0-9]*+|\.[0-9]++)(?:[eE][-+]?+[0-9]++)?+")


def whole_numbers(cells: str) -> NDArray[np.int64]:
    parts = [_converted(cells, start, end) for start, end in _blocks(cells)]
    return np.concatenate([np.empty(0, np.int64), *parts])


def line_at(source: str, offset: int) -> int:
    return source.count("\n", 0, offset) + 1


def line_of(cells: str, position: int) -> int | None:
    """Returns the line number of the cell at this zero-based position."""
    for start, end in _blocks(cells):
        if position < (count := len(cells[start:end].split())):
            cell = next(islice(_CELL.finditer(cells, start, end), position, None))
            return line_at(cells, cell.start())
        position -= count
    return None


def _blocks(cells: str) -> Iterator[tuple[int, int]]:
    start = 0
    while start < len(cells):
        space = _SPACE.search(cells, start + BLOCK)
        end = space.start() if space else len(cells)
        yield start, end
        start = end


def _converted(cells: str, start: int, end: int) -> NDArray[np.int64]:
    block = cells[start:end]
    try:
        values = np.fromiter(map(float, block.split()), np.float64)
        is_plain = "_" not in block  # `float` would ignore underscores.
        if is_plain and are_whole(values).all():
            return values.astype(np.int64)
    except ValueError:
        pass
    cell, cause = next(
        (cell, cause) for cell in _CELL.finditer(cells, start, end) if (cause := _fault(cell[0]))
    )
    shown = cell[0] if len(cell[0]) <= 30 else f"{cell[0][:30]}~"
    raise UnreadableError(f"{shown!r} {cause}", line_at(cells, cell.start()))


def _fault(cell: str) -> str | None:
    if not NUMBER.fullmatch(cell):
        return "is not a number"
    if abs(float(cell)) > MAX_LENGTH:
        return "is too large for an index"
    return None if float(cell).is_integer() else "is not a whole number"
