"""The real kernels and the real plans, without a GPU."""

import shutil
import sys

import pytest

from cuperm._commands.cases import Case, quick_cases, random_cases
from tests.cpu_cuda import Simulator, steps_of
from tests.gpus import T4, TINY

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("g++"), reason="needs g++ on Linux"
)

CASES = [
    *((case, TINY) for case in quick_cases(fill_bytes=30_000)),
    *((case, TINY) for case in random_cases(250, seed=0, max_bytes=60_000)),
    # Either side of the longest row that fits in 64 KB
    *((Case((2, n), 4, x="offset", out="x"), T4) for n in (16_380, 16_383, 16_385)),
]


@pytest.fixture(scope="module")
def simulator(tmp_path_factory):
    steps = [step for case, gpu in CASES for step in steps_of(case, gpu)]
    return Simulator(tmp_path_factory.mktemp("kernels"), steps)


@pytest.mark.parametrize(("case", "gpu"), CASES, ids=[str(case) for case, _ in CASES])
def test_kernel_matches_numpy(simulator, case, gpu):
    assert simulator.fault(case, steps_of(case, gpu)) is None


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

    steps = steps_of(case, TINY)
    assert Simulator(tmp_path, steps, plant).fault(case, steps)
