"""What every case has: its arrays, its call, its reference, and the kernels that it would run."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, fields
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cuperm._commands.cases.arena import (
    GUARD_BYTES,
    Arena,
    Dtype,
    Placed,
    Shape,
    itemsize_of,
    place,
)
from cuperm._ops.op import Check, Op, Reading
from cuperm._planning.builders import build_program
from cuperm._planning.hardware import Gpu
from cuperm._planning.program import Program
from cuperm._runtime import source


class Operand(NamedTuple):
    """An input array besides x."""

    shape: Shape
    dtype: Dtype
    view: str


def reading_of(pad_index: int | None, check: Check, is_owned: bool) -> Reading:
    """Says how a call reads plain indices, or an `Indices` that was made with these arguments."""
    if is_owned:
        return Reading(pad_index, False, True, is_clean=bool(check) and pad_index is None)
    return Reading(pad_index, check)


@dataclass(frozen=True)
class Case(ABC):
    """One call of one operation. A case holds no arrays, so it costs nothing to list.

    Views are named as in `arena.view_of`, and kinds of indices as in `indices.py`.
    """

    shape: Shape  # of the forward call's input, which is the result of an adjoint
    dtype: Dtype
    _: KW_ONLY
    view: str = "dense"  # of x
    out: str | None = None  # a view; "x" to work in place; or "shifted", one element past x
    offsets: tuple[int, int] = (0, 0)  # further elements before x and before a separate out
    adjoint: bool = False  # for operations that may drop or repeat elements
    seed: int | None = None  # by default, it is derived from `str(case)`

    @abstractmethod
    def call(self, device: str) -> Callable[..., Any]:
        """Returns cuperm's function, which takes x, the operands and maybe `out`."""

    @abstractmethod
    def op(self) -> Op:
        """Returns the operation that `call` applies."""

    @abstractmethod
    def reference(self, x: NDArray[Any], *operands: Any) -> NDArray[Any]:
        """Computes the forward result in NumPy, from arrays of opaque words."""

    def result_shape(self) -> Shape:
        """Returns the shape of the forward result."""
        return self.shape

    def output(self) -> tuple[Shape, Dtype]:
        """Returns the shape and the dtype of what the call returns."""
        return self.shape if self.adjoint else self.result_shape(), self.dtype

    def operands(self) -> tuple[Operand, ...]:
        return ()

    def is_torch_only(self) -> bool:
        """Tells whether the call needs tensors."""
        return False

    def takes_out(self) -> bool:
        return not self.is_torch_only()

    def on_cpu_path(self) -> "Case":
        """Returns the case for where no kernel runs. Sums, for one, round differently there."""
        return self

    def prepare(self, memory: NDArray[np.uint8]) -> None:  # noqa: B027
        """Gives meaningful values to those inputs in the arena that random bytes do not suit."""

    def __str__(self) -> str:
        """Returns code that makes this case, leaving out the fields that have their default."""
        changed = [each.name for each in fields(self) if getattr(self, each.name) != each.default]
        arguments = ", ".join(f"{name}={getattr(self, name)!r}" for name in changed)
        return f"{type(self).__name__}({arguments})"

    @property
    def itemsize(self) -> int:
        return itemsize_of(self.dtype)

    def random(self) -> np.random.Generator:
        """Returns a new generator, which always gives the same numbers."""
        seed = zlib.crc32(str(self).encode()) if self.seed is None else self.seed
        return np.random.default_rng(seed)

    @cached_property
    def arena(self) -> Arena:
        x_shape = self.result_shape() if self.adjoint else self.shape
        before_x = self.offsets[0] * self.itemsize
        before_y = self.offsets[1] * itemsize_of(self.output()[1])
        x = place(x_shape, self.dtype, self.view, GUARD_BYTES + before_x)
        if self.out in ("x", "shifted"):
            shift = self.itemsize if self.out == "shifted" else 0
            y = place(*self.output(), self.view, GUARD_BYTES + before_x + shift)
        else:
            y = place(*self.output(), self.out or "dense", x.end + before_y)
        inputs, end = [x], max(x.end, y.end)
        for operand in self.operands():
            inputs.append(place(*operand, start=end))
            end = inputs[-1].end
        return Arena(tuple(inputs), y, end)

    def contents(self) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
        """Returns the arena's bytes before the call, and as they must be after it."""
        before = np.frombuffer(self.random().bytes(self.arena.size), np.uint8).copy()
        self.prepare(before)
        result, after = self.expected(before), before.copy()
        self.arena.y.within(after)[...] = result
        return before, after

    def expected(self, before: NDArray[np.uint8]) -> NDArray[Any]:
        """Returns what the call must make of an arena that holds these bytes."""
        inputs = [each.within(before) for each in self.arena.inputs]
        return self._adjoint_reference(*inputs) if self.adjoint else self.reference(*inputs)

    def _adjoint_reference(self, y: NDArray[Any], *operands: Any) -> NDArray[Any]:
        """Sends each element of y back to where the forward reference takes it from.

        If floats are to be added, y is first overwritten with small integers, so no sum rounds.
        """
        # Positions count from 1, which leaves position 0 for whatever the forward call zeroes.
        positions = np.arange(prod(self.shape) + 1)
        sources = self.reference(positions[1:].reshape(self.shape), *operands)
        if not self.op().sums:
            x = np.zeros(len(positions), y.dtype)
            x[sources] = y
            return x[1:].reshape(self.shape)
        terms = y.view(str(self.dtype))
        if is_float := terms.dtype.kind in "fc":
            real, imaginary = self.random().integers(-3, 4, (2, *terms.shape))
            terms[...] = real + 1j * imaginary if terms.dtype.kind == "c" else real
        totals = np.zeros(len(positions), np.result_type(terms, "f8") if is_float else terms.dtype)
        np.add.at(totals, sources, terms)
        return totals[1:].astype(terms.dtype).view(y.dtype).reshape(self.shape)

    def arrays(self, op: Op) -> dict[str, Placed]:
        """Returns the operation's inputs and its y, by name."""
        x, *operands = self.arena.inputs
        # Indices that the call itself supplies are not in the arena. They are dense int64.
        if op.operands and not operands:
            operands = [place((self.shape[op.axis],), "int64", "dense", start=0)]
        named = {each.name: a for each, a in zip(op.operands, operands, strict=True)}
        return {"x": x, **named, "y": self.arena.y}

    def program(self, gpu: Gpu, op: Op | None = None) -> Program:
        """Plans the call for such a GPU."""
        arrays = self.arrays(op := op or self.op())
        for name, reading in zip(op.indexed, op.readings, strict=False):
            if reading.is_owned:  # An `Indices` holds a dense copy.
                arrays[name] = place(
                    arrays[name].layout.shape, arrays[name].dtype, "dense", start=0
                )
        y = arrays.pop("y")
        dtypes = {name: each.dtype for name, each in arrays.items()}
        task = op.lower(dtypes, y=y.layout, **{name: each.layout for name, each in arrays.items()})
        values = ["x", *(each.name for each in op.operands if not each.is_indices)]
        distances = tuple((name, y.offset - arrays[name].offset) for name in values)
        return build_program(task, gpu, distances)

    def kernels(self, gpu: Gpu) -> list[source.Kernel]:
        op = self.op()
        return source.kernels(self.program(gpu, op), op.applied)
