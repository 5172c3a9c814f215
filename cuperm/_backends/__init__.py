"""Finds the module that applies operations to an array. Only that module imports the library."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from cuperm._cache import Cache
from cuperm._dynamo import is_compiling, is_imported
from cuperm._ops.op import Op

Array = TypeVar("Array")

appliers: dict[type, Callable[[Op, Any, Any, Any], Any]] = {}


class Ops:
    """Operations that are made once from a key, and so find their caches only once."""

    def __init__(self, make: Callable[[Any], Op]) -> None:
        self.make, self._made = make, Cache()

    def apply(self, key: Any, x: Array, operand: Any, out: Any) -> Array:
        y: Array
        if is_compiling():  # the compiler would guard on the caches, and start over as they fill
            y = backend_for(x).apply(self.make(key), x, operand, out)
        else:
            apply = appliers.get(type(x)) or appliers.setdefault(type(x), backend_for(x).apply)
            y = apply(self._made.get(key) or self._made.add(key, self.make(key)), x, operand, out)
        return y


def backend_for(x: object) -> Any:
    """It has `apply(op, x, operand, out)`, for indices in any form, and `explain(op, x)`.

    For `fuse` it has `situation(x)`, `examples(x)` and `itself`, which runs the function.
    torch's also has `record`, for an x whose rank is not known.
    """
    if is_imported("torch"):
        import torch

        if isinstance(x, (torch.Tensor, torch.fx.Proxy)):
            from cuperm._backends.torch import routing

            return routing
    if isinstance(x, np.ndarray):
        from cuperm._backends import numpy_arrays

        return numpy_arrays
    if is_imported("cupy"):
        import cupy

        if isinstance(x, cupy.ndarray):
            from cuperm._backends import cupy_arrays

            return cupy_arrays
    raise TypeError(
        f"the input is of type {type(x).__name__}; it must be a torch, CuPy or NumPy array"
    )
