"""The IndexMap class."""

from functools import partial
from typing import Any, Never

import numpy as np
from numpy.typing import NDArray

from cuperm._backends import Array, Ops
from cuperm._dynamo import untraced
from cuperm._indices.static import Holder, shared_indices
from cuperm._indices.statistics import FILL
from cuperm._indices.validation import checked_flag, checked_integer, checked_length, checked_map
from cuperm._ops.static import StaticPermute, StaticTake
from cuperm._reordering import Reordering
from cuperm._torch_spellings import hides_catch_alls, refuse_keywords


class IndexMap(Reordering):
    """Static indices that may drop elements, repeat them or pad with zeros.

    A map `m` computes ``m(x)[..., j] == x[..., m.indices[j]]``, except at masked positions. The
    constructor checks and copies the indices, and the object is immutable. Equality and the hash
    depend on the size, the mask and the indices.

    Args:
        indices: A list, tuple, range, or 1-D NumPy, torch or CuPy array of integers, or a
            `Permutation`. It may have any length below 2**31. Negative indices count from the end.
        size: The length of the input axis.
        mask: One boolean for each index. Where it is False, the output element is zero and the
            index may have any value. None masks nothing.
        specialize: Whether up to 65,536 indices are compiled into the kernel on first use. If
            False, the kernel reads them from a table, so a new map needs no kernel of its own.

    Raises:
        TypeError: An argument has an unsupported type or dtype.
        ValueError: An unmasked index is out of range, `indices` or `mask` is not 1-D, their lengths
            differ, or `size` is negative or is 2**31 or more.

    Example:
        >>> import numpy as np
        >>> m = IndexMap([2, 2, 0, 0], size=3, mask=[True, True, True, False])
        >>> m(np.array([10, 20, 30]))
        array([30, 30, 10,  0])
    """

    __module__ = "cuperm"  # Pickles refer to the class by its public path.
    _is_map = True

    @untraced
    def __init__(self, indices: Any, size: int, *, mask: Any = None, specialize: bool = True):
        size, specialize = checked_length(size, "size"), checked_flag(specialize, "specialize")
        if isinstance(indices, Reordering) and not indices._is_map:
            indices = indices.indices
        self._adopt(checked_map(indices, size, mask), size, specialize)

    def _adopt(self, indices: NDArray[np.int64], size: int, specialize: bool) -> "IndexMap":
        self._static = static = shared_indices(indices, specialize, size)
        kind, holder = StaticTake if static.stats else StaticPermute, Holder()
        self._ops, self._adjoints = (
            Ops(partial(kind, static, inverse=i, holder=holder)) for i in (False, True)
        )
        return self

    @hides_catch_alls
    def adjoint(
        self, y: Array, axis: int = -1, *, out: Array | None = None, **unknown: Never
    ) -> Array:
        """Applies the adjoint of the map, which is also its backward pass.

        Position `i` of the result is the sum of the elements of `y` whose index is `i`, or zero if
        there are none. If no index repeats, this only moves bits. Otherwise it adds in the same
        order on every run, and 16-bit floats are added in float32 and rounded once.

        Args:
            y: A torch, CuPy or NumPy array. If indices repeat, it must have a dtype that `add`
                accepts, complex64 or complex128, and it must not be a NumPy masked array.
            axis: The axis to reorder. Its length must be ``len(self)``.
            out: An array to write the result to. It must have the result's shape, dtype, library
                and device, and it may overlap the input.

        Returns:
            `out` if it was passed, and otherwise a new C-contiguous array. Its length along `axis`
            is `size`.

        Raises:
            TypeError: An argument has an unsupported type or dtype.
            ValueError: The axis has the wrong length, or `out` has the wrong shape or device, is
                read-only or overlaps itself.
            numpy.exceptions.AxisError: `axis` is out of range.
            RuntimeError: `out` is passed although a gradient is required, or the first upload of an
                index table happens during CUDA graph capture.

        Example:
            >>> import numpy as np
            >>> IndexMap([2, 2, 0], size=3).adjoint(np.array([1, 2, 4]))
            array([4, 0, 3])
        """
        if unknown:
            refuse_keywords(self.adjoint, unknown)
        if type(axis) is not int:
            axis = checked_integer(axis, "axis")
        return self._adjoints.apply(axis, y, (), out)

    @untraced
    def then(self, other: Any) -> "IndexMap":
        """Composes this map with another reordering, which is applied second.

        Args:
            other: An `IndexMap` or a `Permutation`.

        Returns:
            One `IndexMap` that computes ``other(self(x))``. It is specialized only if both parts
            are.

        Raises:
            TypeError: `other` is neither a `Permutation` nor an `IndexMap`.
            ValueError: The input length of `other` is not ``len(self)``.

        Example:
            >>> IndexMap([3, 1], size=4).then(IndexMap([1, 1, 0], size=2))
            IndexMap([1, 1, 3], size=4)
        """
        return composed(self, other)

    @property
    def size(self) -> int:
        """The length of the input axis."""
        return self._static.size

    @property
    @untraced
    def mask(self) -> NDArray[np.bool_] | None:
        """A read-only boolean NumPy array that is False where the result is padded with zero.

        It is None if no position is masked.
        """
        if not (self._static.stats and self._static.stats.fills):
            return None
        mask: NDArray[np.bool_] = self._static.indices != FILL
        mask.flags.writeable = False
        return mask

    def _arguments(self) -> str:
        flags = "" if (mask := self.mask) is None else f", mask={self._listed(mask, 'flags')}"
        return f"{super()._arguments()}, size={self.size}{flags}"

    def __getstate__(self) -> dict[str, Any]:
        # This is a stored format. See "Pickles" in docs/api.md before changing it.
        indices, specialize = self._stored("<i4"), self._static.specialize
        return {"version": 1, "indices": indices, "size": self.size, "specialize": specialize}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] != 1:
            raise ValueError(f"this IndexMap has version {state['version']}; upgrade cuperm")
        indices = np.frombuffer(state["indices"], dtype="<i4")
        IndexMap.__init__(
            self, indices, state["size"], mask=indices != FILL, specialize=state["specialize"]
        )


def composed(first: Reordering, other: object) -> IndexMap:
    """Returns the map that computes ``other(first(x))``."""
    if not isinstance(other, Reordering):
        raise TypeError(
            f"other is of type {type(other).__name__}; it must be a Permutation or an IndexMap"
        )
    before, after = first._applied, other._applied
    if after.size != before.length:
        raise ValueError(f"other takes length {after.size}, but this gives length {before.length}")
    # FILL is -1, so a FILL in `after` selects the appended FILL.
    indices = np.append(before.indices, FILL)[after.indices]
    specialize = before.specialize and after.specialize
    return object.__new__(IndexMap)._adopt(indices, before.size, specialize)
