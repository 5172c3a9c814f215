"""One value for each thing that can be done to an array. Every layer takes it as it is."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, ClassVar, Literal, Protocol

from cuperm._cache import Cache
from cuperm._indices.fixed import Order
from cuperm._layout import Layout
from cuperm._piece import Piece

Array = Any  # an array, or anything with its shape, dtype and device


class Primitives(Protocol):
    """A library's own functions, for where no kernel runs. Each gives a new array."""

    def take(self, x: Any, indices: Any, axis: int) -> Any: ...
    def transpose(self, x: Any, axes: tuple[int, ...]) -> Any: ...
    def add(self, a: Any, b: Any) -> Any: ...

    def take_or_fill(self, x: Any, indices: Any, axis: int) -> Any:
        """With zeros where an index is FILL."""

    def add_at(self, x: Any, indices: Any, size: int, axis: int) -> Any:
        """Adds each place of x to its index's, of `size`. 16-bit floats are added in float32."""


_caches = Cache()  # of the operations without fixed indices


class Op(ABC):
    """A linear function of x, or of x and an addend. torch.compile traces making one."""

    operand: ClassVar[Literal["addend", "indices", None]] = None  # what a second array is to it
    order: Order | None = None  # its fixed indices
    sums = False  # whether it needs to know the dtype
    settings: tuple[Any, ...] = ()  # all else that it was made from

    @abstractmethod
    def result(self, x: Array, operand: Array, /) -> tuple[int, ...]:
        """The result's shape. Raises if the arrays do not suit it."""

    @abstractmethod
    def lower(self, x: Layout, operand: Any, y: Layout, dtype: object, /) -> Piece:
        """The work for the kernels, given the layouts of arrays that suit it."""

    @abstractmethod
    def eager(self, library: Primitives, x: Any, operand: Any, /) -> Any: ...

    @abstractmethod
    def adjoint(self) -> "Op | None":
        """What its backward pass applies to the gradient; None if both terms get that as it is."""

    @abstractmethod
    def batched(self, rank: int) -> "Op":
        """The same for a stack of arrays of this rank."""

    @property
    def applied(self) -> Order | None:
        """The indices that its piece's lookup stands for."""
        return self.order

    @cached_property
    def caches(self) -> tuple[Cache, Cache]:
        """The executor's calls and formulas. Equal operations share them, until the indices go."""
        owner, key = self.order.caches if self.order else _caches, (type(self), self.settings)
        return owner.get(key) or owner.add(key, (Cache(), Cache()))  # type: ignore[no-any-return]
