"""One value for each thing that can be done to an array. Every layer takes it as it is."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

from cuperm._cache import Cache
from cuperm._indices.static import StaticIndices
from cuperm._layout import Layout
from cuperm._task import Task

Array = Any  # an array, or anything with its shape, dtype and device


class Dtypes(NamedTuple):
    x: object
    operand: object = None


class Primitives(Protocol):
    """A library's own functions, for where no kernel runs. Each gives a new array."""

    def take(self, x: Any, indices: Any, axis: int) -> Any: ...
    def transpose(self, x: Any, axes: tuple[int, ...]) -> Any: ...
    def add(self, a: Any, b: Any) -> Any: ...

    def take_or_fill(self, x: Any, indices: Any, axis: int) -> Any:
        """With zeros where an index is FILL."""

    def add_at(self, x: Any, indices: Any, size: int, axis: int) -> Any:
        """Adds each place of x to its index's, of `size`. 16-bit floats are added in float32."""

    def places(self, indices: Any, size: int, pad: int | None) -> Any:
        """Given indices as int64 from the front, with FILL for the pad and any out of range."""

    def inverted(self, places: Any, axis: int) -> Any: ...
    def take_along(self, x: Any, places: Any, axis: int) -> Any: ...
    def take_along_or_fill(self, x: Any, places: Any, axis: int) -> Any: ...


class Families(Cache):
    """By family of calls. `latest` is the executor's note of the pattern that served last."""

    latest: Any = None


_caches = Cache()  # of the operations without fixed indices


class Op(ABC):
    """A linear function of x, or of x and an addend. torch.compile traces making one."""

    operand: ClassVar[Literal["addend", "indices", None]] = None  # what a second array is to it
    order: StaticIndices | None = None  # its fixed indices
    sums = False  # whether it needs to know the dtype
    keeps = False  # whether it also copies its operand
    shape: tuple[int, ...] | None = None  # of the result, if the arrays do not decide it
    settings: tuple[Any, ...] = ()  # all else that it was made from

    @abstractmethod
    def result(self, x: Array, operand: Array, /) -> tuple[int, ...]:
        """The result's shape. Raises if the arrays do not suit it."""

    @abstractmethod
    def lower(self, x: Layout, operand: Any, y: Layout, dtypes: Dtypes, /) -> Task:
        """The work for the kernels, given the layouts of arrays that suit it."""

    @abstractmethod
    def reference(self, library: Primitives, x: Any, operand: Any, /) -> Any: ...

    @abstractmethod
    def adjoint(self, shape: Sequence[int], /) -> "Op | None":
        """What takes the gradient to an x of this shape; None if both terms get it as it is."""

    @abstractmethod
    def batched(self, rank: int) -> "Op":
        """The same for a stack of arrays of this rank."""

    def into(self, shape: tuple[int, ...]) -> "Op":
        """The same with another `shape`, if it has one."""
        return self

    @property
    def applied(self) -> StaticIndices | None:
        """The indices that its piece's lookup stands for."""
        return self.order

    @property
    def is_warm(self) -> bool:
        """Whether its fixed indices have been in a call."""
        return self.order is not None and any(calls for calls, _ in [*self.order.caches.values()])

    @cached_property
    def caches(self) -> tuple[Cache, Families]:
        """The executor's calls and formulas. Equal operations share them, until the indices go."""
        return self.caches_for(self.settings)

    def caches_for(self, settings: tuple[Any, ...]) -> tuple[Cache, Families]:
        owner, key = self.order.caches if self.order else _caches, (type(self), settings)
        return owner.get(key) or owner.add(key, (Cache(), Families()))  # type: ignore[no-any-return]
