"""Holds saved results against the project's targets, each a ratio to a peer from the same run."""

import argparse
import json
import operator
import sys
from collections.abc import Iterator
from pathlib import Path

from eager_iree.bench.report import Row, load, markdown, mean_speed_up, speed_up

# What is measured, its value, and its bound.
Target = tuple[str, float, str, float]

_HOLDS = {"≥": operator.ge, "≤": operator.le}


def _group(rows: list[Row], *groups: str) -> list[Row]:
    return [row for row in rows if row["group"] in groups]


def op_targets(rows: list[Row]) -> Iterator[Target]:
    named = {row["name"]: row for row in rows}
    yield "8-element add: time over PyTorch's", 1 / speed_up(named["add 8"]), "≤", 8
    yield "A view: time over PyTorch's", 1 / speed_up(named["view"]), "≤", 8
    yield "Million-element add: time over PyTorch's", 1 / speed_up(named["add 1M"]), "≤", 2
    products, every = _group(rows, "matmul", "convolution"), _group(rows, "matmul", "convolution", "op")
    yield "Matmul and convolution: mean speed-up", mean_speed_up(products), "≥", 0.95
    yield f"All {len(every)} ops: mean speed-up", mean_speed_up(every), "≥", 1
    yield f"All {len(every)} ops: lowest speed-up", min(map(speed_up, every)), "≥", 0.5
    chains = _group(rows, "chain")
    yield "Fused chains: mean speed-up", mean_speed_up(chains), "≥", 2.5
    if not all("inductor" in row for row in chains):
        sys.exit("ops.json has no times for Inductor: save it with --inductor")
    yield "Fused chains: mean speed-up over Inductor", mean_speed_up(chains, peer="inductor"), "≥", 0.9


def model_targets(rows: list[Row]) -> Iterator[Target]:
    yield "Models, op by op: mean speed-up", mean_speed_up(rows), "≥", 0.8
    yield "Models, fused: mean speed-up", mean_speed_up(rows, "fused"), "≥", 1.1
    yield "Encoders and vision models, fused: mean speed-up", mean_speed_up(_group(rows, "encoder"), "fused"), "≥", 1
    yield "Models, fused: lowest speed-up", min(speed_up(row, "fused") for row in rows), "≥", 0.8


def process_targets(results: dict) -> Iterator[Target]:
    first, runs = results["first_results"], results["footprints"]
    for mode, label in (("iree", "op by op"), ("fused", "fused")):
        cold, late = first[f"{mode} cold"] / first["inductor cold"], first[f"{mode} warm"] - first["torch warm"]
        yield f"MiniLM, empty cache, {label}: time over Inductor's", cold, "≤", 0.4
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="with ops.json, models.json and processes.json")
    directory = parser.parse_args().directory
    for name in ("ops.json", "models.json", "processes.json"):
        if not (directory / name).is_file():
            parser.error(f"{directory / name} is missing: docs/benchmarks.md has the command that saves it")
    targets = [
        *op_targets(load(directory / "ops.json")),
        *model_targets(load(directory / "models.json")),
        *process_targets(json.loads((directory / "processes.json").read_text())),
    ]
    lines = [
        [name, f"{sign} {bound:g}", f"{value:.2f}", "yes" if _HOLDS[sign](value, bound) else "**no**"]
        for name, value, sign, bound in targets
    ]
    print(markdown(["Measure", "Target", "Measured", "Met"], lines))
    sys.exit(any(line[-1] != "yes" for line in lines))


if __name__ == "__main__":
    main()
