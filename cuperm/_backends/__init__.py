"""Finds the back end for an array. Only a back end imports its array library."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import numpy as np

from cuperm._cache import Cache
from cuperm._dynamo import is_compiling, is_imported
from cuperm._ops.op import Op, Operands

Array = TypeVar("Array")


class Backend(Protocol):
    """The module that applies operations to one library's arrays."""

    name: str

    def apply(self, op: Op, x: Any, operands: Operands, out: Any) -> Any:
        """The result, which is `out` unless that is None. Indices may come in any form."""

    def explain(self, op: Op, x: Any) -> str:
        """Says what `apply` would run for an operation that has no operands."""


appliers: dict[type, Callable[[Op, Any, Operands, Any], Any]] = {}  # by the type of x


class Ops:
    """Operations that are made once for each key, and so find their calls only once."""

    def __init__(self, make: Callable[[Any], Op]) -> None:
        self.make, self._made = make, Cache()

    def apply(self, key: Any, x: Array, operands: Operands, out: Any) -> Array:
        y: Array
        if is_compiling():  # the compiler would guard on the caches, and start over as they fill
            y = backend_for(x).apply(self.make(key), x, operands, out)
        else:
            apply = appliers.get(type(x)) or appliers.setdefault(type(x), backend_for(x).apply)
            y = apply(self._made.get(key) or self._made.add(key, self.make(key)), x, operands, out)
        return y


def backend_for(x: object) -> Backend:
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
