"""`cuperm accelerate` and `cuperm profile`, which run a user's script as python would."""

import builtins
import json
import os
import pkgutil
import runpy
import shutil
import signal
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any, TextIO

import click

import cuperm
from cuperm._commands.machine import UnusableError
from cuperm._files import printable

Script = Callable[[], None]

# What python itself calls for -m and for a folder. Unlike runpy's public functions, it leaves the
# module in place as __main__, where threads, exit handlers and pickles look for it later.
_run_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]


def find(arguments: tuple[str, ...], is_module: bool) -> Script:
    if not arguments:
        raise UnusableError("no script was given; name a Python file, or -m and a module")
    name, *rest = arguments
    if is_module:
        return partial(_run, ["-m", *rest], os.getcwd(), lambda _: _run_as_main(name))
    if not os.path.exists(name) and shutil.which(name):  # as in `cuperm profile python train.py`
        raise UnusableError(
            f"{name} is a program on the PATH, not a script in this folder; name only the Python "
            "file, or -m and a module"
        )
    path = os.path.abspath(name)
    if pkgutil.get_importer(path):  # a folder or a zip file
        return partial(_run, [name, *rest], path, lambda _: _run_as_main("__main__", False))
    running = partial(_run_file, path, Path(name).read_bytes())
    return partial(_run, [name, *rest], os.path.dirname(os.path.realpath(path)), running)


def _run(argv: list[str], folder: str, run: Callable[[dict[str, Any]], object]) -> None:
    sys.argv[:] = argv
    if not sys.flags.safe_path:
        sys.path[0] = folder
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    run(vars(main))


def _run_file(path: str, source: bytes, names: dict[str, Any]) -> None:
    names.update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
    exec(compile(source, path, "exec", dont_inherit=True), names)


def accelerate() -> None:
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always", UserWarning)
        cuperm.accelerate()
    for note in notes:
        click.echo(f"{note.message}.", err=True)


def check_gpu() -> None:
    """Raises now if `profile` would."""
    from cuperm._accelerate import support

    support.why_no_gpu()


def profile(script: Script, json_path: str | None) -> None:
    # The script may change its folder, replace sys.stdout, or fork.
    path, output, process = json_path and os.path.abspath(json_path), sys.stdout, os.getpid()
    report, has_passed = None, False
    try:
        with cuperm.profile() as report:
            script()
        has_passed = True
    except KeyboardInterrupt:
        # Python would end by the signal, but forgets to once Dynamo's exit handler has run.
        sys.excepthook(*sys.exc_info())
        sys.exit(128 + signal.SIGINT)
    except SystemExit as leaving:
        has_passed = not leaving.code
        raise
    finally:
        if report is not None and os.getpid() == process:
            try:
                is_saved = path is None or _save(report, path)
            finally:
                _show(report, output)
            if has_passed and not is_saved:
                sys.exit(2)


def _show(report: object, output: TextIO) -> None:
    for file in (output, sys.stdout, sys.__stderr__):
        with suppress(ValueError, OSError):  # The script has closed or detached this one.
            return print(f"\n{report}", file=file, flush=True)
    return None


def _save(report: Any, path: str) -> bool:
    # This is a stored format. See "The commands" in docs/accelerate.md before changing it.
    content = {"version": 1} | report.summary | {"rows": report.rows}
    try:
        Path(path).write_text(json.dumps(content) + "\n")
    except OSError as error:
        message = f"Error: the JSON report was not written to {printable(path)}: {error.strerror}."
        click.echo(message, file=sys.__stderr__)
        return False
    return True
