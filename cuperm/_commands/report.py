"""Formats the commands' results as text."""

import json
from collections.abc import Iterator
from itertools import groupby
from statistics import geometric_mean
from typing import Any

Result = dict[str, Any]  # one entry of "cases" in the JSON output

SLOWER, SAVING = 1.05, 50  # `accelerate` should take no call that is slower, and most that save


def refusal_json(cause: str) -> str:
    return json.dumps(dict(ok=False, device=None, kernel_ran=False, error=cause, cases=[]))


def run_lines(case: Result, explain: bool) -> Iterator[str]:
    shape = tuple(case["shape"])
    how = f"axes {tuple(case['axes'])}" if case["axes"] else f"axis {case['axis']}"
    how += f", {case['take']:,} indices" if case["take"] is not None else ""
    yield f"input            {shape} {case['dtype']}, {how}"
    if case["name_expression"]:
        yield f"name expression  {case['name_expression']}"
        yield f"compile time     {case['compile_seconds']:.3f} s (CuPy caches kernels on disk)"
    verdict = "bit for bit equal to" if case["ok"] else f"WRONG: {case['mismatch']}, which is"
    yield f"result           {verdict} {case['backend']}'s"
    if case["speedup"] is None:
        yield f"{case['backend']} did the work for cuperm, so nothing was timed."
    else:
        yield from _run_times(case)
    if explain:
        yield f"\n{case['explanation']}"


def _run_times(case: Result) -> Iterator[str]:
    yield f"cuperm           {case['microseconds']:,.1f} us a call"
    yield f"{case['backend']:16} {case['reference_microseconds']:,.1f} us a call"
    yield f"speed-up         {case['speedup']:.2f}x"
    if "share" in case:
        yield (
            f"bandwidth        {case['gigabytes_per_second']:,.1f} GB/s read and written, "
            f"{case['share']:.2f} of a plain copy's speed"
        )
    else:
        yield "At this size the time is all call overhead. For bandwidth, try --shape 16384,4096."


def check_lines(cases: list[Result]) -> Iterator[str]:
    for case in cases:
        if not case["ok"]:
            yield f"WRONG    {case['name']}: {case['mismatch']}"
            yield f"         to repeat it: {case['repeat']}"
        elif "skipped" in case:
            yield f"skipped  {case['name']}: {case['skipped']}"
    ran = [case for case in cases if "skipped" not in case]
    yield f"{sum(case['ok'] for case in ran)} of {len(ran)} cases are right, bit for bit."


def bench_lines(cases: list[Result]) -> Iterator[str]:
    ran = (case for case in cases if "skipped" not in case)
    for group, members in groupby(ran, lambda case: case["group"]):
        listed = list(members)
        width = max(24, *(len(case["name"]) for case in listed))
        heading = f"{'time, us':>10} {'GB/s':>6} {'share':>6} {'extra B':>12}  best peer"
        yield f"\n{group:{width + 2}} {heading if 'share' in listed[0] else ''}".rstrip()
        for case in listed:
            warning = "" if case["ok"] else "  WRONG RESULT"
            yield f"  {case['name']:{width}} {_figures(case)}{warning}"
        if group in ("random-axes", "sweep", "sweep-wide", "sweep-scatter"):
            for kind in dict.fromkeys(map(_kind, listed)):
                yield f"  {kind}: {_summary([case for case in listed if _kind(case) == kind])}"
        elif "share" in listed[0]:
            yield f"  {_summary(listed)}"
        elif group in ("accelerate", "accelerate-compiled"):
            yield from _choices(listed)
    for case in cases:
        if "skipped" in case:
            yield f"skipped  {case['group']}, {case['name']}: {case['skipped']}"


def _kind(case: Result) -> str:
    name: str = case["name"]
    return name.partition(" ")[0] + "-grad" * name.endswith("-grad")


def _summary(cases: list[Result]) -> str:
    worst = min(cases, key=lambda case: case["share"])
    means = {
        peer: geometric_mean(case["peers"][peer] for case in cases)
        for peer in cases[0]["peers"]
        if all(peer in case["peers"] for case in cases)
    }
    peers = "".join(f", {peer} {mean:.3f}" for peer, mean in means.items())
    ours = geometric_mean(case["share"] for case in cases)
    return f"worst {worst['share']:.3f} ({worst['name']}); geometric mean {ours:.3f}{peers}"


def _choices(cases: list[Result]) -> Iterator[str]:
    """The rule may not look at the width of a 16-bit sum, so those are counted apart."""
    for title, wanted in ("calls", False), ("16-bit sums", True):
        own = [case for case in cases if case["is_16_bit_sum"] == wanted]
        taken = [_slowdown(case) for case in own if case["is_taken"]]
        savers = [
            case["is_taken"]
            for case in own
            if case["peer_microseconds"]["torch"] - case["microseconds"] >= SAVING
        ]
        yield (
            f"  {len(own)} {title}: {len(taken)} taken, of which {sum(s > SLOWER for s in taken)} "
            f"are over {SLOWER - 1:.0%} slower (at worst {max(taken, default=0):.2f} of torch's "
            f"time); {sum(savers)} of the {len(savers)} that would save {SAVING} us are taken"
        )


def _slowdown(case: Result) -> float:
    """In a loop of such calls, which goes at the pace of the GPU or of the host."""
    theirs = max(case["peer_microseconds"]["torch"], case["peer_host_microseconds"]["torch"])
    return float(max(case["microseconds"], case["host_microseconds"]) / theirs)


def _speedup(case: Result) -> str:
    theirs, ours = case["peer_microseconds"]["torch"] / 1e3, case["microseconds"] / 1e3
    text = f"{case['speedup']:5.2f}x: {theirs:.1f} to {ours:.1f} ms"
    if profile := case["profile"]:
        forecast = profile["accelerate_saves_microseconds"] / 1e3
        text += f", where profile expects to save {forecast:.1f} ms"
    first = f"{case['first_step_seconds']:.1f} s {case['first_step_extra_seconds']:+.1f} s"
    return f"{text}; first step {first}; peak memory {case['peak_memory_ratio'] - 1:+.1%}"


def _figures(case: Result) -> str:
    if "kernels" in case:
        return f"{case['seconds']:8.3f} s, kernels compiled: {case['kernels']}"
    if "seconds" in case:
        return f"{case['seconds']:8.3f} s"
    if "speedup" in case:
        return _speedup(case)
    if "peer_microseconds" in case:
        ours = case["microseconds"]
        choice = {True: "taken   ", False: "declined", None: ""}[case.get("is_taken")]
        return f"{choice}{ours:10,.1f} us; " + "; ".join(
            f"{ours / theirs:.2f} of {peer} ({theirs:,.1f} us)"
            for peer, theirs in case["peer_microseconds"].items()
        )
    peers = case["peers"]
    best = f"{max(peers.values()):.3f} {max(peers, key=peers.get)}" if peers else "-"
    if first_calls := case.get("first_call_seconds"):
        best += "; first call " + ", ".join(f"{n} {s:.2f} s" for n, s in first_calls.items())
        best += f"; {case['learning_bytes'] / 1e9:.1f} GB to learn"
    if "kept_bytes" in case:
        best += f"; Indices keep {case['kept_bytes']:,} B"
    return (
        f"{case['microseconds']:10,.1f} {case['gigabytes_per_second']:6,.0f} {case['share']:6.3f} "
        f"{case['extra_bytes']:12,}  {best}"
    )
