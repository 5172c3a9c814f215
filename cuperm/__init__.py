"""Reorder GPU arrays at the speed of a copy."""

from cuperm._functions import add, copy, permute, take, take_along_axis, transpose
from cuperm._fuse import fuse
from cuperm._index_map import IndexMap
from cuperm._permutation import Permutation

__all__ = [
    "IndexMap",
    "Permutation",
    "add",
    "copy",
    "fuse",
    "permute",
    "take",
    "take_along_axis",
    "transpose",
]
__version__ = "0.2.0"
