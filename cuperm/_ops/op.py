"""An `Op` describes one operation on arrays, for the back ends, autograd and the executor."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple, Protocol

from cuperm._cache import Cache
from cuperm._indices.static import StaticIndices
from cuperm._layout import Layout
from cuperm._task import AnyTask, DeviceIndices

Array = Any  # an array, or anything with its shape, dtype and device
Operands = tuple[Array, ...]  # a call's inputs after x, as `Op.operands` names them
Dtypes = Mapping[str, object]  # by the names of the arrays
Shape = tuple[int, ...]
Caller = Callable[["Op", Array, Operands], Array]  # applies an operation
# The public argument `check`, or "buffer": an assertion whose error speaks of a Permute's buffer
Check = bool | Literal["assert", "buffer"]


class Operand(NamedTuple):
    """An input besides x."""

    name: str  # by which `lower` gets its layout, and a program's `Ref` its address
    argument: str  # what error messages call it
    is_indices: bool = False  # otherwise it holds values, and must be an array of x's library


class Reading(NamedTuple):
    """How one array of device indices is read. `DeviceIndices` explains the members."""

    pad: int | None = None
    check: Check = False
    is_owned: bool = False
    is_clean: bool = False
    wraps: bool = True  # otherwise a negative index is out of range, as in most of torch

    def unchecked(self) -> "Reading":
        """For a backward pass, since the forward pass has checked."""
        return Reading(self.pad, False, self.is_owned, self.is_clean, self.wraps)

    def on_device(self, layout: Layout, dtype: object, permutes: bool = False) -> DeviceIndices:
        return DeviceIndices(
            layout,
            is_signed=self.wraps and "uint" not in str(dtype),
            permutes=permutes,
            pad=self.pad,
            checks=self.check is True,
            asserts=isinstance(self.check, str),
            is_owned=self.is_owned,
            is_clean=self.is_clean,
        )


class Primitives(Protocol):
    """An array library's own functions, for where no kernel runs. Each gives a new array."""

    @property
    def xp(self) -> Any:
        """The library's module, for the functions in which torch and NumPy agree."""

    def take(self, x: Any, indices: Any, axis: int) -> Any: ...
    def transpose(self, x: Any, axes: tuple[int, ...]) -> Any: ...
    def add(self, a: Any, b: Any) -> Any: ...

    def take_or_fill(self, x: Any, indices: Any, axis: int) -> Any:
        """With zeros where an index is FILL."""

    def add_at(self, x: Any, indices: Any, size: int, axis: int) -> Any:
        """Sums x by index into `size` positions. 16-bit floats are added in float32."""

    def positions(self, indices: Any, size: int, pad: int | None) -> Any:
        """A caller's indices as int64 from the front, with FILL for the pad or if out of range."""

    def inverted(self, positions: Any, axis: int) -> Any: ...
    def take_along(self, x: Any, positions: Any, axis: int) -> Any: ...
    def take_along_or_fill(self, x: Any, positions: Any, axis: int) -> Any: ...

    def reduce_at(self, totals: Any, positions: Any, terms: Any, axis: int, reduce: str) -> Any:
        """The "sum" or "max" of totals and terms. It may update `totals` and return them."""

    def cast(self, x: Any, dtype: Any) -> Any:
        """It may return x itself."""

    def raw(self, x: Any) -> Any:
        """A view of x that can be indexed and assigned to, whatever its dtype."""

    def is_concrete(self, x: Any) -> bool:
        """Whether no tracer is watching, so that a loop may depend on x's shape."""


class Calls(Cache):
    """The executor's calls by key, its `families` of keys, and the pattern that served last."""

    __slots__ = ("families", "latest")

    def __init__(self) -> None:
        super().__init__()
        self.families = Cache()
        self.latest: Any = None


_calls = Cache()  # of the operations that have no static indices


class Op(ABC):
    """A function of x and of any operands. torch.compile traces making one.

    Methods with `*operands` take an array for each member of `operands`, which a subclass names.
    """

    operands: tuple[Operand, ...] = ()
    readings: tuple[Reading, ...] = ()  # of its device indices
    indexed: tuple[str, ...] = ("indices", "source")  # the input that each reading is for
    input_name, output_name = "x", "out"  # in error messages
    static: StaticIndices | None = None
    settings: tuple[Any, ...] = ()  # the arguments of its torch operator after arrays and constant
    axis: Any = None  # the one axis that it reorders, if there is one
    check: Check = False  # how its device indices are checked
    permutes = False  # its device indices must be a permutation
    sums = False  # it needs to know the dtype
    widens = False  # its reference converts any integers itself, so it needs their true dtype
    updates = False  # it reads `out` too, and leaves parts of it as they are
    is_linear = True  # in x and its other values together, so that `adjoint` is its backward pass
    extents: Shape = ()  # those that the inputs do not decide. They are part of each call's key.
    dtype: Any = None  # of the result, if that is not x's
    is_exportable = True  # its torch operator means the same in another process

    @abstractmethod
    def result(self, x: Array, /, *operands: Any, **_: Any) -> Shape:
        """The result's shape. Raises if the arrays do not suit the operation."""

    @abstractmethod
    def lower(self, dtypes: Dtypes, /, *_: Any, **layouts: Any) -> AnyTask:
        """The work for the kernels, from the layouts of x, y and each operand, by name."""

    def reference(self, library: Primitives, x: Any, /, *operands: Any, **_: Any) -> Any:
        """The result, by the array library's own functions.

        Only an operation that no public function applies may lack this and `batched`.
        """
        raise NotImplementedError

    def adjoint(self, shape: Sequence[int], /) -> "Op | None":
        """The operation that maps y's gradient, by the same indices, to an x of this shape.

        None if each input gets that gradient as it is.
        """
        return None

    def batched(self, call: Caller, count: int, x: Any, /, *operands: Any, **_: Any) -> Any:
        """The result under `vmap`. Each input has a new first axis, of extent `count` or 1."""
        raise NotImplementedError

    def side_outputs(self, x: Array, /, *operands: Any) -> dict[str, Array]:
        """The name of each output besides y, and an input whose shape and dtype it has."""
        return {}

    def separately(self, call: Caller, x: Any, operands: Operands) -> tuple[Any, ...]:
        """The result and the side outputs, by operations that have no side outputs."""
        return (call(self, x, operands),)

    def resized(self, extents: Shape) -> "Op":
        """The same operation with other `extents`."""
        return self

    def with_readings(self, readings: tuple[Reading, ...]) -> "Op":
        return self

    def lengths(self, x: Array, /, *operands: Any) -> tuple[int, ...]:
        """For each reading, the length of the axis that those indices index."""
        return (x.shape[self.axis],)

    def arguments(self, operands: Operands, constant: str) -> tuple[Any, ...]:
        """Those of its torch operator, after x. `constant` is the name of any that it has."""
        return *operands, *([constant] if constant else []), *self.settings

    def map_indices(self, function: Callable[[Any, str], Any], operands: Operands) -> Operands:
        """Replaces each operand that holds indices by `function(operand, argument)`."""
        pairs = zip(self.operands, operands, strict=True)
        return tuple([function(a, o.argument) if o.is_indices else a for o, a in pairs])

    def through_host(self, x: Array, /, *operands: Any, **_: Any) -> Operands:
        """The operands, with indices from anywhere as checked NumPy arrays, for `unchecked`."""
        return operands

    def partly_through_host(
        self, x: Array, operands: Operands, stays: Callable[[Any], bool]
    ) -> "tuple[Op, Operands]":
        """Like `through_host` with the operation to match, but it may skip indices that `stays`."""
        return self.unchecked, self.through_host(x, *operands)

    def as_meant(self, indices: Any) -> Any:
        """Removes wrappers that carry no meaning from indices in any form."""
        return indices

    def in_bounds(self, library: Primitives, x: Any, /, *operands: Any, **_: Any) -> Operands:
        """The operands as `reference` needs them, unless it is only traced."""
        return operands

    def copying(self, indices: Any) -> "Op | None":
        """The same operation with a copy of the indices as a side output, if autograd needs one."""
        return None

    @cached_property
    def unchecked(self) -> "Op":
        """The same operation for copies of its indices that the host has checked."""
        return self.with_readings(tuple([Reading(each.pad) for each in self.readings]))

    @property
    def applied(self) -> StaticIndices | None:
        """The static indices that its task's lookup stands for."""
        return self.static

    @property
    def constant(self) -> Any:
        """What its torch operator takes by name, as a string."""
        return self.static

    @property
    def is_warm(self) -> bool:
        """Whether its static indices have been in a call."""
        return self.static is not None and any([*self.static.calls.values()])

    @cached_property
    def calls(self) -> Calls:
        """The cache of calls, which equal operations share. It dies with any static indices."""
        return self.calls_for(self.settings)

    def calls_for(self, settings: tuple[Any, ...]) -> Calls:
        owner = self.static.calls if self.static else _calls
        key = type(self), self.readings, settings
        found: Calls | None = owner.get(key)
        return owner.add(key, Calls()) if found is None else found

    @cached_property
    def cpu_calls(self) -> Cache:
        """What a back end keeps for the layouts that it has checked where no kernel runs."""
        return Cache()

    @cached_property
    def adjoints(self) -> Cache:
        """Adjoints by the shape of x. Autograd keeps them here, so each finds its calls once."""
        return Cache()
