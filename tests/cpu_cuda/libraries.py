"""Array libraries whose arrays are on a CpuDevice. They tell it which memory a kernel may touch."""

from math import prod

import numpy as np
import torch

from cuperm._backends.numpy_arrays import copy_indices
from cuperm._backends.torch.tensors import TorchLibrary
from cuperm._layout import Layout
from cuperm._ops import rules
from cuperm._runtime import executor, owners
from cuperm._runtime.protocols import IRREGULAR, DeviceArrays

POISON = 0xA5


class _OnCpuDevice:
    def __init__(self, device):
        self._device = device

    def describe(self, x):
        (shape, strides, dtype, _, misalignment), address, room = self.describe_itself(x)
        if dtype is None:
            return IRREGULAR
        in_bytes = tuple(self.stride_unit(dtype) * stride for stride in strides)
        begin, end = Layout(tuple(shape), in_bytes, dtype.itemsize, 0).span
        self._device.allow(x, address + begin, address + min(end, room))
        return (shape, strides, dtype, self._device, misalignment), address, room

    def device(self, index):
        return self._device

    def stream(self, index):
        return self._device.stream

    def allocator(self, index):
        def allocate(shape, strides, dtype):
            self.describe(fresh := self.poisoned(shape, strides, dtype))
            return fresh

        return allocate


class SimulatedTorch(_OnCpuDevice, TorchLibrary):
    describe_itself = TorchLibrary.describe
    device_type = 1  # kDLCPU

    def has_kernels(self, x):
        return x.is_cpu

    def on_cpu(self, op, x):
        return executor.execute(self, op, x, (), None)

    def poisoned(self, shape, strides, dtype):
        fresh = torch.empty_strided(shape, strides, dtype=dtype)
        fresh.untyped_storage().fill_(POISON)
        return fresh


class SimulatedNumpy(_OnCpuDevice, DeviceArrays):
    """Stands in for CuPy, whose strides are in bytes and may be negative."""

    reserves_captured_memory = False

    def describe_itself(self, x):
        return (x.shape, x.strides, x.dtype, None, self.address(x) % 16), self.address(x), 2**62

    def stride_unit(self, dtype):
        rules.check_numpy_dtype(dtype)
        return 1

    def address(self, x):
        return x.ctypes.data

    def poisoned(self, shape, strides, dtype):
        return np.full(prod(shape) * dtype.itemsize, POISON, "u1").view(dtype).reshape(shape)

    def allocate(self, nbytes, index, *, lasting=False):
        memory = self.allocator(index)((nbytes,), (1,), np.dtype("u1"))
        return memory, self.address(memory)

    def apply(self, op, x, operands, out):
        rules.check_library(np.ndarray, op, operands, out)
        if not all(isinstance(each, np.ndarray) for each in operands):
            return self.irregular(op, x, operands, out)
        return executor.execute(self, op, x, operands, out)

    def copy_indices(self, indices, size, reading, check):
        copy = copy_indices(indices, size, reading, check)
        owners.register(self, copy, view := copy.view(), size, reading)
        return view

    def explain(self, op, x):
        return executor.explain(self, op, x)

    def irregular(self, op, x, operands, out):
        rules.refuse_upload(self._device.capturing)
        return executor.execute(self, op.unchecked, x, op.through_host(x, *operands), out)
