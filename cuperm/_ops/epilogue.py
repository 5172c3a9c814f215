"""Operations that compute on what they move."""

from cuperm._layout import Layout

_NUMBER_TYPES = {
    "float16": "Float16",
    "bfloat16": "BFloat16",
    "float32": "Float32",
    "float64": "Float64",
} | {f"{sign}int{bits}": f"Integer<u{bits}>" for sign in ("", "u") for bits in (8, 16, 32, 64)}
_COMPLEX_TYPES = {"complex64": "Float32", "complex128": "Float64"}


def number_type(dtype: object, name: str, function: str, *, with_complex: bool = False) -> str:
    """The type in kernels/epilogues.cuh that adds this torch or NumPy dtype, or its parts."""
    types = _NUMBER_TYPES | _COMPLEX_TYPES if with_complex else _NUMBER_TYPES
    if not (found := types.get(str(dtype).removeprefix("torch."))):
        floats = "float16, bfloat16, float32, float64" + ", complex64, complex128" * with_complex
        raise TypeError(f"{name} has dtype {dtype}; {function} takes {floats} and the integers")
    return found


def check_aligned(function: str, *arrays: Layout) -> None:
    if any(at % each.itemsize for each in arrays for at in (each.misalignment, *each.strides)):
        raise ValueError(f"{function} needs its arrays to be aligned to their item size")
