"""Reads a .npy file, and validates everything that its header claims."""

import os
from math import prod
from typing import BinaryIO

import numpy as np
from numpy.lib import format as npy_format

from cuperm._files.found import Found, UnreadableError
from cuperm._indices.validation import MAX_LENGTH


def read(file: BinaryIO) -> Found:
    size = os.fstat(file.fileno()).st_size
    if not size:
        raise UnreadableError("it is empty")
    try:
        if npy_format.read_magic(file) == (1, 0):
            shape, _, dtype = npy_format.read_array_header_1_0(file)
        else:
            shape, _, dtype = npy_format.read_array_header_2_0(file)
    except Exception:  # The header is parsed as Python, which can raise many kinds of error.
        raise UnreadableError(
            "it has no valid .npy header; numpy.save writes one, and a pickle is never loaded"
        ) from None
    if dtype.hasobject:
        raise UnreadableError("it holds pickled objects, which are never loaded; save integers")
    if dtype.kind not in "iuf":
        raise UnreadableError(f"it has dtype {dtype}; it must hold whole numbers")
    if not (len(shape) == 1 or (len(shape) == 2 and 1 in shape)) or min(shape) < 0:
        raise UnreadableError(f"it has shape {shape}; it must be one row or one column")
    n, held = prod(shape), size - file.tell()
    if n * dtype.itemsize != held:
        cause = "it is cut short" if n * dtype.itemsize > held else "more follows its array"
        raise UnreadableError(
            f"{cause}: its header promises {n * dtype.itemsize:,} bytes, and it holds {held:,}"
        )
    if n > MAX_LENGTH:
        raise UnreadableError(f"it has {n:,} indices; the limit is {MAX_LENGTH:,}")
    return Found(np.fromfile(file, dtype, n))
