"""The base class of `Permutation` and `IndexMap`."""

from typing import Any, Never

import numpy as np
from numpy.typing import NDArray

from cuperm._backends import Array, Ops, backend_for
from cuperm._dynamo import is_compiling, untraced
from cuperm._indices.static import StaticIndices
from cuperm._indices.validation import checked_integer
from cuperm._torch_spellings import hides_catch_alls, refuse_keywords


class Reordering:
    """Static indices that can be applied to one axis of an array."""

    # While it traces `inverse`, torch 2.11 calls `hash` and `len` on an uninitialised instance.
    _static = StaticIndices(np.empty(0, np.int64), specialize=True)
    _inverted = _is_map = False
    _ops: Ops
    _public_indices: NDArray[np.int64] | None = None

    @property
    def _applied(self) -> StaticIndices:
        return self._static.inverse if self._inverted else self._static

    @hides_catch_alls
    def __call__(
        self, x: Array, axis: int = -1, *, out: Array | None = None, **unknown: Never
    ) -> Array:
        """Reorders one axis, so that ``y[..., j, ...] == x[..., self.indices[j], ...]``.

        Args:
            x: A torch, CuPy or NumPy array.
            axis: The axis to reorder. Its length must be ``len(self)`` for a `Permutation`, and
                `size` for an `IndexMap`.
            out: An array to write the result to. It must have the result's shape, dtype, library
                and device, and it may overlap `x` or be `x` itself.

        Returns:
            `out` if it was passed, and otherwise a new C-contiguous array. Its length along `axis`
            is ``len(self)``.

        Raises:
            TypeError: An argument has an unsupported type or dtype.
            ValueError: The axis has the wrong length, or `out` has the wrong shape or device, is
                read-only or overlaps itself.
            numpy.exceptions.AxisError: `axis` is out of range.
            RuntimeError: `out` is passed although a gradient is required, or the first upload of an
                index table happens during CUDA graph capture.
        """
        if unknown:
            refuse_keywords(self.__call__, unknown)
        if type(axis) is not int:
            axis = checked_integer(axis, "axis")
        return self._ops.apply(axis, x, (), out)

    def explain(self, x: Any, axis: int = -1) -> str:
        """Describes how ``self(x, axis)`` would run.

        Args:
            x: A torch, CuPy or NumPy array.
            axis: The axis to reorder.

        Returns:
            Text that says which kernel runs and why, and what structure was found in the indices.

        Raises:
            TypeError: An argument has an unsupported type or dtype.
            ValueError: The axis has the wrong length.
            numpy.exceptions.AxisError: `axis` is out of range.
        """
        kernels = backend_for(x).explain(self._ops.make(checked_integer(axis, "axis")), x)
        return f"{kernels}\nstructure found: {self._applied.stats or self._applied.structure}"

    @property
    @untraced
    def indices(self) -> NDArray[np.int64]:
        """The indices, as a read-only int64 NumPy array.

        Negative indices have been converted to count from the start. A masked position of an
        `IndexMap` holds 0.
        """
        # This is a copy because the read-only flag can be cleared, which torch.compile does to
        # every array that it sees.
        if self._public_indices is None or self._public_indices.flags.writeable:
            self._public_indices = np.maximum(self._applied.indices, 0)
            self._public_indices.flags.writeable = False
        return self._public_indices

    @untraced
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        """Returns `indices` for `numpy.asarray`. Raises TypeError if any position is masked."""
        if self._static.stats and self._static.stats.fills:
            raise TypeError("a map with a mask is not a single array; use its indices and mask")
        return np.array(self.indices, dtype, copy=copy)

    def __len__(self) -> int:
        """Returns the number of indices, which is the length of the axis in the result."""
        return self._static.length

    def __eq__(self, other: object) -> bool:
        """Compares the indices, size and mask. A `Permutation` never equals an `IndexMap`."""
        if not isinstance(other, Reordering) or other._is_map != self._is_map:
            return NotImplemented
        ours, theirs = self._applied, other._applied
        return ours.size == theirs.size and np.array_equal(ours.indices, theirs.indices)

    def __hash__(self) -> int:
        return self._applied.hashed

    def __repr__(self) -> str:
        if is_compiling():  # vmap calls `repr` to name the function in its error messages.
            return type(self).__name__
        option = "" if self._static.specialize else ", specialize=False"
        return f"{type(self).__name__}({self._arguments()}{option})"

    def _arguments(self) -> str:
        return self._listed(np.maximum(self._applied.indices[:40], 0), "indices")

    def _stored(self, dtype: str) -> bytes | bytearray:
        # `torch.load` rejects the pickled form of empty `bytes`, but accepts an empty bytearray.
        return self._applied.indices.astype(dtype).tobytes() or bytearray()

    def _listed(self, values: NDArray[Any], noun: str) -> str:
        if len(self) <= 40:
            return str(values.tolist())
        return f"[{', '.join(map(str, values[:8]))}, ... {len(self):,} {noun}]"
