"""What is recognised in a permutation's indices, and what the planner makes of it."""

from math import prod

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cuperm import Permutation
from cuperm._commands.cases import PermutationCase
from cuperm._commands.cases.indices import permutation_of
from cuperm._indices import structure
from cuperm._indices.structure import structure_of
from tests.gpus import H100, T4


@pytest.fixture(autouse=True, scope="module")
def short_batches():
    """So that short indices cross the edges of batches."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(structure, "BATCH", 7)
        yield


@st.composite
def transpositions(draw):
    shape = draw(st.lists(st.integers(2, 6), min_size=1, max_size=5))
    flipped = draw(st.sets(st.integers(0, len(shape) - 1)))
    grid = np.flip(np.arange(prod(shape)).reshape(shape), tuple(flipped))
    return grid.transpose(draw(st.permutations(range(len(shape))))).ravel()


@st.composite
def rolls(draw):
    n = draw(st.integers(2, 60))
    return np.roll(np.arange(n)[:: draw(st.sampled_from([1, -1]))], draw(st.integers(0, n)))


@st.composite
def shuffled_runs(draw):
    run, starts = draw(st.integers(1, 9)), draw(st.permutations(range(draw(st.integers(1, 12)))))
    return np.add.outer(np.array(starts) * run, np.arange(run)).ravel()


def assert_describes(structure, indices):
    if structure.views:
        spelled = [view.index_at(j) for view in structure.views for j in range(view.length)]
        assert spelled == indices.tolist()
    runs = indices.reshape(-1, structure.run)
    assert np.array_equal(runs, runs[:, :1] // structure.run * structure.run + range(structure.run))


@settings(max_examples=300)
@given(transpositions() | rolls())
def test_transpositions_flips_and_rolls_are_found(indices):
    assert structure_of(indices).views
    assert_describes(structure_of(indices), indices)


@settings(max_examples=600)
@given(transpositions() | rolls() | shuffled_runs(), st.integers(0, 10**6), st.integers(0, 10**6))
def test_what_is_found_holds_for_every_index(indices, a, b):
    assert_describes(structure_of(indices), indices)
    pair = [a % len(indices), b % len(indices)]
    indices = indices.copy()
    indices[pair] = indices[pair[::-1]]
    assert_describes(structure_of(indices), indices)


@pytest.mark.parametrize(
    ("indices", "found"),
    [
        (range(5000), "the identity"),
        (range(5000)[::-1], "a reversal"),
        (np.roll(range(5000), 1234), "a roll by 1,234"),
        (np.roll(range(5000), 2500), "a roll by 2,500"),
        (np.roll(range(5000), 1), "a roll by 1"),
        (np.roll(range(5000), -1), "a roll by 4,999"),
        (Permutation.interleave(6000, 3), "a transposition of 3 x 2,000"),
        (Permutation.bit_reversal(4096), "a transposition of 12 axes"),
        (np.arange(5000) ^ 1, "a transposition or flip of 2,500 x 2"),
        (-np.arange(5000) % 5000, "2 ranges of consecutive indices"),
        (
            permutation_of("blocks", 6400, np.random.default_rng(0)),
            "runs of 128 consecutive indices",
        ),
        (Permutation.random(5000, seed=0), "none"),
        ([], "none"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_explain_says_what_was_found(indices, found):
    p = Permutation(indices)
    assert p.explain(np.empty(len(p))).endswith(f"\nstructure found: {found}")


@pytest.mark.parametrize("gpu", [H100, T4], ids=["H100", "T4"])
@pytest.mark.parametrize(
    ("perm", "n", "families", "shown"),
    [
        ("bit_reversal", 2**17, ["tiles"], "NoLookup"),
        ("bit_reversal", 4096, ["tiles"], "NoLookup"),
        ("interleave", 2**17, ["tiles"], "NoLookup"),
        ("interleave", 4096, ["rows"], "Named<"),
        ("reverse", 70_001, ["slices"], "NoLookup"),
        ("roll", 70_001, ["slices", "slices"], "NoLookup"),
        ("blocks", 76_800, ["slices"], "Literal<"),
    ],
)
def test_a_pattern_needs_no_table(gpu, perm, n, families, shown):
    kernels = PermutationCase((512, n), 4, indices=perm, specialize=True).kernels(gpu)
    assert [kernel.family for kernel in kernels] == families
    assert all(shown in kernel.expression for kernel in kernels)


@pytest.mark.parametrize("perm", ["bit_reversal", "interleave", "reverse", "roll", "blocks"])
def test_two_indices_away_is_another_permutation(perm):
    program = PermutationCase((512, 2**17), 4, indices=f"nearly {perm}").program(H100)
    assert [launch.config.family for launch in program.launches] == ["cluster"]
    assert not program.tables[0].by_runs
