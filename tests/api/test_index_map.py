"""IndexMap through its public members, against NumPy."""

import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from cuperm import IndexMap, Permutation
from cuperm._commands.cases.indices import index_map_of
from tests.helpers import assert_same_bits, numbered, on_each_path

M = IndexMap([2, 2, 0, 0], size=3, mask=[True, True, True, False])


@st.composite
def maps(draw, size=None):
    size = draw(st.integers(0, 8)) if size is None else size
    count = draw(st.integers(0, 12))
    mask = [size > 0 and draw(st.integers(0, 4)) > 0 for _ in range(count)]
    indices = [draw(st.integers(-size, size - 1)) if kept else 99 for kept in mask]
    return IndexMap(indices, size, mask=mask)


def matrix(m):
    ones = np.equal.outer(m.indices, np.arange(m.size))
    return (ones if m.mask is None else ones & m.mask[:, None]).astype(np.int64)


@given(maps(), st.sampled_from([np.asarray, torch.tensor]), st.integers(-3, 2))
def test_a_map_is_its_matrix_and_the_adjoint_its_transpose(m, library, axis):
    random = np.random.default_rng(0)
    x, y = (random.integers(-9, 9, (2, 3, n)) for n in (m.size, len(m)))
    forward, back = (
        np.moveaxis(np.asarray(f(library(np.moveaxis(a, -1, axis)), axis)), axis, -1)
        for f, a in ((m, x), (m.adjoint, y))
    )
    assert np.array_equal(forward, x @ matrix(m).T)
    assert np.array_equal(back, y @ matrix(m))
    assert (forward * y).sum() == (x * back).sum()


@on_each_path
@pytest.mark.parametrize("kind", ["masked distinct 90", "masked random 300", "skewed 2000"])
@pytest.mark.parametrize(("shape", "axis"), [((40, 100), 1), ((100, 64), 0), ((3, 100, 5), 1)])
def test_the_adjoint_keeps_inner_products(device, kind, shape, axis):
    m = index_map_of(kind, 100, np.random.default_rng(0))
    generator = torch.Generator().manual_seed(0)
    x = torch.randint(-9, 9, shape, generator=generator).float().to(device)
    y = torch.randint(-9, 9, m(x, axis).shape, generator=generator).float().to(device)
    assert (m(x, axis) * y).double().sum() == (x * m.adjoint(y, axis)).double().sum() != 0


@given(st.data())
def test_then_is_the_two_in_turn(data):
    m = data.draw(maps())
    other = data.draw(maps(len(m)))
    before, after = Permutation.roll(m.size, 1), Permutation.reverse(len(m))
    x = np.arange(1, m.size + 1)
    for first, second in [(m, other), (m, after), (before, m), (before.inverse, m)]:
        both = first.then(second)
        assert (type(both), both.size) == (IndexMap, m.size)
        assert np.array_equal(both(x), second(first(x)))


@on_each_path
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("repeats", [20, 1500])
@pytest.mark.parametrize("axis", [0, 1])
def test_narrow_floats_are_rounded_once(device, dtype, repeats, axis):
    m = IndexMap([0] * repeats + [2] * repeats, 3)
    terms = torch.ones(2 * repeats, 128, device=device, dtype=dtype)
    terms[0] = 4096  # which swallows each 1 that is added in its own type
    wanted = torch.tensor([4095 + repeats, 0, repeats], device=device).to(dtype)[:, None]
    got = m.adjoint(terms.transpose(0, axis).contiguous(), axis).transpose(0, axis)
    assert_same_bits(got, wanted.expand(3, 128))


@on_each_path
@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32", "float64", "complex64"])
def test_short_sums_of_any_bits_are_those_of_the_cpu(device, name):
    """Denormals, infinities and -0.0 included, in the order of the indices."""
    m, dtype = index_map_of("masked random 200", 90, np.random.default_rng(0)), getattr(torch, name)
    generator = torch.Generator().manual_seed(0)
    data = torch.randint(256, (40, 200, dtype.itemsize), generator=generator).byte()
    data[::2, :, -1] &= 0x80
    y = data.view(40, -1).view(dtype)
    wide = y.to(torch.promote_types(dtype, torch.float32))
    parts = torch.view_as_real(wide) if dtype.is_complex else wide
    wanted = parts.new_zeros(40, 90, *parts.shape[2:])
    for place in np.flatnonzero(m.mask):
        wanted[:, m.indices[place]] += parts[:, place]
    got = m.adjoint(y.to(device)).cpu()
    got = torch.view_as_real(got) if dtype.is_complex else got
    wanted = wanted.to(got.dtype)
    assert torch.equal(got.isnan(), wanted.isnan())
    assert_same_bits(got[~got.isnan()], wanted[~wanted.isnan()])


@on_each_path
def test_a_sum_does_not_depend_on_the_run_the_batch_or_the_layout(device):
    m = index_map_of("skewed 3000", 50, np.random.default_rng(0))
    y = torch.randn(200 if device == "cuda" else 8, 3000, device=device)
    first = m.adjoint(y)
    assert_close(
        first, (y.double() @ torch.tensor(matrix(m)).to(y.double())).float(), atol=1e-3, rtol=0
    )
    assert_same_bits(m.adjoint(y), first)
    assert_same_bits(m.adjoint(y.repeat_interleave(2, 1)[:1, ::2]), first[:1])
    assert_same_bits(m.adjoint(y.T.contiguous(), 0), first.T)


def test_numpy_adds_bfloat16_in_float32():
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    assert IndexMap([0] * 1000, 1).adjoint(np.ones(1000, bfloat16)) == 1000


def test_a_masked_array_keeps_its_mask_or_is_refused():
    x = np.ma.array([1, 2, 3], mask=[False, False, True])
    assert M(x).tolist() == [None, None, 1, 0]
    assert IndexMap([3, 1, 0], 4).adjoint(x).tolist() == [None, 2, 0, 1]
    with pytest.raises(TypeError, match="masked array"):
        M.adjoint(M(x))


@on_each_path
def test_only_a_sum_needs_numbers(device):
    flags = torch.tensor([True, False, True], device=device)
    assert M(flags).tolist() == [True, True, True, False]
    assert IndexMap([3, 0, 1], 4).adjoint(flags).tolist() == [False, True, False, True]
    for dtype in (torch.bool, torch.float8_e4m3fn):
        out = torch.ones(3, device=device).to(dtype)
        with pytest.raises(TypeError, match=r"y has dtype .* complex128 and the integers"):
            M.adjoint(torch.zeros(4, device=device).to(dtype), out=out)
        assert out.float().all()
    wrapping = torch.tensor([2**16 - 1, 3, 0, 9], dtype=torch.uint16, device=device)
    assert M.adjoint(wrapping).tolist() == [0, 0, 2]


@pytest.mark.parametrize("dtype", ["S4", "M8[s]", ">f4", [("a", "u1"), ("b", "u1")]])
def test_a_fill_clears_every_bit(dtype):
    size = np.dtype(dtype).itemsize
    y = M(np.full(3 * size, 65, np.uint8).view(dtype))
    assert (y.dtype, y.tobytes()) == (np.dtype(dtype), b"A" * 3 * size + bytes(size))


@on_each_path
@pytest.mark.parametrize(
    ("indices", "size"),
    [
        ([70_000, 5], 70_001),  # few indices, that need 32 bits
        ([*range(9, 2009), *range(1, 9), *range(2009, 2019)], 2020),  # runs that start anywhere
        (np.add.outer(np.arange(0, 2100, 3), [1, 2]).ravel(), 2101),
        ([3], 5),  # an extent of 1 on either side is no plain copy
        ([0, 0, 0], 1),
        (np.arange(1100) // 2, 1100),  # as long as its axis, yet no permutation
    ],
    ids=["wide", "runs", "pairs", "one index", "one place", "square"],
)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_what_holds_for_a_permutation_is_not_assumed(device, indices, size, is_transposed):
    m, taken = IndexMap(indices, size), torch.tensor(indices, device=device)
    rows = max(2, (4_000_000 if device == "cuda" else 8000) // size)
    x = numbered(rows, size, device=device, dtype=torch.int32)
    x = x.T.contiguous().T if is_transposed else x
    assert_same_bits(y := m(x), x[:, taken])
    assert_same_bits(m.adjoint(y), torch.zeros_like(x).index_add(1, taken, y))


@on_each_path
@pytest.mark.parametrize("kind", ["masked distinct 30", "random 90"])
@pytest.mark.parametrize("start", [0, 7, 400])
def test_out_may_overlap_an_input_of_another_length(device, kind, start):
    m = index_map_of(kind, 50, np.random.default_rng(0))
    for call, before, after in [(m, 50, len(m)), (m.adjoint, len(m), 50)]:
        arena = numbered(5000, device=device)
        x, out = arena[: 40 * before].view(40, -1), arena[start:][: 40 * after].view(40, -1)
        wanted = call(x.clone())
        assert call(x, out=out) is out
        assert_same_bits(out, wanted)


def test_a_permutation_runs_as_one(simulated):
    p, x = Permutation.roll(70_000, 5), numbered(70_000)
    m = IndexMap(p, 70_000, mask=np.ones(70_000, bool))
    assert m.explain(x) == p.explain(x)
    assert_same_bits(m.adjoint(x), p.inverse(x))
    assert (m.mask, m == p, p == m) == (None, False, False)


def test_explain_says_what_the_map_does(simulated):
    text = M.explain(numbered(2, 3))
    assert "Literal<2, 2, 0, -1>" in text
    assert text.endswith("a map that reads 2 neighbouring elements and repeats and pads")
    assert "reads little" in IndexMap(range(0, 8000, 80), 8000).explain(numbered(50, 8000))


@pytest.mark.parametrize(
    "indices",
    [[2, -3], (2, 0), range(2, -1, -2), np.array([2, 0], "u8"), torch.tensor([-1, 0]).char()],
    ids=repr,
)
@pytest.mark.parametrize(
    "mask",
    [None, [True, np.True_], np.ones(2, bool), torch.ones(2).bool(), list(torch.ones(2).bool())],
)
def test_every_kind_of_indices_and_mask(indices, mask):
    m = IndexMap(indices, np.int8(3), mask=mask)
    assert (m.indices.tolist(), m.mask, m.size, len(m)) == ([2, 0], None, 3, 2)


def test_narrow_indices_count_from_the_end_of_a_long_axis():
    assert IndexMap(np.array([-1, 5], "i1"), 2**31 - 1).indices.tolist() == [2**31 - 2, 5]


@pytest.mark.parametrize("masked", [7, -7, 2**70])
def test_a_masked_index_may_be_anything(masked):
    assert IndexMap([2, 2, 0, masked], 3, mask=M.mask) == M
    assert hash(IndexMap([2, 2, 0, masked], 3, mask=M.mask)) == hash(M)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: IndexMap([0, 3], 3), ValueError, r"indices\[1\] is 3; with size 3.* -3 to 2"),
        (lambda: IndexMap([-4], 3), ValueError, r"indices\[0\] is -4"),
        (lambda: IndexMap([0, 2**70], 3), ValueError, rf"indices\[1\] is {2**70}"),
        (lambda: IndexMap(np.array([2**64 - 1], "u8"), 3), ValueError, str(2**64 - 1)),
        (lambda: IndexMap([0], 0), ValueError, "must be masked"),
        (lambda: IndexMap(Permutation([1, 2, 0]), 2), ValueError, r"indices\[1\] is 2"),
        (lambda: IndexMap([True, False], 2), TypeError, r"indices\[0\] is True.*nonzero"),
        (lambda: IndexMap(np.array([True]), 2), TypeError, r"indices\[0\] is True.*nonzero"),
        (lambda: IndexMap(torch.tensor([False]), 2), TypeError, "is False.*nonzero"),
        (lambda: IndexMap([0, 1.5], 2), TypeError, r"indices\[1\] is 1.5"),
        (lambda: IndexMap(torch.tensor([0.5]), 2), TypeError, r"indices\[0\] is 0.5"),
        (lambda: IndexMap([[0]], 2), ValueError, "one dimension"),
        (lambda: IndexMap(M, 3), TypeError, "IndexMap"),
        (lambda: IndexMap([0], 2**31), ValueError, "size is 2,147,483,648"),
        (lambda: IndexMap(np.broadcast_to(0, 2**31), 1), ValueError, "2,147,483,648"),
        (lambda: IndexMap([0], -1), ValueError, "size is -1"),
        (lambda: IndexMap([0], 2.0), TypeError, "size is 2.0"),
        (lambda: IndexMap([0, 1], 2, mask=[True]), ValueError, "1 flags; it must have 2"),
        (lambda: IndexMap([0, 1], 2, mask=[True, 0]), TypeError, r"mask\[1\] is 0"),
        (lambda: IndexMap([0], 2, mask=np.ones(1, int)), TypeError, "must hold booleans"),
        (lambda: IndexMap([0], 2, mask=True), TypeError, "mask is of type bool"),
        (lambda: IndexMap([0], 2, specialize=0), TypeError, "specialize"),
        (lambda: M.then([0]), TypeError, "Permutation or an IndexMap"),
        (lambda: M.then(M), ValueError, "takes length 3, but this gives length 4"),
        (lambda: Permutation([1, 0]).then(M), ValueError, "takes length 3"),
        (lambda: Permutation(M), TypeError, "IndexMap"),
        (lambda: M.adjoint(np.ones(4), axis=0.0), TypeError, "axis"),
    ],
)
def test_bad_arguments_name_their_cause(make, error, message):
    with pytest.raises(error, match=message):
        make()


@on_each_path
def test_an_axis_of_another_length_writes_nothing(device):
    x, y = torch.ones(2, 3, device=device), torch.ones(2, 4, device=device)
    with pytest.raises(ValueError, match="axis -1 has length 4; the map has size 3"):
        M(y * 2, out=y)
    with pytest.raises(ValueError, match=r"y has shape \(2, 3\).*the map has 4 indices"):
        M.adjoint(x * 2, out=x)
    with pytest.raises(ValueError, match=r"must have \(2, 4\)"):
        M(x * 2, out=x)
    assert (x == 1).all()
    assert (y == 1).all()


def test_it_keeps_its_own_copies():
    indices, mask = np.array([1, 0]), np.array([True, False])
    m = IndexMap(indices, 2, mask=mask)
    indices[:], mask[:] = 0, True
    for shown in (m.indices, m.mask):
        with pytest.raises(ValueError, match="read-only"):
            shown[0] = 0
    assert m(np.array([5, 6])).tolist() == [6, 0]


def test_equality_hash_and_repr():
    table = IndexMap(M.indices, 3, mask=M.mask, specialize=False)
    others = [IndexMap(M.indices, 3), IndexMap(M.indices, 4, mask=M.mask)]
    assert len({M, table, *others}) == 3
    assert repr(M) == "IndexMap([2, 2, 0, 0], size=3, mask=[True, True, True, False])"
    assert repr(table).endswith("False], specialize=False)")
    assert len(repr(index_map_of("masked random 100000", 9, np.random.default_rng(0)))) < 200


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
@given(m=maps())
def test_copies_are_equal(clone, m):
    table = IndexMap(m.indices, m.size, mask=m.mask, specialize=False)
    assert (clone(m), repr(clone(table))) == (m, repr(table))
