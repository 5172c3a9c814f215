"""What it takes to read a DLPack capsule where it lies, copying nothing.

Wrapping it in a CuPy array would cost as much as allocating the result, and even one call through
ctypes is a twentieth of a small permutation.
"""

import ctypes
import sys
from struct import Struct
from typing import Any

import numpy as np

CUDA = 2  # kDLCUDA
MEMORY = memoryview((ctypes.c_char * sys.maxsize).from_address(0))  # to read at any address
POINTER_OFFSET = object.__basicsize__  # CPython keeps a capsule's pointer right after its header

read_pointer: Any = Struct("P").unpack_from
read_tensor = Struct("Pii24xQ").unpack_from  # data, the device's type and index, and byte_offset

_get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def read_pointer_by_api(_: object, at: int) -> tuple[int]:
    return (_get_pointer(at - POINTER_OFFSET, b"dltensor"),)


_sample = np.zeros(1).__dlpack__()
_where = MEMORY, id(_sample) + POINTER_OFFSET
if read_pointer(*_where) != read_pointer_by_api(*_where):
    read_pointer = read_pointer_by_api
