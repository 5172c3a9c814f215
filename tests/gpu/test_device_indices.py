"""Indices on the device: streams, graphs, wild values, and sizes that only a GPU has time for."""

from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest
import torch

from cuperm import permute, take, take_along_axis
from tests.helpers import WILD, assert_same_bits, keep_busy, numbered, small_integers

pytestmark = pytest.mark.gpu

# One for each kernel that permutes: a shape, and whether each row has its own order
PERMUTED = [
    ((3, 600), False),
    ((3000, 1001), False),
    ((3, 600, 257), False),
    ((50, 128_256), False),
    ((300, 20_000, 4), False),
    ((16, 900_001), False),
    ((3000, 1001), True),
    ((3000, 100, 3), True),
    ((40, 128_257), True),
    ((30, 200, 128), True),
]


def shuffled(shape, per_row):
    if not per_row:
        return torch.randperm(shape[1], device="cuda")
    return torch.rand(*shape[:2], *[1] * (len(shape) - 2), device="cuda").argsort(1)


@pytest.mark.parametrize(("shape", "per_row"), PERMUTED, ids=str)
def test_a_replay_follows_the_indices(shape, per_row):
    x, perm = numbered(*shape, device="cuda"), shuffled(shape, per_row)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = permute(x, perm, 1, check=False)
        undone = permute(y, perm, 1, inverse=True, check=False)
    for _ in range(2):
        perm.copy_(shuffled(shape, per_row))
        graph.replay()
        assert torch.equal(y, x.take_along_dim(perm, 1) if per_row else x[:, perm])
        assert torch.equal(undone, x)


@pytest.mark.parametrize(("shape", "per_row"), PERMUTED, ids=str)
def test_wild_indices_stay_in_bounds(shape, per_row):
    """compute-sanitizer sees more of this than the guards do."""
    x, perm = torch.full((3, *shape), 1.0, device="cuda"), shuffled(shape, per_row)
    x[1] = 2
    extremes = torch.tensor(WILD, device="cuda")[perm % len(WILD)]
    for wild in (extremes, perm * 0, perm // 3, perm * 2**31 - 5, perm * 7 - shape[1]):
        out = torch.full_like(x, 3)
        for inverse in (False, True):
            permute(x[1], wild, 1, inverse=inverse, check=False, out=out[1])
        y = (take_along_axis if per_row else take)(
            leaf := x[1].requires_grad_(), wild, 1, check=False
        )
        assert torch.autograd.grad(y, leaf, y.detach())[0].sum(dtype=float) == y.sum(dtype=float)
        assert (out[::2] == 3).all()
        with pytest.raises(ValueError, match=r"perm\["):
            permute(x[1], wild, 1)


@pytest.mark.parametrize(("shape", "per_row"), PERMUTED, ids=str)
def test_a_check_finds_a_single_repeat(shape, per_row):
    x, perm = numbered(*shape, device="cuda"), shuffled(shape, per_row)
    permute(x, perm, 1)
    perm.view(-1)[-1] = perm.view(-1)[-shape[1]]
    with pytest.raises(ValueError, match="already used"):
        permute(x, perm, 1)


@pytest.mark.parametrize("is_skewed", [False, True])
@pytest.mark.parametrize(
    ("shape", "given"),
    [
        ((1, 5000, 1024), (1, 40_000, 1)),
        ((1, 300_000, 4), (1, 3_000_000, 1)),
        ((1, 2**22, 1), (1, 2**21, 1)),
        ((500, 196, 768), (500, 49, 1)),
        ((300, 6000, 1), (300, 8192, 1)),
        ((5, 50_000, 3), (5, 70_000, 3)),
        ((100_000, 64, 1), (100_000, 2, 1)),
    ],
    ids=str,
)
def test_large_sums_are_right_and_repeat_in_a_graph(shape, given, is_skewed):
    indices = torch.randint(shape[1], given, device="cuda")
    indices[torch.rand(given, device="cuda") < 0.5 * is_skewed] = 7
    x = small_integers(shape, torch.float32).requires_grad_()
    wanted = x.take_along_dim(indices, 1)
    gradient = small_integers(wanted.shape, torch.float32)

    def both_passes():
        y = take_along_axis(leaf := x.detach().requires_grad_(), indices, 1, check=False)
        return y, torch.autograd.grad(y, leaf, gradient)[0]

    y, summed = both_passes()
    assert torch.equal(y, wanted)
    assert torch.equal(summed, torch.autograd.grad(wanted, x, gradient)[0])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        _, replayed = both_passes()
    gradient.normal_()
    graph.replay()
    assert_same_bits(replayed, both_passes()[1])


def test_an_axis_past_32_bits():
    x = torch.zeros(2**32 + 9, dtype=torch.float16, device="cuda")
    x[-3], x[2**31] = 5, 7
    indices = torch.tensor([2**32 + 6, 2**31, 6, -3], device="cuda")
    y = take(x.requires_grad_(), indices)
    assert y.tolist() == [5, 7, 0, 5]
    (gradient,) = torch.autograd.grad(y, x, y.detach())
    assert (gradient[indices].tolist(), float(gradient.sum())) == ([10, 7, 0, 10], 17)
    del x, y, gradient
    torch.cuda.empty_cache()


def test_unchecked_calls_never_wait():
    x, indices = numbered(900, 512, device="cuda").requires_grad_(), shuffled((900, 512), True)
    for is_timed in (False, True):
        keep_busy()
        (started := torch.cuda.Event()).record()
        for function, check in product((permute, take_along_axis), (False, "assert")):
            function(x, indices, check=check).backward(x.detach())
        assert not (is_timed and started.query())


def test_checks_from_many_threads_and_streams():
    def work(number):
        with torch.cuda.stream(torch.cuda.Stream()):
            x, wrong = numbered(50, device="cuda"), 0
            for _ in range(50):
                try:
                    y = take(x, torch.full((9,), 49 + number % 2, device="cuda"))
                    assert y.tolist() == [49] * 9
                except ValueError:
                    wrong += 1
            return wrong

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [0, 50, 0, 50]


def test_a_threads_end_does_not_wait_for_another_stream():
    x, indices = numbered(5, device="cuda"), torch.tensor([4], device="cuda")
    busy, own = torch.cuda.Stream(), torch.cuda.Stream()

    def work():
        with torch.cuda.stream(own):
            take(x, indices)
        with torch.cuda.stream(busy):
            for _ in range(10):
                keep_busy()

    torch.cuda.synchronize()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(work).result()
    assert not busy.query()
    busy.synchronize()


def test_cupy_follows_its_stream_and_captures(cupy):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x, perm = cupy.arange(60 * 128_256, dtype="i4").reshape(60, -1), cupy.arange(128_256)
        y = permute(x, perm)
        stream.begin_capture()
        with pytest.raises(RuntimeError, match="check=False"):
            permute(x, perm)
        with pytest.raises(RuntimeError, match="cannot be captured"):
            take(x, [0], 1, check=False)
        permute(x, perm, out=y, check=False)
        graph = stream.end_capture()
        perm[:] = cupy.random.permutation(128_256)
        graph.launch(stream)
        assert (y == x[:, perm]).all()
        assert take(x, torch.tensor([[1]]).expand(2, 2), 0).shape == (2, 2, 128_256)
