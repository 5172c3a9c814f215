"""The IndexMap class."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuperm._backends import Array, Ops
from cuperm._dynamo import untraced
from cuperm._indices.static import shared_indices
from cuperm._indices.statistics import FILL
from cuperm._indices.validation import checked_flag, checked_integer, checked_length, checked_map
from cuperm._ops.static import StaticPermute, StaticTake
from cuperm._reordering import Reordering


class IndexMap(Reordering):
    """Fixed indices that may drop, repeat or pad: ``m(x)[..., j] == x[..., m.indices[j]]``.

    `size` is the length of the axis that it reads. Where `mask` is False the result is zero,
    whatever the index there. The indices are copied and compiled in as a `Permutation`'s are.

    >>> import numpy as np
    >>> m = IndexMap([2, 2, 0, 0], size=3, mask=[True, True, True, False])
    >>> m(np.array([10, 20, 30]))
    array([30, 30, 10,  0])
    >>> m.adjoint(np.array([1, 2, 3, 4]))
    array([3, 0, 3])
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
        kind = StaticTake if static.stats else StaticPermute
        self._ops, self._adjoints = (Ops(partial(kind, static, inverse=i)) for i in (False, True))
        return self

    def adjoint(self, y: Array, axis: int = -1, *, out: Array | None = None) -> Array:
        """Each place gets the sum of the places of `y` that came from it, or zero.

        This is the map's backward pass. Without repeats it moves bits. With them it adds, in the
        same order on every run, and 16-bit floats are added in float32 and rounded once.
        """
        if type(axis) is not int:
            axis = checked_integer(axis, "axis")
        return self._adjoints.apply(axis, y, (), out)

    @untraced
    def then(self, other: Any) -> "IndexMap":
        """One map equal to ``other(self(x))``, where `other` may be a `Permutation`.

        >>> IndexMap([3, 1], size=4).then(IndexMap([1, 1, 0], size=2))
        IndexMap([1, 1, 3], size=4)
        """
        return composed(self, other)

    @property
    def size(self) -> int:
        """The length of the axis that it reads."""
        return self._static.size

    @property
    @untraced
    def mask(self) -> NDArray[np.bool_] | None:
        """False where the result is zero and `indices` reads 0; None if there is no such place."""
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
        raise ValueError(f"other reads {after.size} places, and this gives {before.length}")
    # FILL is -1, so a FILL in `after` selects the appended FILL.
    indices = np.append(before.indices, FILL)[after.indices]
    specialize = before.specialize and after.specialize
    return object.__new__(IndexMap)._adopt(indices, before.size, specialize)
