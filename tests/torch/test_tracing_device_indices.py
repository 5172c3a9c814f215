"""Indices on the device under derivatives, vmap, torch.compile, torch.export and ONNX."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import func
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

from cuperm import permute, take, take_along_axis
from tests.helpers import drawn, numbered, on_each_device, on_each_path, orders, reloaded_trace
from tests.torch.helpers import Pairing

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("fresh_compiler")]


def padded(x, indices):
    return x[:, indices] * (indices != -1)


# Each function, the same in torch, and what draws its indices for x of 3 x 5
CALLS = {
    "permute": (permute, lambda x, i: x[:, i], lambda *n: orders(*n, 5)),
    "inverse": (
        partial(permute, inverse=True),
        lambda x, i: x.gather(1, i.argsort(1)),
        lambda *n: orders(*n, 3, 5),
    ),
    "take": (partial(take, axis=1, pad_index=-1), padded, lambda *n: drawn(5, *n, 2, 4)),
    "one index": (partial(take, axis=1, pad_index=-1), padded, lambda *n: drawn(5, *n)),
    "along": (take_along_axis, lambda x, i: x.gather(1, i % 5), lambda *n: drawn(5, *n, 3, 7)),
}


@on_each_path
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("dims", [(0, None), (None, 0), (0, 0)], ids=str)
def test_vmap_and_its_gradient(device, name, dims):
    ours, theirs, draw = CALLS[name]
    xs, indices = numbered(4, 3, 5, device=device), draw(4).to(device)
    arrays = [a if d == 0 else a[0] for a, d in zip((xs, indices), dims, strict=True)]
    members = [(xs[n * (dims[0] == 0)], indices[n * (dims[1] == 0)]) for n in range(4)]

    def gradient(f):
        return func.grad(lambda x, i: f(x, i).square().sum())

    for transform in (lambda f: f, gradient):
        wanted = torch.stack([transform(theirs)(*member) for member in members])
        assert_close(func.vmap(transform(ours), dims)(*arrays), wanted)


@pytest.mark.parametrize("name", CALLS)
def test_vmap_over_the_indices_is_one_launch(simulated, name):
    ours, _, draw = CALLS[name]
    func.vmap(partial(ours, check=False))(numbered(4, 3, 5), draw(4))
    assert len(simulated.launched) == 1


def test_vmap_checks_the_rank_of_one_member():
    with pytest.raises(ValueError, match="one dimension"):
        func.vmap(permute)(numbered(3, 3), torch.arange(3))


@on_each_device
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_gradcheck(device, name, dtype):
    ours, _, draw = CALLS[name]
    x = torch.randn(3, 5, dtype=dtype, device=device, requires_grad=True)
    indices = draw().to(device)
    assert torch.autograd.gradcheck(
        ours, (x, indices), check_forward_ad=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(lambda x: ours(x * x, indices), x, check_fwd_over_rev=True)


class Routed(torch.nn.Module):
    def __init__(self, check=False):
        super().__init__()
        self.check = check

    def forward(self, x, tokens, order):
        y = take(x, tokens, 0, pad_index=-1, check=self.check)
        z = permute(y, order, inverse=True, check=self.check)
        return take_along_axis(z, order // 2 - 1, check=self.check) + permute(
            y, order, check=self.check
        )


def routed_reference(x, tokens, order):
    y = x[tokens] * (tokens != -1)[:, None]
    return y.gather(1, order.argsort(1)).gather(1, (order // 2 - 1) % 6) + y.gather(1, order)


def routing(rows, count, device="cpu"):
    x = numbered(rows, 6, device=device).requires_grad_()
    return x, drawn(rows, count, device=device), orders(count, 6, device=device)


def assert_routes(traced, *inputs):
    got, wanted = traced(*inputs), routed_reference(*inputs)
    assert_close(got, wanted)
    assert_close(*(torch.autograd.grad(y, inputs[0], wanted.detach())[0] for y in (got, wanted)))


@on_each_device
@pytest.mark.parametrize("check", [False, True])
@pytest.mark.parametrize("way", ["compile", "strict", "export", "jit"])
def test_one_graph_serves_every_size_and_count(device, way, check):
    model, counter = Routed(check), CompileCounterWithBackend("aot_eager")
    rows, count = torch.export.Dim("rows"), torch.export.Dim("count")
    if way == "compile":
        traced = torch.compile(model, fullgraph=True, dynamic=True, backend=counter)
    elif way == "jit":
        traced = reloaded_trace(model, routing(4, 9, device))
    else:
        shapes, is_strict = ({0: rows}, {0: count}, {0: count}), way == "strict"
        traced = torch.export.export(
            model, routing(4, 9, device), dynamic_shapes=shapes, strict=is_strict
        ).module()
    for sizes in ((4, 9), (7, 3), (30, 100)):
        assert_routes(traced, *routing(*sizes, device))
    assert counter.frame_count == (way == "compile")
    if check:
        x, tokens, order = routing(4, 9, device)
        with pytest.raises(Exception, match=r"indices\[0\] is"):
            traced(x, tokens + 8, order)


@on_each_device
def test_a_count_that_depends_on_the_data(device):
    def kept(x):
        return take(x, (x[:, 0] > 7).nonzero()[:, 0], 0, check=False)

    x = numbered(5, 6, device=device)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_close(torch.compile(kept, fullgraph=True, backend="aot_eager")(x), x[2:])


def test_rows_that_depend_on_the_data():
    def unsorted(x):
        y = x[x[:, 0] > 7]
        return permute(y, y.argsort(1), check=False) + take_along_axis(y, y.argsort(1))

    x = numbered(5, 6)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_close(torch.compile(unsorted, fullgraph=True, backend="aot_eager")(x), 2 * x[2:])


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_pad_follows_an_extent(strict):
    model = Pairing(lambda x, indices: take_along_axis(x, indices, pad_index=x.shape[1]))
    indices, shapes = torch.tensor([[5, 4]]), ({1: torch.export.Dim("n")}, None)
    program = torch.export.export(
        model, (numbered(1, 5), indices), dynamic_shapes=shapes, strict=strict
    )
    assert [program.module()(numbered(1, n), indices).tolist() for n in (5, 7)] == [
        [[0, 4]],
        [[5, 4]],
    ]


@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_learns_nothing_from_its_examples_strides(dynamo, tmp_path):
    onnx = pytest.importorskip("onnx")
    from onnx.reference import ReferenceEvaluator

    model = Pairing(lambda x, indices: take_along_axis(permute(x, [-1, 0, 1]), indices)).eval()
    x, path = numbered(2, 3), tmp_path / "m.onnx"
    torch.onnx.export(
        model, (x, torch.arange(3).expand(2, 3)), path, input_names=["x", "i"], dynamo=dynamo
    )
    fed = {"x": x.numpy(), "i": torch.tensor([[0, 1, 2], [2, 2, 0]]).numpy()}
    assert ReferenceEvaluator(onnx.load(path)).run(None, fed)[0].tolist() == [[2, 0, 1], [4, 4, 5]]


@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_gets_plain_nodes(dynamo, tmp_path):
    onnx = pytest.importorskip("onnx")
    from onnx.reference import ReferenceEvaluator

    names, path = ["x", "tokens", "order"], tmp_path / "m.onnx"
    x, tokens, order = routing(4, 9)
    torch.onnx.export(
        Routed(True).eval(), (x, tokens, order), path, input_names=names, dynamo=dynamo
    )
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    inputs = x.detach(), tokens.flip(0), order.flip(1)
    fed = {name: each.numpy() for name, each in zip(names, inputs, strict=True)}
    got = ReferenceEvaluator(onnx.load(path)).run(None, fed)[0]
    assert got.tolist() == routed_reference(*inputs).tolist()


@on_each_device
@pytest.mark.parametrize("along", [False, True])
def test_opcheck(device, along):
    x, indices = torch.randn(5, 3, device=device).T.requires_grad_(), drawn(5, 3, 4, device=device)
    y = torch.ops.cuperm.take(x, indices, 1, along, -1).detach().requires_grad_()
    for operator, arguments in [
        (torch.ops.cuperm.take, (x, indices, 1, along, -1)),
        (torch.ops.cuperm.take_checked, (x, indices, 1, along, None)),
        (torch.ops.cuperm.take_adjoint, (y, indices, 1, along, -1, [3, 5])),
    ]:
        assert set(torch.library.opcheck(operator.default, arguments).values()) == {"SUCCESS"}


@pytest.mark.gpu
@pytest.mark.parametrize("check", [False, True])
def test_they_train_under_reduce_overhead(check):
    compiled = torch.compile(Routed(check), fullgraph=True, mode="reduce-overhead")
    for step in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        x, tokens, order = routing(40, 90, "cuda")
        assert_routes(compiled, x, tokens.roll(step), order.roll(step, 1))


ROWS = [[1, 0, 2], [2, 1, 0]]


@on_each_device
@pytest.mark.parametrize(
    ("function", "rows", "wanted"),
    [
        (permute, ROWS, [[1, 0, 2], [5, 4, 3]]),
        (permute, [[2], [0], [1]], [[2, 0, 1], [5, 3, 4]]),  # as from iterating over nonzero()
        (take_along_axis, ROWS, [[1, 0, 2], [5, 4, 3]]),
        (take_along_axis, [[2], [0]], [[2], [3]]),
        (partial(take, axis=1), [[2], [0]], [[[2], [0]], [[5], [3]]]),
    ],
)
def test_a_list_of_tensors_means_the_same_when_compiled(device, function, rows, wanted):
    x, rows = numbered(2, 3, device=device), list(torch.tensor(rows, device=device))
    compiled = torch.compile(lambda *given: function(*given), fullgraph=True, backend="aot_eager")
    assert function(x, rows).tolist() == compiled(x, rows).tolist() == wanted


@on_each_device
def test_compiled_rows_may_be_of_several_kinds(device):
    x, first = numbered(3, device=device), torch.tensor(ROWS[0], device=device)
    rows = [(first, ROWS[1]), (torch.tensor(ROWS[1], dtype=torch.int32).numpy(), range(3))]
    compiled = torch.compile(take, fullgraph=True, backend="aot_eager")
    assert take(x, rows).tolist() == compiled(x, rows).tolist() == [ROWS, [ROWS[1], [0, 1, 2]]]


def test_compiled_lists_may_hold_scalars_that_change():
    x, compiled = numbered(2, 3), torch.compile(permute, fullgraph=True, backend="eager")
    for order in ([2, 0, 1], [1, 2, 0], [0, 2, 1]):
        for given in (list(np.array(order)), [torch.tensor(order[:1]), *order[1:]]):
            assert_close(compiled(x, given), x[:, order])


def test_a_compiled_row_of_booleans_does_not_pass_among_integers():
    rows = [torch.tensor([1, 0]), torch.tensor([True, False])]
    with pytest.raises(TypeError, match=r"bool.*it must hold integers"):
        torch.compile(take, backend="eager")(numbered(3), rows)
