"""The text handed to the compiler: a kernel's source, and its name expression."""

import hashlib
import re
import textwrap
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cuperm._indices.static import StaticIndices
from cuperm._planning.program import Launch, Program, Table
from cuperm._planning.tables import index_type, plain_table

LITERAL_LIMIT = 1024
NAMED_LIMIT = 65536
OPTIONS = ("--std=c++17",)

_PACKAGE = Path(__file__).parent.parent
# A wheel has the kernels inside the package; a checkout has them beside it.
KERNELS = _PACKAGE / "kernels" if (_PACKAGE / "kernels").is_dir() else _PACKAGE.parent / "kernels"


class Kernel(NamedTuple):
    family: str
    expression: str
    declaration: str = ""  # what the source must have appended
    cluster: int = 1  # blocks in one
    params_bytes: int = 0  # of that argument


class TableSource(NamedTuple):
    """A program's table, with the indices that it is made from."""

    order: StaticIndices
    table: Table

    @classmethod
    def of(cls, order: StaticIndices | None, table: Table) -> "TableSource":
        assert order
        order = order.of_runs if table.by_runs else order
        return cls(order.inverse if table.inverse else order, table)

    @property
    def are_compiled_in(self) -> bool:
        """A table in a family's format also grows with the size."""
        longest = max(self.order.length, self.order.size if self.table.format else 0)
        return self.order.specialize and longest <= NAMED_LIMIT

    @property
    def dtype(self) -> np.dtype[Any]:
        fills = bool(self.order.stats and self.order.stats.fills)
        return np.dtype("u2") if self.table.format else index_type(self.order.size, fills)

    def values(self) -> NDArray[Any]:
        form, indices = self.table.format, self.order.indices
        return form.build(indices) if form else plain_table(indices, self.dtype)

    def lookup(self) -> tuple[str, str]:
        """Their type in kernels/lookups.cuh, and its declaration."""
        order, form, entry = (
            self.order,
            self.table.format,
            f"{self.dtype.kind}{8 * self.dtype.itemsize}",
        )
        if not self.are_compiled_in:
            return f"RunTime<{entry}>", ""
        if ("type", form) not in order.tables:
            is_literal = order.length <= LITERAL_LIMIT and not form and self.dtype.itemsize == 2
            order.tables["type", form] = (
                _literal(order.indices) if is_literal else _named(self.values())
            )
        name, declaration = order.tables["type", form]
        return name if entry == "u16" else f"As<{entry}, {name}>", declaration


def kernels(program: Program, order: StaticIndices | None) -> list[Kernel]:
    """One for each launch. `order` is what the program's tables are made from."""
    return [_kernel(launch, program, order) for launch in program.launches]


def explain(program: Program, order: StaticIndices | None) -> str:
    lines = []
    for (config, *_), kernel in zip(program.launches, kernels(program, order), strict=True):
        expression = re.sub(r"Literal<[^>]{200,}>", _shortened, kernel.expression)
        lines += [
            f"kernel: {config.family}, because {config.reason}",
            f"name expression: {expression}",
            f"grid: {config.grid[0]:,} x {config.grid[1]}; "
            f"block: {config.block[0]} x {config.block[1]}; "
            f"shared memory: {config.shared_bytes:,} bytes",
        ]
    return "\n".join(lines) or "no kernel: the result is empty"


def _shortened(found: re.Match[str]) -> str:
    return textwrap.shorten(found[0], 80, placeholder=" ...>")


def _kernel(launch: Launch, program: Program, order: StaticIndices | None) -> Kernel:
    config, lookup, declaration = launch.config, launch.lookup or "NoLookup", ""
    constants = config.constants
    if launch.indices and launch.indices.space == "table" and not launch.lookup:
        indices = TableSource.of(order, program.tables[launch.indices.number])
        lookup, declaration = indices.lookup()
        constants += config.fixed if indices.are_compiled_in else ()
    spelled = (str(c).lower() if isinstance(c, bool) else str(c) for c in constants)
    expression = f"{config.family}<{', '.join([f'u{8 * config.word}', lookup, *spelled])}>"
    return Kernel(config.family, expression, declaration, config.cluster, len(config.params))


def _literal(indices: NDArray[np.int64]) -> tuple[str, str]:
    return f"Literal<{', '.join(map(str, indices.tolist()))}>", ""


def _named(table: NDArray[Any]) -> tuple[str, str]:
    """An array of 16-bit entries, appended to the source."""
    name = f"order_{hashlib.sha256(table.tobytes()).hexdigest()[:16]}"
    text = "".join(map("\\x{:x}".format, table.view(np.uint16).tolist()))
    return f"Named<{name}>", f'alignas(16) __device__ const char16_t {name}[] = u"{text}";\n'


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
