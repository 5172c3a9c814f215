"""What a file's reader answers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

TABLE = "this is a table of several rows and columns; keep one row or one column"


@dataclass(frozen=True)
class Found:
    """Whole numbers, which may not be a permutation. The rest is for the message that says so."""

    values: NDArray[Any]
    line_of: Callable[[int], int | None] = lambda position: None
    remark: str = ""


class UnreadableError(Exception):
    def __init__(self, cause: str, line: int | None = None) -> None:
        super().__init__(cause)
        self.line = line
