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

read_capsule: Any = Struct("PP").unpack_from  # its pointer, and the address of its name

_TENSOR = "Pii24xQ"  # data, the device's type and index, and byte_offset
_LAYOUTS = {b"dltensor": _TENSOR, b"dltensor_versioned": f"32x{_TENSOR}"}


class _Readers(dict[int, Any]):
    """Functions that unpack the tensor in a capsule, by the address of the capsule's name."""

    def __missing__(self, address: int) -> Any:
        if (name := ctypes.string_at(address)) not in _LAYOUTS:
            raise TypeError(f"torch gave a DLPack capsule called {name!r}; upgrade cuperm")
        return self.setdefault(address, Struct(_LAYOUTS[name]).unpack_from)


readers = _Readers()

_Address = ctypes.c_void_p
_get_name = ctypes.PYFUNCTYPE(_Address, _Address)(("PyCapsule_GetName", ctypes.pythonapi))
_get_pointer = ctypes.PYFUNCTYPE(_Address, _Address, _Address)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def read_capsule_by_api(_: object, at: int) -> tuple[int, int]:
    name = _get_name(capsule := at - POINTER_OFFSET)
    return _get_pointer(capsule, name), name


_sample = np.zeros(1).__dlpack__()
_where = MEMORY, id(_sample) + POINTER_OFFSET
if read_capsule(*_where) != read_capsule_by_api(*_where):
    read_capsule = read_capsule_by_api
