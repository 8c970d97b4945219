"""The `bench` command."""

import argparse
import os
import sys
from pathlib import Path

import torch

from .. import config
from ..backends.drivers import open_driver
from ..errors import EagerIREEError
from ..tools.arguments import add_iree_flag, as_given, with_flags_as_values
from . import lowerings, report, results
from .cases import STANDARD
from .measure import TOLERANCE, machine, measure
from .outputs import Outputs


def positive(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 1 << 31:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number below 2**31")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("eager-iree bench", description="Times ops on IREE beside eager PyTorch.")
    parser.add_argument("--device", help="cpu, vulkan or cuda")
    summary = "one or more of tuned, upstream, and backend classes as module:Class or file.py:Class"
    parser.add_argument("--lowering", "--backend", action="append", metavar="NAME ...", help=summary)
    add_iree_flag(parser)
    parser.add_argument("--threads", type=positive, help="for both sides; PyTorch's own choice by default")
    parser.add_argument("--only", metavar="TEXT", action="append", help="cases with TEXT in their name or group")
    parser.add_argument("--rounds", type=positive, default=9, help="timed turns per contender (default: 9)")
    parser.add_argument("--warm-only", action="store_true", help="leave out first compiles and disk hits")
    parser.add_argument("--inductor", action="store_true", help="time torch.compile too")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the results")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="save a chart (.png, .svg or .pdf)")
    parser.add_argument("--compare", type=Path, nargs=2, metavar=("BEFORE", "AFTER"), help="compare two saved runs")
    parser.add_argument("script", nargs="?", help="time the ops that this script runs, instead of the standard set")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's arguments")
    return parser


def _parse(argv: list[str]) -> argparse.Namespace:
    """The names after `--lowering` end at the first word that is none, so that a script may follow."""
    words, naming = with_flags_as_values(argv), False
    for i, word in enumerate(argv):
        if naming and lowerings.is_name(word):
            words[i] = f"--lowering={word}"
        else:
            naming = i > 0 and argv[i - 1] in ("--lowering", "--backend")
    options = _parser().parse_args(words)
    options.arguments = as_given(argv, options.arguments)
    return options


def _show(machine: results.Machine, rows: list[results.Row], outputs: Outputs, named: bool) -> None:
    print((report.side_by_side if named else report.table)(machine, rows))
    outputs.save(machine, rows)
    series = {"iree": "eager_iree"}
    if named:
        series = {f"ours {label}": label for label in rows[0]["lowerings"]}
        timed = ({f"ours {k}": own["iree"] for k, own in row["lowerings"].items() if "iree" in own} for row in rows)
        rows = [row | timings for row, timings in zip(rows, timed)]
    outputs.draw(rows, series | {"inductor": "Inductor"}, f"Ops on {report.hardware(machine)}")


def _run(options: argparse.Namespace) -> int:
    if options.compare:
        if options.json or options.chart or options.script:
            raise EagerIREEError("--compare measures nothing, so it takes no --json, --chart or script")
        print(report.comparison(*map(results.load, options.compare)))
        return 0
    if options.script and not os.path.exists(options.script):
        raise EagerIREEError(f"there is no file {options.script!r}")
    outputs = Outputs(options.json, options.chart, options.script)
    device, cases = options.device or config.default_device(), STANDARD
    open_driver(device)  # A device that is absent is reported before the script runs.
    makers = lowerings.makers(options.lowering or [config.default_lowering()], device, options.iree_flag)
    calls: dict[str, int] = {}
    if options.script:
        from .recording import record_script

        cases, calls, status = record_script(options.script, options.arguments)
        if status:
            return status
    cases = [case for case in cases if any(text in f"{case.name} {case.group}" for text in options.only or [""])]
    if not cases:
        raise EagerIREEError("there is no op to time")
    torch.set_num_threads(options.threads or torch.get_num_threads())
    if not options.warm_only:
        measure(STANDARD[0], device, makers, 1, True, False)  # Starts a compile worker, so that no case pays for that.
    rows = []
    for number, case in enumerate(cases, 1):
        if sys.stderr.isatty():
            print(f"\r\033[K{number}/{len(cases)} {case.name}", end="\r", file=sys.stderr)
        rows.append(measure(case, device, makers, options.rounds, not options.warm_only, options.inductor))
        rows[-1] |= {"calls": calls[case.name]} if calls else {}
    alone, named = results.by_lowering(rows), list(makers) != ["tuned"] or bool(options.lowering)
    if not named:
        rows = alone["tuned"]
    _show(machine(device) | ({"iree_flags": options.iree_flag} if options.iree_flag else {}), rows, outputs, named)
    for label, own in alone.items():
        if wrong := [row["name"] for row in own if row.get("error", 0) > TOLERANCE]:
            message = f"results differ from PyTorch's by more than {TOLERANCE:g}: {', '.join(wrong)}"
            if label != "upstream":  # There, a wrong result is a finding about torch-mlir or IREE.
                raise EagerIREEError(f"{label}: {message}" if named else message)
            print(report.printable(f"{label}: {message}"))
    return 0


def main(argv: list[str]) -> int:
    try:
        return _run(_parse(argv))
    except EagerIREEError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
