"""Plain torch tensors: on a GPU as the launcher sees them, elsewhere reordered by torch itself.

Nothing here knows of gradients or tracers; cuperm._torch sits on top for those.
"""

import ctypes
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from cuperm import _rules
from cuperm._gpu import buffers, calls
from cuperm._gpu.library import Library
from cuperm._order import Order
from cuperm._planning.layout import SLOT, Layout
from cuperm._torch.internals import current_stream, may_be_warming_up_graph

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

    def allocate(self, nbytes: int, device: int, *, lasting: bool = False) -> tuple[Tensor, int]:
        if lasting and may_be_warming_up_graph():
            # That warm-up gives this thread the graph's own pool, where nothing may outlive it.
            stream = torch.cuda.current_stream(device)
            with ThreadPoolExecutor(
                1, initializer=torch.cuda.set_stream, initargs=(stream,)
            ) as pool:
                return pool.submit(self.allocate, nbytes, device).result()
        memory = torch.empty(nbytes, dtype=torch.uint8, device=torch.device("cuda", device))
        return memory, memory.data_ptr()


TORCH = _Torch()


def permute(order: Order, x: Tensor, axis: int) -> Tensor:
    if x.is_conj() or x.is_neg():
        x = x.resolve_conj().resolve_neg()
    if x.is_cuda and (address := dlpack_address(x)):
        y: Tensor = calls.permute(TORCH, order, x, address, axis)
        return y
    return _without_kernel(x, torch.tensor(order.indices, device="cpu"), axis)


def permute_by_buffer(x: Tensor, indices: Tensor, axis: int, inverse: bool) -> Tensor:
    """Stays in bounds whatever `indices` holds, and never waits for the GPU to see what that is."""
    check_indices(indices)
    if indices.is_meta and not x.is_meta:
        raise ValueError("the indices are on the meta device; load a state_dict first")
    if indices.dtype != torch.int64 or indices.device != x.device or not indices.is_contiguous():
        indices = indices.to(x.device, torch.int64).contiguous()
    if x.is_conj() or x.is_neg():
        x = x.resolve_conj().resolve_neg()
    n = indices.numel()
    if x.is_cuda and (address := dlpack_address(x)) and x.numel():
        y: Tensor = buffers.permute(TORCH, x, address, axis, dlpack_address(indices), n, inverse)
        return y
    indices = torch.where(indices < 0, indices + n, indices).clamp(0, n - 1)
    if inverse:
        indices = indices.scatter(0, indices, torch.arange(n, device=x.device))
    return _without_kernel(x, indices, axis)


def _without_kernel(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    check_tensor(x, "x")
    _rules.checked_axis(x.shape, axis, len(indices))
    if x.is_cuda:  # and has no memory: it is empty, or one of autograd's tensors of zeros
        return torch.zeros(x.shape, dtype=x.dtype, device=x.device)
    return raw(x).index_select(axis, indices.to(x.device)).contiguous().view(x.dtype)


def permute_into(order: Order, x: Tensor, axis: int, out: Tensor) -> None:
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError("out is an inference tensor; it can be written only in inference mode")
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


def check_indices(indices: Tensor) -> None:
    """What can be checked without reading them."""
    if indices.is_floating_point() or indices.is_complex() or indices.dtype == torch.bool:
        raise TypeError(f"the indices have dtype {indices.dtype}; they must be integers")
    if indices.ndim != 1:
        raise ValueError(f"the indices have shape {tuple(indices.shape)}; they must be 1-D")


def raw(x: Tensor) -> Tensor:
    return x.detach().view(RAW_DTYPES[x.itemsize])
