"""A device for the executor that runs the real kernels on the CPU, under ASan and UBSan."""

import shutil
import sys
from contextlib import contextmanager

import numpy as np
import pytest
import torch

from cuperm import _backends
from cuperm._backends import numpy_arrays
from cuperm._backends.torch import tensors
from cuperm._commands.check import arenas_after
from cuperm._fuse.examples import Examples
from tests.cpu_cuda.device import CpuDevice, KernelError
from tests.cpu_cuda.libraries import SimulatedNumpy, SimulatedTorch

HAS_COMPILER = sys.platform == "linux" and bool(shutil.which("g++"))


@contextmanager
def simulating(programs, gpu, backwards=False):
    """Makes CPU tensors and NumPy arrays take the path of a GPU's arrays."""
    device = CpuDevice(programs, gpu, backwards)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tensors, "library", SimulatedTorch(device))
        arrays = SimulatedNumpy(device)
        patch.setitem(_backends.appliers, np.ndarray, arrays.apply)
        patch.setattr(Examples, "has_kernels", True)
        for name in ("apply", "copy_indices", "explain"):
            patch.setattr(numpy_arrays, name, getattr(arrays, name))
        yield device


def fault(programs, case, gpu):
    """Runs a case in both orders of threads, and returns what went wrong or None."""
    before, wanted = case.contents()
    for backwards in (False, True):
        with simulating(programs, gpu, backwards):
            try:
                after = run(case, before)
            except KernelError as error:
                return str(error)
        if mismatch := case.arena.mismatch(after, wanted):
            return mismatch
    return None


def run(case, before, call=None):
    """Returns the arena's bytes after the case's call."""
    memory = torch.tensor(before) if case.is_torch_only() else before.copy()
    return next(arenas_after(case, call or case.call("cpu"), memory))
