"""The real kernels and the real plans, without a GPU."""

import shutil
import sys
from dataclasses import replace

import numpy as np
import pytest

from cuperm._commands.cases import Case, quick_cases, random_cases
from cuperm._planning import arguments
from cuperm._planning.choose import route
from tests.cpu_cuda import Simulator
from tests.gpus import FEW, T4, TINY

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("g++"), reason="needs g++ on Linux"
)

CASES = [
    *((case, TINY) for case in quick_cases(fill_bytes=30_000)),
    *((case, TINY) for case in random_cases(250, seed=0, max_bytes=60_000)),
    *((replace(case, specialize=True), TINY) for case in random_cases(60, 1, max_bytes=60_000)),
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
        (Case((5, 515), 4, axis=0), "slice.holds(within[item], 16)", "true"),
        (Case((3, 255), 4, x="stepped"), "place.coordinate[AXIS] * PACK", "1"),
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
    x, y, size = case.arrays()
    arena = np.zeros(size, np.uint8)
    x.within(arena)[...] = mark = np.void(b"\x01" * case.itemsize)
    assert (y.within(simulator.run(case, TINY, arena, corrupt)) == mark).all()


def test_64_bit_offsets_give_the_same_result(tmp_path, monkeypatch):
    monkeypatch.setattr(arguments, "NARROW_LIMIT", 0)
    monkeypatch.setattr("cuperm._commands.cases.route", route.__wrapped__)
    cases = [Case((9, n), 2, axis=0, x="upside_down") for n in (3, 512, 515)]
    launches = [launch for case in cases for launch in case.launches(TINY)]
    assert all("i64" in plan.constants for plan, _ in launches)
    simulator = Simulator(tmp_path, launches)
    assert [simulator.fault(case, TINY) for case in cases] == [None] * 3
