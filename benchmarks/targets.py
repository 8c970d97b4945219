"""Holds saved results against the project's targets, each a ratio to a peer from the same run."""

import argparse
import json
import operator
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path

from algebra_cases import GROUPS

from eager_iree.bench.cases import STANDARD
from eager_iree.bench.report import hardware, markdown, mean_speed_up, printable, speed_up
from eager_iree.bench.results import Row, load
from eager_iree.errors import EagerIREEError

# What is measured, its value, and its bound.
Target = tuple[str, float, str, float]

_FILES = ("ops.json", "rules.json", "algebra.json", "models.json", "processes.json")
_ENGINES = ("onnxruntime", "openvino")
_HOLDS = {"≥": operator.ge, "≤": operator.le}


def _group(rows: list[Row], *groups: str) -> list[Row]:
    return [row for row in rows if row["group"] in groups]


def _lowest(rows: list[Row], contender: str = "iree", peer: str = "torch") -> float:
    return min(speed_up(row, contender, peer) for row in rows)


def _require(rows: list[Row], names: list[str], contender: str, file: str, cure: str = "save a whole run") -> None:
    """A summary of some of the rows would pass for a summary of all."""
    timed = {row["name"] for row in rows if contender in row and "group" in row}
    if missing := [name for name in names if name not in timed]:
        raise EagerIREEError(f'{file} has no "{contender}" time for {"; ".join(missing)}: {cure}')


def op_targets(rows: list[Row]) -> Iterator[Target]:
    _require(rows, [case.name for case in STANDARD], "iree", "ops.json")
    chained = [case.name for case in STANDARD if case.group == "chain"]
    _require(rows, chained, "inductor", "ops.json", "save it with --inductor")
    named, tiny, chains = {row["name"]: row for row in rows}, _group(rows, "tiny"), _group(rows, "chain")
    costs = [1 / speed_up(row) for row in tiny]
    yield f"All {len(tiny)} tiny ops: median time over PyTorch's", statistics.median(costs), "≤", 2
    yield f"All {len(tiny)} tiny ops: highest time over PyTorch's", max(costs), "≤", 8
    yield "Million-element add: time over PyTorch's", 1 / speed_up(named["add 1M"]), "≤", 2
    yield "Matmul and convolution: mean speed-up", mean_speed_up(_group(rows, "matmul", "convolution")), "≥", 0.95
    yield f"All {len(rows)} rows of ops: mean speed-up", mean_speed_up(rows), "≥", 1
    yield f"All {len(rows)} rows of ops: lowest speed-up", _lowest(rows), "≥", 0.5
    yield "Fused chains: mean speed-up", mean_speed_up(chains), "≥", 2.5
    yield "Fused chains: mean speed-up over Inductor", mean_speed_up(chains, peer="inductor"), "≥", 0.9


def model_targets(rows: list[Row]) -> Iterator[Target]:
    from workloads import WORKLOADS  # It imports transformers, which takes seconds.

    _require(rows, [workload.name for workload in WORKLOADS.values()], "fused", "models.json")
    _require(rows, [w.name for w in WORKLOADS.values() if w.group == "generation"], "repeated", "models.json")
    every, small = f"All {len(rows)} models", _group(rows, "small")
    yield f"{every}, op by op: mean speed-up", mean_speed_up(rows), "≥", 0.8
    yield f"{every}, fused: mean speed-up", mean_speed_up(rows, "fused"), "≥", 1.1
    yield f"{every}, fused: lowest speed-up", _lowest(rows, "fused"), "≥", 0.8
    yield f"{every}, fused: lowest speed-up over op by op", _lowest(rows, "fused", "iree"), "≥", 1
    yield "Encoders and vision models, fused: mean speed-up", mean_speed_up(_group(rows, "encoder"), "fused"), "≥", 1
    yield "Programs of small ops, op by op: mean speed-up", mean_speed_up(small), "≥", 1
    yield "Programs of small ops, op by op: lowest speed-up", _lowest(small), "≥", 0.6
    yield "Programs of small ops, fused: mean speed-up", mean_speed_up(small, "fused"), "≥", 1.3
    for row in _group(rows, "generation"):
        yield f"{row['name']}, new lengths: speed-up", speed_up(row), "≥", 1.2
        yield f"{row['name']}: share of the time that new lengths add", 1 - speed_up(row, peer="repeated"), "≤", 0.1


def _best_over(rows: list[Row], *peers: str) -> list[float]:
    """The better of our two modes, over the fastest of these peers."""
    return [min(max(speed_up(row, ours, peer) for ours in ("iree", "fused")) for peer in peers) for row in rows]


def peer_targets(rows: list[Row]) -> Iterator[Target]:
    encoders, compiled, mean = _group(rows, "encoder"), _group(rows, "encoder", "training"), statistics.geometric_mean
    for engine in _ENGINES:
        _require(rows, [row["name"] for row in encoders], engine, "models.json", "save it with --engines")
    _require(rows, [row["name"] for row in compiled], "inductor", "models.json", "save it with --inductor")
    engines, generation = _best_over(encoders, *_ENGINES), _best_over(_group(rows, "generation"), "torch")
    yield "Encoders and vision models: mean speed-up over the faster engine", mean(engines), "≥", 0.9
    yield "Encoders and vision models: lowest speed-up over the faster engine", min(engines), "≥", 0.6
    yield "These and training steps: mean speed-up over Inductor", mean(_best_over(compiled, "inductor")), "≥", 1.15
    yield "Generation, new lengths: mean speed-up", mean(generation), "≥", 1.5
    yield "Generation, new lengths: lowest speed-up", min(generation), "≥", 1.15
    for row in _group(rows, "bfloat16"):
        yield f"{row['name']}: speed-up", _best_over([row], "torch")[0], "≥", 1


def rule_targets(rows: list[Row]) -> Iterator[Target]:
    timed = [row for row in rows if "iree" in row]
    yield f"All {len(timed)} rows of rules: mean speed-up", mean_speed_up(timed), "≥", 1.3
    yield f"All {len(timed)} rows of rules: lowest speed-up", _lowest(timed), "≥", 0.6
    yield "Rows of rules that were not timed", len(rows) - len(timed), "≤", 0


def algebra_targets(rows: list[Row]) -> Iterator[Target]:
    _require(rows, [name for table in GROUPS.values() for name in table], "iree", "algebra.json")
    every = f"All {len(rows)} rows of complex numbers, FFTs and solvers"
    yield f"{every}: mean speed-up", mean_speed_up(rows), "≥", 0.7
    yield f"{every}: lowest speed-up", _lowest(rows), "≥", 0.33


def process_targets(results: dict) -> Iterator[Target]:
    first, runs = results["first_results"], results["footprints"]
    for mode, label in (("iree", "op by op"), ("fused", "fused")):
        cold, late = first[f"{mode} cold"] / first["inductor cold"], first[f"{mode} warm"] - first["torch warm"]
        yield f"MiniLM, empty cache, {label}: time over Inductor's", cold, "≤", 0.3
        yield f"MiniLM, warm cache, {label}: seconds after PyTorch", late, "≤", 1

    def over_torch(name: str, field: str) -> float:
        return max(runs[name][mode][field] for mode in ("iree", "fused")) / runs[name]["torch"][field]

    for name in runs:
        if name.endswith(" x1"):
            yield f"{name[:-3]}: peak memory over PyTorch's", over_torch(name, "memory"), "≤", 1.5
    for name in runs:
        for field, label in (("warm", "time"), ("memory", "memory")) if name.endswith(" x10") else ():
            growth = over_torch(name, field) / over_torch(name[:-1], field)
            yield f"{name[:-4]}, ten times the work: growth of {label} over PyTorch's", growth, "≤", 1


def regression_targets(now: dict, before: dict) -> Iterator[Target]:
    for mode, label in (("iree", "op by op"), ("fused", "fused")):
        for state, cache in (("cold", "empty"), ("warm", "warm")):
            new, old = (side["first_results"][f"{mode} {state}"] for side in (now, before))
            yield f"MiniLM, {cache} cache, {label}: first result over the earlier run's", new / old, "≤", 1
        new, old = (side["footprints"]["minilm x1"][mode]["memory"] for side in (now, before))
        yield f"MiniLM, {label}: peak memory over the earlier run's", new / old, "≤", 1


def _processes(path: Path) -> dict:
    try:
        results = json.loads(path.read_bytes())
        list(process_targets(results))  # Reads every field that a target needs.
    except (OSError, ValueError, LookupError, TypeError, ArithmeticError, AttributeError) as error:
        raise EagerIREEError(f"{path} is not a whole run of processes.py: {error!r}") from None
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help=f"with {', '.join(_FILES)}")
    parser.add_argument("--before", type=Path, metavar="FILE", help="an earlier processes.json from this machine")
    args = parser.parse_args()
    for name in _FILES:
        if not (args.directory / name).is_file():
            parser.error(f"{args.directory / name} is missing: docs/benchmarks.md has the command that saves it")
    ops, models = load(args.directory / "ops.json"), load(args.directory / "models.json")
    processes = _processes(args.directory / "processes.json")
    targets = [*op_targets(ops.rows), *rule_targets(load(args.directory / "rules.json").rows)]
    targets += algebra_targets(load(args.directory / "algebra.json").rows)
    targets += [*model_targets(models.rows), *peer_targets(models.rows), *process_targets(processes)]
    if args.before:
        targets += regression_targets(processes, _processes(args.before))
    lines = [
        [name, f"{sign} {bound:g}", f"{value:.2f}", "yes" if _HOLDS[sign](value, bound) else "**no**"]
        for name, value, sign, bound in targets
    ]
    print(markdown(["Measure", "Target", "Measured", "Met"], lines))
    print(printable(f"\nOn {' and '.join(dict.fromkeys(hardware(run.machine) for run in (ops, models)))}"))
    sys.exit(any(line[-1] != "yes" for line in lines))


if __name__ == "__main__":
    try:
        main()
    except EagerIREEError as error:
        sys.exit(f"error: {error}")
