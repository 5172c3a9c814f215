"""`cuperm bench`, which checks each workload and times it beside a copy and the peers."""

import gc
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cuperm._commands import cases
from cuperm._commands.backends import random_tensor
from cuperm._commands.bench import (
    choices,
    compiled_calls,
    exchanges,
    known_models,
    models,
    operator_calls,
    overheads,
    scatter_sweep,
    scatters,
    speedups,
    sweeps,
)
from cuperm._commands.bench.checking import checked
from cuperm._commands.bench.workloads import Workload, listed
from cuperm._commands.cases.arena import view_of
from cuperm._commands.memory import is_exhaustion
from cuperm._commands.peers import MAX_COMPILED_RANK, Function, cupy_work, jax_time, peers_of
from cuperm._commands.report import Result
from cuperm._commands.timing import Work, device_time, replay_time, timed
from cuperm.nn import Permute

Job = Callable[[], list[Result]]

# A small case rotates over this many inputs, or over this many bytes if that is fewer.
ROTATED_INPUTS = 256
ROTATED_BYTES = 2**28

# The kind of operation in each group that is timed both forward and backward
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
    "scatter": "scatter",
}


def jobs(peer_names: list[str], seed: int = 0) -> list[tuple[str, str, Job]]:
    """Lists every measurement, as its group, its name, and a function that returns its results."""
    workloads = [*listed(), *sweeps.workloads(seed), *scatter_sweep.workloads(seed)]
    return [
        *((w.group, w.name, partial(measure, w, peer_names)) for w in workloads),
        *exchanges.jobs(),
        ("model", "training step", partial(models.training_step, peer_names)),
        ("model", "experts", partial(models.expert_steps, peer_names)),
        ("calls", "host time", overheads.host_times),
        ("calls", "host time of fuse", overheads.fuse_host_times),
        ("calls", "host time of scatter", overheads.scatter_host_times),
        ("calls", "time on the CPU", overheads.cpu_times),
        ("startup", "first calls", overheads.startup),
        ("startup", "graph batches", partial(overheads.startup, "first_graph_batches")),
        *(
            (m.group, name, partial(speedups.measure, name))
            for name, m in known_models.MODELS.items()
        ),
        # These come last, since torch's operators stay overridden for the rest of the process.
        ("calls", "host time of accelerate", choices.host_times),
        *(("accelerate", c.name, partial(choices.measure, c)) for c in operator_calls.calls(seed)),
        *(
            ("accelerate-compiled", c.name, partial(choices.measure_compiled, c))
            for c in compiled_calls.calls(seed)
        ),
    ]


def run(group: str, name: str, job: Job) -> list[Result]:
    """Skips a job that runs out of memory, so that the other jobs' figures are kept."""
    with warnings.catch_warnings():
        # A chain that ran unfused would be timed in cuperm's name.
        warnings.filterwarnings("error", ".*without being fused")
        try:
            return job()
        except (MemoryError, RuntimeError, UserWarning) as error:
            if not is_exhaustion(error):
                raise
    gc.collect()  # The traceback holds arrays.
    return [{"group": group, "name": name, "ok": True, "skipped": "out of memory"}]


def measure(workload: Workload, peer_names: list[str]) -> list[Result]:
    if isinstance(workload.case, cases.ScatterCase):
        return scatters.measure(workload, peer_names)
    torch.cuda.empty_cache()
    case, backward = workload.case, workload.backward
    if isinstance(case, cases.PermutationCase | cases.IndexMapCase):
        drawn: Any = case.reordering()  # Drawing long indices takes seconds, so it is done once.
        case = replace(case, indices=drawn)
    x, operands = _random_array(case, case.view, seed=0), _operands(case)
    ours = _our_function(workload, case, operands)
    peers = peers_of(case, x, *operands, backward=backward)
    if workload.moved_bytes:
        peers = replace(peers, moved_bytes=workload.moved_bytes[backward])
    inputs = [x]
    if workload.group == "small":
        count = max(2, min(ROTATED_INPUTS, ROTATED_BYTES // x.nbytes))
        inputs += [_random_array(case, case.view, seed) for seed in range(1, count)]
    eager, copy = peers.eager, peers.copy
    if workload.after_kernel:
        eager = {name: _after_a_kernel(function) for name, function in eager.items()}
        ours, copy = _after_a_kernel(ours), _after_a_kernel(copy)

    reference, gradient = next(iter(eager.values())), x
    if not backward:
        wanted = reference(x)
    elif peers.inverse:  # torch's own backward pass would turn -0.0 into 0.0.
        wanted = peers.inverse(gradient)
    else:  # Sums of small integers are exact in any order, in float32 or wider.
        gradient = torch.randint_like(reference(x), -3, 4)
        wide = torch.promote_types(x.dtype, torch.float32)
        wanted = _backward_pass(reference, x.to(wide), gradient.to(wide))().to(x.dtype)

    def work_of(function: Function, x: Tensor) -> Work:
        return _backward_pass(function, x, gradient) if backward else lambda: function(x)

    def time_of(function: Function) -> float:
        return _time([work_of(function, each) for each in inputs])

    first_calls = {}
    if isinstance(case, cases.ChainCase):
        first_calls["cuperm"], learning_bytes = _first_call(lambda: work_of(ours, x)())
    is_right, extra_bytes = checked(work_of(ours, x), wanted, in_place=bool(case.out))
    del wanted

    is_dense = x.storage_offset() == 0 and x.is_contiguous()
    moved = peers.moved_bytes or (2 + len(operands)) * x.nbytes
    if peers.moved_bytes:
        copied = [random_tensor((moved // 2,), torch.uint8, "cuda", seed=0)]
    else:
        copied = [a if is_dense else a.clone(memory_format=torch.contiguous_format) for a in inputs]
    copy_time, our_time = _time([partial(copy, each) for each in copied]), time_of(ours)

    in_torch = dict(eager) if "torch" in peer_names else {}
    can_compile = x.ndim <= MAX_COMPILED_RANK
    if "torch.compile" in peer_names and can_compile:
        torch.compiler.reset()
        in_torch["torch.compile"] = compiled = torch.compile(reference, dynamic=False)
        if first_calls:
            first_calls["torch.compile"], _ = _first_call(lambda: work_of(compiled, x)())
    times = {name: time_of(function) for name, function in in_torch.items()}
    # CuPy and JAX do not join torch's graphs or its autograd, and JAX has no views.
    if len(inputs) == 1 and not backward:
        if "cupy" in peer_names and peers.in_cupy:
            times["cupy"] = device_time(cupy_work(peers.in_cupy, x, peers.operand))
        in_jax = "jax" in peer_names and can_compile and is_dense
        if in_jax and peers.in_jax and (took := jax_time(peers.in_jax, x, peers.operand)):
            times["jax"] = took
    result = {
        "group": workload.group,
        "name": workload.name,
        "ok": is_right,
        "shape": case.shape,
        "dtype": case.dtype,
        "microseconds": our_time,
        "copy_microseconds": copy_time,
        "gigabytes_per_second": moved / our_time / 1e3,
        "share": copy_time / our_time,
        "extra_bytes": extra_bytes,
        "peers": {name: copy_time / took for name, took in times.items()},
    }
    if first_calls:
        result |= {"first_call_seconds": first_calls, "learning_bytes": learning_bytes}
    return [result]


def _random_array(case: cases.Case, view: str, seed: int) -> Tensor:
    strides, offset, size = view_of(view, case.shape)
    buffer = random_tensor((size,), getattr(torch, str(case.dtype)), "cuda", seed)
    return buffer.as_strided(case.shape, strides, offset)


def _operands(case: cases.Case) -> list[Tensor]:
    if not isinstance(case, cases.DeviceIndexCase):
        return [_random_array(case, operand.view, seed=1) for operand in case.operands()]
    if len(case.index_shape) == 1 or case.indices == "relative":
        return [torch.tensor(case.plain_indices(case.random()), device="cuda")]
    # Indices for each row are so many that they are drawn on the GPU.
    axis, generator = case.axis % len(case.shape), torch.Generator("cuda").manual_seed(0)
    if case.permutes or case.indices == "distinct":
        keys = torch.rand(case.shape[: axis + 1], device="cuda", generator=generator)
        drawn = keys.argsort(axis)[..., : case.index_shape[axis]].contiguous()
    else:
        shape = case.index_shape[: axis + 1]
        drawn = torch.randint(case.shape[axis], shape, device="cuda", generator=generator)
    return [drawn.view(case.index_shape)]


def _our_function(workload: Workload, case: cases.Case, operands: list[Tensor]) -> Function:
    if workload.in_module:
        return Permute(operands[0], case.op().axis)
    call = case.call("cuda")
    return (lambda x: call(x, *operands, out=x)) if case.out else lambda x: call(x, *operands)


def _after_a_kernel(function: Function) -> Function:
    return lambda x: function(x.neg())


def _backward_pass(function: Function, x: Tensor, gradient: Tensor) -> Work:
    leaf = torch.empty_like(x).requires_grad_()
    y = function(leaf)
    return lambda: torch.autograd.grad(y, leaf, gradient, retain_graph=True)[0]


def _time(calls: list[Work]) -> float:
    return replay_time(calls) if len(calls) > 1 else device_time(calls[0])


def _first_call(work: Work) -> tuple[float, int]:
    """Returns the call's seconds and its peak of device memory."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    _, seconds = timed(work, torch.cuda.synchronize)
    return seconds, torch.cuda.max_memory_allocated() - before
