"""The choices of the rule, for calls whose winner on an H100 is beyond doubt."""

from itertools import product

import pytest
import torch

from cuperm._accelerate import gates, rule
from cuperm._accelerate.overrides import OVERRIDES
from cuperm._accelerate.work import Fusion, Indexing
from tests.gpus import H100, H200, T4


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def is_taken(name, *arguments, gpu=H100, **options):
    override, is_deterministic = OVERRIDES[name], torch.are_deterministic_algorithms_enabled()
    work = override.translate(*arguments, **options).work
    is_large = gates.lets_through(override.gate, arguments, options)
    return is_large and rule.pays(work, gpu, is_deterministic)


def sums(count, size, width, dtype=torch.float32):
    """Whether each operator that can sum rows is taken."""
    y, values = empty(size, width, dtype=dtype), empty(count, width, dtype=dtype)
    index = empty(count, dtype=torch.int64)
    spread = index[:, None].expand_as(values)
    return {
        is_taken("index_add_", y, 0, index, values),
        is_taken("scatter_add_", y, 0, spread, values),
        *(
            [
                is_taken("_index_put_impl_", y, [index], values, True),
                is_taken("scatter_add_", y, 0, spread.contiguous(), values),
                is_taken("scatter_reduce_.two", y, 0, spread, values, "mean"),
                is_taken("scatter_.value_reduce", y, 0, spread, 1, reduce="add"),
            ]
            if dtype.itemsize == 2
            else []
        ),
    }


@pytest.fixture(params=[False, True])
def is_deterministic(request):
    torch.use_deterministic_algorithms(request.param)
    yield request.param
    torch.use_deterministic_algorithms(False)


def test_wide_sums_are_taken_and_narrow_ones_only_from_a_sort(is_deterministic):
    assert sums(4_000_000, 200_000, 128) == {True}
    assert sums(4_000_000, 200_000, 4) == {is_deterministic}
    assert sums(10, 10, 16) == {False}


def test_no_width_and_no_operator_decides_a_16_bit_sum(is_deterministic):
    counts, sizes = [257, 1023, 1024, 32_767, 32_768, 10**6, 10**7], [1, 1000, 10**5, 10**7]
    seen = set()
    for count, size in product(counts, sizes):
        widths = 1, 3, 128, 16_384
        (choice,) = set.union(*(sums(count, size, n, torch.bfloat16) for n in widths))
        seen.add(choice)
    assert seen == {False, True}


@pytest.mark.parametrize("gpu", [H100, H200, T4])
def test_copies(gpu, monkeypatch):
    monkeypatch.setattr(rule, "TORCH_VERSION", (2, 11))
    x, dense = empty(8192, 8192), {"memory_format": torch.contiguous_format}
    assert is_taken("clone", x.t(), gpu=gpu, **dense)
    assert not is_taken("clone", x.t(), gpu=gpu)  # which keeps the layout, and so is a plain copy
    assert not is_taken("clone", x[:500, :500].t(), gpu=gpu, **dense)


def test_a_torch_that_transposes_in_tiles_keeps_wide_elements(monkeypatch):
    monkeypatch.setattr(rule, "TORCH_VERSION", (2, 16))
    dense = {"memory_format": torch.contiguous_format}
    assert not is_taken("clone", empty(8192, 8192).t(), **dense)
    assert is_taken("clone", empty(8191, 8193, dtype=torch.uint8).t(), **dense)


def test_long_rows_are_torchs_to_take():
    index = empty(65_536, dtype=torch.int64)
    assert is_taken("index_select", empty(10**6, 16), 0, index)
    assert not is_taken("index_select", empty(10**6, 2048), 0, index)


def is_taken_compiled(count, size, width, itemsize=4, reduce="sum", **fusion):
    work = Indexing(
        "scatter_add", reduce, itemsize, True, count * width, count, size, width, width, 1, 1, False
    )
    return rule.pays_compiled(work, Fusion(**{"split_bytes": 0} | fusion), H100, False)


def test_under_inductor_wide_messages_are_taken_and_narrow_or_few_ones_are_not():
    def messages(edges, width):
        nodes = edges // 20
        return is_taken_compiled(
            edges, nodes, width, source_bytes=4 * nodes * width, is_weighted=True
        )

    assert messages(4_000_000, 128)
    assert not messages(4_000_000, 8)
    assert not messages(40_000, 128)


def test_under_inductor_a_lone_call_must_pay_for_its_split():
    assert is_taken_compiled(1_000_000, 100_000, 256)
    assert not is_taken_compiled(1_000_000, 100_000, 256, split_bytes=1_000_000 * 256 * 4)
    assert not is_taken_compiled(1_000_000, 100_000, 256, reduce="take")


@pytest.mark.parametrize("count", [200, 20_000, 40_000, 4_000_000])
def test_a_16_bit_sum_goes_the_same_way_under_inductor(count):
    eager = sums(count, 10_000, 64, torch.bfloat16)
    ways = product((1, 4096), (0, 2 * count * 4096))
    assert {
        is_taken_compiled(count, 10_000, w, 2, split_bytes=s, may_grow=True) for w, s in ways
    } == eager
