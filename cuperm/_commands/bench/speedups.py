"""Times a model's step with and without `accelerate`, in two processes that take turns.

The plain one never calls `accelerate`, so torch's operators are untouched there.
"""

import gc
import json
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import redirect_stdout
from importlib.util import find_spec
from statistics import median
from typing import Any

import torch

import cuperm
from cuperm._commands.bench.known_models import MODELS
from cuperm._commands.bench.overheads import environment_with_cache
from cuperm._commands.memory import is_exhaustion
from cuperm._commands.report import Result
from cuperm._commands.timing import timed

TURNS, TURN_SECONDS = 7, 0.2
CACHES = "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"
SAMPLED = 256  # elements of the loss and of each gradient, or of the outputs
TOLERANCE = 0.05  # of their norm. torch's own 16-bit sums round at every term.


class Worker:
    """A process with empty caches of kernels and graphs, which runs the methods of a `_Run`."""

    def __init__(self, name: str) -> None:
        self._cache = tempfile.TemporaryDirectory()
        self._process = subprocess.Popen(
            [sys.executable, "-c", f"import {__name__} as m; m.serve({name!r})"],
            env=environment_with_cache(self._cache.name) | dict.fromkeys(CACHES, self._cache.name),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def ask(self, method: str, *arguments: object) -> Any:
        self.tell(method, *arguments)
        return self.answer()

    def tell(self, method: str, *arguments: object) -> None:
        assert self._process.stdin
        print(json.dumps([method, *arguments]), file=self._process.stdin, flush=True)

    def answer(self) -> Any:
        assert self._process.stdout
        if not (line := self._process.stdout.readline()):
            raise ChildProcessError("the model's process failed, with the error above")
        if (answer := json.loads(line)) == "out of memory":
            raise MemoryError
        return answer

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()
        self._cache.cleanup()


def measure(name: str) -> list[Result]:
    result: Result = {"group": MODELS[name].group, "name": name, "ok": True}
    if not find_spec(library := MODELS[name].library):
        return [result | {"skipped": f"{library} is not installed"}]
    torch.cuda.empty_cache()
    plain, ours = Worker(name), Worker(name)
    try:
        return [result | compared(plain, ours) | {"description": MODELS[name].description}]
    except ChildProcessError as error:
        return [result | {"ok": False, "skipped": str(error)}]
    finally:
        plain.close()
        ours.close()


def compared(plain: Worker, ours: Worker) -> Result:
    plain.tell("wait")  # so that both build the model at once
    ours.ask("wait")
    plain.answer()
    # Whichever goes first also waits for CUDA's libraries to come from the disk.
    our_first, plain_first = ours.ask("first_step", True), plain.ask("first_step", False)
    turns = [(plain.ask("turn"), ours.ask("turn")) for _ in range(TURNS)]
    plain_time, our_time = map(median, zip(*turns, strict=True))
    our_last, plain_last = ours.ask("last_step"), plain.ask("last_step")
    got, wanted = (torch.tensor(each["sample"]).double() for each in (our_first, plain_first))
    # The loss comes first, and would hide the gradients.
    errors = [float((got - wanted)[n:].norm() / wanted[n:].norm()) for n in (0, 1)]
    return {
        "ok": all(error <= TOLERANCE for error in errors),
        "microseconds": our_time,
        "peer_microseconds": {"torch": plain_time},
        "speedup": plain_time / our_time,
        "gradient_error": errors[1],
        "first_step_seconds": plain_first["seconds"],
        "first_step_extra_seconds": our_first["seconds"] - plain_first["seconds"],
        "peak_memory_ratio": our_last["peak_bytes"] / plain_last["peak_bytes"],
        "taken": our_last["taken"],
        "profile": plain.ask("profile"),
    }


class _Run:
    """One side of the comparison."""

    _switch: Any = None

    def __init__(self, name: str) -> None:
        self._model = MODELS[name]
        torch.use_deterministic_algorithms(self._model.is_deterministic)
        torch.manual_seed(0)
        with torch.device("cuda"):
            step = self._model.build()
        self._step = torch.compile(step) if self._model.is_compiled else step

    def wait(self) -> None:
        torch.cuda.synchronize()

    def first_step(self, accelerates: bool) -> Result:
        def first() -> Any:
            self._switch = cuperm.accelerate() if accelerates else None
            return self._step()

        tensors, seconds = timed(first, torch.cuda.synchronize)
        count = SAMPLED if len(tensors) > 1 else SAMPLED**2
        sample = [each.flatten()[:: each.numel() // count | 1].float() for each in tensors]
        gc.collect()
        gc.disable()
        return {"seconds": seconds, "sample": torch.cat(sample).tolist()}

    def turn(self) -> float:
        """The microseconds of a step, when several follow each other with no wait."""
        count = max(1, round(TURN_SECONDS / self._seconds(1)))
        return 1e6 * self._seconds(count) / count

    def last_step(self) -> Result:
        torch.cuda.reset_peak_memory_stats()
        taken = self._switch.taken if self._switch else Counter()
        taken.clear()
        self._step()
        return {"peak_bytes": torch.cuda.max_memory_allocated(), "taken": taken}

    def profile(self) -> Result | None:
        if self._model.is_compiled:  # whose kernels get no rows
            return None
        with cuperm.profile() as report:
            self._step()
        return report.summary | {"text": str(report)}

    def _seconds(self, steps: int) -> float:
        def run() -> None:
            for _ in range(steps):
                self._step()

        return timed(run, torch.cuda.synchronize)[1]


def serve(name: str) -> None:
    answers = sys.stdout
    with redirect_stdout(sys.stderr):
        run = None
        for method, *arguments in map(json.loads, sys.stdin):
            try:
                run = run or _Run(name)
                answer = getattr(run, method)(*arguments)
            except RuntimeError as error:
                if not is_exhaustion(error):
                    raise
                answer = "out of memory"
            torch.cuda.synchronize()
            print(json.dumps(answer), file=answers, flush=True)
