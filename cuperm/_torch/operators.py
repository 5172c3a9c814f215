"""The operators in torch.ops.cuperm. Exported programs store their names and schemas."""

import torch
from torch import Tensor

from cuperm import _rules
from cuperm._arrays import torch_tensors
from cuperm._ops.finishes import Add
from cuperm._ops.lookups import ByBuffer, ByOrder
from cuperm._ops.views import Transpose
from cuperm._order import Order, named
from cuperm._torch.linear import Operator, linear_operator


def _by_buffer(x: Tensor, indices: Tensor, axis: int, inverse: bool) -> Tensor:
    return torch_tensors.run(ByBuffer(axis, inverse), x, indices, None)


def _by_name(x: Tensor, order: str, axis: int, inverse: bool) -> Tensor:
    return torch_tensors.run(ByOrder(named(order), axis, inverse), x, None, None)


def _by_plain_indices(x: Tensor, indices: Tensor, axis: int, inverse: bool) -> Tensor:
    order = Order.for_one_call(indices, is_capturing=torch_tensors.is_capturing(x))
    return torch_tensors.run(ByOrder(order, axis, inverse), x, None, None)


def _fake(x: Tensor, order: str | Tensor, axis: int, inverse: bool) -> Tensor:
    torch_tensors.check_tensor(x, "x")
    if isinstance(order, Tensor):
        torch_tensors.check_indices(order, x)
    length = named(order).length if isinstance(order, str) else order.shape[0]
    _rules.check_axis(x.shape, axis, length)
    return x.new_empty(x.shape)


def _batched(
    operator: Operator,
    in_dims: tuple[int | None, ...],
    x: Tensor,
    order: str | Tensor,
    axis: int,
    inverse: bool,
) -> tuple[Tensor, int]:
    x_dim, order_dim = in_dims[:2]
    if x_dim is not None:
        x = x.movedim(x_dim, 0)
    if order_dim is None:
        return operator(x, order, _rules.axis_within(x.ndim - 1, axis) + 1, inverse), 0
    # An ensemble, whose members each have an order of their own
    assert isinstance(order, Tensor)
    members = enumerate(order.unbind(order_dim))
    results = [operator(x if x_dim is None else x[m], own, axis, inverse) for m, own in members]
    return torch.stack(results), 0


def _permutation_operator(name: str, order: str, kernel: Operator, *tags: torch.Tag) -> Operator:
    return linear_operator(
        f"{name}(Tensor x, {order}, int axis, bool inverse) -> Tensor",
        kernel=kernel,
        fake=_fake,
        adjoint=lambda op, gradient, order, axis, inverse: (
            op(gradient, order, axis, not inverse),
        ),
        batched=_batched,
        tags=tags,
    )


# For a Permutation, named by a string
permute = _permutation_operator("permute", "str order", _by_name)

# For Permute's buffer, which is read on the device and trusted
permute_by_buffer = _permutation_operator("permute_by_buffer", "Tensor indices", _by_buffer)

# For plain indices, which the host reads and checks: a graph's replay would skip that.
permute_checked = _permutation_operator(
    "permute_checked", "Tensor indices", _by_plain_indices, torch.Tag.cudagraph_unsafe
)


def _fake_transpose(x: Tensor, axes: list[int]) -> Tensor:
    torch_tensors.check_tensor(x, "x")
    return x.new_empty(Transpose(tuple(axes)).result(x, None))


def _transposed_back(operator: Operator, gradient: Tensor, axes: list[int]) -> tuple[Tensor]:
    from_front = _rules.checked_axes(len(axes), axes)
    return (operator(gradient, [from_front.index(axis) for axis in range(len(axes))]),)


def _batched_transpose(
    operator: Operator, in_dims: tuple[int, None], x: Tensor, axes: list[int]
) -> tuple[Tensor, int]:
    shifted = [axis + 1 for axis in _rules.checked_axes(x.ndim - 1, axes)]
    return operator(x.movedim(in_dims[0], 0), [0, *shifted]), 0


transpose = linear_operator(
    "transpose(Tensor x, int[] axes) -> Tensor",
    kernel=lambda x, axes: torch_tensors.run(Transpose(tuple(axes)), x, None, None),
    fake=_fake_transpose,
    adjoint=_transposed_back,
    batched=_batched_transpose,
)


def _fake_add(a: Tensor, b: Tensor) -> Tensor:
    Add().result(a, b)
    return a.new_empty(a.shape)


def _batched_add(
    operator: Operator, in_dims: tuple[int | None, ...], a: Tensor, b: Tensor
) -> tuple[Tensor, int]:
    each = [
        x[None] if dim is None else x.movedim(dim, 0)
        for x, dim in zip((a, b), in_dims, strict=True)
    ]
    return operator(*torch.broadcast_tensors(*each)), 0


add = linear_operator(
    "add(Tensor a, Tensor b) -> Tensor",
    kernel=lambda a, b: torch_tensors.run(Add(), a, b, None),
    fake=_fake_add,
    adjoint=lambda _operator, gradient: (gradient, gradient),
    batched=_batched_add,
    operands=2,
)
