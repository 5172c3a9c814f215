"""`cuperm accelerate` and `cuperm profile` run a script as python does."""

import json
import os
import signal
import subprocess
import sys

import pytest

from tests.helpers import ROOT

SCRIPT = """\
import atexit, os, pickle, signal, sys
class Own: pass
atexit.register(lambda: print("pickled", type(pickle.loads(pickle.dumps(Own()))).__name__))
print(__name__, __file__, __package__, sys.argv, sys.path[0], sorted(globals()))
import torch
torch.ones(3, 4, device="cuda" if torch.cuda.is_available() else "cpu").t().contiguous()
os.chdir("/")
exec(sys.argv[1])
"""
REWRAP = "import io; sys.stdout = io.TextIOWrapper(sys.stdout.detach())"
INTERRUPT = "signal.raise_signal(signal.SIGINT)"


@pytest.fixture
def python(tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/__main__.py").write_text(SCRIPT)

    def run(*arguments):
        return subprocess.run(
            [sys.executable, *arguments],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": str(ROOT)},
            capture_output=True,
            text=True,
            timeout=200,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    return run


@pytest.mark.parametrize(
    "line",
    [
        ["app/__main__.py", "pass", "-m", "--help", "--", "--json"],
        ["-m", "app", "sys.exit(7)", "-h"],
        ["app", "raise EOFError"],
        ["app/__main__.py", INTERRUPT],
    ],
)
def test_accelerate_is_like_python(python, line):
    wanted, got = python(*line), python("-m", "cuperm", "accelerate", *line)
    assert "pickled Own" in wanted.stdout
    assert (got.returncode, got.stdout) == (wanted.returncode, wanted.stdout)
    assert got.stderr.endswith(wanted.stderr[-10:])


@pytest.mark.parametrize(("ending", "status"), [(REWRAP, 0), ("1 / 0", 1), (INTERRUPT, 130)])
def test_profile_reports_however_the_script_ends(python, tmp_path, ending, status):
    ran = python(ROOT / "cli.py", "profile", "--json", "found.json", "app/__main__.py", ending)
    assert ran.returncode == status
    assert "__main__.py:6" in ran.stdout
    (row,) = json.loads((tmp_path / "found.json").read_text())["rows"]
    assert (row["line"], row["operator"], row["calls"]) == (6, "aten::clone", 1)


def test_a_json_file_that_cannot_be_written_loses_no_report(python):
    ran = python("-m", "cuperm", "profile", "--json", "app", "-m", "app", "sys.exit()")
    assert ran.returncode == 2
    assert "__main__.py:6" in ran.stdout
    assert "Error: the JSON report was not written" in ran.stderr


@pytest.mark.parametrize(
    ("line", "cause"),
    [([], "no script"), (["lost.py"], "lost.py: No such"), (["env", "app"], "only the Python")],
)
def test_a_missing_script(python, line, cause):
    ran = python("-m", "cuperm", "accelerate", *line)
    assert ran.returncode == 2
    assert cause in ran.stderr
