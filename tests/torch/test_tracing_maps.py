"""Maps and their adjoints under torch.compile, torch.export, ONNX and torch.jit."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

from cuperm import IndexMap
from tests.helpers import numbered, on_each_device, reloaded_trace
from tests.torch.helpers import STORED_ORDER

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("fresh_compiler")]

# How a map stands in an exported program
STORED_MAP = "map1:3:constant:i4:AgAAAAIAAAAAAAAA/////w=="  # 2, 2, 0 and a fill, of 3


class Mapped(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.wider = IndexMap([5, 5, 0, 2, 5, 1, 3, 0], 6, mask=[True] * 7 + [False])
        self.fewer = IndexMap([7, 0, 4], 8, specialize=False)

    def forward(self, x):
        return self.wider.adjoint(self.fewer.adjoint(self.fewer(y := self.wider(x))) + y)


def mapped_reference(x):
    return x * x.new_tensor([1, 1, 1, 1, 0, 5])


@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_gets_a_map_in_plain_nodes(dynamo, tmp_path):
    onnx = pytest.importorskip("onnx")
    from onnx.reference import ReferenceEvaluator

    x, path = numbered(2, 6), tmp_path / "m.onnx"
    torch.onnx.export(Mapped().eval(), (x,), path, input_names=["x"], dynamo=dynamo)
    saved = onnx.load(path)
    assert {node.domain for node in saved.graph.node} == {""}
    got = ReferenceEvaluator(saved).run(None, {"x": x.numpy()})[0]
    assert got.tolist() == mapped_reference(x).tolist()


@on_each_device
@pytest.mark.parametrize("way", ["compile", "strict", "export", "jit"])
def test_maps_compile_and_export_for_every_batch_size(device, way):
    model, x = Mapped(), numbered(2, 6, device=device)
    batch, counter = {"x": {0: torch.export.Dim("batch")}}, CompileCounterWithBackend("aot_eager")
    if way == "compile":
        traced = torch.compile(model, fullgraph=True, dynamic=True, backend=counter)
    elif way == "jit":
        traced = reloaded_trace(model, x)
    else:
        program = torch.export.export(model, (x,), dynamic_shapes=batch, strict=way == "strict")
        traced = program.module()
    for rows in (2, 7, 30):
        x = numbered(rows, 6, device=device).requires_grad_()
        assert_close(y := traced(x), mapped_reference(x))
        assert_close(torch.autograd.grad(y, x, x)[0], y)
        model(x)
    assert counter.frame_count == (way == "compile")


@on_each_device
@pytest.mark.parametrize("adjoint", [False, True])
def test_opcheck_of_a_map(device, adjoint):
    x = torch.randn(3 + adjoint, 5, device=device).T.requires_grad_()
    arguments = x, STORED_MAP, 1, adjoint
    results = torch.library.opcheck(torch.ops.cuperm.index_map.default, arguments)
    assert set(results.values()) == {"SUCCESS"}


def test_each_operator_refuses_the_others_indices():
    with pytest.raises(ValueError, match="must be a permutation"):
        torch.ops.cuperm.permute(torch.ones(4), STORED_MAP, 0, False)
    with pytest.raises(ValueError, match="indices of a map"):
        torch.ops.cuperm.index_map(torch.ones(6), STORED_ORDER, 0, False)
    with pytest.raises(ValueError, match=r"indices\[0\] is 2"):
        torch.ops.cuperm.index_map(torch.ones(2), STORED_MAP.replace(":3:", ":2:"), 0, False)


@pytest.mark.gpu
def test_maps_train_under_reduce_overhead():
    compiled = torch.compile(Mapped(), fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        x = torch.randn(5, 6, device="cuda", requires_grad=True)
        assert_close(y := compiled(x), mapped_reference(x))
        assert_close(torch.autograd.grad(y, x, x.detach())[0], mapped_reference(x))
