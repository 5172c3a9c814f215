import numpy as np
import pytest
import torch

from cuperm import IndexMap, Permutation, permute, take, take_along_axis

P = Permutation([2, 0, 1])


@pytest.mark.parametrize(
    "dtype", ["?", ">i4", "c16", "M8[s]", "S4", "U2", [("a", "u1"), ("b", "u1")]]
)
def test_any_plain_dtype_keeps_its_bits(dtype):
    size = np.dtype(dtype).itemsize
    data = np.random.default_rng(0).integers(256, size=(4, 3, size), dtype=np.uint8)
    y = P(data.reshape(4, -1).view(dtype))
    assert y.dtype == np.dtype(dtype)
    assert y.tobytes() == data[:, [2, 0, 1]].tobytes()


@pytest.mark.parametrize("dtype", [object, "S3", "U5", np.dtypes.StringDType()])
def test_other_dtypes_are_refused(dtype):
    with pytest.raises(TypeError, match="x has dtype"):
        P(np.zeros(3, dtype))


def test_result_is_fresh_and_contiguous():
    x = np.asfortranarray(np.arange(12).reshape(3, 4))
    y = Permutation(range(3))(x, axis=0)
    assert y.flags.c_contiguous
    assert not np.shares_memory(x, y)


def test_rank_64():
    x = np.arange(6).reshape(2, *[1] * 62, 3)
    assert P(x, out=np.empty_like(x)).ravel().tolist() == [2, 0, 1, 5, 3, 4]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": [1, 2, 3]}, TypeError, "input is of type list"),
        ({"x": np.zeros(())}, np.exceptions.AxisError, "axis -1"),
        ({"axis": 2}, np.exceptions.AxisError, "axis 2"),
        ({"axis": 0}, ValueError, "axis 0 has length 2; the permutation has 3"),
        ({"axis": 1.0}, TypeError, "axis is 1.0"),
        ({"axis": True}, TypeError, "axis is True"),
        ({"out": [0]}, TypeError, "out is of type list"),
        ({"out": np.zeros((2, 3), "f4")}, TypeError, "float32"),
        ({"out": np.zeros((1, 3))}, ValueError, r"\(1, 3\)"),
        ({"out": np.frombuffer(bytes(48)).reshape(2, 3)}, ValueError, "read-only"),
        (
            {"out": np.ndarray((2, 3), float, np.zeros(5), 0, (16, 8))},
            ValueError,
            "overlaps itself",
        ),
    ],
)
def test_bad_calls_write_nothing(arguments, error, message):
    arguments = {"x": np.ones((2, 3)), "out": np.zeros((2, 3))} | arguments
    with pytest.raises(error, match=message):
        P(**arguments)
    assert not np.any(arguments["out"])


def test_permute_takes_plain_indices_or_a_permutation():
    x = np.arange(9).reshape(3, 3)
    assert np.array_equal(permute(x, [2, 0, 1]), x[:, [2, 0, 1]])
    assert np.array_equal(permute(x, P, np.int64(0)), x[[2, 0, 1]])
    with pytest.raises(ValueError, match=r"perm\[1\] is 0, already used"):
        permute(x, [0, 0, 1])


def test_an_order_of_axes_is_not_mistaken_for_indices():
    image = np.arange(12).reshape(2, 2, 3)
    with pytest.raises(ValueError, match=r"transpose.*axis=-1"):
        permute(image, (2, 0, 1))
    assert np.array_equal(permute(image, (2, 0, 1), axis=-1), image[..., [2, 0, 1]])


@pytest.mark.parametrize("check", [True, False, "assert"])
def test_what_a_mask_hides_is_never_taken_for_an_index(check):
    x, hidden = np.ma.array([10, 20, 30]), np.ma.masked_equal([2, -1, 0], -1)
    for call in (
        lambda: take(x, hidden, check=check),
        lambda: take(torch.ones(3), [hidden], pad_index=0, check=check),
        lambda: take(x, [np.ma.array(1, mask=True)], check=check),
        lambda: take_along_axis(x.data, hidden, check=check),
        lambda: permute(x, np.ma.masked_equal([2, 1, 0], 1), check=check),
        lambda: Permutation(np.ma.masked_equal([2, 1, 0], 1)),
        lambda: IndexMap(hidden, 3),
        lambda: IndexMap([0, 1], 3, mask=np.ma.array([True, True], mask=[True, False])),
    ):
        with pytest.raises(ValueError, match="its mask hides"):
            call()
    assert take(x, np.ma.array([2, 0]), check=check).tolist() == [30, 10]
    assert take(x, hidden, pad_index=-1, check=check).tolist() == [30, 0, 10]
    assert IndexMap(hidden, 3, mask=~hidden.mask)(x).tolist() == [30, 0, 10]


def test_nor_is_it_under_torch_compile():
    hidden = np.ma.masked_equal([2, -1, 0], -1)
    with pytest.raises(ValueError, match="its mask hides"):
        torch.compile(lambda x: take(x, hidden), backend="eager")(torch.ones(3))
