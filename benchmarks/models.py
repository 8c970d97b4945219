"""Warm speed of whole models beside eager PyTorch, in one process and in turns, with results checked."""

import argparse
import functools
import gc
import importlib.util
import sys
from pathlib import Path

import torch
from contenders import MODES, prepare
from engines import ENGINES
from workloads import MOST_ROUNDS, WORKLOADS, Step, Workload

from eager_iree.bench import report
from eager_iree.bench.cli import positive
from eager_iree.bench.measure import TOLERANCE, machine, relative_error
from eager_iree.bench.outputs import Outputs
from eager_iree.bench.results import Row
from eager_iree.bench.timing import Contender, Timing, race
from eager_iree.errors import EagerIREEError

_OURS = ("iree", "fused")
# Each contender's times, and the results that are checked.
Raced = tuple[dict[str, Timing], dict[str, list[torch.Tensor]]]


def _race_steps(runs: dict[str, Step], rounds: int) -> Raced:
    # The second result of a training step shows the first one's gradients and update too.
    results = {mode: [run(), run()] for mode, run in runs.items()}
    gc.collect()
    return race({mode: Contender(run) for mode, run in runs.items()}, rounds, 0.15), results


def _race_prompts(runs: dict[str, Step], rounds: int) -> Raced:
    """One call a round, so that all contenders see the same lengths. Every call's tokens are checked."""
    runs = runs | {"repeated": functools.partial(runs["iree"], again=True)}
    results: dict[str, list[torch.Tensor]] = {mode: [] for mode in runs}

    def generate(mode: str) -> None:
        results[mode].append(runs[mode]())

    gc.collect()
    return race({mode: Contender(functools.partial(generate, mode)) for mode in runs}, rounds, 0), results


def _error_in_bfloat16(twin: Workload, results: dict[str, list[torch.Tensor]]) -> tuple[float, float]:
    """Our error against float32, and the most that passes: twice eager's own, or one rounding."""
    run = prepare(twin, "torch")
    exact = [run(scores=True)] if twin.group == "generation" else [run(), run()]
    errors = {mode: relative_error(results[mode], exact) for mode in ("torch", *_OURS)}
    return max(errors[mode] for mode in _OURS), max(2 * errors["torch"], torch.finfo(torch.bfloat16).eps / 2)


def measure(key: str, modes: list[str], device: str, rounds: int) -> Row:
    workload, tolerance = WORKLOADS[key], TOLERANCE
    runs = {mode: prepare(workload, mode, device) for mode in modes}
    generates = workload.group == "generation"
    timings, results = (_race_prompts if generates else _race_steps)(runs, rounds)
    if workload.twin:
        # In bfloat16, two tokens are often within a rounding of each other, and the texts then part.
        results = {mode: [runs[mode](scores=True)] for mode in ("torch", *_OURS)} if generates else results
        error, tolerance = _error_in_bfloat16(WORKLOADS[workload.twin], results)
    elif generates:
        error = 0.0 if all(all(map(torch.equal, results[mode], results["torch"])) for mode in _OURS) else float("inf")
    else:
        error = max(relative_error(results[mode], results["torch"]) for mode in modes if mode in (*_OURS, *ENGINES))
    row = {"name": workload.name, "group": workload.group, "error": error, "tolerance": tolerance}
    return row | {mode: timing._asdict() for mode, timing in timings.items()}


def table(rows: list[Row]) -> str:
    modes = [mode for mode in MODES if mode != "torch" and any(mode in row for row in rows)]

    def cell(row: Row, mode: str) -> str:
        return f"{report.speed_up(row, mode):.2f} ({report.with_spread(row[mode])})" if mode in row else "not run"

    lines = [[row["name"], report.with_spread(row["torch"]), *(cell(row, mode) for mode in modes)] for row in rows]
    return report.markdown(["Model", "PyTorch", *(MODES[mode] for mode in modes)], lines)


def _chosen(names: list[str]) -> list[str]:
    return [key for key, workload in WORKLOADS.items() if not names or key in names or workload.group in names]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    groups = dict.fromkeys(workload.group for workload in WORKLOADS.values())
    choices = f"any of {', '.join(WORKLOADS)}, or a group: {', '.join(groups)}; all by default"
    parser.add_argument("models", nargs="*", metavar="MODEL", help=choices)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=positive, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=positive, default=9)
    parser.add_argument("--inductor", nargs="*", metavar="MODEL", help="time torch.compile too, on all or on these")
    parser.add_argument("--engines", action="store_true", help="time ONNX Runtime and OpenVINO too, on the encoders")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--chart", type=Path, help="with --engines, it shows the models that they ran")
    args = parser.parse_args()
    if unknown := {*args.models, *(args.inductor or ())} - {*WORKLOADS, *groups}:
        parser.error(f"unknown models: {', '.join(unknown)}")
    if args.rounds > MOST_ROUNDS and any(WORKLOADS[key].group == "generation" for key in _chosen(args.models)):
        parser.error(f"generation runs out of new lengths after {MOST_ROUNDS} rounds")
    if args.engines and not all(map(importlib.util.find_spec, ("onnxscript", *ENGINES))):
        parser.error('--engines needs their packages: pip install ".[engines]"')
    outputs = Outputs(args.json, args.chart)
    torch.set_num_threads(args.threads)
    measured_on, rows = machine(args.device), []
    for key in _chosen(args.models):
        compiled = args.inductor is not None and key in _chosen(args.inductor)
        engines = ENGINES if args.engines and WORKLOADS[key].network else ()
        rows.append(measure(key, ["torch", *_OURS, *["inductor"] * compiled, *engines], args.device, args.rounds))
        outputs.save(measured_on, rows)
    print(table(rows), report.printable(f"On {report.hardware(measured_on)}"), sep="\n\n")
    for mode in _OURS:
        print(f"\n{MODES[mode]}\n{report.summary(rows, mode)}")
    charted = [row for row in rows if ENGINES.keys() & row] or rows
    outputs.draw(charted, {mode: MODES[mode] for mode in list(MODES)[1:]}, f"Models on {report.hardware(measured_on)}")
    if wrong := [f"{row['name']} ({row['error']:.1e})" for row in rows if row["error"] > row["tolerance"]]:
        sys.exit(f"results differ from PyTorch's: {', '.join(wrong)}")


if __name__ == "__main__":
    try:
        main()
    except EagerIREEError as error:
        sys.exit(f"error: {error}")
