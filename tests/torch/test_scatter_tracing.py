"""Scatters and Indices under torch.compile, torch.export, ONNX and torch.fx."""

import io

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import cuperm
import cuperm.nn
from tests.helpers import assert_same_bits, drawn, on_each_device, on_each_path, reloaded_trace
from tests.scatters import MAIN_FORMS, Form, noise, reference

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("fresh_compiler")]
main_forms = pytest.mark.parametrize("name", MAIN_FORMS)


def compiled(function, **options):
    counter = CompileCounterWithBackend("aot_eager")
    return torch.compile(function, fullgraph=True, backend=counter, **options), counter


def exported(form, inputs, strict):
    """Saves and loads a program whose first axes are dynamic."""
    shapes = torch.export.ShapesCollection()
    for each in inputs:
        shapes[each] = {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(form, inputs, dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, stored := io.BytesIO())
    return torch.export.load(io.BytesIO(stored.getvalue())).module()


def assert_follows(form, traced, inputs):
    assert_close(form.gradients(traced, inputs), form.gradients(form.reference, inputs))


@on_each_device
@main_forms
@pytest.mark.parametrize(
    ("way", "check"), [("compile", "assert"), ("export", True), ("strict", False)], ids=str
)
def test_one_graph_serves_every_size_and_count(device, name, way, check):
    form = Form(name, check)
    traced, counter = compiled(form, dynamic=True)
    if way != "compile":
        traced = exported(form, form.inputs(device), strict=way == "strict")
    for count, size in ((9, 5), (7, 12), (60, 8)):
        assert_follows(form, traced, form.inputs(device, count, size, seed=count))
    assert counter.frame_count == (way == "compile")
    if check is True or (check and device == "cpu"):
        inputs = form.inputs(device)
        inputs[1][4] = 5
        with pytest.raises(ValueError, match=r"indices\[4.*\] is 5"):
            traced(*inputs)


@on_each_path
def test_an_indices_that_is_passed_in_compiles_once(device):
    def layer(x, target, origin):
        return cuperm.take(cuperm.scatter(x, target, 0, source=origin), target, 0)

    traced, counter = compiled(layer, dynamic=True)
    for nodes, edges in ((5, 9), (5, 9), (12, 7), (8, 60)):
        x = noise(nodes, 4, device=device).requires_grad_()
        plain = torch.randint(nodes, (2, edges), device=device)
        got = traced(x, *(cuperm.Indices(each, nodes) for each in plain))
        wanted = reference(x, plain[0], size=nodes, source=plain[1])[plain[0]]
        assert_close(got, wanted)
        assert_close(*(torch.autograd.grad(y, x, wanted.detach()) for y in (got, wanted)))
    assert counter.frame_count == 1


@on_each_path
def test_an_indices_may_leave_a_compiled_function(device):
    traced, counter = compiled(lambda plain: cuperm.Indices(plain, 5, check="assert"))
    values = noise(9, 4, device=device)
    for shift in range(2):
        plain = drawn(5, 9, device=device).roll(shift)
        indices, wanted = traced(plain), reference(values, plain, size=5)
        plain.zero_()
        assert_same_bits(cuperm.scatter(values, indices, 0), wanted)
    assert counter.frame_count == 1


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_an_exported_module_keeps_the_values_of_its_indices(kind, strict):
    class Layer(torch.nn.Module):
        target, origin = (cuperm.Indices(kind(each), 3) for each in ([2, 0, 2], [1, 1, 0]))

        def forward(self, x):
            return cuperm.take(cuperm.scatter(x, self.target, source=self.origin), self.target)

    x = torch.tensor([1.0, 2.0, 4.0])
    torch.export.save(torch.export.export(Layer(), (x,), strict=strict), stored := io.BytesIO())
    assert torch.export.load(io.BytesIO(stored.getvalue())).module()(x).tolist() == [3, 2, 3]


@pytest.mark.parametrize("trace", [lambda f: compiled(f, dynamic=True)[0], torch.fx.symbolic_trace])
def test_a_traced_call_broadcasts_one_index_over_a_row(trace):
    traced = trace(lambda x, indices: cuperm.scatter_along_axis(x, indices, size=2))
    for count in (3, 5):
        y = traced(torch.ones(2, count), torch.tensor([[1], [0]]))
        assert y.tolist() == [[0, count], [count, 0]]


class Updating(torch.nn.Module):
    def __init__(self, reduce):
        super().__init__()
        self.reduce = reduce

    def forward(self, values, indices, cache):
        cuperm.scatter(values, indices, 0, into=cache[1], reduce=self.reduce, check=False)
        return cache.sum()


@on_each_device
@pytest.mark.parametrize("reduce", ["sum", "last"])
@pytest.mark.parametrize("way", ["compile", "export", "make_fx", "symbolic_trace"])
def test_into_is_written_in_place(device, reduce, way):
    values, indices = noise(9, 4, device=device), drawn(5, 9, device=device)
    model, cache = Updating(reduce), noise(2, 5, 4, device=device, seed=1)
    examples = values, indices, cache.clone()
    traced = {
        "compile": lambda: compiled(model)[0],
        "export": lambda: torch.export.export(model, examples).run_decompositions().module(),
        "make_fx": lambda: make_fx(model)(*examples),
        "symbolic_trace": lambda: torch.fx.symbolic_trace(model),
    }[way]()
    for shift in range(2):
        given, version = indices.roll(shift), cache._version
        wanted = torch.stack([cache[0], reference(values, given, into=cache[1], reduce=reduce)])
        assert_close(traced(values, given, cache), wanted.sum())
        assert_same_bits(cache, wanted)
        assert cache._version > version


@on_each_device
@pytest.mark.parametrize("rows", [6, 5])
def test_inductor_reads_into_before_a_training_step_updates_it(device, rows):
    def step(queue, values, indices, weight):
        old = queue * 2
        cuperm.scatter(values, indices, 0, into=queue[:rows], check=False)
        return old + queue + weight

    inputs = noise(9, 4, device=device), drawn(5, 9, device=device)
    weight = noise(4, device=device).requires_grad_()
    queues = [noise(6, 4, device=device, seed=1) for _ in range(2)]
    with torch.compiler.config.patch(force_disable_caches=True):
        got = torch.compile(step, fullgraph=True)(queues[0], *inputs, weight)
    assert_close(got, step(queues[1], *inputs, weight))
    assert_same_bits(*queues)


def test_a_count_that_depends_on_the_data():
    def positive_rows(x):
        kept = (x[:, 0] > 0).nonzero()[:, 0]
        return cuperm.scatter(x[kept], kept, 0, size=len(x), reduce="last", check="assert")

    x = noise(9, 4)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_close(compiled(positive_rows)[0](x), x * (x[:, :1] > 0))


@main_forms
@pytest.mark.parametrize("way", ["make_fx", "jit"])
def test_other_tracers_record_the_call_and_not_its_indices(name, way):
    form = Form(name)
    examples = form.inputs()
    traced = reloaded_trace(form, examples) if way == "jit" else make_fx(form)(*examples)
    assert_follows(form, traced, form.inputs(seed=1))


def test_symbolic_tracing_takes_a_size_from_a_shape():
    def layer(x, target, origin, weights):
        return cuperm.scatter(x, target, 0, size=x.shape[0], source=origin, weights=weights)

    inputs = noise(5, 4), *drawn(5, 2, 9), noise(9)
    assert_same_bits(torch.fx.symbolic_trace(layer)(*inputs), layer(*inputs))


@main_forms
def test_meta_tensors_give_the_shape(name):
    form = Form(name, check=True)
    y, *_ = form.gradients(form, form.inputs("meta"))
    assert (y.shape, y.is_meta) == ((5, 4), True)


@main_forms
def test_onnx_gets_plain_nodes(name):
    onnx, evaluation = pytest.importorskip("onnx"), pytest.importorskip("onnx.reference")
    form = Form(name, check=True).eval()
    model = torch.onnx.export(
        form, form.inputs(), input_names=form.names, verbose=False
    ).model_proto
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    evaluator, inputs = evaluation.ReferenceEvaluator(model), form.inputs(seed=1)
    fed = {name: each.numpy() for name, each in zip(form.names, inputs, strict=True)}
    (got,) = evaluator.run(None, {name: fed[name] for name in evaluator.input_names})
    assert_close(torch.tensor(got), form.reference(*inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("name", MAIN_FORMS[:2])
def test_they_train_under_reduce_overhead(name):
    form = Form(name, check="assert")
    traced = torch.compile(form, fullgraph=True, mode="reduce-overhead")
    for step in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        assert_follows(form, traced, form.inputs("cuda", 40, seed=step))


@pytest.mark.gpu
def test_reduce_overhead_follows_each_indices_that_is_passed_in():
    traced = torch.compile(
        lambda x, indices: cuperm.scatter(x, indices, 0), fullgraph=True, mode="reduce-overhead"
    )
    values = noise(40, 4, device="cuda")
    for step in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        plain = drawn(5, 40, device="cuda").roll(step)
        indices, wanted = cuperm.Indices(plain, 5), reference(values, plain, size=5)
        assert_same_bits(traced(values, indices), wanted)
        assert_same_bits(cuperm.scatter(values, indices, 0), wanted)


@pytest.mark.gpu
def test_inductor_updates_a_cache_without_copying_it():
    def write(cache, values, slots):
        cuperm.scatter(values, slots, 0, into=cache, reduce="last", check="assert")

    cache, values = torch.zeros(2**20, 16, device="cuda"), noise(64, 16, device="cuda")
    traced, slots = torch.compile(write, fullgraph=True), torch.arange(64, device="cuda")
    traced(cache, values, slots)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    traced(cache, values, slots + 64)
    assert torch.cuda.max_memory_allocated() - before < cache.nbytes // 10
    assert torch.equal(cache[:128], values.repeat(2, 1)) and not cache[128:].any()


@on_each_device
def test_inductor_saves_an_input_before_an_update_overwrites_it(device):
    indices = drawn(5, 4, device=device)

    def gradient(call):
        weights = noise(4, device=device, seed=1).requires_grad_()
        return torch.autograd.grad(call(noise(5, 3, device=device), weights).sum(), weights)

    def step(state, weights):
        return 2 * cuperm.scatter(state[1:], indices, 0, into=state, weights=weights, check=False)

    with torch.compiler.config.patch(force_disable_caches=True):
        assert_close(gradient(torch.compile(step, fullgraph=True)), gradient(step))
