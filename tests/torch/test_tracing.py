"""torch.compile, torch.export, ONNX and the older tracers."""

import gc
import sys

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from cuperm import Permutation, permute
from cuperm.nn import Permute
from tests.helpers import numbered, on_each_device, reloaded_trace, run_python, taken
from tests.torch.helpers import STORED_ORDER, Calling
from tests.ways import ORDER, UNDO, every_way, reference, spelled

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("fresh_compiler")]


class Mixed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.p, self.q, self.layer = Permutation(ORDER), Permutation.roll(6, 1), Permute(ORDER)

    def forward(self, x):
        return self.layer(self.q.inverse(self.p(x)))


def mixed_reference(x):
    return reference(reference(x).roll(-1, -1))


@on_each_device
@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize("name", ["permute", "permute_by_buffer", "permute_checked"])
def test_opcheck(device, name, inverse):
    x = torch.randn(6, 4, device=device).T.requires_grad_()
    order = STORED_ORDER if name == "permute" else torch.tensor(ORDER, device=device)
    operator = getattr(torch.ops.cuperm, name).default
    assert set(torch.library.opcheck(operator, (x, order, 1, inverse)).values()) == {"SUCCESS"}
    assert_close(operator(x, order, 1, inverse), x[:, UNDO if inverse else ORDER])


@on_each_device
@every_way
def test_one_graph_serves_every_batch_size(device, way):
    counter, f = CompileCounterWithBackend("aot_eager"), spelled(way, device)
    compiled = torch.compile(lambda x: f(x), fullgraph=True, dynamic=True, backend=counter)
    for batch in (2, 3, 50, 7):
        x = torch.randn(batch, 6, device=device, requires_grad=True)
        y = compiled(x)
        assert_close(y, reference(x))
        assert_close(torch.autograd.grad(y, x, y)[0], x)
        f(x)  # an eager call in between invalidates nothing
    assert counter.frame_count == 1


@on_each_device
def test_a_compiled_call_is_the_first_use(device):
    code = f"""
        import torch, cuperm
        p = cuperm.Permutation([2, 0, 1])
        f = lambda x: (p(x), p.inverse(x), cuperm.permute(x, range(3)))
        f = torch.compile(f, fullgraph=True)
        print([y.tolist() for y in f(torch.arange(3, device="{device}"))])
    """
    assert run_python(code) == "[[2, 0, 1], [1, 2, 0], [0, 1, 2]]"


def test_compiling_while_modules_are_being_imported():
    def import_something(misalignment, info):  # as another thread might, at any moment
        added.append(f"imported_{len(added)}")
        sys.modules[added[-1]] = gc

    p, x, added = Permutation([2, 0, 1]), numbered(3), []
    torch.compiler.reset()
    compiled = torch.compile(lambda x: p.inverse(x), fullgraph=True, backend="eager")
    gc.callbacks.append(import_something)
    try:
        assert compiled(x).tolist() == [1, 2, 0]
    finally:
        gc.callbacks.remove(import_something)
        for name in added:
            del sys.modules[name]


def test_an_eager_call_does_not_import_the_compiler():
    code = """
        import sys, torch, cuperm.nn
        x = torch.ones(2, requires_grad=True)
        cuperm.nn.Permute([1, 0])(cuperm.Permutation([1, 0])(x)).sum().backward()
        print("torch._dynamo" in sys.modules)
    """
    assert run_python(code) == "False"


@on_each_device
def test_a_compiled_function_follows_its_permutation(device):
    compiled = torch.compile(lambda p, x: p(x), fullgraph=True, backend="aot_eager")
    x = numbered(2, 6, device=device).requires_grad_()
    for shift in (1, 2, 1):
        p = Permutation.roll(6, shift)
        y, undone = compiled(p, x), compiled(p.inverse, x)
        del p
        gc.collect()
        assert_close((y, undone), (x.roll(shift, 1), x.roll(-shift, 1)))
        assert_close(torch.autograd.grad(y, x, y)[0], x)


@on_each_device
def test_compiled_plain_indices_are_read_and_checked_each_time(device):
    compiled = torch.compile(permute, fullgraph=True, backend="aot_eager")
    x = numbered(2, 3, device=device)
    for make in (list, torch.tensor, lambda order: torch.tensor(order).numpy()):
        for order in ([2, 0, 1], [1, 2, 0], [0, 2, 1]):
            assert_close(compiled(x, make(order)), x[:, order])
        with pytest.raises(ValueError, match="already used"):
            compiled(x, make([0, 0, 1]))


@on_each_device
def test_compiled_out(device):
    p, x = Permutation(ORDER), numbered(2, 6, device=device)
    wanted = reference(x)
    assert torch.compile(lambda x: p(x, out=x), fullgraph=True, backend="aot_eager")(x) is x
    assert_close(x, wanted)
    with pytest.raises(RuntimeError, match="requires grad"):
        torch.compile(lambda x, y: p(x, out=y), backend="aot_eager")(x.requires_grad_(), wanted)


@pytest.mark.parametrize(
    ("device", "mode"),
    [
        ("cpu", None),
        *(pytest.param("cuda", m, marks=pytest.mark.gpu) for m in (None, "reduce-overhead")),
    ],
)
def test_24_layers_compile_once_and_keep_their_own_orders(device, mode):
    orders = [Permutation.random(64, seed) for seed in range(24)]
    layers = [Permute(order).to(device) for order in orders]
    block = torch.compile(lambda layer, x: layer(x), fullgraph=True, mode=mode)
    x = numbered(700, 64, device=device)
    block(layers[0], x)
    with torch.compiler.set_stance("fail_on_recompile"):
        for step in range(4):
            if step == 3:
                orders.reverse()
                for layer, order in zip(layers, orders, strict=True):
                    layer.load_state_dict({"indices": torch.tensor(order.indices)}, assign=False)
            for layer, order in zip(layers, orders, strict=True):
                assert_close(block(layer, x), taken(x, order))


@pytest.mark.gpu
@every_way
def test_training_under_reduce_overhead(way):
    f = spelled(way, "cuda")
    compiled = torch.compile(lambda x: f(x), fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        x = torch.randn(5, 6, device="cuda", requires_grad=True)
        y = compiled(x)
        assert_close(y, reference(x))
        assert_close(torch.autograd.grad(y, x, y.clone())[0], x)


@pytest.mark.gpu
def test_a_tables_first_use_under_reduce_overhead():
    p = Permutation.random(70_000, seed=3)
    compiled = torch.compile(lambda x: p(x), fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        x = torch.randn(2, 70_000, device="cuda")
        assert_close(compiled(x), taken(x, p))


@on_each_device
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_runs_in_another_process(device, strict, tmp_path):
    model, x = Mixed().to(device), numbered(2, 6, device=device)
    batch = {"x": {0: torch.export.Dim("batch")}}
    program = torch.export.export(model, (x,), dynamic_shapes=batch, strict=strict)
    assert STORED_ORDER in program.graph_module.code
    torch.export.save(program, tmp_path / "model.pt2")
    code = f"""
        import torch, cuperm.nn
        model = torch.export.load("{tmp_path}/model.pt2").module()
        x = torch.arange(18.0, device="{device}").view(3, 6)
        print(model(x).tolist(), torch.func.jvp(model, (x,), (x,))[1].tolist())
    """
    wanted = mixed_reference(numbered(3, 6)).tolist()
    assert run_python(code) == f"{wanted} {wanted}"


@pytest.mark.parametrize(
    ("order", "message"),
    [("v2:x", "cannot read"), ("v1:table:u2:AAAAAA==", "already used"), ("key:0", "torch.export")],
)
def test_a_stored_order_is_checked(order, message):
    with pytest.raises(ValueError, match=message):
        torch.ops.cuperm.permute(torch.ones(2), order, 0, False)


@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_gets_plain_gathers(dynamo, tmp_path):
    onnx = pytest.importorskip("onnx")
    from onnx.reference import ReferenceEvaluator

    x = numbered(2, 6)
    for model, wanted in [(Mixed(), mixed_reference(x)), (Calling(Permute(ORDER)), reference(x))]:
        torch.onnx.export(model.eval(), (x,), tmp_path / "m.onnx", input_names=["x"], dynamo=dynamo)
        saved = onnx.load(tmp_path / "m.onnx")
        assert {node.op_type for node in saved.graph.node} - {"Constant"} == {"Gather"}
        assert ReferenceEvaluator(saved).run(None, {"x": x.numpy()})[0].tolist() == wanted.tolist()


@on_each_device
@pytest.mark.parametrize("way", ["call", "inverse", "list", "tensor", "module"])
@pytest.mark.parametrize(
    "trace",
    [
        reloaded_trace,
        lambda model, x: make_fx(model)(x),
        lambda model, x: make_fx(model, pre_dispatch=True)(x),
        lambda model, x: torch.export.export(model, (x,)).module(),
    ],
)
def test_tracers_record_the_call(device, way, trace):
    x = numbered(2, 6, device=device)
    recorded = trace(Calling(spelled(way, device)), torch.zeros_like(x))
    assert_close(recorded(x), reference(x))


@on_each_device
def test_fake_tensors_and_subclasses(device):
    class Tagged(torch.Tensor):
        pass

    p, x = Permutation(ORDER), numbered(2, 6, device=device)
    y = p(x.as_subclass(Tagged))
    assert type(y) is Tagged
    assert y.tolist() == reference(x).tolist()
    with FakeTensorMode():
        fake = torch.empty(6, 2, device=device).T
        assert p(fake).stride() == (6, 1)
        with pytest.raises(ValueError, match="6 indices"):
            p(fake, 0)


def test_host_work_in_a_compiled_function_breaks_the_graph():
    p, x = Permutation(ORDER), numbered(2, 6)
    for f in (
        lambda x: x[:, p.indices],
        lambda x: permute(x, p.indices),
        lambda x: Permutation(ORDER)(x),
        lambda x: p.then(Permutation.roll(6, 0))(x),
        lambda x: torch.tensor(p(x.numpy())),
    ):
        torch.compiler.reset()
        assert_close(torch.compile(f, backend="eager")(x), reference(x))


def test_the_traced_route_refuses_what_the_direct_one_does():
    p, x = Permutation(ORDER), numbered(2, 6)
    out = torch.zeros(7).as_strided((2, 6), (1, 1))
    with pytest.raises(Exception, match="overlaps itself"):
        torch.compile(lambda x, out: p(x, out=out), backend="eager")(x, out)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(ValueError, match="overlaps itself"):
        p(x, out=out)
    assert not out.any()
    with pytest.raises(TypeError, match="True"):
        torch.compile(lambda x: permute(x, [True, 0]), backend="eager")(x[:, :2])
    with pytest.raises(TypeError, match="nested"):
        p(torch.nested.nested_tensor([x, x], layout=torch.jagged))
