"""Plain torch tensors: on a GPU as the launcher sees them, elsewhere reordered by torch itself.

Nothing here knows of gradients or tracers; cuperm._torch sits on top for those.
"""

import ctypes
from collections.abc import Hashable

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from cuperm import _rules
from cuperm._gpu import calls
from cuperm._gpu.library import Library
from cuperm._order import Order
from cuperm._planning.layout import SLOT, Layout
from cuperm._torch.internals import current_stream

# For each item size, a dtype that DLPack and index_select both take and that keeps every bit
RAW_DTYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}

_capsule_contents = ctypes.PYFUNCTYPE(
    ctypes.POINTER(ctypes.c_uint64), ctypes.py_object, ctypes.c_char_p
)(("PyCapsule_GetPointer", ctypes.pythonapi))


def dlpack_address(x: Tensor) -> int:
    """The address of x's first element, from its DLPack capsule. Nothing is copied.

    Wrapping the capsule in a CuPy array would cost as much as allocating the result.
    """
    try:
        capsule = to_dlpack(x)
    except (BufferError, RuntimeError):
        check_tensor(x, "x")
        capsule = to_dlpack(x.detach().view(RAW_DTYPES[x.itemsize]))
    dl_tensor = _capsule_contents(capsule, b"dltensor")
    address: int = dl_tensor[0] + dl_tensor[5]  # data + byte_offset
    return address


class _Torch(Library):
    reserves_captured_memory = True

    def signature(self, x: Tensor) -> Hashable:
        return x.shape, x.stride(), x.dtype, x.get_device()

    def layout(self, x: Tensor, address: int) -> Layout:
        strides = tuple(stride * x.itemsize for stride in x.stride())
        return Layout(tuple(x.shape), strides, x.itemsize, address % SLOT)

    def device(self, x: Tensor) -> int:
        return x.get_device()

    stream = staticmethod(current_stream)

    def empty_like(self, x: Tensor, is_contiguous: bool) -> tuple[Tensor, int]:
        if is_contiguous:  # the keyword alone is a measurable share of a call
            y = torch.empty_like(x)
        else:
            y = torch.empty_like(x, memory_format=torch.contiguous_format)
        return y, y.data_ptr()

    def allocate(self, nbytes: int, device: int) -> tuple[Tensor, int]:
        memory = torch.empty(nbytes, dtype=torch.uint8, device=torch.device("cuda", device))
        return memory, memory.data_ptr()


TORCH = _Torch()


def permute(order: Order, x: Tensor, axis: int) -> Tensor:
    if x.is_conj() or x.is_neg():
        x = x.resolve_conj().resolve_neg()
    if x.is_cuda and (address := dlpack_address(x)):
        y: Tensor = calls.permute(TORCH, order, x, address, axis)
        return y
    check_tensor(x, "x")
    _rules.checked_axis(x.shape, axis, order.length)
    if x.is_cuda:  # and has no memory: it is empty, or one of autograd's tensors of zeros
        return torch.zeros(x.shape, dtype=x.dtype, device=x.device)
    indices = torch.tensor(order.indices, device=x.device)
    return raw(x).index_select(axis, indices).contiguous().view(x.dtype)


def permute_into(order: Order, x: Tensor, axis: int, out: Tensor) -> None:
    has_lazy_sign = x.is_conj() or x.is_neg() or out.is_conj() or out.is_neg()
    if x.is_cuda and not has_lazy_sign and (address := dlpack_address(x)):
        calls.permute_into(TORCH, order, x, address, axis, out, dlpack_address(out))
        torch.autograd.graph.increment_version(out)
        return
    _rules.check_out_layout(TORCH.layout(out, 0))
    if has_lazy_sign:
        out.copy_(permute(order, x, axis))
    else:
        raw(out).copy_(raw(permute(order, x, axis)))


def explain(order: Order, x: Tensor, axis: int) -> str:
    check_tensor(x, "x")
    if x.is_cuda:
        return calls.explain(TORCH, order, x, dlpack_address(x), axis)
    _rules.checked_axis(x.shape, axis, order.length)
    return f"no kernel: x is on {x.device}, so torch.index_select reorders it"


def is_capturing(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def check_tensor(x: Tensor, name: str) -> None:
    if x.layout != torch.strided or x.is_nested or x.is_quantized:
        kind = "nested" if x.is_nested else "quantized" if x.is_quantized else x.layout
        raise TypeError(f"{name} is a {kind} tensor; it must be a plain dense one")


def raw(x: Tensor) -> Tensor:
    return x.detach().view(RAW_DTYPES[x.itemsize])
