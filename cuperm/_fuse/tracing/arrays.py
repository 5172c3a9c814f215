"""Proxies for the arrays of any library, which track what happens to the input's values."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from inspect import isroutine
from operator import attrgetter
from types import MethodWrapperType
from typing import Any

import numpy as np

from cuperm._dynamo import is_imported
from cuperm._fuse.errors import RefusedError, UnprovenError
from cuperm._fuse.examples import Examples
from cuperm._fuse.tracing import moves


class Trace:
    """A record of what a function has done. `admit` checks any result that is not an array."""

    def __init__(self, arrays: Examples, admit: Callable[[Any, str], Any]) -> None:
        self._arrays, self._admit = arrays, admit
        self.suspects: dict[str, None] = {}  # The calls that may have done more than move values
        self.overwrites = self.detaches = False
        # An origin identifies a block of memory. These may hold the input's values.
        self._tainted: set[object] = {self}

    def input(self, x: Any) -> "Traced":
        return Traced(self, x, frozenset([self]))

    def call(self, name: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Runs and records one library call. `name` has the form that `moves.name_of` returns."""
        roles = moves.roles_of(name, function)
        moved, others = _by_role(roles or "", args, kwargs)
        arrays = [each for each in moved + others if isinstance(each, Traced)]
        if roles is None and (not arrays or moves.UNSAFE.search(name.rpartition(".")[2])):
            raise UnprovenError(f"calls {name}, which may have or depend on state")
        if any(callable(each) and not isinstance(each, Traced | type) for each in moved + others):
            raise UnprovenError(f"passes a function to {name}")
        if data := [each._array for each in arrays if self._holds_data(each)]:
            self._check_call(name, bool(moved), others, kwargs)

        with nullcontext() if roles or not is_imported("torch") else _refusing_draws():
            result = function(*mapped(unwrapped, args), **mapped(unwrapped, kwargs))
        if data and (roles or "").count("m") > 1 and isinstance(target := moved[0], Traced):
            self.overwrites = True
            if result is None or result is target._array:
                self._tainted |= target._origins
                self._check_result(target._array, data, name)
        return mapped(partial(self._wrapped, name, arrays, data), result)

    def _check_call(self, name: str, is_move: bool, others: list[Any], kwargs: Any) -> None:
        """Checks a call that receives the input's values. `others` are its unmoved arguments."""
        controls = [each._array for each in others if self._holds_data(each)]
        # Used as indices, the values of an example would be out of range.
        if is_move and any("bool" not in str(each.dtype) for each in controls):
            if moves.LOOKUPS.match(name.rpartition(".")[2]):
                raise RefusedError(f"depends on the values, which it gives {name} as indices")
            raise UnprovenError(f"lets its input's values control {name}")
        words = {each for each in others if isinstance(each, str)}
        has_other_mode = moves.WITH_MODES.search(name) and not words.issubset(moves.MODES)
        stats = name == "IndexMap.adjoint" and others[0]._array._static.stats
        sums = stats and stats.repeats
        # An offset that follows the sizes and strides counts from the start of x's whole storage.
        has_offset = name.endswith("as_strided") and len(others) % 2
        if controls or has_other_mode or has_offset or "out" in kwargs or sums:
            self.suspects[name] = None

    def _wrapped(self, name: str, inputs: list["Traced"], data: list[Any], result: Any) -> Any:
        if not (hasattr(result, "__dlpack__") or (data and isinstance(result, np.generic))):
            return self._admit(result, f"the result of {name}")
        if data:
            self._check_result(result, data, name)
        elif getattr(result, "requires_grad", False):
            raise UnprovenError("makes a tensor that requires grad")
        for each in inputs:
            if each._array is result:
                return each
        # A constant array may be a view of any array that it was made from.
        origins = [self] if data else [object(), *(o for each in inputs for o in each._origins)]
        return Traced(self, result, frozenset(origins))

    def _holds_data(self, value: object) -> bool:
        return isinstance(value, Traced) and not self._tainted.isdisjoint(value._origins)

    def _check_result(self, result: Any, data: list[Any], name: str) -> None:
        """Records whether a result was cast, moved to another device or library, or detached."""
        is_like = isinstance(result, np.generic) or self._arrays.is_like(result)
        if not is_like or result.dtype != self._arrays.dtype:
            self.suspects[name] = None
        elif any(getattr(each, "requires_grad", False) for each in data):
            self.detaches |= not result.requires_grad


def _by_role(roles: str, args: Any, kwargs: Any) -> tuple[list[Any], list[Any]]:
    """Returns the moved arguments, and the other arguments of which more than the shape is read."""
    moved, others = list[Any](), list[Any]()
    for key, value in (*enumerate(args), *kwargs.items()):
        keyword_role = roles[-1:] if key in moves.ARRAY_KEYWORDS else ""
        role = roles[key : key + 1] if isinstance(key, int) else keyword_role
        if role != "s":
            mapped((moved if role == "m" else others).append, value)
    return moved, others


class Traced:
    """A proxy for an array, a `Permutation` or an `IndexMap`. Every use goes through its trace."""

    __slots__ = ("_array", "_origins", "_trace")
    __array_ufunc__ = None  # This makes NumPy scalars defer to the proxy's operators.

    def __init__(self, trace: Trace, array: Any, origins: frozenset[object] = frozenset()) -> None:
        self._trace, self._array, self._origins = trace, array, origins

    def __getattr__(self, name: str) -> Any:
        full_name = f"{type(self._array).__name__}.{name}"
        if isroutine(value := getattr(self._array, name)) or isinstance(value, MethodWrapperType):
            return partial(self._trace.call, full_name, getattr(type(self._array), name), self)
        if name not in moves.ATTRIBUTES:
            raise UnprovenError(f"reads {full_name}")
        return self._trace.call(full_name, attrgetter(name), self)

    def __iter__(self) -> Iterator[Any]:
        yield from self._trace.call("array.__iter__", tuple, self)


def _forward(name: str) -> None:
    def method(self: Traced, /, *args: Any, **kwargs: Any) -> Any:
        return self.__getattr__(name)(*args, **kwargs)

    setattr(Traced, name, method)


_BINARY = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()  # noqa: SIM905
_OTHERS = """abs bool call complex contains eq float format ge getitem gt index int invert le len lt
    ne neg pos repr setitem str""".split()  # noqa: SIM905
for _name in (*(f"{side}{name}" for name in _BINARY for side in ("", "r", "i")), *_OTHERS):
    _forward(f"__{_name}__")


def unwrapped(value: Any) -> Any:
    return value._array if isinstance(value, Traced) else value


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Applies the function to every leaf of nested slices, dictionaries, tuples and lists."""
    if isinstance(value, slice):
        return slice(*mapped(function, (value.start, value.stop, value.step)))
    if type(value) is dict:
        return {name: mapped(function, each) for name, each in value.items()}
    if isinstance(value, tuple | list) and type(value).__name__ != "Size":
        return getattr(value, "_make", type(value))([mapped(function, each) for each in value])
    return function(value)


def _refusing_draws() -> Any:
    from cuperm._fuse.examples.torch_tensors import RefusingDraws

    return RefusingDraws()
