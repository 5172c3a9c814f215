"""A permutation as a torch module. Importing this registers cuperm's operators with torch."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from cuperm._indices.checked import checked_flag, checked_indices, checked_integer
from cuperm._libraries.torch import (
    operators,  # noqa: F401 (registers what an exported program calls)
    sharding,
)
from cuperm._libraries.torch.checks import check_indices
from cuperm._libraries.torch.routing import apply
from cuperm._ops.given import ByBuffer
from cuperm._permutation import Permutation

__all__ = ["Permute"]

_op = cache(ByBuffer)


class Permute(torch.nn.Module):
    """Reorders `axis` by an int64 buffer called `name`, which is saved and loaded with the model.

    `perm` is a `Permutation` or anything that one is made from. The kernels read the buffer on
    the device at every call, so the module follows whatever writes to it. Unless it is
    `persistent`, it is left out of the state_dict.

    >>> layer = Permute([2, 0, 1])
    >>> layer(torch.tensor([10, 20, 30]))
    tensor([30, 10, 20])
    >>> layer.inverse(_)
    tensor([10, 20, 30])
    """

    def __init__(
        self, perm: Any, axis: int = -1, *, name: str = "indices", persistent: bool = True
    ) -> None:
        super().__init__()
        self.axis = checked_integer(axis, "axis")
        self._name = name
        self._initial: Permutation | None = None
        if isinstance(perm, Tensor) and perm.is_meta:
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

    def forward(self, x: Tensor) -> Tensor:
        return _reordered(self, x, False)

    def inverse(self, y: Tensor) -> Tensor:
        """Undoes `forward`."""
        return _reordered(self, y, True)

    def reset_parameters(self) -> None:
        """Writes the order given at construction, as is needed after `to_empty`."""
        if self._initial is not None:
            getattr(self, self._name).copy_(torch.tensor(self._initial.indices, device="cpu"))

    def extra_repr(self) -> str:
        name = "" if self._name == "indices" else f", name={self._name!r}"
        return f"{len(getattr(self, self._name))}, axis={self.axis}{name}"

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        key = prefix + self._name
        loaded = None if self._name in self._non_persistent_buffers_set else state_dict.get(key)
        # torch itself reports a missing key, and a value of the wrong type or shape.
        if isinstance(loaded, Tensor) and loaded.ndim == 1 and not loaded.is_meta:
            if sharding.is_dtensor(loaded):
                checked_indices(loaded.full_tensor(), key)  # type: ignore[attr-defined]
            else:
                state_dict[key] = torch.tensor(checked_indices(loaded, key), device=loaded.device)
        super()._load_from_state_dict(state_dict, prefix, *rest)


def _reordered(layer: Permute, x: Tensor, inverse: bool) -> Tensor:
    """Calling a module costs the host a tenth of `index_select`, so this takes the shortest way."""
    op = (ByBuffer if is_dynamo_compiling() else _op)(layer.axis, inverse)
    # An attribute would be looked for among the buffers only after Python's own search has failed.
    if (indices := layer._buffers.get(layer._name)) is None:
        indices = getattr(layer, layer._name)
    y: Tensor = apply(op, x, indices, None)
    return y
