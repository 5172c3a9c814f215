import json
import re
import subprocess
import sys
from functools import partial

import pytest
import torch
from click.testing import CliRunner

import cli
import cuperm
from cuperm._commands import bench, check, machine, report
from cuperm._commands.bench import (
    choices,
    compiled_calls,
    exchanges,
    models,
    operator_calls,
    speedups,
)
from cuperm._commands.bench.plot import plot
from tests.helpers import ROOT, on_each_device


def invoke(line):
    return CliRunner().invoke(cli.main, line, catch_exceptions=False)


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(machine, "_why_no_gpu", lambda: "no NVIDIA driver is installed")


@pytest.mark.parametrize("entry", [["cli.py"], ["-m", "cuperm"]])
def test_entry_points(entry):
    ran = subprocess.run([sys.executable, *entry, "--version"], cwd=ROOT, capture_output=True)
    assert cuperm.__version__ in ran.stdout.decode()


@pytest.mark.parametrize("command", ["", *cli.main.commands])
def test_help_has_an_example(command):
    assert "Example: cuperm" in invoke(f"{command} --help").stdout


@on_each_device
@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ("", [10, 36]),
        ("--backend cupy --dtype complex64", [10, 36]),
        ("--perm 2,0,1 --dtype float8_e5m2", [10, 3]),
        ("--perm 3,1,2 --one-based --axis 0 --dtype bool", [3, 36]),
        ("--perm bit-reversal --shape 3,16,5 --axis 1 --dtype uint16", [3, 16, 5]),
        ("--transpose 1,0", [10, 36]),
        ("--take 50", [10, 36]),
        ("--take 0 --axis 0 --backend cupy", [10, 36]),
        ("--take 900 --shape 600,1000", [600, 1000]),
        ("--transpose -1,0,1 --shape 3,4,5 --backend cupy", [3, 4, 5]),
        ("--perm interleave --shape 600,1000 --dtype bfloat16", [600, 1000]),
    ],
)
def test_run(device, options, shape):
    result = invoke(f"run --json --device {device} {options}")
    summary = json.loads(result.stdout)
    (case,) = summary["cases"]
    runs = device == "cuda" and case["take"] != 0
    assert (result.exit_code, summary["ok"], case["shape"]) == (0, True, shape)
    assert (summary["device"], summary["kernel_ran"]) == (device, runs)
    assert ("share" in case) == (runs and shape == [600, 1000])
    for key in ("microseconds", "reference_microseconds", "speedup"):
        assert (case[key] is None) == (device == "cpu")
    assert bool(case["name_expression"]) == runs


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run --shape 10,x", "10,36"),
        ("run --shape 10,-3", "10,36"),
        ("run --shape 999999999999,36 --device cpu", "free memory"),
        (f"run --shape {'999999999999999999,' * 20}3 --device cpu", "over a billion GB"),
        (f"run --shape {'999999999999999999,' * 2}0 --device cpu", "free memory"),
        (f"run --shape {'999999999999999999,' * 20}3 --take 1 --device cpu", "free memory"),
        ("check --full many", "--full"),
        ("check --full 5 --case 999", "numbered from 0"),
        ("bench --plot /proc/plot.png", "/proc/plot.png: "),
        ("run --shape 2,9999999999", "2,147,483,647"),
        ("run --axis 2", "axis 2"),
        (f"run --axis {10**30}", "axis 1000"),
        ("run --dtype float", "float32"),
        ("run --dtype bfloat16 --backend cupy", "with cupy"),
        ("run --perm 0,0,1", "2 is missing"),
        ("run --perm 1,2,3", "--one-based"),
        ("run --perm 0,1,2 --one-based", "1 to 3"),
        ("run --perm shuffle", "bit-reversal"),
        ("run --perm missing.txt", "no such file"),
        ("run --perm .", "directory"),
        ("check --case 99999", "numbered from 0"),
        ("bench --group calls --plot plot.png", "measure none"),
        ("run --perm bit-reversal", "power of two"),
        ("run --perm 1,0 --shape 3,3", "2 indices"),
        ("run --transpose 0,2,1", "--shape"),
        ("run --transpose 0,0", "1 is missing"),
        ("run --transpose 1,0 --perm reverse", "none of"),
        ("run --take 5 --perm reverse", "none of"),
        ("run --take -1", "0<=x"),
        ("run --take 5 --shape 3,0", "no place"),
        ("run --take 2000000000 --shape 9999,3 --device cpu", "free memory"),
        ("run --device cuda", "no NVIDIA driver"),
        ("check --device cuda", "no NVIDIA driver"),
        ("bench", "no NVIDIA driver"),
        ("bench --by-kind", "needs --plot"),
        ("bench --group nope", "rows, slices"),
        ("bench --peers nope", "torch.compile"),
        ("bench --plot nowhere/plot.png", "existing folder"),
    ],
)
def test_refusals_exit_2_with_the_cause(no_gpu, line, message):
    result = invoke(line)
    assert result.exit_code == 2
    assert message in result.stderr


@pytest.mark.parametrize("line", ["bench", "run --shape x", "check --nope"])
def test_a_refusal_is_json_too(no_gpu, line):
    result = invoke(f"{line} --json")
    summary = json.loads(result.stdout)
    assert (summary["ok"], summary["kernel_ran"], summary["cases"]) == (False, False, [])
    assert summary["error"] in result.stderr


@on_each_device
def test_run_takes_a_file(device, tmp_path):
    (path := tmp_path / "my order.csv").write_text("index\n3\n1\n2\n")
    line = ["run", "--json", "--device", device, "--perm", str(path)]
    assert "--one-based" in invoke(line).stderr
    (case,) = json.loads(invoke([*line, "--one-based"]).stdout)["cases"]
    assert (case["ok"], case["shape"]) == (True, [10, 3])


def test_a_full_check_prints_the_command_that_repeats_a_failure(monkeypatch):
    monkeypatch.setattr(cuperm, "permute", lambda x, *_, out=None, **__: cuperm.copy(x, out=out))
    monkeypatch.setattr(check, "compile_for_hopper", lambda: 0)
    cases = json.loads(invoke("check --full --seed 7 --device cpu --json").stdout)["cases"]
    failed = [case for case in cases if not case["ok"]]
    assert len(cases) > 2000
    assert all(re.search("function='(permute|inverse)'", case["name"]) for case in failed)
    again = invoke(failed[-1]["repeat"].removeprefix("cuperm "))
    assert again.exit_code == 1
    assert all(failed[-1][key] in again.stdout for key in ("name", "mismatch", "repeat"))


def test_a_full_check_takes_a_number_of_cases(monkeypatch):
    monkeypatch.setattr(check, "compile_for_hopper", lambda: 0)
    quick, more = (
        json.loads(invoke(f"check {full} --device cpu --json").stdout)["cases"]
        for full in ("", "--full 30")
    )
    assert (len(more) - len(quick), more[: len(quick)]) == (30, quick)


def test_control_characters_in_a_message_are_escaped(tmp_path):
    (folder := tmp_path / "a\n\x1b[2J").mkdir()
    (folder / "bad.txt").write_text("x")
    paths = (folder, folder / "bad.txt", folder / "none")
    lines = [*(["run", "--perm", str(path)] for path in paths), ["run", str(folder)]]
    for line in (*lines, ["bench", "--plot", str(folder / "none" / "a.png")]):
        result = CliRunner().invoke(cli.main, line, color=True)
        assert (result.exit_code, "\x1b" in result.stderr) == (2, False)
        assert r"a\n\x1b[2J" in result.stderr


@pytest.fixture
def three_jobs(monkeypatch):
    def measured(name):
        if name == "large":
            raise torch.OutOfMemoryError("CUDA out of memory")
        figures = dict.fromkeys(["microseconds", "gigabytes_per_second", "share", "extra_bytes"], 1)
        return [{"group": "rows", "name": name, "ok": True, "peers": {}, **figures}]

    jobs = [("rows", name, partial(measured, name)) for name in ("first", "large", "last")]
    monkeypatch.setattr(bench, "jobs", lambda *_: jobs)
    monkeypatch.setattr(cli, "find_machine", lambda _: machine.Machine("cuda", "Some GPU"))


def test_bench_names_a_case_that_runs_out_of_memory_and_keeps_the_rest(three_jobs, tmp_path):
    result = invoke(f"bench --plot {tmp_path}/plot.svg")
    assert result.exit_code == 0
    assert re.search(r"first.*last.*skipped  rows, large: out of memory", result.stdout, re.S)
    assert "rows: last" in (tmp_path / "plot.svg").read_text()


def test_bench_keeps_its_figures_if_the_plot_fails(three_jobs, tmp_path):
    (path := tmp_path / "plot.svg").symlink_to("/dev/full")
    result = invoke(f"bench --json --plot {path}")
    assert (result.exit_code, len(json.loads(result.stdout)["cases"])) == (2, 3)
    assert "No space left" in result.stderr


def test_without_a_gpu_it_says_that_no_kernel_ran(no_gpu):
    for command in ("run --explain", "check"):
        result = invoke(command)
        assert result.exit_code == 0
        assert "No kernel ran: no NVIDIA driver is installed" in result.stdout


@pytest.mark.parametrize(
    ("options", "library"),
    [("", "torch"), ("--shape 600,1000", "torch"), ("--backend cupy", "numpy")],
)
def test_without_a_gpu_run_says_who_did_the_work_and_gives_no_figures(no_gpu, options, library):
    first, *_, last = lines = invoke(f"run {options}").stdout.splitlines()
    assert first.startswith("No kernel ran")
    assert last == f"{library} did the work for cuperm, so nothing was timed."
    assert not re.search("speed-up|us a call|GB/s", "".join(lines))


@pytest.mark.parametrize(("shape", "last"), [("10,36", "call overhead"), ("600,1000", "GB/s")])
def test_with_a_gpu_run_gives_the_speedup(monkeypatch, shape, last):
    monkeypatch.setattr(cli, "find_machine", lambda _: machine.Machine("cpu", "Some GPU"))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    *_, speedup, bandwidth = invoke(f"run --shape {shape}").stdout.splitlines()
    assert re.fullmatch(r"speed-up +[0-9.]+x", speedup)
    assert last in bandwidth


@pytest.mark.parametrize("command", ["run", "check"])
def test_a_wrong_result_exits_1_and_is_shown(monkeypatch, command):
    right = cuperm.Permutation.__call__
    monkeypatch.setattr(
        cuperm.Permutation, "__call__", lambda p, *a, **k: right(p.inverse, *a, **k)
    )
    monkeypatch.setattr(check, "compile_for_hopper", lambda: 0)
    result = invoke(f"{command} --device cpu")
    assert result.exit_code == 1
    assert "y[0, " in result.stdout
    assert ", not 0x" in result.stdout


@pytest.mark.gpu
def test_check_on_the_gpu():
    summary = json.loads(invoke("check --json").stdout)
    assert [case for case in summary["cases"] if not case["ok"]] == []
    assert summary["kernel_ran"]


@pytest.mark.gpu
def test_bench_on_the_gpu():
    result = invoke("bench --group views --peers none")
    assert result.exit_code == 0
    assert "in-place" in result.stdout


def test_the_experts_steps_agree():
    (case,) = models.expert_steps([], tokens=40, width=16, device="cpu")
    assert case["ok"]
    assert case["losses"]["cuperm"] == case["losses"]["torch"] > 0


def test_the_training_steps_agree(monkeypatch):
    monkeypatch.setattr(models, "device_time", lambda step: 1.0)
    (case,) = models.training_step([], (2, 3, 16), "cpu")
    assert case["ok"]
    assert case["losses"]["cuperm"] == case["losses"]["torch indexing"] > 0


def test_the_plot_names_the_gpu_and_the_rivals(tmp_path):
    case = {"group": "rows", "name": "wide", "share": 0.9, "peers": {"jax": 0.4}}
    plot([case, {"group": "calls"}], "Some GPU", tmp_path / "plot.svg")
    text = (tmp_path / "plot.svg").read_text()
    assert all(label in text for label in ("Some GPU", "jax", "rows: wide"))


def test_the_sweep_is_plotted_against_row_length(tmp_path):
    common = {"group": "lengths", "dtype": "float32", "share": 0.9, "peers": {"jax": 0.4}}
    plot([common | {"shape": [4, n]} for n in (2, 4)], "Some GPU", tmp_path / "plot.svg")
    text = (tmp_path / "plot.svg").read_text()
    assert all(label in text for label in ("Some GPU", "jax", "row length", "float32"))


def test_kinds_are_plotted_forward_and_backward(tmp_path):
    cases = [
        {"group": "maps", "name": name, "share": share, "peers": {"gather": 0.11, "torch": 0.13}}
        for name, share in [("a", 0.25), ("b", 0.81), ("a-grad", 0.77)]
    ]
    plot(cases, "Some GPU", tmp_path / "plot.svg", bench.KINDS)
    text = (tmp_path / "plot.svg").read_text()
    assert all(label in text for label in ("IndexMap", "backward", "0.45", "0.77", "0.13"))


def test_bench_names_a_model_whose_library_is_missing(monkeypatch):
    monkeypatch.setattr(speedups, "find_spec", lambda _: None)
    lines = list(report.bench_lines(speedups.measure("gcn")))
    assert lines == ["skipped  models, gcn: torch_geometric is not installed"]


def test_the_speedups_are_printed_and_drawn(tmp_path):
    case = dict(group="models", name="gcn", ok=True, speedup=2.0, microseconds=1e4)
    case |= dict(first_step_seconds=3.0)
    case |= dict(peer_microseconds={"torch": 2e4}, profile={"accelerate_saves_microseconds": 9e3})
    case |= dict(first_step_extra_seconds=2, peak_memory_ratio=1.01)
    assert "2.00x: 20.0 to 10.0 ms" in "".join(report.bench_lines([case]))
    plot([case], "a GPU", tmp_path / "models.svg")
    assert "speed-up" in (tmp_path / "models.svg").read_text()


@pytest.mark.gpu
def test_bench_times_operators_both_ways():
    cases = [choices.measure(call)[0] for call in operator_calls.calls(seed=0, count=20)]
    assert all(case["ok"] for case in cases)
    assert "that would save 50 us are taken" in list(report.bench_lines(cases))[-1]


@pytest.mark.gpu
def test_bench_times_compiled_calls_both_ways():
    cases = [choices.measure_compiled(call)[0] for call in compiled_calls.calls(seed=0, count=3)]
    assert all(case["ok"] for case in cases)
    assert "that would save 50 us are taken" in list(report.bench_lines(cases))[-1]


def test_bench_times_the_planning_of_an_exchange(monkeypatch):
    monkeypatch.setattr(exchanges, "PLANNED_INDICES", 8192)
    assert all(case["ok"] for case in exchanges.planning())
    assert "8,192 indices on 1,024 ranks" in list(report.bench_lines(exchanges.planning()))[-1]


@pytest.mark.gpu
def test_bench_times_the_local_passes_of_an_exchange():
    cases = exchanges.measure(exchanges.Case("small", (2, 64, 128), 4, is_zigzag=True))
    assert [case["ok"] for case in cases] == [True] * 4
