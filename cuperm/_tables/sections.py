"""Lays a table's sections out in one block of memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


def joined(starts: Sequence[int], *sections: NDArray[Any]) -> NDArray[np.uint8]:
    """Zeros fill the gaps."""
    table = np.zeros(starts[-1] + sections[-1].nbytes, np.uint8)
    for start, section in zip(starts, sections, strict=True):
        table[start : start + section.nbytes].view(section.dtype).reshape(section.shape)[...] = (
            section
        )
    return table
