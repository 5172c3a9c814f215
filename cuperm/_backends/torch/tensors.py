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
from cuperm._indices.device import unbroadcast_index
from cuperm._layout import VECTOR_BYTES, Layout
from cuperm._ops import rules
from cuperm._ops.op import Op, Operands
from cuperm._runtime import executor
from cuperm._runtime.executor import execute
from cuperm._runtime.protocols import IRREGULAR, Device, DeviceArrays

# For each item size, a dtype that DLPack and index_select both take and that keeps every bit
RAW_DTYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
_COMPLEX = {torch.complex32, torch.complex64, torch.complex128}


class TorchLibrary(DeviceArrays):
    reserves_captured_memory = True
    device_type = CUDA
    stream = staticmethod(internals.current_stream)
    allocator = staticmethod(internals.allocator)
    address = staticmethod(Tensor.data_ptr)

    def describe(self, x: Tensor) -> tuple[tuple[Any, ...], int, int]:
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
        return (x.shape, x.stride(), dtype, index, address % VECTOR_BYTES), address, room

    def has_kernels(self, x: Tensor) -> bool:
        return x.is_cuda and not torch.version.hip

    def irregular(self, op: Any, x: Tensor, operands: Operands, out: Tensor | None) -> Any:
        if copied := op.side_outputs(x, *operands):
            y = execute(self, type(op)(*op.settings, op.check), x, operands, None)
            return y, *(each.clone() for each in copied.values())
        op, operands = self._with_readable_indices(op, x, operands)
        x, operands = _regular(op, x, operands, out)
        if not self.has_kernels(x):
            return _without_kernels(op, x, operands, out)
        if out is not None and (out.is_conj() or out.is_neg()):
            return _copied(execute(self, op, x, operands, None), out)
        return execute(self, op, x, operands, out)

    def _with_readable_indices(self, op: Op, x: Tensor, operands: Operands) -> tuple[Op, Operands]:
        op.map_indices(checks.check_tensor, operands)
        indices = [a for o, a in zip(op.operands, operands, strict=True) if o.is_indices]
        if any(each.is_meta for each in indices):  # there is nothing to check
            return op.unchecked, operands
        are_readable = all(rules.are_indices_for(x, each) for each in indices)
        if are_readable and (self.has_kernels(x) or not op.check):
            return op, operands
        if are_readable and op.check is not True:
            regular, others = _regular(op, x, operands, None)
            are_right = checks.are_right(op, regular, *others)
            if x.is_cuda:  # which is ROCm's
                internals.assert_on_device(are_right, "an index is out of range or repeated")
            if x.is_cuda or are_right:
                return op.unchecked, operands
        return op.unchecked, uploaded(op, x, operands)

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


def run(op: Op, x: Tensor, operands: Operands) -> Any:
    return execute(library, op, x, operands, None if op.shape is None else x.new_empty(op.shape))


def explain(op: Op, x: Tensor) -> str:
    x, _ = _regular(op, x, (), None)
    if library.has_kernels(x):
        return executor.explain(library, op, x)
    return f"no kernel: x is on {x.device}, so torch reorders it"


def _without_kernels(op: Op, x: Tensor, operands: Operands, out: Tensor | None) -> Tensor:
    dtype, operands = x.dtype, op.in_bounds(primitives, x, *operands)
    # torch adds no wide unsigned types, but signed ones wrap to the same bits.
    if not (op.sums and (dtype.is_floating_point or dtype.is_complex)):
        pairs = zip(op.operands, operands, strict=True)
        x, operands = raw(x), tuple([a if o.is_indices else raw(a) for o, a in pairs])
    y: Tensor = op.reference(primitives, x, *operands).contiguous().view(dtype)
    return y if out is None else _copied(y, out)


def _copied(y: Tensor, out: Tensor) -> Tensor:
    rules.check_out_layout(Layout(tuple(out.shape), out.stride(), 1, 0))
    if out.is_conj() or out.is_neg():
        return out.copy_(y)
    raw(out).copy_(raw(y))
    return out


def _regular(op: Op, x: Tensor, operands: Operands, out: Tensor | None) -> tuple[Tensor, Operands]:
    """Checks a call, and gives its inputs with their values in their memory."""
    checks.checked_result(op, x, operands, out)
    if out is not None:
        checks.check_storage(out, "out")
    pairs = zip(op.operands, operands, strict=True)
    return _materialized(x, "x"), tuple([_materialized(a, o.argument) for o, a in pairs])


def _materialized(x: Tensor, name: str) -> Tensor:
    if internals.is_zero_tensor(x):
        return torch.zeros(x.shape, dtype=x.dtype, device=x.device)
    checks.check_storage(x, name)
    return x.resolve_conj().resolve_neg()


def uploaded(op: Op, x: Tensor, operands: Operands) -> Operands:
    """With indices from anywhere on x's device, for `op.unchecked`."""

    def upload(values: Any, argument: str) -> Tensor:
        if 0 in values.strides and values.size:
            stored = torch.from_numpy(values[unbroadcast_index(values.strides)].copy())
            return stored.to(x.device, non_blocking=True).expand(values.shape)
        return torch.from_numpy(values.copy()).to(x.device, non_blocking=True)

    # Before they are read: if they are on a GPU, that alone would ruin the capture.
    rules.refuse_upload(x.is_cuda and torch.cuda.is_current_stream_capturing())
    return op.map_indices(upload, op.through_host(x, *operands))


def raw(x: Tensor) -> Tensor:
    return x.detach().view(RAW_DTYPES[x.itemsize])
