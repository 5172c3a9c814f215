"""`profile`: its rows, its text and its limits."""

import copy
import inspect

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import cuperm
from cuperm._accelerate.profiler import lines, recorder
from cuperm._accelerate.profiler.report import Report
from tests.helpers import on_each_device, run_python


def layer(x, index):
    y = x.index_select(0, index)
    y = (y * 2).t().contiguous()
    return torch.cat([y, y]).float().sin()


FIRST_LINE = inspect.getsourcelines(layer)[1]


def found(report):
    assert {row["file"] for row in report.rows} == {__file__}
    return {
        (row["line"] - FIRST_LINE, row["operator"], row["backward"]): row["calls"]
        for row in report.rows
    }


def inputs(device, rows=5, count=7, width=4):
    x = torch.randn(rows, width, device=device, requires_grad=True)
    return x, torch.randint(rows, (count,), device=device)


@on_each_device
@pytest.mark.parametrize("way", ["plain", "checkpoint", "inference"])
def test_rows_name_the_forward_line(device, way):
    x, index = inputs(device)
    with torch.inference_mode(way == "inference"), cuperm.profile() as report:
        for _ in range(3):
            y = (
                checkpoint(layer, x, index, use_reentrant=False)
                if way == "checkpoint"
                else layer(x, index)
            )
            if way != "inference":
                y.sum().backward()
    calls = 6 if way == "checkpoint" else 3
    wanted = {
        (n + 1, f"aten::{name}", False): calls
        for n, name in enumerate(["index_select", "clone", "cat"])
    }
    assert found(report) == wanted | (
        {} if way == "inference" else {(1, "aten::index_add_", True): 3}
    )
    assert_fits(report)


def assert_fits(report):
    assert max(map(len, str(report).splitlines())) < 80


def test_a_fused_function_keeps_the_users_lines():
    fused = cuperm.fuse(lambda x: x.flip(0).t().contiguous())
    with cuperm.profile() as report:
        cuperm.scatter(fused(torch.ones(3, 3)), [0, 0, 1], 0, size=2)
    assert {row["file"] for row in report.rows} == {__file__}


def test_without_a_gpu_there_are_no_times():
    with cuperm.profile() as report:
        y = layer(*inputs("cpu"))
        y.half(), y.clone(), torch.empty(3, device="meta").flip(0), y.to_sparse().clone()
    assert len(report.rows) == 4
    assert all(row["gpu_microseconds"] is row["share"] is None for row in report.rows)
    assert set(report.summary.values()) == {None}
    assert "no times" in str(report) and "float32[5,4] int64[7]" in str(report)


@on_each_device
def test_results_are_unchanged_and_wrappers_count_once(device):
    x, index = (each.detach() for each in inputs(device))

    def step():
        y = x.index_put((index[:1],), x[0])
        return (
            torch.pixel_shuffle(y.view(4, 5, 1), 2),
            torch.embedding(y, index),
            cuperm.take(y, index, 0),
        )

    with cuperm.profile() as report:
        got = step()
    torch.testing.assert_close(got, step())
    calls = {row["operator"]: row["calls"] for row in report.rows}
    assert calls == {f"aten::{name}": 1 for name in ("index_put", "pixel_shuffle", "embedding")}


@on_each_device
@pytest.mark.filterwarnings("ignore")
def test_parameters_and_other_layouts_work_as_usual(device):
    with cuperm.profile():
        weight = copy.deepcopy(torch.nn.Linear(3, 5, device=device)).weight.data
        words = torch.nested.nested_tensor([torch.tensor([1]), torch.tensor([4, 0])], device=device)
        embedded = torch.embedding(weight, words).unbind()[1]
        copied = weight.to_sparse_csr().clone().to_dense()
    torch.testing.assert_close((embedded, copied), (weight[[4, 0]], weight))


@on_each_device
@pytest.mark.parametrize("create_graph", [False, True])
def test_backward_passes_sum_in_place_as_they_do_unwatched(device, create_graph):
    x, index = inputs(device)

    def gradient():
        y = x[index] + 2 * x.index_select(0, index) + x.gather(0, index[:, None].expand(-1, 4))
        return torch.autograd.grad(y.sum(), x, create_graph=create_graph)

    with cuperm.profile() as report:
        got = gradient()
    torch.testing.assert_close(got, gradient())
    names = {row["operator"][6:] for row in report.rows if row["backward"]}
    assert create_graph or names == {"index_put_", "index_add_", "scatter_add_"}


@pytest.mark.gpu
def test_a_profiler_of_the_programs_own_is_named():
    code = """
        import torch, cuperm
        with cuperm.profile() as report:
            x = torch.ones(9, device="cuda").flip(0)
            with torch.profiler.profile():
                x.flip(0)
        print(len(report.rows), report.failure)
    """
    assert run_python(code).endswith("2 the program ran a profiler of its own")


def test_compiled_code_stays_compiled():
    graphs = []
    function = torch.compile(lambda x: x.flip(0) + 1, backend=lambda g, _: graphs.append(g) or g)
    with cuperm.profile():
        function(torch.ones(3))
    assert graphs


def test_an_error_leaves_the_report_and_frees_the_profiler():
    with pytest.raises(KeyboardInterrupt), cuperm.profile() as report:
        layer(*inputs("cpu"))
        with pytest.raises(RuntimeError, match="already running"), cuperm.profile():
            pass
        raise KeyboardInterrupt
    with cuperm.profile() as empty:
        pass
    assert (len(report.rows), empty.rows) == (3, [])
    assert "No operator" in str(empty)


@on_each_device
def test_memory_is_bounded(device, monkeypatch):
    monkeypatch.setattr(lines, "KEPT_NODES", 50)
    monkeypatch.setattr(recorder, "WINDOW_OPERATORS", 500)
    with cuperm.profile() as report:
        for count in range(2, 302):
            layer(*inputs(device, count=count)).sum().backward()
        mode = torch.utils._python_dispatch._get_current_dispatch_mode()
        assert len(mode._recorder.calls) < 500 and len(mode._lines._by_node) <= 50
    assert list(found(report).values()) == [300] * 4
    if device == "cuda":  # The shortest kernel takes about 1 microsecond.
        assert all(row["gpu_microseconds"] >= 200 for row in report.rows)


def made_up(time, copy_time, saving=None, whole=1000, advice=None):
    report = Report()
    row = report.row(
        "/a/long/path\n" * 10 + "/model.py", 12, False, "aten::embedding_dense_backward"
    )
    row.count(shapes := ((torch.bfloat16, (1000,) * 9),) * 3)
    row.add_time(time, copy_time, shapes, advice)
    if saving:
        row.add_taken(saving)
    report.add_window(1000, 1000, whole)
    assert_fits(report)
    assert "/model.py:12" in str(report)
    return " ".join(str(report).split())


def test_the_conclusion():
    assert "50% only moves data. The GPU did not wait" in made_up(500, 100, 300)
    assert "accelerate should save 300 us, or 30%" in made_up(500, 100, 300)
    assert "cuperm would not help" in made_up(500, 490, 5)
    assert "waited for the host for about 75%" in made_up(500, 100, 300, whole=4000)
    text = made_up(500, 100, advice="cuperm.copy")
    assert "accelerate would not help" in text and "at most 400 us" in text


@pytest.mark.gpu
def test_remedies_and_times():
    x, index = inputs("cuda", 100_000, 2_000_000, 64)
    target = torch.empty(64, 100_000, device="cuda")
    with cuperm.profile() as report:
        layer(x, index).sum().backward()
        target.copy_(x.detach().t())
    remedies = {row["operator"]: row["remedy"] for row in report.rows}
    assert remedies["aten::index_select"] == remedies["aten::index_add_"] == "accelerate"
    assert (remedies["aten::cat"], remedies["aten::copy_"]) == ("none", "cuperm.copy")
    savings = [row["copy_saves_microseconds"] for row in report.rows]
    assert savings == sorted(savings, reverse=True)
    gpu, moves, saved, *_ = report.summary.values()
    assert gpu > moves > saved > 0
    assert_fits(report)


@pytest.mark.gpu
def test_a_graph_can_be_captured_and_replayed():
    x, index = (each.detach() for each in inputs("cuda"))
    with cuperm.profile() as report:
        layer(x, index)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = layer(x, index)
        graph.replay()
    assert torch.equal(y, layer(x, index))
    assert list(found(report).values()) == [2] * 3
