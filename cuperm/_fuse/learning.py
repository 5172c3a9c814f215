"""Learns from examples where a function puts each element, and that it does nothing else."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuperm._libraries.examples import Examples, RefusedError, chunks, position_type

Function = Callable[[Any], Any]

NOISE_BYTES = 16 * 65521  # after which random bytes repeat: a prime number of any items
TINY = 4096  # elements, up to which one random example may well miss what a function does

_INFINITIES = {
    "float8_e5m2": 0x7C,
    "float16": 0x7C00,
    "bfloat16": 0x7F80,
    "float32": 0x7F800000,
    "float64": 0x7FF << 52,
}
_MOVES = (
    "each element of its result must be zero or a copy of one of its input's, down to a NaN's bits"
)


class Teacher:
    """Puts examples to a function. It never sees the caller's array."""

    def __init__(self, function: Function, arrays: Examples) -> None:
        self.function, self.arrays = function, arrays
        self.size, self.itemsize = prod(arrays.shape), arrays.dtype.itemsize
        self.is_boolean = arrays.dtype_name == "bool"
        self._result_shape: tuple[int, ...] | None = None
        self._word_bits = 8 * min(self.itemsize, 8)

    def sources(self) -> tuple[Any, tuple[int, ...]]:
        """For each place of the result, the input's that it came from, or -1; and its shape.

        Each element is given its position plus one as its bits. A narrow dtype takes several runs,
        with one digit of the positions in each.
        """
        arrays, word = self.arrays, f"int{self._word_bits}"
        dtype = position_type(self.size)
        digit_bits, lanes = 1 if self.is_boolean else self._word_bits, max(1, self.itemsize // 8)
        mask, sources = 2**digit_bits - 1 if digit_bits < int(dtype[3:]) else -1, None
        for shift in range(0, max(1, self.size.bit_length()), digit_bits):
            words = arrays.bits(x := arrays.empty(arrays.shape, arrays.dtype), word).reshape(
                -1, lanes
            )
            for part in chunks(self.size):
                words[part] = (
                    arrays.counting(part.start + 1, part.stop + 1, dtype) >> shift & mask
                )[:, None]
            y = self._without_randomness(x) if sources is None else self.answer(x)
            digits = arrays.bits(y, word)[::lanes]
            if sources is None:
                sources = arrays.empty((len(digits),), dtype)
                sources[...] = -1
            for part in chunks(len(digits)):
                sources[part] += (arrays.cast(digits[part], dtype) & mask) << shift
        assert sources is not None
        if len(sources) and not -1 <= int(sources.min()) <= int(sources.max()) < self.size:
            raise RefusedError(f"computes, or pads with a value other than zero: {_MOVES}")
        return sources, tuple(y.shape)

    def verify(self, learned: Function) -> None:
        for name, pattern in self._patterns():
            x = self._filled(self.arrays.shape, pattern)
            wanted = self.answer(x)
            if not self._same(learned(x), wanted):
                raise RefusedError(
                    f"does something else to {name}, so it computes, casts, pads with a value "
                    f"other than zero, or depends on the values: {_MOVES}"
                )

    def verify_gradient(self, learned: Function, result_shape: tuple[int, ...]) -> None:
        """Terms are whole and not negative, so a sum is exact unless it reaches the dtype's limit.
        Where one does, sparser terms follow."""
        arrays: Any = self.arrays
        x, limit = (
            self._filled(arrays.shape, _noise(0) & 0xBF),
            256 if self.itemsize == 2 else 2**24,
        )
        draws, terms = (
            np.random.default_rng(0).random(NOISE_BYTES),
            arrays.empty(result_shape, "uint8"),
        )
        for pattern in (_noise(1) % 3 + 1, *(draws < 64.0**-power for power in (1, 2, 3))):
            self._fill(terms, pattern.astype(np.uint8))
            gradients = [
                arrays.gradient(f, x, terms.to(arrays.dtype)) for f in (learned, self.function)
            ]
            wide, is_exact = "complex64" if x.is_complex() else "float32", True
            for part in chunks(self.size):
                ours, theirs = (arrays.cast(each.reshape(-1)[part], wide) for each in gradients)
                is_large = (ours.real >= limit) & (theirs.real >= limit)
                if not ((ours == theirs) | is_large).all():
                    raise RefusedError(
                        "has a gradient unlike that of its moves, so it detaches or scales a part"
                    )
                is_exact &= not is_large.any()
            if is_exact:
                return

    def answer(self, x: Any) -> Any:
        """The function's result, C-contiguous."""
        arrays = self.arrays
        try:
            y = arrays.call(self.function, given := arrays.dense(x))
        except Exception as error:
            error.add_note(
                "fuse ran the function on an example of its own, which may hold any values"
            )
            raise
        if not arrays.is_like(y):
            what = f"{len(y)} results" if isinstance(y, tuple | list) else f"a {type(y).__name__}"
            raise RefusedError(
                f"returns {what}; it must return one array like its input, on its device"
            )
        if y.dtype != arrays.dtype:
            raise RefusedError(f"casts {arrays.dtype} to {y.dtype}; it must keep the dtype")
        if tuple(given.shape) != arrays.shape or not self._same(given, x):
            raise RefusedError("writes to its input")
        if self._result_shape not in (None, tuple(y.shape)):
            raise RefusedError("gives a result whose shape depends on the values")
        self._result_shape = tuple(y.shape)
        return arrays.dense(y)

    def _without_randomness(self, x: Any) -> Any:
        """Another thread may draw meanwhile, so only a generator that moves in every run counts."""
        first = self.arrays.random_states()
        moved = {*first, "CuPy's"}
        for _ in range(3):
            self._result_shape, drawn = None, set()
            try:
                with _cupys_generators_hidden() as made:
                    y = self.answer(x)
            finally:
                for name, (state, _) in self.arrays.random_states().items():
                    if name in first and state != first[name][0]:
                        drawn.add(name)
                        first[name][1]()
            if not (moved := moved & (drawn | {"CuPy's"} if made else drawn)):
                return y
        raise RefusedError(
            f"draws from {min(moved)} global random generator, and one draw would stay"
        )

    def _patterns(self) -> Iterator[tuple[str, NDArray[Any]]]:
        """Bytes that repeat through an example. A special value is put in every place at once."""
        for seed in range(8 if self.size <= TINY else 1):
            yield "random bits", _noise(seed)
            yield "small positive values", _noise(seed) & 0x3F
            yield "small negative values", _noise(seed) & 0x3F | 0x80
            yield "random bits", ~_noise(seed)
        name, width = self.arrays.dtype_name, self._word_bits
        if name.startswith("complex"):
            name = f"float{(width := 4 * self.itemsize)}"
        sign = 1 << width - 1
        specials = {"zero": 0, "the least bit": 1, "NaN, or the largest integer": sign - 1}
        if infinity := _INFINITIES.get(name):
            specials |= {"infinity": infinity, "the largest number": infinity - 1}
            specials["a signalling NaN"] = infinity + 1
        for label, bits in specials.items():
            for prefix, value in (("", bits), ("minus ", bits | sign)):
                yield prefix + label, np.full(16, value, f"u{width // 8}").view(np.uint8)

    def _filled(self, shape: tuple[int, ...], pattern: NDArray[Any]) -> Any:
        x = self.arrays.empty(shape, self.arrays.dtype)
        self._fill(x, pattern & 1 if self.is_boolean else pattern)
        return x

    def _fill(self, dense: Any, pattern: NDArray[Any]) -> None:
        memory = self.arrays.bits(dense)
        block = self.arrays.upload(pattern[: len(memory)])
        whole = len(memory) - len(memory) % len(pattern)
        if whole:
            memory[:whole].view(self.arrays.xp.int64).reshape(-1, len(pattern) // 8)[...] = (
                block.view(self.arrays.xp.int64)
            )
        memory[whole:] = block[: len(memory) - whole]

    def _same(self, a: Any, b: Any) -> bool:
        ours, theirs = (self.arrays.bits(each, f"int{self._word_bits}") for each in (a, b))
        return all((ours[part] == theirs[part]).all() for part in chunks(len(ours), 2**27))


def _noise(seed: int) -> NDArray[Any]:
    return np.frombuffer(np.random.default_rng(seed).bytes(NOISE_BYTES), np.uint8)


@contextmanager
def _cupys_generators_hidden() -> Iterator[dict[Any, Any]]:
    """Their state cannot be read, but a draw makes a new one, which shows in what this gives."""
    generators = getattr(sys.modules.get("cupy.random._generator"), "_random_states", {})
    hidden, made = dict(generators), dict[Any, Any]()
    generators.clear()
    try:
        yield made
    finally:
        made |= generators
        generators.clear()
        generators |= hidden
