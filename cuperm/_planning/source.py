"""The text handed to the compiler: a kernel's source, and its name expression."""

import hashlib
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cuperm._planning.plan import Plan
from cuperm._planning.structure import Strided

LITERAL_LIMIT = 1024
NAMED_LIMIT = 65536
TABLE_PADDING = 32  # as in kernels/orders.cuh
OPTIONS = ("--std=c++17",)

_PACKAGE = Path(__file__).parent.parent
# A wheel has the kernels inside the package; a checkout has them beside it.
KERNELS = _PACKAGE / "kernels" if (_PACKAGE / "kernels").is_dir() else _PACKAGE.parent / "kernels"


@dataclass(frozen=True)
class OrderType:
    """One of the types of kernels/orders.cuh, and what the source must declare for it."""

    name: str
    declaration: str = ""
    is_constant: bool = True


IDENTITY = OrderType("Identity", is_constant=False)
BUFFER = OrderType("Buffer", is_constant=False)
PLANNED = OrderType("RunTime<u16>", is_constant=False)


def index_type(length: int) -> np.dtype[np.unsignedinteger]:
    return np.dtype(np.uint16 if length <= 2**16 else np.uint32)


def table_of(indices: NDArray[np.int64]) -> NDArray[np.unsignedinteger]:
    padding = np.resize(indices[:TABLE_PADDING], TABLE_PADDING)
    return np.concatenate([indices, padding], dtype=index_type(len(indices)), casting="unsafe")


def compiled_in(indices: NDArray[np.int64]) -> OrderType:
    if len(indices) <= LITERAL_LIMIT:
        return OrderType(f"Literal<{', '.join(map(str, indices.tolist()))}>")
    return named(table_of(indices))


def named(table: NDArray[np.unsignedinteger]) -> OrderType:
    """An array of 16-bit entries, appended to the source."""
    name = f"order_{hashlib.sha256(table.tobytes()).hexdigest()[:16]}"
    text = "".join(map("\\x{:x}".format, table.tolist()))
    return OrderType(
        f"Named<{name}>", f'alignas(16) __device__ const char16_t {name}[] = u"{text}";\n'
    )


def run_time(length: int) -> OrderType:
    return OrderType(f"RunTime<u{8 * index_type(length).itemsize}>", is_constant=False)


def strided(view: Strided) -> OrderType:
    numbers = (view.first, *(number for axis in view.axes for number in axis))
    return OrderType(f"Strided<{', '.join(map(str, numbers))}>")


def plus(number_type: str) -> OrderType:
    return OrderType(f"Plus<{number_type}>", is_constant=False)


def name_expression(plan: Plan, order: OrderType) -> str:
    fixed = plan.fixed if order.is_constant else ()
    constants = (
        str(c).lower() if isinstance(c, bool) else str(c) for c in (*plan.constants, *fixed)
    )
    return f"{plan.family}<{', '.join([f'u{8 * plan.word}', order.name, *constants])}>"


@cache
def family_source(family: str) -> str:
    """A family's file with its headers pasted in, since CuPy's cache key ignores included files."""
    pasted: set[str] = set()

    def paste(name: str) -> str:
        if name in pasted:
            return ""
        pasted.add(name)
        text = (KERNELS / name).read_text(encoding="utf-8").replace("#pragma once\n", "")
        return re.sub(r'^#include "(.+)"$', lambda found: paste(found[1]), text, flags=re.MULTILINE)

    return paste(f"{family}.cu")
