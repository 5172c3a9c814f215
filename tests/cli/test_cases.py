"""The references that `check` and `bench` hold a scatter to."""

from dataclasses import replace
from math import prod

import numpy as np
import pytest
import torch

from cuperm import IndexMap
from cuperm._commands.bench import scatter_peers, scatter_sweep, workloads
from cuperm._commands.cases import ScatterCase, reductions


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_reference_adds_as_a_maps_adjoint_does(simulated, dtype):
    counts, random = np.array([1, 31, 32, 33, 64, 1024, 1025, 2100]), np.random.default_rng(0)
    terms = random.standard_normal((counts.sum(), 4)).astype(dtype)
    wanted = IndexMap(np.arange(len(counts)).repeat(counts), len(counts)).adjoint(terms, 0)
    totals = reductions.sums(reductions.widened(terms, dtype), counts)
    assert reductions.rounded(totals, dtype).tobytes() == wanted.tobytes()
    assert simulated.launched


def test_the_reference_rounds_to_bfloat16_as_torch_does():
    numbers = np.arange(-(2**12), 2**12, 0.25, np.float32)
    wanted = torch.tensor(numbers).bfloat16().view(torch.int16).numpy()
    assert reductions.rounded(numbers, "bfloat16").tobytes() == wanted.tobytes()


@pytest.mark.parametrize(("reduce", "wanted"), [("max", [0.0, -1, -0.0]), ("min", [-0.0, -2, -3])])
def test_the_reference_orders_zeros(reduce, wanted):
    terms = np.array([0.0, -0.0, -1, -2, -3, -0.0])[:, None]
    got = reductions.extremes(terms, np.array([2, 2, 2]), reduce)
    assert got.tobytes() == np.array(wanted).tobytes()


SCATTERS = [
    ScatterCase((40, 3), "float32", 0, (40,), 9),
    ScatterCase((2, 40), "float32", 1, (70,), 50, source=True),
    ScatterCase((2, 40, 3), "float32", 1, (2, 40, 1), 9, function="scatter_along_axis"),
]


@pytest.mark.parametrize(
    "case",
    [
        *(
            replace(case, reduce=reduce, into=into)
            for case in SCATTERS
            for reduce in ("sum", "mean", "max", "min", "last")
            for into in {False, reduce != "mean"}
        ),
        *(replace(case, weights="float32") for case in SCATTERS[:2]),
    ],
    ids=str,
)
def test_torchs_lines_agree_with_the_reference(case):
    case = replace(case, exact=True)
    before, after = case.contents()
    placed = *case.arena.inputs, case.arena.y
    x, indices, *others, y = (torch.tensor(each.within(before).view(each.dtype)) for each in placed)
    indices, source = (
        indices % case.size,
        others[0] % case.shape[case.axis] if case.source else None,
    )
    more = {"weights": others[-1]} if case.weights else {}
    lines = [scatter_peers.reference(case, indices, source)]
    lines += (
        scatter_peers.eager_lines(case, indices, source).values() if case.reduce != "last" else []
    )
    for line in lines:
        got = line(x, into=y.clone() if case.into else None, **more)
        assert got.numpy().tobytes() == case.arena.y.within(after).tobytes()


def test_the_sweep_is_seeded_and_varied():
    swept = list(scatter_sweep.workloads(0))
    assert swept == list(scatter_sweep.workloads(0)) != list(scatter_sweep.workloads(1))
    assert len({each.name for each in swept}) == 200
    assert all(50e6 <= each.moved_bytes[0] <= 200e6 for each in swept)
    cases = [each.case for each in swept]
    assert {case.reduce for case in cases} == {"sum", "mean", "max", "min", "last"}
    terms = [prod(case.index_shape) / case.size for case in cases if not case.is_along]
    assert min(terms) < 0.1
    assert max(terms) > 1000


def test_a_scatter_is_timed_backward_if_it_gives_the_bytes_for_that():
    names = {each.name for each in workloads.listed() if each.group == "scatter"}
    assert {"combine-7168-grad", "relative-positions-grad", "cache-write-10GB"} <= names
    assert "cache-write-grad" not in names
