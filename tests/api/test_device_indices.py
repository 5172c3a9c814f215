"""permute, take and take_along_axis, whose indices come with the call."""

from functools import partial

import numpy as np
import pytest
import torch

from cuperm import IndexMap, Permutation, permute, take, take_along_axis
from cuperm._commands.cases import DeviceIndexCase
from cuperm._commands.check.quick_cases import INDEX_DTYPES
from cuperm._planning.builders import build_program
from cuperm.nn import Permute
from tests.gpus import H100
from tests.helpers import (
    WILD,
    assert_same_bits,
    drawn,
    numbered,
    on_each_device,
    on_each_path,
    orders,
    scaled,
)


def both_libraries(function, device, x, indices, *rest, **options):
    """The result as a tensor, once CuPy's or NumPy's has been found equal."""
    xp = pytest.importorskip("cupy") if device == "cuda" else np
    y = function(x, indices, *rest, **options)
    other = function(xp.from_dlpack(x), xp.from_dlpack(indices), *rest, **options)
    assert isinstance(other, xp.ndarray)
    assert y.is_contiguous()
    assert other.flags.c_contiguous
    assert_same_bits(torch.from_dlpack(other), y)
    return y


@on_each_path
@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("shape", [(), (7,), (2, 3), (0,), (2, 0, 1)], ids=str)
def test_take_is_numpys(device, shape, axis):
    x = numbered(4, 5, 6, device=device).transpose(0, 2)
    indices = drawn(4, *shape, device=device)
    wanted = torch.tensor(np.take(x.cpu().numpy(), indices.cpu().numpy(), axis), device=device)
    assert_same_bits(both_libraries(take, device, x, indices, axis), wanted)
    assert_same_bits(take(x, indices.cpu().numpy(), axis), wanted)


@on_each_path
@pytest.mark.parametrize(
    ("shape", "given"),
    [
        ((3, 5, 4), (3, 7, 4)),
        ((3, 5, 4), (3, 2, 1)),
        ((1, 5, 4), (3, 2, 1)),
        ((3, 5, 1), (1, 2, 4)),
        ((1, 5, 1), (0, 2, 4)),
    ],
    ids=str,
)
def test_take_along_axis_is_numpys_and_its_gradient_sums(device, shape, given):
    x, indices = numbered(*shape, device=device), drawn(5, *given, device=device)
    wanted = np.take_along_axis(x.cpu().numpy(), indices.cpu().numpy(), 1)
    got = both_libraries(take_along_axis, device, x, indices, 1)
    assert_same_bits(got, torch.tensor(wanted, device=device))
    x.requires_grad_()
    ys = take_along_axis(x, indices, 1), x.take_along_dim(indices % 5, 1)
    assert_same_bits(*(torch.autograd.grad(y, x, got)[0] for y in ys))


@on_each_path
@pytest.mark.parametrize("given", [(3, 5, 4), (3, 5, 1), (1, 5, 4), (1, 5, 1)], ids=str)
def test_an_order_for_each_row_and_its_inverse(device, given):
    x, perm = numbered(3, 5, 4, device=device), orders(*given, axis=1, device=device)
    y = both_libraries(permute, device, x, perm - 5, 1)
    assert_same_bits(y, x.take_along_dim(perm, 1))
    assert_same_bits(both_libraries(permute, device, y, perm - 5, 1, inverse=True), x)
    assert permute(y, perm.tolist(), 1, inverse=True, out=y) is y
    assert_same_bits(y, x)


@on_each_path
def test_an_order_from_the_host_in_any_form(device):
    order = [2, 0, 1]
    forms = [np.array(order, dtype) for dtype in (np.ulonglong, np.longlong, ">i2")]
    for perm in (*forms, list(torch.tensor(order)[:, None]), [np.array(order)] * 2):
        assert permute(numbered(2, 3, device=device), perm).tolist() == [order, [5, 3, 4]]
    with pytest.raises(ValueError, match=r"perm\[1, :\] holds 1 to 3"):
        permute(numbered(2, 3, device=device), [order, [1, 2, 3]])
    with pytest.raises(ValueError, match="already used"):
        permute(numbered(3, device="meta"), torch.tensor([0, 0, 0], device=device))


def test_inverse_undoes_a_permutation_object():
    assert permute(np.array([30, 10, 20]), Permutation([2, 0, 1]), inverse=True).tolist() == [
        10,
        20,
        30,
    ]


@on_each_path
@pytest.mark.parametrize("entry", INDEX_DTYPES)
def test_every_integer_type(device, entry):
    x, dtype = numbered(200, device=device) + 1, getattr(torch, entry)
    limits = torch.iinfo(dtype)
    values = [0, 127, limits.max, limits.min, -1 if limits.min else 2]
    indices = torch.tensor(values, dtype=dtype, device=device)
    wanted = [value % 200 + 1 if -200 <= value < 200 else 0 for value in values]
    assert both_libraries(take, device, x, indices, check=False).tolist() == wanted
    if 0 in wanted:  # the pad is a number, and no pattern of bits
        with pytest.raises(ValueError, match=rf"indices\[2\] is {limits.max}"):
            take(x, indices, pad_index=-1)


@on_each_path
@pytest.mark.parametrize("check", [False, True])
@pytest.mark.parametrize("pad", [-1, 0, 3, 2**40])
def test_the_pad_gives_zero_and_gets_no_gradient(device, pad, check):
    x = torch.tensor([-1.0, float("nan"), 3], device=device, requires_grad=True)
    y = take(x, torch.tensor([2, pad, -3, 2, pad], device=device), pad_index=pad, check=check)
    assert_same_bits(y, x.new_tensor([3, 0, -1, 3, 0]))
    gradient = x.new_tensor([1, float("inf"), 2, 4, float("nan")])
    assert torch.autograd.grad(y, x, gradient)[0].tolist() == [2, 0, 5]


@on_each_path
@pytest.mark.parametrize("shape", [(2, 6), (900, 600), (4, 6, 64), (2, 0)], ids=str)
def test_unchecked_indices_out_of_range_act_as_the_pad(device, shape):
    shape, size = scaled(device, *shape[:1]) + shape[1:], shape[1]
    x = torch.ones(shape, device=device, requires_grad=True)
    indices = torch.tensor([*WILD, size, -size - 1] * 70, device=device)
    own = indices.view(1, -1, *[1] * (x.ndim - 2)).repeat(shape[0], 1, *[1] * (x.ndim - 2))
    for y in (take(x, indices, 1, check=False), take_along_axis(x, own, 1, check=False)):
        assert_same_bits(y, torch.zeros_like(y))
        assert_same_bits(torch.autograd.grad(y, x, y + 1)[0], torch.zeros_like(x))


@on_each_path
@pytest.mark.parametrize(
    ("function", "indices", "error", "message"),
    [
        (take, [[0, 1], [3, 4]], ValueError, r"indices\[1, 0\] is 3; .* from -3 to 2"),
        (take, -4, ValueError, "indices is -4"),
        (take, [1.0], TypeError, "integer"),
        (take, [True], TypeError, "integer"),
        (partial(take, pad_index=9), [9, 8], ValueError, r"indices\[1\] is 8.*pad_index 9"),
        (take_along_axis, [0, 1], ValueError, r"shape \(2,\).*2 dimensions"),
        (take_along_axis, [[0]] * 3, ValueError, "do not broadcast on axis 0"),
        (take_along_axis, [[0], [7]], ValueError, r"indices\[1, 0\] is 7"),
        (take_along_axis, [[False], [True]], TypeError, "integer"),
        (permute, [[0, 1, 2], [1, 0, -2]], ValueError, r"\[1, 2\] is -2, .* at perm\[1, 0\]"),
        (permute, [[0, 1, 2], [0, 3, 1]], ValueError, r"perm\[1, 1\] is 3"),
        (permute, [[0, 1, 2]] * 3, ValueError, "does not broadcast"),
        (permute, [[[0, 1, 2]]], ValueError, "one dimension"),
        (permute, [[0, 1], [1, 0]], ValueError, "has 2 indices"),
        (permute, 0, ValueError, "one dimension"),
    ],
)  # fmt: skip
def test_bad_indices_are_named_and_out_is_untouched(device, function, indices, error, message):
    x, given = numbered(2, 3, device=device), torch.tensor(indices, device=device)
    is_take = getattr(function, "func", function) is take
    shape = (2, *given.shape) if is_take else given.shape if given.ndim == 2 else (2, 3)
    for each in (indices, given, given.cpu().numpy()):
        for out in (None, torch.full(shape, 7.0, device=device)):
            with pytest.raises(error, match=message):
                function(x, each, 1, out=out)
        assert (out == 7).all()
    assert take(x, torch.tensor([2], device=device), 1).tolist() == [[2], [5]]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"axis": None}, ValueError, "needs an axis"),
        ({"axis": True}, TypeError, "axis is True"),
        ({"axis": 2}, IndexError, "axis 2"),
        ({"check": 1}, TypeError, "check is 1"),
        ({"pad_index": 1.0}, TypeError, "pad_index is 1.0"),
        ({"pad_index": 2**63}, ValueError, "int64"),
        ({"indices": [[0, 1], [0]]}, ValueError, "rows of shapes"),
        ({"indices": [0, 2**70]}, ValueError, str(2**70)),
        ({"indices": None}, TypeError, "NoneType"),
    ],
    ids=str,
)
def test_bad_arguments(options, error, message):
    for x in (np.ones((2, 3)), torch.ones(2, 3)):
        assert take(x, [0, 2**70], 1, pad_index=1, check=False).tolist() == [[1, 0]] * 2
        with pytest.raises(error, match=message):
            take(x, **{"indices": [0], "axis": 1} | options)


@on_each_path
def test_high_rank(device):
    x = numbered(*[2] * 11, device=device).permute(*range(10, -1, -1)).requires_grad_()
    indices = drawn(2, *[2, 1] * 5, 3, device=device).transpose(0, 2)
    got, wanted = take_along_axis(x, indices), x.take_along_dim(indices % 2, -1)
    assert_same_bits(got, wanted)
    assert_same_bits(*(torch.autograd.grad(y, x, wanted.detach())[0] for y in (got, wanted)))


@on_each_path
def test_out_may_be_the_indices_or_the_input(device):
    x, indices = (
        numbered(2000, device=device, dtype=torch.int64) * 3,
        drawn(2000, 2000, device=device),
    )
    wanted, given = x[indices], indices.clone()
    assert_same_bits(take(x, given, out=given), wanted)
    assert_same_bits(take(x, indices, out=x), wanted)


@on_each_path
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.complex64], ids=str)
@pytest.mark.parametrize("width", [1, 80])
def test_the_gradient_has_the_bits_of_a_maps_adjoint(device, dtype, width):
    indices = drawn(50, 3000, device=device) * (drawn(2, 3000, device=device) > 0)
    x = torch.zeros(50, width, dtype=dtype, device=device, requires_grad=True)
    gradient = torch.randn(3000, width, dtype=dtype, device=device)
    (got,) = torch.autograd.grad(take(x, indices.view(30, 100), 0), x, gradient.view(30, 100, -1))
    assert_same_bits(got, IndexMap(indices, 50).adjoint(gradient, 0))


@on_each_path
@pytest.mark.parametrize("check", [False, True])
def test_indices_that_change_between_the_passes(device, check):
    x = numbered(2, 6, device=device).requires_grad_()
    for perm in (
        orders(6, device=device),
        orders(6, device=device).repeat_interleave(2).char()[::2],
    ):
        y = permute(x, perm, check=check)
        perm.copy_(perm.flip(0))
        assert_same_bits(torch.autograd.grad(y, x, y.detach())[0], x)
    for function in (permute, take_along_axis):
        y = function(x, perm := orders(2, 6, device=device), check=check)
        perm.copy_(perm.flip(1))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


def test_only_a_check_waits_and_none_can_be_captured(simulated):
    x, perm = numbered(4, 6), orders(4, 6)
    for function in (permute, take, take_along_axis):
        simulated.capturing, simulated.waits = True, 0
        function(x, perm, 1, check=False)
        with pytest.raises(RuntimeError, match="check=False"):
            function(x, perm, 1)
        simulated.capturing = False
        function(x, perm, 1)
        assert (simulated.waits, simulated.uploads) == (1, 0)


def test_a_verdict_that_is_not_this_calls_is_no_error(simulated, monkeypatch):
    monkeypatch.setattr(type(simulated.error_flag()), "is_set", lambda _: True)
    x, perm = numbered(4, 6), orders(4, 6)
    assert_same_bits(permute(x, perm, out=torch.empty_like(x)), x.gather(1, perm))


@pytest.mark.parametrize("adjoint", [False, True])
def test_expanded_indices_cost_what_their_storage_does(adjoint):
    how = {"check": not adjoint, "adjoint": adjoint}
    stored = DeviceIndexCase((64, 196, 768), "float32", 1, "take_along_axis", (1, 49, 1), **how)
    x, indices, y = (each.layout for each in (*stored.arena.inputs, stored.arena.y))
    task = stored.op().lower({"x": "float32", "indices": "int64"}, x, indices, y)
    narrow = task.indices if adjoint else task.lookup.device_indices
    wide = narrow._replace(layout=narrow.layout.broadcast((64, 49, 768)))
    if adjoint:
        task = task._replace(indices=wide)
    else:
        task = task._replace(lookup=task.lookup._replace(device_indices=wide))
    assert build_program(task, H100) == stored.program(H100)


@pytest.mark.parametrize(("shape", "axis"), [((4096, 256), 0), ((8, 512), 1), ((3000, 512), 1)])
def test_a_thousand_counts_of_indices_need_a_handful_of_kernels(shape, axis):
    for adjoint, most in ((False, 12), (True, 16)):
        take_case = partial(DeviceIndexCase, shape, "float32", axis, "take", adjoint=adjoint)
        cases = (take_case((n,)) for n in range(3, 13_000, 13))
        assert len({kernel for case in cases for kernel in case.kernels(H100)}) <= most


@on_each_device
def test_a_module_that_is_not_persistent(device):
    layer = Permute([2, 0, 1], persistent=False).to(device)
    assert not layer.state_dict()
    assert layer.load_state_dict({"indices": torch.zeros(3)}, strict=False).unexpected_keys == [
        "indices"
    ]
    assert layer(numbered(3, device=device)).tolist() == [2, 0, 1]
    with pytest.raises(TypeError, match="persistent is 0"):
        Permute([0], persistent=0)
