"""Builds the real kernels with g++ under ASan and UBSan, and runs the planner's plans on them."""

import os
import shutil
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from cuperm._commands.case import GUARD_BYTES, Placed
from cuperm._planning import source
from cuperm._planning.layout import Layout

HERE = Path(__file__).parent
FLAGS = "-std=c++17 -O0 -w -fsanitize=address,undefined -fno-sanitize-recover=all".split()  # noqa: SIM905

needs_compiler = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("g++"), reason="needs g++ on Linux"
)


class Simulator:
    """One program for each kernel family, holding every instance that `launches` need."""

    def __init__(self, folder, launches, edit=lambda text: text):
        self._folder = folder
        self._instances = {}
        for plan, order in launches:
            family = self._instances.setdefault(plan.family, {})
            family[source.name_expression(plan, order)] = order.declaration
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda family: self._build(family, edit), self._instances))

    def _build(self, family, edit):
        instances = self._instances[family]
        launchers = ",\n".join(f"launcher<{expression}>" for expression in instances)
        text = "\n".join(
            [
                '#include "shim.h"',
                '#include "ptx.h"',
                edit(source.family_source(family)),
                *set(instances.values()),
                '#include "main.h"',
                f"const Launcher launchers[] = {{{launchers}}};",
            ]
        )
        program = self._folder / family
        program.with_suffix(".cpp").write_text(text)
        command = ["g++", *FLAGS, f"-I{HERE}", program.with_suffix(".cpp"), "-o", program]
        built = subprocess.run(command, capture_output=True, text=True)
        assert built.returncode == 0, built.stderr[:4000]

    def fault(self, case, gpu):
        """What went wrong in a case, or None."""
        before, wanted = case.contents()
        for backwards in (False, True):
            try:
                after = self.run(case, gpu, before, backwards)
            except subprocess.CalledProcessError as error:
                return error.stderr.decode()[:3000]
            if mismatch := case.mismatch(after, wanted):
                return mismatch
        return None

    def run(self, case, gpu, before, backwards=False, buffer=None):
        """The arena after the case's call. `buffer` replaces that of a case with a module."""
        arena, launches = before.tobytes(), case.launches(gpu)
        if not launches:
            return before
        found, y = case.route(gpu), case.arena.y
        x, *z = case.arena.inputs[:: -1 if found.swapped else 1]
        buffer = case.buffer() if case.module and buffer is None else buffer
        making = [launch for launch in launches if launch[0].family == "tabulate"]
        target = y
        if found.copy_back:  # through a temporary, just past the arena
            target = Placed(y.layout.fresh(), len(arena))
            arena += bytes(y.layout.nbytes + GUARD_BYTES)
        for plan, order in launches[len(making) :][: len(found.plans)]:
            table = b""
            if case.module:
                table = self._tabulate(making, buffer, backwards) if making else buffer.tobytes()
            elif case.permutes and case.order().needs_table(plan):
                table = case.order().table(plan).tobytes()
            arena = self._launch(plan, order, arena, [x, target, *z], table, backwards)
        if found.copy_back:
            arena = self._launch(*launches[-1], arena, [target, y], b"", backwards)
        return np.frombuffer(arena, np.uint8, len(before))

    def _tabulate(self, launches, indices, backwards):
        table_bytes = source.table_of(indices).nbytes
        buffer = Placed(Layout(indices.shape, (8,), 8, 0), 0)
        table = Placed(Layout((table_bytes,), (1,), 1, 0), indices.nbytes + GUARD_BYTES)
        arena = indices.tobytes() + b"\xff" * (GUARD_BYTES + table_bytes)
        for launch in launches:
            arena = self._launch(*launch, arena, [buffer, table], b"", backwards)
        return arena[table.offset :]

    def _launch(self, plan, order, arena, arrays, table, backwards):
        starts = zip([*arrays, arrays[0]], (*plan.offsets, 0), strict=False)
        request = struct.pack(
            "21q",
            list(self._instances[plan.family]).index(source.name_expression(plan, order)),
            *(*plan.grid, *plan.block, plan.shared_bytes, plan.cluster, plan.counters, backwards),
            *(len(arena), len(table), len(plan.shape)),
            *(a.offset + edge for a, start in starts for edge in (start, *a.layout.span)),
        )
        return subprocess.run(
            [self._folder / plan.family],
            input=request + arena + table + plan.shape,
            capture_output=True,
            check=True,
            env=os.environ | {"ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0"},
            timeout=120,
        ).stdout
