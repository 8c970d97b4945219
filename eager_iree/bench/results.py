"""The file in which a run's results are saved.

It is `{"format": 1, "machine": {...}, "rows": [...]}`. A row has a `name` and a `group`, and a
`{"median", "low", "high"}` in seconds for each contender, or else the reason for a `fallback`. The contender `iree`
is the first of the lowerings that were timed. If they were named, `lowerings` has each one's own fields, by its label.
"""

import json
import reprlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import EagerIREEError
from .timing import Timing

FORMAT = 1
Row = dict[str, Any]
Machine = dict[str, Any]


class Results(NamedTuple):
    machine: Machine
    rows: list[Row]


class _Kind(NamedTuple):
    name: str
    holds: Callable[[Any], bool]


_TEXT = _Kind("text", lambda value: type(value) is str)
_LIST = _Kind("a list", lambda value: type(value) is list)
_OBJECT = _Kind("an object", lambda value: type(value) is dict)
_COUNT = _Kind("a whole number", lambda value: type(value) is int and value >= 0)
_SHARE = _Kind("a number from 0 up", lambda value: type(value) in (int, float) and value >= 0)
# Bounded, so that no ratio of times overflows.
_SECONDS = _Kind("a time in seconds", lambda value: type(value) in (int, float) and 1e-15 <= value <= 1e15)

_CONTENDERS = ("torch", "iree", "fused", "repeated", "inductor", "onnxruntime", "openvino")
_MACHINE = {"processor": _TEXT, "threads": _COUNT, "device": _TEXT, "gpu": _TEXT, "versions": _OBJECT}
_ROW = dict.fromkeys(("name", "group", "fallback"), _TEXT) | dict.fromkeys(_CONTENDERS, _OBJECT)
_ROW |= {"calls": _COUNT, "error": _SHARE, "first_compile": _SECONDS, "disk_hit": _SECONDS, "lowerings": _OBJECT}
_PER_LOWERING = ("iree", "fallback", "error", "first_compile", "disk_hit")


def by_lowering(rows: Sequence[Row]) -> dict[str, list[Row]]:
    """The rows as they would be had each lowering been timed alone."""
    found: dict[str, list[Row]] = {}
    for row in rows:
        shared = {key: value for key, value in row.items() if key not in (*_PER_LOWERING, "lowerings")}
        for label, own in row.get("lowerings", {}).items():
            found.setdefault(label, []).append(shared | own)
    return found


def _check(value: Any, where: str, fields: dict[str, _Kind], needed: Sequence[str] = ()) -> None:
    if not _OBJECT.holds(value):
        raise ValueError(f"{where} is {reprlib.repr(value)}, not an object")
    for field, kind in fields.items():
        if field in needed and field not in value:
            raise ValueError(f'{where} has no "{field}"')
        if field in value and not kind.holds(value[field]):
            raise ValueError(f'"{field}" of {where} is {reprlib.repr(value[field])}, not {kind.name}')


def _check_row(row: Row, where: str) -> None:
    untimed = type(row) is dict and "fallback" in row and ("lowerings" in row or row.keys().isdisjoint(_CONTENDERS))
    _check(row, where, _ROW, ["name"] if untimed and "iree" not in row else ["name", "torch", "iree"])
    for key in filter(row.__contains__, _CONTENDERS):
        _check(row[key], f'"{key}" of {where}', dict.fromkeys(Timing._fields, _SECONDS), ["median"])


def _check_rows(rows: list[Row]) -> None:
    names = set()
    for number, row in enumerate(rows, 1):
        _check_row(row, f"row {number}")
        for label, own in row.get("lowerings", {}).items():
            _check(own, f"{label!r} of row {number}", {})
        for label, (alone,) in by_lowering([row]).items():
            _check_row(alone | {"lowerings": {}}, f"{label!r} of row {number}")
        if row["name"] in names:
            raise ValueError(f"two rows are named {row['name']!r}")
        names.add(row["name"])


def load(path: Path) -> Results:
    """Reads UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    try:
        content = json.loads(path.read_bytes())
        _check(content, "the file", {"format": _COUNT}, ["format"])
        if content["format"] != FORMAT:
            raise EagerIREEError(f"{path} has format {content['format']}, and this release reads format {FORMAT}")
        _check(content, "the file", {"machine": _OBJECT, "rows": _LIST}, ["rows"])
        _check(content.setdefault("machine", {}), "the machine", _MACHINE)
        _check_rows(content["rows"])
    except OSError as error:
        raise EagerIREEError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise EagerIREEError(f"{path} is not a benchmark results file: {error}") from None
    return Results(content["machine"], content["rows"])


def encode(machine: Machine, rows: Sequence[Row]) -> bytes:
    return json.dumps({"format": FORMAT, "machine": machine, "rows": rows}, indent=1).encode() + b"\n"
