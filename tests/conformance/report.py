"""Turns the sweep's records into a summary, and into the page docs/ops.md."""

import collections

from .expected import reason_for

UNFINISHED = ("new", "running", "alone")
_STATUSES = {"iree": "IREE"} | {status: status for status in ("view", "noise", "fallback", "uncompiled", "plain")}
_STATUSES |= {status: f"**{status}**" for status in ("host", "wrong", "crash")} | {"skipped": "skipped"}

_INTRODUCTION = """\
# Op coverage

Each entry of PyTorch's OpInfo database is run on plain tensors and on wrapped ones, and the values, dtypes,
shapes, strides and errors are compared. This page is written by:

    python -m tests.conformance --results sweep.jsonl --columns float32,upstream
    python -m tests.conformance --results sweep.jsonl --columns all --samples 2 --forms "" --page docs/ops.md

`--help` lists the options: a device, a name filter, a sample limit, parallel workers. The results file lets a
stopped run go on. A fallback that is not in `tests/conformance/expected.py` fails the sweep, and so does a listed
one that runs on IREE.

## Totals

{summary}

| Status | Meaning |
|-|-|
| IREE | Every case tried agrees with eager in strict mode, and kernels computed the results. |
| view | Every case agrees in strict mode, and there is nothing to compute: views, metadata and blank tensors. |
| noise | Every case agrees in strict mode, and the results are PyTorch's random numbers and nothing else. |
| fallback | Every case agrees, and PyTorch computes at least one op in one of them. Strict mode raises instead. |
| uncompiled | On the upstream lowering, torch-mlir crashed on a module or IREE failed on it: a counted fallback. |
| plain | The op takes no tensor to wrap, and has no `out=`. It returns a plain tensor, as it always does. |
| host | Results came from the host, with neither a launch nor a counted fallback. |
| wrong | A case is further from the float64 result than the tolerance plus four times eager's own error. |
| skipped | Eager PyTorch cannot run the entry on the CPU. |

*In strict mode* is the share of IREE, view and noise. *Of those with tensors* leaves plain and skipped entries out of
the whole. Entries that compute with random numbers take them from PyTorch's generator on the host, as the notes
say.

## The upstream lowering

The column `upstream` is float32 on the [upstream lowering](lowerings.md), so it is a scorecard of the installed
torch-mlir and IREE. Only a crash of the process fails the sweep there. An entry counts against it if any one case does,
and many cases are corners: empty operands, negative padding, dilated windows.

{causes}

## What was tried

{settings}

Samples are spread evenly over an entry's first 200. The other forms take the largest of them: `strided` has
non-contiguous operands, `inplace` is the in-place variant, and `out` resizes empty `out=` tensors, which is also
how factories such as `arange` reach the device. `errors` are up to 24 of the entry's invalid calls, in the float32
column; the error's type and first line must be eager's. `channels_last` moves dimension 1 to the end in memory,
also in the sample with the most dimensions. Gradients are first order, in float32.

Errors and layouts at other sizes have a sweep of their own, which compiles nothing:

    python -m tests.conformance --metadata --columns float32,gradients

It runs on a NumPy backend, compares no values, and plans every call as it would a large one. It adds two forms:
`grown` tiles the operands of samples and of invalid calls, and `misfits` changes one operand's length or dtype.

Values must be within the default tolerance of `torch.testing.assert_close`. Failing that, they are compared with
eager in float64, and may be off by that tolerance plus four times eager's own error. On an ill-conditioned sample that
error is a matter of luck. So the last resort is its largest over eight runs with inputs moved by one rounding, each
against float64 on the same inputs. A run that changes half of a result's digits has met a discontinuity, and is
left out, unless all eight errors differ, as those of rounding do.

Uninitialised results are compared by metadata. Among equal elements, `sort`, `topk`, `kthvalue` and `mode` may name
another than eager does.
The gradients of `ormqr` and `prod` may have other strides: PyTorch uses other formulas for any tensor subclass.

## Entries

{entries}
"""


def _table(header, rows):
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [header, ["-"] * len(header), *rows])


def _by(key, records):
    groups = collections.defaultdict(list)
    for record in records:
        if record["status"] not in UNFINISHED:
            groups[record[key]].append(record)
    return groups


def summary(records):
    rows = []
    for column, found in _by("column", records).items():
        counts = collections.Counter(record["status"] for record in found)
        strict = counts["iree"] + counts["view"] + counts["noise"]
        shares = (f"{strict / max(len(found) - left, 1):.1%}" for left in (0, counts["plain"] + counts["skipped"]))
        rows.append([column, len(found), *shares, *(counts[s] for s in _STATUSES)])
    return _table(
        [
            "Column",
            "Entries",
            "In strict mode",
            "Of those with tensors",
            *(name.strip("*") for name in _STATUSES.values()),
        ],
        rows,
    )


def _note(record):
    listed = record["status"] == "fallback" and reason_for(record["name"], record["column"])
    note = " ".join(record["note"].split())[:160].replace("|", "/")
    return listed or (f"upstream: {note}" if note and record["column"] == "upstream" else note)


def _causes(records):
    def names(wanted):
        return sorted(record["name"] for record in records if wanted(record))

    def listed(record):
        return reason_for(record["name"], "float32") is not None

    rows = {
        "Right, with an op decomposed for want of a lowering": names(lambda r: r["note"].startswith("decomposed")),
        "No lowering, and no tuned rule either": names(lambda r: r["status"] == "fallback" and listed(r)),
        "No lowering": names(lambda r: r["status"] == "fallback" and not listed(r)),
        "Compile failure": names(lambda r: r["status"] == "uncompiled"),
        "Wrong value": names(lambda r: r["status"] == "wrong"),
        "Crash of the process": names(lambda r: r["status"] == "crash"),
    }
    cells = [[cause, len(found), ", ".join(f"`{name}`" for name in found)] for cause, found in rows.items()]
    return _table(["Cause", "Entries", "Names"], cells)


def _forms(column, record):
    forms = record["forms"].split(",")
    return ",".join(form for form in forms if column != "gradients" or form in ("grown", "channels_last"))


def page(records):
    columns = _by("column", records)
    settings = dict.fromkeys(
        (column, r["device"] or "default", r["samples"] or "all", _forms(column, r))
        for column, found in columns.items()
        for r in found
    )
    rows = []
    for name, found in sorted(_by("name", records).items()):
        statuses = {record["column"]: _STATUSES[record["status"]] for record in found}
        notes = dict.fromkeys(filter(None, map(_note, found)))
        rows.append([f"`{name}`", *(statuses.get(column, "") for column in columns), "; ".join(notes)])
    return _INTRODUCTION.format(
        summary=summary(records),
        causes=_causes(columns.get("upstream", [])),
        settings=_table(["Column", "Device", "Sample limit", "Other forms"], settings),
        entries=_table(["Entry", *columns, "Note"], rows),
    )
