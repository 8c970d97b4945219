"""The `bench` command."""

import argparse
import os
import sys
from pathlib import Path

import torch

from .. import config
from ..backends.drivers import open_driver
from ..errors import EagerIREEError
from . import report, results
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
        measure(STANDARD[0], device, 1, True, False)  # Starts a compile worker, so that no case pays for that.
    rows = []
    for number, case in enumerate(cases, 1):
        if sys.stderr.isatty():
            print(f"\r\033[K{number}/{len(cases)} {case.name}", end="\r", file=sys.stderr)
        rows.append(measure(case, device, options.rounds, not options.warm_only, options.inductor))
        rows[-1] |= {"calls": calls[case.name]} if calls else {}
    measured_on = machine(device)
    print(report.table(measured_on, rows))
    outputs.save(measured_on, rows)
    outputs.draw(rows, {"iree": "eager_iree", "inductor": "Inductor"}, f"Ops on {report.hardware(measured_on)}")
    wrong = [row["name"] for row in rows if row.get("error", 0) > TOLERANCE]
    if wrong:
        raise EagerIREEError(f"results differ from PyTorch's by more than {TOLERANCE:g}: {', '.join(wrong)}")
    return 0


def main(argv: list[str]) -> int:
    try:
        return _run(_parser().parse_args(argv))
    except EagerIREEError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
