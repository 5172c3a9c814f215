"""Scatters under autograd, forward mode and vmap."""

import pytest
import torch
from torch import func
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import cuperm
from cuperm._backends.torch import internals
from tests.helpers import assert_same_bits, drawn, on_each_device, on_each_path
from tests.scatters import FORMS, MAIN_FORMS, Form, noise, reference

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*performance drop")
NAN = float("nan")


def of_its_floats(form, call, inputs):
    """Returns a call as a function of the inputs that get a gradient, and those inputs."""
    chosen = form.differentiable()

    def function(*floats):
        given = dict(zip(chosen, floats, strict=True))
        return call(*(given.get(n, each) for n, each in enumerate(inputs)))

    return function, tuple(inputs[n] for n in chosen)


@on_each_device
@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, torch.float64) for name in FORMS), ("sum source into", torch.complex128)],
    ids=str,
)
def test_gradcheck(device, name, dtype):
    form = Form(name)
    function, floats = of_its_floats(form, form, form.inputs(device, 7, 4, 2, dtype))
    floats = tuple(each.requires_grad_() for each in floats)
    options = {"check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradcheck(
        function, floats, check_forward_ad=True, check_batched_forward_grad=True, **options
    )
    assert torch.autograd.gradgradcheck(
        lambda *floats: function(*floats).square(), floats, check_fwd_over_rev=True, **options
    )


@on_each_path
@pytest.mark.parametrize("name", FORMS)
def test_gradients_are_those_of_the_reference(device, name):
    form = Form(name)
    inputs = form.inputs(device, count=40)
    assert_close(form.gradients(form, inputs), form.gradients(form.reference, inputs))


@on_each_path
@pytest.mark.parametrize("name", MAIN_FORMS)
def test_second_derivatives_and_tangents_are_those_of_the_reference(device, name):
    form = Form(name)

    def derivatives(call, jvp):
        function, floats = of_its_floats(form, call, form.inputs(device))
        tangents = tuple(each.flip(0) for each in floats)
        _, product = torch.autograd.functional.vhp(
            lambda *floats: function(*floats).square().sum(), floats, tangents
        )
        return *product, *jvp(function, floats, tangents)

    # The reference reads its indices on the host, which a transform may forbid.
    wanted = derivatives(form.reference, torch.autograd.functional.jvp)
    assert_close(derivatives(form, func.jvp), wanted, atol=1e-4, rtol=1e-4)


@on_each_path
@pytest.mark.parametrize("has_source", [False, True])
def test_float32_weights_of_narrow_values_get_a_float32_gradient(device, has_source):
    form = Form("sum weights source" if has_source else "sum weights")
    values, indices, target, weights, *source = form.inputs(device, width=8)
    inputs = values.bfloat16(), indices, target, weights, *source
    assert_close(form.gradients(form, inputs), form.gradients(form.reference, inputs))


@on_each_path
@pytest.mark.parametrize("axis", [1, 2])
@pytest.mark.parametrize("has_source", [False, True])
def test_the_gradient_of_a_weight_sums_over_all_other_axes(device, axis, has_source):
    indices, weights = drawn(5, 2, 3, device=device), noise(2, 3, device=device).requires_grad_()
    source = drawn(4, 3, 2, device=device).T if has_source else None
    shape = [3, 3]
    shape[axis:axis] = [4] if has_source else [2, 3]
    values = noise(*shape, device=device).requires_grad_()
    ys = [
        function(values, indices, axis, size=5, weights=weights, source=source, reduce="mean")
        for function in (cuperm.scatter, reference)
    ]
    assert_close(*(torch.autograd.grad(y, (values, weights), ys[1].detach()) for y in ys))


@on_each_path
@pytest.mark.parametrize("reduce", ["max", "min"])
@pytest.mark.parametrize("has_source", [False, True])
@pytest.mark.parametrize(
    ("terms", "own", "shares"),
    [
        ([3, 1, 3], None, [6, 0, 6]),
        ([3, 1, 3], 3, [4, 0, 4, 4]),
        ([3, 1, 3], 5, [0, 0, 0, 12]),
        ([3, 1, 3], 2, [6, 0, 6, 0]),
        ([0.0, -1, 0.0], None, [6, 0, 6]),
        ([-0.0, -1, 0.0], -0.0, [0, 0, 12, 0]),
        ([NAN, 9, -NAN], None, [6, 0, 6]),
        ([NAN, 9, 9], NAN, [6, 0, 0, 6]),
        ([-torch.inf] * 3, None, [4, 4, 4]),
    ],
    ids=str,
)
def test_tied_terms_share_the_gradient(device, reduce, has_source, terms, own, shares):
    """The last term equals the first, but is skipped. Position 0 receives nothing."""
    column = torch.tensor([*terms, terms[0], 7, 0 if own is None else own], device=device)
    leaf = (column if reduce == "max" else -column).float()[:, None].repeat(1, 4).requires_grad_()
    indices = torch.tensor([1, 1, 1, -1], device=device)
    options = {"size": 2, "reduce": reduce, "pad_index": -1}
    options |= {"source": torch.arange(4, device=device)} if has_source else {}
    options |= {} if own is None else {"into": leaf[4:].clone()}
    y = cuperm.scatter(leaf[:4], indices, 0, **options)
    (gradient,) = torch.autograd.grad(y, leaf, torch.full_like(y, 12))
    wanted = [*shares, 0, 0, 0] if own is None else [*shares[:3], 0, 12, shares[3]]
    assert gradient.T.tolist() == [wanted] * 4


@on_each_path
def test_a_count_of_ties_or_terms_is_exact_for_narrow_floats(device):
    values = torch.ones(600, 8, dtype=torch.bfloat16, device=device, requires_grad=True)
    indices = torch.zeros(600, dtype=torch.int64, device=device)
    for reduce in ("mean", "max"):
        y = cuperm.scatter(values, indices, 0, size=1, reduce=reduce)
        (gradient,) = torch.autograd.grad(y, values, torch.full_like(y, 600))
        assert (y == 1).all() and (gradient == 1).all()


@on_each_path
def test_only_the_last_term_gets_a_gradient_and_it_keeps_its_bits(device):
    values, own = (torch.ones(n, 4, device=device, requires_grad=True) for n in (4, 3))
    indices = torch.tensor([2, 0, -1, 5], device=device)
    y = cuperm.scatter(values, indices, 0, into=own.clone(), reduce="last", pad_index=5)
    gradient = torch.tensor([-0.0, NAN, 1e-45, torch.inf], device=device).repeat(3, 1)
    got = torch.autograd.grad(y, (values, own), gradient)
    wanted = [
        torch.stack([gradient[0] if k else own.new_zeros(4) for k in is_kept])
        for is_kept in ([0, 1, 1, 0], [0, 1, 0])
    ]
    assert_same_bits(got[0], wanted[0])
    if internals.is_plain(own):
        assert_same_bits(got[1], wanted[1])
    else:  # Without torch's private names the update is a `copy_`, whose backward pass adds +0.0.
        assert_same_bits(got[1], wanted[1] + 0.0)


@on_each_path
@pytest.mark.parametrize("name", ["sum weights", "mean weights source", "max", "max source"])
def test_skipped_terms_get_zeros_whatever_they_hold(device, name):
    form = Form(name)
    values, indices, target, *rest = form.inputs(device)
    values[2] = NAN
    if "source" in name:
        rest[-1].masked_fill_(rest[-1] % len(values) == 2, 0)[2] = 2
    if "weights" in name:
        rest[0][2] = NAN
    for each in form.gradients(form, (values, indices, target, *rest))[1:]:
        assert each.isfinite().all() and not each[2].any()


@on_each_path
@pytest.mark.parametrize("reduce", ["sum", "last"])
def test_into_is_an_in_place_operation(device, reduce):
    values, indices = noise(9, 4, device=device), drawn(5, 9, device=device)

    def update(into, values=values):
        return cuperm.scatter(values, indices, 0, into=into, reduce=reduce)

    leaf = torch.ones(5, 4, device=device, requires_grad=True)
    for refused in (leaf, leaf[:]):
        with pytest.raises(RuntimeError, match="leaf"):
            update(refused)
    assert (leaf == 1).all()

    loss, version = leaf.square().sum(), leaf._version
    with torch.no_grad():
        assert update(leaf) is leaf
    assert leaf._version > version and leaf.is_leaf
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()

    for given in (values, values.clone().requires_grad_()):
        base = torch.ones(7, 4, device=device)
        update(base[2:], given)
        assert base._version > 0 and base.requires_grad == given.requires_grad

    with torch.inference_mode():
        got = update(torch.zeros(5, 4, device=device))
    assert_same_bits(got, reference(values, indices, size=5, reduce=reduce))


@on_each_path
@pytest.mark.parametrize("reduce", ["sum", "max", "last"])
def test_the_base_of_a_view_is_tracked_through_two_updates(device, reduce):
    values, own = (noise(n, 4, device=device, seed=n).requires_grad_() for n in (9, 8))
    indices, base = drawn(5, 9, device=device), own * 2
    cuperm.scatter(values, indices, 0, into=base[1:6], reduce=reduce)
    middle = reference(values, indices, into=own[1:6] * 2, reduce=reduce)
    if reduce != "max":  # which, like torch's, may save its result for the backward pass
        cuperm.scatter(values[:3] * 3, indices[6:], 0, into=base[1:6], reduce=reduce)
        middle = reference(values[:3] * 3, indices[6:], into=middle, reduce=reduce)
    wanted = torch.cat([own[:1] * 2, middle, own[6:] * 2])
    assert_close(base, wanted)
    assert_close(*(torch.autograd.grad(y, (values, own), own.detach()) for y in (base, wanted)))


@on_each_path
@pytest.mark.parametrize("reduce", ["sum", "max", "last"])
def test_the_gradient_when_into_is_the_values(device, reduce):
    leaf, indices = noise(9, 4, device=device).requires_grad_(), drawn(9, 9, device=device)
    options = {"reduce": reduce, "source": indices.flip(0)}
    got = cuperm.scatter(x := leaf.clone(), indices, 0, into=x, **options)
    wanted = reference(leaf, indices, into=leaf, **options)
    assert_close(*(torch.autograd.grad(y, leaf, leaf.detach()) for y in (got, wanted)))


@on_each_path
def test_a_saved_input_that_changes_is_an_error(device):
    form = Form("sum weights source")
    for changed in (0, 1, 3, 4):
        inputs = list(form.inputs(device))
        inputs[0], inputs[3] = (inputs[n].requires_grad_().clone() for n in (0, 3))
        y = form(*inputs)
        inputs[changed].detach().zero_()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


@on_each_device
def test_out_is_refused_if_a_gradient_is_required(device):
    values, indices, out, weights = Form("sum weights").inputs(device)
    for needs in (values, weights):
        needs.requires_grad_()
        with pytest.raises(RuntimeError, match="out"):
            cuperm.scatter(values, indices, 0, size=5, weights=weights, out=out)
        needs.requires_grad_(False)


@on_each_device
@pytest.mark.parametrize("name", MAIN_FORMS)
def test_checkpointing_and_autocast_change_nothing(device, name):
    form = Form(name)
    inputs = form.inputs(device)
    with torch.autocast(device, torch.bfloat16):
        got = form.gradients(lambda *given: checkpoint(form, *given, use_reentrant=False), inputs)
    assert_close(got, form.gradients(form, inputs), atol=0, rtol=0)


def assert_maps_over(form, device, batched):
    """`into` is batched whenever anything is."""
    members = [form.inputs(device, seed=seed) for seed in range(3)]
    dims = tuple(0 if name in (*batched, "target") else None for name in form.names)
    members = [[m[n] if d == 0 else members[0][n] for n, d in enumerate(dims)] for m in members]
    stacks = [
        torch.stack([m[n] for m in members]) if d == 0 else members[0][n]
        for n, d in enumerate(dims)
    ]

    def loss(*inputs):
        return (y := form(*inputs)).square().sum(), y

    gradients, y = func.vmap(func.grad(loss, tuple(form.differentiable()), has_aux=True), dims)(
        *stacks
    )
    wanted = zip(*(form.gradients(form.reference, member) for member in members), strict=True)
    assert_close((y, *gradients), tuple(map(torch.stack, wanted)))
    assert_close(func.vmap(form, dims)(*stacks), y)


@on_each_device
@pytest.mark.parametrize("name", FORMS)
def test_vmap_over_each_input_and_its_gradient(device, name):
    form = Form(name, check=True)
    for batched in [*([each] for each in form.names), form.names]:
        assert_maps_over(form, device, batched)


@pytest.mark.usefixtures("simulated")
@pytest.mark.parametrize("name", MAIN_FORMS)
def test_vmap_in_the_simulator(name):
    form = Form(name)
    for batched in (["values"], form.names):
        assert_maps_over(form, "cpu", batched)


@on_each_path
def test_vmap_writes_a_batched_into_and_refuses_any_other(device):
    values, indices = noise(3, 9, 4, device=device), drawn(5, 9, device=device)

    def update(values, into):
        return cuperm.scatter(values, indices, 0, into=into)

    into = torch.zeros(5, 3, 4, device=device)
    with pytest.raises((RuntimeError, ValueError), match=r"vmap|batched"):
        func.vmap(update, (0, None))(values, into[:, 0])
    assert not into.any()
    func.vmap(update, (0, 1))(values, into)
    assert_same_bits(into.transpose(0, 1), reference(values, indices, 1, size=5))


@on_each_device
@pytest.mark.parametrize("reduce", ["sum", "max"])
def test_transforms_differentiate_an_update_that_overwrites_its_inputs(device, reduce):
    indices = torch.tensor([0, 1, 1, 4], device=device)

    def update(x):
        y = x.clone()
        weights = y[1:, 1] if reduce == "sum" else None
        cuperm.scatter(y[1:, 0], indices, into=y[:, 1], reduce=reduce, weights=weights)
        return y

    x = noise(5, 2, device=device)
    wanted = torch.autograd.functional.jacobian(update, x)
    for transform in (func.jacrev, func.jacfwd):
        assert_close(transform(update)(x), wanted)
    assert_close(func.vmap(func.jacrev(update))(x[None])[0], wanted)
