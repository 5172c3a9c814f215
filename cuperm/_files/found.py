"""The result type and the error type that all the file readers share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

TABLE = "this is a table of several rows and columns; keep one row or one column"


@dataclass(frozen=True)
class Found:
    """The numbers that a reader found, which may not be a permutation.

    If they are not, `line_of` and `remark` supply the line number and a hint for the error message.
    """

    values: NDArray[Any]
    line_of: Callable[[int], int | None] = lambda position: None
    remark: str = ""


class UnreadableError(Exception):
    def __init__(self, cause: str, line: int | None = None) -> None:
        super().__init__(cause)
        self.line = line
