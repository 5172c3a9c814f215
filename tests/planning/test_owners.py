"""What an Indices keeps, across streams and captures. The simulator logs who waits for whom."""

import gc

import pytest
import torch

from cuperm import Indices, scatter, take
from cuperm._runtime import lasting, owners
from tests.helpers import assert_same_bits, numbered

TARGETS = torch.tensor([2, 0, 2, 3, 2])
X = numbered(5, 4)
SUMS = torch.zeros(4, 4).index_add(0, TARGETS, X)


def launches(device, indices):
    """Scatters by the indices, and returns how many launches that took."""
    before = len(device.launched)
    assert_same_bits(scatter(X, indices, 0), SUMS)
    return len(device.launched) - before


def test_another_stream_waits_for_the_copy_and_for_what_is_derived(simulated):
    simulated.stream = 10
    indices = Indices(TARGETS, 4)
    simulated.stream = 11
    first = launches(simulated, indices)
    assert simulated.event_waits == [(11, 10)]
    simulated.stream, simulated.event_waits = 10, []
    assert launches(simulated, indices) < first
    assert set(simulated.event_waits) == {(10, 11)}


def test_memory_that_another_stream_reads_is_freed_once_that_is_done(simulated):
    lasting._retired.clear()
    indices = Indices(TARGETS, 4)
    simulated.stream, simulated.is_idle = 11, False
    take(SUMS, indices, 0)
    del indices
    Indices(TARGETS, 4)
    assert len(lasting._retired) == 1
    simulated.is_idle = True
    Indices(TARGETS, 4)
    assert not lasting._retired


def test_a_capture_shares_what_it_builds_with_no_one(simulated):
    indices = Indices(TARGETS, 4)
    simulated.capturing = 1
    building, reusing = launches(simulated, indices), launches(simulated, indices)
    assert reusing < building
    assert set(simulated.event_waits) == {("host", 0)}
    for capture, wanted in (2, building), (False, building), (3, reusing):
        simulated.capturing = capture
        assert launches(simulated, indices) == wanted


@pytest.mark.parametrize("later", [False, 2], ids=["outside", "in another"])
def test_indices_from_a_capture_serve_only_that_capture(simulated, later):
    simulated.capturing = 1
    indices = Indices(TARGETS, 4, check="assert")
    launches(simulated, indices)
    simulated.capturing = later
    for use in (
        lambda: scatter(X, indices, 0),
        lambda: take(X[:4], indices, 0),
        lambda: indices.indices,
    ):
        with pytest.raises(RuntimeError, match="made during a CUDA graph capture"):
            use()


def test_the_backward_pass_keeps_the_owner_until_it_has_run(simulated):
    gc.collect()
    before, x = len(owners.by_address), SUMS.clone().requires_grad_()
    y = take(x, Indices(TARGETS, 4), 0)
    assert len(owners.by_address) == before + 1
    y.backward(X)
    assert_same_bits(x.grad, SUMS)
    assert len(owners.by_address) == before


def test_a_saved_copy_of_the_indices_needs_no_owner(simulated):
    x = SUMS.clone().requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
        y = take(x, Indices(TARGETS, 4), 0)
    y.backward(X)
    assert_same_bits(x.grad, SUMS)


def test_an_operator_finds_the_owner_only_for_its_size(simulated):
    indices = Indices(TARGETS, 4)
    launches(simulated, indices)
    reusing, counts = launches(simulated, indices), []
    for size in 4, 3:
        before, how = len(simulated.launched), (0, False, None, None, "sum", size)
        y = torch.ops.cuperm.scatter(X, indices._array, None, None, None, *how)
        assert_same_bits(y, SUMS[:size])
        counts.append(len(simulated.launched) - before)
    assert counts[0] == reusing < counts[1]
