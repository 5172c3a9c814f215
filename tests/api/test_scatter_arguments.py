"""What a scatter does with `into` and `out`, with bad arguments, and with bad indices."""

import numpy as np
import pytest
import torch

import cuperm
from tests.cpu_cuda.device import KernelError
from tests.helpers import assert_same_bits, drawn, numbered, on_each_path
from tests.scatters import FORMS, MAIN_FORMS, REDUCTIONS, Form, noise, reference, reference_along

UPDATES = [reduce for reduce in REDUCTIONS if reduce != "mean"]
REFUSED = (TypeError, ValueError)


@on_each_path
@pytest.mark.parametrize("reduce", UPDATES)
def test_into_may_have_any_layout_and_only_its_named_positions_change(device, reduce):
    values, indices = noise(9, 4, device=device), drawn(2, 9, device=device)
    for view in (
        lambda arena: arena[:6, :4],
        lambda arena: arena[1::2, 1:5],
        lambda arena: arena[2:6, :6].T,
    ):
        for function, wanted_by, given in [
            (cuperm.scatter, reference, indices),
            (cuperm.scatter_along_axis, reference_along, indices[:, None].repeat(1, 4)),
        ]:
            arena = noise(12, 8, device=device, seed=1)
            into = view(arena)
            # Adding a zero would change both of these: a signalling NaN, and -0.
            into[2].view(torch.int32).fill_(0x7F800001), into[3].fill_(-0.0)
            view(wanted := arena.clone()).copy_(
                wanted_by(values, given, 0, into=into, reduce=reduce)
            )
            assert function(values, given, 0, into=into, size=6, reduce=reduce) is into
            assert_same_bits(arena, wanted)


@pytest.mark.parametrize("device", ["cpu", "simulated"], indirect=True)
def test_a_numpy_into_may_run_backwards(device):
    into = np.ones((3, 4), "f4")
    view = into[::-1]
    assert cuperm.scatter(np.ones((2, 4), "f4"), np.array([0, 0]), 0, into=view) is view
    assert into[:, 0].tolist() == [1, 1, 3]


@on_each_path
@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_out_is_overwritten(device, reduce):
    values, indices = noise(9, 4, device=device), drawn(2, 9, device=device)
    arena = torch.full((6, 8), torch.nan, device=device)
    out = arena[:, 4:]
    assert cuperm.scatter(values, indices, 0, size=6, reduce=reduce, out=out) is out
    assert_same_bits(out, reference(values, indices, size=6, reduce=reduce))
    assert arena[:, :4].isnan().all()


@on_each_path
@pytest.mark.parametrize("keyword", ["into", "out"])
@pytest.mark.parametrize(
    ("reduce", "shared"),
    [
        *((reduce, "values") for reduce in ("sum", "max", "last")),
        *((reduce, name) for reduce in ("sum", "last") for name in ("indices", "source")),
        ("sum", "weights"),
    ],
)
def test_an_input_that_the_result_overlaps_is_read_first(device, keyword, reduce, shared):
    n = 30_000 if device == "cuda" else 60
    size, indices = n // 100 + 30, drawn(30, n, device=device)
    inputs = {"values": noise(n, 4, device=device), "indices": indices}
    if shared == "source":
        inputs["source"] = drawn(n, n, device=device).flip(0)
    if shared == "weights":
        inputs["weights"] = noise(n, device=device, seed=1)
    data = inputs[shared].view(-1).view(torch.float32)
    for start in (0, 4, len(data) - 4):
        arena = torch.cat([data, data.new_ones(4 * size)])
        inputs[shared] = arena[: len(data)].view(inputs[shared].dtype).view(inputs[shared].shape)
        result, options = arena[start:][: 4 * size].view(size, 4), {"size": size, "reduce": reduce}
        apart = {name: each.clone() for name, each in (inputs | {keyword: result}).items()}
        wanted = cuperm.scatter(axis=0, **apart, **options)
        assert_same_bits(cuperm.scatter(axis=0, **inputs, **options, **{keyword: result}), wanted)


@on_each_path
@pytest.mark.parametrize("reduce", UPDATES)
def test_into_may_be_the_values(device, reduce):
    x, indices = noise(50, 4, device=device), drawn(50, 50, device=device)
    for source in (None, indices.flip(0)):
        wanted = reference(x, indices, into=x, reduce=reduce, source=source)
        assert_same_bits(
            cuperm.scatter(x, indices, 0, into=x, reduce=reduce, source=source), wanted
        )


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype)


def assert_refused(function, device, arguments, error, message):
    """Tries the call with a fresh result, with `into` and with `out`, in each library."""
    for library in ("torch", "numpy") if device == "cpu" else ("torch",):
        for keyword in [None] if "into" in arguments else [None, "into", "out"]:
            target = torch.full((5, 4), 7, dtype=arguments["values"].dtype)
            given = arguments | ({keyword: target} if keyword else {})
            if keyword == "into" and (given.get("size") is None or given.get("reduce") == "mean"):
                continue
            tensors = {k: v.to(device) for k, v in given.items() if isinstance(v, torch.Tensor)}
            before = {name: each.clone() for name, each in tensors.items()}
            arrays = {k: v.numpy() if library == "numpy" else v for k, v in tensors.items()}
            with pytest.raises(error, match=message):
                function(**given | arrays)
            assert all(torch.equal(tensors[name], before[name]) for name in tensors)


@on_each_path
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"size": None}, REFUSED, "size"),
        ({"size": -1}, ValueError, "size"),
        ({"size": 5.0}, TypeError, "size"),
        ({"size": True}, TypeError, "size"),
        ({"axis": None}, ValueError, "axis"),
        ({"axis": 2}, np.exceptions.AxisError, "axis 2"),
        ({"axis": True}, TypeError, "axis is True"),
        ({"reduce": "prod"}, ValueError, "reduce.*prod"),
        ({"reduce": None}, REFUSED, "reduce"),
        ({"check": 1}, TypeError, "check is 1"),
        ({"pad_index": 1.0}, TypeError, "pad_index is 1.0"),
        ({"values": ones(2, 4)}, ValueError, r"values.*\(2, 4\)"),
        ({"values": ones(1, 4)}, ValueError, r"values.*\(1, 4\)"),
        ({"values": ones(3, 4, dtype=torch.bool)}, TypeError, "bool"),
        ({"values": ones(3, 4, dtype=torch.int32), "reduce": "mean"}, TypeError, "int32"),
        ({"values": ones(3, 4, dtype=torch.complex64), "reduce": "max"}, TypeError, "complex64"),
        ({"values": ones(3, 4, dtype=torch.complex64), "reduce": "min"}, TypeError, "complex64"),
        ({"indices": ones(3)}, TypeError, "indices.*integer"),
        ({"indices": ones(3, dtype=torch.bool)}, TypeError, "indices.*integer"),
        ({"indices": None}, TypeError, "NoneType"),
        *(({"indices": torch.tensor([0, 1, 5]), "reduce": reduce}, ValueError, r"indices\[2\] is 5")
          for reduce in REDUCTIONS),
        ({"indices": [0, -6, 1]}, ValueError, r"indices\[1\] is -6; .* from -5 to 4"),
        ({"indices": torch.tensor([9, 8, 0]), "pad_index": 9}, ValueError, r"indices\[1\] is 8"),
        ({"source": torch.tensor([0, 3, 1])}, ValueError, r"source\[1\] is 3; .* from -3 to 2"),
        ({"source": torch.tensor([0, 1, -4]), "reduce": "last"}, ValueError, r"source\[2\] is -4"),
        ({"source": [0, 3, 1]}, ValueError, r"source\[1\] is 3"),
        ({"source": torch.tensor([0, 1])}, ValueError, r"source.*\(2,\)"),
        ({"source": torch.tensor([0])}, ValueError, r"source.*\(1,\)"),
        ({"source": ones(3)}, TypeError, "source.*integer"),
        *(({"weights": ones(3), "reduce": reduce}, REFUSED, f"weights.*{reduce}|{reduce}.*weights")
          for reduce in ("max", "min", "last")),
        ({"weights": ones(2)}, ValueError, r"weights.*\(2,\)"),
        ({"weights": ones(3, 4)}, ValueError, r"weights.*\(3, 4\)"),
        ({"weights": ones(3, dtype=torch.float64)}, TypeError, "weights.*float64"),
        ({"weights": ones(3, dtype=torch.int32)}, TypeError, "weights.*int32"),
        ({"weights": [1.0, 1.0, 1.0]}, TypeError, "weights.*list"),
        ({"weights": ones(3), "values": ones(3, 4, dtype=torch.int32)}, TypeError, "int32"),
        ({"weights": ones(3), "values": ones(3, 4, dtype=torch.complex64)}, TypeError, "complex64"),
        ({"into": ones(6, 4)}, ValueError, "size.*into|into.*size"),
        ({"into": ones(5, 3)}, ValueError, r"into.*\(5, 3\)"),
        ({"into": ones(5, 1)}, ValueError, r"into.*\(5, 1\)"),
        ({"into": ones(5)}, ValueError, "into"),
        ({"into": ones(5, 4, dtype=torch.float64)}, TypeError, "into.*float64"),
        ({"into": [[0.0] * 4] * 5}, TypeError, "into.*list"),
        ({"into": ones(5, 4), "out": ones(5, 4)}, REFUSED, "into.*out|out.*into"),
        ({"into": ones(5, 4), "reduce": "mean"}, REFUSED, "into.*mean|mean.*into"),
        ({"into": None, "out": ones(6, 4)}, ValueError, r"out.*\(6, 4\)"),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else None,
)  # fmt: skip
def test_bad_arguments_are_named_and_nothing_is_written(device, changes, error, message):
    usual = {"values": ones(3, 4), "indices": torch.tensor([4, 0, 4]), "axis": 0, "size": 5}
    assert_refused(cuperm.scatter, device, usual | changes, error, message)


@on_each_path
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"size": None}, REFUSED, "size"),
        ({"reduce": "amax"}, ValueError, "reduce.*amax"),
        ({"indices": ones(3).long()}, ValueError, r"indices.*\(3,\)"),
        ({"indices": ones(3, 2).long()}, ValueError, r"indices.*\(3, 2\)"),
        ({"indices": ones(2, 4).long()}, ValueError, r"indices.*\(2, 4\)"),
        ({"values": ones(3, 1)}, ValueError, r"\(3, 1\)"),
        ({"indices": numbered(3, 4).long()}, ValueError, r"indices\[1, 1\] is 5"),
        ({"indices": numbered(3, 4).long(), "reduce": "last"}, ValueError, r"indices\[1, 1\] is 5"),
        ({"into": ones(5, 1)}, ValueError, r"into.*\(5, 1\)"),
        ({"weights": ones(3, 4)}, TypeError, "weights"),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else None,
)
def test_bad_arguments_along_an_axis(device, changes, error, message):
    usual = {"values": ones(3, 4), "indices": ones(3, 4).long(), "axis": 0, "size": 5}
    assert_refused(cuperm.scatter_along_axis, device, usual | changes, error, message)


@on_each_path
def test_an_into_that_cannot_be_written(device):
    values, indices = torch.ones(3, 4, device=device), drawn(5, 3, device=device)
    row, freed = torch.zeros(1, 4, device=device), torch.zeros(5, 4, device=device)
    freed.untyped_storage().resize_(0)
    for into, error, message in [
        (row.expand(5, 4), ValueError, "into.*overlaps itself"),
        (freed, ValueError, "into.*storage is too small"),
        (torch.zeros(5, 4, device="meta"), ValueError, "into.*device"),
        (np.zeros((5, 4), "f4"), TypeError, "into.*ndarray"),
    ]:
        with pytest.raises(error, match=message):
            cuperm.scatter(values, indices, 0, into=into)
    assert not row.any()


def test_a_numpy_into_that_cannot_be_written():
    read_only, row = np.zeros(5), np.zeros(1)
    read_only.flags.writeable = False
    repeated = np.lib.stride_tricks.as_strided(row, (5,), (0,))
    for into, message in [(read_only, "into.*(read-only|writ)"), (repeated, "into.*overlaps")]:
        with pytest.raises(ValueError, match=message):
            cuperm.scatter(np.ones(2), [0, 1], into=into)
    assert not (read_only.any() or row.any())


def test_a_mask_may_hide_only_the_pad():
    indices = np.ma.masked_equal([1, 7], 7)
    assert cuperm.scatter(np.ones(2), indices, size=9, pad_index=7).sum() == 1
    with pytest.raises(ValueError, match="mask"):
        cuperm.scatter(np.ones(2), indices, size=9)


@pytest.mark.parametrize("device", ["cpu", "simulated"], indirect=True)
@pytest.mark.parametrize("name", FORMS)
def test_one_wrong_index_fails_the_assertion(device, name):
    form = Form(name, check="assert")
    inputs = form.inputs()
    assert_same_bits(form(*inputs), form.reference(*inputs))
    for indices in (each for each in inputs if each.dtype == torch.int64):
        # Term 0 loses to term 1, and the other index of term 2 or 3 is the pad.
        for at, wrong in [(0, 2**32), (2, 6), (3, -7)]:
            right, indices[at] = indices[at].clone(), wrong
            with pytest.raises((KernelError, ValueError), match=f"out of range|is {wrong};"):
                form(*inputs)
            indices[at] = right


@pytest.mark.parametrize("name", MAIN_FORMS)
def test_only_a_check_waits_and_none_can_be_captured(simulated, name):
    inputs = Form(name).inputs()
    simulated.capturing = True
    for check in (False, "assert"):
        Form(name, check)(*inputs)
    assert (simulated.waits, simulated.uploads) == (0, 0)
    with pytest.raises(RuntimeError, match="check=False"):
        Form(name, check=True)(*inputs)


@pytest.mark.parametrize("row", [[0, 0, 0], 0])
def test_ragged_lists_do_not_broadcast(row):
    with pytest.raises(REFUSED, match="indices"):
        cuperm.scatter_along_axis(ones(2, 3), [[0], row], size=2)
