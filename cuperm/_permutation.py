"""The Permutation class."""

import os
from functools import partial
from pathlib import Path
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from cuperm import _files
from cuperm._backends import Ops
from cuperm._dynamo import is_compiling, untraced
from cuperm._index_map import IndexMap, composed
from cuperm._indices.static import StaticIndices, shared_indices
from cuperm._indices.validation import (
    checked_flag,
    checked_indices,
    checked_integer,
    checked_length,
)
from cuperm._ops.static import StaticPermute
from cuperm._reordering import Reordering


class Permutation(Reordering):
    """A fixed reordering of one axis: ``p(x)[..., j] == x[..., p.indices[j]]``.

    `indices` is a list, tuple, range, or one-dimensional NumPy, torch or CuPy array of integers.
    They are checked and copied here, and compiled into a kernel on first use. With
    ``specialize=False`` they stay a run-time table, so a new permutation compiles nothing.

    >>> import numpy as np
    >>> p = Permutation([2, 0, 1])
    >>> p(np.array([10, 20, 30]))
    array([30, 10, 20])
    >>> p.inverse(_)
    array([10, 20, 30])
    """

    __module__ = "cuperm"  # Pickles refer to the class by its public path.

    @untraced
    def __init__(self, indices: Any, *, specialize: bool = True) -> None:
        specialize = checked_flag(specialize, "specialize")
        if isinstance(indices, Permutation):
            indices = indices.indices
        self._adopt(shared_indices(checked_indices(indices), specialize), False)

    def _adopt(self, static: StaticIndices, inverted: bool) -> "Permutation":
        # An inverse is the same indices plus a flag, so that torch.compile can trace its creation.
        self._static = static
        self._inverted = inverted
        self._ops = Ops(partial(StaticPermute, static, inverse=inverted))
        self._inverse: Permutation | None = None
        return self

    @classmethod
    def _of(cls, indices: NDArray[np.int64], specialize: bool = True) -> "Permutation":
        return object.__new__(cls)._adopt(shared_indices(indices, specialize), False)

    @property
    def inverse(self) -> "Permutation":
        """The permutation that undoes this one."""
        if is_compiling():  # Writing to `self` here would cause a recompilation.
            return self._flipped()
        if self._inverse is None:
            self._inverse = self._flipped()
        return self._inverse

    def _flipped(self) -> "Permutation":
        return object.__new__(type(self))._adopt(self._static, not self._inverted)

    @overload
    def then(self, other: "Permutation") -> "Permutation": ...
    @overload
    def then(self, other: IndexMap) -> IndexMap: ...
    @untraced
    def then(self, other: Any) -> Any:
        """One permutation or `IndexMap` equal to ``other(self(x))``, specialized if both are.

        >>> Permutation([2, 0, 1]).then(Permutation.reverse(3))
        Permutation([1, 0, 2])
        """
        if not isinstance(other, Permutation):
            return composed(self, other)
        if len(other) != len(self):
            raise ValueError(f"other has {len(other)} indices; it must have {len(self)}, like this")
        specialize = self._static.specialize and other._static.specialize
        return self._of(self._applied.indices[other._applied.indices], specialize)

    @classmethod
    @untraced
    def random(cls, n: int, seed: int | None = None) -> "Permutation":
        """`torch.randperm` on the CPU, from a generator with this seed or from the global one."""
        import torch

        from cuperm._backends.torch.internals import outside_modes

        generator = None
        if seed is not None:
            if not -(2**63) <= (seed := checked_integer(seed, "seed")) < 2**64:
                raise ValueError(f"seed is {seed}; it must fit in 64 bits")
            generator = torch.Generator().manual_seed(seed)
        with outside_modes():  # A mode such as FakeTensorMode must not apply here.
            drawn = torch.randperm(checked_length(n), generator=generator, device="cpu").numpy()
        return cls._of(drawn)

    @classmethod
    @untraced
    def reverse(cls, n: int) -> "Permutation":
        """As `numpy.flip`."""
        return cls._of(np.arange(checked_length(n))[::-1])

    @classmethod
    @untraced
    def roll(cls, n: int, shift: int) -> "Permutation":
        """As `numpy.roll`.

        >>> Permutation.roll(4, 1)
        Permutation([3, 0, 1, 2])
        """
        n, shift = checked_length(n), checked_integer(shift, "shift")
        return cls._of(np.roll(np.arange(n), shift % max(n, 1)))

    @classmethod
    @untraced
    def bit_reversal(cls, n: int) -> "Permutation":
        """The order of a radix-2 FFT's input. `n` is a power of two.

        >>> Permutation.bit_reversal(8)
        Permutation([0, 4, 2, 6, 1, 5, 3, 7])
        """
        if (n := checked_length(n)) & (n - 1):
            raise ValueError(f"n is {n}; a bit reversal needs a power of two")
        indices = np.zeros(min(n, 1), dtype=np.int64)
        while len(indices) < n:
            indices = np.concatenate([2 * indices, 2 * indices + 1])
        return cls._of(indices)

    @classmethod
    @untraced
    def interleave(cls, n: int, groups: int = 2) -> "Permutation":
        """Takes one from each of `groups` equal parts in turn, as a channel shuffle does.

        >>> Permutation.interleave(6)
        Permutation([0, 3, 1, 4, 2, 5])
        """
        n, groups = checked_length(n), checked_integer(groups, "groups")
        if groups < 1 or n % groups:
            raise ValueError(f"groups is {groups}; it must be positive and divide n, which is {n}")
        return cls._of(np.arange(n).reshape(groups, n // groups).T.ravel())

    @classmethod
    @untraced
    def load(cls, path: str | os.PathLike[str], *, one_based: bool = False) -> "Permutation":
        """Reads a .npy file, a .json list, or text under any other suffix.

        With `one_based`, the file counts from 1, as MATLAB, R, Julia and Fortran do. A file that is
        not plainly one permutation raises ValueError with the cause and the line.
        """
        return cls._of(_files.load(_checked_path(path), checked_flag(one_based, "one_based")))

    @untraced
    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a .npy file, a .json list, or one index a line. A failure leaves the old file."""
        _files.save(_checked_path(path), self._applied.indices)

    def __getstate__(self) -> dict[str, Any]:
        # This is a stored format. See "Pickles" in docs/api.md before changing it.
        return {"indices": self._stored("<u4"), "specialize": self._static.specialize}

    def __setstate__(self, state: dict[str, Any]) -> None:
        indices = checked_indices(np.frombuffer(state["indices"], dtype="<u4"))
        self._adopt(shared_indices(indices, checked_flag(state["specialize"], "specialize")), False)


def _checked_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path is of type {type(path).__name__}; it must be a str or a Path")
    return Path(path)
