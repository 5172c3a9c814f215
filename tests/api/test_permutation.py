import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import cuperm
from cuperm import IndexMap, Permutation, permute
from tests.helpers import run_python
from tests.ways import ORDER, UNDO

orders = st.integers(0, 40).flatmap(lambda n: st.permutations(range(n)))


@pytest.mark.parametrize(
    "indices",
    [
        [2, 0, 1],
        (2, 0, 1),
        [-1, -3, 1],
        [np.int8(2), np.uint64(0), torch.tensor(1)],
        *(np.array([2, 0, 1], dtype) for dtype in ("u1", "i1", "u2", ">i4", "u8")),
        np.array([1, 9, 0, 9, 2])[::-2],
        *(torch.tensor([2, 0, 1], dtype=t) for t in (torch.uint8, torch.uint16, torch.int64)),
        Permutation([2, 0, 1]),
    ],
    ids=repr,
)
def test_every_kind_of_indices(indices):
    p = Permutation(indices)
    assert p.indices.tolist() == [2, 0, 1]
    assert p.indices.dtype == np.int64


def test_ranges_and_empties():
    assert Permutation(range(3, -1, -1)) == Permutation.reverse(4)
    assert Permutation(range(-3, 0)).indices.tolist() == [0, 1, 2]
    assert [len(Permutation(e)) for e in ([], range(0), np.array([]), torch.tensor([]))] == [0] * 4


def test_narrow_indices_do_not_wrap():
    assert Permutation(np.arange(256, dtype=np.uint8)).indices[-1] == 255
    assert Permutation(np.arange(-128, 128, dtype=np.int8)).indices[0] == 128


@pytest.mark.parametrize(
    ("indices", "error", "message"),
    [
        ([0, 1, 3], ValueError, r"indices\[2\] is 3; with 3 indices"),
        ([0, -4, 1], ValueError, r"indices\[1\] is -4"),
        ([0, 0, 1], ValueError, r"indices\[1\] is 0, already used at indices\[0\]; 2 is missing"),
        ([2, 0, -1], ValueError, r"indices\[2\] is -1, already used at indices\[0\]; 1 is missing"),
        ([1, 2, 3], ValueError, "one-based"),
        ([0, 2**70], ValueError, rf"indices\[1\] is {2**70}"),
        (np.array([0, 2**64 - 1], np.uint64), ValueError, str(2**64 - 1)),
        (range(2**70, 2**70 + 2), ValueError, str(2**70)),
        ([0.0, 1.0], TypeError, r"indices\[0\] is 0.0"),
        ([0, True], TypeError, r"indices\[1\] is True"),
        ([np.True_, np.False_], TypeError, r"indices\[0\]"),
        (list(torch.tensor([True, False])), TypeError, r"indices\[0\]"),
        (np.array([0.0, 1.0]), TypeError, "float64"),
        (torch.tensor([True, False]), TypeError, "bool"),
        (torch.tensor([0, 1], dtype=torch.bfloat16), TypeError, "bfloat16"),
        (torch.arange(2, device="meta"), ValueError, "meta"),
        ([[0, 1], [1, 0]], ValueError, "one dimension"),
        (np.zeros((2, 2), int), ValueError, r"shape \(2, 2\)"),
        ("201", TypeError, "str"),
        ({0, 1}, TypeError, "set"),
        (3, TypeError, "int"),
        (range(2**31), ValueError, "2,147,483,647"),
        (range(2**80), ValueError, "2,147,483,647"),
        (np.broadcast_to(0, 2**31), ValueError, "2,147,483,647"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_bad_indices_name_their_cause(indices, error, message):
    with pytest.raises(error, match=message):
        Permutation(indices)


def test_it_keeps_its_own_copy():
    given_indices = np.array([2, 0, 1])
    p = Permutation(given_indices)
    given_indices[:] = 0
    assert p(np.arange(3)).tolist() == [2, 0, 1]
    with pytest.raises(ValueError, match="read-only"):
        p.indices[0] = 1
    shown = p.indices
    shown.setflags(write=True)
    shown[0] = 1
    assert p.indices.tolist() == p(np.arange(3)).tolist() == [2, 0, 1]


@given(orders, st.randoms(use_true_random=False))
def test_inverse_and_then(indices, random):
    p, q = Permutation(indices), Permutation(random.sample(indices, len(indices)))
    x = np.arange(len(p)) * 3
    assert np.array_equal(p.inverse(p(x)), x)
    assert np.array_equal(p.then(q)(x), q(p(x)))
    assert p.inverse is p.inverse
    assert p.inverse.inverse == p


def test_an_inverse_makes_no_reference_cycle():
    gc.disable()
    try:
        p = Permutation.roll(11, 3)
        p.inverse.inverse(p.inverse(np.arange(11)))
        orders = [weakref.ref(order) for order in (p._static, p._static.inverse)]
        del p
        assert [order() for order in orders] == [None, None]
    finally:
        gc.enable()


def test_named_permutations():
    seeded = torch.randperm(36, generator=torch.Generator().manual_seed(10))
    with torch.device("meta"):
        assert Permutation.random(36, seed=10).indices.tolist() == seeded.tolist()
    torch.manual_seed(10)
    assert Permutation.random(36).indices.tolist() == seeded.tolist()
    for shift in (-9, 0, 2, 7):
        assert np.array_equal(Permutation.roll(7, shift).indices, np.roll(np.arange(7), shift))
    assert Permutation.bit_reversal(32).indices.tolist() == [
        int(f"{i:05b}"[::-1], 2) for i in range(32)
    ]
    shuffled = torch.nn.functional.channel_shuffle(torch.arange(12.0).view(1, 12, 1), 3)
    assert Permutation.interleave(12, 3).indices.tolist() == shuffled.flatten().tolist()
    for make in (Permutation.reverse, Permutation.bit_reversal, Permutation.interleave):
        assert len(make(0)) == 0


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Permutation.reverse(-1), ValueError, "n is -1"),
        (lambda: Permutation.reverse(2**31), ValueError, "2,147,483,647"),
        (lambda: Permutation.random(2.0), TypeError, "n is 2.0"),
        (lambda: Permutation.random(2, 2**64), ValueError, "seed"),
        (lambda: Permutation.roll(4, 0.5), TypeError, "shift"),
        (lambda: Permutation.bit_reversal(12), ValueError, "power of two"),
        (lambda: Permutation.interleave(7), ValueError, "divide"),
        (lambda: Permutation.interleave(6, 0), ValueError, "positive"),
        (lambda: Permutation([0], specialize="no"), TypeError, "specialize"),
        (lambda: Permutation([0]).then([0]), TypeError, "Permutation"),
        (lambda: Permutation([0]).then(Permutation([0, 1])), ValueError, "2 indices"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_equality_hash_and_repr():
    p, same = Permutation([2, 0, 1]), Permutation([2, 0, 1], specialize=False)
    assert len({p, same, p.inverse}) == 2
    assert p != [2, 0, 1]
    assert repr(same) == "Permutation([2, 0, 1], specialize=False)"
    assert len(repr(Permutation.reverse(10**6))) < 120


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda p: pickle.loads(pickle.dumps(p))]
)
@pytest.mark.parametrize("indices", [[], [2, 0, 1]])
def test_copies_keep_indices_and_specialize(clone, indices):
    p = Permutation(indices, specialize=False)
    assert repr(clone(p)) == repr(p)


def test_a_stored_pickle_opens():
    stored = bytes.fromhex(
        "80049549000000000000008c0663757065726d948c0b5065726d75746174696f6e9493942981947d"
        "94288c07696e646963657394430c020000000000000001000000948c0a7370656369616c697a6594"
        "8975622e"
    )
    assert repr(pickle.loads(stored)) == "Permutation([2, 0, 1], specialize=False)"
    with pytest.raises(ValueError, match="is 7"):
        pickle.loads(stored.replace(b"\x02\x00\x00\x00", b"\x07\x00\x00\x00"))


def test_numpy_use_imports_neither_torch_nor_cupy():
    code = """
        import sys, numpy, cuperm
        cuperm.Permutation([1, 0])(numpy.arange(2))
        print([name for name in ("torch", "cupy") if name in sys.modules])
    """
    assert run_python(code) == "[]"


def test_only_the_documented_names_are_public():
    assert {name for name in dir(cuperm) if not name.startswith("_")} - {"nn"} == {*cuperm.__all__}


def test_as_an_array():
    p, m = Permutation(ORDER), IndexMap([2, 2, -3], 3)
    assert (np.asarray(p.inverse).tolist(), np.asarray(m).tolist()) == (UNDO, [2, 2, 0])
    assert np.arange(6)[p].tolist() == ORDER
    np.array(p, "u1")[:] = np.array(p)[:] = 0
    assert p.indices.tolist() == ORDER
    with pytest.raises(TypeError, match="mask"):
        np.asarray(IndexMap([0], 1, mask=[False]))


def test_too_few_indices_are_blamed_on_their_number():
    for x in (torch.zeros(4, 6), np.zeros((4, 6))):
        with pytest.raises(ValueError, match=r"length 6; the permutation has 4 indices.* take"):
            permute(x, [5, 0, 1, 2])
