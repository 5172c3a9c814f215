"""What tracers ask of every function: extents that depend on data, proxies, and ONNX."""

import io
import pickle
import threading
from functools import partial

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.export import Dim
from torch.testing import assert_close

from cuperm import Permutation, add, copy, fuse, permute, take, take_along_axis
from cuperm.nn import Permute
from tests.helpers import numbered, on_each_device
from tests.torch.helpers import Calling, Pairing
from tests.ways import ORDER, UNDO, every_function, made

pytestmark = pytest.mark.filterwarnings("ignore")

SHUFFLE, FLIPPED = Permutation(ORDER), fuse(lambda x: x.flip(0))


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
    if (function, way) == ("scatter by Indices", "compile") and torch.__version__ < "2.13":
        # Only a `torch._check` knows the size of a source, and there aot_eager drops those.
        torch.compiler.reset()
        (run := torch.compile(Cut(ours), fullgraph=True))(x := x.detach(), sizes)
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
    assert len(calls) == (3 if "Indices" in function else 1), "each Indices has a node too"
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


def test_a_symbolic_trace_with_out_survives_pickling():
    graph = torch.fx.symbolic_trace(Calling(lambda x: SHUFFLE(x, out=x.new_empty(6))))
    assert pickle.loads(pickle.dumps(graph))(numbered(6)).tolist() == ORDER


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


def exported_to_onnx(model, *inputs, **options):
    reference = pytest.importorskip("onnx.reference")
    program = torch.onnx.export(model, inputs, verbose=False, **options)
    evaluator = reference.ReferenceEvaluator(program.model_proto)

    def run(*inputs):
        fed = zip(evaluator.input_names, inputs, strict=True)
        return evaluator.run(None, {name: each.numpy() for name, each in fed})[0]

    return program, run


@pytest.mark.parametrize("function", ["compiled in", "map", "map adjoint", "map sums", "module"])
@pytest.mark.parametrize("opset", [18, 21])
def test_the_program_that_onnx_was_made_from_has_the_real_indices(function, opset):
    ours, theirs = made(function, (3, 6), "cpu")
    x = numbered(3, 6)
    program, run = exported_to_onnx(
        torch.export.export(Calling(ours).eval(), (x,)), verify=True, opset_version=opset
    )
    assert program.exported_program.module()(x).tolist() == run(x).tolist() == theirs(x).tolist()


def test_another_threads_export_to_onnx_changes_no_call():
    p, x, seen = Permutation([2, 0, 1]), torch.tensor([10.0, 20, 30]), []
    program = torch.export.export(Calling(p), (x,)).module()
    checked = torch.export.export(Pairing(take), (x, torch.tensor([0]))).module()

    def meanwhile():
        seen.append(torch.onnx.is_in_onnx_export())
        seen.extend(call(x).tolist() for call in (program, lambda x: torch.vmap(p)(x[None])[0]))
        with pytest.raises(ValueError, match="is 3"):
            checked(x, torch.tensor([3]))
        seen.append("raised")

    def waiting(x):
        (thread := threading.Thread(target=meanwhile)).start()
        thread.join()
        return x + 1

    pytest.importorskip("onnx")
    torch.onnx.export(Calling(waiting).eval(), (x,), io.BytesIO(), dynamo=False)
    assert seen == [True, [30, 10, 20], [30, 10, 20], "raised"]


@pytest.mark.parametrize("is_program", [False, True])
@pytest.mark.parametrize(
    ("function", "wrong"),
    [
        (partial(take, axis=1, pad_index=7), [0, 3, 7]),
        (partial(take, axis=1, check="assert"), [0, -4, 1]),
        (partial(permute, axis=1, inverse=True), [0, 1, 1]),
    ],
)
def test_onnx_fails_on_an_index_that_a_check_refuses(function, wrong, is_program):
    model, inputs = Pairing(function).eval(), (numbered(2, 3), torch.tensor([2, 0, 1]))
    _, run = exported_to_onnx(torch.export.export(model, inputs) if is_program else model, *inputs)
    assert run(*inputs).tolist() == model(*inputs).tolist()
    with pytest.raises(IndexError):
        run(inputs[0], torch.tensor(wrong))


def test_onnx_fails_on_a_buffer_that_was_overwritten():
    layer, x = Permute([2, 0, 1]).eval(), numbered(2, 3)
    layer.indices[0] = 0
    with pytest.raises(IndexError):
        exported_to_onnx(layer, x)[1](x)


@on_each_device
@every_function
def test_it_compiles_inside_a_users_backward_pass(device, function):
    ours, theirs = made(function, (3, 6), device)

    class Both(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return ours(x).reshape(3, 6)

        @staticmethod
        def backward(ctx, gradient):
            return ours(gradient).reshape(3, 6)

    torch.compiler.reset()
    x = numbered(3, 6, device=device).requires_grad_()
    y = torch.compile(lambda x: Both.apply(x), fullgraph=True, backend="aot_eager")(x)
    assert torch.autograd.grad(y, x, x.detach())[0].tolist() == theirs(x).reshape(3, 6).tolist()


@on_each_device
@pytest.mark.parametrize("way", ["compile", "export", "strict"])
@pytest.mark.parametrize("view", [lambda b: b[:, :3], lambda b: b[:, ::2], lambda b: b[:, 1::2]])
def test_a_strided_out_of_changing_shape(device, way, view):
    p, counter = Permutation([2, 0, 1]), CompileCounterWithBackend("aot_eager")
    model = Pairing(lambda x, b: p(x, out=view(b)))
    torch.compiler.reset()
    if way == "compile":
        traced = torch.compile(model, fullgraph=True, backend=counter)
    else:
        inputs, rows = (numbered(4, 3, device=device), numbered(4, 6, device=device)), Dim("rows")
        sizes = torch.export.ShapesCollection()
        sizes[inputs[0]] = sizes[inputs[1]] = {0: rows}
        traced = torch.export.export(model, inputs, dynamic_shapes=sizes, strict=way == "strict")
        traced = traced.module()
    for n in (4, 5, 9, 2):
        x, b = numbered(n, 3, device=device), torch.zeros(n, 6, device=device)
        traced(x, b)
        assert (view(b).tolist(), b.sum()) == (x[:, [2, 0, 1]].tolist(), x.sum())
    assert counter.frame_count <= 2


def test_a_graph_for_a_strided_out_refuses_one_that_overlaps_itself():
    p = Permutation([2, 0, 1])
    torch.compiler.reset()
    compiled = torch.compile(lambda x, out: p(x, out=out), dynamic=True, backend="aot_eager")
    for rows, strides in ((4, (5, 1)), (6, (1, 7)), (2, (3, 2))):
        out = torch.zeros(99).as_strided((rows, 3), strides)
        assert compiled(x := numbered(rows, 3), out).tolist() == x[:, [2, 0, 1]].tolist()
    with pytest.raises(Exception, match="overlaps itself"):
        compiled(numbered(4, 3), torch.zeros(99).as_strided((4, 3), (2, 1)))
