"""What the Inductor pass replaces, and its near misses, against eager torch."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import cuperm
from tests.accelerate.compiling import Compiled, assert_as_eager, numbers
from tests.cpu_cuda.device import KernelError

pytestmark = pytest.mark.parametrize(
    "device", ["simulated", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)

NODES, EDGES, WIDTH = 11, 150, 8
BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def edges(device, count=EDGES):
    return torch.randint(NODES, (2, count), device=device)


def summed(terms, targets):
    return terms.new_zeros(NODES, *terms.shape[1:]).index_add(0, targets, terms)


def as_pyg_sums(terms, targets):
    spread = targets.view(-1, *[1] * (terms.ndim - 1)).expand_as(terms)
    return terms.new_zeros(NODES, *terms.shape[1:]).scatter_add_(0, spread, terms)


def by_scatter_reduce(terms, targets):
    spread = targets[:, None].expand_as(terms)
    return terms.new_zeros(NODES, WIDTH).scatter_reduce(0, spread, terms, "sum")


def by_index_put(terms, targets):
    return terms.new_zeros(NODES, WIDTH).index_put((targets,), terms, accumulate=True)


def checked(function, *inputs):
    compiled = Compiled(function, inputs[0].device.type)
    assert_as_eager(compiled, function, *inputs)
    return compiled


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
@pytest.mark.parametrize("summing", [summed, as_pyg_sums, by_index_put])
def test_a_gather_and_its_sum_are_one_call_in_each_direction(device, summing, dtype):
    def layer(x, ends):
        return summing(x.index_select(0, ends[0]), ends[1])

    compiled = checked(layer, numbers(device, NODES, WIDTH, dtype=dtype), edges(device))
    assert compiled.calls == {"sum source": 2}
    assert compiled.largest == NODES * WIDTH
    assert compiled.taken.total() >= 2


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.int32])
def test_other_dtypes_without_gradients(device, dtype):
    def layer(x, ends):
        return by_scatter_reduce(x.gather(0, ends[0, :, None].expand(-1, WIDTH)), ends[1])

    x = numbers(device, NODES, WIDTH, dtype=dtype, grad=False)
    assert checked(layer, x, edges(device)).calls == {"sum source": 1}


@pytest.mark.parametrize(
    ("shape", "weights"),
    [
        ((NODES, WIDTH), (EDGES, 1)),
        ((NODES, 3, WIDTH), (EDGES, 3, 1)),
        ((NODES, 2, 3), (EDGES, 2, 1)),
        ((NODES, 3, WIDTH), (3, 1)),
        ((NODES,), (EDGES,)),
    ],
)
def test_weights_are_taken_in(device, shape, weights):
    def layer(x, w, ends):
        return as_pyg_sums(w * x[ends[0]], ends[1])

    compiled = checked(layer, numbers(device, *shape), numbers(device, *weights), edges(device))
    assert compiled.calls == {"sum source weights": 2}


@pytest.mark.parametrize("heads", [1, 2])
@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_a_widening_product_as_under_autocast(device, dtype, heads):
    def layer(x, w, ends):
        return as_pyg_sums(w * x.index_select(0, ends[0]), ends[1])

    x, w = numbers(device, NODES, heads, WIDTH, dtype=dtype), numbers(device, EDGES, heads, 1)
    compiled = checked(layer, x, w, edges(device))
    assert compiled.calls == {"sum source weights": 1, "sum source weights rounds_terms": 1}
    assert compiled.largest < EDGES * WIDTH


@pytest.mark.parametrize("before", [torch.float32, BF16, torch.float64, torch.int32])
@pytest.mark.parametrize("after", [torch.float32, torch.float16, torch.float64])
def test_a_cast_of_the_gathered_rows(device, before, after):
    def layer(x, ends):
        return summed(x[ends[0]].to(after), ends[1])

    compiled = checked(layer, numbers(device, NODES, WIDTH, dtype=before), edges(device))
    assert set(compiled.calls) == {"sum source"}


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("start", [0, 1])
def test_a_narrowing_cast_rounds_each_term(device, is_weighted, start):
    """The terms cancel only once they are rounded."""

    def layer(x, w, ends):
        terms = (x[ends[0]] * w if is_weighted else x[ends[0]]).to(BF16)
        return torch.full_like(x, start, dtype=BF16).index_add(0, ends[1], terms)

    x = torch.tensor([[1 + 2**-9] * WIDTH, [-1.0] * WIDTH], device=device)
    ends = torch.tensor([[0, 1] * 32, [0] * 64], device=device)
    (y,), *_ = Compiled(layer, device)(x, x.new_ones(64, 1), ends)
    assert y.tolist() == [[start] * WIDTH] * 2


def test_a_combine_has_weights_and_no_source(device):
    def combine(rows, w, tokens):
        return summed((rows * w[:, None]).to(rows.dtype), tokens)

    rows, w = numbers(device, EDGES, WIDTH, dtype=BF16), numbers(device, EDGES)
    assert checked(combine, rows, w, edges(device)[0]).calls["sum weights rounds_terms"] == 1


def test_rows_in_a_batch_with_a_weight_for_each(device):
    def layer(x, w, ends):
        return torch.zeros_like(x).index_add(1, ends[1], x[:, ends[0]] * w)

    x, w = numbers(device, 2, NODES, WIDTH), numbers(device, 2, EDGES, 1)
    assert checked(layer, x, w, edges(device)).calls == {"sum source weights": 2}


def test_indices_with_two_axes_that_count_from_the_end(device):
    def layer(x, w, ends):
        return by_index_put(x[ends[0]] * w, ends[1])

    ends = edges(device).view(2, 10, -1) - 5
    compiled = checked(layer, numbers(device, NODES, WIDTH), numbers(device, 10, 1, 1), ends)
    assert compiled.calls == {"sum source weights": 2}


@pytest.mark.parametrize("count", [5, 32, EDGES])
def test_layers_share_one_sort_in_each_direction(device, count):
    def network(x, ends):
        for _ in range(2):
            degrees = x.new_zeros(NODES).scatter_add(0, ends[1], x.new_ones(count))
            x = as_pyg_sums(x[ends[0]], ends[1]).clamp(-2, 2) + degrees[:, None]
        return summed(x[ends[1]], ends[1]) + summed(x[ends[0]], ends[1])

    calls = checked(network, numbers(device, NODES, WIDTH), edges(device, count)).calls
    assert calls["sort"] + calls["sort source"] == 2


def test_a_sort_is_not_shared_between_sizes_or_indices(device):
    def sums(x, ends):
        terms = x[ends[0]]
        longer = x.new_zeros(2 * NODES, WIDTH).index_add(0, ends[1], terms)
        return summed(terms, ends[1]), summed(terms, ends[0]), longer

    x = numbers(device, NODES, WIDTH, grad=False)
    assert checked(sums, x, edges(device)).calls == {"sum source": 3}


def test_a_second_user_keeps_its_gather(device):
    def layer(x, ends):
        terms = x[ends[0]]
        return summed(terms, ends[1]), terms

    assert checked(layer, numbers(device, NODES, WIDTH), edges(device)).calls["sum source"] == 1


def test_a_weight_for_each_feature_stays_outside(device):
    def layer(x, w, ends):
        return summed(x[ends[0]] * w, ends[1])

    x, w = numbers(device, NODES, WIDTH), numbers(device, EDGES, WIDTH)
    calls = checked(layer, x, w, edges(device)).calls
    assert calls["sum"] == 2
    assert not any("weights" in each for each in calls)


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_a_target_that_is_not_zero_takes_part(device, dtype):
    def layer(x, y, ends):
        return y.index_add(0, ends[1], x[ends[0]].float()), y * 2

    x, y = numbers(device, NODES, WIDTH, dtype=dtype), numbers(device, NODES, WIDTH)
    assert checked(layer, x, y, edges(device)).calls["sum_into source"] == 1


def test_a_target_keeps_its_negative_zeros(device):
    def layer(x, y, ends):
        return y.index_add(0, ends[1], x[ends[0]])

    y = -torch.zeros(NODES + 1, WIDTH, device=device)
    (y,), *_ = Compiled(layer, device)(numbers(device, NODES, WIDTH), y, edges(device))
    assert y[-1].signbit().all()


def test_the_rows_of_a_large_table_are_saved_and_not_the_table(device):
    def scores(bank, queries, ends):
        return (bank[ends[0]] * queries[:, :1]).sum(0), summed(bank[ends[0]] * queries, ends[1])

    def step(function, bank, *others):
        results = function(bank, *others)
        bank.add_(1)
        return results

    inputs = numbers(device, 5000, WIDTH, grad=False), numbers(device, EDGES, 1), edges(device)
    compiled = Compiled(scores, device)
    compiled.function = partial(step, compiled.function)
    assert_as_eager(compiled, partial(step, scores), *inputs)


def test_one_tensor_of_indices_may_give_sums_of_different_lengths(device):
    def sums(x, v, index):
        by_row = x.new_zeros(NODES, WIDTH).scatter_add(0, index, v)
        return by_row, by_index_put(x[index], index)

    index = edges(device)[0, :, None].expand(-1, WIDTH)
    x, v = (numbers(device, n, WIDTH, grad=False) for n in (NODES, EDGES))
    assert checked(sums, x, v, index).calls == {"sum": 1, "sum source": 1}


@pytest.mark.parametrize("mutated", ["x", "w", "ends", "target", "x as the target"])
def test_an_input_that_the_graph_mutates(device, mutated):
    def layer(x, w, ends, y, scale):
        terms = x[ends[0]] * w
        if mutated in ("x", "w", "ends"):
            {"x": x, "w": w, "ends": ends}[mutated].mul_(-1).add_(NODES - 1)
        target = {"target": y, "x as the target": x}.get(mutated, torch.zeros_like(y))
        return target.index_add_(0, ends[1], terms) * scale

    x, y = (numbers(device, NODES, WIDTH, grad=False) for _ in range(2))
    w, scale = numbers(device, EDGES, 1, grad=False), numbers(device, WIDTH)
    assert checked(layer, x, w, edges(device), y, scale).calls


@pytest.mark.filterwarnings("ignore:The reduce argument of torch.scatter")
@pytest.mark.parametrize(
    "summing",
    [
        lambda y, index, v: y.scatter_add(0, index, v),
        lambda y, index, v: y.scatter_add(1, index[:NODES] % WIDTH, v),
        lambda y, index, v: y.scatter_add(1, (index[0] % WIDTH).expand(NODES, -1), v[:NODES]),
        lambda y, index, v: y.scatter_reduce(0, index, v, "sum", include_self=False),
        lambda y, index, v: y.scatter(0, index, 2, reduce="add"),
        lambda y, index, v: y.index_add(0, index[:, 0].int(), v, alpha=2),
        lambda y, index, v: y.index_put((index,), v[0], accumulate=True),
        lambda y, index, v: y.t().index_add(1, index[:, 0], v.t()),
        lambda y, index, v: torch.zeros_like(y.t()).index_put((index % WIDTH,), y[:, 0], True),
        lambda y, index, v: y[0].expand(NODES, -1).index_add(0, index[:, 0], v),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_every_spelling_of_a_sum_is_taken(device, summing, dtype):
    y, v = (numbers(device, n, WIDTH, dtype=dtype, grad=False) for n in (NODES, EDGES))
    index = torch.randint(NODES, (EDGES, WIDTH), device=device)
    assert any(each.startswith("sum") for each in checked(summing, y, index, v).calls)


@pytest.mark.parametrize(
    "other",
    [
        lambda y, index, v: y.scatter_add(0, index[:, :2], v),
        lambda y, index, v: y.scatter_reduce(0, index, v, "amax"),
        lambda y, index, v: y.index_put((index, index % WIDTH), v, accumulate=True),
        lambda y, index, v: y.index_put((index[:, 0],), y[0]),
        lambda y, index, v: y.index_add(0, index[:0, 0], v[:0]),
        lambda y, index, v: y[index, index % WIDTH],
        lambda y, index, v: y[:, 0].scatter_add(0, index[0, :1], v[0, 0]),
    ],
)
def test_other_operators_stay_inductors(device, other):
    y, v = (numbers(device, n, WIDTH, grad=False) for n in (NODES, EDGES))
    assert not checked(other, y, torch.randint(NODES, (EDGES, WIDTH), device=device), v).calls


@pytest.mark.parametrize(
    "gather",
    [
        lambda x, index: x[index - 3],
        lambda x, index: x.t()[:, index[0]],
        lambda x, index: x.gather(0, index),
        lambda x, index: torch.nn.functional.embedding(index, x, padding_idx=1)[index[0]],
    ],
)
def test_a_lone_gather(device, gather):
    index = torch.randint(NODES, (EDGES, WIDTH), device=device)
    assert checked(gather, numbers(device, NODES, WIDTH), index).calls["take"] >= 1


def test_a_checkpoint_recomputes_the_call(device):
    def layer(x, ends):
        return summed(x[ends[0]], ends[1]).square()

    def network(x, ends):
        return checkpoint(layer, x, ends, use_reentrant=False)

    assert checked(network, numbers(device, NODES, WIDTH), edges(device)).calls == {"sum source": 3}


def test_a_sum_has_the_bits_of_scatter(device):
    def layer(x, w, ends):
        return summed(x[ends[0]] * w[:, None], ends[1]), summed(x[ends[0]], ends[1])

    x, w = torch.randn(NODES, WIDTH, device=device), torch.randn(3000, device=device)
    ends = edges(device, 3000)
    ends[1, 500:] = 3  # which has partial sums on two levels
    results, *_ = Compiled(layer, device)(x, w, ends)
    for y, weights in zip(results, (w, None), strict=True):
        wanted = cuperm.scatter(x, ends[1], 0, size=NODES, source=ends[0], weights=weights)
        assert torch.equal(y, wanted)


@pytest.mark.parametrize("layers", [1, 2])
@pytest.mark.parametrize(("end", "bad"), [(0, NODES), (0, -NODES - 1), (1, NODES), (1, -1)])
def test_a_bad_index_fails_an_assertion(device, layers, end, bad):
    if device == "cuda":
        pytest.skip("it would end the process's use of the GPU; see test_compiled.py")

    def network(x, ends):
        for _ in range(layers):
            x = as_pyg_sums(x[ends[0]], ends[1])
        return x

    ends = edges(device)
    ends[end, 70] = bad
    with pytest.raises(KernelError, match="out of range"):
        Compiled(network, device)(numbers(device, NODES, WIDTH), ends)
