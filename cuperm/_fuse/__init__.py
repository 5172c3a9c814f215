"""The `fuse` decorator."""

import inspect
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from typing import Any

from cuperm._cache import Cache
from cuperm._dynamo import is_compiling, is_imported
from cuperm._functions import copy
from cuperm._fuse.learned import Learned, Way
from cuperm._libraries import adapter_for
from cuperm._libraries.examples import RefusedError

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
_adapters: dict[type, Any] = {}


def fuse(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a function that only moves the elements of an array cost one pass over memory.

    `fn` takes one array first and returns one of the same dtype, each element a copy of an input
    element or zero. Further arguments are None, bool, int, str, and tuples or lists of them. The
    result is fresh and C-contiguous, or goes to `out=`. `explain` says what was learned.

    The first call with each shape runs `fn` on examples, and raises ValueError if it does anything
    else. Later calls do not run it. No example can show that `fn` reads something that changes,
    such as indices in its closure or the draws of a private generator: those are fixed when a shape
    is learned. Nor can one show that it singles out one ordinary value.

    >>> import numpy as np
    >>> @fuse
    ... def shifted(x, by=1):
    ...     return np.pad(x[::-1], (by, 0))[:-by]
    >>> shifted(np.array([1, 2, 3, 4]))
    array([0, 4, 3, 2])
    """
    fusion, first = _Fusion(fn), _first_parameter(fn)

    @wraps(fn)
    def fused(x: Any = _ABSENT, /, *further: Any, out: Any = None, **options: Any) -> Any:
        if x is _ABSENT:
            if first is None or first not in options:
                raise TypeError(f"{fusion.name} needs an array as its first argument")
            x = options.pop(first)
        if is_compiling():
            adapter = adapter_for(x)
        else:
            adapter = _adapters.get(type(x)) or _adapters.setdefault(type(x), adapter_for(x))
            if fusion.skips > 0:
                fusion.skips -= 1
            elif (situation := adapter.situation(x)) and (
                way := fusion.way(x, situation, further, options)[1]
            ):
                return way.apply(way.how, x, None, out)
        y = adapter.itself(fn, x, further, options)
        return y if out is None else copy(y, out=out)

    fused.explain = fusion.explain  # type: ignore[attr-defined]
    return fused


def _first_parameter(fn: Any) -> str | None:
    """Its name, once `fn` has been found fit to be fused."""
    inner = fn
    while isinstance(inner, partial):
        inner = inner.func
    if not callable(fn):
        raise TypeError(f"fn is of type {type(fn).__name__}; it must be a function")
    if inspect.ismethod(inner) or _is_module(inner):
        raise TypeError(
            "fuse takes neither a bound method nor a Module, since what it reads of self, such as "
            "self.training, would freeze; fuse a function, and pass it those values"
        )
    with suppress(ValueError):  # a built-in function may have no signature
        if "out" in (parameters := inspect.signature(fn).parameters):
            raise TypeError("fn has a parameter called out, which the fused function needs itself")
        return next(iter(parameters), None)
    return None


def _is_module(fn: object) -> bool:
    kinds = (f"{kind.__module__}.{kind.__name__}" for kind in type(fn).__mro__)
    return is_imported("torch") and "torch.nn.modules.module.Module" in kinds


def _frozen(value: Any) -> Any:
    """A key that tells 1 from True, and a list from a tuple."""
    if (kind := type(value)) in _PLAIN:
        return kind, value
    if isinstance(value, tuple | list):
        return kind, *map(_frozen, value)
    raise TypeError(
        f"an argument after the array is of type {kind.__name__}; each must be None, a bool, an "
        "int, a str, or a tuple or list of them, since it is fixed when a shape is learned"
    )


class _Fusion:
    """All that one function has been found to do."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.name = getattr(fn, "__name__", "the function")
        self._fn, self._credit, self._has_warned = fn, CREDIT, False
        self._learned, self._sightings = Cache(MAX_LEARNED), Cache()
        self.skips = self._streak = self._unfused = 0

    def way(
        self, x: Any, situation: Any, further: Any, options: Any, must_learn: bool = False
    ) -> tuple[Learned | None, Way | None]:
        """Without a way, the function itself must run."""
        key, strides, differentiates = situation
        if further or options:
            key = key, _frozen(further), *[(name, _frozen(v)) for name, v in options.items()]
        if learned := self._learned.get(key):
            self._credit += learned.refund
            learned.refund, self._streak = REUSE, 0
            if (way := learned.ways.get((strides, differentiates), self)) is not self:
                return learned, way
        elif not (must_learn or self._may_learn(key)):
            return None, None
        arrays = (adapter := adapter_for(x)).examples(x)
        if arrays.is_capturing():
            raise RuntimeError(
                f"fuse cannot learn {self.name} during a CUDA graph capture; call it once before "
                "the capture, with an array like this one and the same need of a gradient"
            )
        try:
            with arrays.apart():
                function = partial(self._with, further, options)
                if not learned:
                    learned = self._learned.add(key, Learned(function, arrays, adapter))
                    learned.refund, self.skips, self._streak, self._unfused = FIRST_REUSE, 0, 0, 0
                    self._credit = max(0, min(self._credit, CREDIT) - 1)
                return learned, learned.prepare(function, strides, differentiates)
        except RefusedError as refusal:
            raise ValueError(f"{self.name} cannot be fused: it {refusal}") from None
        except Exception as error:
            if not arrays.is_out_of_memory(error):
                raise
            self._sightings.add(key, 0)
            self._warn("there is too little memory to learn it")
            if learned:
                learned.ways.add((strides, differentiates), None)
            return None, None

    def explain(self, x: Any, *further: Any, out: Any = None, **options: Any) -> str:
        """Says what was learned for such a call, and what runs."""
        if (situation := adapter_for(x).situation(x)) is None:
            return "nothing is learned: x is watched or has no values, so the function itself runs"
        learned, way = self.way(x, situation, further, options, must_learn=True)
        if not learned:
            return "nothing is learned: there is too little memory, so the function itself runs"
        return learned.explain(x, way)

    def _with(self, further: Any, options: Any, x: Any) -> Any:
        return self._fn(x, *further, **options)

    def _may_learn(self, key: Any) -> bool:
        has_room, seen = len(self._learned) < MAX_LEARNED, self._sightings.get(key)
        if has_room and seen is None and self._credit >= 1:
            return True
        self.skips = SKIPS if self._streak >= STREAK else 0
        self._streak += (calls := 1 + self.skips)
        self._unfused += calls
        if seen is None:
            self._sightings.add(key, calls)
            self._warn("its shapes keep changing without being reused")
            return False
        is_due = seen + calls >= SIGHTINGS and (has_room or self._unfused >= EVICTING)
        self._sightings[key] = 0 if is_due else seen + calls
        return bool(is_due)

    def _warn(self, why: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"{self.name} runs without being fused, since {why}", stacklevel=5)
