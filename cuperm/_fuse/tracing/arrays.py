"""Stand-ins for the arrays of any library, which note what becomes of one input's values."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from inspect import isroutine
from operator import attrgetter
from types import MethodWrapperType
from typing import Any

import numpy as np

from cuperm._dynamo import is_imported
from cuperm._fuse.examples import Examples, RefusedError, UnvouchedError
from cuperm._fuse.tracing import moves


class Trace:
    """What a function has been seen to do. `admit` vets any result that is no array."""

    def __init__(self, arrays: Examples, admit: Callable[[Any, str], Any]) -> None:
        self._arrays, self._admit = arrays, admit
        self.suspects: dict[str, None] = {}  # the calls that may have done more than move values
        self.overwrites = self.detaches = False
        self._tainted: set[object] = {self}  # the origins whose memory may hold those values

    def input(self, x: Any) -> "Traced":
        return Traced(self, x, frozenset([self]))

    def call(self, name: str, function: Any, /, *arguments: Any, **options: Any) -> Any:
        """`name` is as `moves.name_of` gives it."""
        roles = moves.roles_of(name, function)
        moved, others = _by_role(roles or "", arguments, options)
        arrays = [each for each in moved + others if isinstance(each, Traced)]
        if roles is None and (not arrays or moves.UNSAFE.search(name.rpartition(".")[2])):
            raise UnvouchedError(f"calls {name}, which may have or depend on state")
        if any(callable(each) and not isinstance(each, Traced | type) for each in moved + others):
            raise UnvouchedError(f"passes a function to {name}")
        if data := [each._array for each in arrays if self._holds_data(each)]:
            self._judge(name, bool(moved), others, options)

        with nullcontext() if roles or not is_imported("torch") else _refusing_draws():
            result = function(*mapped(unwrapped, arguments), **mapped(unwrapped, options))
        if data and (roles or "").count("m") > 1 and isinstance(target := moved[0], Traced):
            self.overwrites = True
            if result is None or result is target._array:
                self._tainted |= target._origins
                self._note(target._array, data, name)
        return mapped(partial(self._wrapped, name, arrays, data), result)

    def _judge(self, name: str, is_move: bool, others: list[Any], options: Any) -> None:
        """A call that meets the input's values. `others` are the arguments that are not moved."""
        steering = [each._array for each in others if self._holds_data(each)]
        # An example's values would make indices that are out of range.
        if is_move and any("bool" not in str(each.dtype) for each in steering):
            if moves.LOOKUPS.match(name.rpartition(".")[2]):
                raise RefusedError(f"depends on the values, which it gives {name} as indices")
            raise UnvouchedError(f"lets its input's values steer {name}")
        words = {each for each in others if isinstance(each, str)}
        has_other_mode = moves.WITH_MODES.search(name) and not words.issubset(moves.MODES)
        stats = name == "IndexMap.adjoint" and others[0]._array._static.stats
        sums = stats and stats.repeats
        # An offset, after the sizes and strides, counts from the start of x's whole storage.
        has_offset = name.endswith("as_strided") and len(others) % 2
        if steering or has_other_mode or has_offset or "out" in options or sums:
            self.suspects[name] = None

    def _wrapped(self, name: str, given: list["Traced"], data: list[Any], result: Any) -> Any:
        if not (hasattr(result, "__dlpack__") or (data and isinstance(result, np.generic))):
            return self._admit(result, f"the result of {name}")
        if data:
            self._note(result, data, name)
        elif getattr(result, "requires_grad", False):
            raise UnvouchedError("makes a tensor that requires grad")
        for each in given:
            if each._array is result:
                return each
        # A constant may be a view of any that it was made from.
        origins = [self] if data else [object(), *(o for each in given for o in each._origins)]
        return Traced(self, result, frozenset(origins))

    def _holds_data(self, value: object) -> bool:
        return isinstance(value, Traced) and not self._tainted.isdisjoint(value._origins)

    def _note(self, result: Any, data: list[Any], name: str) -> None:
        is_like = isinstance(result, np.generic) or self._arrays.is_like(result)
        if not is_like or result.dtype != self._arrays.dtype:
            self.suspects[name] = None
        elif any(getattr(each, "requires_grad", False) for each in data):
            self.detaches |= not result.requires_grad


def _by_role(roles: str, arguments: Any, options: Any) -> tuple[list[Any], list[Any]]:
    """What is moved, and all else of which more than the shape is read."""
    moved, others = list[Any](), list[Any]()
    for key, value in (*enumerate(arguments), *options.items()):
        keyword_role = roles[-1:] if key in moves.ARRAY_KEYWORDS else ""
        role = roles[key : key + 1] if isinstance(key, int) else keyword_role
        if role != "s":
            mapped((moved if role == "m" else others).append, value)
    return moved, others


class Traced:
    """An array, a `Permutation` or an `IndexMap`. All that is done with it goes by its trace."""

    __slots__ = ("_array", "_origins", "_trace")
    __array_ufunc__ = None  # so that NumPy's scalars leave their operators to it

    def __init__(self, trace: Trace, array: Any, origins: frozenset[object] = frozenset()) -> None:
        self._trace, self._array, self._origins = trace, array, origins

    def __getattr__(self, name: str) -> Any:
        full_name = f"{type(self._array).__name__}.{name}"
        if isroutine(value := getattr(self._array, name)) or isinstance(value, MethodWrapperType):
            return partial(self._trace.call, full_name, getattr(type(self._array), name), self)
        if name not in moves.ATTRIBUTES:
            raise UnvouchedError(f"reads {full_name}")
        return self._trace.call(full_name, attrgetter(name), self)

    def __iter__(self) -> Iterator[Any]:
        yield from self._trace.call("array.__iter__", tuple, self)


def _forward(name: str) -> None:
    def method(self: Traced, /, *arguments: Any, **options: Any) -> Any:
        return self.__getattr__(name)(*arguments, **options)

    setattr(Traced, name, method)


_BINARY = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()  # noqa: SIM905
_OTHERS = """abs bool call complex contains eq float format ge getitem gt index int invert le len lt
    ne neg pos repr setitem str""".split()  # noqa: SIM905
for _name in (*(f"{side}{name}" for name in _BINARY for side in ("", "r", "i")), *_OTHERS):
    _forward(f"__{_name}__")


def unwrapped(value: Any) -> Any:
    return value._array if isinstance(value, Traced) else value


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """With the function applied to all that is in its containers."""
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
