"""Warm speed of every rule at a model-like size, contiguous and strided, beside eager PyTorch, with results checked."""

import argparse
import copy
import itertools
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import rule_cases
import torch
from rule_cases import Call
from torch.utils._pytree import tree_leaves, tree_map_only

import eager_iree
from eager_iree.bench import report
from eager_iree.bench.cli import positive
from eager_iree.bench.measure import TOLERANCE, machine, on_device, relative_error
from eager_iree.bench.outputs import Outputs
from eager_iree.bench.results import Row
from eager_iree.bench.timing import Contender, race

FLOOR = 0.6
_ROUND_SECONDS = 0.003
_BATCH = 24
# Results that PyTorch leaves undefined, fills as its path happens to, or may take from any of several equal values.
_COMPARED = {"_embedding_bag": 1, "_embedding_bag_forward_only": 1, "mkldnn_rnn_layer": 3, "log_sigmoid_forward": 1}
_COMPARED |= {"_ctc_loss": 1, "sort": 1, "mode": 1, "topk": 1, "kthvalue": 1, "median": 1, "nanmedian": 1}


Rows = Callable[[str], Iterator[tuple[str, str, Call]]]


def rows(pattern: str) -> Iterator[tuple[str, str, Call]]:
    """The name, group and call of each row whose forward op matches. Of all rows, it then says what they leave out."""
    timed = set()
    for case in rule_cases.cases():
        for name, call in rule_cases.calls(case) if re.search(pattern, case.name) else ():
            timed.add(call.op)
            yield name, "contiguous", call
            if (other := rule_cases.strided(call)) is not None:
                yield f"{name}, strided", "strided", other
    if not pattern:
        print(*(f"no row for {names}: {reason}" for names, reason in rule_cases.UNTIMED.items()), sep="\n")
        print(f"other rules without a row: {', '.join(rule_cases.unreached(timed)) or 'none'}")


def _outcome(call: Call) -> Any:
    torch.manual_seed(0)
    result = call.run()
    if isinstance(result, tuple):
        result = result[: _COMPARED.get(call.op.overloadpacket.__name__)]
    return call.args[0] if result is None else torch.tensor(result) if isinstance(result, bool) else result


class Trial:
    """One row's operands, for each side."""

    def __init__(self, name: str, group: str, call: Call, backend: Any) -> None:
        self.name, self.group = name, group
        moved = {id(x): on_device(x, backend) for x in tree_leaves(call[1:]) if torch.is_tensor(x)}
        if call.op.overloadpacket.__name__.startswith("_foreach_addc") and torch.is_tensor(call.args[-1]):
            moved[id(call.args[-1])] = call.args[-1]  # PyTorch wants these factors on the host, for any device.
        self.theirs = Call(call.op, *copy.deepcopy(call[1:]))
        self.ours = Call(call.op, *tree_map_only(torch.Tensor, lambda x: moved[id(x)], call[1:]))
        self.result: Any = None
        self.fallback = ""

    def start(self) -> None:
        """Makes the first call without waiting for it, so that the kernels of several rows compile together."""
        try:
            self.result = _outcome(self.ours)
        except eager_iree.UnsupportedOpError as refusal:
            self.fallback = str(refusal).splitlines()[0]

    def check(self) -> Row:
        found = (
            {"fallback": self.fallback}
            if self.fallback
            else {"error": relative_error(self.result, _outcome(self.theirs))}
        )
        return {"name": self.name, "group": self.group} | found

    def time(self, rounds: int) -> Row:
        def to_the_end() -> None:
            self.ours.run()
            eager_iree.synchronize()

        sides = {"torch": Contender(self.theirs.run), "iree": Contender(to_the_end)}
        return {side: timing._asdict() for side, timing in race(sides, rounds, _ROUND_SECONDS).items()}


def measure(trials: Sequence[Trial], rounds: int) -> list[Row]:
    for trial in trials:
        trial.start()
    checked = [trial.check() for trial in trials]
    return [row | trial.time(rounds) if rounds and not trial.fallback else row for trial, row in zip(trials, checked)]


def _main(description: str, rows: Rows, floor: float) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("match", nargs="?", default="", help="a regular expression for the names of forward ops")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=positive, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--compile-only", action="store_true", help="fill the kernel cache and check results")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    try:
        re.compile(args.match)
    except re.error as error:
        parser.error(f"{args.match!r} is not a regular expression: {error}")
    outputs = Outputs(None if args.compile_only else args.json, None)
    torch.set_num_threads(args.threads)
    backend = eager_iree.EagerModeIREELinalgOnTensorsBackend(args.device)
    with torch.no_grad(), eager_iree.options(strict=True, fuse=False):
        trials, found = (Trial(*row, backend) for row in rows(args.match)), list[Row]()
        while batch := list(itertools.islice(trials, _BATCH)):
            found += measure(batch, 0 if args.compile_only else args.rounds)
    if not found:
        parser.error(f"no op matches {args.match!r}")
    if not args.compile_only:
        outputs.save(machine(args.device), found)
        print(report.table(machine(args.device), found))
        slow = sorted((report.speed_up(row), row["name"]) for row in found if "iree" in row)
        slow = [(ratio, name) for ratio, name in slow if ratio < floor]
        print(f"{len(slow)} rows under {floor}", *(f"  {ratio:.2f} {name}" for ratio, name in slow), sep="\n")
    failures = [f"{row['name']} fell back" for row in found if "fallback" in row]
    failures += [f"{row['name']} differs by {row['error']:.1e}" for row in found if row.get("error", 0) > TOLERANCE]
    if failures:
        sys.exit("\n".join(failures))


def run(description: str, rows: Rows, floor: float) -> None:
    try:
        _main(description, rows, floor)
    except eager_iree.EagerIREEError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    run(__doc__, rows, FLOOR)
