"""Plain torch tensors: on a GPU as the launcher sees them, elsewhere reordered by torch itself.

Nothing here knows of gradients or tracers; cuperm._torch sits on top for those.
"""

from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from cuperm import _rules
from cuperm._arrays import torch_internals
from cuperm._arrays.dlpack import capsule_address
from cuperm._gpu import buffers, moves, permutes
from cuperm._gpu.calls import Call
from cuperm._gpu.library import Library
from cuperm._order import Order
from cuperm._planning.layout import SLOT, Layout

# For each item size, a dtype that DLPack and index_select both take and that keeps every bit
RAW_DTYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


def dlpack_address(x: Tensor) -> int:
    """The address of x's first element, from its DLPack capsule. Nothing is copied."""
    try:
        capsule = to_dlpack(x)
    except (BufferError, RuntimeError):
        check_tensor(x, "x")
        capsule = to_dlpack(x.detach().view(RAW_DTYPES[x.itemsize]))
    return capsule_address(capsule)


class _Torch(Library):
    reserves_captured_memory = True

    def signature(self, x: Tensor) -> tuple[Hashable, ...]:
        return x.shape, x.stride(), x.dtype, x.get_device()

    def layout(self, x: Tensor, address: int) -> Layout:
        strides = tuple(stride * x.itemsize for stride in x.stride())
        return Layout(tuple(x.shape), strides, x.itemsize, address % SLOT)

    def device(self, x: Tensor) -> int:
        return x.get_device()

    stream = staticmethod(torch_internals.current_stream)

    def allocator(self, x: Tensor, shape: tuple[int, ...]) -> Callable[[], Tensor]:
        return torch_internals.allocator(shape, x.dtype, x.get_device())

    address = staticmethod(Tensor.data_ptr)

    def allocate(self, nbytes: int, device: int, *, lasting: bool = False) -> tuple[Tensor, int]:
        if lasting and torch_internals.may_be_warming_up_graph():
            # That warm-up gives this thread the graph's own pool, where nothing may outlive it.
            stream = torch.cuda.current_stream(device)
            with ThreadPoolExecutor(1) as other_thread:
                other_thread.submit(torch.cuda.set_stream, stream).result()
                return other_thread.submit(self.allocate, nbytes, device).result()
        memory = torch.empty(nbytes, dtype=torch.uint8, device=torch.device("cuda", device))
        return memory, memory.data_ptr()


TORCH = _Torch()
_current_stream = torch_internals.current_stream


def repeat(cache: dict[Hashable, Call], x: Tensor, how: Hashable) -> Tensor | None:
    """The result of a call that `cache` has seen before, or None.

    This is `permutes.permute` and `moves.transpose` with the adapter inlined. Each Python frame is
    1% of a small call, and torch's own indexing is the time to beat.
    """
    if not x.is_cuda or x.is_conj() or x.is_neg():
        return None
    try:
        address = capsule_address(to_dlpack(x))
    except (BufferError, RuntimeError):
        return None
    call = cache.get((x.shape, x.stride(), x.dtype, x.get_device(), address % SLOT, how))
    if call is None or call.launch is None or not address:
        return None
    y: Tensor = call.new_result()
    call.launch.run(address, y.data_ptr(), _current_stream(call.device))
    return y


def permute(order: Order, x: Tensor, axis: int, out: Tensor | None = None) -> Tensor:
    if x.is_conj() or x.is_neg():
        x = x.resolve_conj().resolve_neg()
    if x.is_cuda and (address := dlpack_address(x)):
        if out is None:
            y: Tensor = permutes.permute(TORCH, order, x, address, axis)
            return y
        return _launched(partial(permutes.permute_into, TORCH, order, x, address, axis), out)
    return _copied(_without_kernel(x, torch.tensor(order.indices, device="cpu"), axis), out)


def transpose(x: Tensor, axes: tuple[int, ...], out: Tensor | None = None) -> Tensor:
    if x.is_conj() or x.is_neg():
        x = x.resolve_conj().resolve_neg()
    if x.is_cuda and (address := dlpack_address(x)):
        if out is None:
            y: Tensor = moves.transpose(TORCH, x, address, axes)
            return y
        return _launched(partial(moves.transpose_into, TORCH, x, address, axes), out)
    check_tensor(x, "x")
    moved = raw(x).permute(_rules.checked_axes(x.ndim, axes))
    return _copied(moved.clone(memory_format=torch.contiguous_format).view(x.dtype), out)


def add(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    _rules.check_operands(a, b, Tensor)
    a, b = a.resolve_neg(), b.resolve_neg()
    if a.is_cuda and (at_a := dlpack_address(a)) and (at_b := dlpack_address(b)):
        add_into = partial(moves.add_into, TORCH, [(a, at_a), (b, at_b)])
        return _launched(add_into, a.new_empty(a.shape) if out is None else out)
    # torch does not add its wider unsigned types, but signed ones wrap to the same bits.
    total = a + b if a.is_floating_point() else (raw(a) + raw(b)).view(a.dtype)
    return _copied(total.contiguous(), out)


def permute_by_buffer(x: Tensor, indices: Tensor, axis: int, inverse: bool) -> Tensor:
    """Stays in bounds whatever `indices` holds, and never waits for the GPU to see what that is."""
    check_indices(indices, x)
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


def _launched(write: Callable[[Tensor, int], None], out: Tensor) -> Tensor:
    if out.is_conj() or out.is_neg():
        return _copied(_launched(write, out.new_empty(out.shape)), out)
    _check_writable(out)
    write(out, dlpack_address(out))
    torch.autograd.graph.increment_version(out)
    return out


def _copied(y: Tensor, out: Tensor | None) -> Tensor:
    if out is None:
        return y
    _check_writable(out)
    _rules.check_out_layout(TORCH.layout(out, 0))
    if out.is_conj() or out.is_neg():
        return out.copy_(y)
    raw(out).copy_(raw(y))
    return out


def _check_writable(out: Tensor) -> None:
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError("out is an inference tensor; it can be written only in inference mode")


def explain(order: Order, x: Tensor, axis: int) -> str:
    check_tensor(x, "x")
    if x.is_cuda:
        return permutes.explain(TORCH, order, x, dlpack_address(x), axis)
    _rules.checked_axis(x.shape, axis, order.length)
    return f"no kernel: x is on {x.device}, so torch.index_select reorders it"


def is_capturing(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def check_tensor(x: object, name: str) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} is of type {type(x).__name__}; it must be a torch.Tensor")
    if x.layout != torch.strided or x.is_nested or x.is_quantized:
        kind = "nested" if x.is_nested else "quantized" if x.is_quantized else x.layout
        raise TypeError(f"{name} is a {kind} tensor; it must be a plain dense one")


def check_indices(indices: Tensor, x: Tensor | None = None) -> None:
    """What can be checked without reading them."""
    if indices.is_floating_point() or indices.is_complex() or indices.dtype == torch.bool:
        raise TypeError(f"the indices have dtype {indices.dtype}; they must be integers")
    if indices.ndim != 1:
        raise ValueError(f"the indices have shape {tuple(indices.shape)}; they must be 1-D")
    if indices.is_meta and x is not None and not x.is_meta:
        raise ValueError("the indices are on the meta device; load a state_dict first")


def raw(x: Tensor) -> Tensor:
    return x.detach().view(RAW_DTYPES[x.itemsize])
