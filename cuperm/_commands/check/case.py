"""One checked call.

Its arrays lie in one arena of random bytes with guards between them. Comparing the whole arena
afterwards shows a wrong result, a missed element and a stray write alike.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

import cuperm
from cuperm import IndexMap
from cuperm._commands.indices import indices_of, map_of
from cuperm._commands.views import Placed, view
from cuperm._indices.static import StaticIndices
from cuperm._layout import VECTOR_BYTES, Layout
from cuperm._ops.copy import Add, Transpose
from cuperm._ops.device import DevicePermute
from cuperm._ops.op import Op
from cuperm._ops.static import StaticPermute
from cuperm._planning.builders import build_program
from cuperm._planning.hardware import Gpu, round_up
from cuperm._planning.program import Program
from cuperm._runtime import source
from cuperm.nn import Permute

GUARD_BYTES = 64


class Arena(NamedTuple):
    inputs: tuple[Placed, ...]
    y: Placed
    size: int


@dataclass(frozen=True)
class Case:
    """A permutation of `axis`, unless it is a map (`take`), a transposition (`axes`) or a sum."""

    shape: tuple[int, ...]
    itemsize: int
    axis: int = -1
    x: str = "dense"  # a view's name
    out: str | None = None  # a view's name; or "x" or "shifted", at x or one element past it
    specialize: bool = False
    module: Literal["forward", "inverse", None] = None  # a method of Permute to call instead
    axes: tuple[int, ...] | None = None
    add: str | None = None  # a dtype
    z: str = "dense"  # the second operand's view
    perm: str = "random"  # a name from indices.py
    one_off: bool = False  # plain indices, through cuperm.permute
    dtype: str | None = None  # of this item size; otherwise, or if the library lacks it, raw words
    offsets: tuple[int, int] = (0, 0)  # further elements before x and before a separate out
    take: str | None = None  # a map's name from indices.py
    adjoint: bool = False  # of that map, whose result then has `shape`

    def __str__(self) -> str:
        if self.add:
            operation = f"plus {self.z} {self.add}"
        elif self.axes:
            operation = f"axes {self.axes}"
        else:
            order = "compiled in" if self.specialize else "a one-off" if self.one_off else "a table"
            order = f"Permute.{self.module}" if self.module else order
            operation = f"axis {self.axis}, {self.take or self.perm}, {order}"
            operation += ", adjoint" * self.adjoint
        return f"{self._arrays()}, {operation}"

    def _arrays(self) -> str:
        out = f", out {self.out}" if self.out else ""
        offsets = f", offsets {self.offsets}" if any(self.offsets) else ""
        items = self.dtype or f"{self.itemsize} B"
        return f"{self.shape} of {items}, x {self.x}{out}{offsets}"

    @property
    def is_torch_only(self) -> bool:
        """Such a call takes no `out` either."""
        return bool(self.module)

    @property
    def dtypes(self) -> tuple[str | None, ...]:
        """Of the inputs. The result's is the first's."""
        return (self.add, self.add) if self.add else (self.dtype,)

    def call(self, device: str) -> Callable[..., Any]:
        if self.add:
            return cuperm.add
        if self.axes:
            is_copy = self.axes == tuple(sorted(self.axes))
            return cuperm.copy if is_copy else partial(cuperm.transpose, axes=self.axes)
        if self.take:
            m = self.index_map
            return partial(m.adjoint if self.adjoint else m, axis=self.axis)
        if self.one_off:
            return partial(cuperm.permute, perm=self.indices(), axis=self.axis)
        if self.module:
            layer = Permute(self.buffer(), self.axis).to(device)
            return layer.inverse if self.module == "inverse" else layer
        p = cuperm.Permutation(self.indices(), specialize=self.specialize)
        return partial(p, axis=self.axis)

    def indices(self) -> NDArray[np.int64]:
        return indices_of(self.perm, self.shape[self.axis % len(self.shape)], self._random())

    @cached_property
    def index_map(self) -> IndexMap:
        return map_of(self.take or "", self.shape[self.axis], self._random(), self.specialize)

    def op(self) -> Op:
        if self.take:
            ops = self.index_map._adjoints if self.adjoint else self.index_map._ops
            return ops.make(self.axis)
        if self.add:
            return Add()
        if self.axes:
            return Transpose(self.axes)
        if self.module or self.one_off:
            return DevicePermute(
                self.axis, self.module == "inverse", "buffer" if self.module else False
            )
        return StaticPermute(StaticIndices(self.indices(), self.specialize), self.axis, False)

    def buffer(self) -> NDArray[np.int64]:
        """What a Permute must hold for `module` to apply `indices`."""
        return np.argsort(self.indices()) if self.module == "inverse" else self.indices()

    @cached_property
    def arena(self) -> Arena:
        x_shape = y_shape = self.shape
        if self.axes:
            y_shape = tuple(self.shape[axis] for axis in self.axes)
        elif self.take:
            mapped = list(self.shape)
            mapped[self.axis] = len(self.index_map)
            x_shape, y_shape = (tuple(mapped), self.shape)[:: 1 if self.adjoint else -1]
        (x,), y, end = placed = self._placed(x_shape, y_shape)
        if not self.add:
            return placed
        z, end = self._place(self.z, self.shape, end)
        return Arena((x, z), y, end)

    def _placed(self, x_shape: tuple[int, ...], y_shape: tuple[int, ...]) -> Arena:
        before_x, before_y = (offset * self.itemsize for offset in self.offsets)
        x, end = self._place(self.x, x_shape, GUARD_BYTES + before_x)
        if self.out in ("x", "shifted"):
            start = GUARD_BYTES + before_x + self.itemsize * (self.out == "shifted")
            y, y_end = self._place(self.x, y_shape, start)
        else:
            y, y_end = self._place(self.out or "dense", y_shape, end + before_y)
        return Arena((x,), y, max(end, y_end))

    def contents(self) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
        """The arena before the call, and as it must be after it."""
        before = np.frombuffer(self._random().bytes(self.arena.size), np.uint8).copy()
        if self.add and "float" in self.add:
            before &= 0xBF  # no NaN, whose bits a sum does not promise
        result = self._result(*(placed.within(before) for placed in self.arena.inputs))
        after = before.copy()
        self.arena.y.within(after)[...] = result
        return before, after

    def _result(self, x: NDArray[Any], *others: NDArray[Any]) -> NDArray[Any]:
        """It may first give the inputs other values."""
        if self.add:
            total: NDArray[Any] = x.view(self.add) + others[0].view(self.add)
            return total.view(x.dtype)
        if self.take:
            return self._mapped(x)
        return x.transpose(self.axes) if self.axes else x.take(self.indices(), self.axis)

    def _mapped(self, x: NDArray[Any]) -> NDArray[Any]:
        m, y = self.index_map, np.zeros(self.arena.y.layout.shape, x.dtype)
        places = np.arange(len(m)) if m.mask is None else np.flatnonzero(m.mask)
        source, target, taken = (
            x.swapaxes(0, self.axis),
            y.swapaxes(0, self.axis),
            m.indices[places],
        )
        if not self.adjoint:
            target[places] = source[taken]
        elif not self.op().sums:
            target[taken] = source[places]
        else:
            totals, terms = self._summable(source, target.shape)
            np.add.at(totals, taken, terms[places])
            target.view(terms.dtype)[...] = totals
        return y

    def _summable(self, x: NDArray[Any], shape: tuple[int, ...]) -> tuple[NDArray[Any], ...]:
        """Totals of zero, and x's numbers. Floats are made small and whole, so no sum rounds."""
        terms = x.view(str(self.dtype))
        if terms.dtype.kind not in "fc":
            return np.zeros(shape, terms.dtype), terms
        whole = self._random().integers(-3, 4, (2, *terms.shape))
        terms[...] = whole[0] + 1j * whole[1] if terms.dtype.kind == "c" else whole[0]
        return np.zeros(shape, np.result_type(terms, np.float64)), terms

    def program(self, gpu: Gpu, op: Op | None = None) -> Program:
        """What the call would run on such a GPU."""
        (x, *others), y, op = self.arena.inputs, self.arena.y, op or self.op()
        names = ["x", *(operand.name for operand in op.operands)]
        layouts = dict(zip(names, (each.layout for each in (x, *others)), strict=False))
        dtypes = dict(zip(names, (*self.dtypes, "int64"), strict=False))
        if len(layouts) < len(names):
            layouts["indices"] = Layout((self.shape[self.axis],), (8,), 8, 0)
        near = [("x", y.offset - x.offset)]
        near += [("addend", y.offset - others[0].offset)] if self.add else []
        return build_program(op.lower(dtypes, y=y.layout, **layouts), gpu, tuple(near))

    def kernels(self, gpu: Gpu) -> list[source.Kernel]:
        op = self.op()
        return source.kernels(self.program(gpu, op), op.applied)

    def mismatch(self, got: NDArray[np.uint8], wanted: NDArray[np.uint8]) -> str | None:
        """The first difference between two arenas, in words."""
        if np.array_equal(got, wanted):
            return None
        y = self.arena.y
        if len(wrong := np.argwhere(y.within(got) != y.within(wanted))):
            at = tuple(wrong[0].tolist())
            bits, right = (bytes(y.within(arena)[at])[::-1].hex() for arena in (got, wanted))
            return f"y{list(at)} is 0x{bits}, not 0x{right}"
        byte = int((got != wanted).argmax())
        return f"a byte {byte - y.offset} from y, outside it, is {got[byte]}, not {wanted[byte]}"

    def _random(self) -> np.random.Generator:
        return np.random.default_rng(zlib.crc32(str(self).encode()))

    def _place(
        self, name: str, shape: tuple[int, ...], start: int, itemsize: int = 0
    ) -> tuple[Placed, int]:
        lying, itemsize = view(name, shape), itemsize or self.itemsize
        offset = start + lying.offset * itemsize
        strides = tuple(stride * itemsize for stride in lying.strides)
        end = round_up(start + lying.buffer_size * itemsize, VECTOR_BYTES) + GUARD_BYTES
        return Placed(Layout(shape, strides, itemsize, offset % VECTOR_BYTES), offset), end
