"""The few calls to NVIDIA's driver that CuPy has no binding for."""

import ctypes
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

_CLUSTER_DIMENSION = 4  # CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


@cache
def load() -> ctypes.CDLL:
    """Raises OSError if there is no driver."""
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def version() -> tuple[int, int] | None:
    """The newest CUDA version that the driver supports, or None if there is no driver."""
    number = ctypes.c_int()
    try:
        load().cuDriverGetVersion(ctypes.byref(number))
    except OSError:
        return None
    return (number.value // 1000, number.value % 1000 // 10) if number.value else None


def is_green(stream: int) -> bool:
    """Whether a stream is a green context's. Stream 0 belongs to the current context."""
    if (ask := getattr(load(), "cuStreamGetGreenCtx", None)) is None:  # before CUDA 12.4
        return False
    context = ctypes.c_void_p()
    return not ask(ctypes.c_void_p(stream), ctypes.byref(context)) and bool(context)


def resident_clusters(kernel: int, blocks: int, shared_bytes: int, stream: int = 0) -> int:
    """How many clusters of this kernel run at once on the current device; 0 if it refuses them."""
    # A CUlaunchAttribute, and a CUlaunchConfig that points to it
    dimension = struct.pack("I4x3I52x", _CLUSTER_DIMENSION, blocks, 1, 1)
    attribute = ctypes.create_string_buffer(dimension)
    geometry = (blocks, 1, 1, 32, 1, 1, shared_bytes)
    config = struct.pack("7IPPI4x", *geometry, stream, ctypes.addressof(attribute), 1)
    count = ctypes.c_int()
    ask = load().cuOccupancyMaxActiveClusters
    return 0 if ask(ctypes.byref(count), ctypes.c_void_p(kernel), config) else count.value


def capture_id(stream: int) -> int:
    """The id of the capture that a stream is in. It is unique in the process."""
    status, number = ctypes.c_int(), ctypes.c_uint64()
    answers = ctypes.byref(status), ctypes.byref(number), None, None, None
    if error := load().cuStreamGetCaptureInfo_v2(ctypes.c_void_p(stream), *answers):
        raise RuntimeError(f"cuStreamGetCaptureInfo failed with CUDA error {error}")
    return number.value


@contextmanager
def beside_capture() -> Iterator[None]:
    """Lets this thread allocate, and wait for other streams, while a graph is being captured."""
    mode, exchange = ctypes.c_int(_RELAXED), load().cuThreadExchangeStreamCaptureMode
    exchange(ctypes.byref(mode))
    try:
        yield
    finally:
        exchange(ctypes.byref(mode))
