"""Benchmark results as text."""

import statistics
import sys
from collections.abc import Sequence
from typing import Any

from .results import Machine, Results, Row, by_lowering
from .timing import Timing

_IN_ASCII = str.maketrans({"µ": "u", "±": "+-", "×": "x", "≥": ">=", "≤": "<="})


def printable(text: str) -> str:
    """The text in characters that standard output can encode."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    try:
        text.encode(encoding)
    except UnicodeEncodeError:
        return text.translate(_IN_ASCII).encode(encoding, "backslashreplace").decode(encoding)
    return text


def one_line(text: str) -> str:
    """Spells out the characters that would end a line or command a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def hardware(machine: Machine) -> str:
    threads = machine.get("threads")
    parts = [machine.get("processor", "an unknown processor"), threads and f"{threads} thread{'s' * (threads > 1)}"]
    parts += ["device" in machine and f"device {machine['device']}", machine.get("gpu")]
    return one_line(", ".join(filter(None, parts)))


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
    header, *lines = [[printable(one_line(cell)).replace("|", "\\|") for cell in line] for line in [header, *lines]]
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


def summary(rows: Sequence[Row], contender: str = "iree") -> str:
    """A line for each group, and one for all the rows that were timed."""
    timed = [row for row in rows if contender in row]
    groups: dict[str, list[Row]] = {}
    for row in timed:
        groups.setdefault(row["group"], []).append(row)
    if len(groups) > 1:
        groups[f"all {len(timed)} rows"] = timed
    return "\n".join(
        f"{name}: mean speed-up {mean_speed_up(members, contender):.2f}, "
        f"lowest {min(speed_up(row, contender) for row in members):.2f}"
        for name, members in groups.items()
    )


def table(machine: Machine, rows: Sequence[Row]) -> str:
    timed = [row for row in rows if "iree" in row]
    columns = [column for column in _COLUMNS if any(column[1] in row for row in timed)]
    lines = [[row["name"], *(show(row) if key in row else "" for _, key, show in columns)] for row in timed]
    text = markdown(["Op", *(title for title, _, _ in columns)], lines)
    untimed = [one_line(f"not timed: {row['name']}: {row['fallback']}") for row in rows if "fallback" in row]
    return printable("\n".join([text, "", f"On {hardware(machine)}", *summary(rows).splitlines(), *untimed]))


def side_by_side(machine: Machine, rows: Sequence[Row]) -> str:
    """Warm calls for PyTorch and each lowering, and then their compiles and errors."""
    lowerings = by_lowering(rows)
    shared = [column for column in _COLUMNS if column[1] in ("calls", "torch", "inductor")]
    warm, apart = ([c for c in _COLUMNS if c not in shared and (c[1] == "iree") == kind] for kind in (True, False))
    columns = [(title, rows, key, show) for title, key, show in shared]
    for title, key, show, label in [(*c, label) for label in lowerings for c in warm] + [
        (*c, label) for c in apart for label in lowerings
    ]:
        columns.append((label if title == "eager_iree" else f"{title}, {label}", lowerings[label], key, show))
    columns = [column for column in columns if any(column[2] in row for row in column[1])]
    lines = [
        [row["name"], *(show(own[i]) if key in own[i] else "" for _, own, key, show in columns)]
        for i, row in enumerate(rows)
        if "torch" in row
    ]
    notes = [f"On {hardware(machine)}"]
    for label, own in lowerings.items():
        notes += [f"{label}, {line}" for line in summary(own).splitlines()]
        notes += [f"{label}, not timed: {row['name']}: {row['fallback']}" for row in own if "fallback" in row]
    return printable(
        "\n".join([markdown(["Op", *(column[0] for column in columns)], lines), "", *map(one_line, notes)])
    )


def _paired(before: Results, after: Results) -> tuple[list[Row], list[Row]]:
    """Lowerings of one label are compared with each other. A file that names none holds the tuned lowering's rows."""
    old, new = (by_lowering(side.rows) or {"tuned": side.rows} for side in (before, after))
    labels = [label for label in new if label in old]
    if len(labels) < 2:
        return (old[labels[0]], new[labels[0]]) if labels else (before.rows, after.rows)
    first, second = (
        [row | {"name": f"{row['name']} ({label})"} for label in labels for row in side[label]] for side in (old, new)
    )
    return first, second


def comparison(before: Results, after: Results) -> str:
    """Compares speed-ups, which carry over between runs better than times do."""
    sides = _paired(before, after)
    old, new = ({row["name"]: row for row in side if "iree" in row} for side in sides)
    common = [name for name in new if name in old]
    lines = []
    for name in common:
        times = [duration(side[name]["iree"]["median"]) for side in (old, new)]
        first, second = speed_up(old[name]), speed_up(new[name])
        lines.append([name, *times, f"{first:.2f}", f"{second:.2f}", f"{second / first - 1:+.0%}"])
    text = markdown(["Op", "Before", "After", "Speed-up before", "Speed-up after", "Change"], lines)
    notes = [f"Before: {hardware(before.machine)}", f"After: {hardware(after.machine)}"]
    if common:
        first, second = (mean_speed_up([side[name] for name in common]) for side in (old, new))
        notes.append(f"rows in both files: mean speed-up {first:.2f} before, {second:.2f} after")
    names = {row["name"] for side in sides for row in side}
    notes += [f"not timed in both files: {one_line(name)}" for name in sorted(names.difference(common))]
    return printable("\n".join([text, "", *notes]))
