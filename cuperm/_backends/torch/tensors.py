"""Plain torch tensors: on a GPU as the executor sees them, elsewhere reordered by torch itself.

Nothing here knows of gradients or tracers.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from cuperm._backends.torch import checks, internals, reference
from cuperm._backends.torch.dlpack import CUDA, MEMORY, POINTER_OFFSET, read_capsule, readers
from cuperm._backends.torch.primitives import raw
from cuperm._backends.torch.threads import in_new_thread
from cuperm._indices.device import unbroadcast_index
from cuperm._layout import VECTOR_BYTES
from cuperm._ops import rules
from cuperm._ops.copy import Transpose
from cuperm._ops.op import Op, Operands
from cuperm._ops.scatter import Scatter
from cuperm._runtime import executor, owners
from cuperm._runtime.executor import execute
from cuperm._runtime.protocols import IRREGULAR, Device, DeviceArrays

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

    def on_cpu(self, op: Op, x: Tensor) -> Any:
        """`execute`, for a call with no operands and no `out`."""
        return reference.run_cached(op, x, self.irregular)

    def irregular(self, op: Any, x: Tensor, operands: Operands, out: Tensor | None) -> Any:
        if op.side_outputs(x, *operands):
            return op.separately(run, x, operands)
        op, operands = self._with_readable_indices(op, x, operands)
        x, operands = _regular(op, x, operands, out)
        if out is not None and (out.is_conj() or out.is_neg()):
            checks.check_out_layout(op, out)
            start = out.resolve_conj().resolve_neg() if op.updates else None
            return out.copy_(execute(self, op, x, operands, start))
        if not self.has_kernels(x):
            return reference.run(op, x, operands, out)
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
        has_kernels = self.has_kernels(x)
        return uploaded(op, x, operands, lambda a: has_kernels and rules.are_indices_for(x, a))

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


def run(op: Op, x: Tensor, operands: Operands, out: Tensor | None = None) -> Any:
    return execute(library, op, x, operands, out)


def run_operator(op: Op, x: Tensor, operands: Operands) -> Any:
    op = with_owners(op, x, operands)
    if isinstance(op, Scatter) and "base" in op.names:
        base = run(Transpose(range(operands[-1].ndim)), operands[-1], ())
        return run(op.updating(), x, operands[:-1], base)
    return execute(library, op, x, operands, None)


def with_owners(op: Op, x: Tensor, operands: Operands) -> Op:
    """An operator gets the array of an `Indices` as a plain tensor. This finds the owner again."""
    if not (owners.by_address and op.readings) or op.permutes:
        return op
    # What is first built in a graph that torch.compile records may not outlive that graph's run.
    if (
        internals.may_be_warming_up_graph()
        and x.is_cuda
        and torch.cuda.is_current_stream_capturing()
    ):
        return op
    arrays = {"x": x} | {o.name: a for o, a in zip(op.operands, operands, strict=True)}
    readings = list(op.readings)
    for at, (name, reading) in enumerate(zip(op.indexed, op.readings, strict=False)):
        owner = owners.by_address.get(library.describe(array := arrays[name])[1])
        if owner and array.is_contiguous() and not reading.check:
            ours = array.numel(), array.dtype, op.lengths(x, *operands)[at], reading.pad
            if ours == (owner.count, owner.dtype, owner.size, owner.reading.pad):
                readings[at] = owner.reading
    return op if readings == list(op.readings) else op.with_readings(tuple(readings))


def explain(op: Op, x: Tensor) -> str:
    x, _ = _regular(op, x, (), None)
    if library.has_kernels(x):
        return executor.explain(library, op, x)
    return f"no kernel: x is on {x.device}, so torch reorders it"


def _regular(op: Op, x: Tensor, operands: Operands, out: Tensor | None) -> tuple[Tensor, Operands]:
    """Checks a call, and gives its inputs with their values in their memory."""
    checks.checked_result(op, x, operands, out)
    if out is not None:
        checks.check_storage(out, op.output_name)
    pairs = zip(op.operands, operands, strict=True)
    operands = tuple([_materialized(a, o.argument) for o, a in pairs])
    return _materialized(x, op.input_name), operands


def _materialized(x: Tensor, name: str) -> Tensor:
    if internals.is_zero_tensor(x):
        return torch.zeros(x.shape, dtype=x.dtype, device=x.device)
    checks.check_storage(x, name)
    return x.resolve_conj().resolve_neg()


def uploaded(
    op: Op, x: Tensor, operands: Operands, stays: Callable[[Any], bool]
) -> tuple[Op, Operands]:
    """The same call, with indices from anywhere checked and on x's device."""

    def upload(values: Any, argument: str) -> Tensor:
        if isinstance(values, Tensor):
            return values
        if 0 in values.strides and values.size:
            stored = torch.from_numpy(values[unbroadcast_index(values.strides)].copy())
            return stored.to(x.device, non_blocking=True).expand(values.shape)
        return torch.from_numpy(values.copy()).to(x.device, non_blocking=True)

    # Before they are read: if they are on a GPU, that alone would ruin the capture.
    rules.refuse_upload(x.is_cuda and torch.cuda.is_current_stream_capturing())
    op, operands = op.partly_through_host(x, operands, stays)
    return op, op.map_indices(upload, operands)
