"""The same few steps in torch, CuPy and NumPy, for the commands that try each."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from cuperm._backends.torch.tensors import RAW_DTYPES, raw
from cuperm._commands.options import TORCH_ONLY_DTYPES
from cuperm._commands.views import Placed


class TorchBackend:
    name = "torch"

    def __init__(self, device: str) -> None:
        self._device = device

    def from_host(self, values: NDArray[Any]) -> Any:
        return torch.tensor(values, device=self._device)

    def from_tensor(self, tensor: torch.Tensor) -> Any:
        return tensor

    def bytes_of(self, array: Any) -> NDArray[np.uint8]:
        flat: NDArray[np.uint8] = array.reshape(-1).view(torch.uint8).cpu().numpy()
        return flat

    def place(self, arena: Any, placed: Placed, dtype: str | None) -> Any:
        size = placed.layout.itemsize
        strides = [stride // size for stride in placed.layout.strides]
        words = arena.view(getattr(torch, dtype) if dtype else RAW_DTYPES[size])
        return words.as_strided(placed.layout.shape, strides, placed.offset // size)

    def indexable(self, array: Any) -> Any:
        """The same bits in a dtype that the library's own indexing takes."""
        return raw(array)

    def take(self, array: Any, indices: Any, axis: int) -> Any:
        return array[(slice(None),) * axis + (indices,)]

    def transpose(self, array: Any, axes: tuple[int, ...]) -> Any:
        return array.permute(axes).clone(memory_format=torch.contiguous_format)


class NumpyLikeBackend:
    """CuPy on a GPU, NumPy on the CPU."""

    def __init__(self, device: str) -> None:
        self._xp: Any = np
        if device == "cuda":
            import cupy

            self._xp = cupy
        self.name = self._xp.__name__

    def from_host(self, values: NDArray[Any]) -> Any:
        return self._xp.array(values)

    def from_tensor(self, tensor: torch.Tensor) -> Any:
        return self._xp.from_dlpack(tensor)

    def bytes_of(self, array: Any) -> NDArray[np.uint8]:
        host = array if self._xp is np else array.get()
        return np.ascontiguousarray(host).reshape(-1).view(np.uint8)

    def place(self, arena: Any, placed: Placed, dtype: str | None) -> Any:
        layout = placed.layout
        if not dtype or dtype in TORCH_ONLY_DTYPES:
            dtype = "c16" if layout.itemsize == 16 else f"u{layout.itemsize}"
        if self._xp is np:
            return placed.within(arena).view(dtype)
        return self._xp.ndarray(layout.shape, dtype, arena.data + placed.offset, layout.strides)

    def indexable(self, array: Any) -> Any:
        return array

    def take(self, array: Any, indices: Any, axis: int) -> Any:
        return self._xp.take(array, indices, axis)

    def transpose(self, array: Any, axes: tuple[int, ...]) -> Any:
        return array.transpose(axes).copy()


Backend = TorchBackend | NumpyLikeBackend


def random_tensor(
    shape: tuple[int, ...], dtype: torch.dtype, device: str, seed: int
) -> torch.Tensor:
    generator = torch.Generator(device).manual_seed(seed)
    if dtype.is_floating_point or dtype.is_complex:
        drawn = dtype if dtype.itemsize > 1 else torch.float16
        return torch.randn(shape, dtype=drawn, device=device, generator=generator).to(dtype)
    bytes_shape = (*shape[:-1], shape[-1] * dtype.itemsize)
    values = 2 if dtype == torch.bool else 256
    bits = torch.randint(values, bytes_shape, dtype=torch.uint8, device=device, generator=generator)
    return bits.view(dtype) if bits.numel() else torch.empty(shape, dtype=dtype, device=device)
