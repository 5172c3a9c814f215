"""Indices through its public members, and what the calls that take it launch."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch

import cuperm
import cuperm.nn
from cuperm import take
from tests.helpers import WILD, assert_same_bits, drawn, numbered, on_each_device, on_each_path
from tests.scatters import noise, reference


@on_each_path
def test_it_is_an_immutable_copy(device):
    given, x = torch.tensor([[2, -3], [9, 2]], device=device), numbered(3, 4, device=device)
    indices, wanted = cuperm.Indices(given, 3, pad_index=9), take(x, given, 0, pad_index=9)
    assert (indices.size, indices.indices.device) == (3, given.device)
    given.zero_(), indices.indices.zero_()
    assert indices.indices.tolist() == [[2, -3], [9, 2]]
    assert_same_bits(take(x, indices, 0), wanted)
    for name in ("size", "indices"):
        with pytest.raises(AttributeError):
            setattr(indices, name, given)


def test_its_repr_is_short():
    text = repr(cuperm.Indices(torch.zeros(100_000, dtype=torch.int64), 37))
    assert text.startswith("Indices(")
    assert "size=37" in text
    assert len(text) < 200


@pytest.mark.parametrize("given", [[2, 0, 2], np.array([2, 0, 2], "u1"), torch.tensor([2, 0, -2])])
def test_indices_on_the_host_serve_both_libraries(given):
    indices = cuperm.Indices(given, 4)
    for values in (np.array([1, 2, 3]), torch.tensor([1, 2, 3])):
        got = cuperm.scatter(values, indices)
        assert (type(got), got.tolist()) == (type(values), [2, 0, 4, 0])
        assert take(got, indices).tolist() == [4, 2, 4]


@on_each_path
@pytest.mark.parametrize(
    ("given", "options", "error", "message"),
    [
        ([[0, 1], [3, 0]], {}, ValueError, r"indices\[1, 0\] is 3; .* from -3 to 2"),
        ([9, -4], {"pad_index": 9}, ValueError, r"indices\[1\] is -4"),
        ([0], {"size": 0}, ValueError, r"indices\[0\] is 0"),
        ([1.0], {}, TypeError, "integer"),
        ([True], {}, TypeError, "integer"),
        ([0], {"size": -1}, ValueError, "size"),
        ([0], {"size": 3.0}, TypeError, "size"),
        ([0], {"size": None}, TypeError, "size"),
        ([0], {"pad_index": 1.0}, TypeError, "pad_index is 1.0"),
        ([0], {"check": 1}, TypeError, "check is 1"),
    ],
    ids=str,
)
def test_bad_arguments(device, given, options, error, message):
    for each in (given, torch.tensor(given, device=device)):
        with pytest.raises(error, match=message):
            cuperm.Indices(each, **{"size": 3} | options)


@on_each_path
def test_calls_that_do_not_suit_it(device):
    plain = torch.tensor([2, 0, 2], device=device)
    x, indices = torch.ones(3, device=device), cuperm.Indices(plain, 4)
    for call, error, message in [
        (lambda: take(x, indices), ValueError, "size"),
        (lambda: cuperm.scatter(x, indices, size=3), ValueError, "size"),
        (lambda: cuperm.scatter(x, indices, into=x), ValueError, "size"),
        (lambda: cuperm.scatter(x, plain, size=4, source=indices), ValueError, "size"),
        (lambda: cuperm.scatter(x[:2], indices), ValueError, r"values.*\(2,\)"),
        (lambda: take(x.new_ones(4), indices, pad_index=-1), TypeError, "pad_index"),
        (lambda: cuperm.scatter(x, indices, pad_index=-1), TypeError, "pad_index"),
        (
            lambda: cuperm.scatter(x.new_ones(4), indices, source=indices, pad_index=-1),
            TypeError,
            "pad_index",
        ),
        (lambda: cuperm.scatter_along_axis(x, indices, size=4), TypeError, "Indices"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert x.tolist() == [1, 1, 1]


@on_each_path
def test_pad_index_and_check_apply_to_the_plain_indices_alone(device):
    values = torch.tensor([1.0, 10, 100], device=device)[:, None].repeat(1, 4)
    first, second = torch.tensor([[0, 1, 2, 7], [1, 0, 2, 2]], device=device)
    kept = cuperm.Indices(first, 3, check=False)
    assert cuperm.scatter(values, kept, 0, source=second, pad_index=0)[:, 0].tolist() == [
        10,
        0,
        100,
    ]
    got = cuperm.scatter(values, second, 0, size=3, source=kept, pad_index=0)
    assert got[:, 0].tolist() == [0, 1, 100]
    with pytest.raises(ValueError, match=r"source\[3\] is 7"):
        cuperm.scatter(values, kept, 0, source=first)
    with pytest.raises(ValueError, match=r"indices\[3\] is 7"):
        cuperm.scatter(values, first, 0, size=3, source=kept)


@on_each_path
def test_one_object_serves_any_calls_in_any_order(device):
    plain, origin = drawn(7, 90, device=device), drawn(90, 90, device=device).flip(0)
    plain[10:17] = torch.tensor(WILD)
    indices = cuperm.Indices(plain, 7, pad_index=-1, check=False)
    sources = [(None, None), (origin, origin)]
    sources += [(cuperm.Indices(each, 90, pad_index=-1), each) for each in (origin, origin // 2)]
    values, x = noise(90, 4, device=device), noise(7, 4, device=device)
    for reduce in ("sum", "last", "mean"):
        for source, meant in sources:
            pad = {"pad_index": -1} if source is origin else {}
            wanted = reference(values, plain, size=7, reduce=reduce, source=meant, pad_index=-1)
            got = cuperm.scatter(values, indices, 0, reduce=reduce, source=source, **pad)
            assert_same_bits(got, wanted)
        assert_same_bits(take(x, indices, 0), take(x, plain, 0, pad_index=-1, check=False))
    got = cuperm.scatter(values.T.contiguous(), indices, 1)
    assert_same_bits(got.T, reference(values, plain, size=7, pad_index=-1))


@on_each_path
@pytest.mark.parametrize("reduce", ["sum", "last"])
def test_plain_arrays_are_read_again_at_each_call(device, reduce):
    values, weights = noise(9, 4, device=device), noise(9, device=device)
    plain, source = drawn(5, 9, device=device), drawn(9, 9, device=device)
    options = {"size": 5, "reduce": reduce, "source": source}
    options |= {"weights": weights} if reduce == "sum" else {}
    first = plain.clone()
    indices = cuperm.Indices(first, 5)
    for _ in range(2):
        for given, meant in [(plain, plain), (indices, first)]:
            got = cuperm.scatter(values, given, 0, **options)
            assert_same_bits(got, reference(values, meant, **options))
        for each in (plain, source, weights):
            each.data.copy_(each.roll(1))  # which leaves the version counter as it is


@on_each_path
def test_a_new_source_is_not_mistaken_for_one_that_was_freed(device):
    values, plain = noise(9, 4, device=device), drawn(5, 9, device=device)
    indices = cuperm.Indices(plain, 5)
    for shift in range(3):
        source = torch.arange(9, device=device).roll(shift)
        got = cuperm.scatter(values, indices, 0, source=cuperm.Indices(source, 9))
        assert_same_bits(got, reference(values, plain, size=5, source=source))


@on_each_path
def test_the_gradient_uses_the_indices_as_they_were_given(device):
    plain, x = drawn(5, 9, device=device), noise(5, 4, device=device).requires_grad_()
    y = take(x, cuperm.Indices(plain, 5), 0)
    wanted = reference(y.detach(), plain, size=5)
    plain.zero_()
    assert_same_bits(torch.autograd.grad(y, x, y.detach())[0], wanted)


def through_torch_load(value):
    torch.save({"edges": value}, stored := io.BytesIO())
    return torch.load(io.BytesIO(stored.getvalue()), weights_only=True)["edges"]


@on_each_device
@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda i: pickle.loads(pickle.dumps(i)), through_torch_load]
)
def test_copies_keep_the_indices_the_pad_and_the_size(device, clone):
    plain, values = torch.tensor([[2, -1], [0, 8]], device=device), noise(2, 2, 4, device=device)
    indices = cuperm.Indices(plain, 3, pad_index=-1, check=False)
    wanted, other = cuperm.scatter(values, indices, 0), clone(indices)
    assert (type(other), repr(other)) == (cuperm.Indices, repr(indices))
    assert_same_bits(other.indices, indices.indices)
    assert_same_bits(cuperm.scatter(values, other, 0), wanted)


@pytest.mark.parametrize("clone", [lambda i: pickle.loads(pickle.dumps(i)), through_torch_load])
def test_numpy_indices_are_stored_too(clone):
    other = clone(cuperm.Indices(np.array([2, 0, 2]), 4))
    assert cuperm.scatter(np.array([1, 2, 3]), other).tolist() == [2, 0, 4, 0]


def test_a_pickle_holds_nothing_that_was_derived(simulated):
    indices = cuperm.Indices(drawn(50, 900), 50)
    before = len(pickle.dumps(indices))
    cuperm.scatter(noise(900, 4), indices, 0)
    assert len(pickle.dumps(indices)) < before + 100


def has_sorted(device):
    """Whether the sort has been launched since this was last asked."""
    families = {kernel.family for kernel in device.launched}
    device.launched.clear()
    return any(family.startswith("sort") for family in families)


def test_every_call_and_both_passes_share_one_sort(simulated):
    indices, values = cuperm.Indices(drawn(500, 5000), 500), noise(5000, 4).requires_grad_()
    assert not has_sorted(simulated)
    x = cuperm.scatter(values.detach(), indices, 0)
    assert has_sorted(simulated)
    cuperm.scatter(values.detach(), indices, 0, into=x)
    take(x.requires_grad_(), indices, 0).square().sum().backward()
    for reduce in ("sum", "mean", "max"):
        cuperm.scatter(values, indices, 0, reduce=reduce).square().sum().backward()
    assert not has_sorted(simulated)


@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
def test_a_graph_layer_sorts_only_in_its_first_step(simulated, reduce):
    target, origin = (cuperm.Indices(each, 500) for each in drawn(500, 2, 5000))
    x, weights = noise(500, 4).requires_grad_(), noise(5000).requires_grad_()
    options = {"reduce": reduce, "source": origin, "weights": None if reduce == "max" else weights}
    simulated.waits = 0
    for step in range(2):
        cuperm.scatter(x, target, 0, **options).square().sum().backward()
        assert has_sorted(simulated) == (step == 0)
    assert simulated.waits == 0, "an Indices is checked only when it is made"


def test_what_a_capture_builds_stays_in_its_graph(simulated):
    plain, values = drawn(500, 5000), noise(5000, 4)
    outside = cuperm.Indices(plain, 500)
    simulated.capturing = True
    with pytest.raises(RuntimeError, match="check=False"):
        cuperm.Indices(plain, 500)
    inside = cuperm.Indices(plain, 500, check=False)
    for indices in (outside, inside):
        cuperm.scatter(values, indices, 0)
        assert has_sorted(simulated)
    simulated.capturing = False
    cuperm.scatter(values, outside, 0)
    assert has_sorted(simulated)
    for call in (lambda: cuperm.scatter(values, inside, 0), lambda: take(values[:500], inside, 0)):
        with pytest.raises(RuntimeError, match=r"captur|graph"):
            call()
