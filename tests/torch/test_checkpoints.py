"""Models that are built without values, and checkpoints as they really arrive."""

import copy
import io
import pickle

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from cuperm import IndexMap, Permutation
from cuperm._backends.torch import buffers
from cuperm.nn import Permute
from tests.helpers import jit_trace, numbered, on_each_device, on_each_path, run_python
from tests.ways import ORDER, UNDO


def without_values(is_known):
    with torch.device("meta"):
        return torch.nn.Sequential(Permute(ORDER if is_known else torch.randperm(6)))


def order_of(model, device):
    return model(numbered(2, 6, device=device))[0].tolist()


def refuse_checks(monkeypatch):
    monkeypatch.setattr(buffers, "checked_indices", lambda *_: pytest.fail("it checked again"))


@on_each_device
@pytest.mark.parametrize("built_on", ["meta", "cpu"])
def test_a_known_order_survives_to_empty(device, built_on, monkeypatch):
    with torch.device(built_on):
        model = torch.nn.Sequential(Permute(ORDER))
    model.to_empty(device=device).load_state_dict({}, strict=False)
    refuse_checks(monkeypatch)
    assert order_of(model, device) == ORDER


@on_each_device
def test_a_loaded_order_survives_to_empty(device, monkeypatch):
    model = without_values(False).to_empty(device="cpu")
    model.load_state_dict({"0.indices": torch.tensor(UNDO)})
    refuse_checks(monkeypatch)
    assert order_of(model.to_empty(device=device), device) == UNDO


@on_each_path
@pytest.mark.parametrize("compiled", [False, True])
def test_an_unknown_order_raises_until_it_is_written(device, compiled, monkeypatch):
    torch.compiler.reset()
    model = copy.deepcopy(without_values(False)).to_empty(device=device)
    model[0].reset_parameters()
    model.load_state_dict({}, strict=False)
    run = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
    for each in (run, run, pickle.loads(pickle.dumps(model)), model[0].inverse):
        with pytest.raises((ValueError, RuntimeError), match=r"never filled.*load a state_dict"):
            order_of(each, device)
    model[0].indices.copy_(torch.tensor(UNDO))
    assert order_of(run, device) == UNDO
    refuse_checks(monkeypatch)
    assert order_of(run, device) == UNDO


@on_each_device
def test_a_loader_that_replaces_the_buffer(device):
    known, loaded, unknown = without_values(True), without_values(True), without_values(False)
    known[0].indices, unknown[0].indices = torch.zeros(2, 6, dtype=torch.int64, device=device)
    loaded[0].indices = torch.tensor(UNDO, device=device)
    assert (order_of(known, device), order_of(loaded, device)) == (ORDER, UNDO)
    with pytest.raises(ValueError, match="never filled"):
        order_of(unknown, device)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "trace",
    [
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: torch.export.export(model, (x,), strict=True).module(),
        lambda model, x: torch.fx.symbolic_trace(model),
    ],
)
def test_tracing_does_not_count_as_the_first_call(trace):
    model = without_values(False).to_empty(device="cpu")
    with pytest.raises((ValueError, RuntimeError), match="never filled"):
        order_of(trace(model, numbered(2, 6)), "cpu")
    with pytest.raises(ValueError, match="never filled"):
        order_of(model, "cpu")


def checkpointed(model, **options):
    return lambda x: checkpoint(lambda x: model(x.exp()).log(), x, use_reentrant=False, **options)


def saving_all():
    return create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy.MUST_SAVE)


@on_each_device
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "wrap",
    [
        lambda model, x: torch.compile(checkpointed(model), fullgraph=True, backend="aot_eager"),
        lambda model, x: checkpointed(model, context_fn=saving_all),
        lambda model, x: lambda x: torch.func.vjp(model, x)[0],
        lambda model, x: torch.export.export(model, (x,)).module(),
        jit_trace,
    ],
)
def test_the_check_stays_out_of_what_is_recorded(device, wrap):
    torch.compiler.reset()
    model = without_values(False).to_empty(device=device)
    model[0].indices.copy_(torch.tensor(UNDO))
    x = numbered(2, 6, device=device).requires_grad_()
    y = wrap(model, x)(x)
    assert_close((y, torch.autograd.grad(y, x, y)[0]), (x[:, UNDO], x))


def test_a_compiled_block_notices_a_later_layer_that_was_never_filled():
    torch.compiler.reset()
    first, second = (without_values(False).to_empty(device="cpu")[0] for _ in range(2))
    first.indices.copy_(torch.tensor(UNDO))
    block = torch.compile(lambda layer, x: layer(x), fullgraph=True, backend="aot_eager")
    assert block(first, numbered(6)).tolist() == UNDO
    with pytest.raises(RuntimeError, match="never filled"):
        block(second, numbered(6))


def test_a_meta_module_that_is_called_with_an_ensembles_buffers():
    stacked = {"0.indices": torch.tensor([ORDER, UNDO])}
    model, x = without_values(True), numbered(6)
    got = torch.vmap(lambda own: torch.func.functional_call(model, own, x))(stacked)
    assert got.tolist() == [ORDER, UNDO]
    assert order_of(model.to_empty(device="cpu"), "cpu") == ORDER


@pytest.mark.gpu
def test_the_first_call_cannot_be_captured():
    model, x = without_values(False).to_empty(device="cuda"), numbered(2, 6, device="cuda")
    model[0].indices.copy_(torch.tensor(UNDO))
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="before the"):
        model(x + 1)
    model(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = model(x)
    graph.replay()
    assert y[0].tolist() == UNDO


def test_construction_among_fake_tensors():
    with FakeTensorMode():
        for layer in (Permute(torch.randperm(6)), Permute(ORDER), Permute(Permutation.random(6))):
            layer.reset_parameters()
            layer.load_state_dict(layer.state_dict())
            assert layer.inverse(layer(torch.empty(2, 6))).shape == (2, 6)
        drawn = Permutation.random(6, seed=1)
        for make in (Permutation, lambda indices: IndexMap(indices, 6)):
            with pytest.raises(ValueError, match="fake tensor and has no values"):
                make(torch.randperm(6))
    assert drawn == Permutation.random(6, seed=1)


@on_each_device
@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float8_e4m3fn])
def test_a_checkpoint_that_went_through_floats(device, assign, dtype):
    layer = Permute(ORDER).to(device)
    layer.load_state_dict({"indices": torch.tensor(UNDO).to(device, dtype)}, assign=assign)
    assert (layer.indices.dtype, order_of(layer, device)) == (torch.int64, UNDO)


def test_floats_that_cannot_hold_the_indices():
    Permute(range(257)).load_state_dict({"indices": torch.arange(257).bfloat16()})
    with pytest.raises(ValueError, match="bfloat16, which rounds whole numbers above 256"):
        Permute(range(258)).load_state_dict({"indices": torch.arange(258).bfloat16()})


def test_an_average_over_the_state_dict_spares_a_buffer_that_is_not_persistent():
    layer = Permute(Permutation.random(64, seed=0), persistent=False)
    wanted = layer(x := numbered(64))
    for value in layer.state_dict().values():
        value.copy_(0.999 * value + 0.001 * value)
    assert_close(layer(x), wanted)


@pytest.mark.parametrize(
    "held",
    [Permutation(ORDER).inverse, Permutation([]), IndexMap([2, 2, 0], 3, mask=[True, False, True])],
    ids=repr,
)
def test_the_default_torch_load(held):
    torch.save({"order": held}, stored := io.BytesIO())
    assert torch.load(io.BytesIO(stored.getvalue())) == {"order": held}


def test_torch_load_checks_the_indices(monkeypatch):
    state = {"indices": bytes(8), "specialize": True}
    monkeypatch.setattr(Permutation, "__getstate__", lambda _: state)
    torch.save(Permutation([1, 0]), stored := io.BytesIO())
    with pytest.raises(ValueError, match="already used"):
        torch.load(io.BytesIO(stored.getvalue()))


@on_each_device
def test_a_first_call_after_the_main_thread_has_returned(device):
    code = f"""
        import sys, threading, types, torch, cuperm
        from cuperm.nn import Permute

        with torch.device("meta"):
            layer = Permute(torch.randperm(3))
        layer.to_empty(device="{device}").indices.copy_(torch.tensor([2, 0, 1]))
        # As after a compilation with reduce-overhead
        sys.modules["torch._inductor.cudagraph_trees"] = types.ModuleType("trees")

        def late():
            threading.main_thread().join()
            x = torch.arange(3, device="{device}")
            p = cuperm.Permutation([2, 0, 1], specialize=False)
            print([call(x).tolist() for call in (layer, p, cuperm.fuse(lambda x: x.roll(1)))])

        threading.Thread(target=late).start()
    """
    assert run_python(code) == str([[2, 0, 1]] * 3)
