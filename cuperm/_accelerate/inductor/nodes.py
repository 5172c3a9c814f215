"""Reads and adds the nodes of an FX graph, whose sizes may be symbolic."""

from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

aten, prims = torch.ops.aten, torch.ops.prims
CAST = prims.convert_element_type.default

UNKNOWN_SIZE = 8192  # as Inductor assumes of a size that depends on the data

_RESHAPING = {aten.view, aten.reshape, aten._unsafe_view, aten.unsqueeze, aten.squeeze}
_RESHAPING |= {aten.expand, aten.alias}
_OWN_KERNELS = {aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten._grouped_mm, aten._scaled_mm}
_OWN_KERNELS |= {aten.convolution, aten.convolution_backward}
_WRITES = {aten.index_add, aten.index_put, aten._unsafe_index_put, aten.scatter, aten.scatter_add}
# These describe one node. Others, such as a checkpoint's tag, hold for its replacement too.
_OWN_META = "val", "tensor_meta", "eager_input_vals", "unbacked_bindings", "example_value"


def value(node: Node) -> Any:
    """The node's fake tensor."""
    return node.meta["val"]


def operator_of(node: Node) -> Any:
    """Without its overload. It is None if the node calls no operator."""
    return getattr(node.target, "overloadpacket", None)


def is_reshaping(node: Node) -> bool:
    """Whether it is a view that keeps the elements in order, though it may repeat them."""
    return operator_of(node) in _RESHAPING


def is_view(node: Node) -> bool:
    return getattr(node.target, "is_view", False) or is_reshaping(node)


def expected(size: Any) -> int:
    """A symbolic size as it is in this call, or else its upper bound. This adds no guard."""
    if isinstance(size, int):
        return size
    env = size.node.shape_env
    # Each factor is bounded by itself, so that a stride stays the product of its sizes.
    multiple, rest = size.node.expr.xreplace(env.backed_var_to_val).as_content_primitive()
    bounds = [env.bound_sympy(each).upper for each in (rest.args if rest.is_Mul else [rest])]
    return int(multiple * prod(each if each < 2**40 else UNKNOWN_SIZE for each in bounds))


def example(x: Tensor) -> Tensor:
    """A tensor with the expected sizes, and no memory."""
    shape, strides = [*map(expected, x.shape)], [*map(expected, x.stride())]
    return torch.empty_strided(shape, strides, dtype=x.dtype, device="meta")


def are_equal(a: Sequence[Any], b: Sequence[Any]) -> bool:
    """Two symbols that are equal in this call, as a program's shapes make them, get a guard."""
    if [*map(expected, a)] != [*map(expected, b)]:
        return False
    return all(guard_or_false(m == n) for m, n in zip(a, b, strict=True))


def have_same_strides(a: Tensor, b: Tensor) -> bool:
    a, b = example(a), example(b)
    return all(n == 1 or s == t for n, s, t in zip(a.shape, a.stride(), b.stride(), strict=True))


def varies(x: Tensor, axis: int) -> bool:
    return not (statically_known_true(x.shape[axis] == 1) or expected(x.stride(axis)) == 0)


def identity(node: Any) -> Hashable:
    """It is the same for equal views and casts of one node, which Inductor has not merged yet."""
    if isinstance(node, list | tuple):
        return tuple(map(identity, node))
    if isinstance(node, Node) and (is_view(node) or node.target is CAST):
        return node.target, identity(node.args)
    size = node.meta.get("val") if isinstance(node, Node) else node
    return size.node.expr if isinstance(size, torch.SymInt) else node  # type: ignore[no-any-return]


def before_reshaping(node: Node, count: Any) -> Node:
    """The earliest form of the `count` distinct elements that the node repeats or reshapes."""
    earliest: Any = node
    while is_reshaping(node):
        node = node.all_input_nodes[0]
        earliest = node if statically_known_true(value(node).numel() == count) else earliest
    return earliest  # type: ignore[no-any-return]


def is_stored(node: Node) -> bool:
    """Whether Inductor has this array in memory, whatever reads it."""
    if is_view(node):
        return is_stored(node.all_input_nodes[0])
    return _ends_fusion(node) or operator_of(node) in _WRITES


def is_loaded(node: Node) -> bool:
    """Whether a user needs this array in memory, however it is made."""
    return any(is_loaded(user) if is_view(user) else _ends_fusion(user) for user in node.users)


def _ends_fusion(node: Node) -> bool:
    is_inductors = getattr(node.target, "namespace", None) in ("aten", "prims")
    return not is_inductors or operator_of(node) in _OWN_KERNELS


def memory_of(node: Node) -> StorageWeakRef:
    return StorageWeakRef(value(node).untyped_storage())


def mutated_memory(graph: Graph) -> set[StorageWeakRef]:
    """That of the inputs which the graph writes to."""
    writes = (
        each
        for node in graph.nodes
        if operator_of(node) and node.target._schema.is_mutable
        for each in tree_leaves(node.args[:1])
    )
    return {memory_of(each) for each in writes if isinstance(each.meta.get("val"), Tensor)}


class Editor:
    """Adds nodes with their fake values. Those that nothing uses are gone again after `finish`."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._added, self._replaced = graph, list[Node](), dict[Node, Node]()

    def before(self, node: Node) -> AbstractContextManager[Any]:
        self._mode = value(node).fake_mode
        self._meta = {key: each for key, each in node.meta.items() if key not in _OWN_META}
        return self._graph.inserting_before(node)

    def __call__(self, target: Any, *arguments: Any, **options: Any) -> Node:
        with self._mode:
            result = target(*map_arg(arguments, value), **map_arg(options, value))
        node = self._graph.call_function(target, arguments, options)
        node.meta = self._meta | {"val": result}
        self._added.append(node)
        return node

    def size(self, node: Node, axis: int) -> Node | int:
        size = value(node).shape[axis]
        return size if isinstance(size, int) else self(aten.sym_size.int, node, axis)

    def shape(self, node: Node) -> list[Node | int]:
        return [self.size(node, axis) for axis in range(value(node).ndim)]

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        return node if value(node).dtype == dtype else self(CAST, node, dtype)

    def dense(self, node: Node, like: Tensor | None = None) -> Node:
        """With the axes in the memory order of `like`, or else in C order."""
        axes = range(value(node).ndim)
        order = sorted(axes, key=lambda a: a if like is None else -expected(like.stride(a)))
        ordered = self(aten.permute.default, node, order)
        copy = self(aten.clone.default, ordered, memory_format=torch.contiguous_format)
        return self(aten.permute.default, copy, [order.index(axis) for axis in axes])

    def replace(self, old: Node, new: Node) -> None:
        """The new node gets the old one's strides, and in `finish` its users."""
        is_alike = have_same_strides(value(old), value(new))
        self._replaced[old] = new if is_alike else self.dense(new, value(old))

    def finish(self) -> None:
        for old, new in self._replaced.items():
            old.replace_all_uses_with(new)
        # A node that is left with a dead user might be stored for it.
        suspects = {*self._added, *self._replaced}
        for node in reversed(self._graph.nodes):
            if node in suspects and not (node.users or node.is_impure()):
                suspects.update(node.all_input_nodes)
                self._graph.erase_node(node)
