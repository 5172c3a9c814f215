"""The executor's Device. A launch is a process that gets a copy of the memory that it points to."""

import ctypes
import os
import struct
import subprocess
import weakref
from contextlib import nullcontext
from functools import partial

import numpy as np

from cuperm._runtime.protocols import MAX_POINTERS

GUARD_BYTES = 64
ENVIRONMENT = {"ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0"}


class KernelError(Exception):
    """A kernel did what a GPU would not forgive, or would forgive only by luck."""


def _memory(begin, end):
    return np.frombuffer((ctypes.c_char * (end - begin)).from_address(begin), np.uint8)


class CpuDevice:
    index = 0

    def __init__(self, programs, gpu, backwards):
        self.gpu, self._programs, self._backwards = gpu, programs, backwards
        self.launched, self.uploads, self.waits, self.capturing = [], 0, 0, False
        self.largest_cluster, self._spans = 16, []
        # `capturing` may be the id of a capture. Work runs at once on any stream, so events only
        # log who waits for which stream: another stream, or "host".
        self.stream, self.event_waits, self.is_idle = 0, [], True

    def allow(self, owner, begin, end):
        """Kernels may touch these bytes for as long as their owner lives."""
        self._spans = [span for span in self._spans if span[0]() is not None]
        self._spans.append((weakref.ref(owner), begin, end))

    def launcher(self, kernel, pointers, params_bytes):
        return partial(self._launch, kernel, pointers, params_bytes)

    def _launch(self, kernel, count, params_bytes, size, stream, pointers):
        assert (len(pointers), len(size[-1])) == (count, params_bytes)
        self.launched.append(kernel)
        pointers += (0,) * (MAX_POINTERS - count)
        spans = self._spans_around(pointers)
        # In the process, each span lies between guards and keeps its alignment.
        starts, end = [], 0
        for begin, stop in spans:
            starts.append(end + GUARD_BYTES + (begin - end) % 64)
            end = starts[-1] + stop - begin
        arena = np.zeros(end + GUARD_BYTES, np.uint8)
        slices = [
            slice(at, at + stop - begin) for at, (begin, stop) in zip(starts, spans, strict=True)
        ]
        for each, span in zip(slices, spans, strict=True):
            arena[each] = _memory(*span)
        offsets = [
            next((at + p - b for at, (b, e) in zip(starts, spans, strict=True) if b <= p < e), 0)
            for p in pointers
        ]
        after = self._run(kernel, size, offsets, slices, arena)
        for each, span in zip(slices, spans, strict=True):
            _memory(*span)[:] = after[each]
            after[each] = 0
        if after.any():
            raise KernelError("a write fell just outside an array")

    def _spans_around(self, pointers):
        """The live spans that hold a pointer, merged where they meet."""
        live = sorted(span[1:] for span in self._spans if span[0]() is not None)
        if stray := [p for p in pointers if p and not any(b <= p < e or b == p for b, e in live)]:
            raise KernelError(f"{stray[0]:#x} is in no live array")
        merged = []
        for begin, end in live:
            if not any(begin <= p < end for p in pointers):
                continue
            if merged and begin <= merged[-1][1]:
                merged[-1][1] = max(merged[-1][1], end)
            else:
                merged.append([begin, end])
        return merged

    def _run(self, kernel, size, offsets, slices, arena):
        (program, number), (*geometry, params) = self._programs.find(kernel), size
        fields = [number, *geometry, kernel.cluster, kernel.family == "two_pass", self._backwards]
        fields += [*offsets, len(arena), len(params), len(slices)]
        fields += [edge for each in slices for edge in (each.start, each.stop)]
        ran = subprocess.run(
            [program],
            input=struct.pack(f"{len(fields)}q", *fields) + arena.tobytes() + params,
            capture_output=True,
            env=os.environ | ENVIRONMENT,
            timeout=120,
        )
        if ran.returncode:
            raise KernelError(ran.stderr.decode()[:3000])
        return np.frombuffer(ran.stdout, np.uint8).copy()

    def current(self):
        return nullcontext()

    def zero(self, address, nbytes, stream):
        ctypes.memset(address, 0, nbytes)

    def upload(self, values, address, stream):
        self.uploads += 1
        ctypes.memmove(address, values.ctypes.data, values.nbytes)

    def upload_beside_capture(self, values):
        memory = values.copy()
        self.allow(memory, memory.ctypes.data, memory.ctypes.data + memory.nbytes)
        return memory, memory.ctypes.data

    def runs_clusters(self, blocks, stream):
        return blocks <= self.largest_cluster

    def is_capturing(self, stream):
        return bool(self.capturing)

    def capture_id(self, stream):
        return self.capturing or None

    def event(self):
        return _Event(self)

    def error_flag(self):
        error_flag = _ErrorFlag(self)
        self.allow(error_flag, error_flag.address, error_flag.address + 4)
        return error_flag


class _Event:
    def __init__(self, device):
        self._device = device

    def record(self, stream):
        self._stream = stream

    def is_done(self):
        return self._device.is_idle

    def block(self, stream):
        self._device.event_waits.append((stream, self._stream))

    def synchronize_beside_capture(self):
        self.block("host")


class _ErrorFlag:
    def __init__(self, device):
        self._device, self._word = device, np.zeros(1, np.uint32)
        self.address = self._word.ctypes.data

    def record(self, stream):
        pass

    def is_set(self):
        self._device.waits += 1
        return bool(self._word[0])
