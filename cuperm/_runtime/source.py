"""The text handed to the compiler: a kernel's source, and its name expression."""

import hashlib
import re
import textwrap
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cuperm._indices.static import NAMED_LIMIT, StaticIndices
from cuperm._planning import params
from cuperm._planning.program import Launch, Program, Table
from cuperm._planning.tables import index_type, plain_table

LITERAL_LIMIT = 1024
OPTIONS = ("--std=c++17",)

_PACKAGE = Path(__file__).parent.parent
# A wheel has the kernels inside the package; a checkout has them beside it.
KERNELS = _PACKAGE / "kernels" if (_PACKAGE / "kernels").is_dir() else _PACKAGE.parent / "kernels"


class Kernel(NamedTuple):
    family: str
    expression: str
    declaration: str = ""  # text that must be appended to the source
    cluster: int = 1  # blocks per cluster


class TableSource(NamedTuple):
    """A program's table, with the indices that it is made from."""

    static: StaticIndices
    table: Table

    @classmethod
    def of(cls, static: StaticIndices | None, table: Table) -> "TableSource":
        assert static
        static = static.of_runs if table.by_runs else static
        return cls(static.inverse if table.inverse else static, table)

    @property
    def are_compiled_in(self) -> bool:
        """A table in a kernel's own format also grows with the size of the axis."""
        is_long = self.table.format is not None and self.static.size > NAMED_LIMIT
        return self.static.is_constant and not is_long

    @property
    def dtype(self) -> np.dtype[Any]:
        fills = bool(self.static.stats and self.static.stats.fills)
        return np.dtype("u2") if self.table.format else index_type(self.static.size, fills)

    def values(self) -> NDArray[Any]:
        form, indices = self.table.format, self.static.indices
        return form.build(indices) if form else plain_table(indices, self.dtype)

    def lookup(self) -> tuple[str, str]:
        """The table's type in kernels/lookups.cuh, and any declaration that it needs."""
        static, form = self.static, self.table.format
        entry = f"{self.dtype.kind}{8 * self.dtype.itemsize}"
        if not self.are_compiled_in:
            return f"RunTime<{entry}>", ""
        if ("type", form) not in static.tables:
            is_literal = static.length <= LITERAL_LIMIT and not form and self.dtype.itemsize == 2
            static.tables["type", form] = (
                _literal(static.indices) if is_literal else _named(self.values())
            )
        name, declaration = static.tables["type", form]
        return name if entry == "u16" else f"As<{entry}, {name}>", declaration


def kernel_for(launch: Launch, program: Program, static: StaticIndices | None) -> Kernel:
    """`static` is what the program's tables are made from."""
    config, (arguments, declaration) = launch.config, _template_args(launch, program, static)
    expression = f"{config.family}<{', '.join(arguments.values())}>"
    return Kernel(config.family, expression, declaration, config.cluster)


def kernels(program: Program, static: StaticIndices | None) -> list[Kernel]:
    return [kernel_for(launch, program, static) for launch in program.launches]


def explain(program: Program, static: StaticIndices | None) -> str:
    lines = []
    for launch in program.launches:
        config, (arguments, _) = launch.config, _template_args(launch, program, static)
        members = {
            field.name.removesuffix(".value"): f"{field.value:d}"
            for field in params.fields(config.params)
            if not field.name.endswith((".magic", ".shift"))  # which follow from a divisor's value
        }
        lines += [
            f"kernel: {config.family}, because {config.reason}",
            f"name expression: {_shortened(kernel_for(launch, program, static).expression)}",
            _listed("template arguments", arguments),
            _listed("parameters", members),
            f"grid: {config.grid[0]:,} x {config.grid[1]}; "
            f"block: {config.block[0]} x {config.block[1]}; "
            f"shared memory: {config.shared_bytes:,} bytes",
        ]
    return "\n".join(lines) or "no kernel: the result is empty"


def _listed(title: str, values: dict[str, str]) -> str:
    pairs = (f"{name}={_shortened(value).replace(', ', ',')}" for name, value in values.items())
    return textwrap.fill(f"{title}: {' '.join(pairs)}", 100, subsequent_indent="  ")


def _shortened(text: str) -> str:
    return re.sub(r"(Literal<[^>]{40}\d*,)[^>]{150,}>", r"\1 ...>", text)


def _template_args(
    launch: Launch, program: Program, static: StaticIndices | None
) -> tuple[dict[str, str], str]:
    """All of them by name, as C++ spells them, and any declaration that they need."""
    config, ref = launch.config, launch.pointers["indices"]
    arguments = dict(Word=f"u{8 * config.word}", Lookup=config.lookup or "NoLookup")
    for name, value in config.template_args.items():
        arguments[name] = str(value).lower() if isinstance(value, bool) else str(value)
    if config.lookup or not ref:
        return arguments, ""
    table = TableSource.of(static, program.tables[ref.number])
    arguments["Lookup"], declaration = table.lookup()
    for name, pack in config.compiled_in_args.items() if table.are_compiled_in else ():
        arguments[name] = ", ".join(str(field.value) for field in params.fields(pack))
    return arguments, declaration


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
