"""DTensors over several processes, against the result on one."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from itertools import product
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import (
    DeviceMesh,
    DTensor,
    Partial,
    Replicate,
    Shard,
    init_device_mesh,
)
from torch.distributed.tensor.debug import CommDebugMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor

import cuperm
from cuperm import IndexMap, Permutation
from cuperm._backends.torch import internals
from cuperm._backends.torch.sharding import exchange
from tests.helpers import ROOT
from tests.torch.ranks import on_ranks

assert_equal = partial(torch.testing.assert_close, rtol=0, atol=0)


def distributed(whole, mesh, *placements):
    replica = DTensor.from_local(whole.detach(), mesh, [Replicate()] * mesh.ndim)
    return replica.redistribute(placements=placements).requires_grad_(whole.requires_grad)


def assert_is_shard_of(got, whole):
    """This needs no collective, so it also works where gloo lacks one."""
    assert got.shape == whole.shape
    assert_equal(got.to_local(), distributed(whole, got.device_mesh, *got.placements).to_local())


def numbers(*shape, dtype=torch.float32, device="cpu"):
    return torch.randint(-4, 5, shape).to(device, dtype)


def rotation_of(length, shift):
    return Permutation(np.roll(np.arange(length), shift))


@contextmanager
def counting_bytes():
    """Gives a list of the bytes that each all-to-all sends, and refuses other collectives."""
    sent, all_to_all = [], dist.all_to_all_single

    def counted(incoming, outgoing, *rest, **options):
        sent.append(outgoing.nbytes)
        return all_to_all(incoming, outgoing, *rest, **options)

    with patch.object(dist, "all_to_all_single", counted), CommDebugMode() as mode:
        yield sent
    assert mode.get_total_counts() == len(sent), (mode.get_comm_counts(), sent)


def crossings(indices, size, count):
    """Each distinct triple of a reading rank, a holding rank and a position."""
    reads = [(j // -(-len(indices) // count), i) for j, i in enumerate(indices) if i is not None]
    return {(r, h, i) for r, i in reads if r != (h := i // -(-size // count))}


def check_one_axis(rank, device="cpu"):
    count, rng = dist.get_world_size(), np.random.default_rng(0)
    mesh = init_device_mesh(device, (count,))
    for size, axis in product((1, 4, 23), (0, 1)):
        p = Permutation(rng.permutation(size))
        repeats, mask = rng.integers(size, size=2 * size + 1), rng.random(2 * size + 1) < 0.8
        for m in (
            p,
            p.inverse,
            IndexMap(p.indices[: size // 2], size),
            IndexMap(repeats, size, mask=mask),
        ):
            whole = numbers(size, 3, dtype=torch.bfloat16, device=device).movedim(0, axis)
            x = distributed(whole.requires_grad_(), mesh, Shard(axis))
            wanted = m(whole, axis)
            gradient = numbers(*wanted.shape, dtype=whole.dtype, device=device)
            m(x, axis)
            with counting_bytes() as sent:
                y = m(x, axis)
                (got,) = torch.autograd.grad(y, x, distributed(gradient, mesh, Shard(axis)))
            assert y.placements == got.placements == (Shard(axis),)
            assert_is_shard_of(y, wanted)
            assert_is_shard_of(got, torch.autograd.grad(wanted, whole, gradient)[0])

            listed = [None if i < 0 else i for i in m._applied.indices.tolist()]
            crossed = crossings(listed, size, count)
            sums = bool(m._static.stats and m._static.stats.repeats)
            held, read = (sum(each[at] == rank for each in crossed) for at in (1, 0))
            assert sent == [6 * held, (12 if sums else 6) * read]
            if isinstance(m, IndexMap):
                assert_is_shard_of(m.adjoint(y, axis), m.adjoint(wanted, axis))


def check_dtypes_and_layouts(rank, device="cpu"):
    mesh, p = init_device_mesh(device, (dist.get_world_size(),)), Permutation.reverse(7)
    for dtype in torch.bool, torch.int16, torch.uint16, torch.float8_e4m3fn, torch.complex128:
        whole = torch.randint(2, (2, 7, 3)).to(device, dtype)
        assert_is_shard_of(p(distributed(whole, mesh, Shard(1)), 1), p(whole, 1))
    whole = torch.randn(7, 3, dtype=torch.complex64).to(device)
    x = distributed(whole.clone(), mesh, Shard(0))
    assert_is_shard_of(p(x.conj(), 0), p(whole.conj(), 0))
    assert_is_shard_of(p(x.t(), -1), p(whole.t(), -1))
    with torch.inference_mode():
        assert_is_shard_of((q := rotation_of(7, 2))(x, 0), q(whole, 0))
    assert p(x, 0, out=x) is x
    assert_is_shard_of(x, p(whole, 0))
    with pytest.raises(ValueError, match="cuts an axis as"):
        p(DTensor.from_local(whole, mesh, [Shard(0)], shape=whole.shape, stride=(3, 1)), 0)
    with pytest.raises(ValueError, match="overlaps itself"):
        p(x, 0, out=x[:, :1].expand(7, 3))
    with pytest.raises(ValueError, match="has length 3"):
        p(distributed(whole, mesh, Shard(1)), 1)


def check_double_backward(rank, device="cpu"):
    mesh, m = init_device_mesh(device, (dist.get_world_size(),)), IndexMap([4, 4, 0, 1, 4, 2], 5)

    def second_gradient(x):
        y = m(x, 0)
        (first,) = torch.autograd.grad(y, x, y * y, create_graph=True)
        return torch.autograd.grad(first, x, x.detach())[0]

    whole = numbers(5, 2, device=device).requires_grad_()
    assert_is_shard_of(second_gradient(distributed(whole, mesh, Shard(0))), second_gradient(whole))


def check_different_indices(rank):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    x, agreed = distributed(whole := numbers(6), mesh, Shard(0)), Permutation.reverse(6)
    agreed(x)
    others = rotation_of(6, 1), Permutation.reverse(5), IndexMap([0, 0, 1], 6)
    for other, _ in product(others, range(2)):
        with pytest.raises(ValueError, match="ranks of this mesh hold different indices"):
            (other if rank == 1 else Permutation.reverse(6))(x)
    rotation = rotation_of(6, 2)
    same = Permutation(rotation.inverse.indices, specialize=False).inverse if rank else rotation
    assert_is_shard_of(same(x), rotation(whole))


def check_compiled(rank, device="cpu", backend="aot_eager", mesh_shape=None):
    mesh = init_device_mesh(device, mesh_shape or (dist.get_world_size(),))
    p, m = Permutation([2, 0, 3, 1]), IndexMap([3, 3, 0, 1, 3], 4)
    rows = torch.tensor([2, 0, 2], device=device)

    def function(x):
        y = m(p.inverse(2 * x, 0), 0)
        z = cuperm.transpose(cuperm.add(m.adjoint(y, 0), p(x, 0)), (1, 0))
        return cuperm.scatter(cuperm.take(z, rows, 0), rows, 0, size=3)

    compiled = torch.compile(function, fullgraph=True, backend=backend)
    for width in 3, 5, 6:
        whole = numbers(4, width, dtype=torch.float16, device=device).sign().requires_grad_()
        x, wanted = distributed(whole, mesh, *[Shard(0)] * mesh.ndim), function(whole)
        compiled(x)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            y = compiled(x)
        names = [each.name for each in profile.events()]
        assert names.count("cuperm::exchange_pack") >= 4
        assert not any("gather" in name for name in names if "c10d" in name)
        assert_is_shard_of(y, wanted)
        y.backward(y.detach())
        assert_is_shard_of(x.grad, torch.autograd.grad(wanted, whole, wanted)[0])


def check_traced(rank):
    mesh, m = init_device_mesh("cpu", (dist.get_world_size(),)), IndexMap([3, 3, 0, 1, 2], 4)
    x = distributed(whole := numbers(4, 5), mesh, Shard(0))
    dynamic = torch.compile(lambda x: m(x, 0), fullgraph=True, dynamic=True, backend="aot_eager")
    assert_is_shard_of(dynamic(x), m(whole, 0))

    def on_shards(shard):
        x = DTensor.from_local(shard, mesh, [Shard(0)], shape=whole.shape, stride=(5, 1))
        return m(x, 0).to_local()

    pair = on_shards(TwoTensor(x.to_local(), x.to_local() + 1))
    assert_equal(pair.b, m(x, 0).to_local() + 1)
    graph = make_fx(on_shards)(x.to_local())
    assert "wait_tensor" in graph.code
    assert_equal(graph(2 * x.to_local()), 2 * m(x, 0).to_local())


def check_meshes(rank):
    m, whole = IndexMap([8, 8, 0, 3, 5, 1, 1], 9), numbers(9, 3).requires_grad_()
    mesh, wanted = init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b")), m(whole, 0)
    (gradient,) = torch.autograd.grad(wanted, whole, wanted)
    pairs = product([Shard(0), Shard(1), Replicate()], repeat=2)
    crossed = DeviceMesh("cpu", [[0, 2], [1, 3]])
    cases = [*((mesh, pair) for pair in pairs), (mesh["b"], [Shard(0)]), (crossed, [Shard(0)] * 2)]
    for each, placements in cases:
        x = distributed(whole, each, *placements)
        m(x, 0)
        with counting_bytes() as sent:
            y = m(x, 0)
            y.backward(y.detach())
        assert len(sent) == 2 * (Shard(0) in placements)
        assert y.placements == tuple(placements)
        assert_is_shard_of(y, wanted)
        assert_is_shard_of(x.grad, gradient)

    halves = distributed(whole.detach(), mesh, Replicate(), Shard(0)).to_local() / 2
    pending = DTensor.from_local(
        halves, mesh, [Partial(), Shard(0)], shape=whole.shape, stride=(3, 1)
    )
    assert_equal(m(pending, 0).full_tensor(), wanted)

    with pytest.raises(ValueError, match="different indices"):  # which differ between the replicas
        rotation_of(9, rank // 2)(distributed(whole, mesh, Replicate(), Shard(0)), 0)

    x, half = distributed(whole, mesh, Shard(0), Shard(0)), dist.new_group([0, 1])
    joint, smaller = dist.new_group(range(4)), [half] * (rank < 2)
    larger_job = SimpleNamespace(WORLD=mesh.get_group(0))  # in that its world is not this mesh
    with patch.object(dist, "group", larger_job):
        with patch.object(internals, "process_groups", lambda: [*smaller, joint]):
            assert exchange._group(mesh, (0, 1)) is joint
            assert_is_shard_of(m(x, 0), wanted)
        with patch.object(internals, "process_groups", list), pytest.warns(match="gathers"):
            assert_is_shard_of(m(x, 0), wanted)
            compiled = torch.compile(lambda x: m(x, 0), fullgraph=True, backend="aot_eager")
            assert_is_shard_of(compiled(x.detach()), wanted)
    assert joint in internals.process_groups()

    some = DeviceMesh("cpu", [1, 3])
    y = m(distributed(whole.detach(), some, Shard(0)), 0)
    assert_is_shard_of(y, wanted) if rank % 2 else assert_equal(y.to_local().numel(), 0)


def check_other_functions(rank):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    x, w, into = (numbers(*shape).requires_grad_() for shape in [(5, 4), (5,), (3, 4)])
    rows = torch.randint(3, (5,))
    columns = torch.randint(4, (2, 3))
    each = torch.rand(5, 4).argsort()
    whole, first, second = Replicate(), Shard(0), Shard(1)
    cases = [
        (lambda x: cuperm.transpose(x, (1, 0)), [(x, first)], second),
        (cuperm.copy, [(x, second)], second),
        (cuperm.add, [(x, first), (x, whole)], first),
        (lambda x: cuperm.take(x, columns, 1), [(x, first)], first),
        (lambda x: cuperm.take(x, [[0, 1]], 0), [(x, second)], Shard(2)),
        (lambda x, i: cuperm.take(x, i, 1), [(x, whole), (columns, second)], Shard(2)),
        (lambda x: cuperm.take_along_axis(x, each, 1), [(x, first)], first),
        (lambda x, i: cuperm.take_along_axis(x, i, 1), [(x, whole), (each, second)], second),
        (lambda x: cuperm.take_along_axis(x, each[:1], 1), [(x, first)], first),
        (cuperm.permute, [(x, first), (each, first)], first),
        (
            lambda x, w: cuperm.scatter(x, rows, 0, size=3, weights=w),
            [(x, second), (w, whole)],
            second,
        ),
        (lambda x, i: cuperm.scatter(x, i, 0, size=3), [(x, first), (rows, first)], Partial()),
        (
            lambda x, i: cuperm.scatter(x, i, 0, size=3, source=rows),
            [(x, whole), (rows, first)],
            Partial(),
        ),
        (
            lambda x: cuperm.scatter(x, cuperm.Indices(rows, 3), 0, reduce="max"),
            [(x, second)],
            second,
        ),
        (
            lambda x, y: cuperm.scatter(x, rows, 0, into=y * 1),
            [(x, second), (into, second)],
            second,
        ),
        (
            lambda x: cuperm.scatter_along_axis(x, each, 1, size=6, reduce="last"),
            [(x, first)],
            first,
        ),
    ]
    for function, inputs, placement in cases:
        plain = [a.detach().requires_grad_(a.requires_grad) for a, _ in inputs]
        given = [distributed(a, mesh, p) for a, p in inputs]
        with counting_bytes() as sent:
            y = function(*given)
        assert (sent, y.placements) == ([], (placement,))
        assert_equal(got := y.full_tensor(), wanted := function(*plain))
        got.square().sum().backward(), wanted.square().sum().backward()
        for ours, theirs in zip(given, plain, strict=True):
            if theirs.requires_grad:
                torch.testing.assert_close(ours.grad.full_tensor(), theirs.grad)

    x, target = x.detach(), distributed(into.detach().clone(), mesh, second)
    memory, version = target.to_local().data_ptr(), target._version
    assert cuperm.scatter(distributed(x, mesh, second), rows, 0, into=target) is target
    assert (target.to_local().data_ptr(), target._version > version) == (memory, True)
    assert_is_shard_of(target, into.index_add(0, rows, x))
    pending = DTensor.from_local(x, mesh, [Partial()])
    assert_equal(
        cuperm.take(cuperm.add(pending, pending), rows, 0).full_tensor(), 2 * mesh.size() * x[rows]
    )

    alone = distributed(x, init_device_mesh("cpu", (mesh.size(), 1)), whole, first)
    assert_is_shard_of(cuperm.take(alone, rows, 0), x[rows])

    sharded = distributed(x, mesh, first)
    for call in (
        lambda: cuperm.take(sharded, rows, 0),
        lambda: cuperm.permute(sharded, each.argsort(0), 0),
        lambda: cuperm.add(sharded, distributed(x, mesh, second)),
        lambda: cuperm.copy(sharded, out=distributed(x, mesh, second)),
        lambda: cuperm.scatter(sharded, rows, 0, size=3, reduce="max"),
        lambda: cuperm.scatter(sharded, rows, 0, size=5, source=rows),
        lambda: cuperm.scatter(sharded, rows, 0, into=target),
        lambda: cuperm.scatter(pending, rows, 0, size=3, reduce="max"),
    ):
        with pytest.raises(TypeError, match=r"would need communication.*redistribute"):
            call()
    with pytest.raises(TypeError, match="indices is a DTensor"):
        cuperm.Indices(distributed(rows, mesh, first), 3)
    with pytest.raises(TypeError, match="b is a plain tensor among DTensors"):
        cuperm.add(sharded, x)


def check_on_cpus(rank):
    count = dist.get_world_size()
    for check in (
        check_one_axis,
        check_dtypes_and_layouts,
        check_double_backward,
        check_different_indices,
    ):
        check(rank)
    if count == 4:
        check_meshes(rank)
        check_compiled(rank, mesh_shape=(2, 2))
    else:
        check_other_functions(rank)
        check_traced(rank)
        check_compiled(rank, backend="inductor" if count == 3 else "aot_eager")


@pytest.mark.parametrize("count", [2, 3, 4])
def test_gloo_ranks_give_the_result_of_one_process(count, tmp_path):
    on_ranks(count, check_on_cpus, tmp_path)


def test_equal_permutations_share_a_graph_for_plain_tensors():
    compiled = torch.compile(lambda p, x: p(x), fullgraph=True, backend="eager")
    compiled(Permutation([1, 2, 0]), x := torch.arange(3))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert compiled(Permutation([1, 2, 0]), x).tolist() == [1, 2, 0]


def test_the_recipe_runs_under_torchrun(tmp_path):
    (code,) = re.findall(r"```py\n(.*?)```", (ROOT / "docs/sharding.md").read_text(), re.DOTALL)
    (script := tmp_path / "zigzag.py").write_text(f"{code}\nimport os\nos._exit(0)")
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    env = os.environ | dict(PYTHONPATH=str(ROOT), CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")
    ran = subprocess.run(
        [*launcher, "--nproc-per-node=2", script], env=env, capture_output=True, timeout=200
    )
    assert ran.returncode == 0, ran.stderr.decode()[-3000:]


def check_on_one_gpu(rank):
    torch.cuda.set_device(0)
    for check in check_one_axis, check_dtypes_and_layouts, check_double_backward:
        check(rank, "cuda")
    check_compiled(rank, "cuda", "inductor")

    mesh = init_device_mesh("cuda", (dist.get_world_size(),))
    p = Permutation(torch.randperm(30_000))
    x = distributed(torch.randn(30_000, 1024, device="cuda"), mesh, Shard(0))
    p(x, 0)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with counting_bytes() as sent:
        p(x, 0)
    assert torch.cuda.max_memory_allocated() - before <= x.to_local().nbytes + 2 * sent[0]


@pytest.mark.gpu
def test_gloo_ranks_share_one_gpu(tmp_path):
    on_ranks(3, check_on_one_gpu, tmp_path)


def check_nccl(rank):
    """One rank holds the whole axis, so a public call would skip the exchange."""
    mesh, p = init_device_mesh("cuda", (1,)), Permutation(torch.randperm(1000))
    whole = torch.randn(1000, 64, device="cuda", requires_grad=True)
    assert_is_shard_of(p(distributed(whole, mesh, Shard(0)), 0), p(whole, 0))
    transfer = exchange.transfer_for(p._ops.make(0), mesh, (0,))
    with counting_bytes() as sent:
        y = exchange.Exchanging.apply(whole, 0, transfer)
        (gradient,) = torch.autograd.grad(y, whole, y)
    assert sent == [0, 0]
    assert_equal((y, gradient), (p(whole, 0), whole))


@pytest.mark.gpu
def test_nccl_with_one_rank(tmp_path):
    on_ranks(1, check_nccl, tmp_path, "nccl")
