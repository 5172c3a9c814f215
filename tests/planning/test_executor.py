"""The executor's caches, formulas and tables, on the CPU's kernels."""

import gc
import weakref
from dataclasses import replace
from random import Random

import numpy as np
import pytest
import torch

from cuperm import Permutation, _cache, add, copy, permute, transpose
from cuperm._commands.backends import DTYPES
from cuperm._commands.cases import (
    AddCase,
    ChainCase,
    DeviceIndexCase,
    IndexMapCase,
    PermutationCase,
    ScatterCase,
)
from cuperm._commands.check.quick_cases import quick_cases
from cuperm._ops import op as operations
from cuperm._planning import params
from cuperm._planning.symbolic import ShapeEnv, symbolic
from cuperm._runtime import executor, source
from cuperm._runtime.binding import Binder
from cuperm._runtime.patterns import Family
from cuperm.nn import Permute
from tests.cpu_cuda import simulating
from tests.cpu_cuda.device import CpuDevice
from tests.cpu_cuda.libraries import SimulatedNumpy
from tests.gpus import CRAMPED, CRAMPED_CLUSTERS, H100, T4, TINY
from tests.helpers import assert_same_bits, numbered, random_cases, shuffled, taken


@pytest.fixture
def plans(monkeypatch):
    """A list that grows whenever a call is planned."""
    made, planned = [], executor._planned
    monkeypatch.setattr(executor, "_planned", lambda *how: made.append(None) or planned(*how))
    return made


class Dry(SimulatedNumpy):
    """Binds programs to nothing, so that their calls can be compared."""

    def __init__(self, gpu):
        super().__init__(CpuDevice(None, gpu, False))

    def key(self, case):
        (x, *operands), y = case.arena.inputs, case.arena.y
        is_summed = case.adjoint or isinstance(case, AddCase | ScatterCase)
        dtype = np.dtype(case.dtype if is_summed and case.dtype in DTYPES else f"V{case.itemsize}")
        has_indices = isinstance(case, DeviceIndexCase | ScatterCase)
        has_out, key = bool(case.out), []
        for each in (x, *operands, *[y] * has_out):
            own = np.dtype(each.dtype) if has_indices and each in operands else dtype
            layout = each.layout
            key.append((layout.shape, layout.strides, own, self._device, layout.misalignment))
            if each is x and isinstance(case, PermutationCase) and case.function != "Permutation":
                key.append(((case.shape[case.axis],), (8,), np.dtype("i8"), self._device, 0))
        if extents := case.op().extents:
            key.insert(1 + len(operands), (extents, ()))
        return ((("x", 0),) if case.out == "x" else () if has_out else None), *key


class Describing(Binder):
    """In place of the sizes, it gives all that a program says."""

    def bind(self, names, is_fresh):
        program = self._program

        def described(launch):
            config, kernel = launch.config, source.kernel_for(launch, program, self._op.applied)
            geometry = *config.grid, *config.block, config.shared_bytes
            pointers = (ref and tuple(ref) for ref in launch.pointers.values())
            return kernel, *geometry, params.packed(config.params), *pointers

        stages = (
            (stage.cleared, *map(described, stage.launches), *map(tuple, stage.scratch))
            for stage in (program.check, program.prepare, program.run)
        )
        return None, (*stages, *map(tuple, (*program.prepared, *program.tables)))


def resized(case, sizes):
    """With each extent that is a key of `sizes` replaced."""
    changes = {
        name: tuple(sizes.get(n, n) for n in getattr(case, name))
        for name in ("shape", "index_shape")
        if hasattr(case, name)
    }
    return replace(case, **changes)


@pytest.mark.parametrize("gpu", [H100, T4, TINY], ids=["H100", "T4", "TINY"])
@pytest.mark.parametrize("changing", [1, 2, 3])
def test_a_formula_gives_exactly_what_the_planner_would(gpu, changing, monkeypatch):
    monkeypatch.setattr(executor, "Binder", Describing)
    library, draw, served = Dry(gpu), Random(0), 0
    for case in [*quick_cases(), *random_cases(250, seed=2, max_bytes=4_000_000)]:
        if isinstance(case, ChainCase) or case.out == "shifted":  # a chain is for one shape
            continue
        if isinstance(case, ScatterCase) and case.is_torch_only():  # `Dry` has NumPy's dtypes.
            continue
        if isinstance(case, IndexMapCase):  # The map must stay the same when the shape changes.
            case = replace(case, indices=case.reordering())
        op, free = case.op(), {*case.shape, *getattr(case, "index_shape", ())} - {0, 1}
        if len(free := sorted(free - {case.shape[case.axis] if op.static else 0})) < changing:
            continue
        chosen, key, family = draw.sample(free, changing), library.key(case), Family()
        family.pattern_for(library.key(resized(case, {n: n + 16 for n in chosen})))
        if not (pattern := family.pattern_for(key)):
            continue
        env = ShapeEnv(*pattern.sizes_of(key))
        pattern.guarded_calls.append(
            env.guarded(executor._planned(library, op, pattern.symbolic_key(env)))
        )
        for steps in ([0], [1], [2], [16], [0, 16, 32], [2**12], [2**20], range(-50, 50)):
            sizes = {n: max(2, n + draw.choice(steps)) for n in chosen}
            other = library.key(resized(case, sizes))
            if got := Family.name_of(other) == Family.name_of(key) and pattern.call_for(other):
                wanted = executor._planned(library, op, other)
                assert replace(got, allocate=None) == replace(wanted, allocate=None), (case, sizes)
                served += other != key
    assert served > 400 // changing**2


@pytest.mark.parametrize(
    ("along", "shapes"),
    [
        (False, lambda nodes, edges, _: ((nodes, 64), (edges,))),
        (False, lambda nodes, edges, _: ((nodes, 3), (2, edges))),
        (True, lambda nodes, edges, graphs: ((nodes, graphs, 32), (edges, graphs, 1))),
    ],
)
@pytest.mark.parametrize("adjoint", [False, True])
def test_batches_of_graphs_are_seldom_planned(monkeypatch, plans, along, shapes, adjoint):
    monkeypatch.setattr(executor, "Binder", Describing)
    monkeypatch.setattr(operations, "_calls", _cache.Cache())
    library, draw, function = Dry(H100), Random(0), "take_along_axis" if along else "take"
    for number in range(600):
        plans[:] = [] if number == 300 else plans
        shape, index_shape = shapes(*(draw.randint(n, 2 * n) for n in (1500, 6000, 20)))
        case = DeviceIndexCase(shape, "float32", 0, function, index_shape, adjoint=adjoint)
        assert executor._new_call(library, case.op(), library.key(case))
    assert len(plans) < 10


def test_a_stream_with_few_multiprocessors_gets_no_cluster(programs):
    x, p = numbered(5, 5251), shuffled(5251)
    layer = Permute(p)
    with simulating(programs, CRAMPED_CLUSTERS) as device:
        for device.largest_cluster, last in ((16, "cluster"), (1, "two_pass"), (16, "cluster")):
            assert_same_bits(p(x), taken(x, p))
            assert device.launched[-1].family == last
        device.largest_cluster, leaf = 1, x.repeat(4, 1).requires_grad_()
        assert_same_bits(permute(y := leaf.detach().clone(), p.indices, out=y), taken(leaf, p))
        assert_same_bits(torch.autograd.grad(layer(leaf), leaf, y)[0], leaf)


def test_a_branch_narrows_a_formula_to_the_sizes_that_take_it():
    def planner(n):
        if 3 * n + 1 < 20 or n == 40:
            return (-n,)
        return (abs(50 - n) // 7, n.bit_length()) if n % 3 else symbolic(max)(n * n, 900)

    for first in range(2, 70):
        env = ShapeEnv(first)
        guarded = env.guarded(planner(env.times(1)))
        answers = {n: guarded(n) for n in range(2, 200) if guarded(n) is not None}
        assert answers == {n: planner(n) for n in {*answers, first}}
        assert len(answers) > 1 or first == 40


@pytest.mark.usefixtures("simulated")
@pytest.mark.parametrize("outer", [(), (1,), (3,)])
@pytest.mark.parametrize("function", ["call", "out", "in place", "module", "transpose", "add"])
def test_a_new_batch_size_is_not_planned(plans, function, outer):
    p = shuffled(24, specialize=False)
    layer = Permute(p)
    ours, theirs = {
        "call": (p, lambda x: taken(x, p)),
        "out": (lambda x: p(x, out=torch.empty_like(x)), lambda x: taken(x, p)),
        "in place": (lambda x: p(y := x.clone(), out=y), lambda x: taken(x, p)),
        "module": (layer.inverse, lambda x: taken(x, p.inverse)),
        "transpose": (transpose, lambda x: x.permute(*reversed(range(x.ndim)))),
        "add": (lambda x: add(x, x.flip(-1)), lambda x: x + x.flip(-1)),
    }[function]
    for rows in range(301, 321, 2):
        x = numbered(*outer, rows, 24)
        assert_same_bits(ours(x), theirs(x))
    assert len(plans) <= 3


@pytest.mark.usefixtures("simulated")
def test_a_formula_does_not_excuse_a_bad_call():
    p = shuffled(7)
    for n in (3, 5, 7, 9):
        p(numbered(n, 7))
    p(numbered(7, 7))
    with pytest.raises(ValueError, match="7 indices"):
        p(numbered(9, 9))
    with pytest.raises(ValueError, match="out has shape"):
        p(numbered(11, 7), out=numbered(9, 7))


@pytest.mark.usefixtures("simulated")
def test_a_full_cache_drops_only_its_oldest_call(monkeypatch, plans):
    monkeypatch.setattr(_cache, "MAX_CACHED", 3)
    monkeypatch.setattr(executor, "MAX_GUARDED_CALLS", 0)
    p = shuffled(5, seed=11)
    for rows, planned in [(1, 1), (2, 2), (3, 3), (4, 4), (2, 4), (3, 4), (4, 4), (1, 5)]:
        p(numbered(rows, 5))
        assert len(plans) == planned


def test_an_inverse_shares_the_table_of_an_equal_permutation(simulated):
    p, x = shuffled(50, specialize=False, seed=12), numbered(2, 50)
    assert_same_bits(p.inverse(x), Permutation(p.inverse.indices, specialize=False)(x))
    assert simulated.uploads == 1


@pytest.mark.usefixtures("simulated")
@pytest.mark.parametrize(
    "use",
    [
        lambda p, x: [p.inverse(p(x[:rows])) for rows in (3, 5, 7)],
        lambda p, x: torch.vmap(p)(x),
        lambda p, x: torch.func.grad(lambda x: p(x).sum())(x),
        lambda p, x: p(x.requires_grad_()).sum().backward(),
    ],
    ids=["batches", "vmap", "grad", "backward"],
)
def test_tables_go_with_their_permutation(use):
    use(shuffled(50, specialize=False, seed=1), numbered(8, 50))  # imports hold on to frames
    p = shuffled(50, specialize=False, seed=13)
    gc.disable()
    try:
        use(p, numbered(8, 50))
        tables = [weakref.ref(table) for table in p._static.tables.values()]
        del p
        assert [table() for table in tables] == [None]
    finally:
        gc.enable()


def test_rolls_share_their_kernels(simulated):
    x = numbered(100_000, dtype=torch.int32)
    for shift in (1001, 30_003, 77_777):
        assert_same_bits(Permutation.roll(100_000, shift)(x), x.roll(shift))
    assert len(set(simulated.launched)) == 1


def test_one_call_before_a_capture_serves_the_inverse_too(simulated):
    warm, cold, x = shuffled(50, False, seed=14), shuffled(50, False, seed=15), numbered(2, 50)
    warm(x)
    simulated.capturing = True
    assert_same_bits(warm.inverse(x), taken(x, warm.inverse))
    for refused in (cold, lambda x: permute(x.numpy(), range(50))):
        with pytest.raises(RuntimeError, match="once before the capture"):
            refused(x)


def test_an_empty_array_launches_nothing(simulated):
    x = numbered(0, 6)
    assert [f(x).numel() for f in (shuffled(6), transpose, copy)] == [0] * 3
    assert simulated.launched == []


def test_counters_are_cleared_for_every_call(programs):
    case = PermutationCase((5, 5251), 4)
    p, x = Permutation(case.reordering().indices), numbered(*case.shape)
    with simulating(programs, CRAMPED) as device:
        for _ in range(2):
            assert_same_bits(p(x), taken(x, p))
    assert [kernel.family for kernel in device.launched] == ["two_pass"] * 2
