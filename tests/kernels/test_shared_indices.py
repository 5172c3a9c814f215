"""Indices that differ from row to row, but that a batch shares, become a table with sections."""

from dataclasses import replace
from math import prod

import numpy as np
import pytest

import cuperm
from cuperm._commands.cases import DeviceIndexCase
from cuperm._commands.check import compile_kernels
from cuperm._runtime import installation
from tests.cpu_cuda import fault
from tests.cpu_cuda.device import KernelError
from tests.gpus import H100, TINY


def take(shape, dtype, index_shape, axis=-1, **options):
    return DeviceIndexCase(shape, dtype, axis, "take_along_axis", index_shape, **options)


def permute(shape, dtype, index_shape, **options):
    return DeviceIndexCase(shape, dtype, -1, "permute", index_shape, **options)


def families(case, gpu):
    return [launch.config.family for launch in case.program(gpu).launches]


CASES = [
    # The sharing axis is outer, inner, between and around those along which the indices vary.
    take((23, 9, 128), 2, (1, 9, 128), pad_index=-1),
    take((23, 9, 128), 2, (23, 9, 128), index_view="broadcast", check="assert", pad_index=5),
    take((9, 70, 41), 2, (9, 1, 43), index_dtype="int32", view="offset"),
    take((3, 17, 4, 100), 4, (3, 1, 4, 150), check=True),
    take((3, 17, 4, 100), 4, (3, 1, 4, 150), index_view="reversed", index_dtype="uint8"),
    take((9, 5, 2, 300), 1, (1, 5, 1, 515), out="padded", index_view="upside_down"),
    take((11, 8, 301), 2, (1, 8, 301), view="upside_down", out="shifted"),
    take((11, 1, 300), 2, (1, 8, 304)),
    take((9, 4, 250, 3), 2, (1, 4, 260, 1), axis=2),
    take((8, 2, 33_000), 1, (1, 2, 17_001)),
    *(permute((23, 9, 128), 2, (1, 9, 128), check=check) for check in (False, True, "assert")),
    permute((7, 33, 129), 4, (7, 1, 129), out="offset", index_view="stepped"),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_sections_match_numpy(programs, case):
    programs.build(kernel for each in CASES for kernel in each.kernels(TINY))
    assert "rows" in families(case, TINY)
    assert fault(programs, case, TINY) is None


def test_sections_compile():
    if missing := installation.fault():
        pytest.skip(missing)
    assert compile_kernels(CASES, TINY, 90) >= 10


def test_relative_positions_take_one_narrow_table():
    case = take((384, 512, 512), "bfloat16", (384, 512, 512), index_view="broadcast")
    assert families(case, H100) == ["build_plain", "rows"]
    assert families(replace(case, check="assert"), H100) == ["build_plain", "rows"]
    assert [buffer.nbytes for buffer in case.program(H100).prepared] == [512 * 544 * 2]


@pytest.mark.parametrize("length", range(1, 40))
def test_scratch_stays_under_17_bytes_an_index(length):
    case = take((100, 4096, length, 31), 1, (100, 1, length, 1), axis=2)
    assert sum(each.nbytes for each in case.program(H100).prepared) < 17 * prod(case.index_shape)


@pytest.mark.parametrize(
    "case",
    [
        take((4, 8192, 512), 2, (1, 8192, 512)),  # too few rows share
        take((16, 64, 512), 2, (1, 64, 512)),  # too small
        take((384, 4096, 32), 2, (1, 4096, 32)),  # short rows, far apart
        take((384, 512, 512), 8, (1, 512, 512)),  # wide words
        take((384, 512, 512), 2, (1, 512, 64)),  # most of a row is dropped
        DeviceIndexCase((384, 512, 512), 2, -1, "inverse", (1, 512, 512)),
    ],
    ids=str,
)
def test_no_table_where_it_would_not_pay(case):
    assert families(case, H100) == ["per_row"]


@pytest.mark.parametrize(
    ("function", "wrong", "message"),
    [(cuperm.take_along_axis, 128, "out of range"), (cuperm.permute, 0, "no permutation")],
)
def test_the_last_section_is_asserted(simulated, function, wrong, message):
    x, indices = np.zeros((23, 9, 128), np.int16), np.tile(np.arange(128), (1, 9, 1))
    function(x, indices, check="assert")
    assert "Sectioned" in simulated.launched[-1].expression
    indices[0, -1, -1] = wrong
    with pytest.raises(KernelError, match=message):
        function(x, indices, check="assert")


def test_new_sizes_give_the_right_result(simulated):
    random = np.random.default_rng(0)
    for heads, count in [(23, 9), (24, 10), (25, 12), (29, 11), (31, 14)]:
        x = random.integers(2**15, size=(heads, count, 128), dtype=np.int16)
        indices = random.integers(128, size=(1, count, 128))
        got = cuperm.take_along_axis(x, indices, check=False)
        assert np.array_equal(got, np.take_along_axis(x, indices, -1))
        assert "Sectioned" in simulated.launched[-1].expression
