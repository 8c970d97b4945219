"""Runs entries in PyTorch and on a device, and gives each a verdict.

| status     | meaning                                                                        |
|------------|--------------------------------------------------------------------------------|
| `iree`     | every case agrees with eager in strict mode, and kernels computed the results  |
| `view`     | likewise, but there is nothing to compute: views, metadata and blank tensors   |
| `noise`    | likewise, but the results are PyTorch's random numbers and nothing else        |
| `host`     | results came from the host, with neither a launch nor a counted fallback       |
| `fallback` | every case agrees, and some need PyTorch to compute                            |
| `plain`    | the op takes no tensor that can be wrapped, so it never reaches the dispatcher |
| `skipped`  | eager cannot run it on the CPU                                                 |
| `wrong`    | a case disagrees                                                               |
| `uncompiled` | on the upstream lowering, torch-mlir crashed on a module or IREE failed on it |
| `crash`    | the process died or hung                                                       |
"""

import collections
import functools
import re
import warnings

import torch
from torch.utils._pytree import tree_map, tree_map_only

import eager_iree
from eager_iree.counters import counters

from .cases import ENTRIES, cases_of, copied, tensors_in
from .compare import difference, snapshot

FORMS = ("strided", "inplace", "out", "errors", "channels_last")
_NEARBY_RUNS = 8


def _run(case, place, arguments=None):
    """The case's results and its arguments afterwards, or the error that it raises."""
    arguments = copied(case.arguments if arguments is None else arguments, place)
    torch.default_generator.manual_seed(0)
    try:
        return case.call(place, *arguments), tensors_in(arguments)
    except Exception as error:  # Compared with eager's.
        return error


def _is_placed(tensor):
    return isinstance(tensor, eager_iree.TorchMLIRTensor) or tensor.device.type == "iree"


def _widened(x):
    if isinstance(x, torch.dtype):
        return torch.complex128 if x.is_complex else torch.float64 if x.is_floating_point else x
    if not torch.is_tensor(x) or _widened(x.dtype) is x.dtype:
        return x
    return x.detach().to(_widened(x.dtype)).requires_grad_(x.requires_grad)


def _in_float64(case):
    outcome = _run(case, _widened, tree_map(_widened, case.arguments))
    return [] if isinstance(outcome, Exception) else snapshot(outcome)


def _nearby(case):
    """Pairs of snapshots, eager's and float64's, each for inputs that are moved by one rounding."""
    generator, pairs = torch.Generator().manual_seed(0), []

    def move(x):
        if not (x.is_floating_point() or x.is_complex()):
            return x
        noise = torch.empty(x.shape, dtype=torch.float64).uniform_(-1, 1, generator=generator)
        return (_widened(x) * (1 + noise * torch.finfo(x.dtype).eps)).to(x.dtype)

    for _ in range(_NEARBY_RUNS):
        moved = case._replace(arguments=copied(case.arguments, move))
        outcome, exact = _run(moved, lambda x: x), _in_float64(moved)
        if not isinstance(outcome, Exception) and len(narrow := snapshot(outcome)) == len(exact):
            pairs.append((narrow, exact))
    return pairs


def _describe(outcome):
    if not isinstance(outcome, Exception):
        return "no error"
    return f"{type(outcome).__name__}: {outcome}".splitlines()[0].replace("TorchMLIRTensor", "Tensor")


def _is_pure_noise(case):
    """Whether eager's results stay the same when the operands' values change."""

    def results(change):
        outcome = _run(case, lambda x: x, tree_map_only(torch.Tensor, change, case.arguments))
        return None if isinstance(outcome, Exception) else tensors_in(outcome[0])

    def changed(x):
        return (x.detach().flip(-1) if x.ndim else x.detach()).mul(0.25).add(0.125).to(x.dtype)

    first, second = results(lambda x: x.detach().clone()), results(changed)
    return None not in (first, second) and all(map(torch.equal, first, second))


def _costs(case, place):
    """What a call launches, draws and sends to the device, apart from the tensors that the sweep itself places."""

    def totals():
        eager_iree.synchronize()
        draws = sum(counters.random_draws.values())
        return collections.Counter(launches=counters.launches, sent=counters.bytes_to_device, draws=draws)

    own = collections.Counter()

    def place_apart(tensor):
        before, placed = totals(), place(tensor)
        own.update(totals() - before)
        return placed

    start = totals()
    with eager_iree.options(strict=True):
        outcome = _run(case, place_apart)
    return totals() - start - own, outcome


def _decomposed(column):
    if column != "upstream":
        return collections.Counter()
    from eager_iree.dispatch import upstream

    return upstream.decomposed.copy()


class Trial:
    """Making one launches all its cases. Reading results is left to `verdict`, so that compiles batch."""

    def __init__(self, name, column, limit, forms, device, values):
        self.entry, self.outcomes, self._values = ENTRIES[name], [], values
        self._column, self._late_errors, self.decomposed = column, [], {}
        self.reasons, self.reached, self.runs, self.draws = {}, False, False, False
        self._place = self._placer(device)
        for case in cases_of(self.entry, column, limit, forms):
            expected = _run(case, lambda tensor: tensor)
            valid = not isinstance(expected, Exception)
            self.runs |= valid and not case.label.startswith("error")
            if not (valid and case.label.startswith("error")):
                self.outcomes.append((case, self._launch(case, valid), expected))

    def _placer(self, device):
        return functools.partial(eager_iree.wrap, device=device)

    def _launch(self, case, valid):
        draws, taken_apart = sum(counters.random_draws.values()), _decomposed(self._column)
        with eager_iree.options(strict=True):
            actual = _run(case, self._place)
        if isinstance(actual, eager_iree.UnsupportedOpError) and not isinstance(actual, eager_iree.CompileError):
            if valid and "grown" not in case.label:  # Tiling can make values that only PyTorch takes.
                op, reason = re.match(r"(\S+) cannot run on IREE: (.*?)\. Outside", str(actual), re.DOTALL).groups()
                self.reasons[op] = reason
            with eager_iree.options(strict=False):
                actual = _run(case, self._place)
        self.reached |= valid and any(_is_placed(x) for x in tensors_in(actual))
        self.draws |= sum(counters.random_draws.values()) > draws
        self.decomposed |= dict(_decomposed(self._column) - taken_apart) if valid else {}
        return actual

    def _difference(self, case, actual, expected):
        if isinstance(actual, Exception) or isinstance(expected, Exception):
            ours, theirs = _describe(actual), _describe(expected)
            same = type(actual) is type(expected) if "misfit" in case.label or "grown" in case.label else ours == theirs
            return None if same else f"{ours}; but eager gives {theirs}"
        try:
            actual = snapshot(actual)
        except Exception as error:  # A deferred op failed.
            self._late_errors.append(error)
            return f"reading its results gives {_describe(error)}"
        exact, nearby = functools.cache(lambda: _in_float64(case)), functools.cache(lambda: _nearby(case))
        return difference(self.entry, actual, snapshot(expected), case.arguments[0], exact, self._values, nearby)

    def _worker(self, case):
        """The status that one valid case earns. It runs again, so that its own launches can be counted."""
        costs, outcome = _costs(case, self._place)
        if costs["launches"]:
            return "iree"
        results = [] if isinstance(outcome, Exception) else tensors_in(outcome[0])
        if not costs["sent"] or not any(_is_placed(x) and x.numel() for x in results):
            return "view"
        return "noise" if costs["draws"] and _is_pure_noise(case) else "host"

    def _compile_failure(self):
        """The step that failed and the start of its message, if a case met a `CompileError`."""
        for error in (*(actual for _, actual, _ in self.outcomes), *self._late_errors):
            if isinstance(error, eager_iree.CompileError):
                op, message = re.search(r"for (\S+) failed in [^:]*: (.*)", str(error)).groups()
                return f"{op}, in {error.stage}: {message.rpartition('error: ')[2]}"
        return None

    def verdict(self):
        """The status, and a note on it."""
        if not self.runs:
            return "skipped", _describe(self.outcomes[0][2]) if self.outcomes else "it has no samples"
        faults = [f"{case.label}: {text}" for case, *rest in self.outcomes if (text := self._difference(case, *rest))]
        if self._column == "upstream" and (broken := self._compile_failure()):
            return "uncompiled", broken
        if faults:
            return "wrong", " | ".join(fault[:300] for fault in faults[:2]) + f" ({len(faults)}/{len(self.outcomes)})"
        if self.reasons:
            return "fallback", "; ".join(f"{op}: {reason}" for op, reason in list(self.reasons.items())[:2])
        if not self.reached:
            return "plain", ""
        valid = [case for case, actual, _ in self.outcomes if not isinstance(actual, Exception)]
        found = {self._worker(case): case.label for case in valid if "grown" not in case.label}
        if "host" in found:
            return "host", f"{found['host']}: its results came from the host, and no kernel ran"
        if "iree" in found and self.decomposed:
            return "iree", f"decomposed: {', '.join(list(self.decomposed)[-3:])}"
        if "iree" in found:
            return "iree", "draws from PyTorch's generator" if self.draws else ""
        return "noise" if "noise" in found else "view", ""


def device_for(column, device):
    if column != "upstream":
        return device
    return eager_iree.EagerModeIREELinalgOnTensorsBackend(device, lowering="upstream")


def judge(names, column, limit, forms=FORMS, device=None, values=True, trial=Trial):
    """Each entry's status and note. Without `values`, only errors, dtypes, shapes and strides are compared."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trials = {name: trial(name, column, limit, forms, device, values) for name in names}
        verdicts = {name: trial.verdict() for name, trial in trials.items()}
    # A deferred op's error may surface in the entry after it.
    for name, (status, note) in verdicts.items():
        if len(names) > 1 and (status == "uncompiled" or (status == "wrong" and "Compile" in note)):
            verdicts |= judge([name], column, limit, forms, device, values, trial)
    return verdicts
