"""Runs a traced function on examples to find where each element of its result comes from."""

from collections.abc import Callable, Iterator
from math import inf, prod
from typing import Any

import numpy as np

from cuperm._fuse.errors import RefusedError, UnprovenError, refuse_result
from cuperm._fuse.examples import Examples, UserCall, chunks, index_dtype
from cuperm._fuse.tracing.sandbox import Sandbox

Function = Callable[[Any], Any]

# The random bytes repeat with this period, which is a prime number of 16-byte vectors.
NOISE_BYTES = 16 * 65521


class Learner:
    """Runs a function on examples, and decides whether it only moves elements.

    Only the trace can prove that it does. An example can only prove that it does not.
    """

    def __init__(self, call: UserCall, arrays: Examples) -> None:
        self.sandbox, self.arrays, self.size = Sandbox(call, arrays), arrays, prod(arrays.shape)
        self.result_shape: Any = None
        self._word_bits = 8 * min(arrays.dtype.itemsize, 8)

    def sources(self) -> Any:
        """Returns the flat input position of each element of the result, or -1 for a zero."""
        sources, trace = self._positions(), self.sandbox.trace
        pads = self._words(self._run(self.arrays.filled(np.zeros(16, np.uint8)))).any()
        is_move = not len(sources) or -1 <= int(sources.min()) <= int(sources.max()) < self.size
        is_move = is_move and all(self._predicts(sources, x) for x in self._examples())
        if suspects := " or ".join([*trace.suspects][:4]):
            if pads or not is_move:
                raise RefusedError(f"computes, casts, pads or depends on the values in {suspects}")
            raise UnprovenError(f"calls {suspects}, which may do more than move values")
        if pads:
            raise RefusedError("pads with a value other than zero")
        if not is_move:
            raise UnprovenError("changes some bits, as a few of torch's kernels do to a NaN")
        return sources

    def verify_gradient(self, result_shape: tuple[int, ...], copies: int) -> None:
        """Checks that the function's own gradient is the adjoint of its mapping.

        The gradient of the result's sum adds up to the number of copied elements, unless part of
        the input is detached or an element is written twice.
        """
        arrays: Any = self.arrays
        x, trace = arrays.filled(np.zeros(16, np.uint8)), self.sandbox.trace
        gradient = arrays.gradient(self.sandbox, x, x.new_ones(()).expand(result_shape))
        if not (trace.overwrites or trace.detaches):
            return
        flat = gradient.reshape(-1)
        is_complete = sum(int(flat[part].real.long().sum()) for part in chunks(len(flat))) == copies
        if trace.detaches and not is_complete:
            raise RefusedError("detaches a part of its input, which would get no gradient")
        if trace.detaches or not is_complete:
            raise UnprovenError("may have another gradient than its data movement implies")

    def _positions(self) -> Any:
        """Runs the function on an input whose elements hold their own position plus one, as bits.

        A narrow dtype needs several runs, each with one digit of the positions.
        """
        arrays, dtype = self.arrays, index_dtype(self.size)
        digit_bits = 1 if arrays.dtype_name == "bool" else self._word_bits
        mask, sources = 2**digit_bits - 1 if digit_bits < int(dtype[3:]) else -1, None
        for shift in range(0, max(1, self.size.bit_length()), digit_bits):
            words = self._words(x := arrays.empty(arrays.shape, arrays.dtype))
            for part in chunks(self.size):
                counted = arrays.arange(part.start + 1, part.stop + 1, dtype)
                words[part] = (counted >> shift & mask)[:, None]
            digits = self._words(self._run(x))[:, 0]
            if sources is None:
                sources = arrays.empty((len(digits),), dtype)
                sources[...] = -1
            for part in chunks(len(digits)):
                sources[part] += (arrays.cast(digits[part], dtype) & mask) << shift
        return sources

    def _examples(self) -> Iterator[Any]:
        noise = np.frombuffer(np.random.default_rng(0).bytes(NOISE_BYTES), np.uint8)
        yield self.arrays.filled(noise)
        # The function will not be fused, and more examples may give a reason to refuse it.
        if self.sandbox.trace.suspects:
            patterns = ~noise, noise & 0x3F, noise & 0x3F | 0x80, noise | 0xFF, noise & 0 | 0x7E
            yield from map(self.arrays.filled, patterns)
            for value in (-0.0, inf) if self.arrays.dtype_name.startswith(("float", "bf")) else ():
                (x := self.arrays.filled(noise))[...] = value
                yield x

    def _predicts(self, sources: Any, x: Any) -> bool:
        """Returns whether `sources` predicts every bit of the function's result for `x`."""
        argument, got = self._words(x), self._words(self._run(x))
        return not len(argument) or all(
            (got[part] == argument[sources[part]] * (sources[part, None] >= 0)).all()
            for part in chunks(len(got))
        )

    def _run(self, x: Any) -> Any:
        """Runs the function on a copy of `x`, checks the result, and returns it C-contiguous."""
        arrays = self.arrays
        if not arrays.is_like(y := arrays.call(self.sandbox, argument := arrays.dense(x))):
            refuse_result(y)
        if y.dtype != arrays.dtype:
            raise RefusedError(f"casts {arrays.dtype} to {y.dtype}; it must keep the dtype")
        if tuple(argument.shape) != arrays.shape or (self._words(argument) != self._words(x)).any():
            raise RefusedError("writes to its input")
        if self.result_shape not in (None, tuple(y.shape)):
            raise RefusedError("gives a result whose shape depends on the values")
        self.result_shape = tuple(y.shape)
        return arrays.dense(y)

    def _words(self, dense: Any) -> Any:
        lanes = max(1, self.arrays.dtype.itemsize // 8)
        return self.arrays.bits(dense, f"int{self._word_bits}").reshape(-1, lanes)
