"""The command line, which parses options and prints. The work is done in cuperm/_commands."""

import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import click

import cuperm
from cuperm._commands import report, scripts
from cuperm._commands.machine import Machine, UnusableError, find_machine, require_torch, versions
from cuperm._commands.memory import is_exhaustion, require_room
from cuperm._files import printable
from cuperm._runtime import installation

Item = TypeVar("Item")

RANDOM_CASES = 2000

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
device_option = click.option(
    "--device", type=click.Choice(["cuda", "cpu"]), help="[default: the GPU, if there is one]"
)


class Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        as_json = "--json" in args
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            if as_json:
                click.echo(report.refusal_json(error.format_message()))
            raise click.UsageError(printable(error.format_message()), ctx) from None


class Launch(Exception):
    """Carries a user's program out of click, which would handle its Ctrl-C and other errors."""


class Group(click.Group):
    def main(self, *arguments: Any, **options: Any) -> Any:
        try:
            return super().main(*arguments, **options)
        except Launch as launch:
            (start,) = launch.args
        return start()


@click.group(
    cls=Group, context_settings={"help_option_names": ["-h", "--help"], "show_default": True}
)
@click.version_option(cuperm.__version__, prog_name="cuperm")
def main() -> None:
    """Reorder GPU arrays at the speed of a copy.

    Exit status: 0 if all is well, 1 for a wrong result, 2 for bad usage or an unusable machine.
    accelerate and profile pass on the status of the script.

    Example: cuperm profile train.py
    """


def integers(pattern: str, example: str) -> dict[str, Any]:
    """Returns the settings of an option that is a list of numbers."""

    def parse(_context: object, _option: object, text: str | None) -> tuple[int, ...] | None:
        if text is None:
            return None
        cells = [cell.strip() for cell in text.strip("()[], ").split(",")]
        if len(cells) > 64 or not all(re.fullmatch(pattern, cell) for cell in cells):
            raise click.BadParameter(f"{text!r} is not a list of up to 64 {example}")
        return tuple(map(int, cells))

    return {"callback": parse, "metavar": "A,B,..."}


@main.command(cls=Command)
@click.option("--shape", **integers("[0-9]{1,18}", "extents, like 10,36"), help="[default: 10,36]")
@click.option("--dtype", default="float32", help="Such as uint8, bfloat16 or complex64.")
@click.option("--axis", default=-1, help="The axis to permute.")
@click.option(
    "--seed", default=10, type=click.IntRange(0, 2**63 - 1), help="For permutation and input."
)
@click.option(
    "--perm",
    default="random",
    help="random, reverse, interleave, bit-reversal, a list like 2,0,1, or a file.",
)
@click.option("--one-based", is_flag=True, help="The list or file counts from 1.")
@click.option(
    "--transpose",
    **integers("-?[0-9]{1,9}", "axes, like 0,2,1"),
    help="Reorder the axes instead.",
)
@click.option(
    "--take",
    type=click.IntRange(0, 2**31 - 1),
    metavar="N",
    help="Take N random indices, with repeats, instead.",
)
@click.option("--backend", type=click.Choice(["torch", "cupy"]), default="torch")
@device_option
@click.option("--explain", is_flag=True, help="Say which kernel runs, and why.")
@json_option
def run(
    shape: tuple[int, ...] | None,
    dtype: str,
    axis: int,
    seed: int,
    perm: str,
    one_based: bool,
    transpose: tuple[int, ...] | None,
    take: int | None,
    backend: str,
    device: str | None,
    explain: bool,
    as_json: bool,
) -> None:
    """Reorder a random array, check it and time it.

    The result is compared bit for bit with the array library's own. Without a GPU, that library
    does the work, and nothing is timed.

    Example: cuperm run --shape 64,4096,768 --axis 1 --dtype bfloat16 --explain
    """
    with refusals(as_json, ValueError):
        from cuperm._commands import options
        from cuperm._commands import run as command
        from cuperm._commands.cases.arena import itemsize_of

        options.check_dtype(dtype, backend)
        machine, itemsize = find_machine(device), itemsize_of(dtype)
        asked: command.RunCase
        if take is not None:
            if (transpose, perm, one_based) != (None, "random", False):
                raise ValueError("--take goes with none of --transpose, --perm and --one-based")
            require_room(machine, itemsize, *options.demand(shape, axis, take))
            asked = options.index_map(shape, dtype, axis, take, seed)
        elif transpose is None:
            require_room(machine, itemsize, *options.demand(shape, axis, take))
            asked = options.permutation(shape, dtype, axis, perm, seed, one_based)
        elif (axis, perm, one_based) != (-1, "random", False):
            raise ValueError("--transpose goes with none of --axis, --perm and --one-based")
        else:
            asked = options.transposition(shape, dtype, transpose)
        require_room(machine, itemsize, asked.shape)
        case = command.run(machine, backend, asked, seed)
    lines = report.run_lines(case, explain)
    finish(machine, [case], lines, as_json, kernel_ran=bool(case["name_expression"]))


@main.command(cls=Command)
@click.option(
    "--full",
    type=click.IntRange(0, 10**6),
    is_flag=False,
    flag_value=RANDOM_CASES,
    metavar="[N]",
    help=f"Add N random cases, by default {RANDOM_CASES:,}, and arrays of over 4 GB.",
)
@click.option("--seed", default=0, type=click.IntRange(0), help="For the random cases.")
@click.option("--case", type=click.IntRange(0), metavar="N", help="Run this one case of --full.")
@device_option
@json_option
def check(full: int | None, seed: int, case: int | None, device: str | None, as_json: bool) -> None:
    """Check every kernel against NumPy.

    Without a GPU, checks the CPU path and compiles the kernels.

    Example: cuperm check --full
    """
    with refusals(as_json):
        from cuperm._commands import check as command

        machine, found = find_machine(device), versions()
        count = RANDOM_CASES if full is None and case is not None else full
        listed = command.checks(machine, count, seed, case)
        cases = [each() for each in progress(listed, lambda _: "")]
        lines = [", ".join(map(" ".join, found.items())), *report.check_lines(cases)]
        compiled = None
        if not machine.gpu and case is None:
            if missing := installation.fault():
                lines.append(f"No kernel was compiled: {missing}.")
            else:
                compiled = command.compile_for_hopper()
                lines.append(f"{compiled} kernels compile for sm_90.")
    finish(machine, cases, lines, as_json, versions=found, compiled_without_running=compiled)


@main.command(cls=Command)
@click.option(
    "--group",
    "groups",
    multiple=True,
    metavar="NAMES",
    help="The groups of cases to run, such as rows, scatter or models.  [default: all]",
)
@click.option(
    "--peers",
    default="all",
    is_flag=False,
    flag_value="all",
    metavar="NAMES",
    help="The libraries to compare: any of torch, torch.compile, cupy and jax; or all, or none.",
)
@click.option(
    "--plot", type=click.Path(dir_okay=False, path_type=Path), help="Draw to a PNG, SVG or PDF."
)
@click.option("--by-kind", is_flag=True, help="Plot each kind of operation, forward and backward.")
@click.option("--seed", default=0, type=click.IntRange(0), help="For the shapes of the sweeps.")
@json_option
def bench(
    groups: tuple[str, ...], peers: str, plot: Path | None, by_kind: bool, seed: int, as_json: bool
) -> None:
    """Time cuperm beside a plain copy and other libraries.

    Each result is checked first. A share of 1.00 is the speed of a plain copy.

    Example: cuperm bench --group rows,calls --peers torch --plot rows.png
    """
    with refusals(as_json):
        from cuperm._commands import bench as command
        from cuperm._commands.peers import PEERS, is_installed

        wanted = [] if peers == "none" else chosen("--peers", peers, PEERS)
        installed = list(filter(is_installed, wanted))
        jobs = command.jobs(installed, seed)
        if by_kind and (groups or not plot):
            raise UnusableError("--by-kind needs --plot, and picks its own groups")
        asked = ",".join(command.KINDS if by_kind else groups) or "all"
        groups = tuple(chosen("--group", asked, [job[0] for job in jobs]))
        if plot:
            check_plot(plot, groups)
        machine = find_machine("cuda")
        if missing := [peer for peer in wanted if peer not in installed]:
            click.echo(f"Not installed, so skipped: {', '.join(missing)}", err=True)
        jobs = [job for job in jobs if job[0] in groups]
        cases = [case for job in progress(jobs, lambda job: job[1]) for case in command.run(*job)]
        if all(case.get("skipped") == "out of memory" for case in cases):
            raise MemoryError
    lines = report.bench_lines(cases)
    # The figures are printed first, so that nothing in drawing them can lose them.
    try:
        finish(machine, cases, lines, as_json, versions=versions(), skipped_peers=missing)
    finally:
        if plot:
            with refusals(as_json=False):
                from cuperm._commands.bench.plot import plot as draw

                draw(cases, str(machine.gpu), plot, command.KINDS if by_kind else None)


def script_command(function: Callable[..., None]) -> click.Command:
    """Whatever follows the script, or the module, belongs to it."""
    function = click.argument("arguments", nargs=-1, metavar="SCRIPT [ARGUMENTS]...")(function)
    help_text = "SCRIPT names a module, as with python -m."
    function = click.option("-m", "is_module", is_flag=True, help=help_text)(function)
    return main.command(context_settings={"allow_interspersed_args": False})(function)


@script_command
def accelerate(arguments: tuple[str, ...], is_module: bool) -> None:
    """Run a PyTorch script with cuperm's kernels.

    They replace torch's wherever they are faster. The script runs as it would under python, and
    the exit status is its own.

    Example: cuperm accelerate train.py --epochs 3
    """
    with refusals(as_json=False):
        script = scripts.find(arguments, is_module)
        scripts.accelerate()
    raise Launch(script)


@script_command
@click.option("--json", "path", metavar="FILE", help="Also write the report to a JSON file.")
def profile(arguments: tuple[str, ...], is_module: bool, path: str | None) -> None:
    """Say whether cuperm would help a PyTorch script, and where.

    The report follows the script's own output, even if the script fails or you press Ctrl-C.
    Options that follow SCRIPT go to the script.

    Example: cuperm profile train.py --epochs 1
    """
    with refusals(as_json=False):
        script = scripts.find(arguments, is_module)
        scripts.check_gpu()
    raise Launch(partial(scripts.profile, script, path))


def chosen(option: str, text: str, known: Iterable[str]) -> list[str]:
    names = list(dict.fromkeys(known))
    asked = names if text == "all" else [name.strip() for name in text.split(",")]
    for name in asked:
        if name not in names:
            raise UnusableError(f"{option} has {name!r}; it takes {', '.join(names)}")
    return asked


def check_plot(path: Path, groups: Iterable[str]) -> None:
    if set(groups) <= {
        "model",
        "calls",
        "startup",
        "accelerate",
        "accelerate-compiled",
        "sharded-planning",
    }:
        raise UnusableError("--plot draws shares of a copy's speed, and these groups measure none")
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
        raise UnusableError(
            f"--plot is {path}; it must be a .png, .svg or .pdf in an existing folder"
        )
    if not find_spec("matplotlib"):
        raise UnusableError("--plot needs matplotlib; install it, or cuperm's plot extra")
    was_there = os.path.lexists(path)
    path.open("ab").close()  # If this fails, it should do so before the measuring.
    if not was_there:
        path.unlink()


def progress(items: Sequence[Item], label: Callable[[Item], str]) -> Iterator[Item]:
    with click.progressbar(
        items,
        file=sys.stderr,
        hidden=not sys.stderr.isatty(),
        width=20,
        item_show_func=lambda item: None if item is None else label(item)[:40],
    ) as bar:
        yield from bar


@contextmanager
def refusals(as_json: bool, also: type[Exception] = UnusableError) -> Iterator[None]:
    """Turns a problem with the usage or the machine into one sentence and exit status 2."""
    try:
        require_torch()
        yield
    except (UnusableError, installation.InstallationError, also) as error:
        refuse(str(error), as_json)
    except ImportError as error:
        refuse(f"a library does not import ({installation.headline(error)}); reinstall it", as_json)
    except OSError as error:
        refuse(f"{error.filename}: {error.strerror}" if error.filename else str(error), as_json)
    except (MemoryError, RuntimeError) as error:
        if not (is_exhaustion(error) or "overflow" in str(error)):
            raise
        refuse("the arrays do not fit in free memory; use a smaller shape, or free some", as_json)


def refuse(message: str, as_json: bool) -> NoReturn:
    if as_json:
        click.echo(report.refusal_json(message))
    click.echo(f"Error: {printable(message)}.", err=True)
    sys.exit(2)


def finish(
    machine: Machine, cases: list[dict[str, Any]], lines: Iterable[str], as_json: bool, **more: Any
) -> NoReturn:
    ok = all(case["ok"] for case in cases)
    if as_json:
        summary = {"ok": ok, "kernel_ran": bool(machine.gpu)} | vars(machine) | more
        click.echo(json.dumps(summary | {"cases": cases}))
    else:
        click.echo(machine.gpu or f"No kernel ran: {machine.why_no_kernel}. This is the CPU path.")
        click.echo("\n".join(lines))
    sys.exit(0 if ok else 1)


if __name__ == "__main__":
    main()
