"""Derivatives of every kind equal those of torch's indexing, eager and compiled.

On the CPU, cuperm itself calls torch's indexing, so it takes the simulator to test the kernels.
"""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from cuperm import IndexMap, Permutation, permute
from tests.helpers import on_each_path
from tests.ways import (
    DEVICE_INDEXED,
    MAPS,
    ORDER,
    every_function,
    every_way,
    made,
    reference,
    spelled,
)

pytestmark = [
    on_each_path,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*performance drop"),
]


def loss(f):
    return lambda x: (f(x * x) * x).cumsum(-1).square().sum()


def backward(f, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(f(x), x, x.detach().cos())[0]


def dual(f, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()))).tangent


def dual_without_grad(f, x):
    with torch.no_grad():
        return dual(f, x)


def autocast(f, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        return backward(lambda x: f(x.float() @ x.new_ones(6, 6).triu().float()).double(), x)


TRANSFORMS = {
    "grad": lambda f, x: func.grad(loss(f))(x),
    "jvp": lambda f, x: func.jvp(f, (x,), (x.cos(),))[1],
    "vmap": lambda f, x: func.vmap(f, in_dims=1)(x.T),
    "jacrev": lambda f, x: func.jacrev(f)(x),
    "jacfwd": lambda f, x: func.jacfwd(f)(x),
    "hessian": lambda f, x: func.hessian(loss(f))(x),
    "grad of grad": lambda f, x: func.grad(lambda x: func.grad(loss(f))(x).sum())(x),
    "vmap of grad": lambda f, x: func.vmap(func.grad(loss(f)))(x),
    "dual": dual,
}
EAGER_ONLY = {
    "backward": backward,
    "dual without grad": dual_without_grad,
    "jvp of jvp": lambda f, x: func.jacfwd(func.jacfwd(loss(f)))(x),
    "backward of vmap": lambda f, x: backward(func.vmap(f), x),
    "backward of jvp": lambda f, x: backward(lambda x: func.jvp(f, (x,), (x * x,))[1], x),
    "functionalize": lambda f, x: func.functionalize(f)(x),
    "autocast": autocast,
    "checkpoint": lambda f, x: backward(lambda x: checkpoint(f, x, use_reentrant=False), x),
    "vectorized": lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
}


@pytest.fixture
def check_gradients(request):
    """A simulated launch starts a process, so there the Jacobians are only sampled."""
    is_simulated = request.node.callspec.params["device"] == "simulated"

    def check(f, twice, x):
        how = dict(inputs=x.requires_grad_(), fast_mode=is_simulated)
        assert torch.autograd.gradcheck(f, check_forward_ad=True, check_batched_grad=True, **how)
        assert torch.autograd.gradgradcheck(twice, check_fwd_over_rev=True, **how)

    return check


def sample(device):
    return torch.linspace(-1, 2, 12, dtype=torch.float64, device=device).view(2, 6)


@every_way
@pytest.mark.parametrize("kind", TRANSFORMS | EAGER_ONLY)
def test_eager(device, way, kind):
    derive, x = (TRANSFORMS | EAGER_ONLY)[kind], sample(device)
    wanted = derive(reference, x)
    assert wanted.any()
    assert_close(derive(spelled(way, device), x), wanted)


@pytest.mark.parametrize("way", ["inverse", "tensor", "module"])
@pytest.mark.parametrize("kind", TRANSFORMS)
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compiled(device, way, kind, backend):
    torch.compiler.reset()
    derive, f, x = TRANSFORMS[kind], spelled(way, device), sample(device)
    compiled = torch.compile(lambda x: derive(f, x), fullgraph=True, backend=backend)
    assert_close(compiled(x), derive(reference, x))


# Indices for each row of x do not suit one row. test_tracing_device_indices.py has vmap for those.
@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (f, kind)
        for f in MAPS + DEVICE_INDEXED
        for kind in TRANSFORMS | EAGER_ONLY
        if f in MAPS or "vmap" not in kind
    ],
)
def test_maps_and_given_indices(device, function, kind):
    derive, x = (TRANSFORMS | EAGER_ONLY)[kind], sample(device)
    ours, theirs = made(function, x.shape, device)
    wanted = derive(theirs, x)
    assert wanted.any()
    assert_close(derive(ours, x), wanted)
    if kind in TRANSFORMS and function != "map adjoint" and "row" not in function:
        torch.compiler.reset()
        f = getattr(ours, "func", ours)  # Dynamo cannot trace the Jacobian of a partial
        compiled = torch.compile(lambda x: derive(f, x), fullgraph=True, backend="aot_eager")
        assert_close(compiled(x), wanted)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("indices", [[5, 0, 3], [1, 1, 4, 0, 1, 5, 2, 2]])
def test_gradcheck_of_maps_that_change_the_length(device, check_gradients, indices, dtype):
    m = IndexMap(indices, 6, mask=[index != 0 for index in indices])
    x = sample(device).to(dtype)
    for f, at in [(m, x), (m.adjoint, m(x))]:
        check_gradients(f, lambda x, f=f: f(x * x), at)


@every_way
def test_compiled_checkpoint_under_autocast(device, way):
    torch.compiler.reset()
    f, x = spelled(way, device), sample(device)

    def kept(x):
        return checkpoint(lambda x: f(x.sin()).sin(), x, use_reentrant=False)

    compiled = torch.compile(kept, fullgraph=True, backend="aot_eager")
    assert_close(autocast(compiled, x), autocast(lambda x: reference(x.sin()).sin(), x))


@every_way
def test_gradcheck(device, check_gradients, way):
    check_gradients(f := spelled(way, device), loss(f), sample(device))


@every_function
@pytest.mark.parametrize("fullgraph", [False, True])
def test_compiled_autograd_after_an_eager_pass(device, function, fullgraph):
    torch.compiler.reset()
    ours, theirs = made(function, (2, 6), device)
    compiler = torch.compile(backend="aot_eager", fullgraph=fullgraph)
    for _ in range(2):
        x, y = (sample(device).requires_grad_() for _ in range(2))
        total = ours(x).cumsum(-1).square().sum()
        with torch._dynamo.compiled_autograd._enable(compiler):
            total.backward()
        theirs(y).cumsum(-1).square().sum().backward()
        assert_close(x.grad, y.grad)


def test_compiled_autograd_follows_plain_indices(device):
    torch.compiler.reset()
    x = sample(device).requires_grad_()
    for shift in range(4):
        y = permute(x, torch.arange(6).roll(shift))
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            assert_close(torch.autograd.grad(y, x, y.detach())[0], x)


def test_out_carries_a_tangent(device):
    p, x = Permutation(ORDER), sample(device)
    assert_close(dual(lambda x: p(x, out=torch.empty_like(x)), x), dual(reference, x))


def test_vmap_checks_the_axis_of_one_member(device):
    with pytest.raises(IndexError, match="axis -2"):
        func.vmap(lambda x: Permutation(ORDER)(x, -2))(torch.ones(6, 6, device=device))
