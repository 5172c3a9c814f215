"""Runs a function so that it can neither read mutable state nor leave side effects.

What runs is a copy of the function, with proxies for its globals, closure and defaults, and with
traced arrays.
"""

import dis
from collections.abc import Callable, Iterator
from functools import partial
from inspect import isroutine
from operator import getitem
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from cuperm._functions import copy
from cuperm._fuse.errors import RefusedError, UnprovenError
from cuperm._fuse.examples import Examples, UserCall
from cuperm._fuse.tracing import moves
from cuperm._fuse.tracing.arrays import Trace, Traced, mapped, unwrapped
from cuperm._index_map import IndexMap
from cuperm._permutation import Permutation

MAX_LIST_ITEMS = 64  # An outside list must be short, because each call compares every item.

_ABSENT = object()


class Sandbox:
    def __init__(self, call: UserCall, arrays: Examples) -> None:
        self.trace, self._user_call = Trace(arrays, self._admitted), call
        self._arrays = arrays
        # For each outside value that the function has read, a getter and the value that it returned
        self.guards: dict[object, tuple[Callable[[], object], object]] = {}
        self._proxies: dict[int, _Proxy] = {}
        # The function's copies of outside lists, each with its original contents
        self._lists: list[tuple[list[Any], list[Any]]] = []

    def __call__(self, x: Any) -> Any:
        function, args, kwargs = self._user_call
        try:
            name = getattr(function, "__name__", "self")
            args = self._admitted(args, "an argument", False)
            kwargs = {key: self._admitted(each, key, False) for key, each in kwargs.items()}
            y = self._admitted(function, name)(self.trace.input(x), *args, **kwargs)
        except Exception as error:
            is_known = isinstance(error, RefusedError | UnprovenError)
            if is_known or self._arrays.is_out_of_memory(error):
                raise
            raise UnprovenError(f"raises {error!r} on an example") from None
        if any([*map(id, copied)] != [*map(id, held)] for copied, held in self._lists):
            raise UnprovenError("changes a list outside itself")
        return mapped(unwrapped, y)

    def _admitted(self, value: Any, name: str, is_guarded: bool = True) -> Any:
        """Returns what the function gets instead of an outside value. Raises if it is mutable."""
        admitted = partial(self._admitted, name=name, is_guarded=is_guarded)
        if moves.is_harmless(value):
            return value
        if type(value) is slice:
            return slice(*admitted((value.start, value.stop, value.step)))
        if _is_plain_tuple(value):
            return getattr(value, "_make", tuple)(map(admitted, value))
        if type(value) is list and (len(value) <= MAX_LIST_ITEMS or not is_guarded):
            if is_guarded:
                value = [self._read(getitem, value, at) for at in range(self._read(len, value))]
            copied = [*map(admitted, value)]
            self._lists.append((copied, copied.copy()))
            return copied
        if type(value) in (Permutation, IndexMap):
            return Traced(self.trace, value)
        is_code = isinstance(value, ModuleType | type | partial) or isroutine(value)
        if is_code or moves.name_of(value):
            return self._proxies.setdefault(id(value), _Proxy(self, value, name))
        raise UnprovenError(f"reads {name}, a {type(value).__name__} that may change")

    def _read(self, getter: Any, owner: Any, *rest: Any) -> Any:
        """Reads an outside value, and records a guard so that later calls can compare it."""
        read = partial(getter, owner, *rest)
        return self.guards.setdefault((getter, id(owner), rest), (read, read()))[1]

    def _entries(self, named: dict[str, Any] | None) -> dict[str, Any]:
        if named is not None:
            self._read(len, named)
        return {
            name: self._admitted(self._read(dict.get, named, name), name) for name in named or ()
        }

    def attribute(self, owner: Any, owners_name: str, name: str) -> Any:
        if (value := self._read(getattr, owner, name, _ABSENT)) is _ABSENT:
            raise AttributeError(name)
        return self._admitted(value, f"{owners_name}.{name}")

    def call(self, function: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if type(function) is partial:
            inner, first = (self._admitted(each, name) for each in (function.func, function.args))
            return inner(*first, *args, **self._entries(function.keywords) | kwargs)
        if type(function).__module__ == "cuperm._fuse":
            y = self._admitted(function.__wrapped__, name)(*args, **kwargs)
            return self.trace.call("cuperm.copy", copy, y)
        if function is isinstance:
            value, kinds = mapped(lambda each: unwrapped(_unproxied(each)), args)
            # The real x may be a Parameter, but an example never is.
            if "Parameter" not in repr(kinds):
                return isinstance(value, kinds)
        if function is __import__:
            module, _, _, *rest = args
            return self._admitted(__import__(module, None, None, *rest), module)
        if whose := moves.generator_of(function, *mapped(unwrapped, (args, kwargs))):
            raise RefusedError(f"draws from {whose} global random generator")
        if known := moves.name_of(function):
            return self.trace.call(known, function, *args, **kwargs)
        if type(function) is FunctionType and moves.home_of(function) not in moves.LIBRARIES:
            return self._copied(function)(*args, **kwargs)
        raise UnprovenError(f"calls {name}, which may have or depend on state")

    def _copied(self, function: Any) -> FunctionType:
        parts = "__code__", "__defaults__", "__kwdefaults__"
        code, defaults, named = (self._read(getattr, function, part) for part in parts)
        names = {"__builtins__": {"__import__": self._admitted(__import__, "import")}}
        for name in _globals_of(code, code.co_freevars):
            if (value := self._read(dict.get, function.__globals__, name, _ABSENT)) is _ABSENT:
                value = self._read(dict.get, function.__builtins__, name, _ABSENT)
            if value is not _ABSENT:
                names[name] = self._admitted(value, name)
        cells = [
            CellType(self._admitted(self._read(getattr, cell, "cell_contents"), name))
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True)
        ]
        defaults = self._admitted(defaults, "a default argument")
        copied = FunctionType(code, names, None, defaults, tuple(cells))
        copied.__kwdefaults__ = self._entries(named)
        return copied


class _Proxy:
    """A proxy for a module, class or function. It only allows attribute reads and calls."""

    __slots__ = ("_name", "_sandbox", "_value")

    def __init__(self, sandbox: Sandbox, value: Any, name: str) -> None:
        self._sandbox, self._value, self._name = sandbox, value, name

    def __getattr__(self, name: str) -> Any:
        return self._sandbox.attribute(self._value, self._name, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._sandbox.call(self._value, self._name, *args, **kwargs)

    def __repr__(self) -> str:
        return repr(self._value)


def _unproxied(value: Any) -> Any:
    return value._value if isinstance(value, _Proxy) else value


def _is_plain_tuple(value: Any) -> bool:
    """Tests for a tuple, or a named tuple without methods, which would run outside the sandbox."""
    if (kind := type(value)).__bases__ != (tuple,) or not hasattr(kind, "_fields"):
        return kind is tuple
    return all(name[0] == "_" or name in kind._fields for name in vars(kind))


def _globals_of(code: CodeType, outer: tuple[str, ...]) -> Iterator[str]:
    """Yields the global names that this code and its nested functions read.

    Raises for instructions that the sandbox cannot contain. `outer` holds the closure's names.
    """
    for step in dis.get_instructions(code):
        kind, name = step.opname, step.argval
        action, _, target = kind.partition("_")
        is_outside = target in ("GLOBAL", "ATTR") or (target == "DEREF" and name in outer)
        if action in ("STORE", "DELETE") and is_outside:
            raise UnprovenError(f"assigns to {name}")
        if kind == "PUSH_EXC_INFO":  # A handler could swallow an error that a proxy raises.
            raise UnprovenError("has a try or with statement")
        if kind in ("LOAD_ATTR", "LOAD_METHOD") and name.startswith("__") and name != "__name__":
            raise UnprovenError(f"reads {name}")
        if kind in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield name
        elif isinstance(name, CodeType):
            yield from _globals_of(name, outer)
