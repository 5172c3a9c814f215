"""The kernels that stand in front of torch's own, and the switches that turn them on.

They are registered once and never removed, since changing a registration crashes a thread that is
inside that operator. While no switch is open, they pass every call on.
"""

import re
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cuperm._accelerate import copies, gates, rule, takes, writes
from cuperm._accelerate.replacement import Override, Replacement
from cuperm._accelerate.work import Work
from cuperm._backends.torch import internals, tensors
from cuperm._cache import Cache
from cuperm._planning.hardware import Gpu

OVERRIDES = copies.OVERRIDES | takes.OVERRIDES | writes.OVERRIDES
OLDEST_GENERATION = 7  # of the GPUs that the kernels compile for

_TORCHS_OWN = re.compile(r"ATen[/\\]Register\w+\.cpp")


class Opened(NamedTuple):
    taken: Counter[str]
    force: bool


class Decision(NamedTuple):
    replacement: Replacement | None
    pays: bool = False


class _Nested(threading.local):
    is_torchs = False  # this thread is inside a declined call whose inner calls must be torch's too


_lock, _nested = threading.RLock(), _Nested()
_libraries: dict[str, torch.library.Library] = {}  # which unregister when they are freed
_foreign: set[str] = set()
# Both change only under the lock, and kernels read them without it.
_opened: list[Opened] = []
state = gates.State()


def switch(opened: Opened, is_on: bool) -> None:
    with _lock:
        _opened[:] = [each for each in _opened if each is not opened] + [opened] * is_on
        state.is_on, state.is_forced = bool(_opened), any(each.force for each in _opened)


def find_foreign(key: str) -> set[str]:
    """The operators that something else has overridden. They are left alone."""
    with _lock:
        if key not in _libraries:
            kernels = {name: torch.library.get_kernel(f"aten::{name}", key) for name in OVERRIDES}
            _foreign.clear()
            _foreign.update(name for name in kernels if not _TORCHS_OWN.search(repr(kernels[name])))
        return _foreign


def install(key: str) -> None:
    """Registers the kernels for a dispatch key, the first time that it is called."""
    with _lock:
        if key in _libraries:
            return
        names = OVERRIDES.keys() - find_foreign(key)
        library = _libraries[key] = torch.library.Library("aten", "IMPL")
        # torch's kernels ignore the call's own keys, which would be slow to bring to Python.
        keys = torch.DispatchKeySet(getattr(torch.DispatchKey, key))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for name in names:
                torchs = partial(torch.library.get_kernel(f"aten::{name}", key).call_boxed, keys)
                library.impl(name, _kernel(name, OVERRIDES[name], torchs), key)


def has_own_dispatch(kind: type[Tensor]) -> bool:
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def may_take_16_bit_sums() -> bool:
    """A sum and its count may come from different operators, and must go the same way."""
    return _foreign.isdisjoint(writes.SUMMING)


def can_run(work: Work, gpu: Gpu, may_grow: bool = False) -> bool:
    is_split = rule.rounds_each_term(work, may_grow) and not may_take_16_bit_sums()
    return gpu.generation >= OLDEST_GENERATION and not is_split


def count(operator: str) -> None:
    with _lock:
        for taken, _ in _opened:
            taken[operator] += 1


def decide(name: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> Decision:
    override, x = OVERRIDES[name], arguments[0]
    subclasses = {type(each) for each in tensors_in(arguments)} - {*internals.PLAIN_TYPES}
    # A subclass with its own dispatch has passed the call on, but it may have no data.
    if name in _foreign or any(map(has_own_dispatch, subclasses)):
        return Decision(None)
    if not (replacement := _unseen(override.translate, *arguments, **options)):
        return Decision(None)
    if subclasses:
        replacement = replacement._replace(run=partial(_unseen, replacement.run))
    gpu, work = tensors.library.device(x.get_device()).gpu, replacement.work
    if not can_run(work, gpu):
        return Decision(None)
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    is_large = gates.lets_through(override.gate, arguments, options)
    return Decision(replacement, is_large and rule.pays(work, gpu, is_deterministic))


def tensors_in(arguments: Iterable[Any]) -> list[Tensor]:
    flat = (each for a in arguments for each in (a if isinstance(a, list | tuple) else (a,)))
    return [each for each in flat if isinstance(each, Tensor)]


def _unseen(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """No `__torch_function__` sees what torch's own kernels do, either."""
    with internals.without_torch_function():
        return function(*arguments, **options)


def signature(arguments: Iterable[Any], options: dict[str, Any]) -> tuple[Any, ...]:
    """All that a decision depends on. It has the type of each argument, since 2 == 2.0."""
    key = [internals.is_deterministic(), *options]
    for each in (*arguments, *options.values()):
        if isinstance(each, Tensor):
            key += type(each), each.shape, each.stride(), each.dtype, each.get_device()
        else:
            key += type(each), signature(each, {}) if type(each) is list else each
    return tuple(key)


def _kernel(name: str, override: Override, torchs: gates.Kernel) -> gates.Kernel:
    decisions, counted = Cache(), f"aten::{name.partition('.')[0]}"
    declining = partial(_with_nothing_taken, torchs) if override.counts else torchs

    def large(*arguments: Any, **options: Any) -> Any:
        key = signature(arguments, options)
        replacement, pays = decisions.get(key) or decisions.add(
            key, decide(name, arguments, options)
        )
        if (pays or (replacement and state.is_forced)) and not _nested.is_torchs:
            try:
                y = replacement.run(*arguments, **options)
            except Exception as error:
                if not _is_torchs_turn(error):
                    raise
            else:
                count(counted)
                return y
        return declining(*arguments, **options)

    return internals.hidden_from_dynamo(override.gate(state, torchs, large))


def _is_torchs_turn(error: Exception) -> bool:
    """A ValueError is one of cuperm's limits. torch's kernel may need less memory."""
    is_exhausted = isinstance(error, torch.OutOfMemoryError) or "OUT_OF_MEMORY" in str(error)
    return is_exhausted or isinstance(error, ValueError)


def _with_nothing_taken(torchs: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    before, _nested.is_torchs = _nested.is_torchs, True
    try:
        return torchs(*arguments, **options)
    finally:
        _nested.is_torchs = before
