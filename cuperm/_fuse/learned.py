"""What has been learned about a function for one input shape, and the fastest way to run it."""

import time
from functools import partial
from math import prod
from typing import Any, NamedTuple

from cuperm._cache import Cache
from cuperm._functions import take
from cuperm._fuse.chain import Chain, ChainOp
from cuperm._fuse.errors import RefusedError, UnprovenError
from cuperm._fuse.examples import Examples, UserCall
from cuperm._fuse.factoring import expanded, factored
from cuperm._fuse.learning import Function, Learner
from cuperm._fuse.rerouting import adjoint_route, count_copies, inverse_of, route_for_strides
from cuperm._fuse.routes import forward_route
from cuperm._indices.statistics import FILL
from cuperm._runtime.lasting import captured

Strides = tuple[int, ...] | None  # In elements, or None for a C-contiguous array

# With a table this long, the kernel may be slower than the original function.
TIMED_ENTRIES = 2**18
MARGIN = 1.2  # The original function must win by this factor, because timings are noisy.
MAX_RUNNERS = 16


class Runner(NamedTuple):
    """Runs a fused call, as `apply(op, x, (), out)`. `op` is a `ChainOp` or a flat index table."""

    apply: Any
    op: Any


class Learned:
    """The result of learning for one cache key. It keeps none of the caller's arrays alive.

    If `unfused_reason` is set, it says why the original function must run.
    """

    def __init__(self, arrays: Examples) -> None:
        self._arrays, self.refund, self.unfused_reason = arrays, 0.0, ""
        self.runners = Cache(MAX_RUNNERS)  # Maps (strides, needs_grad) to a runner or None
        self._guards: list[tuple[Any, object]] = []
        self._shape: Any = None
        self._has_gradient, self._copies = False, 0

    def still_holds(self) -> bool:
        """Returns whether every outside value that the function read is still the same object."""
        try:
            for read, value in self._guards:
                if read() is not value:
                    return False
        except ValueError:  # A variable in the function's closure has been deleted.
            return False
        return True

    def prepare(self, call: UserCall, strides: Strides, needs_grad: bool) -> Runner | None:
        """Learns what this call still needs, and returns its runner, or None to run unfused."""
        arrays = self._arrays
        if self._shape is None:
            self._learn(call)
        if needs_grad and not self._has_gradient:
            Learner(call, arrays).verify_gradient(self._shape, self._copies)
            if (chain := self._chain) and arrays.has_kernels:
                chain.backward = adjoint_route(chain, arrays)
                if not chain.backward:
                    self._flat = expanded(chain.factors, arrays, chain.size).reshape(self._shape)
            self._has_gradient = True
        if not arrays.has_kernels or self._is_slower(call, needs_grad):
            return None
        runner = self._runner(strides, needs_grad)
        arrays.wait()  # After this, any stream may read a flat table.
        return runner

    def _learn(self, call: UserCall) -> None:
        arrays = self._arrays
        try:
            sources = (learner := Learner(call, arrays)).sources()
        except RefusedError:
            # Without autocast, any refusal is due to the function itself.
            with arrays.without_autocast():
                Learner(call, arrays).sources()
            raise UnprovenError("is cast by autocast") from None
        shapes, factors = (arrays.shape, learner.result_shape), factored(sources, arrays)
        forward = factors and forward_route(factors)
        self._chain = Chain(shapes, factors, forward) if factors and forward else None
        self._flat = sources.reshape(shapes[1]) if arrays.has_kernels and not forward else None
        self._copies = count_copies(sources)
        self._guards, self._shape = [*learner.sandbox.guards.values()], shapes[1]

    def explain(self, x: Any, runner: Runner | None) -> str:
        if self.unfused_reason and runner is None:
            return f"nothing is learned: the function {self.unfused_reason}, so it runs"
        lines, entries = [], prod(self._shape)
        if self._chain:
            lines.append(f"learned: {self._chain.factors}")
            entries = max((table.size for table in self._chain.factors.tables), default=0)
        nbytes = 4 * entries if self._flat is None else self._flat.nbytes
        size = f"a flat table of {entries:,} entries, in up to {nbytes:,} bytes"
        if entries >= TIMED_ENTRIES or entries == prod(self._shape) > 1:
            lines.append(f"it does not factor{' further' * bool(lines)}: {size}")
        if runner is None:
            on_gpu = self._arrays.has_kernels
            why = "the function itself is faster" if on_gpu else "x is on no NVIDIA GPU"
            lines.append(f"no kernel: {why}, so the function runs")
        elif isinstance(runner.op, ChainOp):
            lines.append(self._arrays.backend.explain(runner.op, x))
        else:
            lines.append(f"it runs as a take, by a flat table of {nbytes:,} bytes")
        return "\n".join(lines)

    def _runner(self, strides: Strides, needs_grad: bool) -> Runner:
        chain = self._chain
        if not chain or (needs_grad and not chain.backward):
            return Runner(partial(_by_flat_table, self._arrays), self._flat)
        route = route_for_strides(chain, strides, self._arrays) if strides else None
        return Runner(self._arrays.backend.apply, ChainOp(chain, False, route))

    def _sums(self) -> bool:
        """Returns whether the backward pass has to add the gradients of repeated elements."""
        if self._chain and self._chain.backward:
            return ChainOp(self._chain, True).sums
        assert self._flat is not None
        return inverse_of(self._flat.reshape(-1), prod(self._arrays.shape), self._arrays) is None

    def _is_slower(self, call: UserCall, needs_grad: bool) -> bool:
        """Times the fused call against the original function, if it needs a long table."""
        arrays: Any = self._arrays
        chain = self._chain
        routes = [chain.forward, *[chain.backward] * needs_grad] if chain else [None]
        is_long = any(not r or (r.static and r.static.length >= TIMED_ENTRIES) for r in routes)
        # The original's backward pass may add nondeterministically, or round more than once.
        if not is_long or (needs_grad and self._sums()):
            return False
        x, y = (arrays.empty(shape, arrays.dtype) for shape in (arrays.shape, self._shape))
        arrays.bits(x)[...] = arrays.bits(y)[...] = 0

        def seconds(f: Function) -> float:
            arrays.wait()
            start = time.perf_counter()
            arrays.gradient(f, x, y) if needs_grad else f(x)
            arrays.wait()
            return time.perf_counter() - start

        apply, op = self._runner(None, needs_grad)
        candidates = (lambda x: apply(op, x, (), None), lambda x: arrays.run_unfused(call, x, True))
        ours, theirs = (min(seconds(each) for _ in range(3)) for each in candidates)
        return ours > MARGIN * theirs


def _by_flat_table(arrays: Examples, table: Any, x: Any, _: object, out: Any) -> Any:
    if not arrays.is_capturing():
        arrays.note_use(table)
    elif not any(each is table for each in captured):
        captured.append(table)
    with arrays.unhooked():
        return take(x.reshape(-1), table, pad_index=FILL, check=False, out=out)
