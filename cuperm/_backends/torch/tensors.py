"""Plain torch tensors: on a GPU as the executor sees them, elsewhere reordered by torch itself.

Nothing here knows of gradients or tracers.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from cuperm._backends.torch import checks, internals, primitives
from cuperm._backends.torch.dlpack import CUDA, MEMORY, POINTER_OFFSET, read_capsule, readers
from cuperm._backends.torch.threads import in_new_thread
from cuperm._indices.device import stored_part
from cuperm._layout import Layout
from cuperm._ops import rules
from cuperm._ops.device import DeviceIndexed, DevicePermute
from cuperm._ops.op import Op
from cuperm._runtime import executor
from cuperm._runtime.executor import execute
from cuperm._runtime.protocols import IRREGULAR, Device, Library

# For each item size, a dtype that DLPack and index_select both take and that keeps every bit
RAW_DTYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
_COMPLEX = {torch.complex32, torch.complex64, torch.complex128}


class TorchLibrary(Library):
    reserves_captured_memory = True
    device_type = CUDA
    stream = staticmethod(internals.current_stream)
    allocator = staticmethod(internals.allocator)
    address = staticmethod(Tensor.data_ptr)

    def describe(self, x: Tensor) -> tuple[Any, ...]:
        dtype = x.dtype
        if x.is_neg() or (dtype in _COMPLEX and x.is_conj()):
            return IRREGULAR
        try:
            try:
                capsule = to_dlpack(x)
            except (BufferError, RuntimeError):
                if not checks.is_dense(x):
                    raise
                capsule = to_dlpack(x := raw(x))  # a dtype that DLPack lacks
            storage = x.untyped_storage()
            start = storage.data_ptr()
        except (BufferError, RuntimeError):
            return IRREGULAR
        at, name = read_capsule(MEMORY, id(capsule) + POINTER_OFFSET)
        address, device_type, index, offset = readers[name](MEMORY, at)
        if device_type != self.device_type:
            return IRREGULAR
        address += offset
        room = start and storage.nbytes() - (address - start)
        return x.shape, x.stride(), dtype, index, address, room

    def has_kernels(self, x: Tensor) -> bool:
        return x.is_cuda and not torch.version.hip

    def irregular(self, op: Op, x: Tensor, operand: Any, out: Tensor | None) -> Any:
        if op.keeps:
            return execute(self, type(op)(*op.settings), x, operand, None), operand.clone()
        if isinstance(op, DeviceIndexed):
            op, operand = self._with_indices_in_place(op, x, operand)
        x, operand = _regular(op, x, operand, out)
        if not self.has_kernels(x):
            return _without_kernels(op, x, operand, out)
        if out is not None and (out.is_conj() or out.is_neg()):
            return _copied(execute(self, op, x, operand, None), out)
        return execute(self, op, x, operand, out)

    def _with_indices_in_place(
        self, op: DeviceIndexed, x: Tensor, indices: Tensor
    ) -> tuple[Op, Tensor]:
        checks.check_tensor(indices, op.name)
        if indices.is_meta:  # there is nothing to check
            return op.unchecked, indices
        if rules.are_indices_for(x, indices) and (self.has_kernels(x) or not op.validates):
            return op, indices
        if rules.are_indices_for(x, indices) and op.asserts:
            are_right = checks.are_right(op, *_regular(op, x, indices, None))
            if x.is_cuda:  # which is ROCm's
                internals.assert_on_device(are_right, "an index is out of range or repeated")
            if x.is_cuda or are_right:
                return op.unchecked, indices
        return op.unchecked, uploaded(op, x, indices)

    def stride_unit(self, dtype: torch.dtype) -> int:
        return dtype.itemsize

    def device(self, index: int) -> Device:
        # It imports CuPy, which takes a second and which macOS lacks.
        from cuperm._runtime import driver

        return driver.device(index)

    def allocate(self, nbytes: int, index: int, *, lasting: bool = False) -> tuple[Tensor, int]:
        if lasting and internals.may_be_warming_up_graph():
            # That warm-up gives this thread the graph's own pool, where nothing may outlive it.
            stream = torch.cuda.current_stream(index)

            def elsewhere() -> tuple[Tensor, int]:
                torch.cuda.set_stream(stream)
                return self.allocate(nbytes, index)

            return in_new_thread(elsewhere)
        memory = self.allocator(index)((nbytes,), (1,), torch.uint8)
        return memory, memory.data_ptr()


library = TorchLibrary()


def run(op: Op, x: Tensor, operand: Any) -> Any:
    return execute(library, op, x, operand, None if op.shape is None else x.new_empty(op.shape))


def explain(op: Op, x: Tensor) -> str:
    x, _ = _regular(op, x, None, None)
    if library.has_kernels(x):
        return executor.explain(library, op, x)
    return f"no kernel: x is on {x.device}, so torch reorders it"


def _without_kernels(op: Op, x: Tensor, operand: Any, out: Tensor | None) -> Tensor:
    dtype = x.dtype
    if isinstance(op, DevicePermute):
        operand = op.in_bounds(primitives, x, operand)
    # torch adds no wide unsigned types, but signed ones wrap to the same bits.
    if not (op.sums and (dtype.is_floating_point or dtype.is_complex)):
        x, operand = raw(x), raw(operand) if op.operand == "addend" else operand
    y: Tensor = op.reference(primitives, x, operand).contiguous().view(dtype)
    return y if out is None else _copied(y, out)


def _copied(y: Tensor, out: Tensor) -> Tensor:
    rules.check_out_layout(Layout(tuple(out.shape), out.stride(), 1, 0))
    if out.is_conj() or out.is_neg():
        return out.copy_(y)
    raw(out).copy_(raw(y))
    return out


def _regular(op: Op, x: Tensor, operand: Any, out: Tensor | None) -> tuple[Tensor, Any]:
    """Checks a call, and gives its inputs with their values in their memory."""
    checks.checked_result(op, x, operand, out)
    if out is not None:
        checks.check_storage(out, "out")
    name = op.name if isinstance(op, DeviceIndexed) else "b"
    return _materialized(x, "x"), _materialized(operand, name) if op.operand else None


def _materialized(x: Tensor, name: str) -> Tensor:
    if internals.is_zero_tensor(x):
        return torch.zeros(x.shape, dtype=x.dtype, device=x.device)
    checks.check_storage(x, name)
    return x.resolve_conj().resolve_neg()


def uploaded(op: DeviceIndexed, x: Tensor, indices: object) -> Tensor:
    """Indices from anywhere on x's device, for `op.unchecked`."""
    # Before they are read: if they are on a GPU, that alone would ruin the capture.
    rules.refuse_upload(x.is_cuda and torch.cuda.is_current_stream_capturing())
    values = op.through_host(x, indices)
    if 0 in values.strides and values.size:
        stored = torch.from_numpy(values[stored_part(values.strides)].copy())
        return stored.to(x.device, non_blocking=True).expand(values.shape)
    return torch.from_numpy(values.copy()).to(x.device, non_blocking=True)


def raw(x: Tensor) -> Tensor:
    return x.detach().view(RAW_DTYPES[x.itemsize])
