"""A dispatch mode that notes when and where each move is called."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from time import time_ns
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from cuperm._accelerate import overrides, support
from cuperm._accelerate.profiler import moves
from cuperm._accelerate.profiler.lines import Lines
from cuperm._accelerate.profiler.recorder import Call, Recorder
from cuperm._accelerate.profiler.report import Report, Row
from cuperm._backends.torch import internals
from cuperm._cache import Cache

MAX_SHAPES = 3  # that a row shows

aten = torch.ops.aten
# These autograd nodes sum into new zeros in place, except under a mode. That is undone here.
_IN_PLACE = {
    ("IndexSelectBackward0", aten.index_add.default): aten.index_add_.default,
    ("GatherBackward0", aten.scatter_add.default): aten.scatter_add_.default,
    ("IndexBackward0", aten.index_put.default): aten.index_put_.default,
}

_is_watching = threading.Lock()  # CUPTI serves one profiler at a time


class _OnThread(threading.local):
    wrapper: Row | None = None  # of the call that this one is part of
    zeros: Callable[[], Tensor | None] | None = None  # those that the last operator made


@cache
def _name(operator: Any) -> str:
    is_aten = getattr(operator, "namespace", "") == "aten"
    return str(operator.overloadpacket.__name__.strip("_")) if is_aten else ""


class Watcher(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise torch.compile would run everything eagerly."""
        return True

    def __init__(self, report: Report, recorder: Recorder) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._report, self._recorder, self._lines = report, recorder, Lines()
        self._thread, self._estimates = _OnThread(), Cache()

    def __torch_dispatch__(
        self, operator: Any, types: Any, arguments: tuple[Any, ...] = (), options: Any = None
    ) -> Any:
        name, options = _name(operator), options or {}
        if subclasses := [each for each in types if overrides.has_own_dispatch(each)]:
            # A subclass comes back with its plain tensors, unless it only stands in for some.
            is_fake = any(each.__module__.startswith("torch._subclasses") for each in subclasses)
            return operator(*arguments, **options) if is_fake or not name else NotImplemented
        node, zeros, self._thread.zeros = internals.running_node(), self._thread.zeros, None
        self._recorder.note_operator()
        if node is None:
            self._lines.note_new_nodes()
            if not self._thread.wrapper:
                self._recorder.renew_if_due()
        elif zeros and arguments and zeros() is arguments[0]:
            operator = _IN_PLACE.get((node.name(), operator), operator)
        if moves.is_move(name, arguments, options):
            y = self._move(operator, name, node, arguments, options)
        elif moves.may_hide_move(name, arguments):
            y = self._watching_inside(operator, arguments, options)
        else:
            y = operator(*arguments, **options)
        if name == "new_zeros" and not torch.is_grad_enabled():
            self._thread.zeros = weakref.ref(y)
        self._recorder.note_result(y[0] if isinstance(y, tuple) and y else y)
        return y

    def _watching_inside(self, operator: Any, arguments: Any, options: Any) -> Any:
        inputs = overrides.tensors_in(arguments)
        if any(not (x.is_cuda or x.is_cpu) or x.is_conj() or x.is_neg() for x in inputs):
            return operator(*arguments, **options)
        key = torch.DispatchKey.CUDA if any(x.is_cuda for x in inputs) else torch.DispatchKey.CPU
        kernel, keys = torch.library.get_kernel(operator, key), torch.DispatchKeySet(key)
        with self:
            return kernel.call_boxed(keys, *arguments, **options)

    def _move(self, operator: Any, name: str, node: Any, arguments: Any, options: Any) -> Any:
        wrapper, title = self._thread.wrapper, f"aten::{operator.overloadpacket.__name__}"
        row = wrapper or self._report.row(*self._lines.current(node), title)
        shapes = tuple([(x.dtype, x.shape) for x in overrides.tensors_in(arguments)[:MAX_SHAPES]])
        begin = time_ns()
        if name in moves.WRAPPERS:
            self._thread.wrapper = row
            try:
                y = self._watching_inside(operator, arguments, options)
            finally:
                self._thread.wrapper = wrapper
        else:
            y = operator(*arguments, **options)
        end = time_ns()
        if not wrapper:
            row.count(shapes)
        self._report.is_accelerated |= overrides.state.is_on
        if self._recorder.is_recording and isinstance(y, Tensor) and y.is_cuda:
            key = operator, overrides.signature(arguments, options)
            if (estimate := self._estimates.get(key)) is None:
                estimate = moves.estimate(operator, name, arguments, options, y)
                self._estimates.add(key, estimate)
                self._recorder.leave_out(time_ns() - end)  # The first one even imports CuPy.
            self._recorder.calls.append(Call(row, shapes, begin, end, estimate, bool(wrapper)))
        return y


@contextmanager
def watching() -> Iterator[Report]:
    if has_gpu := not support.why_no_gpu():
        overrides.find_foreign(support.DISPATCH_KEY)
    if internals.is_profiling() or not _is_watching.acquire(blocking=False):
        raise RuntimeError("a profiler is already running; cuperm.profile needs to be the only one")
    recorder = Recorder(report := Report(), has_gpu)
    try:
        with Watcher(report, recorder):
            yield report
    finally:
        _is_watching.release()
        recorder.end_window()
