"""What operations that add need to know of a dtype."""

from cuperm._layout import Layout
from cuperm._task import Epilogue, Number

_NUMBERS = {
    "float16": Number("Float16", 2, widening=2),
    "bfloat16": Number("BFloat16", 2, widening=2),
    "float32": Number("Float32", 4),
    "float64": Number("Float64", 8),
    **{
        f"{u}int{n}": Number(f"Integer<u{n}>", n // 8, is_signed=not u)
        for u in ("", "u")
        for n in (8, 16, 32, 64)
    },
}
_COMPLEX_PARTS = {"complex64": _NUMBERS["float32"], "complex128": _NUMBERS["float64"]}


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def number_type(dtype: object, name: str, function: str, *, with_complex: bool = True) -> Number:
    """What adds this torch or NumPy dtype, or its parts. Raises if nothing does."""
    types = _NUMBERS | _COMPLEX_PARTS if with_complex else _NUMBERS
    if not (found := types.get(dtype_name(dtype))):
        floats = "float16, bfloat16, float32, float64" + ", complex64, complex128" * with_complex
        raise TypeError(f"{name} has dtype {dtype}; {function} takes {floats} and the integers")
    return found


def summing(dtype: object, function: str, x: Layout, y: Layout) -> Epilogue:
    check_aligned(function, x, y)
    return Epilogue("sum", number_type(dtype, "x", function))


def check_aligned(function: str, *arrays: Layout) -> None:
    if any(at % each.itemsize for each in arrays for at in (each.misalignment, *each.strides)):
        raise ValueError(f"{function} needs its arrays to be aligned to their item size")
