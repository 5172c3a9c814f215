"""Operations that compute on what they move."""

from typing import Any

from cuperm._layout import Layout
from cuperm._ops import rules
from cuperm._ops.op import Array, Op, Primitives
from cuperm._piece import Finish, Piece

_NUMBER_TYPES = {
    "float16": "Float16",
    "bfloat16": "BFloat16",
    "float32": "Float32",
    "float64": "Float64",
} | {f"{sign}int{bits}": f"Integer<u{bits}>" for sign in ("", "u") for bits in (8, 16, 32, 64)}


class Add(Op):
    operand = "addend"

    def result(self, a: Array, b: Array) -> tuple[int, ...]:
        rules.check_like(a, tuple(a.shape), b, "b")
        _number_type(a.dtype)
        return tuple(a.shape)

    def lower(self, a: Layout, b: Layout, y: Layout, dtype: object) -> Piece:
        if any(at % a.itemsize for each in (a, b, y) for at in (each.phase, *each.strides)):
            raise ValueError("add needs a, b and out to be aligned to their item size")
        return Piece(a, y, finish=Finish(b, _number_type(dtype)))

    def eager(self, library: Primitives, a: Any, b: Any) -> Any:
        return library.add(a, b)

    def adjoint(self) -> None:
        return None

    def batched(self, rank: int) -> Op:
        return self


def _number_type(dtype: object) -> str:
    """The type in kernels/finishes.cuh that adds this torch or NumPy dtype."""
    name = str(dtype).removeprefix("torch.")
    if name not in _NUMBER_TYPES:
        raise TypeError(
            f"a has dtype {dtype}; add takes float16, bfloat16, float32, float64 and the integers"
        )
    return _NUMBER_TYPES[name]
