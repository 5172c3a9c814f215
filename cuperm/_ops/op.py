"""One value for each thing that can be done to an array. Every layer takes it as it is."""

from collections import OrderedDict
from functools import cached_property
from typing import Any, ClassVar, Literal, Protocol, TypeVar

from cuperm._indices.fixed import Order
from cuperm._layout import Layout
from cuperm._piece import Piece

MAX_CACHED = 1024  # entries of each cache

Shape = tuple[int, ...]
Value = TypeVar("Value")


class Array(Protocol):
    """An array, or the description of one."""

    @property
    def shape(self) -> Any: ...
    @property
    def dtype(self) -> Any: ...
    @property
    def device(self) -> Any: ...


class Primitives(Protocol):
    """A library's own functions, for where no kernel runs. Each gives a new array."""

    def take(self, x: Any, indices: Any, axis: int) -> Any: ...
    def transpose(self, x: Any, axes: tuple[int, ...]) -> Any: ...
    def add(self, a: Any, b: Any) -> Any: ...


class Cache:
    """What the executor has prepared for an operation."""

    def __init__(self) -> None:
        self.calls: OrderedDict[Any, Any] = OrderedDict()
        self.formulas: OrderedDict[Any, list[Any]] = OrderedDict()


_caches: OrderedDict[Any, Cache] = OrderedDict()  # of the operations without fixed indices


class Op:
    """A linear function of x, or of x and an addend. torch.compile traces making one."""

    operand: ClassVar[Literal["addend", "indices", None]] = None  # what a second array is to it
    order: Order | None = None  # its fixed indices

    @property
    def settings(self) -> tuple[Any, ...]:
        """What it was made from, after any order."""
        return ()

    def result(self, x: Array, operand: Any) -> Shape:
        """The result's shape. Raises if the arrays do not suit it."""
        raise NotImplementedError

    def lower(self, x: Layout, operand: Any, y: Layout, dtype: object) -> Piece:
        """The work for the kernels, given the layouts of arrays that suit it."""
        raise NotImplementedError

    def eager(self, library: Primitives, x: Any, operand: Any) -> Any:
        raise NotImplementedError

    def adjoint(self) -> "Op":
        """What its backward pass applies to the gradient."""
        raise NotImplementedError

    def batched(self, rank: int) -> "Op":
        """The same for a stack of arrays of this rank."""
        raise NotImplementedError

    @property
    def applied(self) -> Order | None:
        """The indices that a piece's lookup stands for."""
        return self.order

    @cached_property
    def cache(self) -> Cache:
        """Equal operations share it, and it is freed with their indices."""
        caches = self.order.caches if self.order else _caches
        key = type(self), self.settings
        return caches.get(key) or remember(caches, key, Cache())


def remember(cache: OrderedDict[Any, Value], key: object, value: Value) -> Value:
    cache[key] = value
    if len(cache) > MAX_CACHED:
        cache.popitem(last=False)
    return value
