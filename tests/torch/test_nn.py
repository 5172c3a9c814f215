import copy
import io
import pickle

import pytest
import torch
from torch.testing import assert_close

from cuperm import Permutation, permute
from cuperm.nn import Permute
from tests.helpers import assert_same_bits, numbered, on_each_device, on_each_path, scaled, taken
from tests.ways import ORDER, UNDO


def assert_applies(layer, order, device):
    x = numbered(2, 6, device=device)
    assert_same_bits(layer(x), x[:, order])
    assert_same_bits(layer.inverse(x[:, order]), x)


@on_each_path
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((3, 40), 1),
        ((3001, 1001), 1),
        ((900, 4096), -1),
        ((300, 257), 0),
        ((300, 256), 0),
        ((2, 70_000), 1),
        ((900, 50, 7), 1),
        ((0, 5), 1),
        ((5, 0), 1),
        ((5, 1), 1),
    ],
)
def test_every_kernel_in_both_directions(device, shape, axis):
    shape = scaled(device, shape[0]) + shape[1:]
    p, x = Permutation.random(shape[axis], seed=0), torch.randn(shape, device=device).half()
    layer = Permute(p, axis).to(device)
    assert_same_bits(layer(x), taken(x, p, axis))
    assert_same_bits(layer.inverse(x), taken(x, p.inverse, axis))


@on_each_device
@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("compiled", [False, True])
def test_it_follows_a_loaded_state_dict(device, assign, compiled):
    layer = Permute(ORDER, name="perm").to(device)
    if compiled:
        torch.compiler.reset()
        layer.compile(fullgraph=True, backend="aot_eager")
    assert_applies(layer, ORDER, device)
    stored = torch.tensor(UNDO, dtype=torch.int32, device=device) - 6
    layer.load_state_dict({"perm": stored}, assign=assign)
    assert_applies(layer, UNDO, device)
    assert (layer.perm.dtype, layer.perm.tolist()) == (torch.int64, UNDO)


@on_each_device
def test_it_follows_writes_that_torch_does_not_count(device):
    layer = Permute(ORDER).to(device)
    x = numbered(2, 6, device=device).requires_grad_()
    y = layer(x)
    layer.indices.data.copy_(torch.tensor(UNDO))
    assert_applies(layer, UNDO, device)
    # The earlier call's backward pass still undoes the order that it applied.
    assert_close(torch.autograd.grad(y, x, y)[0], x)


@on_each_device
@pytest.mark.parametrize("shape", [(2, 600), (3000, 600), (2, 600, 64)])
def test_an_unchecked_order_stays_in_bounds(device, shape):
    wild = torch.tensor([-(2**63), 2**63 - 1, 600, -601, 7, 7] * 100, device=device)
    x = torch.full((3, *shape), -1.0, device=device)[1].fill_(1)
    assert (permute(x, wild, 1, check=False) == 1).all()
    # The inverse may scatter, and leave elements as they were allocated.
    out = permute(x, wild, 1, inverse=True, check=False, out=torch.ones_like(x))
    assert (out == 1).all()


@pytest.mark.parametrize(
    ("stored", "error", "message"),
    [
        ([0, 0, 1, 2, 3, 4], ValueError, r"0\.indices\[1\] is 0, already used"),
        ([1, 2, 3, 4, 5, 6], ValueError, "one-based"),
        ([0.5, 1, 2, 3, 4, 5], ValueError, r"indices\[0\] is 0.5; each must be a whole number"),
        ([0, 1, 2, 3, 4, torch.nan], ValueError, "is nan"),
        ([True] * 6, TypeError, "integers"),
        ([1, 0], RuntimeError, "size mismatch"),
        ([UNDO], RuntimeError, "size mismatch"),
    ],
)
def test_a_bad_checkpoint_changes_nothing(stored, error, message):
    model = torch.nn.Sequential(Permute(ORDER))
    with pytest.raises(error, match=message):
        model.load_state_dict({"0.indices": torch.tensor(stored)})
    assert_applies(model[0], ORDER, "cpu")


@on_each_device
def test_copies_and_moves(device):
    layer = Permute(torch.tensor(ORDER, device=device))
    assert layer.indices.device.type == device
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_applies(other.half(), ORDER, device)
        other.indices.copy_(torch.tensor(UNDO))
        assert_applies(other.cpu(), UNDO, "cpu")
        assert_applies(other, UNDO, device)
    assert_applies(layer, ORDER, device)


def test_the_state_dict_is_one_plain_tensor():
    torch.save(Permute(ORDER).state_dict(), stored := io.BytesIO())
    loaded = torch.load(io.BytesIO(stored.getvalue()), weights_only=True)
    assert {key: value.tolist() for key, value in loaded.items()} == {"indices": ORDER}


@on_each_device
def test_construction_on_the_meta_device(device):
    with torch.device("meta"):
        known, unknown = Permute(ORDER), Permute(torch.randperm(6))
        assert unknown.inverse(unknown(torch.empty(2, 6))).shape == (2, 6)
    with pytest.raises(ValueError, match="meta"):
        unknown(numbered(2, 6, device=device))
    known.to_empty(device=device).reset_parameters()
    assert_applies(known, ORDER, device)
    unknown.load_state_dict(known.state_dict(), assign=True)
    assert_applies(unknown, ORDER, device)


@on_each_device
def test_an_ensemble_with_an_order_each(device):
    members = [Permute(order).to(device) for order in (ORDER, UNDO)]
    _, buffers = torch.func.stack_module_state(members)
    x = numbered(2, 6, device=device)
    got = torch.vmap(lambda own: torch.func.functional_call(members[0], own, x))(buffers)
    assert_close(got, torch.stack([x[:, ORDER], x[:, UNDO]]))


def test_bad_arguments():
    with pytest.raises(ValueError, match="already used"):
        Permute([0, 0])
    with pytest.raises(TypeError, match="axis"):
        Permute(ORDER, axis=1.5)
    for name in ("inverse", "axis", "a.b", ""):
        with pytest.raises(ValueError, match="name is"):
            Permute(ORDER, name=name)
    with pytest.raises(ValueError, match="6 indices"):
        Permute(ORDER)(torch.ones(5))
    with pytest.raises(TypeError, match="integers"):
        Permute(ORDER).type(torch.float32)(torch.ones(6))


@pytest.mark.gpu
def test_it_never_synchronises_and_a_graph_follows_its_buffer():
    first, second = (Permutation.random(512, seed) for seed in (1, 2))
    layer, x = Permute(first).cuda(), numbered(2000, 512, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y, undone = layer(x), layer.inverse(x)
    layer.load_state_dict({"indices": torch.tensor(second.indices)})
    graph.replay()
    assert_same_bits(y, taken(x, second))
    assert_same_bits(undone, taken(x, second.inverse))
