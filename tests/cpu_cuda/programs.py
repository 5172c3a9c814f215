"""Builds the kernels with g++, and keeps the executables for later runs and other processes."""

import hashlib
import os
import subprocess
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from cuperm._runtime import source

HERE = Path(__file__).parent
FLAGS = "-std=c++17 -O0 -w -fsanitize=address,undefined -fno-sanitize-recover=all".split()  # noqa: SIM905


def _digest(*texts):
    return hashlib.sha256(repr(texts).encode()).hexdigest()[:24]


def _compile(target, *arguments, code=None):
    """The target appears whole or not at all."""
    partial = target.with_name(f"{target.name}.{os.getpid()}")
    command = ["g++", *FLAGS, f"-I{HERE}", *arguments, "-o", partial]
    built = subprocess.run(command, input=code, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr[:4000]
    partial.replace(target)


@contextmanager
def _locked(folder):
    """Makes other processes wait for what is being built in a folder, rather than build it too."""
    import fcntl  # which Windows lacks

    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


class Programs:
    """Executables that each hold some kernels of one family. `edit` may change their source.

    Each version of the shim has a folder in `root`, and each source text a folder in that. There,
    a symbolic link for each kernel points to "EXECUTABLE:NUMBER".
    """

    def __init__(self, root, edit=lambda text: text):
        compiler = subprocess.check_output(["g++", "--version"])
        shim = [(HERE / name).read_text() for name in ("shim.cpp", "shim.h", "ptx.h")]
        self._root, self._folder = root, root / _digest(compiler, FLAGS, *shim)
        self._source = cache(lambda family: edit(source.family_source(family)))
        self._link = cache(self._link_for)
        with _locked(self._folder):
            if not (self._folder / "shim.o").exists():
                _compile(self._folder / "shim.o", "-O1", "-c", HERE / "shim.cpp")

    def edited(self, edit):
        return Programs(self._root, edit)

    def build(self, kernels):
        """One executable for many kernels is far quicker to build than one for each."""
        families = defaultdict(set)
        for kernel in kernels:
            if not self._link(kernel).is_symlink():
                families[kernel.family].add(kernel)
        with ThreadPoolExecutor() as pool:
            list(pool.map(self._build_family, families.values()))

    def find(self, kernel):
        """Its executable, and its number there."""
        self.build([kernel])
        name, number = os.readlink(link := self._link(kernel)).split(":")
        return link.with_name(name), int(number)

    def _link_for(self, kernel):
        folder = self._folder / f"{kernel.family}-{_digest(self._source(kernel.family))}"
        return folder / _digest(kernel.expression, kernel.declaration)

    def _build_family(self, wanted):
        folder = self._link(next(iter(wanted))).parent
        with _locked(folder):
            missing = {self._link(k): k for k in wanted if not self._link(k).is_symlink()}
            if not (kernels := list(missing.values())):
                return
            launchers = ",\n".join(f"launcher<{kernel.expression}>" for kernel in kernels)
            lines = [
                '#include "shim.h"',
                self._source(kernels[0].family),
                *{kernel.declaration for kernel in kernels},
                f"const shim::Launcher shim::launchers[] = {{{launchers}}};",
            ]
            program = folder / f"program-{_digest(launchers)}"
            _compile(program, self._folder / "shim.o", "-xc++", "-", code="\n".join(lines))
            for number, link in enumerate(missing):
                link.symlink_to(f"{program.name}:{number}")
