"""What the public functions share in reading their arguments."""

import sys
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from cuperm._backends import Array, backend_for
from cuperm._dynamo import is_compiling, is_imported
from cuperm._indices.validation import checked_integer
from cuperm._ops.extents import is_known

Check = bool | Literal["assert"]

ASSERT: Check = "assert"  # A literal is this very object, so it needs no further check.


def checked_mode(check: object) -> Check:
    if isinstance(check, str) and check == "assert":
        return "assert"
    if not isinstance(check, bool | np.bool_):
        raise TypeError(f'check is {check!r:.60}; it must be True, False or "assert"')
    return bool(check)


def is_symbolic(number: object) -> bool:
    """torch.export passes a dynamic size as a SymInt, which cannot be part of a cache's key."""
    return type(number).__name__ == "SymInt"


def checked_int64(number: Any, name: str) -> Any:
    if type(number) is not int:
        if is_symbolic(number):
            return number
        checked_integer(number, name)
        number = int(number)  # Here torch.jit.trace warns that the value becomes a constant.
    if not is_compiling() and not -(2**63) <= number < 2**63:
        raise ValueError(f"{name} is {number}; it must fit in an int64")
    return number


def checked_size(size: Any) -> Any:
    if is_known((size := checked_int64(size, "size")) < 0):
        raise ValueError(f"size is {size}; it must not be negative")
    return size


def axis_length(array: Any, axis: int | None, name: str) -> Any:
    """Returns the length of an axis, or None under `torch.fx.symbolic_trace`."""
    shape = getattr(array, "shape", None)
    if isinstance(shape, tuple):
        if not -len(shape) <= (axis := axis or 0) < len(shape):
            raise np.exceptions.AxisError(axis, len(shape), name)
        length = shape[axis]
        return length if type(length) is int else checked_int64(length, name)
    if not is_proxy(array):
        raise TypeError(
            f"{name} is of type {type(array).__name__}; it must be a torch, CuPy or NumPy array"
        )
    return None


def is_proxy(value: object) -> bool:
    """Returns whether `torch.fx.symbolic_trace` has put the value in the place of another."""
    if is_compiling() or not is_imported("torch"):
        return False
    return isinstance(value, sys.modules["torch"].fx.Proxy)


def recorded(function: Callable[..., Array], x: Array, *indices: Any, **options: Any) -> Array:
    """Records the call as one node of a torch.fx graph."""
    if not any(map(is_proxy, (x, *indices, *options.values()))):
        backend_for(x)  # This raises for a value that only looks like an array.
    from cuperm._backends.torch.proxies import as_argument, record

    if options.get("source") is not None:
        options["source"] = as_argument(options["source"], "source")
    y: Array = record(function, x, *[as_argument(each, "indices") for each in indices], **options)
    return y
