"""Runs entries in PyTorch and on a device, and gives each a verdict.

| status     | meaning                                                                        |
|------------|--------------------------------------------------------------------------------|
| `iree`     | every case agrees with eager in strict mode                                    |
| `fallback` | every case agrees, and some need PyTorch to compute                            |
| `plain`    | the op takes no tensor that can be wrapped, so it never reaches the dispatcher |
| `skipped`  | eager cannot run it on the CPU                                                 |
| `wrong`    | a case disagrees                                                               |
| `crash`    | the process died or hung                                                       |
"""

import functools
import re
import warnings

import torch
from torch.utils._pytree import tree_map

import eager_iree
from eager_iree.counters import counters

from .cases import ENTRIES, cases_of, copied, tensors_in
from .compare import difference, snapshot

FORMS = ("strided", "inplace", "out", "errors")


def _run(case, place, arguments=None):
    """The case's results and its arguments afterwards, or the error that it raises."""
    arguments = copied(case.arguments if arguments is None else arguments, place)
    torch.default_generator.manual_seed(0)
    try:
        return case.call(place, *arguments), tensors_in(arguments)
    except Exception as error:  # Compared with eager's.
        return error


def _in_float64(case):
    def widen(x):
        if isinstance(x, torch.dtype):
            return torch.float64 if x.is_floating_point else x
        return (
            x.detach().double().requires_grad_(x.requires_grad) if torch.is_tensor(x) and x.is_floating_point() else x
        )

    outcome = _run(case, widen, tree_map(widen, case.arguments))
    return [] if isinstance(outcome, Exception) else snapshot(outcome)


def _describe(outcome):
    if not isinstance(outcome, Exception):
        return "no error"
    return f"{type(outcome).__name__}: {outcome}".splitlines()[0].replace("TorchMLIRTensor", "Tensor")


class Trial:
    """Making one launches all its cases. Reading results is left to `verdict`, so that compiles batch."""

    def __init__(self, name, column, limit, forms, device):
        self.entry, self.outcomes = ENTRIES[name], []
        self.reasons, self.reached, self.runs, self.draws = {}, False, False, False
        self._place = functools.partial(eager_iree.wrap, device=device)
        for case in cases_of(self.entry, column, limit, forms):
            expected = _run(case, lambda tensor: tensor)
            valid = not isinstance(expected, Exception)
            self.runs |= valid and not case.label.startswith("error")
            if not (valid and case.label.startswith("error")):
                self.outcomes.append((case, self._launch(case, valid), expected))

    def _launch(self, case, valid):
        draws = sum(counters.random_draws.values())
        with eager_iree.options(strict=True):
            actual = _run(case, self._place)
        if isinstance(actual, eager_iree.UnsupportedOpError) and not isinstance(actual, eager_iree.CompileError):
            if valid:
                op, reason = re.match(r"(\S+) cannot run on IREE: (.*?)\. Outside", str(actual), re.DOTALL).groups()
                self.reasons[op] = reason
            with eager_iree.options(strict=False):
                actual = _run(case, self._place)
        self.reached |= valid and any(isinstance(x, eager_iree.TorchMLIRTensor) for x in tensors_in(actual))
        self.draws |= sum(counters.random_draws.values()) > draws
        return actual

    def _difference(self, case, actual, expected):
        if isinstance(actual, Exception) or isinstance(expected, Exception):
            ours, theirs = _describe(actual), _describe(expected)
            same = type(actual) is type(expected) if "misfit" in case.label else ours == theirs
            return None if same else f"{ours}; but eager gives {theirs}"
        try:
            actual = snapshot(actual)
        except Exception as error:  # A deferred op failed.
            return f"reading its results gives {_describe(error)}"
        exact = functools.cache(lambda: _in_float64(case))
        return difference(self.entry, actual, snapshot(expected), case.arguments[0], exact)

    def verdict(self):
        """The status, and a note on it."""
        if not self.runs:
            return "skipped", _describe(self.outcomes[0][2]) if self.outcomes else "it has no samples"
        faults = [f"{case.label}: {text}" for case, *rest in self.outcomes if (text := self._difference(case, *rest))]
        if faults:
            return "wrong", " | ".join(fault[:300] for fault in faults[:2]) + f" ({len(faults)}/{len(self.outcomes)})"
        if self.reasons:
            return "fallback", "; ".join(f"{op}: {reason}" for op, reason in list(self.reasons.items())[:2])
        if not self.reached:
            return "plain", ""
        return "iree", "draws from PyTorch's generator" if self.draws else ""


def judge(names, column, limit, forms=FORMS, device=None):
    """Each entry's status and note."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trials = {name: Trial(name, column, limit, forms, device) for name in names}
        verdicts = {name: trial.verdict() for name, trial in trials.items()}
    # A deferred op's error may surface in the entry after it.
    for name, (status, note) in verdicts.items():
        if len(names) > 1 and status == "wrong" and "Compile" in note:
            verdicts |= judge([name], column, limit, forms, device)
    return verdicts
