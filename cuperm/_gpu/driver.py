"""Compiling and launching through CuPy. Every use of CuPy's low-level bindings is here."""

import ctypes
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuperm._gpu import installation, libcuda
from cuperm._planning import source
from cuperm._planning.plan import Gpu, Plan

with installation.explained():
    import cupy
    from cupy.cuda import driver, nvrtc, runtime

PER_THREAD_STREAM: int = runtime.streamPerThread
PORTABLE_CLUSTER = 8  # blocks; a kernel must ask for more

_CLUSTER_LAUNCH = 120  # cudaDevAttrClusterLaunch
_LARGE_CLUSTERS = 14  # CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED

_current_context = driver.ctxGetCurrent
_launch_kernel = driver.launchKernel


@contextmanager
def on_device(device: int) -> Iterator[None]:
    """Makes `device` current. Unlike cupy.cuda.Device, it starts no context on the previous one."""
    previous = _current_context()
    runtime.setDevice(device)
    try:
        yield
    finally:
        if previous or device:
            driver.ctxSetCurrent(previous)


@cache
def gpu(device: int) -> Gpu:
    def attribute(which: int) -> int:
        return int(runtime.deviceGetAttribute(which, device))

    shared_bytes = attribute(runtime.cudaDevAttrMaxSharedMemoryPerBlockOptin)

    @cache
    def clusters(blocks: int) -> int:
        if not attribute(_CLUSTER_LAUNCH):
            return 0
        probe, _ = load_kernel("probe", "probe", "", device, True)
        with on_device(device):
            return libcuda.resident_clusters(probe.ptr, blocks, shared_bytes)

    return Gpu(
        multiprocessors=attribute(runtime.cudaDevAttrMultiProcessorCount),
        shared_bytes=shared_bytes,
        l2_bytes=attribute(runtime.cudaDevAttrL2CacheSize),
        clusters=clusters,
    )


@cache  # unbounded: a CUDA graph may hold any kernel that has ever run
def load_kernel(
    family: str, expression: str, declaration: str, device: int, large_clusters: bool
) -> tuple[Any, int]:
    """A compiled kernel, and the context it lives in."""
    with on_device(device), installation.explained():
        module = cupy.RawModule(
            code=source.family_source(family) + declaration,
            options=source.OPTIONS,
            name_expressions=[expression],
        )
        kernel = module.get_function(expression)
        kernel.max_dynamic_shared_size_bytes = gpu(device).shared_bytes
        if large_clusters:
            driver.funcSetAttribute(kernel.kernel.ptr, _LARGE_CLUSTERS, 1)
        return kernel.kernel, _current_context()


class _ArgumentSlots(threading.local):
    """Room for a launch's arguments. Each thread has its own, as launching releases the GIL."""

    def __init__(self) -> None:
        values = ctypes.create_string_buffer(4096)  # CUDA's limit
        first = ctypes.addressof(values)
        # The shape is the fourth argument, but lies last here as its size varies.
        self._pointers = (ctypes.c_void_p * 5)(*(first + 8 * slot for slot in (0, 1, 2, 4, 3)))
        self.both = memoryview(values), ctypes.addressof(self._pointers)


_slots = _ArgumentSlots()


class Launch:
    """A plan and its compiled kernel.

    Calling a RawKernel converts each argument through NumPy, which alone would make a call slower
    than torch.index_select. This writes the arguments' bytes and calls the driver.
    """

    def __init__(self, plan: Plan, order: source.OrderType, device: int) -> None:
        expression = source.name_expression(plan, order)
        kernel, self._context = load_kernel(
            plan.family, expression, order.declaration, device, plan.cluster > PORTABLE_CLUSTER
        )
        self._geometry = (kernel.ptr, *plan.grid, *plan.block, plan.shared_bytes)
        self._shape = plan.shape
        self._write = struct.Struct(f"PPPP{len(plan.shape)}s").pack_into

    def run(self, x: int, y: int, stream: int, table: int = 0, counters: int = 0) -> None:
        """For a sum, `table` is the address of the second operand."""
        values, pointers = _slots.both
        self._write(values, 0, x, y, table, counters, self._shape)
        kernel, across, down, width, height, shared_bytes = self._geometry
        previous = _current_context()
        # They differ on a thread's first CUDA call, and for an array on another GPU.
        if previous != self._context:
            driver.ctxSetCurrent(self._context)
        try:
            _launch_kernel(
                kernel, across, down, 1, width, height, 1, shared_bytes, stream, pointers, 0
            )
        finally:
            if previous != self._context:
                driver.ctxSetCurrent(previous)


def is_capturing(stream: int) -> bool:
    # The default stream cannot be captured, and asking about it fails during another's capture.
    return stream > runtime.streamLegacy and bool(runtime.streamIsCapturing(stream))


def upload(values: NDArray[np.unsignedinteger], address: int, stream: int, *, wait: bool) -> None:
    """Copies to the current device. CUDA has read `values` by the time this returns."""
    runtime.memcpyAsync(
        address, values.ctypes.data, values.nbytes, runtime.memcpyHostToDevice, stream
    )
    if wait:
        runtime.streamSynchronize(stream)


def upload_beside_capture(values: NDArray[np.unsignedinteger]) -> tuple[Any, int]:
    """Copies to new memory on the current device, outside the graph: its owner and address."""
    with libcuda.beside_capture():
        memory, stream = cupy.cuda.Memory(values.nbytes), cupy.cuda.Stream(non_blocking=True)
        upload(values, memory.ptr, stream.ptr, wait=True)
    return memory, memory.ptr


def zero(address: int, nbytes: int, stream: int) -> None:
    runtime.memsetAsync(address, 0, nbytes, stream)


class Marker:
    """A point in a stream's work."""

    def __init__(self, device: int) -> None:
        self._device = device
        with on_device(device):
            self._event = cupy.cuda.Event(disable_timing=True)

    def place(self, stream: int) -> None:
        with on_device(self._device):
            runtime.eventRecord(self._event.ptr, stream)

    def is_passed(self) -> bool:
        return bool(self._event.done)


def compile_errors(code: str, expressions: list[str], architecture: int) -> str | None:
    """Compiles without loading, which works where there is no GPU. The log, if it fails."""
    program = nvrtc.createProgram(code, "cuperm.cu", (), ())
    try:
        for expression in expressions:
            nvrtc.addNameExpression(program, expression)
        as_in_cupy = [
            "--device-as-default-execution-space",
            "-ftz=true",
            f"-arch=sm_{architecture}",
        ]
        nvrtc.compileProgram(program, [*source.OPTIONS, *as_in_cupy])
    except nvrtc.NVRTCError:
        return str(nvrtc.getProgramLog(program))
    finally:
        nvrtc.destroyProgram(program)
    return None
