"""The Indices class."""

from typing import Any, Self, final

import numpy as np

from cuperm._arguments import (
    Check,
    axis_length,
    checked_int64,
    checked_mode,
    checked_size,
    is_proxy,
    recorded,
)
from cuperm._backends import Backend, backend_for, backend_named, backend_to_hold
from cuperm._dynamo import is_compiling
from cuperm._indices.validation import on_host
from cuperm._ops.copy import Transpose
from cuperm._ops.epilogue import dtype_name
from cuperm._ops.extents import must_equal
from cuperm._ops.op import Reading


@final
class Indices:
    """Device indices that several calls use, such as the edges of a graph.

    `take` and `scatter` accept it wherever they accept indices. The constructor copies and checks
    the indices on their device, and the object is immutable. What a call derives from the indices,
    such as their sort, is built when it is first needed, shared by later calls and their backward
    passes, and freed with the object.

    Args:
        indices: Integers of any shape, as a torch, CuPy or NumPy array or as nested lists. Negative
            indices count from the end.
        size: The length of the axis that they index.
        pad_index: An index value that `scatter` skips, and for which `take` gives zero.
        check: How to handle an index that is out of range. True waits for the GPU and raises
            ValueError. "assert" does not wait, and fails a device-side assertion; if the indices
            are not on a GPU, it raises ValueError instead. False treats that index as the pad.

    Raises:
        TypeError: An argument has an unsupported type or dtype.
        ValueError: An index is out of range, `size` is negative, or `size` or `pad_index` does not
            fit in an int64.
        RuntimeError: A CUDA graph is being captured, and `check` is True. An object that was made
            during a capture also raises RuntimeError if it is used outside that capture.

    Example:
        >>> import numpy as np
        >>> from cuperm import scatter, take
        >>> groups = Indices(np.array([1, 0, 1]), size=2)
        >>> take(scatter(np.array([1, 2, 4]), groups), groups)
        array([5, 2, 5])
    """

    __module__ = "cuperm"  # Pickles refer to the class by its public path.

    def __init__(
        self, indices: Any, size: int, *, pad_index: int | None = None, check: Check = True
    ) -> None:
        check = checked_mode(check)
        self._array: Any
        self._is_traced = self._is_proxy = is_proxy(indices) or is_proxy(size)
        if self._is_proxy:  # It stands for the whole object.
            options = dict(size=size, pad_index=pad_index, check=check)
            self._array = recorded(_traced, indices, **options)
            self._size, self._reading = size, Reading(pad_index)
            return
        pad = None if pad_index is None else checked_int64(pad_index, "pad_index")
        self._size, self._is_checked = checked_size(size), bool(check)
        self._reading = Reading(pad, False, True, self._is_checked and pad is None)
        backend = backend_to_hold(indices)
        self._array = backend.copy_indices(indices, self._size, self._reading, check)
        self._is_traced = not backend.may_own(self._array, is_new=True)

    @property
    def indices(self) -> Any:
        """A copy of the indices, with their library, device and dtype. Lists give a NumPy array."""
        if self._is_proxy:
            return self._array.indices
        copying = Transpose(tuple(range(self._array.ndim)), (Reading(is_owned=True),))
        return backend_for(self._array).apply(copying, self._array, (), None)

    @property
    def size(self) -> int:
        """The length of the axis that the indices index."""
        return self._size

    def _operand(self) -> Any:
        """Returns the array that a call reads."""
        if is_compiling():
            from cuperm._backends.torch.operators import as_held

            return as_held(self._array)
        # A compiled graph may reuse the memory that it allocates, so nothing can be kept with that.
        if self._is_traced:
            backend: Backend = backend_for(self._array)
            if backend.may_own(self._array, is_new=False):
                self._array = backend.copy_indices(self._array, self._size, self._reading, False)
                self._is_traced = False
        return self._array

    def _suits(self, array: Any, axis: int | None, name: str, own_name: str) -> bool:
        """Raises unless the axis has the right length. Returns False if torch.fx hides that."""
        if (length := axis_length(array, axis, name)) is None or self._is_proxy:
            return False
        if not must_equal(length, self._size):
            raise ValueError(
                f"{own_name} is an Indices of size {self._size}, but axis {axis or 0} of {name} "
                f"has length {length}"
            )
        return True

    def __fx_create_arg__(self, tracer: Any) -> Any:
        if self._is_proxy:
            return self._array.node
        from cuperm._backends.torch.proxies import as_argument

        options = dict(size=self._size, pad_index=self._reading.pad, check=False)
        array = as_argument(self._array, "indices")
        return tracer.create_proxy("call_function", _traced, (array,), options).node

    def __repr__(self) -> str:
        if is_compiling() or self._is_proxy:
            return "Indices"
        array, pad = self._array, self._reading.pad
        described = f"{dtype_name(array.dtype)} of shape {tuple(array.shape)} on {array.device}"
        option = "" if pad is None else f", pad_index={pad}"
        return f"Indices(<{described}>, size={self._size}{option})"

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        # This is a stored format. See "Pickles" in docs/api.md before changing it.
        backend, values = backend_for(self._array), on_host(self.indices, "indices")
        dtype = np.dtype(dtype_name(self._array.dtype))
        return {
            "version": 1,
            # `torch.load` rejects the pickled form of empty `bytes`, but not an empty bytearray.
            "indices": values.astype(dtype.newbyteorder("<")).tobytes() or bytearray(),
            "dtype": dtype.name,
            "shape": tuple(values.shape),
            "library": backend.name,
            "device": backend.stored_device(self._array),
            "size": self._size,
            "pad_index": self._reading.pad,
            "check": self._is_checked,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] != 1:
            raise ValueError(f"this Indices has version {state['version']}; upgrade cuperm")
        dtype = np.dtype(state["dtype"])
        values = np.frombuffer(state["indices"], dtype.newbyteorder("<")).astype(dtype)
        array = backend_named(state["library"]).restored(
            values.reshape(state["shape"]), state["device"]
        )
        options = dict(pad_index=state["pad_index"], check=state["check"])
        Indices.__init__(self, array, state["size"], **options)


def _traced(indices: Any, **options: Any) -> Indices:
    """What a torch.fx graph calls."""
    return Indices(indices, **options)


def refuse_pad(pad_index: object) -> None:
    """For a call that has no plain indices."""
    if pad_index is not None:
        raise TypeError("pad_index applies only to plain indices; pass it to Indices instead")
