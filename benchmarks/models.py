"""Warm speed of whole models beside eager PyTorch, in one process and in turns, with results checked."""

import argparse
import gc
import sys
from pathlib import Path

import torch
from contenders import MODES, prepare
from workloads import WORKLOADS

from eager_iree.bench import report
from eager_iree.bench.measure import TOLERANCE, machine, relative_error
from eager_iree.bench.timing import Contender, race


def measure(key: str, modes: list[str], device: str, rounds: int) -> report.Row:
    workload = WORKLOADS[key]
    runs = {mode: prepare(workload, mode, device) for mode in modes}
    # The second result of a training step shows the first one's gradients and update too.
    results = {mode: [run(), run()] for mode, run in runs.items()}
    error = max(relative_error(results[mode], results["torch"]) for mode in ("iree", "fused"))
    gc.collect()
    timings = race({mode: Contender(run) for mode, run in runs.items()}, rounds, 0.15)
    row = {"name": workload.name, "group": workload.group, "error": error}
    return row | {mode: timing._asdict() for mode, timing in timings.items()}


def table(rows: list[report.Row]) -> str:
    modes = [mode for mode in MODES if mode != "torch" and any(mode in row for row in rows)]

    def cell(row: report.Row, mode: str) -> str:
        return f"{report.speed_up(row, mode):.2f} ({report.with_spread(row[mode])})" if mode in row else "not run"

    lines = [[row["name"], report.with_spread(row["torch"]), *(cell(row, mode) for mode in modes)] for row in rows]
    return report.markdown(["Model", "PyTorch", *(MODES[mode] for mode in modes)], lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"any of {', '.join(WORKLOADS)}; all by default")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--inductor", nargs="*", metavar="MODEL", help="time torch.compile too, on all or on these")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--chart", type=Path)
    args = parser.parse_args()
    if unknown := set(args.models) - set(WORKLOADS):
        parser.error(f"unknown models: {', '.join(unknown)}")
    torch.set_num_threads(args.threads)
    rows = []
    for key in args.models or WORKLOADS:
        compiled = args.inductor is not None and key in (args.inductor or WORKLOADS)
        rows.append(measure(key, list(MODES)[: 3 + compiled], args.device, args.rounds))
        if args.json:
            report.save(args.json, machine(args.device), rows)
    print(table(rows))
    if args.chart:
        report.chart(args.chart, rows, {mode: MODES[mode] for mode in list(MODES)[1:]}, "Models, warm")
    if wrong := [f"{row['name']} ({row['error']:.1e})" for row in rows if row["error"] > TOLERANCE]:
        sys.exit(f"results differ from PyTorch's: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
