import gc
import io
import os
import subprocess
import sys
import textwrap
from itertools import islice
from math import prod
from pathlib import Path
from random import Random

import numpy as np
import pytest
import torch

from cuperm import Permutation
from cuperm._commands.cases import TransposeCase
from cuperm._commands.check.random_cases import random_case
from tests.gpus import ANY_SIZE

ROOT = Path(__file__).parent.parent
HAS_JIT = hasattr(torch.jit, "trace")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
on_each_device = pytest.mark.parametrize("device", DEVICES)
# This adds the kernels as they are simulated on the CPU.
on_each_path = pytest.mark.parametrize("device", [*DEVICES, "simulated"], indirect=True)
with_kernels = pytest.mark.parametrize("device", [DEVICES[1], "simulated"], indirect=True)


def bits(tensor):
    dense = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return dense.copy_(tensor.detach()).reshape(-1).view(torch.uint8).cpu()


def assert_same_bits(got, wanted):
    assert (got.shape, got.dtype, got.device) == (wanted.shape, wanted.dtype, wanted.device)
    assert torch.equal(bits(got), bits(wanted))


def numbered(*shape, device="cpu", dtype=torch.float32):
    """Returns a tensor in which each element holds its own position."""
    return torch.arange(torch.Size(shape).numel(), device=device).reshape(shape).to(dtype)


def scaled(device, *shape):
    """The simulated GPU is so small that shorter arrays take the paths of long ones."""
    return shape if device == "cuda" else tuple(n // 10 if n > 300 else n for n in shape)


def taken(x, p, axis=-1):
    return x.index_select(axis, torch.tensor(p.indices, device=x.device))


def shuffled(n, specialize=True, seed=0):
    return Permutation(np.random.default_rng(seed).permutation(n), specialize=specialize)


def families(case, gpu):
    return [launch.config.family for launch in case.program(gpu).launches]


def random_cases(count, seed, max_bytes):
    return (random_case(seed, number, max_bytes) for number in range(count))


def tiled_cases(count, max_bytes):
    """Returns random cases that, planned for ANY_SIZE, get the tiles of large arrays."""
    cases = random_cases(100 * count, seed=1, max_bytes=max_bytes)
    tiled = (c for c in cases if "tiles" in families(c, ANY_SIZE))
    return list(islice(tiled, count))


def boxed_cases(count, max_bytes):
    """Returns transpositions of narrow words that, planned for ANY_SIZE, get boxes."""
    draw, cases = Random(0), []
    while len(cases) < count:
        rank, size = draw.randint(2, 5), draw.choice([1, 2])
        shape = tuple(round(2 ** draw.uniform(1, 10)) for _ in range(rank))
        view = draw.choice(["dense", "dense", "offset", "padded", "columns", "upside_down"])
        out = draw.choice([None, None, "offset", "padded", "upside_down"])
        case = TransposeCase(
            shape, size, axes=tuple(draw.sample(range(rank), rank)), view=view, out=out
        )
        if max_bytes // 5 < prod(shape) * size < max_bytes and "boxes" in families(case, ANY_SIZE):
            cases.append(case)
    return cases


def keep_busy():
    """Holds up the current stream for some tens of milliseconds."""
    torch.cuda._sleep(100_000_000)


def churn():
    """Overwrites whatever small blocks the current stream has just got back."""
    gc.collect()
    return [torch.zeros(size, dtype=torch.uint8, device="cuda") for size in [512, 2560] * 200]


def run_python(code):
    """Runs code in a new process, and returns what it printed."""
    ran = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert ran.returncode == 0, ran.stderr[-3000:]
    return ran.stdout.strip()


def jit_trace(function, x, **options):
    if not HAS_JIT:
        pytest.skip("this torch has no torch.jit.trace")
    return torch.jit.trace(function, x, **options)


def reloaded_trace(model, x):
    traced = jit_trace(model, x)
    torch.jit.save(traced, stored := io.BytesIO())
    return torch.jit.load(io.BytesIO(stored.getvalue()))


WILD = [-(2**63), 2**63 - 1, 2**32, 2**32 + 1, -(2**32), 2**31, -(2**31)]


def orders(*shape, axis=-1, device="cpu"):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0)).argsort(axis).to(device)


def drawn(size, *shape, device="cpu"):
    return torch.randint(-size, size, shape, generator=torch.Generator().manual_seed(0)).to(device)


def small_integers(shape, dtype):
    return torch.randint(-3, 4, shape, device="cuda", dtype=torch.int8).to(dtype)
