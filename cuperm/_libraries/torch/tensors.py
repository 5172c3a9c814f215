"""Plain torch tensors: on a GPU as the executor sees them, elsewhere reordered by torch itself.

Nothing here knows of gradients or tracers.
"""

from concurrent.futures import ThreadPoolExecutor
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from cuperm._indices.checked import checked_for_one_call
from cuperm._launch import call
from cuperm._launch.call import execute
from cuperm._launch.protocols import IRREGULAR, Device, Library
from cuperm._layout import Layout
from cuperm._libraries.torch import internals
from cuperm._libraries.torch.dlpack import capsule_address
from cuperm._ops import rules
from cuperm._ops.lookups import ByBuffer, ByChecked
from cuperm._ops.op import Op

# For each item size, a dtype that DLPack and index_select both take and that keeps every bit
RAW_DTYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


class TorchLibrary(Library):
    reserves_captured_memory = True
    has_kernels = attrgetter("is_cuda")
    stream = staticmethod(internals.current_stream)
    allocator = staticmethod(internals.allocator)
    address = staticmethod(Tensor.data_ptr)

    def describe(self, x: Tensor) -> tuple[Any, ...]:
        dtype = x.dtype
        if not self.has_kernels(x) or x.is_neg() or (dtype.is_complex and x.is_conj()):
            return IRREGULAR
        try:
            try:
                capsule = to_dlpack(x)
            except (BufferError, RuntimeError):
                if not _is_dense(x):
                    raise
                capsule = to_dlpack(x := raw(x))  # a dtype that DLPack lacks
            storage = x.untyped_storage()
            start = storage.data_ptr()
        except (BufferError, RuntimeError):
            return IRREGULAR
        address = capsule_address(capsule)
        room = start and start + storage.nbytes() - address
        return x.shape, x.stride(), dtype, x.get_device(), address, room

    def irregular(self, op: Op, x: Tensor, operand: Any, out: Tensor | None) -> Any:
        x, operand = _regular(op, x, operand, out)
        if not self.has_kernels(x):
            return _without_kernels(op, x, operand, out)
        if out is not None and (out.is_conj() or out.is_neg()):
            return _copied(execute(self, op, x, operand, None), out)
        return execute(self, op, x, operand, out)

    def stride_unit(self, dtype: torch.dtype) -> int:
        return dtype.itemsize

    def device(self, index: int) -> Device:
        # It imports CuPy, which takes a second and which macOS lacks.
        from cuperm._launch import driver

        return driver.device(index)

    def allocate(self, nbytes: int, index: int, *, lasting: bool = False) -> tuple[Tensor, int]:
        if lasting and internals.may_be_warming_up_graph():
            # That warm-up gives this thread the graph's own pool, where nothing may outlive it.
            stream = torch.cuda.current_stream(index)
            with ThreadPoolExecutor(1) as other_thread:
                other_thread.submit(torch.cuda.set_stream, stream).result()
                return other_thread.submit(self.allocate, nbytes, index).result()
        memory = self.allocator(index)((nbytes,), (1,), torch.uint8)
        return memory, memory.data_ptr()


library = TorchLibrary()


def run(op: Op, x: Tensor, operand: Any, out: Tensor | None = None) -> Any:
    if op.operand == "indices":
        if isinstance(op, ByChecked):
            op, operand = ByBuffer(*op.settings), checked_buffer(operand, x)
        operand = _as_buffer(operand, x)
    if out is not None and out.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError("out is an inference tensor; it can be written only in inference mode")
    y = execute(library, op, x, operand, out)
    if out is not None:
        torch.autograd.graph.increment_version(out)
    return y


def explain(op: Op, x: Tensor) -> str:
    x, _ = _regular(op, x, None, None)
    if library.has_kernels(x):
        return call.explain(library, op, x)
    return f"no kernel: x is on {x.device}, so torch reorders it"


class TorchPrimitives:
    def take(self, x: Tensor, indices: Any, axis: int) -> Tensor:
        if not isinstance(indices, Tensor):
            indices = torch.tensor(indices, device=x.device)
        return x.index_select(axis, indices.to(x.device))

    def transpose(self, x: Tensor, axes: tuple[int, ...]) -> Tensor:
        return x.permute(axes).clone(memory_format=torch.contiguous_format)

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return a + b


def _without_kernels(op: Op, x: Tensor, operand: Any, out: Tensor | None) -> Tensor:
    dtype = x.dtype
    if op.operand == "indices":  # as the kernels do, to stay in bounds
        n = len(operand)
        operand = torch.where(operand < 0, operand + n, operand).clamp(0, n - 1)
    if op.operand != "addend":
        x = raw(x)
    elif not dtype.is_floating_point:  # torch adds no wide unsigned types; signed ones wrap alike
        x, operand = raw(x), raw(operand)
    y: Tensor = op.eager(TorchPrimitives(), x, operand).contiguous().view(dtype)
    return y if out is None else _copied(y, out)


def _copied(y: Tensor, out: Tensor) -> Tensor:
    rules.check_out_layout(Layout(tuple(out.shape), out.stride(), 1, 0))
    if out.is_conj() or out.is_neg():
        return out.copy_(y)
    raw(out).copy_(raw(y))
    return out


def _regular(op: Op, x: Tensor, operand: Any, out: Tensor | None) -> tuple[Tensor, Any]:
    """Checks a call, and gives its inputs with their values in their memory."""
    checked_result(op, x, operand, out)
    if out is not None:
        _check_storage(out, "out")
    return _materialized(x, "x"), None if operand is None else _materialized(operand, op.operand)


def _materialized(x: Tensor, name: str | None) -> Tensor:
    if internals.is_zero_tensor(x):
        return torch.zeros(x.shape, dtype=x.dtype, device=x.device)
    _check_storage(x, name)
    return x.resolve_conj().resolve_neg()


def _check_storage(x: Tensor, name: str | None) -> None:
    """A storage can shrink under its tensors, as FSDP's parameters' do."""
    end = x.storage_offset() + Layout(tuple(x.shape), x.stride(), 1, 0).span[1]
    held = 0 if internals.is_zero_tensor(x) else x.detach().untyped_storage().nbytes()
    if x.numel() and end * x.itemsize > held:
        raise ValueError(
            f"{name} reaches byte {end * x.itemsize:,} of a storage of {held:,} bytes; the "
            "storage is too small, so it was freed or resized"
        )


def checked_result(op: Op, x: Tensor, operand: Any, out: Tensor | None) -> tuple[int, ...]:
    """Its shape, after all checks that read no memory."""
    check_tensor(x, "x")
    if op.operand == "indices":
        check_indices(operand, x)
    elif op.operand:
        check_tensor(operand, "b")
    shape = op.result(x, operand)
    if out is not None:
        check_tensor(out, "out")
        rules.check_like(x, shape, out, "out")
    return shape


def check_tensor(x: object, name: str) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} is of type {type(x).__name__}; it must be a torch.Tensor")
    if not _is_dense(x):
        kind = "nested" if x.is_nested else "quantized" if x.is_quantized else x.layout
        raise TypeError(f"{name} is a {kind} tensor; it must be a plain dense one")


def _is_dense(x: Tensor) -> bool:
    return x.layout == torch.strided and not (x.is_nested or x.is_quantized)


def check_indices(indices: Tensor, x: Tensor | None = None) -> None:
    if indices.is_floating_point() or indices.is_complex() or indices.dtype == torch.bool:
        raise TypeError(f"the indices have dtype {indices.dtype}; they must be integers")
    if indices.ndim != 1:
        raise ValueError(f"the indices have shape {tuple(indices.shape)}; they must be 1-D")
    if indices.is_meta and x is not None and not x.is_meta:
        raise ValueError("the indices are on the meta device; load a state_dict first")


def _as_buffer(indices: Tensor, x: Tensor) -> Tensor:
    if indices.dtype is torch.int64 and indices.stride() == (1,) and indices.device == x.device:
        return indices
    check_indices(indices, x)
    return _materialized(indices, "indices").to(x.device, torch.int64).contiguous()


def checked_buffer(indices: object, x: Tensor) -> Tensor:
    checked = checked_for_one_call(indices, x.is_cuda and torch.cuda.is_current_stream_capturing())
    return torch.from_numpy(checked).to(x.device, non_blocking=True)


def raw(x: Tensor) -> Tensor:
    return x.detach().view(RAW_DTYPES[x.itemsize])
