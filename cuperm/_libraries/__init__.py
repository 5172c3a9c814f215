"""Finds the module that applies operations to an array. Only that module imports the library."""

from collections import OrderedDict
from typing import Any, Protocol

import numpy as np

from cuperm._dynamo import is_compiling, is_imported
from cuperm._ops.op import Op, remember


class Adapter(Protocol):
    def apply(self, op: Op, x: Any, operand: Any, out: Any) -> Any: ...
    def explain(self, op: Op, x: Any) -> str: ...

    def plain_indices(self, indices: Any, x: Any) -> Any:
        """An Order for this one call, or the operand of a `ByChecked`."""


_adapters: dict[type, Adapter] = {}


def apply(ops: OrderedDict[Any, Op], how: tuple[Any, ...], x: Any, operand: Any, out: Any) -> Any:
    """`how` is an Op's class and arguments. `ops` keeps it, with the cache that it has found."""
    if is_compiling():  # the compiler would guard on the caches, and start over as they fill
        return _find_adapter(x).apply(how[0](*how[1:]), x, operand, out)
    op = ops.get(how) or remember(ops, how, how[0](*how[1:]))
    return (_adapters.get(type(x)) or adapter_for(x)).apply(op, x, operand, out)


def adapter_for(x: object) -> Adapter:
    if is_compiling():
        return _find_adapter(x)
    return _adapters.get(type(x)) or _adapters.setdefault(type(x), _find_adapter(x))


def _find_adapter(x: object) -> Adapter:
    if is_imported("torch"):
        import torch

        if isinstance(x, torch.Tensor):
            from cuperm._libraries.torch import routing

            return routing
    if isinstance(x, np.ndarray):
        from cuperm._libraries import numpy_arrays

        return numpy_arrays
    if is_imported("cupy"):
        import cupy

        if isinstance(x, cupy.ndarray):
            from cuperm._libraries import cupy_arrays

            return cupy_arrays
    raise TypeError(
        f"the input is of type {type(x).__name__}; it must be a torch, CuPy or NumPy array"
    )
