"""What `profile` has found, as data and as text for 80 columns."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from cuperm._files import printable
from cuperm._ops.epilogue import dtype_name

WIDTH = 79
SHOWN_ROWS = 30
WORTHWHILE = 0.02  # of the GPU's time. A smaller saving is lost in the noise between steps.
WAITING = 0.1  # of the whole time. A GPU that is idle for longer is said to wait for the host.
ADVISED_SAVING = 20  # microseconds a call. Below it, a call of cuperm costs what it saves.

Shapes = tuple[tuple[Any, Any], ...]  # the dtype and the shape of the first few tensors

_ADVICE = {
    "cuperm.copy": "cuperm.copy(source, out=target) replaces a copy that changes the layout.",
    "cuperm.fuse": "cuperm.fuse runs a padding and the moves around it in one pass.",
    "cuperm.Indices": "cuperm.Indices keeps the sort of indices that several calls use. Pass it to "
    "cuperm.scatter or cuperm.take.",
}


@dataclass(slots=True)
class Row:
    """The calls of one operator from one line. Times are in microseconds."""

    file: str
    line: int
    is_backward: bool
    operator: str
    calls: int = 0
    shapes: Shapes = ()  # of the slowest call, or without times of the first
    slowest: float = 0.0
    time: float = 0.0
    copy_time: float = 0.0
    saving: float = 0.0  # by `accelerate`
    is_taken: bool = False
    advice: str | None = None

    def count(self, shapes: Shapes) -> None:
        self.calls, self.shapes = self.calls + 1, self.shapes or shapes

    def add_time(self, took: float, copy_time: float, shapes: Shapes, advice: str | None) -> None:
        self.time += took
        self.copy_time += min(took, copy_time)
        if took > self.slowest:
            self.slowest, self.shapes = took, shapes
            # Nobody can edit a line of autograd's, but the forward line can keep its sort.
            can_edit = not self.is_backward or advice == "cuperm.Indices"
            self.advice = advice if can_edit and took - copy_time >= ADVISED_SAVING else None

    def add_taken(self, saving: float) -> None:
        self.is_taken = True
        self.saving += saving


class Report:
    """The lines that only move data, worst first. `str` gives them as a table with a conclusion."""

    def __init__(self) -> None:
        self._rows: dict[tuple[Any, ...], Row] = {}
        self.is_accelerated = False
        self._gpu_time = self._busy_time = self._whole_time = 0.0
        self.failure: str | None = None  # why times are missing

    def row(self, *key: Any) -> Row:
        return self._rows.get(key) or self._rows.setdefault(key, Row(*key))

    def add_window(self, gpu_time: float, busy_time: float, host_time: float) -> None:
        self._gpu_time += gpu_time
        self._busy_time += busy_time
        self._whole_time += max(busy_time, host_time)

    @property
    def rows(self) -> list[dict[str, Any]]:
        """One dict for each source line and operator, worst first."""
        called = (row for row in self._rows.values() if row.calls)
        ranked = sorted(called, key=lambda row: (row.time - row.copy_time, row.calls), reverse=True)
        return [self._as_dict(row) for row in ranked]

    @property
    def summary(self) -> dict[str, Any]:
        """The totals. All are None if no kernel ran on a GPU."""
        rows, whole = self._rows.values(), self._whole_time or 1.0
        figures = {
            "gpu_microseconds": self._gpu_time,
            "moves_microseconds": sum(row.time for row in rows),
            "accelerate_saves_microseconds": sum(map(self._saving, rows)),
            "gpu_idle_share": 1 - self._busy_time / whole,
            "gpu_waited_for_host": 1 - self._busy_time / whole > WAITING,
        }
        return figures if self._gpu_time else dict.fromkeys(figures)

    def _saving(self, row: Row) -> float:
        return 0.0 if self.is_accelerated else max(0.0, row.saving)

    def _as_dict(self, row: Row) -> dict[str, Any]:
        times = {
            "gpu_microseconds": row.time,
            "share": row.time and row.copy_time / row.time,
            "copy_saves_microseconds": row.time - row.copy_time,
            "accelerate_saves_microseconds": self._saving(row),
            "remedy": "accelerate" if row.is_taken else row.advice or "none",
        }
        return {
            "file": row.file,
            "line": row.line,
            "operator": row.operator,
            "backward": row.is_backward,
            "shapes": [list(shape) for _, shape in row.shapes],
            "dtypes": [dtype_name(dtype) for dtype, _ in row.shapes],
            "calls": row.calls,
            **(times if row.time else dict.fromkeys(times)),
        }

    def __str__(self) -> str:
        rows, summary = self.rows, self.summary
        shown = rows[:SHOWN_ROWS]
        paragraphs = [*self._conclusion(rows, summary)]
        if len(rows) > len(shown):
            more = len(rows) - len(shown)
            paragraphs.insert(0, f"{more:,} more rows are in report.rows, and in the JSON file.")
        table = ["\n".join(_table(shown, bool(self._gpu_time)))] if rows else []
        return "\n\n".join(table + [textwrap.fill(each, WIDTH) for each in paragraphs])

    __repr__ = __str__

    def _conclusion(self, rows: list[dict[str, Any]], summary: dict[str, Any]) -> Iterator[str]:
        if self.failure:
            yield f"Some or all of the GPU's times are missing: {self.failure}."
        if not rows:
            yield "No operator that only moves data was called on the thread that was watched."
        if not (total := self._gpu_time):
            yield "No kernel was recorded on an NVIDIA GPU, so there are no times and no forecast."
            return
        advised = [row for row in rows if row["remedy"] in _ADVICE]
        yield from (_ADVICE[name] for name in dict.fromkeys(row["remedy"] for row in advised))
        moved, saved = summary["moves_microseconds"], summary["accelerate_saves_microseconds"]
        text = f"GPU time: {_time(total)}, of which {moved / total:.0%} only moves data. "
        if summary["gpu_waited_for_host"]:
            text += f"The GPU waited for the host for about {summary['gpu_idle_share']:.0%} of the "
            yield text + "time, and while it waits, faster kernels gain nothing."
        else:
            yield text + "The GPU did not wait for the host."
        by_hand = sum(row["copy_saves_microseconds"] for row in advised)
        if self.is_accelerated:
            yield "accelerate was on, so these times include what it saves."
        elif saved >= WORTHWHILE * total:
            text = f"accelerate should save {_time(saved)}, or {saved / total:.0%} of the GPU time."
            caution = " It adds host time, so the program may gain less, or get slower."
            yield text + caution * summary["gpu_waited_for_host"]
        else:
            who = "accelerate" if by_hand >= WORTHWHILE * total else "cuperm"
            share = f"{saved / total:.1%}"
            yield f"{who} would not help this program. It would save {share} of the GPU time."
        if by_hand >= WORTHWHILE * total:
            yield f"Writing the calls named above could save at most {_time(by_hand)}."


def _table(rows: list[dict[str, Any]], has_times: bool) -> Iterator[str]:
    def cells(name: str, calls: str, time: str, share: str, saving: str, remedy: str) -> str:
        times = f"{time:>10}{share:>6}{saving:>11}  {remedy}" if has_times else ""
        return f"{name:<27}{calls:>9}{times}".rstrip()

    yield cells("Operator", "Calls", "GPU time", "Share", "Copy saves", "Remedy")
    for row in rows:
        figures = ["-"] * 4
        if row["gpu_microseconds"]:
            took, saving = _time(row["gpu_microseconds"]), _time(row["copy_saves_microseconds"])
            figures = [took, f"{row['share']:.2f}", saving, row["remedy"]]
        calls = f"{row['calls']:,}" if row["calls"] < 10**6 else f"{row['calls']:.1e}"
        yield cells(row["operator"].removeprefix("aten::"), calls, *figures)
        start = "  backward of " if row["backward"] else "  at "
        where = printable(f"{row['file']}:{row['line']}".rpartition("site-packages/")[2])
        room = WIDTH - len(start)
        yield start + (where if len(where) <= room else f"...{where[3 - room :]}")
        shapes = (
            f"{d}{s}".replace(" ", "") for d, s in zip(row["dtypes"], row["shapes"], strict=True)
        )
        yield textwrap.fill(" ".join(shapes), WIDTH, initial_indent="  ", subsequent_indent="  ")


def _time(microseconds: float) -> str:
    for unit, size in ("s", 1e6), ("ms", 1e3):
        if microseconds >= size:
            value = microseconds / size
            return f"{value:.{(value < 10) + (value < 100)}f} {unit}"
    return f"{microseconds:.0f} us"
