"""What tracers ask of every function: extents that depend on data, proxies, and ONNX."""

import pickle

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from cuperm import Permutation, add, copy, fuse, permute, take, take_along_axis
from cuperm.nn import Permute
from tests.helpers import numbered, on_each_device
from tests.ways import ORDER, UNDO, every_function, made

pytestmark = pytest.mark.filterwarnings("ignore")

SHUFFLE, FLIPPED = Permutation(ORDER), fuse(lambda x: x.flip(0))


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Cut(Calling):
    def forward(self, x, sizes):
        rows, columns = sizes.tolist()
        return self.function(x[:rows, :columns])


def traced(model, arguments, way):
    torch.compiler.reset()
    if way == "compile":
        return torch.compile(model, fullgraph=True, backend="aot_eager")
    return torch.export.export(model, arguments).module()


every_tracer = pytest.mark.parametrize("way", ["compile", "export"])


@every_function
@every_tracer
def test_extents_that_depend_on_the_data(function, way):
    ours, theirs = made(function, (3, 6), "cpu")
    x, sizes = numbered(4, 8).requires_grad_(), torch.tensor([3, 6])
    run = traced(Cut(ours), (x, sizes), way)
    got, wanted = run(x, sizes), theirs(x[:3, :6])
    assert_close(got, wanted)
    assert_close(*(torch.autograd.grad(y, x, wanted.detach())[0] for y in (got, wanted)))
    if function not in ("transpose", "copy", "add") and "take" not in function:
        with pytest.raises((RuntimeError, ValueError)):
            run(x, torch.tensor([3, 7]))


@every_tracer
@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: add(a, b),
        lambda a, b: copy(a, out=torch.empty_like(b)),
        lambda a, b: SHUFFLE(a, out=torch.empty_like(b)),
        lambda a, b: permute(a, b.argsort(1)),
        lambda a, b: permute(a, b[0].argsort()),
        lambda a, b: take_along_axis(a, b.argsort(1)),
        lambda a, b: FLIPPED(a, out=torch.empty_like(b)),
    ],
)
def test_two_extents_that_only_the_data_make_equal(function, way):
    class Pair(torch.nn.Module):
        def forward(self, x, sizes):
            i, j, k, n = sizes.tolist()
            return function(
                x.new_ones(i, j) * x.sum() + torch.arange(j), -x.new_ones(k, n).cumsum(1)
            )

    arguments = numbered(2), torch.tensor([3, 6, 3, 6])
    assert_close(traced(Pair(), arguments, way)(*arguments), Pair()(*arguments))


@on_each_device
@every_function
def test_symbolic_tracing_gives_one_node_that_runs(device, function):
    ours, theirs = made(function, (3, 6), device)
    graph = torch.fx.symbolic_trace(Calling(ours))
    calls = [n for n in graph.graph.nodes if n.op == "call_function" and n.target is not getattr]
    assert len(calls) == 1
    x = numbered(3, 6, device=device).requires_grad_()
    for each in (graph, pickle.loads(pickle.dumps(graph))):
        got, wanted = each(x), theirs(x)
        assert_close(got, wanted)
        assert_close(*(torch.autograd.grad(y, x, wanted.detach())[0] for y in (got, wanted)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: permute(x, ORDER, inverse=True),
        lambda x: permute(x, x.argsort(descending=True)),
        lambda x: take(x[0], np.array([5, -1]), pad_index=-1),
        lambda x: take(torch.arange(20), x.long()),
        lambda x: SHUFFLE.inverse(x, out=torch.empty_like(x)),
        lambda x: FLIPPED(x, out=torch.empty_like(x)),
    ],
)
def test_symbolic_tracing_of_any_arguments(function):
    x = numbered(3, 6)
    assert_close(torch.fx.symbolic_trace(Calling(function))(x), function(x))


def test_a_symbolic_trace_checks_out():
    graph = torch.fx.symbolic_trace(Calling(lambda x: SHUFFLE(x, out=x.new_empty(2, 6))))
    with pytest.raises(ValueError, match="out has shape"):
        graph(numbered(6))


def test_a_symbolic_trace_follows_its_buffer():
    graph = torch.fx.symbolic_trace(torch.nn.Sequential(Permute(ORDER)))
    graph.load_state_dict({"0.indices": torch.tensor(UNDO)})
    assert graph(numbered(6)).tolist() == UNDO


@every_function
def test_onnx_from_an_exported_program(function):
    onnx, reference = pytest.importorskip("onnx"), pytest.importorskip("onnx.reference")
    ours, theirs = made(function, (3, 6), "cpu")
    x = numbered(3, 6)
    program = torch.export.export(Calling(ours).eval(), (x,))
    assert "cuperm" in program.graph_module.code
    model = torch.onnx.export(program, verbose=False).model_proto
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    assert reference.ReferenceEvaluator(model).run(None, {"x": x.numpy()})[0].tolist() == (
        theirs(x).tolist()
    )
