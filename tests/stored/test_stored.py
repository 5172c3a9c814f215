"""What earlier releases wrote still opens and runs. Never write these samples again."""

import json
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import cuperm
from cuperm._commands import scripts
from cuperm.nn import Permute
from tests.helpers import assert_same_bits, numbered, on_each_device
from tests.stored.v2.chains import transposed
from tests.ways import ORDER, UNDO

V1 = Path(__file__).parent / "v1"  # from da05ea0, with torch 2.11
V2 = V1.with_name("v2")  # from 1e0dad3: what no other folder holds
MAP1 = V1.with_name("map1")  # the first formats of an IndexMap
TAKE1 = V1.with_name("take1")  # the first operators of take and take_along_axis
PERMUTE2 = V1.with_name("permute2")  # a Permute that knows if its buffer may be unfilled
ASSERT3 = V1.with_name("assert3")  # the operators of check="assert" and of a Permute
FUSE3 = V1.with_name("fuse3")  # a fused function that has no name of its own
SCATTER3 = V1.with_name("scatter3")  # the first formats of an Indices and of scatters
V3 = V1.with_name("v3")  # from 0.3.0, with torch 2.13: what no other folder holds

# No stored program holds these. See "Exported programs" in docs/torch.md.
PRIVATE_OPERATORS = "cuperm::chain", "cuperm::compiled_", "cuperm::exchange_"

pytestmark = on_each_device


def test_a_pickled_model(device):
    model = pickle.loads((V1 / "model.pickle").read_bytes()).to(device)
    x = numbered(2, 6, 3, device=device)
    assert_same_bits(model(x), x[:, ORDER])
    model[0].perm.zero_()
    model[0].reset_parameters()
    assert_same_bits(model[0].inverse(x), x[:, UNDO])


def test_a_pickled_module_that_was_never_filled(device):
    layer = pickle.loads((PERMUTE2 / "unfilled.pickle").read_bytes()).to(device)
    with pytest.raises(ValueError, match="never filled"):
        layer(x := numbered(2, 6, device=device))
    layer.indices.copy_(torch.tensor(ORDER))
    assert_same_bits(layer(x), x[:, ORDER])


def test_a_state_dict(device):
    model = torch.nn.Sequential(Permute(range(6), name="perm")).to(device)
    model.load_state_dict(torch.load(V1 / "state_dict.pt"), strict=True)
    x = numbered(2, 6, device=device)
    assert_same_bits(model(x), x[:, ORDER])


def test_a_pickled_function(device):
    x = numbered(2, 6, device=device)
    assert_same_bits(pickle.loads((V1 / "transpose.pickle").read_bytes())(x), x.T)


@pytest.mark.filterwarnings("ignore")
def test_an_exported_program_with_all_five_operators(device):
    program = torch.export.load(V1 / "program.pt2")
    assert len({node.target for node in program.graph.nodes if node.op == "call_function"}) == 5
    x = numbered(3, 6, device=device).requires_grad_()
    got = program.module().to(device)(x, torch.arange(6, device=device).roll(1))
    wanted = (x[:, ORDER][:, ORDER].roll(1, 1) + x).T
    assert_same_bits(got, wanted)
    assert_same_bits(*(torch.autograd.grad(y, x, wanted.detach())[0] for y in (got, wanted)))


def test_a_pickled_map(device):
    stored = (MAP1 / "index_map.pickle").read_bytes()
    m = pickle.loads(stored)
    assert repr(m).endswith("size=3, mask=[True, True, True, False], specialize=False)")
    assert m(torch.tensor([10, 20, 30], device=device)).tolist() == [30, 30, 10, 0]
    with pytest.raises(ValueError, match=r"indices\[0\] is 7"):
        pickle.loads(stored.replace(b"\x02\x00\x00\x00", b"\x07\x00\x00\x00"))


@pytest.mark.filterwarnings("ignore")
def test_an_exported_map_and_its_adjoint(device):
    x = numbered(5, 3, device=device)
    got = torch.export.load(MAP1 / "program.pt2").module()(x)
    assert_same_bits(got, x * x.new_tensor([1, 0, 2]))


@pytest.mark.filterwarnings("ignore")
def test_exported_takes_and_their_adjoint(device):
    x, indices = numbered(2, 3, device=device), torch.tensor([[2, -1], [0, 0]], device=device)
    taken, along, summed = torch.export.load(TAKE1 / "program.pt2").module()(x, indices)
    assert taken.tolist() == [[[2, 0], [0, 0]], [[5, 0], [3, 3]]]
    assert (along.tolist(), summed.tolist()) == ([[2, 2], [3, 3]], [[0, 0, 4], [6, 0, 0]])


@pytest.mark.filterwarnings("ignore")
def test_an_exported_program_that_asserts(device):
    model = torch.export.load(ASSERT3 / "program.pt2").module().to(device)
    x, indices = numbered(2, 6, device=device), torch.tensor(UNDO, device=device)
    assert [y.tolist() for y in model(x, indices)] == [
        x[:, order].tolist() for order in (ORDER, UNDO, UNDO)
    ]
    with pytest.raises(ValueError, match="already used"):
        model.cpu()(x.cpu(), torch.zeros(6, dtype=torch.int64))


def test_a_pickled_fusion_of_a_librarys_function(device):
    fused = pickle.loads((FUSE3 / "fftshift.pickle").read_bytes())
    assert fused(np.arange(5)).tolist() == [3, 4, 0, 1, 2]


@pytest.mark.parametrize("suffix", ["npy", "json", "txt"])
def test_a_permutation_file(device, suffix):
    x = numbered(2, 6, device=device)
    assert_same_bits(cuperm.Permutation.load(V2 / f"order.{suffix}")(x), x[:, ORDER])


def test_pickled_permutations(device):
    p, inverse, empty = pickle.loads((V2 / "permutation.pickle").read_bytes())
    assert (repr(p), len(empty)) == (f"Permutation({ORDER}, specialize=False)", 0)
    assert_same_bits(inverse(x := numbered(2, 6, device=device)), x[:, UNDO])


def test_every_public_name_and_a_fused_function_by_their_pickles(device):
    stored = pickle.loads((V2 / "functions.pickle").read_bytes())
    assert len(stored) == 9
    stored |= pickle.loads((V3 / "functions.pickle").read_bytes())
    assert stored.keys() == {*cuperm.__all__}
    assert stored == {name: getattr(cuperm, name) for name in stored}
    x = numbered(2, 6, device=device)
    assert_same_bits(pickle.loads((V2 / "fused.pickle").read_bytes())(x), x.T)


def test_pickled_indices(device):
    stored = (SCATTER3 / "indices.pickle").read_bytes()
    scatter, along, of_numpy, of_torch = pickle.loads(stored)
    assert (scatter, along) == (cuperm.scatter, cuperm.scatter_along_axis)
    assert repr(of_numpy) == "Indices(<int16 of shape (2, 2) on cpu>, size=3, pad_index=-1)"
    assert scatter(numbered(2, 2, device=device) + 1, of_numpy).tolist() == [3, 0, 5]
    assert_same_bits(of_torch.indices, torch.tensor([0, 9, 1]))  # which was not checked
    assert scatter(numbered(3, device=device) + 1, of_torch).tolist() == [1, 3]
    with pytest.raises(ValueError, match=r"indices\[0, 0\] is 7"):
        pickle.loads(stored.replace(b"\x02\x00\xff\xff", b"\x07\x00\xff\xff"))


@pytest.mark.filterwarnings("ignore")
def test_exported_scatters_and_their_gradients(device):
    program = torch.export.load(SCATTER3 / "program.pt2")
    assert len({n.target for n in program.graph.nodes if "cuperm" in str(n.target)}) == 11
    x, into = torch.tensor([1.0, 2, 4], device=device), torch.ones(3, device=device)
    indices, source = torch.tensor([[2, 0, 2], [1, 1, 0]], device=device)
    results = program.module()(x, indices, source, into)
    assert [y.tolist() for y in results] == [
        *([4, 0, 17], [2, 0, 1.5], [2, 0, 4]),  # the three modes of check
        *([4, 2, 16], [4, 2, 16], [4, 2, 16], [8, 2, 4]),  # the weighted takes and the dots
        *([0, 0, 0], [3, 0, 2]),  # the gated sum and the winners
    ]
    assert into.tolist() == [4, 1, 9]


@pytest.mark.filterwarnings("ignore")
def test_every_operator_that_can_be_exported_has_a_sample(device):
    programs = map(torch.export.load, V1.parent.glob("*/program.pt2"))
    targets = {str(node.target) for program in programs for node in program.graph.nodes}
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("cuperm::") and not name.startswith(PRIVATE_OPERATORS):
            assert f"{name.replace('::', '.')}.default" in targets


def test_a_pickled_fusion_of_a_scripts_function(device, monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "transposed", transposed, raising=False)
    x = numbered(2, 6, device=device)
    assert_same_bits(pickle.loads((V3 / "script.pickle").read_bytes())(x), x.T)


def test_indices_in_a_checkpoint(device):
    stored = torch.load(V3 / "checkpoint.pt", map_location=device, weights_only=True)
    assert stored["edges"].indices.device.type == device
    x = numbered(3, device=device) + 1
    assert cuperm.scatter(x, stored["edges"]).tolist() == [0, 0, 4]
    assert cuperm.take(x, stored["none"]).tolist() == []


def test_a_pickled_fx_graph_that_builds_indices(device):
    graph = pickle.loads((V3 / "graph.pickle").read_bytes())
    x, indices = torch.tensor([1.0, 2, 4], device=device), torch.tensor([2, 0, 2], device=device)
    assert graph(x, indices).tolist() == [5, 5, 2]


def test_the_json_report_of_profile_keeps_its_keys(device, tmp_path):
    scripts.profile(torch.ones(3, 4, device=device).t().contiguous, str(path := tmp_path / "new"))
    old, new = (json.loads(each.read_text()) for each in (V3 / "profile.json", path))
    assert old["version"] == new["version"] == 1
    assert old.keys() <= new.keys()
    assert old["rows"][0].keys() <= new["rows"][0].keys()
