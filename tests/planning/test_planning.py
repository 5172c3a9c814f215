"""The pure layer: simplification, overlap, division and the choice of kernel."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from cuperm._commands.cases import IndexMapCase, PermutationCase, TransposeCase
from cuperm._layout import Layout, overlap, overlaps_itself
from cuperm._planning.builders import build_program
from cuperm._planning.params import fast_divmod
from cuperm._planning.problem import simplify
from cuperm._runtime.source import TableSource
from cuperm._task import IDENTITY, Epilogue, Lookup, Number, Task
from tests.gpus import H100, H200, T4
from tests.helpers import families

VIEWS = ["dense", "offset", "columns", "padded", "swap01", "reversed", "stepped", "mirrored"]


@st.composite
def layouts(draw, shape, itemsize):
    strides = tuple(draw(st.integers(-12, 12)) * itemsize for _ in shape)
    return Layout(shape, strides, itemsize, 0)


@st.composite
def layout_pairs(draw):
    shape = tuple(draw(st.lists(st.integers(1, 4), min_size=1, max_size=4)))
    itemsize = draw(st.sampled_from([1, 2, 4]))
    return draw(layouts(shape, itemsize)), draw(layouts(shape, itemsize))


def byte_offsets(layout):
    positions = np.indices((*layout.shape, layout.itemsize))
    return np.tensordot((*layout.strides, 1), positions, 1)


@settings(max_examples=300)
@given(layout_pairs(), st.integers(-60, 60))
def test_overlap_is_exact(pair, distance):
    x, y = (byte_offsets(layout).ravel() for layout in pair)
    assert overlap(*pair, distance) == bool(set(x) & set(y + distance))
    assert overlaps_itself(pair[0]) == (len(set(x)) < len(x))
    assert pair[0].span == (x.min(), x.max() + 1)


@settings(max_examples=300)
@given(layout_pairs(), st.booleans(), st.integers(0, 3))
def test_simplifying_moves_the_same_bytes(pair, is_dense, axis):
    x, y = (layout.contiguous() for layout in pair) if is_dense else pair
    axis %= len(x.shape)
    problem = simplify(x, y, axis)
    axes = [problem.permuted, *problem.batch]
    simplified = [
        (
            place[0],
            byte + sum(i * a.x_stride for i, a in zip(place, axes, strict=True)),
            byte + sum(i * a.y_stride for i, a in zip(place, axes, strict=True)),
        )
        for place in product(*(range(a.extent) for a in axes))
        for byte in range(problem.slice_bytes)
    ]
    index = np.indices((*x.shape, x.itemsize))[axis]
    original = zip(index.ravel(), byte_offsets(x).ravel(), byte_offsets(y).ravel(), strict=True)
    assert sorted(simplified) == sorted(original)


@pytest.mark.parametrize("bits", [32, 64])
@given(data=st.data())
def test_magic_division_is_exact(bits, data):
    numbers = st.integers(1, 2 ** (bits - 1) - 1)
    value, magic, shift = fast_divmod(data.draw(numbers), bits).values()
    top = 2 ** (bits - 1) - 1
    assert -top - 1 <= magic <= top
    magic %= 2**bits
    for n in (data.draw(numbers), value - 1, value, top, top // value * value - 1):
        assert ((n * magic >> bits) + n) % 2**bits >> shift == n // value


@settings(max_examples=500)
@given(
    st.builds(
        PermutationCase,
        shape=st.lists(st.integers(1, 300) | st.integers(1, 2**18), min_size=1, max_size=3)
        .map(tuple)
        .filter(lambda shape: np.prod(shape) < 2**36),
        dtype=st.sampled_from([1, 2, 4, 8, 16]),
        axis=st.integers(0, 2),
        view=st.sampled_from(VIEWS),
        out=st.sampled_from(["x", *VIEWS]),
    ),
    st.sampled_from([H100, T4]),
)
def test_every_plan_is_within_cudas_limits(case, gpu):
    assert_within_limits(case.program(gpu), gpu)


@settings(max_examples=500)
@given(
    st.lists(st.integers(2, 13) | st.sampled_from([48, 96, 4096]), min_size=2, max_size=5)
    .filter(lambda shape: np.prod(shape, dtype=float) < 2**36)
    .flatmap(lambda shape: st.tuples(st.just(tuple(shape)), st.permutations(range(len(shape))))),
    st.sampled_from([1, 2, 4, 8]),
    st.sampled_from([1, 2]),
)
@example(((2, 4096, 7, 2, 3), (1, 3, 0, 2, 4)), 2, 2)
@example(((100_000, 2, 6), (1, 0, 2)), 4, 2)
def test_tiles_fit_a_small_gpu(transposition, itemsize, operands):
    shape, axes = transposition
    x = Layout(shape, shape, itemsize, 0).contiguous().transposed(axes)
    epilogue = Epilogue("add", Number("Float32", 4), x) if operands == 2 else IDENTITY
    assert_within_limits(build_program(Task(x, x.contiguous(), epilogue=epilogue), T4), T4)


def assert_within_limits(program, gpu):
    for config, *_ in program.launches:
        assert 1 <= config.grid[0] < 2**31
        assert 1 <= config.grid[1] < 2**16
        assert 32 <= config.block[0] * config.block[1] <= 1024
        assert config.shared_bytes <= gpu.shared_bytes


@pytest.mark.parametrize(
    ("case", "family"),
    [
        (PermutationCase((10, 36), 4), "gather"),
        (PermutationCase((1, 4096), 2), "gather"),
        (PermutationCase((4096, 4096), 2), "rows"),
        (PermutationCase((4096, 50257), 4), "rows"),
        (PermutationCase((4096, 4096), 2, view="columns"), "rows"),
        (PermutationCase((8192, 464, 49), 2, axis=1), "rows"),
        (PermutationCase((4096, 7168), 2, axis=0), "slices"),
        (PermutationCase((4096, 5121), 2, axis=0), "slices"),
        (PermutationCase((2048, 128_256), 2), "cluster"),
        (PermutationCase((2048, 100_000), 2), "cluster"),
        (PermutationCase((2048, 100_000), 2, out="x"), "cluster"),
        (PermutationCase((1, 128_256), 2), "gather"),
        (PermutationCase((2048, 128_256), 2, function="Permute.forward"), "cluster"),
        (PermutationCase((2048, 128_256), 2, function="permute"), "cluster"),
        (IndexMapCase((4096, 4096), 2, -1, "sorted 2048"), "rows"),
        (IndexMapCase((4096, 4096), 2, -1, "sorted 2048", adjoint=True), "rows"),
        (IndexMapCase((4096, 8192), 4, -1, "sorted 200"), "columns"),
        (IndexMapCase((512, 128_256), 2, -1, "random 128256"), "columns"),
        (IndexMapCase((512, 128_256), 2, -1, "sorted 32000", adjoint=True), "columns"),
        (IndexMapCase((4096, 512), 2, 0, "masked random 9000"), "slices"),
        (IndexMapCase((4096, 512), 2, -1, "random 700", view="transposed"), "tiles"),
        (
            IndexMapCase((4096, 512), "float32", -1, "skewed 900", adjoint=True),
            "segment_sum_rows",
        ),
        (
            IndexMapCase((4096, 512), "int32", 0, "random 900", adjoint=True),
            "segment_sum",
        ),
        (TransposeCase((8191, 16385), 2, axes=(1, 0)), "boxes"),
        (TransposeCase((80, 2**21), 1, axes=(1, 0)), "boxes"),
        (TransposeCase((46_246_754, 4), 1, axes=(1, 0)), "tiles"),
        (TransposeCase((8192, 16384), 2, axes=(1, 0)), "tiles"),
        (TransposeCase((512, 224, 224, 3), 1, axes=(0, 3, 1, 2)), "tiles"),
        (PermutationCase((128, 2**20), 4), "two_pass"),
        (PermutationCase((1, 2**20), 4), "gather"),
        (PermutationCase((128, 2**20), 16), "gather"),
    ],
    ids=str,
)
def test_the_family_chosen(case, family):
    assert families(case, H100)[-1] == family


def test_a_temporary_only_where_memory_is_truly_shared():
    assert not PermutationCase((1, 4096), 2, out="x").program(H100).run.scratch
    unaligned = PermutationCase((9, 30, 512), 2, axis=1, view="offset", out="x")
    assert not unaligned.program(H100).run.scratch
    assert PermutationCase((9, 4096), 2, out="shifted").program(H100).run.scratch
    assert len(PermutationCase((9, 2**21), 2, out="x").program(H100).launches) == 2
    half = Layout((100, 8), (64, 4), 4, 0)
    assert not build_program(Task(half, half, Lookup(1)), H100, (("x", 32),)).run.scratch


@pytest.mark.parametrize(("n", "itemsize"), [(3, 1), (36, 4), (1001, 2), (4096, 2), (50257, 4)])
def test_batch_sizes_share_a_few_kernels(n, itemsize):
    batches = [*range(1, 601), *(3**k for k in range(6, 13))]
    assert len({PermutationCase((batch, n), itemsize).kernels(H100)[0] for batch in batches}) <= 5


@pytest.mark.parametrize("item", [(4096,), (64, 48), (3, 32, 32)])
def test_a_changing_batch_transposes_with_few_kernels(item):
    axes = (1, 0) if len(item) == 1 else (0, *range(2, len(item) + 1), 1)
    cases = (TransposeCase((batch, *item), 4, axes=axes) for batch in range(1, 601))
    assert len({case.kernels(H100)[0] for case in cases}) <= 12


def test_boxes_take_any_extents_with_few_kernels():
    cases = (TransposeCase((64, length, 197), 2, axes=(0, 2, 1)) for length in range(1001, 3001, 2))
    assert len({case.kernels(H100)[0] for case in cases}) <= 6


def test_a_short_group_is_not_cut_to_make_room():
    (kernel,) = TransposeCase((65536, 4, 768), 2, axes=(0, 2, 1)).kernels(H100)
    assert "Group<1, -1, 768>, Group<1, -1, 4>" in kernel.expression


@pytest.mark.parametrize("itemsize", [1, 2])
def test_a_clusters_last_gather_of_narrow_words_is_spread_over_the_banks(itemsize):
    case = PermutationCase((4096, 2**17), itemsize)
    takes = TableSource.of(case.op().applied, case.program(H100).tables[0]).values().view("u2")
    gathers = takes[: 2**17].reshape(-1, 32, 8).swapaxes(1, 2).reshape(-1, 32)  # Bytes go in pairs.
    ways = [np.bincount(np.unique(each // 2) % 32).max() for each in gathers]
    assert np.mean(ways) < 2.5  # at random, 3.5


@pytest.mark.parametrize("gpu", [H100, H200, T4], ids=["H100", "H200", "T4"])
@pytest.mark.parametrize("itemsize", [1, 2, 4, 8, 16])
@pytest.mark.parametrize("n", [65_537, 160_000, 240_000, 700_001, 2**21])
def test_planned_tables_are_small_and_do_not_follow_the_batch(gpu, itemsize, n):
    case = PermutationCase((4096, n), itemsize)
    (table,) = case.program(gpu).tables
    assert TableSource.of(case.op().applied, table).values().nbytes <= 8 * n
    assert replace(case, shape=(301, n), view="offset").program(gpu).tables == [table]


@pytest.mark.parametrize(
    ("take", "size"),
    [("random", 2**12), ("random", 2**19), ("skewed", 2**17), ("stretched", 2**17 - 1)]
    + [("distinct", int(ratio * 2**17)) for ratio in (1.01, 1.5, 2, 15)],
)
def test_a_maps_tables_are_small(take, size):
    case, count = IndexMapCase((64, size), "float32", -1, f"{take} {2**17}"), 2**17
    ops = [(each.op(), each) for each in (case, replace(case, adjoint=True))]
    tables = [TableSource.of(op.applied, each.program(H100).tables[0]) for op, each in ops]
    assert sum(table.values().nbytes for table in tables) <= 12 * count + 4 * size * ops[1][0].sums


@settings(max_examples=300)
@given(
    st.sampled_from(["distinct", "masked random", "skewed"]),
    st.lists(st.integers(1, 40) | st.integers(1, 2**17), min_size=4, max_size=4),
    st.sampled_from(["int8", "float16", "float32", "complex128"]),
    st.sampled_from(VIEWS),
    st.booleans(),
    st.sampled_from([H100, T4]),
)
def test_every_maps_plan_is_within_cudas_limits(kind, extents, dtype, x, adjoint, gpu):
    count, batch, size, inner = extents
    shape = batch, size, inner if inner < 40 else 1
    case = IndexMapCase(shape, dtype, 1, f"{kind} {count}", adjoint=adjoint, view=x)
    assume(batch * max(size, count) * shape[2] < 2**36)
    assert_within_limits(case.program(gpu), gpu)


@pytest.mark.parametrize(
    ("shape", "method", "wanted"),
    [
        ((600, 1001), "forward", ["gather"]),
        ((600, 1001), "inverse", ["gather"]),
        ((600, 2001), "inverse", ["build_plain", "rows"]),
        ((6000, 1001), "forward", ["build_plain", "rows"]),
        ((50, 14336), "forward", ["build_plain", "rows"]),
    ],
)
def test_a_buffer_gets_a_table_only_where_that_pays(shape, method, wanted):
    case = PermutationCase(shape, 2, function=f"Permute.{method}")
    assert [kernel.family for kernel in case.kernels(H100)] == wanted


@pytest.mark.parametrize("length", [8191, 9361, 13_107, 16_381])
def test_rows_of_bytes_are_staged_in_64_kb_too(length):
    assert families(PermutationCase((5000, length), 1), T4) == ["rows"]
