"""`cuperm bench --plot`."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

Case = dict[str, Any]

GREEN = "#4a8f00"
LIMIT: dict[str, Any] = {"color": "black", "linestyle": "--", "linewidth": 1, "label": "plain copy"}
SHARE = "share of a plain copy's speed"
MARKERS = "osD^vx"


def plot(cases: list[Case], gpu: str, path: Path) -> None:
    """Shares against row length if that sweep ran, and otherwise a bar for each case."""
    cases = [case for case in cases if "share" in case]
    swept = [case for case in cases if case["group"] == "lengths"]
    figure = _curves(swept) if swept else _bars(cases)
    figure.suptitle(gpu)
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(
        handles, labels, loc="outside lower center", ncols=7 if swept else 4, frameon=False
    )
    figure.savefig(path, dpi=130)


def _curves(cases: list[Case]) -> Figure:
    figure = Figure(figsize=(10, 4), layout="constrained")
    dtypes = list(dict.fromkeys(case["dtype"] for case in cases))
    panels = figure.subplots(1, len(dtypes), sharey=True, squeeze=False)[0]
    for axes, dtype in zip(panels, dtypes, strict=True):
        own = [case for case in cases if case["dtype"] == dtype]
        lengths = [case["shape"][-1] for case in own]
        ours = [case["share"] for case in own]
        axes.plot(lengths, ours, color=GREEN, linewidth=3, label="cuperm", zorder=3)
        colors = ["#1f77b4", "#7f7f7f", "#ff7f0e", "#9467bd", "#d62728", "#8c564b"]
        for (peer, shares), marker, color in zip(
            _peers(own).items(), MARKERS, colors, strict=False
        ):
            axes.plot(lengths, shares, f"{marker}-", color=color, markersize=3, lw=1, label=peer)
        axes.axhline(1, **LIMIT)
        axes.set_xscale("log", base=2)
        axes.set(title=f"{dtype}, a random permutation", xlabel="row length", ylim=(0, 1.08))
        axes.grid(alpha=0.3)
    panels[0].set_ylabel(SHARE)
    return figure


def _bars(cases: list[Case]) -> Figure:
    figure = Figure(figsize=(9, 1.6 + 0.24 * len(cases)), layout="constrained")
    axes = figure.subplots()
    names = [f"{case['group']}: {case['name']}" for case in cases]
    axes.barh(names, [case["share"] for case in cases], color=GREEN, alpha=0.4, label="cuperm")
    for (peer, shares), marker in zip(_peers(cases).items(), MARKERS, strict=False):
        axes.plot(shares, names, marker, markersize=4, label=peer)
    axes.axvline(1, **LIMIT)
    axes.set(xlabel=SHARE, ylim=(len(cases) - 0.4, -0.6))
    return figure


def _peers(cases: list[Case]) -> dict[str, list[float]]:
    names = dict.fromkeys(peer for case in cases for peer in case["peers"])
    return {peer: [case["peers"].get(peer, float("nan")) for case in cases] for peer in names}
