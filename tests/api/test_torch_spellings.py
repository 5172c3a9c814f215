"""A call that is spelled as in torch gets an error that gives cuperm's spelling."""

import inspect
from functools import partial

import pytest
import torch

import cuperm
from cuperm.nn import Permute

X, ORDER = torch.ones(3, 3), [2, 0, 1]

TAKING_AN_AXIS = [
    partial(cuperm.permute, X, ORDER),
    partial(cuperm.take, X, ORDER),
    partial(cuperm.take_along_axis, X, [ORDER]),
    partial(cuperm.scatter, X, ORDER, size=3),
    partial(cuperm.scatter_along_axis, X, [ORDER], size=3),
    partial(cuperm.Permutation(ORDER).__call__, X),
    partial(cuperm.IndexMap(ORDER, 3).adjoint, X),
    partial(Permute, ORDER),
]


@pytest.mark.parametrize("call", TAKING_AN_AXIS, ids=lambda call: call.func.__name__)
def test_dim_is_called_axis(call):
    with pytest.raises(TypeError, match=r"argument 'dim'; in cuperm, it is called 'axis'$"):
        call(dim=1)
    with pytest.raises(TypeError, match=r"unexpected keyword argument 'colour'$"):
        call(colour=1)
    assert "*unknown" not in str(inspect.signature(call.func))


@pytest.mark.parametrize(
    ("call", "hint"),
    [
        (lambda: cuperm.transpose(X, 0, 1), r"cuperm.transpose\(x, \(1, 0\)\)"),
        (lambda: cuperm.transpose(X, dims=(1, 0)), "called 'axes'"),
        (lambda: cuperm.transpose(X, dim0=0, dim1=1), "called 'axes'"),
        (lambda: cuperm.scatter(X, ORDER, 0, dim_size=3), "called 'size'"),
    ],
)
def test_other_spellings(call, hint):
    with pytest.raises(TypeError, match=hint):
        call()
