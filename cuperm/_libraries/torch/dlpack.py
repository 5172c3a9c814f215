"""Reads an array's address out of its DLPack capsule, copying nothing.

Wrapping the capsule in a CuPy array instead would cost as much as allocating the result.
"""

import ctypes

import numpy as np

_Fields = ctypes.POINTER(ctypes.c_uint64)  # a DLTensor: `data` is field 0, `byte_offset` field 5
_fields_at = _Fields.from_address
_POINTER_OFFSET = object.__basicsize__  # CPython keeps a capsule's pointer right after its header

_get_pointer = ctypes.PYFUNCTYPE(_Fields, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def address_by_api(capsule: object) -> int:
    fields = _get_pointer(capsule, b"dltensor")
    return int(fields[0] + fields[5])


def address_by_layout(capsule: object) -> int:
    """Saves a call through ctypes, which is a twentieth of a whole permutation's host time."""
    fields = _fields_at(id(capsule) + _POINTER_OFFSET)
    address: int = fields[0] + fields[5]
    return address


def _layout_is_as_expected() -> bool:
    capsule = np.zeros(1).__dlpack__()
    stored = ctypes.c_void_p.from_address(id(capsule) + _POINTER_OFFSET).value
    return stored == ctypes.addressof(_get_pointer(capsule, b"dltensor").contents)


capsule_address = address_by_layout if _layout_is_as_expected() else address_by_api
