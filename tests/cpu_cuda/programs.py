"""Builds the kernels with g++."""

import subprocess
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

from cuperm._launch import source

HERE = Path(__file__).parent
FLAGS = "-std=c++17 -O0 -w -fsanitize=address,undefined -fno-sanitize-recover=all".split()  # noqa: SIM905

_numbers = count()


def _compile(*arguments):
    built = subprocess.run(["g++", *FLAGS, *arguments], capture_output=True, text=True)
    assert built.returncode == 0, built.stderr[:4000]


class Programs:
    """Executables that each hold some kernels of one family. `edit` may change their source."""

    def __init__(self, folder, edit=lambda text: text):
        self._folder, self._edit, self._built = folder, edit, {}
        if not (folder / "shim.o").exists():
            _compile("-O1", "-c", HERE / "shim.cpp", "-o", folder / "shim.o")

    def edited(self, edit):
        return Programs(self._folder, edit)

    def build(self, kernels):
        """One executable for many kernels is far quicker than one for each."""
        families = defaultdict(list)
        for kernel in set(kernels) - set(self._built):
            families[kernel.family].append(kernel)
        with ThreadPoolExecutor() as pool:
            list(pool.map(self._build_family, families.values()))

    def find(self, kernel):
        """Its executable, and its number there."""
        self.build([kernel])
        return self._built[kernel]

    def _build_family(self, kernels):
        launchers = ",\n".join(f"launcher<{kernel.expression}>" for kernel in kernels)
        lines = [
            '#include "shim.h"',
            self._edit(source.family_source(kernels[0].family)),
            *{kernel.declaration for kernel in kernels},
            f"const shim::Launcher shim::launchers[] = {{{launchers}}};",
        ]
        program = self._folder / f"{kernels[0].family}{next(_numbers)}"
        program.with_suffix(".cpp").write_text("\n".join(lines))
        _compile(f"-I{HERE}", program.with_suffix(".cpp"), self._folder / "shim.o", "-o", program)
        self._built |= {kernel: (program, number) for number, kernel in enumerate(kernels)}
