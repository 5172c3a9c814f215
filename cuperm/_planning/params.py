"""The parameter structs that kernels take by value, with their members by name.

tests/kernels/test_signatures.py compares every name, offset and width with the CUDA source.
"""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from cuperm._planning.hardware import ceil_div, round_up
from cuperm._planning.problem import Axis
from cuperm._planning.symbolic import symbolic

# Below this, a count or an offset still fits in an i32 after a block's worth is added to it.
NARROW_LIMIT = 2**31 - 2**16

# Each member is an integer, a list (an array), or Members or Params (a nested struct).
Members = dict[str, Any]
# Runs of members in the order of their declaration, each with the width of its integers in bits
Params = tuple[tuple[int, Members], ...]


class Field(NamedTuple):
    """One integer of a struct."""

    name: str  # as C++ spells it, such as "axes[0].extent.value"
    offset: int  # in bytes
    code: str  # of the `struct` module
    value: int


def of(bits: int, /, **members: Any) -> Params:
    """Members whose integers have this width. Members of another width follow with `+`."""
    return ((bits, members),)


def fields(params: Params) -> Iterator[Field]:
    """The integers in order, each aligned to its own width."""
    end = 0
    for name, bits, value in _flattened("", 0, params):
        offset = round_up(end, bits // 8)
        end = offset + bits // 8
        yield Field(name[1:], offset, "i" if bits == 32 else "q", value)


def _flattened(name: str, bits: int, member: Any) -> Iterator[tuple[str, int, int]]:
    if isinstance(member, tuple):
        for own_bits, members in member:
            yield from _flattened(name, own_bits, members)
    elif isinstance(member, dict):
        for key, inner in member.items():
            yield from _flattened(f"{name}.{key}", bits, inner)
    elif isinstance(member, list):
        for at, inner in enumerate(member):
            yield from _flattened(f"{name}[{at}]", bits, inner)
    else:
        yield name, bits, member


def packed(params: Params) -> bytes:
    """The struct's bytes. Constant fields are packed now, and symbolic ones once they are known."""
    listed = list(fields(params))
    codes = "".join(field.code for field in listed)
    constants = (field.value if isinstance(field.value, int) else 0 for field in listed)
    image = struct.pack(f"@{codes}0{max(codes)}", *constants)  # "0q" pads the end, as C++ does
    form, parts, done = "<", list[Any](), 0
    for _, offset, code, value in listed:
        if not isinstance(value, int):
            form += f"{offset - done}s" * (offset > done) + code
            parts += [image[done:offset], value] if offset > done else [value]
            done = offset + struct.calcsize(code)
    return symbolic(struct.Struct(f"{form}{len(image) - done}s").pack)(*parts, image[done:])


def integer_bits(count: int, *spans: tuple[int, int]) -> int:
    """The width of a kernel's `Int`, which must hold a count and any offset in these spans."""
    return 32 if all(n < NARROW_LIMIT for n in (count, *(b - a for a, b in spans))) else 64


def fast_divmod(value: int, bits: int = 32) -> Members:
    """A `FastDivmod` of kernels/axes.cuh, like the structs that follow."""
    return dict(value=value, magic=_magic(value, bits), shift=(value - 1).bit_length())


@symbolic
@lru_cache(1024)
def _magic(value: int, bits: int) -> int:
    """Granlund and Montgomery's multiplier, without its top bit."""
    magic = ((1 << (value - 1).bit_length()) - value << bits) // value + 1
    return magic - (magic >> bits - 1 << bits)  # signed, like the field


def span(extremes: tuple[int, int]) -> Members:
    return dict(begin=extremes[0], end=extremes[1])


def spread(axis: Axis, rows: int, multiple: int) -> tuple[Axis, int, Members]:
    """The axis of each thread's first row, the number of rows per thread, and their `Spread`."""
    spacing = round_up(ceil_div(axis.extent, rows), multiple)
    # One row per thread is better if too many of the others would lie past the end.
    if (rows - 1) * spacing >= axis.extent + spacing // 2 or spacing >= axis.extent:
        return axis, 1, dict(spacing=0, extent=0, step=dict(x=0, y=0, z=0))
    step = dict(zip("xyz", (spacing * stride for stride in axis.strides), strict=True))
    return replace(axis, extent=spacing), rows, dict(spacing=spacing, extent=axis.extent, step=step)


def axes(walked: Sequence[Axis], bits: int) -> list[Members]:
    """Nothing is divided by the outermost extent, which is the one that changes most often."""
    outermost = vars(walked[-1]) | dict(extent=dict(value=walked[-1].extent, magic=0, shift=0))
    return [*(vars(a) | dict(extent=fast_divmod(a.extent, bits)) for a in walked[:-1]), outermost]
