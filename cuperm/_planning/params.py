"""The structs that kernels take, as lists of fields; see kernels/axes.cuh."""

import struct
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import groupby
from typing import Any

from cuperm._planning.hardware import ceil_div, round_up
from cuperm._planning.problem import Axis
from cuperm._planning.symbolic import symbolic

# Under this, a count or an offset still fits in an i32 after a block's worth is added to it.
NARROW_LIMIT = 2**31 - 2**16


def integer_bits(count: int, *spans: tuple[int, int]) -> int:
    """The width of a kernel's Int."""
    return 32 if all(n < NARROW_LIMIT for n in (count, *(b - a for a, b in spans))) else 64


def packed(bits: int, fields: Iterable[int]) -> bytes:
    """Fields that do not follow the batch size are packed once, ahead of any formula."""
    form, parts = "<", list[Any]()
    for is_fixed, run in groupby(fields, lambda field: isinstance(field, int)):
        values = list(run)
        codes = f"{len(values)}{'i' if bits == 32 else 'q'}"
        form += f"{len(values) * bits // 8}s" if is_fixed else codes
        parts += [struct.pack(f"<{codes}", *values)] if is_fixed else values
    return symbolic(struct.Struct(form).pack)(*parts)


def joined(first: bytes, rest: bytes) -> bytes:
    """A struct whose base, of 64-bit fields, is `first`."""
    return _concatenated(first, rest, bytes(-len(rest) % 8))


@symbolic
def _concatenated(*parts: bytes) -> bytes:
    return b"".join(parts)


def divisor(value: int, bits: int) -> tuple[int, int, int]:
    """The fields of a Divisor."""
    return value, _magic(value, bits), (value - 1).bit_length()


@symbolic
@lru_cache(1024)
def _magic(value: int, bits: int) -> int:
    """Granlund and Montgomery's multiplier, less its top bit."""
    magic = ((1 << (value - 1).bit_length()) - value << bits) // value + 1
    return magic - (magic >> bits - 1 << bits)  # signed, like the field


def spread(axis: Axis, rows: int, multiple: int) -> tuple[Axis, int, list[int]]:
    """An axis of each thread's first row, a thread's rows, and the fields of a Spread."""
    apart = round_up(ceil_div(axis.extent, rows), multiple)
    if (rows - 1) * apart >= axis.extent + apart // 2 or apart >= axis.extent:  # too many are spare
        return axis, 1, [0] * 5
    steps = (apart * stride for stride in axis.strides)
    return replace(axis, extent=apart), rows, [apart, axis.extent, *steps]


def axes(walked: Sequence[Axis], bits: int) -> list[int]:
    """Nothing is divided by the outermost extent, which is the one that changes most."""
    inner = [field for a in walked[:-1] for field in (*divisor(a.extent, bits), *a.strides)]
    return [*inner, walked[-1].extent, 0, 0, *walked[-1].strides]
