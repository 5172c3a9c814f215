"""The results of scatter and scatter_along_axis."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import cuperm
from cuperm import IndexMap, take, take_along_axis
from cuperm._commands.check.quick_cases import INDEX_DTYPES
from tests.helpers import (
    WILD,
    assert_same_bits,
    drawn,
    numbered,
    on_each_device,
    on_each_path,
    orders,
    with_kernels,
)
from tests.scatters import (
    FORMS,
    REDUCTIONS,
    TORCH_NAMES,
    Form,
    assert_same_numbers,
    in_both_libraries,
    noise,
    reference,
    reference_along,
)

NAN, INF = float("nan"), float("inf")
UFUNCS = {"sum": np.add, "max": np.maximum, "min": np.minimum}


def updated_by_numpy(target, indices, values, axis, reduce):
    result, at = target.cpu().numpy().copy(), (*[slice(None)] * axis, indices.cpu().numpy())
    if reduce == "last":
        result[at] = values.cpu().numpy()
    else:
        UFUNCS[reduce].at(result, at, values.cpu().numpy())
    return torch.from_numpy(result).to(target.device)


@on_each_path
@pytest.mark.parametrize("reduce", ["sum", "last"])
@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("shape", [(), (7,), (2, 3), (0,), (2, 0, 1)], ids=str)
def test_scatter_is_numpys(device, reduce, axis, shape):
    target, indices = numbered(5, 3, 7, device=device), drawn(3, *shape, device=device)
    size, front = target.shape[axis], axis % 3
    values = numbered(*target.shape[:front], *shape, *target.shape[front + 1 :], device=device) + 1
    wanted = updated_by_numpy(target * 0, indices, values, front, reduce)
    got = in_both_libraries(cuperm.scatter, values, indices, axis, size=size, reduce=reduce)
    assert_same_bits(got, wanted)
    got = cuperm.scatter(values, indices.cpu().numpy(), axis, size=size, reduce=reduce)
    assert_same_bits(got, wanted)
    wanted = updated_by_numpy(target, indices, values, front, reduce)
    got = in_both_libraries(cuperm.scatter, values, indices, axis, into=target, reduce=reduce)
    assert_same_bits(got, wanted)


@on_each_path
def test_the_defaults(device):
    values = numbered(2, 3, device=device) + 1
    assert cuperm.scatter(values[0], [2, 0, 2], size=4).tolist() == [2, 0, 4, 0]
    assert cuperm.scatter_along_axis(values, [[1, 1, 0]], size=2).tolist() == [[3, 3], [6, 9]]


def assert_dtype_is_numpys(device, dtype, reduce):
    """Integers have random bits, so sums wrap and the highest bit tells their signs apart."""
    random = np.random.default_rng(0)
    if np.dtype(dtype).kind in "iu":
        data = random.integers(256, size=(16, 4 * np.dtype(dtype).itemsize), dtype="u1").view(dtype)
    else:
        data = random.integers(-50, 50, (16, 4)).astype(dtype)
        data = data + 1j * data[::-1] if data.dtype.kind == "c" else data
    values, target = (torch.from_numpy(each).to(device) for each in np.split(data, [11]))
    indices = drawn(2, 11, device=device)
    wanted = updated_by_numpy(target, indices, values, 0, reduce)
    got = in_both_libraries(cuperm.scatter, values, indices, 0, into=target, reduce=reduce)
    assert_same_bits(got, wanted)


@on_each_device
@pytest.mark.parametrize("dtype", [*INDEX_DTYPES, "float16", "float64", "complex64", "complex128"])
def test_every_number_type(device, dtype):
    for reduce in ["sum"] if "complex" in dtype else UFUNCS:
        assert_dtype_is_numpys(device, dtype, reduce)


@pytest.mark.usefixtures("simulated")
@pytest.mark.parametrize(
    ("dtype", "reduce"),
    [("int8", "sum"), ("int16", "max"), ("uint64", "min"), ("float16", "max"), ("c16", "sum")],
)
def test_number_types_in_the_simulator(dtype, reduce):
    assert_dtype_is_numpys("cpu", dtype, reduce)


@on_each_device
@pytest.mark.parametrize("entry", INDEX_DTYPES)
def test_every_integer_type_of_indices(device, entry):
    dtype, values = getattr(torch, entry), numbered(200, 4, device=device)
    limits = torch.iinfo(dtype)
    indices = torch.tensor([0, 127, limits.max, limits.min, 5], dtype=dtype, device=device)
    source = torch.tensor(
        [limits.max, 3, 4, 5, -1 if limits.min else 2], dtype=dtype, device=device
    )
    got = in_both_libraries(
        cuperm.scatter, values, indices, 0, size=200, source=source, check=False
    )
    assert_same_bits(got, reference(values, indices, size=200, source=source))


@on_each_path
@pytest.mark.parametrize("reduce", TORCH_NAMES)
@pytest.mark.parametrize("given", [(3, 9, 4), (3, 9, 1), (1, 9, 4), (1, 9, 1)], ids=str)
def test_scatter_along_axis_is_torchs_scatter_reduce(device, reduce, given):
    values, indices = noise(3, 9, 4, device=device), drawn(6, *given, device=device)
    target, positions = noise(3, 6, 4, device=device, seed=1), indices.expand(3, 9, 4) % 6
    name = TORCH_NAMES[reduce]
    wanted = torch.zeros_like(target).scatter_reduce(1, positions, values, name, include_self=False)
    got = in_both_libraries(cuperm.scatter_along_axis, values, indices, 1, size=6, reduce=reduce)
    assert_close(got, wanted)
    if reduce != "mean":
        wanted = target.scatter_reduce(1, positions, values, name)
        assert cuperm.scatter_along_axis(values, indices, 1, into=target, reduce=reduce) is target
        assert_close(target, wanted)


@on_each_path
@pytest.mark.parametrize("name", FORMS)
def test_each_form_follows_the_reference(device, name):
    form = Form(name, check=True)
    inputs = form.inputs(device, count=40)
    before = [each.clone() for each in inputs]
    assert_same_bits(form(*inputs), form.reference(*inputs))
    assert all(map(torch.equal, inputs, before))


@pytest.mark.parametrize("name", [name for name in FORMS if "into" not in name])
def test_each_form_on_numpy_arrays(name):
    form = Form(name, check=True)
    inputs = form.inputs(count=40)
    got = form(*(each.numpy() for each in inputs))
    assert_same_bits(torch.from_numpy(got), form.reference(*inputs))


@on_each_path
@pytest.mark.parametrize("reduce", ["mean", "max", "last"])
@pytest.mark.parametrize("axis", [0, 1])
def test_sources_and_weights_have_the_shape_of_the_indices(device, reduce, axis):
    values, indices = noise(6, 4, device=device), drawn(5, 3, 4, device=device).T
    options = {"size": 5, "reduce": reduce}
    if reduce == "mean":
        options["weights"] = noise(4, 6, device=device)[:, ::2]
    source = drawn(4, 1, 3, device=device).expand(4, 3)
    got = in_both_libraries(cuperm.scatter, values, indices, axis, source=source, **options)
    assert_same_bits(got, reference(values, indices, axis, source=source, **options))
    assert_same_bits(got, cuperm.scatter(take(values, source, axis), indices, axis, **options))
    assert_same_bits(got, cuperm.scatter(values, indices, axis, source=source.tolist(), **options))


@on_each_path
def test_each_is_the_adjoint_of_its_take(device):
    x, y = noise(5, 4, device=device).mul(9).round(), noise(30, 4, device=device).mul(9).round()
    for gather, scatter, indices in [
        (take, cuperm.scatter, drawn(7, 30, device=device)),
        (take_along_axis, cuperm.scatter_along_axis, drawn(7, 30, 4, device=device)),
    ]:
        options = {"pad_index": 2, "check": False}
        left = (gather(x, indices, 0, **options) * y).sum()
        assert left == (x * scatter(y, indices, 0, size=5, **options)).sum() != 0


@on_each_path
@pytest.mark.parametrize(("dtype", "width"), [(torch.bfloat16, 8), (torch.float32, 1)], ids=str)
def test_a_sum_has_the_bits_of_a_takes_gradient_and_of_a_maps_adjoint(device, dtype, width):
    indices = drawn(50, 3000, device=device) * (drawn(2, 3000, device=device).flip(0) > 0)
    values = noise(3000, width, device=device, dtype=dtype)
    x = values.new_zeros(50, width).requires_grad_()
    got = cuperm.scatter(values, indices, 0, size=50)
    assert_same_bits(got, IndexMap(indices, 50).adjoint(values, 0))
    assert_same_bits(got, torch.autograd.grad(take(x, indices, 0), x, values)[0])
    assert_same_bits(got, cuperm.scatter_along_axis(values, indices[:, None], 0, size=50))


COUNTS = [0, 1, 31, 32, 33, 64, 65, 1024, 1025, 1100]  # at the edges of chunks, on each level


def skewed_inputs(form, device, width, dtype, is_sorted):
    """Gives the positions those counts of terms, and mixes in skipped terms that are NaN."""
    count, size = sum(COUNTS) + 300, len(COUNTS)
    arrays = dict(zip(form.names, form.inputs("cpu", count, size, width, dtype), strict=True))
    indices = torch.arange(size + 1).repeat_interleave(torch.tensor([*COUNTS, 300]))
    indices = indices if is_sorted else indices[orders(count)]
    is_skipped, is_odd = indices == size, torch.arange(count) % 2 == 1
    if "source" in arrays:  # Half of them name a position, and are skipped for their source.
        arrays["source"] = arrays["source"].remainder(size).masked_fill(is_skipped, size)
        arrays["values"][size] = NAN
        arrays["source"][is_skipped & is_odd], indices[is_skipped & is_odd] = -1, size - 1
    else:
        arrays["values"][is_skipped] = NAN
        indices[is_skipped & is_odd] = -1
    if "weights" in arrays:
        arrays["weights"][is_skipped] = NAN
    return [each.to(device) for each in (arrays | {"indices": indices}).values()]


@with_kernels
@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize(
    ("name", "width", "dtype"),
    [
        ("sum", 1, torch.float32),
        ("sum", 4, torch.float32),
        ("sum weights", 4, torch.float32),
        ("sum weights source into", 4, torch.float32),
        ("mean weights source Indices", 4, torch.float32),
        ("max source into", 4, torch.float32),
        ("last", 4, torch.float32),
        ("sum weights into", 8, torch.bfloat16),
        ("mean", 8, torch.bfloat16),
    ],
    ids=str,
)
def test_long_segments_follow_the_rule_for_sums(device, name, width, dtype, is_sorted):
    form = Form(name)
    inputs = skewed_inputs(form, device, width, dtype, is_sorted)
    assert_same_bits(form(*inputs), wanted := form.reference(*inputs))
    assert wanted.isfinite().all()


def test_without_kernels_the_terms_are_added_in_one_sequence():
    values, indices, _ = skewed_inputs(Form("sum"), "cpu", 4, torch.float32, is_sorted=False)
    options = {"size": len(COUNTS), "pad_index": -1}
    got = in_both_libraries(cuperm.scatter, values, indices, 0, check=False, **options)
    assert_same_bits(got, reference(values, indices, chunk=2**31, **options))
    assert not torch.equal(got, reference(values, indices, **options))


@with_kernels
@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "last"])
@pytest.mark.parametrize(("count", "size"), [(30, 40), (150, 3), (1400, 1)])
def test_many_rows_with_their_own_indices_follow_the_rule(device, reduce, count, size):
    values, indices = noise(4, count, device=device), drawn(size, 4, count, device=device)
    values[:, ::7], indices[:, ::7] = NAN, size
    options, copies = (
        {"size": size, "reduce": reduce},
        (1600 // count * (200 if device == "cuda" else 1), 1),
    )
    many = values.repeat(copies), indices.repeat(copies)
    wanted = reference_along(values, indices, **options).repeat(copies)
    assert_same_bits(cuperm.scatter_along_axis(*many, check=False, **options), wanted)
    if reduce != "mean":
        into = noise(4, size, device=device, seed=1)
        wanted = reference_along(values, indices, into=into, **options).repeat(copies)
        got = cuperm.scatter_along_axis(*many, into=into.repeat(copies), check=False, **options)
        assert_same_bits(got, wanted)


@on_each_path
def test_sixteen_bit_floats_are_rounded_once(device):
    def column(*numbers):
        return torch.tensor(numbers, dtype=torch.bfloat16, device=device)[:, None].repeat(1, 8)

    indices = torch.zeros(3, dtype=torch.int64, device=device)
    for values, options, wanted in [
        (column(256, 1, 1), {}, 258),
        (column(256, 1, 0), {"into": column(1)}, 258),
        (column(256, 1, 4), {"reduce": "mean"}, 87),
        (column(1, -1, 0), {"weights": torch.tensor([1 + 2**-20, 1, 1], device=device)}, 2**-20),
    ]:
        assert_same_bits(cuperm.scatter(values, indices, 0, size=1, **options), column(wanted))


@on_each_path
def test_products_are_not_fused_and_into_is_added_last(device):
    indices, near_one = torch.zeros(2, dtype=torch.int64, device=device), 1 + 2**-12
    weights = torch.tensor([-1, near_one], device=device)
    values = torch.tensor([[1 + 2**-11] * 4, [near_one] * 4], device=device)
    assert not in_both_libraries(cuperm.scatter, values, indices, 0, size=1, weights=weights).any()
    values, into = torch.ones(2, 4, device=device), torch.full((1, 4), 2.0**24, device=device)
    assert (in_both_libraries(cuperm.scatter, values, indices, 0, into=into) == 2**24 + 2).all()


TINY = 2.0**-149
# Two terms, and then their sum, maximum and minimum
SPECIAL = [
    (NAN, 1, NAN, NAN, NAN),
    (-NAN, INF, NAN, NAN, NAN),
    (-NAN, -INF, NAN, NAN, NAN),
    (INF, -INF, NAN, INF, -INF),
    (-INF, -INF, -INF, -INF, -INF),
    (INF, INF, INF, INF, INF),
    (0.0, -0.0, 0.0, 0.0, -0.0),
    (-0.0, -0.0, 0.0, -0.0, -0.0),
    (TINY, 2 * TINY, 3 * TINY, 2 * TINY, TINY),
    (-TINY, -0.0, -TINY, -0.0, -TINY),
    (-3, -2, -5, -2, -3),
    (3, 2, 5, 3, 2),
]


@on_each_path
@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("reduce", UFUNCS)
def test_nans_infinities_zeros_and_denormals(device, reduce):
    table = torch.tensor(SPECIAL, device=device).T.contiguous()
    wanted = table[2 + list(UFUNCS).index(reduce)][None]
    indices = torch.zeros(2, dtype=torch.int64, device=device)
    for terms in (table[:2], table[:2].flip(0)):
        got = in_both_libraries(cuperm.scatter, terms, indices, 0, size=1, reduce=reduce)
        assert_same_numbers(got, wanted)
        into = terms[1:].clone()
        in_both_libraries(cuperm.scatter, terms[:1], indices[:1], 0, into=into, reduce=reduce)
        assert_same_numbers(into, wanted)
        rows = terms.T.repeat(20, 1)
        got = cuperm.scatter_along_axis(rows, torch.zeros_like(rows).long(), size=1, reduce=reduce)
        assert_same_numbers(got, wanted.T.repeat(20, 1))


@on_each_path
@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("check", [False, True, "assert"])
def test_the_pad_is_skipped_even_if_its_term_is_a_nan(device, reduce, check):
    values = torch.tensor([NAN, -2, INF, -4], device=device)[:, None].repeat(1, 4)
    wanted = {"sum": -6, "mean": -3, "max": -2, "min": -4, "last": -4}[reduce]
    for pad in (-1, 0, 2**40):
        indices = torch.tensor([pad, 2, pad, 2], device=device)
        got = cuperm.scatter(values, indices, 0, size=3, reduce=reduce, pad_index=pad, check=check)
        assert_same_bits(got, values.new_tensor([[0] * 4, [0] * 4, [wanted] * 4]))


@on_each_path
@pytest.mark.parametrize("name", FORMS)
def test_unchecked_indices_out_of_range_are_skipped(device, name):
    form = Form(name)
    inputs = form.inputs(device, count=40)
    for start, indices in enumerate(each for each in inputs if each.dtype == torch.int64):
        length = len(inputs[0] if start else inputs[2])
        wild = torch.tensor([*WILD, length, -length - 1], device=device)
        indices.view(-1)[start::3][: len(wild)] = wild
    assert_same_bits(form(*inputs), form.reference(*inputs))


@on_each_path
@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_an_empty_axis_has_no_index_in_range(device, reduce):
    values, indices = torch.ones(3, 4, device=device), drawn(2, 3, device=device)
    options = {"reduce": reduce, "check": False}
    assert cuperm.scatter(values, indices, 0, size=0, **options).shape == (0, 4)
    got = cuperm.scatter(values[:0], indices, 0, size=2, source=indices, **options)
    assert_same_bits(got, values.new_zeros(2, 4))
    assert_same_bits(cuperm.scatter(values[:0], indices[:0], 0, size=2, reduce=reduce), got)
    with pytest.raises(ValueError, match=r"indices\[0\] is"):
        cuperm.scatter(values, indices, 0, size=0, reduce=reduce)
    with pytest.raises(ValueError, match=r"source\[0\] is"):
        cuperm.scatter(values[:0], indices, 0, size=2, source=indices, reduce=reduce)


def test_last_takes_any_plain_dtype():
    for values in (np.array([b"ab", b"cd", b"ef"]), np.arange(3).astype("M8[s]"), np.arange(3) > 0):
        wanted = np.zeros(3, values.dtype)
        wanted[[2, 0, 2]] = values
        got = cuperm.scatter(values, [2, 0, 2], size=3, reduce="last")
        assert (got.dtype, got.tobytes()) == (wanted.dtype, wanted.tobytes())


@on_each_path
@pytest.mark.parametrize("reduce", ["sum", "max", "last"])
@pytest.mark.parametrize("axis", [0, -1])
def test_one_index_serves_a_whole_row(device, reduce, axis):
    values = noise(40, 3, device=device).movedim(0, axis).contiguous().requires_grad_()
    indices = torch.tensor([[2, 0, -1]], device=device).movedim(0, axis)
    options = {"size": 4, "reduce": reduce}
    wanted = cuperm.scatter_along_axis(values, indices.expand_as(values).clone(), axis, **options)
    for given in (indices, indices.tolist(), indices.cpu().numpy()):
        y = cuperm.scatter_along_axis(values, given, axis, **options)
        assert_same_bits(y, wanted)
        gradients = [torch.autograd.grad(a, values, y, retain_graph=True)[0] for a in (y, wanted)]
        assert_same_bits(*gradients)
        nothing = cuperm.scatter_along_axis(values.narrow(axis, 0, 0), given, axis, **options)
        assert_same_bits(nothing, torch.zeros_like(y))
    in_both_libraries(cuperm.scatter_along_axis, values.detach(), indices, axis, **options)
