"""The structs that kernels take, as lists of fields; see kernels/axes.cuh."""

import struct
from collections.abc import Iterable, Sequence

from cuperm._planning.problem import Axis
from cuperm._planning.varying import followed

# Under this, a count or an offset still fits in an i32 after a block's worth is added to it.
NARROW_LIMIT = 2**31 - 2**16


def integer_bits(count: int, *spans: tuple[int, int]) -> int:
    """The width of a kernel's Int."""
    return 32 if max(count, *(end - begin for begin, end in spans)) < NARROW_LIMIT else 64


def packed(bits: int, fields: Iterable[int]) -> bytes:
    values = tuple(fields)
    return followed(struct.Struct(f"<{len(values)}{'i' if bits == 32 else 'q'}").pack)(*values)


def divisor(value: int, bits: int) -> tuple[int, int, int]:
    """The fields of a Divisor."""
    return value, _magic(value, bits), (value - 1).bit_length()


@followed
def _magic(value: int, bits: int) -> int:
    """Granlund and Montgomery's multiplier, less its top bit."""
    magic = ((1 << (value - 1).bit_length()) - value << bits) // value + 1
    return magic - (magic >> bits - 1 << bits)  # signed, like the field


def axes(walked: Sequence[Axis], bits: int) -> list[int]:
    """Nothing is divided by the outermost extent, which is the one that changes most."""
    inner = [field for a in walked[:-1] for field in (*divisor(a.extent, bits), *a.strides)]
    return [*inner, walked[-1].extent, 0, 0, *walked[-1].strides]
