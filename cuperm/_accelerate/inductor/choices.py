"""Which of a graph's sums and gathers cuperm takes, by the sizes that the graph is compiled for.

It adds no guard on those sizes. A graph with many of them could recompile until Dynamo gives up.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch.fx import Node

from cuperm._accelerate import overrides, rule
from cuperm._accelerate.inductor.nodes import aten, example, identity, is_loaded, is_stored, value
from cuperm._accelerate.inductor.patterns import HALVES, Gather, Lookup, Sum
from cuperm._accelerate.replacement import TermFrame, with_axes
from cuperm._accelerate.work import Fusion, Indexing
from cuperm._backends.torch import tensors
from cuperm._indices.validation import MAX_LENGTH
from cuperm._layout import dense_strides
from cuperm._planning.hardware import Gpu


def _gpu(node: Node) -> Gpu:
    return tensors.library.device(value(node).get_device()).gpu


def _work(node: Node, reduce: str, indexed: Node, lookup: Lookup, terms: Any = None) -> Indexing:
    """The terms are dense, unless they are an array that is stored already."""
    x, indices = example(value(indexed)), example(value(lookup.indices))
    axis, along = lookup.axis, lookup.along
    shape = with_axes(x.shape, axis, indices.shape[axis : axis + 1] if along else indices.shape)
    strides = example(terms).stride() if terms is not None else dense_strides(shape)
    frame = TermFrame(axis, along, shape, strides)
    indices = indices.expand(shape) if along else indices
    return frame.work(name_of(node).strip("_"), reduce, x, x.stride(), indices)


def name_of(node: Node) -> str:
    return str(node.target).split(".")[1]


def work_of(each: Sum) -> Indexing:
    terms = value(each.values) if is_stored(each.values) and not each.gather else None
    work = _work(each.node, "sum", each.node, each.lookup, terms)
    if work.is_transposed:  # it is copied first
        return _work(each.node, "sum", each.node, each.lookup)._replace(is_transposed=True)
    return work


def _fit(*arrays: Node) -> bool:
    """Whether none is empty, and 31 bits count the positions along each axis."""
    return all(0 < n <= MAX_LENGTH for each in arrays for n in example(value(each)).shape)


def _nbytes(node: Node) -> int:
    return example(value(node)).nbytes


def _unstored(*inputs: Node | None) -> int:
    """The bytes of those that Inductor would compute inside its own kernel."""
    return sum(_nbytes(each) for each in inputs if each and not is_stored(each))


def may_grow(each: Sum) -> bool:
    sizes = *value(each.lookup.indices).shape, value(each.node).shape[each.lookup.axis]
    return not all(isinstance(size, int) for size in sizes)


def takes_gather(each: Gather, is_forced: bool) -> bool:
    if not _fit(each.node, each.x):
        return False
    work = _work(each.node, "take", each.x, each.lookup)
    if not overrides.can_run(work, _gpu(each.node)):
        return False
    split = _unstored(each.x, each.lookup.indices) + _nbytes(each.node) * (not is_loaded(each.node))
    return is_forced or _pays(each.node, work, Fusion(split))


def taken_sums(sums: Iterable[Sum], is_forced: bool) -> list[list[Sum]]:
    """In groups that can share a sort."""
    groups: dict[Hashable, list[Sum]] = defaultdict(list)
    for each in sums:
        lookup, size = each.lookup, value(each.node).shape[each.lookup.axis]
        if not _fit(each.node, each.values, lookup.indices):
            continue
        work = work_of(each)
        if work.length <= MAX_LENGTH and overrides.can_run(work, _gpu(each.node), may_grow(each)):
            key = each.node if lookup.along else (lookup.key, identity(size))
            # Once a sum has refused negative indices, it makes no difference that later ones wrap.
            may_wrap = lookup.wraps and (key, False) not in groups
            groups[key, may_wrap].append(each)
    chosen = [group if is_forced else _paying(group) for group in groups.values()]
    return [group for group in chosen if group]


def _paying(group: list[Sum]) -> list[Sum]:
    """Each sum that drops out leaves more of the sort to the others."""
    while len(kept := [each for each in group if _sum_pays(each, len(group))]) < len(group):
        group = kept
    return group


def _sum_pays(each: Sum, sharers: int) -> bool:
    source = each.gather and each.gather.lookup.indices
    fusion = Fusion(
        split_bytes=_unstored(each.values, each.lookup.indices, source, each.weights),
        source_bytes=_nbytes(each.values) if source else 0,
        is_weighted=bool(each.weights),
        sharers=sharers,
        is_fallback=is_fallback(each.node),
        may_grow=may_grow(each),
    )
    return _pays(each.node, work_of(each), fusion)


def _pays(node: Node, work: Indexing, fusion: Fusion) -> bool:
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    return rule.pays_compiled(work, fusion, _gpu(node), is_deterministic)


def is_fallback(node: Node) -> bool:
    """Whether Inductor would store the terms of this sum, and call torch's eager kernel."""
    is_eager = node.target is aten.index_add.default or value(node).dtype == torch.int64
    return is_eager or torch.are_deterministic_algorithms_enabled()


def would_diverge(declined: Iterable[Sum]) -> list[Sum]:
    """The 16-bit sums that the eager rule might take on larger inputs, but without their counts."""
    open_ended = [each for each in declined if value(each.node).dtype in HALVES and may_grow(each)]
    eager = [each for each in open_ended if each.node.target is aten.index_add.default]
    return eager if len(eager) < len(open_ended) else []
