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
from cuperm._indices.static import Holder, StaticIndices, shared_indices
from cuperm._indices.validation import (
    checked_flag,
    checked_indices,
    checked_integer,
    checked_length,
)
from cuperm._ops.static import StaticPermute
from cuperm._reordering import Reordering


class Permutation(Reordering):
    """A static permutation of one axis, such that ``p(x)[..., j] == x[..., p.indices[j]]``.

    The constructor checks and copies the indices, and the object is immutable. Equality and the
    hash depend only on the indices.

    Args:
        indices: A list, tuple, range, or 1-D NumPy, torch or CuPy array of integers that names each
            position once, or another `Permutation`. Negative indices count from the end.
        specialize: Whether up to 65,536 indices are compiled into the kernel on first use. If
            False, the kernel reads them from a table, so a new permutation needs no kernel of its
            own.

    Raises:
        TypeError: `indices` has an unsupported type or does not hold integers, or `specialize` is
            not a bool.
        ValueError: The indices are not a permutation, are not 1-D, have no values (as in a meta
            tensor), or number 2**31 or more.

    Example:
        >>> import numpy as np
        >>> p = Permutation([2, 0, 1])
        >>> y = p(np.array([10, 20, 30]))
        >>> y
        array([30, 10, 20])
        >>> p.inverse(y)
        array([10, 20, 30])
    """

    __module__ = "cuperm"  # Pickles refer to the class by its public path.

    @untraced
    def __init__(self, indices: Any, *, specialize: bool = True) -> None:
        specialize = checked_flag(specialize, "specialize")
        if isinstance(indices, Permutation):
            indices = indices.indices
        self._adopt(shared_indices(checked_indices(indices), specialize), False)

    def _adopt(
        self, static: StaticIndices, inverted: bool, holder: Holder | None = None
    ) -> "Permutation":
        # An inverse is the same indices plus a flag, so that torch.compile can trace its creation.
        self._static = static
        self._inverted = inverted
        self._holder = Holder() if holder is None else holder
        self._ops = Ops(partial(StaticPermute, static, inverse=inverted, holder=self._holder))
        self._inverse: Permutation | None = None
        return self

    @classmethod
    def _of(cls, indices: NDArray[np.int64], specialize: bool = True) -> "Permutation":
        return object.__new__(cls)._adopt(shared_indices(indices, specialize), False)

    @property
    def inverse(self) -> "Permutation":
        """The `Permutation` that undoes this one. It is computed only once."""
        if is_compiling():  # Writing to `self` here would cause a recompilation.
            return self._flipped()
        if self._inverse is None:
            self._inverse = self._flipped()
        return self._inverse

    def _flipped(self) -> "Permutation":
        return object.__new__(type(self))._adopt(self._static, not self._inverted, self._holder)

    @overload
    def then(self, other: "Permutation") -> "Permutation": ...
    @overload
    def then(self, other: IndexMap) -> IndexMap: ...
    @untraced
    def then(self, other: Any) -> Any:
        """Composes this permutation with another reordering, which is applied second.

        Args:
            other: A `Permutation` or an `IndexMap`.

        Returns:
            One reordering that computes ``other(self(x))``. It is a `Permutation` if `other` is
            one, and otherwise an `IndexMap`. It is specialized only if both parts are.

        Raises:
            TypeError: `other` is neither a `Permutation` nor an `IndexMap`.
            ValueError: The input length of `other` is not ``len(self)``.

        Example:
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
        """Draws a random permutation by calling `torch.randperm` on the CPU.

        Args:
            n: The number of indices.
            seed: The seed of a new generator. If it is None, torch's global generator is used.

        Returns:
            A new `Permutation`.

        Raises:
            TypeError: `n` or `seed` is not an integer.
            ValueError: `n` is negative or is 2**31 or more, or `seed` does not fit in 64 bits.

        Example:
            >>> Permutation.random(100, seed=0) == Permutation.random(100, seed=0)
            True
        """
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
        """Creates the permutation that reverses an axis, as `numpy.flip` does.

        Args:
            n: The number of indices.

        Returns:
            A new `Permutation`.

        Raises:
            TypeError: `n` is not an integer.
            ValueError: `n` is negative or is 2**31 or more.

        Example:
            >>> Permutation.reverse(4)
            Permutation([3, 2, 1, 0])
        """
        return cls._of(np.arange(checked_length(n))[::-1])

    @classmethod
    @untraced
    def roll(cls, n: int, shift: int) -> "Permutation":
        """Creates the permutation that rotates an axis, as `numpy.roll` does.

        Args:
            n: The number of indices.
            shift: The number of positions by which elements move towards the end. It may be
                negative or larger than `n`.

        Returns:
            A new `Permutation`.

        Raises:
            TypeError: `n` or `shift` is not an integer.
            ValueError: `n` is negative or is 2**31 or more.

        Example:
            >>> Permutation.roll(4, 1)
            Permutation([3, 0, 1, 2])
        """
        n, shift = checked_length(n), checked_integer(shift, "shift")
        return cls._of(np.roll(np.arange(n), shift % max(n, 1)))

    @classmethod
    @untraced
    def bit_reversal(cls, n: int) -> "Permutation":
        """Creates the bit-reversal permutation, which is the input order of a radix-2 FFT.

        Args:
            n: The number of indices, which must be a power of two or 0.

        Returns:
            A new `Permutation`.

        Raises:
            TypeError: `n` is not an integer.
            ValueError: `n` is neither 0 nor a power of two below 2**31.

        Example:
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
        """Creates the permutation that torch's `channel_shuffle` applies.

        It splits the axis into equal groups, and takes one element from each group in turn.

        Args:
            n: The number of indices.
            groups: The number of groups.

        Returns:
            A new `Permutation`.

        Raises:
            TypeError: `n` or `groups` is not an integer.
            ValueError: `n` is negative or is 2**31 or more, or `groups` is not a positive divisor
                of `n`.

        Example:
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
        """Reads a permutation from a file. docs/files.md lists the accepted forms.

        Args:
            path: The file to read. The suffix .npy selects a NumPy array, .json selects a JSON
                list, and any other suffix selects text.
            one_based: Whether the file counts from 1, as MATLAB, R, Julia and Fortran do.

        Returns:
            A new `Permutation`.

        Raises:
            TypeError: `path` is not a string or a path, or `one_based` is not a bool.
            OSError: The file cannot be opened or read.
            ValueError: The file does not unambiguously hold one permutation, or is a text or JSON
                file of more than 256 MiB. The message gives the cause and, where possible, the
                line.
        """
        return cls._of(_files.load(_checked_path(path), checked_flag(one_based, "one_based")))

    @untraced
    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the zero-based indices to a file. A failure leaves any old file intact.

        Args:
            path: The file to write. The suffix .npy selects an int64 array, .json selects a JSON
                list, and any other suffix selects text with one index per line.

        Raises:
            TypeError: `path` is not a string or a path.
            OSError: The file cannot be written.
            ValueError: The suffix belongs to another format, such as .pt or .npz, or a text or JSON
                file would be larger than 256 MiB.

        Example:
            >>> import tempfile
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     Permutation([2, 0, 1]).save(folder + "/perm.json")
            ...     Permutation.load(folder + "/perm.json")
            Permutation([2, 0, 1])
        """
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
