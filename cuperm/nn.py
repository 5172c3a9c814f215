"""A permutation as a torch module.

Importing this module registers cuperm's operators with torch, and allows `torch.load` to create
`Permutation`, `IndexMap` and `Indices` objects.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, Never, Self

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from cuperm._backends.torch import buffers
from cuperm._backends.torch.checks import check_indices
from cuperm._backends.torch.internals import assert_on_device
from cuperm._backends.torch.routing import apply
from cuperm._index_map import IndexMap
from cuperm._indices.validation import checked_flag, checked_integer, has_values
from cuperm._ops.device import DevicePermute
from cuperm._owned_indices import Indices
from cuperm._permutation import Permutation
from cuperm._torch_spellings import hides_catch_alls, refuse_keywords

__all__ = ["Permute"]

_op = cache(DevicePermute)
_NEVER_FILLED = (
    "the buffer of this Permute was never filled with a permutation; load a state_dict that holds "
    "it, or build the module from indices with values"
)

# These classes are safe to unpickle, because they validate their state.
torch.serialization.add_safe_globals([Permutation, IndexMap, Indices])


class Permute(torch.nn.Module):
    """A module that reorders one axis by a permutation that it keeps in an int64 buffer.

    The buffer is saved and loaded with the model. The kernels read it on the device at every call,
    so anything that writes to it takes effect. Every call also asserts that it holds a permutation,
    as `cuperm.permute` does with ``check="assert"``.

    Args:
        perm: A `Permutation`, or any indices that `Permutation` accepts. It may also be a meta or
            fake tensor, in which case the buffer must be filled before the first call.
        axis: The axis to reorder.
        name: The name of the buffer, and therefore its key in the state_dict.
        persistent: Whether the buffer is part of the state_dict.

    Raises:
        TypeError: An argument has an unsupported type or dtype.
        ValueError: `perm` is not a 1-D permutation, or `name` is not a valid name for a buffer.

    Example:
        >>> layer = Permute([2, 0, 1])
        >>> y = layer(torch.tensor([10, 20, 30]))
        >>> y
        tensor([30, 10, 20])
        >>> layer.inverse(y)
        tensor([10, 20, 30])
    """

    @hides_catch_alls
    def __init__(
        self,
        perm: Any,
        axis: int = -1,
        *,
        name: str = "indices",
        persistent: bool = True,
        **unknown: Never,
    ) -> None:
        if unknown:
            refuse_keywords(Permute, unknown)
        super().__init__()
        self.axis = checked_integer(axis, "axis")
        self._name = name
        self._initial: Permutation | None = None
        if isinstance(perm, Tensor) and not has_values(perm):
            check_indices(perm)
            if perm.ndim != 1:
                raise ValueError(f"perm has shape {tuple(perm.shape)}; it must have one dimension")
            buffer = torch.empty_like(perm, dtype=torch.int64)
        else:
            self._initial = Permutation(perm, specialize=False)
            device = perm.device if isinstance(perm, Tensor) and not perm.is_cpu else None
            buffer = torch.tensor(self._initial.indices, device=device)
        try:
            self.register_buffer(name, buffer, checked_flag(persistent, "persistent"))
        except KeyError as error:
            raise ValueError(
                f"name is {name!r}, which cannot be a buffer's: {error.args[0]}"
            ) from None
        # This is True if the buffer has lacked values and is not known to have been filled since.
        self._may_be_unfilled = not has_values(buffer)

    def forward(self, x: Tensor) -> Tensor:
        """Applies the permutation.

        Args:
            x: A tensor whose length along the module's axis is that of the permutation.

        Returns:
            A new contiguous tensor with the shape and dtype of `x`.

        Raises:
            TypeError: The input is not a dense tensor.
            ValueError: The axis has the wrong length, or the buffer was never filled. A buffer that
                does not hold a permutation also raises this on a CPU, and fails a device-side
                assertion on a GPU.
            numpy.exceptions.AxisError: The module's axis is out of range.
        """
        return _reordered(self, x, False)

    def inverse(self, y: Tensor) -> Tensor:
        """Undoes `forward`.

        Args:
            y: A tensor whose length along the module's axis is that of the permutation.

        Returns:
            A new contiguous tensor with the shape and dtype of `y`.

        Raises:
            TypeError: The input is not a dense tensor.
            ValueError: The axis has the wrong length, or the buffer was never filled. A buffer that
                does not hold a permutation also raises this on a CPU, and fails a device-side
                assertion on a GPU.
            numpy.exceptions.AxisError: The module's axis is out of range.
        """
        return _reordered(self, y, True)

    def reset_parameters(self) -> None:
        """Writes the constructor's permutation to the buffer, unless that had no values."""
        if self._initial is not None:
            buffer = getattr(self, self._name)
            buffer.copy_(buffers.placed_like(buffer, self._initial.indices))
            self._may_be_unfilled = not has_values(buffer)

    def extra_repr(self) -> str:
        """Describes the module for `repr`.

        Returns:
            The number of indices, the axis, and the buffer's name if that is not the default.
        """
        name = "" if self._name == "indices" else f", name={self._name!r}"
        return f"{len(getattr(self, self._name))}, axis={self.axis}{name}"

    def __setstate__(self, state: dict[str, Any]) -> None:
        # This is a stored format. See "Pickles" in docs/api.md before changing it.
        super().__setstate__({"_may_be_unfilled": False} | state)  # type: ignore[no-untyped-call]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Preserves the permutation across `to` and `to_empty`, which look the same from here."""
        old = self._buffers.get(self._name)
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        new = self._buffers.get(self._name)
        if old is None or new is None or new is old:
            return self
        if not has_values(new):
            self._may_be_unfilled = True
        elif not has_values(old):
            self._may_be_unfilled = True
            if new.dtype == torch.int64:
                # The new memory may still hold another layer's permutation.
                new.fill_(buffers.UNFILLED)
            Permute.reset_parameters(self)  # A subclass's override might reset other state too.
        elif new.shape == old.shape and type(new) is type(old):
            new.copy_(old, non_blocking=True)
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        key = prefix + self._name
        loaded = None if self._name in self._non_persistent_buffers_set else state_dict.get(key)
        # torch itself reports a missing key, and a value of the wrong type or shape.
        if isinstance(loaded, Tensor) and loaded.ndim == 1 and has_values(loaded):
            state_dict[key] = buffers.checked_checkpoint(loaded, key)
        super()._load_from_state_dict(state_dict, prefix, *rest)
        if isinstance(loaded, Tensor):
            buffer = getattr(self, self._name)
            if loaded.shape == buffer.shape:
                self._may_be_unfilled = not (has_values(loaded) and has_values(buffer))


def _reordered(layer: Permute, x: Tensor, inverse: bool) -> Tensor:
    """Applies the layer by the shortest path.

    Calling a module already takes a tenth of the host time of `index_select`.
    """
    # `getattr` is slower, because it searches the buffers only after the normal lookup has failed.
    if (indices := layer._buffers.get(layer._name)) is None:
        indices = getattr(layer, layer._name)
    if layer._may_be_unfilled:
        indices = _filled(layer, indices)
    op = (DevicePermute if is_dynamo_compiling() else _op)(layer.axis, inverse, "buffer")
    y: Tensor = apply(op, x, (indices,), None)
    return y


def _filled(layer: Permute, indices: Tensor) -> Tensor:
    """Returns the buffer, after checking it and filling it if necessary.

    A loader may have written to the buffer directly, or it may never have been written at all.
    """
    is_permutation, is_traced = buffers.holds_permutation(indices), is_dynamo_compiling()
    if is_permutation is False:
        if layer._initial is None or is_traced:
            raise ValueError(_NEVER_FILLED)
        indices = layer._buffers[layer._name] = buffers.placed_like(indices, layer._initial.indices)
    if is_permutation is not None and not is_traced:
        layer._may_be_unfilled = False
    elif (is_traced or not has_values(indices)) and not indices.is_meta:
        # The graph may later run with a buffer that was not checked here.
        assert_on_device((indices[:1] != buffers.UNFILLED).all(), _NEVER_FILLED)
    return indices
