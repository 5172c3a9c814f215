"""The executor's caches, formulas and tables, on the CPU's kernels."""

import gc
import weakref
from dataclasses import replace
from random import Random

import numpy as np
import pytest
import torch

from cuperm import Permutation, _cache, add, copy, permute, transpose
from cuperm._commands.check.case import Case
from cuperm._commands.check.cases import quick_cases
from cuperm._commands.check.chain_case import ChainCase
from cuperm._commands.check.given_case import GivenCase
from cuperm._commands.options import DTYPES
from cuperm._launch import call
from cuperm._layout import SLOT
from cuperm._planning.schedule import APART
from cuperm._planning.varying import Batch, followed
from cuperm.nn import Permute
from tests.cpu_cuda import simulating
from tests.cpu_cuda.device import CpuDevice
from tests.cpu_cuda.libraries import SimulatedNumpy
from tests.gpus import CRAMPED, H100, T4, TINY
from tests.helpers import assert_same_bits, numbered, random_cases, shuffled, taken


@pytest.fixture
def plans(monkeypatch):
    """A list that grows whenever a call is planned."""
    made, bound = [], call._bound
    monkeypatch.setattr(call, "_bound", lambda *how: made.append(None) or bound(*how))
    return made


class Dry(SimulatedNumpy):
    """Binds programs to nothing, so that their calls can be compared."""

    def __init__(self, gpu):
        super().__init__(CpuDevice(None, gpu, False))

    def key(self, case):
        (x, *z), y = case.arena.inputs, case.arena.y
        dtype = np.dtype(
            case.add
            or (case.adjoint and case.dtype in DTYPES and case.dtype)
            or f"V{case.itemsize}"
        )
        key = ()
        has_out = bool(case.out or (isinstance(case, GivenCase) and case.adjoint))
        for each in (x, *z, *[y] * has_out):
            own = np.dtype(case.entry) if each in z and not case.add else dtype
            key += each.layout.shape, each.layout.strides, own, self._device, each.offset % SLOT
            if each is x and (case.module or case.one_off):
                key += (case.shape[case.axis],), (8,), np.dtype("i8"), self._device, 0
        return (*key, (0, None) if case.out == "x" else APART) if has_out else key


def described(program, op, library, device, is_fresh):
    launches = (
        (kernel, *each.plan.grid, *each.plan.block, each.plan.shared_bytes, each.plan.shape)
        for kernel, each in zip(call.source.kernels(program, op.applied), program[0], strict=True)
    )
    pointers = (ref for each in program.launches for ref in each[1:5] if ref)
    check = program.check and described(program.check, op, library, device, is_fresh)
    return None, (
        check,
        program.cleared,
        tuple(launches),
        *map(tuple, (*pointers, *program.scratch, *program.tables)),
    )


@pytest.mark.parametrize("gpu", [H100, T4, TINY], ids=["H100", "T4", "TINY"])
def test_a_formula_gives_exactly_what_the_planner_would(gpu, monkeypatch):
    monkeypatch.setattr(call, "bind", described)
    library, draw, served = Dry(gpu), Random(0), 0
    for case in [*quick_cases(), *random_cases(250, seed=2, max_bytes=4_000_000)]:
        if isinstance(case, ChainCase):  # which is learned for one shape
            continue
        axis, op = draw.choice([0, draw.randrange(len(case.shape))]), case.op()
        is_maps_own = case.take and axis == case.axis % len(case.shape)
        numbers = (*case.shape, *getattr(case, "given", ()))
        is_given = isinstance(case, GivenCase)
        n = draw.choice(numbers) if is_given else case.shape[axis]
        if n < 2 or case.out == "shifted" or (is_maps_own and not is_given):
            continue
        key = library.key(case)
        formula = call._formula(library, op, key, Batch(n))
        for size in (n, n + 1, n + 2, n + 16, 2 * n, draw.randint(2, 3 * n), n + 2**12, n << 14):
            shape = (*case.shape[:axis], size, *case.shape[axis + 1 :])
            resized = replace(case, shape=shape)
            if is_given:
                shape, given = (
                    tuple(size if v == n else v for v in s) for s in (case.shape, case.given)
                )
                resized = replace(case, shape=shape, given=given)
            elif case.take:
                vars(resized)["index_map"] = case.index_map
            other = library.key(resized)
            is_alike = formula and call._pattern(other, size) == call._pattern(key, n)
            if is_alike and (got := formula(size)):
                wanted = call._bound(library, op, other)
                assert replace(got, allocate=None) == replace(wanted, allocate=None), (case, size)
                served += size != n
    assert served > 400


def test_a_branch_narrows_a_formula_to_the_sizes_that_take_it():
    def planner(n):
        if 3 * n + 1 < 20 or n == 40:
            return (-n,)
        return (abs(50 - n) // 7, n.bit_length()) if n % 3 else followed(max)(n * n, 900)

    for first in range(2, 70):
        batch = Batch(first)
        formula = batch.formula(planner(batch.times(1)))
        answers = {n: formula(n) for n in range(2, 200) if formula(n) is not None}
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
    monkeypatch.setattr(call, "MAX_FORMULAS", 0)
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
        tables = [weakref.ref(table) for table in p._order.tables.values()]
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
    assert [f(x).numel() for f in (shuffled(6), Permute(range(6)), transpose, copy)] == [0] * 4
    assert simulated.launched == []


def test_counters_are_cleared_for_every_call(programs):
    case = Case((5, 5251), 4)
    p, x = Permutation(case.indices()), numbered(*case.shape)
    with simulating(programs, CRAMPED) as device:
        for _ in range(2):
            assert_same_bits(p(x), taken(x, p))
    assert [kernel.family for kernel in device.launched] == ["passes"] * 2
