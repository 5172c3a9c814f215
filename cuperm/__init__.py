"""Reorder GPU arrays at the speed of a copy.

Use `Permutation` and `IndexMap` for static indices, which are known in advance. Use `permute`,
`take` and `take_along_axis` to read by device indices, which may change at every call, and
`scatter` and `scatter_along_axis` to write by them. `Indices` keeps what several such calls share.
`transpose`, `copy` and `add` work between memory layouts, and `fuse` runs a chain of data movements
in one pass. `cuperm.nn.Permute` is a permutation as a torch module.
`accelerate` puts the kernels behind torch's own operators, and `profile` says whether that helps.

torch tensors and CuPy arrays on an NVIDIA GPU run cuperm's kernels. NumPy arrays and other tensors
get the same result from their own library.
"""

from cuperm._accelerate import accelerate, profile
from cuperm._functions import add, copy, permute, take, take_along_axis, transpose
from cuperm._fuse import fuse
from cuperm._index_map import IndexMap
from cuperm._owned_indices import Indices
from cuperm._permutation import Permutation
from cuperm._scatter import scatter, scatter_along_axis

__all__ = [
    "IndexMap",
    "Indices",
    "Permutation",
    "accelerate",
    "add",
    "copy",
    "fuse",
    "permute",
    "profile",
    "scatter",
    "scatter_along_axis",
    "take",
    "take_along_axis",
    "transpose",
]
__version__ = "0.3.0"
