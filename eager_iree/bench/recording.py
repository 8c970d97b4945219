"""Turns the ops that a script runs into cases."""

import collections
from collections.abc import Sequence
from typing import Any

import torch

from .. import ops
from ..compat import torch as internals
from ..lowering.call import flatten, substitute
from ..tools.run import run_script
from .cases import Case


def _describe(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    layout = "" if value.is_contiguous() else " strided"
    return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}{layout}".replace(", ", "x")


def _snapshot(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    if 0 in value.stride():
        return value.detach()
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype).copy_(value.detach())


class _Recorder(internals.DispatchMode):
    """Keeps the arguments of the first call of each op on each set of shapes."""

    def __init__(self) -> None:
        super().__init__()
        self.cases: dict[str, Case] = {}
        self.calls: collections.Counter[str] = collections.Counter()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, base = kwargs or {}, internals.base_name(op)
        tensors = [x for x in flatten((args, kwargs)) if isinstance(x, torch.Tensor)]
        computes = not (op.is_view or base in ops.VIEWS | ops.RANDOM or "empty" in base or op.namespace != "aten")
        if computes and tensors and torch.Tag.inplace_view not in op.tags and base != "_local_scalar_dense":
            name = f"{base} {', '.join(map(_describe, tensors))}"
            self.calls[name] += 1
            if name not in self.cases:
                saved = substitute((tuple(args), kwargs), _snapshot)
                self.cases[name] = Case(name, "op", lambda a, k: op(*a, **k), lambda: substitute(saved, _snapshot))
        return op(*args, **kwargs)


def record_script(path: str, arguments: Sequence[str]) -> tuple[list[Case], dict[str, int], int]:
    """Runs a script in plain PyTorch. Gives its cases, most called first, their counts, and its exit status."""
    with _Recorder() as recorder:
        status = run_script(path, list(arguments))
    return [recorder.cases[name] for name, _ in recorder.calls.most_common()], dict(recorder.calls), status
