"""Builds the real kernels with g++ under ASan and UBSan, and runs the planner's plans on them."""

import os
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cuperm._commands.cases import GUARD_BYTES, Placed
from cuperm._gpu import source
from cuperm._order import Order
from cuperm._planning.choose import route
from cuperm._planning.plan import Plan

HERE = Path(__file__).parent
FLAGS = "-std=c++17 -O0 -w -fsanitize=address,undefined -fno-sanitize-recover=all".split()  # noqa: SIM905


@dataclass(frozen=True)
class Step:
    plan: Plan
    order: source.OrderType
    table: bytes
    x: Placed
    y: Placed

    @property
    def expression(self):
        return source.name_expression(self.plan, self.order)


def steps_of(case, gpu):
    """The launches that a call makes. A temporary lies just past the case's arena."""
    x, y, size = case.arrays()
    if not x.layout.nbytes:
        return []
    order = Order(case.indices(), case.specialize)
    table = b"" if order.is_compiled_in else source.table_of(order.indices).tobytes()
    plans = route(x.layout, y.layout, case.axis % len(case.shape), gpu, y.offset - x.offset)
    if not plans.copy_back:
        return [Step(plans.permute, order.kernel_type, table, x, y)]
    temporary = Placed(x.layout.fresh(), size)
    return [
        Step(plans.permute, order.kernel_type, table, x, temporary),
        Step(plans.copy_back, source.IDENTITY, b"", temporary, y),
    ]


class Simulator:
    """One program for each kernel family, holding every instance that `steps` need."""

    def __init__(self, folder, steps, edit=lambda text: text):
        self._folder = folder
        self._instances = {}
        for step in steps:
            family = self._instances.setdefault(step.plan.family, {})
            family[step.expression] = step.order.declaration
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda family: self._build(family, edit), self._instances))

    def _build(self, family, edit):
        instances = self._instances[family]
        launchers = ",\n".join(f"launcher<{expression}>" for expression in instances)
        text = "\n".join(
            [
                '#include "shim.h"',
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

    def fault(self, case, steps):
        """What went wrong in a case, or None."""
        before, wanted = case.arenas()
        spare = bytes(case.arrays()[0].layout.nbytes + GUARD_BYTES if len(steps) > 1 else 0)
        for backwards in (False, True):
            arena = before.tobytes() + spare
            for step in steps:
                ran = self._launch(step, arena, backwards)
                if ran.returncode:
                    return ran.stderr.decode()[:3000]
                arena = ran.stdout
            if mismatch := case.mismatch(np.frombuffer(arena, np.uint8, len(before)), wanted):
                return mismatch
        return None

    def _launch(self, step, arena, backwards):
        plan = step.plan
        request = struct.pack(
            "16q",
            list(self._instances[plan.family]).index(step.expression),
            *(*plan.grid, *plan.block, plan.shared_bytes, backwards),
            *(len(arena), len(step.table), len(plan.shape)),
            *(a.offset + edge for a in (step.x, step.y) for edge in (0, *a.layout.span)),
        )
        return subprocess.run(
            [self._folder / plan.family],
            input=request + arena + step.table + plan.shape,
            capture_output=True,
            env=os.environ | {"ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0"},
            timeout=120,
        )
