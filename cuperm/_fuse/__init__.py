"""The `fuse` decorator, and its policy for when to learn a function.

To *learn* a function is to run a sandboxed copy of it on example arrays, and so find the input
position that each output element comes from. Later calls then apply that mapping in one pass.
"""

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
from cuperm._fuse.errors import RefusedError, UnprovenError
from cuperm._fuse.examples import Examples, examples_for
from cuperm._fuse.learned import Learned, Runner
from cuperm._reordering import Reordering

MAX_LEARNED = 256

# Learning costs as much time as hundreds of fused calls save, so it is rationed by a credit.
# Learning one shape costs 1, and each call that reuses the result earns some of that back. Without
# credit, a new shape runs unfused.
CREDIT, FIRST_REUSE, REUSE = 16.0, 3 / 4, 1 / 256
MISSES_TO_LEARN = 64  # A shape that has been seen this often is learned even without credit.
EVICTING = 4096  # This many calls must run unfused before one shape may evict another.
# A cache lookup adds 15% to a small call. After STREAK misses in a row, each further miss therefore
# makes the next SKIPS calls skip the lookup.
STREAK, SKIPS = 64, 22

_ABSENT = object()
_PLAIN = (type(None), bool, int, str)
_NO_METHOD = (
    "fuse takes neither a bound method nor a Module, since what it reads of self may change; "
    "fuse a function or a staticmethod, and pass it those values"
)
_by_type: dict[type, type[Examples]] = {}  # This caches `examples_for`.


def fuse(fn: Callable[..., Any]) -> "Fused":
    """Makes a function that only moves the elements of an array run in one pass over memory.

    The result and the side effects are always those of `fn`. For each input shape, the first call
    traces `fn` on examples. If the trace shows only data movement, and everything that `fn` reads
    from outside is immutable, the function is fused. If it is seen to compute, the call raises
    ValueError. Any other function runs unfused, with one warning. The `explain` method of the
    result says which case applies, and docs/fuse.md gives the full rules.

    Args:
        fn: A function that takes one array as its first argument and returns one array of the same
            dtype. Each element of the result must be a copy of an input element or zero. Further
            arguments may be None, numbers, strings, a `Permutation`, an `IndexMap`, or tuples or
            lists of those.

    Returns:
        A callable with the signature of `fn`, which also accepts `out`. It returns `out` if that
        was passed, and otherwise a new C-contiguous array.

    Raises:
        TypeError: `fn` is not callable, is a bound method or a torch Module, or has a parameter
            called `out`.

    Example:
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
    with suppress(ValueError):  # A built-in function may have no signature.
        parameters = inspect.signature(fn).parameters
    if "out" in parameters:
        raise TypeError("fn has a parameter called out, which the fused function needs itself")
    return Fused(fn, next(iter(parameters), None))


def _frozen(value: Any) -> Any:
    """Returns a cache key that distinguishes 1 from True, 0.0 from -0.0, and lists from tuples."""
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
    """The callable that `fuse` returns. It holds a function and what has been learned about it."""

    def __init__(self, fn: Callable[..., Any], first: str | None) -> None:
        update_wrapper(self, fn)
        self._fn, self._first, self._name = fn, first, getattr(fn, "__name__", "the function")
        self._learned, self._sightings, self._credit = Cache(MAX_LEARNED), Cache(), CREDIT
        self._skips = self._misses = self._unfused = 0
        self._due_warning, self._has_warned = "", False
        # A new shape is presumed to have no side effects, until the proof has failed for any shape.
        self._is_pure = True
        # Activation checkpointing needs both of its runs to save the same number of tensors, so the
        # first call settles this permanently. If it is True, saved-tensor hooks see every saved
        # tensor and nothing is fused under such a hook. If it is False, they see none.
        self._shows_saved: bool | None = None

    def __call__(self, x: Any = _ABSENT, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        """Computes the function's result, and first learns the function if necessary.

        Args:
            x: A torch, CuPy or NumPy array.
            *args: The function's further positional arguments.
            out: An array to write the result to. It must have the result's shape, dtype, library
                and device, and it may overlap the input.
            **kwargs: The function's keyword arguments.

        Returns:
            `out` if it was passed, and otherwise a new C-contiguous array.

        Raises:
            TypeError: The array is missing, or an argument has an unsupported type or dtype.
            ValueError: The function is seen to do more than move elements, or `out` has the wrong
                shape or device, is read-only or overlaps itself.
            RuntimeError: `out` is passed although a gradient is required, or the function would
                have to be learned during CUDA graph capture.

        Warns:
            UserWarning: The function cannot be fused, and runs unfused. This warns only once.
        """
        if x is _ABSENT:
            if self._first is None or self._first not in kwargs:
                raise TypeError(f"{self._name} needs an array as its first argument")
            x = kwargs.pop(self._first)
        if is_compiling():
            y = examples_for(x).run_unfused((self._fn, args, kwargs), x, False)
            return y if out is None else copy(y, out=out)
        examples = _by_type.get(type(x)) or _by_type.setdefault(type(x), examples_for(x))
        is_pure = self._is_pure
        if self._skips > 0:
            self._skips -= 1
        elif signature := examples.signature(x):
            learned, runner = self._runner(x, signature, args, kwargs)
            if runner and not (self._shows_saved and examples.has_hooks()):
                return runner.apply(runner.op, x, (), out)
            is_pure = not learned.unfused_reason if learned else is_pure
        else:
            is_pure = False
        why, self._due_warning, self._shows_saved = self._due_warning, "", bool(self._shows_saved)
        y = examples.run_unfused((self._fn, args, kwargs), x, is_pure, self._shows_saved)
        # The warning comes after the call, because a call that raises should not also warn.
        if why and not self._has_warned:
            self._has_warned = True
            warnings.warn(f"{self._name} runs without being fused, since {why}", stacklevel=2)
        return y if out is None else copy(y, out=out)

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None else _refuse_method

    def __reduce__(self) -> Any:
        """This is a stored format. See "Pickles" in docs/api.md before changing it."""
        name = getattr(self, "__qualname__", "")
        with suppress(AttributeError, ImportError, ValueError):
            if resolve_name(f"{self.__module__}:{name}") is self:
                return (fuse, (self._alias,)) if self.__module__ == "__main__" else name
        return fuse, (self._fn,)

    @cached_property
    def _alias(self) -> Any:
        """The function under a second name, for a function that is defined in `__main__`.

        pickle stores that name, whereas cloudpickle stores the code.
        """
        fn = self._fn
        alias = wraps(fn)(lambda *args, **kwargs: fn(*args, **kwargs))
        alias.__qualname__ += "._alias"
        return alias

    def explain(self, x: Any, *args: Any, out: Any = None, **kwargs: Any) -> str:
        """Describes how a call would run, and first learns the function if necessary.

        Args:
            x: A torch, CuPy or NumPy array.
            *args: The function's further positional arguments.
            out: This is ignored. It is accepted so that `explain` takes the arguments of a call.
            **kwargs: The function's keyword arguments.

        Returns:
            Text that gives the learned strides and tables and the kernels that run, or the reason
            why the function runs unfused.

        Raises:
            TypeError: An argument has an unsupported type or dtype.
            ValueError: The function is seen to do more than move elements.
            RuntimeError: The function would have to be learned during CUDA graph capture.

        Example:
            >>> import numpy as np
            >>> print(fuse(lambda x: x[::-1]).explain(np.zeros((2, 3))))
            learned: 2 steps of -3; 3 steps of 1
            no kernel: x is on no NVIDIA GPU, so the function runs
        """
        if (signature := examples_for(x).signature(x)) is None:
            return "nothing is learned: x is traced or has no values, so the function itself runs"
        learned, runner = self._runner(x, signature, args, kwargs, must_learn=True)
        if not learned:
            return "nothing is learned: there is too little memory, so the function itself runs"
        return learned.explain(x, runner)

    def _runner(
        self, x: Any, signature: Any, args: Any, kwargs: Any, must_learn: bool = False
    ) -> tuple[Learned | None, Runner | None]:
        """Finds or learns the runner for a call. If that is None, the function must run unfused."""
        key, strides, needs_grad = signature
        if args or kwargs:
            key = key, _frozen(args), *[(name, _frozen(v)) for name, v in kwargs.items()]
        learned: Any = self._learned.get(key)
        if is_known := learned and learned.still_holds():
            self._credit += learned.refund
            learned.refund, self._misses = REUSE, 0
            if (runner := learned.runners.get((strides, needs_grad), _ABSENT)) is not _ABSENT:
                return learned, runner
        elif not (must_learn or self._may_learn(key, is_stale=bool(learned))):
            return None, None
        arrays, runner = examples_for(x)(x), None
        if arrays.is_capturing():
            raise RuntimeError(
                f"fuse cannot learn {self._name} during a CUDA graph capture; call it once before "
                "the capture, with an array like this one and the same need of a gradient"
            )
        learned = learned if is_known else Learned(arrays)
        try:
            with arrays.isolated():
                runner = learned.prepare((self._fn, args, kwargs), strides, needs_grad)
        except RefusedError as refusal:
            raise RefusedError(refusal.args[0], self._name) from None
        except Exception as error:
            if arrays.is_out_of_memory(error):
                self._sightings.add(key, 0)
                self._warn_later("there is too little memory to learn it")
                if not is_known:
                    return None, None
            elif isinstance(error, UnprovenError):
                learned.unfused_reason, self._is_pure = str(error), False
                self._warn_later(f"it {error}")
            else:
                raise
        if not is_known:
            learned.refund, self._skips, self._misses, self._unfused = FIRST_REUSE, 0, 0, 0
            self._credit = max(0, min(self._credit, CREDIT) - 1)
            self._learned.add(key, learned)
        if self._shows_saved is None:
            self._shows_saved = bool(learned.unfused_reason)
        return learned, learned.runners.add((strides, needs_grad), runner)

    def _may_learn(self, key: Any, is_stale: bool) -> bool:
        """Decides whether to learn after a cache miss, and counts the miss if not."""
        if is_stale:
            if self._credit < 1:
                self._warn_later("what it reads keeps changing")
            return self._credit >= 1
        has_room, seen = len(self._learned) < MAX_LEARNED, self._sightings.get(key)
        if has_room and seen is None and self._credit >= 1:
            return True
        self._skips = SKIPS if self._misses >= STREAK else 0
        self._misses += (calls := 1 + self._skips)
        self._unfused += calls
        if seen is None:
            self._sightings.add(key, calls)
            self._warn_later("its shapes keep changing without being reused")
            return False
        is_due = seen + calls >= MISSES_TO_LEARN and (has_room or self._unfused >= EVICTING)
        self._sightings[key] = 0 if is_due else seen + calls
        return bool(is_due)

    def _warn_later(self, why: str) -> None:
        """Schedules a warning for the end of the next unfused call."""
        self._due_warning = self._due_warning or why


def _refuse_method(*args: object, **kwargs: object) -> None:
    raise TypeError(_NO_METHOD)
