"""A scatter as torch does it at its best, and as cuSPARSE does where it is a sparse product."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cuperm._commands.cases import ScatterCase
from cuperm._commands.peers import Function

Scatter = Callable[..., Tensor]  # It takes the values, and any weights and `into` by name.


def eager_lines(case: ScatterCase, indices: Tensor, source: Tensor | None) -> dict[str, Scatter]:
    """Returns the ways to write a scatter. The first is the usual one, and the one to compile."""
    axis, result = case.axis, case.result_shape()
    before: Any = (slice(None),) * axis
    along = _along(case, indices)

    def line(write: Callable[[Tensor, Tensor], Tensor], selects: bool = False) -> Scatter:
        def scatter(x: Tensor, weights: Tensor | None = None, into: Tensor | None = None) -> Tensor:
            if source is not None:
                x = x.index_select(axis, source) if selects else x[(*before, source)]
            if weights is not None:
                x = (x * _along(case, weights)).to(x.dtype)
            return write(x.new_zeros(result) if into is None else into, x)

        return scatter

    def reduce(y: Tensor, x: Tensor) -> Tensor:
        how = {"max": "amax", "min": "amin"}.get(case.reduce, case.reduce)
        return y.scatter_reduce_(axis, along.expand_as(x), x, how, include_self=case.into)

    lines = {"scatter_reduce_": line(reduce, True)}
    if case.reduce == "sum":
        lines = {
            "scatter_add_": line(lambda y, x: y.scatter_add_(axis, along.expand_as(x), x), True)
        }
        if not case.is_along:
            adding = {"index_add_": line(lambda y, x: y.index_add_(axis, indices, x))}
            lines = adding | lines if case.weights else lines | adding
    elif case.reduce == "last":
        lines = {"scatter_": line(lambda y, x: y.scatter_(axis, along.expand_as(x), x), True)}
        if not case.is_along:
            lines = {"index_copy_": line(lambda y, x: y.index_copy_(axis, indices, x), True)}
        if not (case.is_along or axis):
            putting = {"index_put_": line(lambda y, x: y.index_put_((indices,), x))}
            lines = lines | putting if case.into else putting | lines
    return lines


def reference(case: ScatterCase, indices: Tensor, source: Tensor | None) -> Scatter:
    """Returns a line that gives cuperm's result, if the sums of its arguments are exact."""
    line = next(iter(eager_lines(case, indices, source).values()))
    if case.reduce != "last" or (case.indices == "distinct" and indices.numel() <= case.size):
        return line
    # torch lets any term win, so each is first replaced by the one that should.
    axis = case.axis if case.is_along else 0
    numbers = torch.ones_like(indices).cumsum(axis) - 1
    lasts = numbers.new_zeros(*indices.shape[:axis], case.size, *indices.shape[axis + 1 :])
    winners = lasts.scatter_reduce_(axis, indices, numbers, "amax").gather(axis, indices)
    if case.is_along:
        return lambda x, into=None: line(x.gather(axis, winners.expand_as(x)), into=into)
    winners = winners if source is None else source[winners]
    return next(iter(eager_lines(case, indices, winners).values()))


def sparse_product(
    case: ScatterCase, indices: Tensor, source: Tensor | None, weights: Tensor, backward: bool
) -> Function:
    """Returns a sum along axis 0, or its adjoint, as a product with a prepared CSR matrix."""
    columns = torch.arange(len(indices), device=indices.device) if source is None else source
    entries, shape = torch.stack([indices, columns]), (case.size, case.shape[0])
    with warnings.catch_warnings(action="ignore"):  # torch says that sparse tensors are in beta.
        matrix = torch.sparse_coo_tensor(entries, weights, shape)
        matrix = (matrix.t() if backward else matrix).coalesce().to_sparse_csr()
        narrow = matrix.crow_indices().int(), matrix.col_indices().int()
        matrix = torch.sparse_csr_tensor(*narrow, matrix.values(), matrix.shape)
    return lambda x: matrix @ x


def _along(case: ScatterCase, each: Tensor) -> Tensor:
    """Lets an array with one element for each index broadcast to the terms."""
    return each if case.is_along else each.view(-1, *[1] * (len(case.shape) - case.axis - 1))
