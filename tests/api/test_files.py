"""Permutation.load and save."""

import io
import json
import os
import pickle
import re
import stat
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cuperm import Permutation, _files
from cuperm._files import cells


def npy(array, **options):
    np.save(buffer := io.BytesIO(), array, **options)
    return buffer.getvalue()


def header(shape):
    fields = {"descr": "<i8", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(buffer := io.BytesIO(), fields)
    return buffer.getvalue()


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")

    def load(content, name="perm.txt", **options):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return Permutation.load(folder / name, **options).indices.tolist()

    return load


TITLED = "Ordre mélangé\r\n2\r\n0\r\n1\r\n"


@pytest.mark.parametrize(
    "content",
    [
        *(f"2{s}0{s}1{end}" for s in ("\n", "\r\n", "\r", ",", "; ", "\t", " ") for end in ("", s)),
        *(TITLED.encode(e) for e in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")),
        TITLED.encode("cp1252"),
        "順序\n2\n0\n1".encode("cp932"),
        "\ufeff2,0,1",
        "\n\n2\n\n0\n \n1\n\n\x1a",
        "# 4 5 ...\n2  # first [\n0\n#\n1",
        '"2","0","1"',
        "'2'\n'0'\n'1'",
        "2,,\n0,,\n,,\n1,,\n",
        ",,2\n,,0\n,,1",
        "2\u00a00\u00a01",
        "-1 0 +1",
        *(
            f"{title}\n2\n0\n1"
            for title in (
                *("index", '"perm"', "V1", "sep=;", "Layer 3", "Order\n=====\n\nindex", "nan-free"),
                *("Shuffle of 3, seed 10", "Dec 25, 2026", "(zero-based)", "[order]", "Wait..."),
            )
        ),
        "a,b,c\n2,0,1",
        "column 1,column 2,column 3\n2,0,1",
        "#NOTE! from run 5\n2\n0\n1",
        "p = [2 0 1];",
        "[2; 0; 1]",
        "np.array(\n    [2, 0, 1],\n    dtype=np.int64,\n)",
        "np.array([2, 0, 1], np.int32)",
        "torch.tensor([2, 0, 1], device = torch.device('cuda'))",
        "[tensor(2, device='cuda:0'), tensor(0, device='cuda:0'), tensor(1, device='cuda:0')]",
        "[2, 0, 1]",
        "(2, 0, 1)",
        "order: [2, 0, 1]",
        "perm = [\n  2,\n  0,\n  1,\n]",
        "The order:\n[2 0\n 1]",
        "array([2, 0, 1])",
        "np.array([2, 0,\n  1], dtype=np.uint8)",
        "array([2, 0, 1], dtype='>i4')",
        "[np.int64(2), np.int64(0), np.int64(1)]",
        "(np.int64(2), np.int64(0), np.int64(1))",
        "[tensor(2), tensor(0), tensor(1)]",
        "tensor([2, 0, 1], device='cuda:0')",
        "tensor([2., 0., 1.], device='cuda:0',\n       dtype=torch.float16)",
        "Permutation([2, 0, 1], specialize=False)",
        "[[2, 0, 1]]",
        "[[2]\n [0]\n [1]]",
        "array([[2],\n       [0],\n       [1]])",
        "2.000000000000000000e+00\n0.000000000000000000e+00\n1.000000000000000000e+00\n",
        "2.0,0.0,1.0",
        *(
            f"{title}\n2\n0\n1"
            for title in (
                "n = 3",
                "length: 3",
                "V3",
                "seed: 3",
                "perm: 7",
                "d_model=3",
                "Number of indices: 3",
                "длина 3",
            )
        ),
        ",perm\n0,2\n1,0\n2,1\n",
        ",0\r\n0,2.0\r\n1,0.0\r\n2,1.0\r\n",
        "\tperm\n0\t2\n1\t0\n2\t1",
        '"";"x; y"\n"1";2\n"2";0\n"3";1\n',
        ",0,1,2\n0,2,0,1\n",
        "sep=,\nThe order\n\n,perm,\n0,2,\n1,0,\n2,1,\n",
        ",2\n,0\n,1",
        "\tindented title\n2\t0\t1",
        "{2, 0, 1}",
        "perm = {\n  2, 0,\n  1\n};",
        "c(2, 0, 1)",
        "p <- c(2L, 0L,\n  1L)",
        "[1] 2 0 1\n",
        "> p\n [1] 2 0\n [3] 1\n",
        "p = [2 0 ...\n     1];",
        "p = [ ...\n 2 0 ...\n 1 ...\n];",
        "perm: 3\n[2, 0, 1]",
        "[2, ...\n 0, ... \n 1]",
        '{\n "perm": [2, 0, 1]\n}\n',
    ],
    ids=ascii,
)
def test_text_as_people_save_it(load, content):
    assert load(content) == [2, 0, 1]


@pytest.mark.parametrize("shape", [(3,), (3, 1), (1, 3)])
@pytest.mark.parametrize(
    "dtype", ["i1", "u1", "<u2", ">i2", ">u4", "<i8", ">u8", "f2", ">f4", "f8"]
)
def test_npy_of_any_number_type(load, shape, dtype):
    assert load(npy(np.array([2, 0, 1], dtype).reshape(shape)), "PERM.NPY") == [2, 0, 1]


@pytest.mark.parametrize(
    "content",
    [
        "[2,0,1]",
        "[[2,0,1]]",
        "[[2], [0],\n[1]]",
        '{"a \\" 5": [[2,0,1]]}',
        "\ufeff[\r\n 2.0,\r\n 0,\r\n 1e0\r\n]\r\n",
    ],
)
def test_json(load, content):
    assert load(content, "perm.JSON") == [2, 0, 1]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "3,1,2"),
        ("r.csv", '"","x"\n"1",3\n"2",1\n"3",2\n'),
        ("r.txt", "[1] 3 1 2"),
        ("a.json", "[3,1,2]"),
        ("a.npy", npy([3, 1, 2])),
    ],
)
def test_one_based_must_be_said(load, name, content):
    assert load(content, name, one_based=True) == [2, 0, 1]
    with pytest.raises(ValueError, match="1 to 3, so it is one-based; pass one_based=True"):
        load(content, name)


@pytest.mark.parametrize(
    ("content", "message"),
    [("2\n0\n1", r"line 2: .* from 1 to 3"), ("1 2 -1", "from 1 to 3"), ("1 1 2", "3 is missing")],
)
def test_a_one_based_file_is_judged_by_its_own_numbers(load, content, message):
    with pytest.raises(ValueError, match=message):
        load(content, one_based=True)


@pytest.mark.parametrize(
    ("suffix", "content", "message"),
    [
        ("txt", repr(np.arange(2000)), "line 1: this print-out is cut short"),
        ("txt", repr(torch.arange(2000)), "line 1: this print-out is cut short"),
        ("txt", repr(Permutation.reverse(2000)), "cut short"),
        ("txt", "...\n0\n1", "line 1: this print-out is cut short"),
        ("txt", "[1, 0", "line 1: a bracket is never closed"),
        ("txt", "\narray([1, 0]", "line 2: a bracket is never closed"),
        ("txt", "array([1, 0], 2)", "line 1: more follows"),
        ("txt", "perm: 1 2 0\ninverse:\n2 0 1", "line 1: this line holds a permutation too"),
        ("txt", "self.p = [2, 3, 1]\nq = [2, 0, 1]", "line 1: this line holds a permutation too"),
        ("txt", "Out[1]: array([1, 2, 0])\n[2, 0, 1]", "line 1: this line holds a permutation"),
        ("txt", "[3 0 2;4 1 5]", "line 1: this is a table"),
        ("csv", "3,0,2;4,1,5", "line 1: this is a table"),
        ("txt", "(0 1 2)", "line 1: this may be cycle notation"),
        ("txt", "2D order\n1\n0", "line 1: '2D' is not a number; if this line is a title"),
        ("csv", "0\n2\n0\n1", "line 3: .*pandas' header"),
        ("txt", "[1, 0] 2", "line 1: more follows"),
        ("txt", "[1, 0]\n[2, 3]", "table"),
        ("txt", "[[0, 1],\n [2, 3]]", "line 1: this is a table"),
        ("csv", "a,b\n0,1\n2,3", "line 2: this is a table"),
        ("csv", "0\n1,2", "line 2: this is a table"),
        ("csv", "1,,0", "line 1: the row has an empty cell"),
        ("csv", "a,b,c\n,1,0", "line 2: the row has an empty cell"),
        ("txt", "(np.int64(1), np.int64(0)", "line 1"),
        ("csv", "1\n#N/A\n0", "line 2: '#N/A' is not a number"),
        ("csv", "#REF!\n1\n0", "line 1: '#REF!' is not a number"),
        ("csv", "nan\n1\n0", "line 1: 'nan' is not a number"),
        ("csv", "2x\n1\n0", "line 1: '2x' is not a number"),
        ("csv", "\u22121\n1\n0", "line 1: '\u22121' is not a number"),
        ("txt", "order: 3 2\n1 0", "line 1: words stand among the indices"),
        ("txt", "order: 0 1\n2", "line 2: .*line 1 was taken for a title"),
        ("txt", "0\n1.5\n2", r"line 2: '1\.5' is not a whole number"),
        ("txt", "# c\r\n0\r\ntwo\r\n1", "line 3: 'two' is not a number"),
        ("txt", "order 1 0", "line 1: 'order' is not a number"),
        ("txt", "0 0_1", "'0_1' is not a number"),
        ("txt", f"0 {2**70}", "too large"),
        ("txt", "0 " + "9" * 5000, "too large"),
        ("txt", "0\n\n0\n1", r"line 3: indices\[1\] is 0, already used at indices\[0\]; 2 is mis"),
        ("txt", "title\n0\n1\n3", r"line 4: indices\[2\] is 3"),
        ("txt", "", "empty"),
        ("txt", " \n# nothing\n", "empty"),
        ("txt", npy([1, 0]), r"suffix \.npy"),
        ("pt", b"PK\x03\x04\x00", "zip archive"),
        ("bin", np.arange(3).tobytes(), "not text"),
        ("json", "", "empty"),
        ("json", "[" * 100_000, "line 1: the list is nested"),
        ("json", '{"perm": [1, 0],\n"undo": [1, 0]}', "line 2: it has several keys"),
        ("json", '{"perm": 3}', "plain JSON list"),
        ("json", '{"perm": [1, 0]', "closing brace"),
        ("json", '{"perm":\n[0,\n0]}', "line 3: .*already used"),
        ("json", "[[0, 1], [2, 3]]", "table"),
        ("json", "[[1], 0]", "table"),
        ("json", "[{}]", "not a number"),
        *(
            ("txt", f"{lead}\n2\n1\n0", "line 1: the number that ends this line may be the first")
            for lead in (
                "perm: 3",
                "p = 3,",
                "order,3",
                "perm 3",
                "layer 1 perm: 3",
                "perm -> 3",
                "ï»¿ 3",
                "ï»¿3",
                "ï»¿3.0e+00",
            )
        ),
        ("txt", "perm: 4\n2\n1\n3", "line 1: the number that ends this line"),
        ("txt", "perm: 1\n2\n3\n0", "line 1 was taken for a title"),
        ("csv", ",perm\n0,2\n1,0\n2,0", r"line 4: indices\[2\] is 0, already used"),
        ("csv", ",perm\n0,2\n1,\n2,1", "table"),
        ("csv", ",perm\n0,\n1,\n2,", "line 1: it holds the rows' labels, but no indices"),
        *(
            ("csv", content, "line 1: it holds the rows' labels, but no indices")
            for content in (
                '""\n0\n1\n2\n',
                '""\r\n"1"\r\n"2"\r\n',
                '"",""\n0,""\n1,""',
                ",3\n0,\n1,\n2,",
                ",\n0,\n1,\n2,",
                ";\r\n1;\r\n2;\r\n",
                ",perm\n0,",
            )
        ),
        ("csv", ",perm\n0,NaN\n1,0", "line 2: 'NaN' is not a number$"),
        ("csv", "5\n,0\n0,1\n1,0", "table"),
        ("csv", ",perm\n1,2\n0,0\n2,1", "table"),
        ("csv", ",a,b\n0,2,0\n1,3,1", "table"),
        ("txt", "[1] 2 0\n[4] 1", "line 2: this line starts at position 4"),
        ("txt", '[1] 1 0\n [ reached getOption("max.print") ]', "line 2: .*cut short"),
        ("txt", "[1, 0, ...\n]", "cut short"),
        ("txt", "2 0 ...\n1", r"line 1: .*put it all in \[ \]"),
        ("txt", "{'perm': [2, 0, 1]}", "line 1: this is a dictionary"),
        ("csv", ",a,b,c\n0,2,1,", "line 2: the row has an empty cell"),
        ("txt", "0,0", "1 is missing$"),
        ("json", "[1,\n0", "line 2: it is not valid JSON"),
        ("json", "[true,\nfalse]", "line 1: 'true' is not a number"),
        ("json", '[1,\n"0"]', "line 2: the list holds a string"),
        ("json", "[0, NaN]", "'NaN' is not a number"),
        ("json", "[0, 1.5]", "not a whole number"),
        ("npy", "", "empty"),
        ("npy", "1 0", "no valid .npy header"),
        ("npy", npy([1, 0])[:30], "no valid .npy header"),
        ("npy", pickle.dumps([1, 0]), "pickle is never loaded"),
        ("npy", npy([1, 0, 2])[:-8], "cut short"),
        ("npy", header((2**40,)), "cut short"),
        ("npy", header((-1, 1)), "shape"),
        ("npy", npy([1, 0]) * 2, "more follows"),
        ("npy", npy([1.0, 0.5]), r"indices\[1\] is 0.5; each must be a whole number"),
        ("npy", npy([np.inf, 0]), "is inf"),
        ("npy", npy(np.arange(3000).astype("f2")), "float16, which rounds"),
        ("npy", npy([True, False]), "bool"),
        ("npy", npy([[0, 1], [2, 3]]), r"shape \(2, 2\)"),
        ("npy", npy(0), r"shape \(\)"),
        ("npy", npy(np.array([0, 2**64 - 1], "u8")), str(2**64 - 1)),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_refusal_names_the_file_and_the_cause(load, suffix, content, message):
    with pytest.raises(ValueError, match=rf"bad\.{suffix}.*{message}"):
        load(content, f"bad.{suffix}")


@pytest.mark.parametrize("above", [",,", ",title,", "\t\t"])
def test_a_spreadsheets_empty_cells_make_no_labels(load, above):
    assert load(f"{above}\n0,2,1") == [0, 2, 1]


def test_a_column_without_a_name_is_no_column_of_labels(load):
    assert load('""\n2\n0\n1\n') == [2, 0, 1]


def test_an_empty_row_and_an_empty_column_are_no_labels(load):
    assert load(",\n0,\n2,\n1,\n") == [0, 2, 1]


def test_blank_lines_may_follow_the_header_of_labelled_rows(load):
    assert load(",0\n  \n\n0,2\n1,0\n2,1\n") == [2, 0, 1]


def test_one_labelled_row_or_two_indices(load):
    assert (load(",perm\n0,0"), load("\tperm\n1\t0")) == ([0], [1, 0])


def test_control_characters_in_a_name_are_escaped(load):
    with pytest.raises(ValueError, match=r"é\\n\\x1b\[2J\.txt, line 1"):
        load("x", "é\n\x1b[2J.txt")


def test_a_pickled_array_is_never_unpickled(load, tmp_path):
    class Marks:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    with pytest.raises(ValueError, match="pickled objects"):
        load(npy(np.array([Marks()]), allow_pickle=True), "perm.npy")
    assert not list(tmp_path.iterdir())


def test_bad_paths(tmp_path):
    p = Permutation([1, 0])
    for call in (Permutation.load, p.save):
        with pytest.raises(FileNotFoundError, match=r"perm\.txt"):
            call(tmp_path / "nowhere" / "perm.txt")
        with pytest.raises(NotADirectoryError, match=r"perm\.txt"):
            call(f"{__file__}/perm.txt")
        with pytest.raises(IsADirectoryError):
            call(tmp_path)
        with pytest.raises(TypeError, match="path is of type int"):
            call(0)
    with pytest.raises(ValueError, match=r"does not write \.pt"):
        p.save(tmp_path / "perm.pt")
    assert not list(tmp_path.iterdir())


def test_a_file_past_the_limit_is_neither_read_nor_written(tmp_path, monkeypatch):
    with (path := tmp_path / "huge.txt").open("wb") as file:
        file.truncate(2**40)  # sparse, and more than could be read
    with pytest.raises(ValueError, match="larger than 256 MiB"):
        Permutation.load(path)
    monkeypatch.setattr(_files, "MAX_TEXT_BYTES", 292)
    Permutation.reverse(100).save(fits := tmp_path / "fits.json")
    assert (fits.stat().st_size, len(Permutation.load(fits))) == (292, 100)
    with pytest.raises(ValueError, match=r"use a \.npy"):
        Permutation.reverse(101).save(fits)


@pytest.mark.parametrize("name", ["perm.npy", "perm.NPY", "perm.json", "perm.csv", "perm"])
@pytest.mark.parametrize("n", [0, 1, 3, 300_000])
def test_what_is_saved_loads(tmp_path, name, n):
    p = Permutation.random(n, seed=0).inverse
    p.save(str(tmp_path / name))
    assert Permutation.load(tmp_path / name) == p
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_other_programs_read_what_is_saved(tmp_path):
    for name in ("p.npy", "p.json", "p.txt"):
        Permutation([2, 0, 1]).save(tmp_path / name)
    assert np.load(tmp_path / "p.npy").tolist() == [2, 0, 1]
    assert json.loads((tmp_path / "p.json").read_text()) == [2, 0, 1]
    assert (tmp_path / "p.txt").read_bytes() == b"2\n0\n1\n"


@pytest.mark.parametrize("error", [OSError("disk full"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch, error):
    def fail(_):
        raise error

    Permutation([1, 0]).save(path := tmp_path / "perm.txt")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(error)):
        Permutation.reverse(1000).save(path)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "1\n0\n")


def test_saving_keeps_links_permissions_and_pipes(tmp_path):
    p, target, link, pipe = Permutation([1, 0]), *(tmp_path / name for name in "abc")
    target.touch(0o600)
    link.symlink_to(target)
    p.save(link)
    assert (target.read_text(), stat.S_IMODE(target.stat().st_mode)) == ("1\n0\n", 0o600)
    os.mkfifo(pipe)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(p.save, pipe)
        assert Permutation.load(pipe) == p
    assert (link.is_symlink(), pipe.is_fifo()) == (True, True)


def test_lines_are_counted_across_blocks(load, monkeypatch):
    monkeypatch.setattr(cells, "BLOCK", 7)
    lines = [str(index) for index in range(200)]
    assert load("\n".join(lines)) == list(range(200))
    for bad in ("x", "7"):
        with pytest.raises(ValueError, match="line 151:"):
            load("\n".join([*lines[:150], bad, *lines[151:]]))


orders = st.integers(1, 30).flatmap(lambda n: st.permutations(range(n)))


@st.composite
def written(draw):
    """A permutation, and one of the ways to write it."""
    order = draw(orders)
    cell = draw(st.sampled_from(["{}", '"{}"', "{:.1f}", "{:.18e}", " {:03} "]))
    separator = draw(st.sampled_from(["\n", "\r\n", ",", ", ", ";", "\t", " ", ",\n", " # 1\n\n"]))
    frame = draw(st.sampled_from(["{}", "{}\n", "[{}]", "array([{}], dtype=int8)"]))
    title = draw(st.sampled_from(["", "index\n", "# 0 1\n", "Größe 3\n\n"]))
    return order, title + frame.format(separator.join(map(cell.format, order)))


@settings(max_examples=300)
@given(written(), st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"]))
def test_any_mix_of_forms_loads(load, sample, encoding):
    order, content = sample
    assert load(content.encode(encoding)) == list(order)


@settings(max_examples=300)
@given(
    orders,
    st.sampled_from(["\n", ",", " "]),
    st.sampled_from(["x", "1.5", "...", "#N/A"]),
    st.data(),
)
def test_a_spoilt_cell_is_never_skipped(load, order, separator, spoilt, data):
    listed = [*map(str, order)]
    listed.insert(data.draw(st.integers(1, len(order))), spoilt)
    with pytest.raises(ValueError, match="line"):
        load(separator.join(listed))


PIECES = [
    *"012 \n\r\t,;[](){}#\"'.-+e_x=\0\xa0\u2028\u0661",
    "...",
    "array(",
    "np.int64(",
    "dtype=i",
]


@settings(max_examples=1500)
@given(
    st.lists(st.sampled_from(PIECES), max_size=14).map("".join) | st.binary(max_size=20),
    st.sampled_from(["perm.txt", "perm.json"]),
)
def test_noise_is_refused_or_read_in_full(load, content, name):
    try:
        indices = load(content, name)
    except ValueError as error:
        assert name in str(error)
        return
    # Only a title, a comment or a name may hold a number that is not an index.
    if isinstance(content, str) and not re.search(r"[#_=a-z\0]", content):
        numbers = re.findall(r"[-+]?(?:\d+\.?\d*|\.\d+)", content)
        assert [float(number) % len(indices) for number in numbers] == indices
