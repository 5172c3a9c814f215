"""The `fuse` decorator."""

import inspect
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial, update_wrapper, wraps
from pkgutil import resolve_name
from typing import Any

import numpy as np

from cuperm._cache import Cache
from cuperm._dynamo import is_compiling
from cuperm._functions import copy
from cuperm._fuse.examples import Examples, RefusedError, UnvouchedError, examples_for
from cuperm._fuse.learned import Learned, Way
from cuperm._reordering import Reordering

MAX_LEARNED = 256

# Learning takes as long as hundreds of calls save, so calls that reuse it must pay for it. The unit
# is one learning. A new shape that finds no credit runs the function itself.
CREDIT, FIRST_REUSE, REUSE = 16.0, 3 / 4, 1 / 256
SIGHTINGS = 64  # after which a shape is learned even so
EVICTING = 4096  # calls that must have gone unfused, before one shape takes another's place
# After so many misses in a row, calls are skipped between look-ups, which cost a small one 15%.
STREAK, SKIPS = 64, 22

_ABSENT = object()
_PLAIN = (type(None), bool, int, str)
_NO_METHOD = (
    "fuse takes neither a bound method nor a Module, since what it reads of self may change; "
    "fuse a function or a staticmethod, and pass it those values"
)
_kinds: dict[type, type[Examples]] = {}


def fuse(fn: Callable[..., Any]) -> "Fused":
    """Makes a function that only moves the elements of an array cost one pass over memory.

    `fn` takes one array first and returns one of the same dtype, each element a copy of an input
    element or zero. Further arguments are None, numbers, strings, a `Permutation` or an `IndexMap`,
    and tuples or lists of them. The result is fresh and C-contiguous, or goes to `out=`.

    The result and the side effects are always those of `fn`. It is fused if a trace shows only
    moves and all that it reads is immutable, and raises ValueError if it visibly computes. Any
    other function runs as it is, with one warning. `explain` says which.

    >>> import numpy as np
    >>> @fuse
    ... def shifted(x, by=1):
    ...     return np.pad(x[::-1], (by, 0))[:-by]
    >>> shifted(np.array([1, 2, 3, 4]))
    array([0, 4, 3, 2])
    """
    inner = fn
    while isinstance(inner, partial):
        inner = inner.func
    if not callable(fn):
        raise TypeError(f"fn is of type {type(fn).__name__}; it must be a function")
    if inspect.ismethod(inner) or hasattr(type(inner), "register_buffer"):
        raise TypeError(_NO_METHOD)
    parameters: Any = ()
    with suppress(ValueError):  # a built-in function may have no signature
        parameters = inspect.signature(fn).parameters
    if "out" in parameters:
        raise TypeError("fn has a parameter called out, which the fused function needs itself")
    return Fused(fn, next(iter(parameters), None))


def _frozen(value: Any) -> Any:
    """A key that tells 1 from True, 0.0 from -0.0, and a list from a tuple."""
    if (kind := type(value)) in _PLAIN or isinstance(value, Reordering):
        return kind, value
    if isinstance(value, tuple | list):
        return kind, *map(_frozen, value)
    if kind is float or isinstance(value, np.number | np.bool_):
        return kind, repr(value)
    raise TypeError(
        f"an argument after the array is of type {kind.__name__}; each must be None, a number, a "
        "str, a Permutation, an IndexMap, or a tuple or list of them"
    )


class Fused:
    """A function, and all that it has been found to do."""

    def __init__(self, fn: Callable[..., Any], first: str | None) -> None:
        update_wrapper(self, fn)
        self._fn, self._first, self._name = fn, first, getattr(fn, "__name__", "the function")
        self._learned, self._sightings, self._credit = Cache(MAX_LEARNED), Cache(), CREDIT
        self._skips = self._streak = self._unfused = 0
        self._due_warning, self._has_warned = "", False
        self._is_pure = True  # which is presumed of a new shape, until any has been doubted
        # A checkpoint counts the tensors that each of its two runs saves, so the first call decides
        # for good: hooks see all of them and nothing is fused under a hook, or they see none.
        self._shows_saved: bool | None = None

    def __call__(self, x: Any = _ABSENT, /, *further: Any, out: Any = None, **options: Any) -> Any:
        if x is _ABSENT:
            if self._first is None or self._first not in options:
                raise TypeError(f"{self._name} needs an array as its first argument")
            x = options.pop(self._first)
        if is_compiling():
            y = examples_for(x).itself((self._fn, further, options), x, False)
            return y if out is None else copy(y, out=out)
        examples = _kinds.get(type(x)) or _kinds.setdefault(type(x), examples_for(x))
        is_pure = self._is_pure
        if self._skips > 0:
            self._skips -= 1
        elif situation := examples.situation(x):
            learned, way = self._way(x, situation, further, options)
            if way and not (self._shows_saved and examples.has_hooks()):
                return way.apply(way.how, x, (), out)
            is_pure = not learned.doubt if learned else is_pure
        else:
            is_pure = False
        why, self._due_warning, self._shows_saved = self._due_warning, "", bool(self._shows_saved)
        y = examples.itself((self._fn, further, options), x, is_pure, self._shows_saved)
        if why and not self._has_warned:  # only now, since a call that raises is no cause for one
            self._has_warned = True
            warnings.warn(f"{self._name} runs without being fused, since {why}", stacklevel=2)
        return y if out is None else copy(y, out=out)

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None else _refuse_method

    def __reduce__(self) -> Any:
        """Stored data: see "Pickles" in docs/api.md before changing this."""
        name = getattr(self, "__qualname__", "")
        with suppress(AttributeError, ImportError, ValueError):
            if resolve_name(f"{self.__module__}:{name}") is self:
                return (fuse, (self._alias,)) if self.__module__ == "__main__" else name
        return fuse, (self._fn,)

    @cached_property
    def _alias(self) -> Any:
        """A script's function under another name. pickle stores that, and cloudpickle its code."""
        fn = self._fn
        alias = wraps(fn)(lambda *arguments, **options: fn(*arguments, **options))
        alias.__qualname__ += "._alias"
        return alias

    def explain(self, x: Any, *further: Any, out: Any = None, **options: Any) -> str:
        """Says what was learned for such a call, and what runs."""
        if (situation := examples_for(x).situation(x)) is None:
            return "nothing is learned: x is watched or has no values, so the function itself runs"
        learned, way = self._way(x, situation, further, options, must_learn=True)
        if not learned:
            return "nothing is learned: there is too little memory, so the function itself runs"
        return learned.explain(x, way)

    def _way(
        self, x: Any, situation: Any, further: Any, options: Any, must_learn: bool = False
    ) -> tuple[Learned | None, Way | None]:
        """Without a way, the function itself must run."""
        key, strides, differentiates = situation
        if further or options:
            key = key, _frozen(further), *[(name, _frozen(v)) for name, v in options.items()]
        learned: Any = self._learned.get(key)
        if is_known := learned and learned.still_holds():
            self._credit += learned.refund
            learned.refund, self._streak = REUSE, 0
            if (way := learned.ways.get((strides, differentiates), _ABSENT)) is not _ABSENT:
                return learned, way
        elif not (must_learn or self._may_learn(key, is_stale=bool(learned))):
            return None, None
        arrays, way = examples_for(x)(x), None
        if arrays.is_capturing():
            raise RuntimeError(
                f"fuse cannot learn {self._name} during a CUDA graph capture; call it once before "
                "the capture, with an array like this one and the same need of a gradient"
            )
        learned = learned if is_known else Learned(arrays)
        try:
            with arrays.apart():
                way = learned.prepare((self._fn, further, options), strides, differentiates)
        except RefusedError as refusal:
            raise RefusedError(refusal.args[0], self._name) from None
        except Exception as error:
            if arrays.is_out_of_memory(error):
                self._sightings.add(key, 0)
                self._warn("there is too little memory to learn it")
                if not is_known:
                    return None, None
            elif isinstance(error, UnvouchedError):
                learned.doubt, self._is_pure = str(error), False
                self._warn(f"it {error}")
            else:
                raise
        if not is_known:
            learned.refund, self._skips, self._streak, self._unfused = FIRST_REUSE, 0, 0, 0
            self._credit = max(0, min(self._credit, CREDIT) - 1)
            self._learned.add(key, learned)
        if self._shows_saved is None:
            self._shows_saved = bool(learned.doubt)
        return learned, learned.ways.add((strides, differentiates), way)

    def _may_learn(self, key: Any, is_stale: bool) -> bool:
        if is_stale:
            if self._credit < 1:
                self._warn("what it reads keeps changing")
            return self._credit >= 1
        has_room, seen = len(self._learned) < MAX_LEARNED, self._sightings.get(key)
        if has_room and seen is None and self._credit >= 1:
            return True
        self._skips = SKIPS if self._streak >= STREAK else 0
        self._streak += (calls := 1 + self._skips)
        self._unfused += calls
        if seen is None:
            self._sightings.add(key, calls)
            self._warn("its shapes keep changing without being reused")
            return False
        is_due = seen + calls >= SIGHTINGS and (has_room or self._unfused >= EVICTING)
        self._sightings[key] = 0 if is_due else seen + calls
        return bool(is_due)

    def _warn(self, why: str) -> None:
        self._due_warning = self._due_warning or why


def _refuse_method(*arguments: object, **options: object) -> None:
    raise TypeError(_NO_METHOD)
