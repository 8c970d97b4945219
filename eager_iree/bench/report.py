"""Benchmark results as a table, a chart and JSON.

A results file is `{"format": 1, "machine": {...}, "rows": [...]}`. A row has a `name` and a `group`, and
a `{"median", "low", "high"}` in seconds for each contender, or else the reason for a `fallback`.
"""

import json
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..errors import EagerIREEError
from .timing import Timing

FORMAT = 1
Row = dict[str, Any]


def save(path: Path, machine: dict[str, Any], rows: Sequence[Row]) -> None:
    path.write_text(json.dumps({"format": FORMAT, "machine": machine, "rows": rows}, indent=1) + "\n")


def load(path: Path) -> list[Row]:
    try:
        results = json.loads(path.read_text(encoding="utf-8-sig"))
        version, rows = results["format"], results["rows"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise EagerIREEError(f"{path} is not a benchmark results file: {error}") from None
    if version != FORMAT:
        raise EagerIREEError(f"{path} has format {version}, and this release reads format {FORMAT}")
    return rows


def speed_up(row: Row, contender: str = "iree", peer: str = "torch") -> float:
    return row[peer]["median"] / row[contender]["median"]


def mean_speed_up(rows: Sequence[Row], contender: str = "iree", peer: str = "torch") -> float:
    """The geometric mean."""
    return statistics.geometric_mean(speed_up(row, contender, peer) for row in rows)


def duration(seconds: float) -> str:
    unit, scale = ("µs", 1e6) if seconds < 1e-3 else ("ms", 1e3) if seconds < 1 else ("s", 1.0)
    return f"{seconds * scale:.3g} {unit}".replace("1e+03", "1000")


def with_spread(timing: dict[str, float]) -> str:
    return f"{duration(timing['median'])} ±{Timing(**timing).spread:.0%}"


def markdown(header: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    """A table that reads well in a terminal too."""
    widths = [max(len(line[i]) for line in [header, *lines]) for i in range(len(header))]
    rule = ["-" * widths[0]] + ["-" * (width - 1) + ":" for width in widths[1:]]
    padded = [[line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])] for line in [header, rule, *lines]]
    return "\n".join(f"| {' | '.join(line)} |" for line in padded)


_COLUMNS: list[tuple[str, str, Any]] = [
    ("Calls", "calls", lambda row: str(row["calls"])),
    ("PyTorch", "torch", lambda row: with_spread(row["torch"])),
    ("eager_iree", "iree", lambda row: with_spread(row["iree"])),
    ("Speed-up", "iree", lambda row: f"{speed_up(row):.2f}"),
    ("Inductor's", "inductor", lambda row: f"{speed_up(row, 'inductor'):.2f}"),
    ("First compile", "first_compile", lambda row: duration(row["first_compile"])),
    ("Disk hit", "disk_hit", lambda row: duration(row["disk_hit"])),
    ("Error", "error", lambda row: f"{row['error']:.0e}" if row["error"] else "0"),
]


def table(rows: Sequence[Row]) -> str:
    timed = [row for row in rows if "iree" in row]
    columns = [column for column in _COLUMNS if any(column[1] in row for row in timed)]
    lines = [[row["name"], *(show(row) if key in row else "" for _, key, show in columns)] for row in timed]
    text = markdown(["Op", *(title for title, _, _ in columns)], lines) + "\n"
    for group in dict.fromkeys(row["group"] for row in timed):
        members = [row for row in timed if row["group"] == group]
        text += f"\n{group}: mean speed-up {mean_speed_up(members):.2f}, lowest {min(map(speed_up, members)):.2f}"
    return text + "".join(f"\nnot timed: {row['name']}: {row['fallback']}" for row in rows if "fallback" in row)


def comparison(before: Sequence[Row], after: Sequence[Row]) -> str:
    """Compares speed-ups, which carry over between runs better than times do."""
    old, new = ({row["name"]: row for row in rows if "iree" in row} for rows in (before, after))
    lines = []
    for name in (name for name in new if name in old):
        times = [duration(side[name]["iree"]["median"]) for side in (old, new)]
        first, second = speed_up(old[name]), speed_up(new[name])
        lines.append([name, *times, f"{first:.2f}", f"{second:.2f}", f"{second / first - 1:+.0%}"])
    text = markdown(["Op", "Before", "After", "Speed-up before", "Speed-up after", "Change"], lines)
    return text + "".join(f"\nin one file only: {name}" for name in sorted(old.keys() ^ new.keys()))


def chart(path: Path, rows: Sequence[Row], series: dict[str, str], title: str) -> None:
    """Bars of each contender's speed-up. `series` maps contenders to their labels."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise EagerIREEError("charts need matplotlib: pip install matplotlib") from None
    rows = [row for row in rows if "torch" in row]
    series = {key: label for key, label in series.items() if any(key in row for row in rows)}
    figure = Figure(figsize=(8, 1.3 + len(rows) * (0.12 + 0.16 * len(series))), layout="constrained")
    axes, height = figure.subplots(), 0.8 / max(len(series), 1)
    for number, (key, label) in enumerate(series.items()):
        places, lengths = zip(*[(i + number * height, speed_up(row, key)) for i, row in enumerate(rows) if key in row])
        color = "#b0b7bf" if key == "inductor" else ("#7fb2e0", "#1f5fa8")[number % 2]
        axes.bar_label(axes.barh(places, lengths, height, label=label, color=color), fmt="%.2f", padding=2, fontsize=8)
    axes.set_yticks([i + 0.4 - height / 2 for i in range(len(rows))], [row["name"] for row in rows])
    axes.axvline(1, color="black", linewidth=0.8, zorder=0)
    axes.invert_yaxis()
    axes.margins(x=0.08, y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set(title=title, xlabel="speed-up over eager PyTorch (higher is better)")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)
