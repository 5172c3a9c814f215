"""transpose, copy and add, through the public functions."""

from itertools import permutations

import numpy as np
import pytest
import torch
from torch import func
from torch.testing import assert_close

from cuperm import add, copy, transpose
from tests.helpers import DEVICES, assert_same_bits, numbered, on_each_device


@on_each_device
@pytest.mark.parametrize("shape", [(), (7,), (5, 1), (3, 0, 2), (4, 1, 6), (2, 3, 4, 5)])
def test_every_order_of_a_small_array(device, shape):
    x = numbered(*shape, device=device)
    for axes in permutations(range(len(shape))):
        y = transpose(x, [axis - len(shape) for axis in axes])
        assert y.is_contiguous()
        assert_same_bits(y, x.permute(axes))
        assert_same_bits(copy(x.permute(axes)), y)
    assert transpose(x).shape == shape[::-1]


@on_each_device
def test_a_copy_is_fresh_or_takes_the_layout_of_out(device):
    x = numbered(8, 24, 30, 30, device=device)
    assert copy(x).data_ptr() != x.data_ptr()
    out = torch.zeros_like(x, memory_format=torch.channels_last)
    assert copy(x, out=out) is out
    assert_same_bits(out, x)
    assert_same_bits(copy(out, out=out), x)
    assert_same_bits(copy(x[:1, :, :1].expand_as(x)), x[:1, :, :1].expand_as(x))


@on_each_device
@pytest.mark.parametrize("n", [5, 500])
def test_out_over_an_input(device, n):
    start = numbered(n, n, device=device)
    x = start.clone()
    assert_same_bits(transpose(x, out=x), start.T)
    assert_same_bits(copy(x.T, out=x), start)
    assert_same_bits(add(x, x.T, out=x), start + start.T)
    assert_same_bits(add(start.T, x, out=x), start.T + (start + start.T))
    assert_same_bits(add(x.copy_(start), x, out=x), start + start)


@on_each_device
@pytest.mark.parametrize("n", [31, 704])
@pytest.mark.parametrize(
    "name",
    ["float16", "bfloat16", "float32", "float64", "int8", "uint8", "int16", "int32", "int64"],
)
def test_a_sum_equals_torchs_on_any_bits(device, n, name):
    dtype, generator = getattr(torch, name), torch.Generator(device).manual_seed(0)
    data = torch.randint(256, (2, n, n, dtype.itemsize), device=device, generator=generator).byte()
    data[:, ::2, ::2, -1] &= 0x80  # denormals, or nearly
    data[:, ::2, ::2, -2:] &= 0x8F
    a, b = data.view(2, n, -1).view(dtype)
    for left, right in [(a, b.T), (a.T, b), (a.T, b.T), (a, b), (a, b[:1].expand(n, n))]:
        got, wanted = add(left, right), left + right
        assert got.is_contiguous()
        assert torch.equal(got.isnan(), wanted.isnan())
        assert_same_bits(got[~got.isnan()], wanted[~wanted.isnan()])


@on_each_device
def test_wide_unsigned_sums_wrap(device):
    a = torch.tensor([2**32 - 1, 5], dtype=torch.uint32, device=device)
    assert add(a, a).tolist() == [2**32 - 2, 10]


def test_numpy_arrays():
    x = np.arange(24, dtype="f4").reshape(2, 3, 4)[::-1]
    for y, wanted in [(transpose(x), x.T), (copy(x.T), x.T), (add(x.T, x.T), 2 * x.T)]:
        assert y.flags.c_contiguous
        assert np.array_equal(y, wanted)
    assert isinstance(add(np.ones(()), np.ones(())), np.ndarray)
    assert transpose(np.zeros((2, *[1] * 62, 3))).shape == (3, *[1] * 62, 2)


@pytest.mark.parametrize("library", ["numpy", *DEVICES])
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, out: transpose(x, (0,), out=out), ValueError, "x has 2 axes"),
        (lambda x, out: transpose(x, (0, 0)), ValueError, "1 is missing"),
        (lambda x, out: transpose(x, (0, 2)), np.exceptions.AxisError, "axis 2"),
        (lambda x, out: transpose(x, (1.0, 0)), TypeError, "1.0"),
        (lambda x, out: transpose(x, 1), TypeError, "axes is 1"),
        (lambda x, out: transpose(x, out=out), ValueError, r"must have \(3, 2\)"),
        (lambda x, out: copy([1]), TypeError, "list"),
        (lambda x, out: add(x, 1, out=out), TypeError, "b is of type int"),
        (lambda x, out: add(x, x[0], out=out), ValueError, r"b has shape \(3,\)"),
        (lambda x, out: add(x, x > 0, out=out), TypeError, "b has dtype"),
        (lambda x, out: add(x > 0, x > 0), TypeError, "add takes"),
        (lambda x, out: add(x, x, out=out.T), ValueError, "out has shape"),
    ],
)
def test_bad_calls_write_nothing(library, call, error, message):
    x, out = np.ones((2, 3)), np.zeros((2, 3))
    if library != "numpy":
        x, out = torch.tensor(x, device=library), torch.tensor(out, device=library)
    transpose(x, (1, 0))
    with pytest.raises(error, match=message):
        call(x, out)
    assert not out.any()


class Moves(torch.nn.Module):
    def forward(self, x):
        return add(transpose(x * x, (-1, 0, 1)), copy(x).permute(2, 0, 1))


def moves_reference(x):
    return (x * x + x).permute(2, 0, 1)


@on_each_device
@pytest.mark.filterwarnings("ignore")
def test_derivatives(device):
    x = torch.randn(2, 3, 4, dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradcheck(Moves(), x, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(Moves(), x, check_fwd_over_rev=True)
    assert torch.autograd.gradcheck(lambda b: add(torch.ones_like(b), b), x, check_forward_ad=True)
    for transform in (func.jacrev, func.jacfwd, func.hessian):
        assert_close(transform(Moves())(x), transform(moves_reference)(x))
    assert_close(func.vmap(lambda a: add(a, x[:, 0]), in_dims=1)(x), (x + x[:, :1]).movedim(1, 0))
    for call in (copy, transpose, lambda x, out: add(x.detach(), x, out=out)):
        with pytest.raises(RuntimeError, match="requires grad"):
            call(x[0, 0], out=torch.empty_like(x[0, 0]))


@on_each_device
@pytest.mark.filterwarnings("ignore")
def test_operators_compile_and_export(device):
    torch.compiler.reset()
    x = torch.randn(2, 3, 4, device=device, requires_grad=True)
    torch.library.opcheck(torch.ops.cuperm.transpose.default, (x, [1, 2, 0]))
    torch.library.opcheck(torch.ops.cuperm.add.default, (x, x.detach().flip(0)))
    compiled = torch.compile(Moves(), fullgraph=True, dynamic=True, backend="aot_eager")
    batch = {"x": {0: torch.export.Dim("batch")}}
    exported = torch.export.export(Moves(), (x,), dynamic_shapes=batch).module()
    x = torch.randn(5, 3, 4, device=device, requires_grad=True)
    for model in (compiled, exported):
        assert_close(model(x), moves_reference(x))
        assert_close(torch.autograd.grad(model(x).sum(), x)[0], 2 * x + 1)
    reverse = torch.compile(transpose, fullgraph=True, backend="aot_eager")
    assert_close(reverse(x), x.permute(2, 1, 0))


@pytest.mark.filterwarnings("ignore")
def test_onnx_gets_its_own_operators():
    pytest.importorskip("onnxscript")
    program = torch.onnx.export(Moves().eval(), (numbered(2, 3, 4),), dynamo=True)
    assert {node.op_type for node in program.model.graph} == {"Mul", "Transpose", "Add"}
