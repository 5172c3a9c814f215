"""`cuperm bench`: each workload checked, then timed beside a copy and the peers."""

import gc
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cuperm._backends.torch.tensors import raw
from cuperm._commands.backends import random_tensor
from cuperm._commands.bench import chains, experts, given, model, overheads, peers, sweeps
from cuperm._commands.bench.workloads import Workload, listed
from cuperm._commands.memory import is_exhaustion
from cuperm._commands.timing import Work, device_time, replay_time

Job = Callable[[], list[dict[str, Any]]]

# A small case rotates over this many inputs, or over this many bytes if that is fewer.
ROTATED_INPUTS = 256
ROTATED_BYTES = 2**28

# What the groups that are timed in both directions stand for
KINDS = {
    "rows": "Permutation",
    "backward": "Permutation",
    "long": "Permutation, long rows",
    "structured": "Permutation, long rows",
    "long-backward": "Permutation, long rows",
    "module": "nn.Permute",
    "maps": "IndexMap",
    "live": "indices on the device",
    "per-row": "indices for each row",
    "chains": "fuse",
}

_RIVALS = {"given": given.rivals, "fuse": chains.rivals}


def jobs(peer_names: list[str], seed: int = 0) -> list[tuple[str, str, Job]]:
    """Every measurement, as its group, its name, and a function that returns its cases."""
    workloads = [*listed(), *sweeps.workloads(seed)]
    return [
        *((w.group, w.name, partial(measure, w, peer_names)) for w in workloads),
        ("model", "training step", partial(model.training_step, peer_names)),
        ("model", "experts", partial(experts.training_steps, peer_names)),
        ("calls", "host time", overheads.host_times),
        ("calls", "host time of fuse", chains.host_times),
        ("startup", "first calls", overheads.startup),
    ]


def run(group: str, name: str, job: Job) -> list[dict[str, Any]]:
    """A job that runs out of memory is skipped, so that the others' figures are kept."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*without being fused")  # which would time the function
        try:
            return job()
        except (MemoryError, RuntimeError, UserWarning) as error:
            if not is_exhaustion(error):
                raise
    gc.collect()  # the traceback's arrays
    return [{"group": group, "name": name, "ok": True, "skipped": "out of memory"}]


def measure(workload: Workload, peer_names: list[str]) -> list[dict[str, Any]]:
    torch.cuda.empty_cache()
    x, rivals = workload.input(), _RIVALS.get(workload.op, peers.rivals)(workload)
    is_backward = workload.view == "grad"
    inputs = [x]
    if workload.group == "small":
        count = max(2, min(ROTATED_INPUTS, ROTATED_BYTES // x.nbytes))
        inputs += [workload.input(seed) for seed in range(1, count)]

    reference, gradient = next(iter(rivals.eager.values())), x
    if is_backward and (workload.take or workload.op == "fuse"):
        # Small and whole, so that sums are exact in any order
        gradient = torch.randint_like(reference(x), -3, 4)

    def work_of(function: peers.Function, x: Tensor) -> Callable[[], Tensor]:
        if not is_backward:
            return lambda: function(x)
        leaf = torch.empty_like(x).requires_grad_()
        y = function(leaf)
        return lambda: torch.autograd.grad(y, leaf, gradient, retain_graph=True)[0]

    def time_of(calls: list[Work]) -> float:
        return replay_time(calls) if len(calls) > 1 else device_time(calls[0])

    wanted = rivals.undo(gradient) if is_backward and rivals.undo else reference(x)
    first_calls = {}
    if workload.op == "fuse":
        first_calls["cuperm"], learning_bytes = _first_call(lambda: work_of(rivals.ours, x)())
    is_right, extra_bytes = _checked(work_of(rivals.ours, x), x, wanted)
    del wanted

    dense = [
        each
        if each.storage_offset() == 0 and each.is_contiguous()
        else each.clone(memory_format=torch.contiguous_format)
        for each in inputs
    ]
    copied, moved = dense, rivals.moved_bytes or (3 if workload.op == "add" else 2) * x.nbytes
    if rivals.moved_bytes:
        copied = [random_tensor((moved // 2,), torch.uint8, "cuda", seed=0)]
    copy_time = time_of([partial(rivals.copy, each) for each in copied])
    our_time = time_of([work_of(rivals.ours, each) for each in inputs])

    in_torch = dict(rivals.eager) if "torch" in peer_names else {}
    can_compile = x.ndim <= peers.MAX_COMPILED_RANK
    if "torch.compile" in peer_names and can_compile:
        in_torch["torch.compile"] = peers.compiled(reference)
        if first_calls:
            first_calls["torch.compile"], _ = _first_call(
                lambda: work_of(in_torch["torch.compile"], x)()
            )
    times = {name: time_of([work_of(f, each) for each in inputs]) for name, f in in_torch.items()}
    # These two do not join torch's graphs or its autograd, and JAX has no views.
    if len(inputs) == 1 and not is_backward:
        if "cupy" in peer_names and rivals.in_cupy:
            times["cupy"] = device_time(peers.cupy_work(rivals.in_cupy, x, rivals.other))
        in_jax = "jax" in peer_names and can_compile and dense[0] is x
        if in_jax and rivals.in_jax and (took := peers.jax_time(rivals.in_jax, x, rivals.other)):
            times["jax"] = took
    case = {
        "group": workload.group,
        "name": workload.name,
        "ok": is_right,
        "shape": workload.shape,
        "dtype": workload.dtype,
        "microseconds": our_time,
        "copy_microseconds": copy_time,
        "gigabytes_per_second": moved / our_time / 1e3,
        "share": copy_time / our_time,
        "extra_bytes": extra_bytes,
        "peers": {name: copy_time / took for name, took in times.items()},
    }
    if first_calls:
        case |= {"first_call_seconds": first_calls, "learning_bytes": learning_bytes}
    return [case]


def _first_call(work: Work) -> tuple[float, int]:
    """Its seconds, and its peak of device memory."""
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    start, before = time.perf_counter(), torch.cuda.memory_allocated()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start, torch.cuda.max_memory_allocated() - before


def _checked(work: Callable[[], Tensor], x: Tensor, wanted: Tensor) -> tuple[bool, int]:
    """Whether a first call gives `wanted`, and its peak of device memory beyond a fresh result."""
    import cupy

    # The allocator hands this block to the call; unpoisoned, it might hold the right answer.
    torch.full_like(raw(wanted), 85)
    pool = cupy.get_default_memory_pool()
    pool.free_all_blocks()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"] + pool.total_bytes()
    got = work()
    peak = torch.cuda.memory_stats()["requested_bytes.all.peak"] + pool.total_bytes()
    extra = peak - before - (0 if got is x else got.nbytes)
    return got.is_contiguous() and torch.equal(raw(got), raw(wanted)), extra
