"""The same few steps in torch, CuPy and NumPy, for the commands that try each library."""

from importlib import import_module
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from cuperm._backends.torch.primitives import RAW_DTYPES
from cuperm._commands.cases.arena import Placed, Shape

DTYPES = [
    *["bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"],
    *["float16", "float32", "float64", "complex64", "complex128"],
]
TORCH_ONLY_DTYPES = ["bfloat16", "float8_e4m3fn", "float8_e5m2"]


def numpy_like(device: str) -> Any:
    """Returns the library besides torch, which is CuPy on a GPU and NumPy on the CPU."""
    return import_module("cupy" if device == "cuda" else "numpy")


def bytes_of(array: Any) -> NDArray[np.uint8]:
    """Returns the array's bytes on the host, in C order."""
    if isinstance(array, torch.Tensor):
        return array.reshape(-1).view(torch.uint8).cpu().numpy()
    host = array if isinstance(array, np.ndarray) else array.get()
    return np.ascontiguousarray(host).reshape(-1).view(np.uint8)


def array_in(memory: Any, placed: Placed) -> Any:
    """Returns one array of an arena. If the library lacks its dtype, it holds raw words."""
    layout, dtype, size = placed.layout, placed.dtype, placed.layout.itemsize
    if isinstance(memory, torch.Tensor):
        words = memory.view(getattr(torch, dtype) if isinstance(dtype, str) else RAW_DTYPES[size])
        strides = [stride // size for stride in layout.strides]
        return words.as_strided(layout.shape, strides, placed.offset // size)
    if dtype not in DTYPES:
        dtype = "c16" if size == 16 else f"u{size}"
    if isinstance(memory, np.ndarray):
        return placed.within(memory).view(str(dtype))
    import cupy

    return cupy.ndarray(layout.shape, dtype, memory.data + placed.offset, layout.strides)


def random_tensor(shape: Shape, dtype: torch.dtype, device: str, seed: int) -> torch.Tensor:
    generator = torch.Generator(device).manual_seed(seed)
    if dtype.is_floating_point or dtype.is_complex:
        drawn = dtype if dtype.itemsize > 1 else torch.float16
        return torch.randn(shape, dtype=drawn, device=device, generator=generator).to(dtype)
    bytes_shape = (*shape[:-1], shape[-1] * dtype.itemsize)
    values = 2 if dtype == torch.bool else 256
    bits = torch.randint(values, bytes_shape, dtype=torch.uint8, device=device, generator=generator)
    return bits.view(dtype) if bits.numel() else torch.empty(shape, dtype=dtype, device=device)
