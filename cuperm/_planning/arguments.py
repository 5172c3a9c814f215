"""The structs that kernels take, as lists of fields; see kernels/axes.cuh."""

import struct
from collections.abc import Iterable

from cuperm._planning.problem import Axis

# Under this, a count or an offset still fits in an i32 after a block's worth is added to it.
NARROW_LIMIT = 2**31 - 2**16


def integer_bits(count: int, *spans: tuple[int, int]) -> int:
    """The width of a kernel's Int."""
    return 32 if max(count, *(end - begin for begin, end in spans)) < NARROW_LIMIT else 64


def packed(bits: int, fields: Iterable[int]) -> bytes:
    """Signed or unsigned fields of one width."""
    values = [field % 2**bits for field in fields]
    return struct.pack(f"<{len(values)}{'I' if bits == 32 else 'Q'}", *values)


def divisor(value: int, bits: int) -> tuple[int, int, int]:
    """The fields of a Divisor: Granlund and Montgomery's multiplier, less its top bit."""
    shift = (value - 1).bit_length()
    magic = (2**shift - value) * 2**bits // value + 1
    return value, magic - (magic >> bits - 1 << bits), shift  # signed, like the field


def axes(walked: Iterable[Axis], bits: int) -> list[int]:
    return [field for a in walked for field in (*divisor(a.extent, bits), *a.strides)]
