"""The real kernels and the real plans, without a GPU."""

import shutil
import sys
from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest
import torch

from cuperm._commands.case import Case
from cuperm._commands.cases import quick_cases, random_cases
from cuperm._planning import arguments
from cuperm._planning.choose import route
from tests.cpu_cuda import Simulator
from tests.gpus import ANY_SIZE, FEW, T4, TINY

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("g++"), reason="needs g++ on Linux"
)

CASES = [
    *((case, TINY) for case in quick_cases(fill_bytes=30_000)),
    *((case, TINY) for case in random_cases(400, seed=0, max_bytes=60_000)),
    *((replace(case, specialize=True), TINY) for case in random_cases(60, 1, max_bytes=60_000)),
    # Every order of up to five axes
    *(
        (Case((3, 4, 5, 6, 8)[-rank:], 2 ** (at % 5), axes=axes), ANY_SIZE)
        for rank in range(1, 6)
        for at, axes in enumerate(permutations(range(rank)))
    ),
    # Blocks that share a row
    *((Case((2, n), 2, out=out), FEW) for n in (12_000, 12_001) for out in (None, "offset", "x")),
    # Either side of the longest row that fits in 64 KB
    *((Case((2, n), 4, x="offset", out="x"), T4) for n in (16_380, 16_383, 16_385)),
]


@pytest.fixture(scope="module")
def simulator(tmp_path_factory):
    launches = [launch for case, gpu in CASES for launch in case.launches(gpu)]
    return Simulator(tmp_path_factory.mktemp("kernels"), launches)


@pytest.mark.parametrize(("case", "gpu"), CASES, ids=[str(case) for case, _ in CASES])
def test_kernel_matches_numpy(simulator, case, gpu):
    assert simulator.fault(case, gpu) is None


@pytest.mark.parametrize(
    ("case", "right", "wrong"),
    [
        (Case((300, 64), 4), "__syncthreads();", ""),
        (Case((300, 64), 4), "wait_for_copies();", ""),
        (Case((301, 63), 4), "offset + bytes <= end", "true"),
        (
            Case((2, 72, 80), 4, axes=(0, 2, 1)),
            "wait_for_copies();\n  __syncthreads();",
            "wait_for_copies();",
        ),
        (Case((5, 6, 7, 90), 4, axes=(3, 2, 1, 0)), "    __syncthreads();", ""),
        (Case((2, 72, 80), 4, axes=(0, 2, 1)), "(Int)i < group", "(Int)i <= group"),
        (Case((5, 515), 4, axis=0), "slice.holds(within[item], 16)", "true"),
        (Case((3, 255), 4, x="stepped"), "pack * PACK);", "1);"),
    ],
)
def test_a_planted_fault_is_caught(tmp_path, case, right, wrong):
    def plant(text):
        assert right in text
        return text.replace(right, wrong)

    assert Simulator(tmp_path, case.launches(TINY), plant).fault(case, TINY)


@pytest.mark.parametrize("case", [case for case, _ in CASES if case.module], ids=str)
def test_a_corrupt_buffer_stays_in_bounds(simulator, case):
    corrupt = np.resize([-(2**63), 2**63 - 1, 2**32, -(2**20), 7, 7], case.shape[case.axis])
    (x,), y, size = case.arena.inputs, case.arena.y, case.arena.size
    arena = np.zeros(size, np.uint8)
    x.within(arena)[...] = mark = np.void(b"\x01" * case.itemsize)
    is_from_x = y.within(simulator.run(case, TINY, arena, corrupt)) == mark
    # A kernel that scatters by such a buffer leaves parts of the result unwritten.
    assert is_from_x.any() if case.route(TINY).first.scatters else is_from_x.all()


def test_64_bit_offsets_give_the_same_result(tmp_path, monkeypatch):
    monkeypatch.setattr(arguments, "NARROW_LIMIT", 0)
    monkeypatch.setattr("cuperm._commands.case.route", route.__wrapped__)
    cases = [Case((9, n), 2, axis=0, x="upside_down") for n in (3, 512, 515)]
    launches = [launch for case in cases for launch in case.launches(TINY)]
    assert all("i64" in plan.constants for plan, _ in launches)
    simulator = Simulator(tmp_path, launches)
    assert [simulator.fault(case, TINY) for case in cases] == [None] * 3


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_floats_round_as_torch_does(tmp_path, dtype):
    case = Case((256, 256), 2, add=str(dtype).removeprefix("torch."), z="transposed")
    before = np.random.default_rng(0).integers(256, size=case.arena.size, dtype=np.uint8)
    after = Simulator(tmp_path, case.launches(TINY)).run(case, TINY, before, np.arange(0))
    a, b, got = (
        torch.tensor(placed.within(after).view("i2")).view(dtype)
        for placed in (*case.arena.inputs, case.arena.y)
    )
    torch.testing.assert_close(got, a + b, rtol=0, atol=0, equal_nan=True)
