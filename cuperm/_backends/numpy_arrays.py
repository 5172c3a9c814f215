"""NumPy arrays, which NumPy itself reorders."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuperm._dynamo import untraced
from cuperm._indices.device import unbroadcast_index
from cuperm._indices.statistics import FILL
from cuperm._layout import Layout
from cuperm._ops import rules
from cuperm._ops.device import Take
from cuperm._ops.op import Check, Op, Operands, Reading
from cuperm._ops.scatter import Scatter, ScatterInto

name = "numpy"


class _Primitives:
    xp = np

    def take(self, x: NDArray[Any], indices: Any, axis: int) -> Any:
        return x.take(indices, axis)

    def transpose(self, x: NDArray[Any], axes: tuple[int, ...]) -> Any:
        return x.transpose(axes).copy(order="C")

    def add(self, a: NDArray[Any], b: NDArray[Any]) -> Any:
        with np.errstate(all="ignore"):  # a GPU overflows in silence too
            return np.asanyarray(np.add(a, b, order="C"))

    def take_or_fill(self, x: NDArray[Any], indices: Any, axis: int) -> Any:
        if not x.shape[axis]:  # there is no element to read instead
            shape = (*x.shape[:axis], len(indices), *x.shape[axis + 1 :])
            return np.zeros_like(x, shape=shape, order="C")
        y = x.take(np.maximum(indices, 0), axis)
        y[(slice(None),) * axis + (indices == FILL,)] = np.zeros((), x.dtype)
        return y

    def add_at(self, x: NDArray[Any], indices: Any, size: int, axis: int) -> Any:
        if isinstance(x, np.ma.MaskedArray):
            raise TypeError("y is a masked array, which an adjoint cannot add; pass y.filled(0)")
        is_narrow = x.dtype.name in ("float16", "bfloat16")
        terms = x.swapaxes(0, axis).astype("f4" if is_narrow else x.dtype, copy=False)
        totals = np.zeros_like(terms, shape=(size + 1, *terms.shape[1:]))  # with a row for FILL
        with np.errstate(all="ignore"):
            np.add.at(totals, indices, terms)
            return totals[:-1].swapaxes(0, axis).astype(x.dtype, order="C")

    def positions(self, indices: NDArray[Any], size: int, pad: int | None) -> Any:
        stored = indices[unbroadcast_index(indices.strides)]
        is_valid = (stored >= -size) & (stored < size) & (True if pad is None else stored != pad)
        positions = np.where(is_valid, stored.astype(np.int64) % max(size, 1), FILL)
        return np.broadcast_to(positions, indices.shape)

    def inverted(self, positions: NDArray[Any], axis: int) -> Any:
        return positions.argsort(axis)

    def take_along(self, x: NDArray[Any], positions: Any, axis: int) -> Any:
        return np.asanyarray(np.take_along_axis(x, positions, axis), order="C")

    def take_along_or_fill(self, x: NDArray[Any], positions: Any, axis: int) -> Any:
        if not x.shape[axis]:  # there is no element to read instead
            x = np.zeros_like(x, shape=(*x.shape[:axis], 1, *x.shape[axis + 1 :]))
        y = self.take_along(x, positions, axis)
        y[np.broadcast_to(positions == FILL, y.shape)] = np.zeros((), x.dtype)
        return y

    def reduce_at(self, totals: Any, positions: Any, terms: Any, axis: int, reduce: str) -> Any:
        at = list(np.indices(terms.shape, sparse=True))
        at[axis] = positions
        if terms.size:  # `at` is many times faster on one axis
            offsets = np.ravel_multi_index(at, totals.shape).ravel()
            (np.add if reduce == "sum" else np.maximum).at(totals.ravel(), offsets, terms.ravel())
        return totals

    def cast(self, x: NDArray[Any], dtype: Any) -> Any:
        return x.astype(dtype, copy=False)

    def raw(self, x: NDArray[Any]) -> Any:
        return x

    def is_concrete(self, x: NDArray[Any]) -> bool:
        return True


@untraced
def apply(op: Op, x: NDArray[Any], operands: Operands, out: Any) -> Any:
    rules.check_library(np.ndarray, op, operands, out)
    _check(op, x, operands := op.through_host(x, *operands), out)
    if isinstance(op, Scatter):
        y = _scattered(op, x, operands, out)
    else:
        y = op.reference(_Primitives(), x, *op.in_bounds(_Primitives(), x, *operands))
    if out is None or y is out:
        return y
    out[...] = y
    return out


def _scattered(op: Scatter, x: NDArray[Any], operands: Operands, out: Any) -> Any:
    for name, array in (op.named(x, operands) | {op.output_name: out}).items():
        if isinstance(array, np.ma.MaskedArray):
            name = op.input_name if name == "x" else name
            raise TypeError(f"{name} is a masked array, which scatter does not take; fill it first")
    plain = [np.asarray(each) for each in (x, *operands)]  # a matrix has other operators
    with np.errstate(all="ignore"):  # a GPU overflows in silence too
        if isinstance(op, ScatterInto):
            op.update(_Primitives(), np.asarray(out), *plain)
            return out
        return np.ascontiguousarray(op.reference(_Primitives(), *plain))


@untraced
def copy_indices(indices: Any, size: int, reading: Reading, check: Check) -> Any:
    """The indices may also be anything that `take` copies through the host."""
    (values,) = Take(0, False, reading.pad, check).through_host(np.empty((size, 0), "u1"), indices)
    return np.array(values, order="C")


def may_own(indices: Any, is_new: bool) -> bool:
    return True


def stored_device(x: Any) -> None:
    return None


def restored(values: NDArray[Any], device: None) -> Any:
    return values


def explain(op: Op, x: NDArray[Any]) -> str:
    _check(op, x, (), None)
    return "no kernel: x is a NumPy array, so NumPy reorders it"


def _check(op: Op, x: NDArray[Any], operands: Operands, out: Any) -> None:
    rules.check_numpy_dtype(x.dtype, op.input_name)
    shape = op.result(x, *operands)
    if out is not None:
        rules.check_like(x, shape, out, op.output_name)
        rules.check_out_layout(Layout(out.shape, out.strides, out.itemsize, 0), op.output_name)
        if not out.flags.writeable:
            raise ValueError(f"{op.output_name} is read-only; it must be writable")
