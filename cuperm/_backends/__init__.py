"""Finds the back end for an array. Only a back end imports its array library."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from cuperm._cache import Cache
from cuperm._dynamo import is_compiling, is_imported
from cuperm._ops.op import Check, Op, Operands, Reading

Array = TypeVar("Array")


class Backend(Protocol):
    """The module that applies operations to one library's arrays."""

    name: str

    def apply(self, op: Op, x: Any, operands: Operands, out: Any) -> Any:
        """The result, which is `out` unless that is None. Indices may come in any form."""

    def explain(self, op: Op, x: Any) -> str:
        """Says what `apply` would run for an operation that has no operands."""

    def copy_indices(self, indices: Any, size: int, reading: Reading, check: Check) -> Any:
        """The checked copy that an `Indices` holds. On a GPU it has an owner, unless traced."""

    def may_own(self, indices: Any, is_new: bool) -> bool:
        """Whether `copy_indices` would give these an owner now, if they need one at all.

        Only indices that are new in a CUDA graph capture may get an owner that belongs to it.
        """

    def stored_device(self, x: Any) -> object:
        """What stands for x's device in a pickle."""

    def restored(self, values: NDArray[Any], device: Any) -> Any:
        """The values as an array on what `stored_device` gave."""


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


def backend_named(name: str) -> Backend:
    modules = {"torch": "torch.routing", "cupy": "cupy_arrays", "numpy": "numpy_arrays"}
    backend: Backend = import_module(f"cuperm._backends.{modules[name]}")
    return backend


def backend_to_hold(indices: object) -> Backend:
    """Indices that are no array become a NumPy array, or under torch.compile a tensor."""
    if is_compiling():
        from cuperm._backends.torch import routing

        return routing
    return _found(indices) or backend_named("numpy")


def backend_for(x: object) -> Backend:
    if (backend := _found(x)) is None:
        raise TypeError(
            f"the input is of type {type(x).__name__}; it must be a torch, CuPy or NumPy array"
        )
    return backend


def _found(x: object) -> Backend | None:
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
    return None
