"""Draws the figure of `cuperm bench --plot`."""

from importlib.metadata import version
from math import exp, isnan, log, nan
from pathlib import Path
from statistics import fmean
from typing import Any

from matplotlib.figure import Figure

from cuperm._commands.report import Result

GREEN = "#4a8f00"
LIMIT: dict[str, Any] = {"color": "black", "linestyle": "--", "linewidth": 1, "label": "plain copy"}
SHARE = "share of a plain copy's speed"
MARKERS = "osD^vx"
COLORS = ["#1f77b4", "#7f7f7f", "#ff7f0e", "#9467bd", "#d62728", "#8c564b"]
DIRECTIONS = ("forward", "backward")
RIVALS = {"cuperm": "#8cc63f", "torch.compile": "#ff7f0e", "eager torch": "#1f77b4"}


def plot(cases: list[Result], gpu: str, path: Path, kinds: dict[str, str] | None = None) -> None:
    """Draws the means of `kinds`, or else curves if group `lengths` ran, or else bars.

    If no case has a share, the bars are the speed-ups of the models.
    """
    models = [case for case in cases if "speedup" in case]
    cases = [case for case in cases if "share" in case]
    swept = [case for case in cases if case["group"] == "lengths"]
    if kinds:
        figure = _means(cases, kinds)
    else:
        figure = _curves(swept) if swept else _bars(cases) if cases else _speedups(models)
    figure.suptitle(gpu)
    handles, labels = figure.axes[0].get_legend_handles_labels()
    columns = 7 if swept else 4
    figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False)
    figure.savefig(path, dpi=130)


def _curves(cases: list[Result]) -> Figure:
    figure = Figure(figsize=(10, 4), layout="constrained")
    dtypes = list(dict.fromkeys(case["dtype"] for case in cases))
    panels = figure.subplots(1, len(dtypes), sharey=True, squeeze=False)[0]
    for axes, dtype in zip(panels, dtypes, strict=True):
        own = [case for case in cases if case["dtype"] == dtype]
        lengths = [case["shape"][-1] for case in own]
        ours = [case["share"] for case in own]
        axes.plot(lengths, ours, color=GREEN, linewidth=3, label="cuperm", zorder=3)
        for (peer, shares), marker, color in zip(_peers(own), MARKERS, COLORS, strict=False):
            axes.plot(lengths, shares, f"{marker}-", color=color, markersize=3, lw=1, label=peer)
        axes.axhline(1, **LIMIT)
        axes.set_xscale("log", base=2)
        axes.set(title=f"{dtype}, a random permutation", xlabel="row length", ylim=(0, 1.08))
        axes.grid(alpha=0.3)
    panels[0].set_ylabel(SHARE)
    return figure


def _means(cases: list[Result], kinds: dict[str, str]) -> Figure:
    figure = Figure(figsize=(10, 4), layout="constrained")
    names = list(dict.fromkeys(kinds.values()))
    for axes, direction in zip(figure.subplots(1, 2, sharey=True), DIRECTIONS, strict=True):
        own = [case for case in cases if _direction(case) == direction]
        rivals = [rival for rival in RIVALS if not isnan(_mean(own, rival))]
        height = 0.8 / max(1, len(rivals))
        for at, rival in enumerate(rivals):
            means = [_mean([c for c in own if kinds[c["group"]] == n], rival) for n in names]
            positions = [row - 0.4 + height * (at + 0.5) for row in range(len(names))]
            bars = axes.barh(positions, means, height, color=RIVALS[rival], label=rival)
            axes.bar_label(bars, fmt="%.2f", fontsize=8, label_type="center")
        axes.axvline(1, **LIMIT)
        axes.set_yticks(range(len(names)), names)
        axes.set(title=direction, xlabel=SHARE, xlim=(0, 1.1), ylim=(len(names) - 0.4, -0.6))
    return figure


def _direction(case: Result) -> str:
    return DIRECTIONS[case["name"].endswith("-grad") or case["group"].endswith("backward")]


def _mean(cases: list[Result], rival: str) -> float:
    """Returns the geometric mean share. Eager torch counts with its best way in each case."""

    def share(case: Result) -> float:
        shares = {"cuperm": case["share"]} | case["peers"]
        eager = [v for name, v in shares.items() if name not in (*RIVALS, "cupy", "jax")]
        return float(max(eager, default=nan) if rival == "eager torch" else shares.get(rival, nan))

    return exp(fmean(log(share(case)) for case in cases)) if cases else nan


def _bars(cases: list[Result]) -> Figure:
    figure = Figure(figsize=(9, 1.6 + 0.24 * len(cases)), layout="constrained")
    axes = figure.subplots()
    names = [f"{case['group']}: {case['name']}" for case in cases]
    axes.barh(names, [case["share"] for case in cases], color=GREEN, alpha=0.4, label="cuperm")
    for (peer, shares), marker in zip(_peers(cases), MARKERS, strict=False):
        axes.plot(shares, names, marker, markersize=4, label=peer)
    axes.axvline(1, **LIMIT)
    axes.set(xlabel=SHARE, ylim=(len(cases) - 0.4, -0.6))
    return figure


def _speedups(cases: list[Result]) -> Figure:
    figure = Figure(figsize=(9, 1.6 + 0.28 * len(cases)), layout="constrained")
    axes = figure.subplots()
    names, speedups = ([case[key] for case in cases] for key in ("name", "speedup"))
    bars = axes.barh(names, speedups, color=RIVALS["cuperm"], label="with cuperm.accelerate")
    axes.bar_label(bars, fmt="%.2f", label_type="center", color="white")
    axes.axvline(1, **LIMIT).set_label(f"torch {version('torch')}")
    axes.set(xlabel="speed-up of a whole step", ylim=(len(cases) - 0.4, -0.6))
    axes.margins(x=0.08)
    return figure


def _peers(cases: list[Result]) -> list[tuple[str, list[float]]]:
    names = dict.fromkeys(peer for case in cases for peer in case["peers"])
    return [(peer, [case["peers"].get(peer, nan) for case in cases]) for peer in names]
