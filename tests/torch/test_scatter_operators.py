"""Scatters where tracers and transforms are stacked, or read the operators' schemas."""

import pytest
import torch
from torch._inductor.utils import run_and_get_code

from cuperm import scatter
from tests.helpers import assert_same_bits, numbered

TARGETS, SOURCES = torch.tensor([2, 0, 2, 3, 2]), torch.tensor([1, 1, 0, 3, 4])

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(params=["sum", "max", "last"])
def loss(request):
    torch.compiler.reset()

    def function(x):
        options = dict(reduce=request.param, check=False)
        y = scatter(x, TARGETS, 0, size=5, source=SOURCES, **options)
        return scatter(x, TARGETS, 0, into=2 * y, **options).square().sum()

    return function


def test_inductor_writes_into_a_view_without_a_copy():
    def write(caches, x):
        scatter(2 * x, TARGETS, 0, into=caches[1], reduce="last", check=False)

    got, wanted = torch.zeros(2, 100, 3), torch.zeros(2, 100, 3)
    _, (code,) = run_and_get_code(torch.compile(write, fullgraph=True), got, numbered(5, 3))
    write(wanted, numbered(5, 3))
    assert_same_bits(got, wanted)
    assert "scatter_into.default(reinterpret_tensor(arg" in code


@pytest.mark.parametrize("transform", ["grad", "jvp", "vmap"])
def test_transforms_compile(loss, transform):
    function = {
        "grad": torch.func.grad(loss),
        "jvp": lambda x: torch.func.jvp(loss, (x,), (x,))[1],
        "vmap": lambda x: torch.vmap(loss, 1)(x),
    }[transform]
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(numbered(5, 3)), function(numbered(5, 3)))


def test_compiled_autograd_and_batched_gradients(loss):
    x = numbered(5, 3).requires_grad_()
    y, compiler = loss(x), torch.compile(backend="aot_eager", fullgraph=True)
    with torch._dynamo.compiled_autograd._enable(compiler):
        y.backward()
    torch.testing.assert_close(x.grad, torch.func.grad(loss)(x))
    hessian = torch.autograd.functional.hessian(loss, x, vectorize=True)
    torch.testing.assert_close(hessian, torch.func.hessian(loss)(x))


def test_only_the_indices_on_the_host_go_through_it():
    class Model(torch.nn.Module):
        def forward(self, x, indices):
            return scatter(x, indices, 0, size=4, source=[1, 1, 0, 3, 4])

    x = numbered(5, 3)
    exported = torch.export.export(Model(), (x, TARGETS)).module()
    assert_same_bits(exported(x, 3 - TARGETS), Model()(x, 3 - TARGETS))


def test_a_view_that_autograd_protects_is_left_untouched():
    rows = torch.ones(2, 4, 3, requires_grad=True).clone()
    with pytest.raises(RuntimeError, match="into is a view"):
        scatter(numbered(5, 3), TARGETS, 0, into=rows.unbind()[0])
    assert (rows == 1).all()
