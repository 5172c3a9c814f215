"""The real executor, plans and kernels, without a GPU."""

from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest
import torch

from cuperm import add, permute
from cuperm._commands.cases import DeviceIndexCase, PermutationCase, TransposeCase
from cuperm._commands.check.quick_cases import chain_cases, device_index_cases, quick_cases
from cuperm._planning import params
from cuperm.nn import Permute
from tests.cpu_cuda import fault, run, simulating
from tests.cpu_cuda.device import KernelError
from tests.gpus import ANY_SIZE, CRAMPED, CRAMPED_CLUSTERS, FEW, H200, T4, TINY
from tests.helpers import WILD, boxed_cases, random_cases, tiled_cases

CASES = [
    *((case, TINY) for case in quick_cases(fill_bytes=30_000)),
    *((case, TINY) for case in random_cases(450, seed=0, max_bytes=60_000)),
    # Every order of up to five axes
    *(
        (TransposeCase((3, 4, 5, 6, 8)[-rank:], 2 ** (at % 5), axes=axes), ANY_SIZE)
        for rank in range(1, 6)
        for at, axes in enumerate(permutations(range(rank)))
    ),
    *((case, ANY_SIZE) for case in tiled_cases(80, max_bytes=100_000)),
    *((case, ANY_SIZE) for case in boxed_cases(90, max_bytes=100_000)),
    *((case, replace(H200, multiprocessors=0)) for case in tiled_cases(12, max_bytes=100_000)),
    # Blocks that share a row
    *(
        (PermutationCase((2, n), 2, out=out), FEW)
        for n in (12_000, 12_001)
        for out in (None, "offset", "x")
    ),
    # Long rows: more rows than clusters, and the lopsided exchanges of a near pattern
    *(
        (PermutationCase((5, 21_000 // size + odd), size, view=x, out=out, indices=perm), gpu)
        for gpu in (CRAMPED, CRAMPED_CLUSTERS)
        for size in (1, 2, 4, 8, 16)
        for odd, x, out, perm in [
            (0, "dense", None, "random"),
            (1, "offset", "padded", "nearly reverse"),
            (1, "upside_down", "x", "nearly roll"),
        ]
    ),
    # Pairs of rows of bytes, with one and with two inboxes
    *(
        (PermutationCase((rows, n), 1, view=x, out=out), CRAMPED_CLUSTERS)
        for rows, x, out in [(1, "dense", None), (19, "dense", "x"), (8, "offset", "padded")]
        for n in (21_008, 21_001)
    ),
    (PermutationCase((7, 100_000), 1, out="x"), TINY),
    # Blocks that share the building of one piece's tables
    *(
        (
            DeviceIndexCase((rows, n), size, -1, "permute", (n,), out="x"),
            replace(CRAMPED_CLUSTERS, multiprocessors=16),
        )
        for rows, n, size in [(5, 21_008, 1), (3, 10_501, 2)]
    ),
    # More rows than alignments; stacks of rows; and tables that stream
    *((PermutationCase((rows, 10_501), 2), CRAMPED_CLUSTERS) for rows in (18, 19)),
    *(
        (
            PermutationCase((17, 20_992 // size + odd), size, out=out),
            replace(CRAMPED, l2_bytes=2**20),
        )
        for size in (1, 2)
        for odd, out in ((0, None), (1, "x"))
    ),
    *((PermutationCase((3, n), 4), replace(CRAMPED, l2_bytes=70_000)) for n in (5248, 5251)),
    *(
        (PermutationCase((2, 3, 6000), 4, view="swap01"), gpu)
        for gpu in (CRAMPED, CRAMPED_CLUSTERS)
    ),
    *((PermutationCase((1, 6001), 4, specialize=True), gpu) for gpu in (CRAMPED, CRAMPED_CLUSTERS)),
    *(
        (DeviceIndexCase((16, 21_001 // size), size, -1, function, (21_001 // size,)), gpu)
        for gpu in (CRAMPED, CRAMPED_CLUSTERS)
        for size, function in ((2, "permute"), (4, "inverse"))
    ),
    # Patterns, in layouts that they do not suit
    *(
        (PermutationCase(shape, 2, axis=axis, view=x, out=out, indices=perm), CRAMPED_CLUSTERS)
        for perm in ("reverse", "roll", "negation", "interleave", "blocks", "pairs")
        for shape, axis, x, out in [
            ((3, 12_800), 1, "offset", "padded"),
            ((2, 66_560), 1, "mirrored", "shifted"),
            ((66_560, 3), 0, "dense", "transposed"),
        ]
    ),
    # Either side of the longest row that fits in 64 KB
    *((PermutationCase((2, n), 4, view="offset", out="x"), T4) for n in (16_380, 16_383, 16_385)),
]


def is_module(case):
    return isinstance(case, PermutationCase) and case.function.startswith("Permute.")


@pytest.fixture(scope="module")
def built(programs):
    programs.build(kernel for case, gpu in CASES for kernel in case.kernels(gpu))
    return programs


@pytest.mark.parametrize(("case", "gpu"), CASES, ids=[str(case) for case, _ in CASES])
def test_kernel_matches_numpy(built, case, gpu):
    assert fault(built, case, gpu) is None


@pytest.mark.parametrize(
    "call", [call for call in CASES if is_module(call[0])], ids=lambda c: str(c[0])
)
def test_a_corrupt_buffer_fails_the_assertion_and_nothing_else(built, call):
    case, gpu = call
    layer, n = Permute(case.reordering(), case.axis), case.shape[case.axis]
    layer.indices.copy_(torch.tensor(np.resize([-(2**63), 2**63 - 1, 2**32, -(2**20), 7, 7], n)))
    with simulating(built, gpu), pytest.raises(KernelError, match="no permutation"):
        run(case, case.contents()[0], layer.inverse if "inverse" in case.function else layer)


@pytest.mark.parametrize(
    "call",
    [
        (c, gpu)
        for c, gpu in CASES
        if isinstance(c, DeviceIndexCase) and c.permutes and isinstance(c.dtype, int)
    ],
    ids=lambda call: str(call[0]),
)
def test_no_order_however_wild_leaves_its_arrays(built, call):
    case, gpu = replace(call[0], check=False), call[1]
    before, _ = case.contents()
    indices = case.arena.inputs[1].within(before).view(case.index_dtype)
    indices[...] = np.resize([*WILD, 1, 1, 1, 1], case.index_shape).astype(case.index_dtype)
    with simulating(built, gpu):
        after = run(case, before)
    case.arena.y.within(after)[...] = case.arena.y.within(before)
    assert np.array_equal(after, before)


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize("inverse", [False, True])
def test_a_cluster_ends_though_a_block_receives_nothing(programs, backwards, inverse):
    x, zeros = np.ones((8, 5251), np.int32), np.zeros(5251, np.int64)
    with simulating(programs, CRAMPED_CLUSTERS, backwards) as device:
        permute(x, zeros, inverse=inverse, check=False)
    assert device.launched[-1].family == "cluster"


def test_64_bit_offsets_give_the_same_result(programs, monkeypatch):
    monkeypatch.setattr(params, "NARROW_LIMIT", 0)
    cases = [PermutationCase((9, n), 2, axis=0, view="upside_down") for n in (3, 512, 515)]
    cases.append(TransposeCase((3, 131, 259), 2, axes=(0, 2, 1), view="upside_down"))
    cases.append(TransposeCase((3, 131, 259), 4, axes=(0, 2, 1), view="upside_down"))
    for case in cases:
        with simulating(programs, TINY) as device:
            before, wanted = case.contents()
            assert case.arena.mismatch(run(case, before), wanted) is None
        assert "i64" in device.launched[0].expression


def test_device_indices_and_chains_with_64_bit_offsets(programs, monkeypatch):
    monkeypatch.setattr(params, "NARROW_LIMIT", 0)
    cases = [
        case
        for case in (*device_index_cases(30_000), *chain_cases(15_000))
        if case.itemsize == 4 and any(", i64," in k.expression for k in case.kernels(TINY))
    ]
    programs.build(kernel for case in cases for kernel in case.kernels(TINY))
    assert len(cases) > 20
    assert [case for case in cases if fault(programs, case, TINY)] == []


@pytest.mark.usefixtures("simulated")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_floats_round_as_torch_does(dtype):
    generator = torch.Generator().manual_seed(0)
    a, b = torch.randint(256, (2, 256, 512), generator=generator).byte().view(dtype)
    torch.testing.assert_close(add(a, b.T), a + b.T, rtol=0, atol=0, equal_nan=True)
