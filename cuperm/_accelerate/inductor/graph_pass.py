"""The pass. It sees the joint graph of the forward and the backward pass, before that is split.

So the split never saves terms that neither side stores, and both sides can share a sort. Each side
also holds cuperm's operators from the start, whenever it is compiled, which keeps the caches apart.
"""

import operator
from collections.abc import Hashable
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx import Graph, Node

from cuperm._accelerate import overrides
from cuperm._accelerate.inductor import choices, nodes, patterns
from cuperm._accelerate.inductor.nodes import Editor, aten, value
from cuperm._accelerate.inductor.operators import SORT, SUM, SUM_INTO, SUM_ONTO_COPY, TAKE
from cuperm._accelerate.inductor.patterns import Gather, Sum
from cuperm._backends.torch import internals, tensors


class GraphPass(CustomGraphPass):
    """Runs the program's own pass, or list of passes, and then cuperm's."""

    def __init__(self, theirs: Any, is_forced: bool) -> None:
        self._theirs = [*theirs] if isinstance(theirs, list | tuple) else [theirs] * bool(theirs)
        self._is_forced = is_forced

    def __call__(self, graph: Graph) -> None:
        for each in self._theirs:
            each(graph)
        rewrite(graph, self._is_forced)

    def uuid(self) -> Any:
        """None turns Inductor's caches off, as a pass without an identity does by itself."""
        theirs = [isinstance(each, CustomGraphPass) and each.uuid() for each in self._theirs]
        gpus = [torch.cuda.get_device_name(n) for n in range(torch.cuda.device_count())]
        ours = _source_hash(), self._is_forced, overrides.may_take_16_bit_sums(), gpus
        return (ours, theirs) if all(theirs) else None


@cache
def _source_hash() -> str:
    """It covers the version, the rule's constants and the operators."""
    files = sorted(Path(__file__).parents[2].rglob("*.py"))
    return sha256(b"".join(each.read_bytes() for each in files)).hexdigest()


class _Sorted(NamedTuple):
    node: Node | None = None
    source: Hashable = None  # which is in sorted order too


def rewrite(graph: Graph, is_forced: bool) -> None:
    found = [node for node in graph.nodes if node.target in patterns.SUMS | patterns.GATHERS]
    found = [
        node for node in found if "val" in node.meta and tensors.library.has_kernels(value(node))
    ]
    edit, mutated, sums = Editor(graph), nodes.mutated_memory(graph), []
    for node in found:
        with edit.before(node):
            if node.target in patterns.SUMS and (plain := patterns.as_sum(edit, node)):
                sums.append(patterns.fused(edit, plain, mutated))
    settled: set[Node] = set()
    for group in choices.taken_sums(sums, is_forced):
        shared = _share_sort(edit, group) if len(group) > 1 else _Sorted()
        for each in group:
            with edit.before(each.node):
                edit.replace(each.node, _sum(edit, each, shared, bool(mutated)))
            # Any other user of that gather is better off fused too.
            settled |= {each.node, each.gather.node} if each.gather else {each.node}
    for each in choices.would_diverge(each for each in sums if each.node not in settled):
        with edit.before(each.node):
            edit.replace(each.node, _with_atomics(edit, each.node))
    for node in found:
        with edit.before(node):
            gather = node not in settled and patterns.as_gather(edit, node)
            if gather and choices.takes_gather(gather, is_forced):
                indices, axis, along, wraps, _ = gather.lookup
                taking = edit(TAKE, _counted_as(node), gather.x, indices, axis, along, wraps)
                edit.replace(node, taking)
    edit.finish()


def _counted_as(node: Node) -> str:
    return f"aten::{choices.name_of(node)}"


def _source_key(each: Sum) -> Hashable:
    length = value(each.values).shape[each.lookup.axis]
    source = each.gather and each.gather.lookup
    return source and (source.key, source.wraps, nodes.identity(length))


def _share_sort(edit: Editor, group: list[Sum]) -> _Sorted:
    """It comes before the first sum, and also sorts the first source that exists by then."""
    first, lookup = group[0].node, group[0].lookup
    with edit.before(first):
        wraps = all(each.lookup.wraps for each in group)
        size = edit.size(group[0].base, lookup.axis)
        for each in group:
            gather = each.gather
            if gather and (each is group[0] or _exists_before(gather, first)):
                how = [wraps, gather.lookup.wraps], [size, edit.size(gather.x, lookup.axis)]
                sort = edit(SORT, lookup.indices, gather.lookup.indices, *how)
                return _Sorted(sort, _source_key(each))
        return _Sorted(edit(SORT, lookup.indices, None, [wraps], [size]))


def _exists_before(gather: Gather, node: Node) -> bool:
    """The incoming gradients are inputs of the joint graph, but the forward pass lacks them."""
    return max(gather.x, gather.lookup.indices) < node and not gather.x.name.startswith("tangents")


def _sum(edit: Editor, each: Sum, shared: _Sorted, mutates: bool) -> Node:
    lookup, source = each.lookup, each.gather and each.gather.lookup
    has_sources = source and shared.source == _source_key(each)
    arguments = dict(  # in the order of the operators' schemas
        replaces=_counted_as(each.node),
        values=edit.dense(each.values) if choices.work_of(each).is_transposed else each.values,
        indices=lookup.indices,
        source=source and source.indices,
        weights=each.weights,
        sorted=shared.node,
        axis=lookup.axis,
        along=lookup.along,
        wraps=[lookup.wraps, source.wraps] if source else [lookup.wraps],
        rounds_terms=each.rounds_terms,
        presorted=shared.node and ("sources" if has_sources else "terms"),
        size=edit.size(each.base, lookup.axis),
    )
    if each.starts_at_zero:
        return edit(SUM, *arguments.values(), value(each.node).dtype)
    if not _may_update_base(each, mutates):
        return edit(SUM_ONTO_COPY, each.base, *arguments.values())
    updating = edit(
        auto_functionalized_v2, SUM_INTO, **arguments, _into_base_index=0, _all_bases=[each.base]
    )
    return edit(operator.getitem, updating, 1)


def _may_update_base(each: Sum, graph_mutates: bool) -> bool:
    """Whether Inductor can be trusted to copy the base wherever something else still needs it.

    It takes any input that the graph writes to for free memory, and may mistake an offset view.
    """
    base, users = value(each.base), each.node.users
    is_written_back = any(u.target is aten.copy_.default and u.args[0] is each.base for u in users)
    return (
        (is_written_back or not graph_mutates)
        and not (nodes.is_view(each.base) or nodes.expected(base.storage_offset()))
        and nodes.have_same_strides(base, value(each.node))
        and internals.may_update_in_place(SUM_INTO)
    )


def _with_atomics(edit: Editor, index_add: Node) -> Node:
    """The same sum by `scatter_add`, for which Inductor has its own kernel."""
    plain = patterns.as_sum(edit, index_add)
    assert plain
    indices, axis = plain.lookup.indices, plain.lookup.axis
    for a in range(value(index_add).ndim):
        indices = indices if a == axis else edit(aten.unsqueeze.default, indices, a)
    indices = edit(aten.expand.default, edit.cast(indices, torch.int64), edit.shape(plain.values))
    return edit(aten.scatter_add.default, plain.base, axis, indices, plain.values)
