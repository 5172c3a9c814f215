"""Recognizes gathers and sums by index in a graph, and what a sum can take in.

The terms of a sum may be `cast(weights * cast(gather(x, source)))`, in which each step is optional.
"""

from collections.abc import Container, Hashable
from itertools import permutations
from typing import Any, NamedTuple

import torch
from torch._inductor import config
from torch.fx import Node
from torch.fx.operator_schemas import normalize_function

from cuperm._accelerate.inductor import nodes
from cuperm._accelerate.inductor.nodes import CAST, Editor, are_equal, aten, value, varies
from cuperm._accelerate.replacement import FLOATS, INDEX_DTYPES, INTEGERS, with_axes

HALVES = {torch.float16, torch.bfloat16}
_CASTABLE = HALVES | {torch.float32}  # They all accumulate in float32.

_PUTS = {aten.index_put.default, aten._unsafe_index_put.default}
_SCATTERS = {aten.scatter_add.default, aten.scatter_reduce.two}
_SCATTERS |= {aten.scatter.reduce, aten.scatter.value_reduce}
SUMS = _PUTS | _SCATTERS | {aten.index_add.default}
GATHERS = {aten.index.Tensor, aten.gather.default}


class Lookup(NamedTuple):
    """Indices that are read as by `take_along_axis` if `along`, and otherwise as by `take`."""

    indices: Node
    axis: int
    along: bool
    wraps: bool  # negative indices count from the end
    key: Hashable  # It is the same for lookups that name the same positions in the same order.


class Gather(NamedTuple):
    node: Node
    x: Node
    lookup: Lookup


class Sum(NamedTuple):
    node: Node
    base: Node
    lookup: Lookup
    values: Node  # the terms, or what they are made from
    gather: Gather | None = None  # of the values
    weights: Node | None = None
    rounds_terms: bool = False  # to the result's dtype

    @property
    def starts_at_zero(self) -> bool:
        return is_zeros(self.base)


def is_zeros(node: Node) -> bool:
    if nodes.is_view(node) or node.target is aten.clone.default:
        return is_zeros(node.all_input_nodes[0])
    return node.target is aten.full.default and str(node.args[1]) in ("0", "0.0")  # but not -0.0


def _arguments(node: Node) -> list[Any]:
    """All of them, in the order of the operator's schema."""
    target: Any = node.target
    named = normalize_function(target, node.args, node.kwargs, normalize_to_only_use_kwargs=True)
    assert named
    return list(named.kwargs.values())


def _lookup(edit: Editor, x: Node, indices: Node, axis: int, along: bool, wraps: bool) -> Any:
    ours, theirs = value(indices), value(x)
    if ours.dtype not in INDEX_DTYPES or ours.device != theirs.device or not ours.ndim:
        return None
    if not theirs.ndim or (along and ours.ndim != theirs.ndim):
        return None
    axis %= theirs.ndim
    others = [a for a in range(ours.ndim) if a != axis] if along else []
    if not are_equal([ours.shape[a] for a in others], [theirs.shape[a] for a in others]):
        return None
    shared = [a for a in others if not varies(ours, a)]
    count = ours.shape[axis] if along else ours.numel()
    along = shared != others
    key = nodes.identity(nodes.before_reshaping(indices, count)), nodes.identity(count)
    for a in reversed(shared):  # or Inductor would store each repeat
        indices = edit(aten.slice.Tensor, indices, a, 0, 1)
        indices = indices if along else edit(aten.squeeze.dim, indices, a)
    return Lookup(indices, axis, along, wraps, key)


def _lone_lookup(edit: Editor, x: Node, indices: list[Node | None]) -> Any:
    given = [(axis, each) for axis, each in enumerate(indices) if each is not None]
    return _lookup(edit, x, given[0][1], given[0][0], False, True) if len(given) == 1 else None


def as_gather(edit: Editor, node: Node) -> Gather | None:
    if node.target not in GATHERS or value(node).is_complex():
        return None
    if node.target is aten.index.Tensor:
        x, indices = _arguments(node)
        lookup = _lone_lookup(edit, x, indices)
    else:
        x, axis, indices, _ = _arguments(node)
        lookup = _lookup(edit, x, indices, axis, along=True, wraps=False)
    return Gather(node, x, lookup) if lookup else None


def as_sum(edit: Editor, node: Node) -> Sum | None:
    """Its values have the shape of its terms."""
    if value(node).dtype not in FLOATS | INTEGERS:
        return None
    if node.target in _PUTS:
        return _of_index_put(edit, node, *_arguments(node))
    if node.target in _SCATTERS:
        return _of_scatter(edit, node, *_arguments(node))
    base, axis, indices, values, alpha = _arguments(node)
    if not (lookup := _lookup(edit, base, indices, axis, along=False, wraps=False)):
        return None
    return Sum(node, base, lookup, values if alpha == 1 else edit(aten.mul.Tensor, values, alpha))


def _of_index_put(
    edit: Editor, node: Node, base: Node, indices: list[Any], values: Node, accumulates: bool
) -> Sum | None:
    ours, theirs = value(values), value(base)
    if not (accumulates and (ours.dtype, ours.device) == (theirs.dtype, theirs.device)):
        return None
    if not (lookup := _lone_lookup(edit, base, indices)):
        return None
    shape = with_axes(theirs.shape, lookup.axis, value(lookup.indices).shape)
    if ours.ndim > len(shape):
        return None
    if not are_equal(ours.shape, shape):
        sizes: Any = edit.shape(base), lookup.axis, edit.shape(lookup.indices)
        values = edit(aten.expand.default, values, list(with_axes(*sizes)))
    return Sum(node, base, lookup, values)


def _of_scatter(
    edit: Editor,
    node: Node,
    base: Node,
    axis: int,
    indices: Node,
    values: Any,
    reduce: str = "sum",
    includes_base: bool = True,
) -> Sum | None:
    if reduce not in ("sum", "add"):
        return None
    if node.target is not aten.scatter.value_reduce and value(values).ndim != value(indices).ndim:
        return None
    if not (lookup := _lookup(edit, base, indices, axis, along=True, wraps=False)):
        return None
    if node.target is aten.scatter.value_reduce:
        like = dict(dtype=value(base).dtype, device=value(base).device)
        values = edit(aten.full.default, edit.shape(indices), values, **like)
    for a, extent in enumerate(value(indices).shape):  # they may cover only a corner of the values
        if not are_equal([extent], [value(values).shape[a]]):
            values = edit(aten.slice.Tensor, values, a, 0, edit.size(indices, a))
    if not (includes_base or is_zeros(base)):
        base = edit(aten.scatter.value, base, axis, indices, 0)
    return Sum(node, base, lookup, values)


def fused(edit: Editor, plain: Sum, mutated: Container[object]) -> Sum:
    """The same sum, with as much of the making of its terms as one kernel can do."""
    lookup, dtype, rank = plain.lookup, value(plain.node).dtype, value(plain.node).ndim
    # Only the kernel for slices takes anything in, and it is slow along the last axis of a batch.
    if lookup.along or 0 < lookup.axis == rank - 1:
        return plain
    x, weights, product = _factors(plain) or (plain.values, None, dtype)
    uncast = _before_cast(x)
    gather = as_gather(edit, uncast)
    if gather and (not _go_together(gather.lookup, lookup) or _is_worth_storing(gather, x)):
        gather = None
    # These are now read at the sum, which may be in the backward pass, and so after the write.
    moved = [gather.x, gather.lookup.indices] if gather else [uncast, x]
    if any(nodes.memory_of(each) in mutated for each in (*moved, weights) if each):
        return plain
    values = gather.x if gather else uncast
    for each in value(x).dtype, product:  # A cast commutes with the gather, and x is smaller.
        values = values if _widens(value(values).dtype, each) else edit.cast(values, each)
    if value(values).dtype != dtype and not plain.starts_at_zero:  # which the kernel cannot do
        if not _widens(value(values).dtype, dtype):
            return plain
        values = edit.cast(values, dtype)
    if weights:
        weights = _unrepeated(edit, weights, value(plain.values).ndim)
        if value(weights).dtype != value(values).dtype:
            weights = edit.cast(weights, product)
    rounds_terms = product != dtype and dtype in HALVES
    return plain._replace(values=values, gather=gather, weights=weights, rounds_terms=rounds_terms)


def _factors(plain: Sum) -> tuple[Node, Node, torch.dtype] | None:
    """The rows, the weights and the dtype of their product, if the terms are such a product."""
    product, dtype = _before_cast(plain.values), value(plain.node).dtype
    terms = value(product)
    if product.target is not aten.mul.Tensor or terms.dtype not in FLOATS:
        return None
    if terms.dtype != dtype and not {terms.dtype, dtype} <= _CASTABLE:
        return None
    if terms.dtype in HALVES and config.emulate_precision_casts:  # it asks for rounded products
        return None
    factors = [each for each in product.args if isinstance(each, Node)]
    factors = [each for each in factors if getattr(value(each), "ndim", 0)]
    factors.sort(key=lambda each: _before_cast(each).target not in GATHERS)
    has_slices = plain.lookup.axis < value(plain.node).ndim - 1
    for x, weights in permutations(factors, 2):
        if are_equal(value(x).shape, terms.shape) and not (
            has_slices and varies(value(weights), -1)
        ):
            return x, weights, terms.dtype
    return None


def _before_cast(node: Node) -> Node:
    node = _before_idle_views(node)
    return _before_idle_views(node.all_input_nodes[0]) if node.target is CAST else node


def _before_idle_views(node: Node) -> Node:
    """The backward pass of `index_add` expands its gather to the shape that it has."""
    while nodes.is_reshaping(node):
        before = node.all_input_nodes[0]
        old, new = value(before), value(node)
        if old.dtype != new.dtype or not are_equal(old.shape, new.shape):
            break
        node = before
    return node


def _widens(before: torch.dtype, after: torch.dtype) -> bool:
    """Whether a cast is the one that the kernel makes anyway."""
    return before in HALVES and after == torch.float32


def _go_together(source: Lookup, indices: Lookup) -> bool:
    shapes = value(source.indices).shape, value(indices.indices).shape
    return not source.along and source.axis == indices.axis and are_equal(*shapes)


def _is_worth_storing(gather: Gather, cast: Node) -> bool:
    """Otherwise a backward pass that needs a few rows of a large table would save that table.

    The program may also update such a table before its backward pass, as it does a memory bank.
    """
    rows, table = (nodes.expected(value(each).numel()) for each in (gather.node, gather.x))
    return rows < table and max(len(gather.node.users), len(cast.users)) > 1


def _unrepeated(edit: Editor, weights: Node, rank: int) -> Node:
    for axis in range(value(weights).ndim):
        if not varies(value(weights), axis):
            weights = edit(aten.slice.Tensor, weights, axis, 0, 1)
    for _ in range(rank - value(weights).ndim):
        weights = edit(aten.unsqueeze.default, weights, 0)
    return weights
