"""`cuperm bench --plot`."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure


def plot(cases: list[dict[str, Any]], gpu: str, path: Path) -> None:
    """Each case's share of a copy's speed, for cuperm and for each peer."""
    cases = [case for case in cases if "share" in case]
    figure = Figure(figsize=(9, 1.6 + 0.24 * len(cases)), layout="constrained")
    axes = figure.subplots()
    names = [f"{case['group']}: {case['name']}" for case in cases]
    axes.barh(names, [case["share"] for case in cases], color="#b5d99c", label="cuperm")
    peers = dict.fromkeys(peer for case in cases for peer in case["peers"])
    for peer, marker in zip(peers, "osD^vx", strict=False):
        shares = [case["peers"].get(peer, float("nan")) for case in cases]
        axes.plot(shares, names, marker, markersize=4, label=peer)
    axes.axvline(1, color="black", linestyle="--", linewidth=1, label="plain copy")
    axes.set(xlabel="share of a plain copy's speed", title=gpu, ylim=(len(cases) - 0.4, -0.6))
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=130)
