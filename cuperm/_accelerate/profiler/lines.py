"""Finds the user's source line behind an operator, in the forward and in the backward pass."""

import os
import sys
from functools import cache
from types import FrameType
from typing import Any, NamedTuple

import torch

from cuperm._backends.torch import internals
from cuperm._cache import Cache

KEPT_NODES = 2**17  # autograd nodes whose line is remembered. Few steps make more.

_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
_INNER = tuple(os.path.join(folder, "") for folder in (os.path.dirname(torch.__file__), _PACKAGE))
_COMMANDS = os.path.join(_PACKAGE, "_commands", "")  # The benchmark's models count as a user's.


class Line(NamedTuple):
    file: str
    number: int
    is_backward: bool = False


UNKNOWN = Line("(unknown)", 0)


@cache
def _is_users(file: str) -> bool:
    return not file.startswith(_INNER) or file.startswith(_COMMANDS)


def _innermost() -> Line | None:
    """None in a backward pass that runs no Python of the user's."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_name != "_engine_run_backward":
        if _is_users(frame.f_code.co_filename):
            return Line(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return None


class Lines:
    """Autograd numbers its nodes as it makes them, which is just before their operators run."""

    def __init__(self) -> None:
        self._by_node = Cache(KEPT_NODES)
        self._next, self._latest = internals.next_node_number(), UNKNOWN

    def note_new_nodes(self) -> None:
        """Call it for every operator of a forward pass."""
        if (following := internals.next_node_number()) == self._next:
            return
        line = _innermost() or UNKNOWN
        # An in-place operator on a view gets a further node once it has run.
        for number in range(max(self._next, following - KEPT_NODES), following - 1):
            self._by_node.add(number, self._latest)
        self._by_node.add(following - 1, line)
        self._next, self._latest = following, line

    def current(self, node: Any) -> Line:
        """`node` is the autograd node that is running, if any."""
        if line := _innermost():  # such as a line that a checkpoint runs again
            return line
        found: Line = self._by_node.get(node and node._sequence_nr(), UNKNOWN)
        return found._replace(is_backward=node is not None)
