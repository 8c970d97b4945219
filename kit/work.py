"""Ops and models that run on any torch device: how they are checked against the CPU, and timed."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from eager_iree.bench.cases import STANDARD, Case
from eager_iree.bench.timing import Contender, race
from eager_iree.compat.torch import tree_flatten

from .models import MODELS, MODES

_LARGE_OPS = [
    Case("mm 4096x4096x4096", "matmul", torch.mm, lambda: (torch.randn(4096, 4096), torch.randn(4096, 4096))),
    Case("mm 64x65536x64", "matmul", torch.mm, lambda: (torch.randn(64, 1 << 16), torch.randn(1 << 16, 64))),
    Case("cumsum 1M", "op", lambda x: x.cumsum(0), lambda: (torch.rand(1 << 20),)),
    Case("sort 1M", "op", lambda x: x.sort().values, lambda: (torch.randn(1 << 20),)),
]


class Work(NamedTuple):
    """`start(device)` gives the function to call. A model's step is waited for; an op's calls follow each other."""

    start: Callable[[torch.device], Callable[[], object]]
    is_model: bool
    is_small: bool
    fuse: bool = False

    def on(self, device: torch.device) -> Callable[[], object]:
        torch.default_generator.manual_seed(0)
        return self.start(device)


def _op(case: Case, device: torch.device) -> Callable[[], object]:
    return functools.partial(case.run, *[x.to(device) for x in case.make()])


def _model(name: str, mode: str, large: bool, device: torch.device) -> Callable[[], object]:
    return MODES[mode](MODELS[name](large), device)


def _models(large: bool) -> dict[str, Work]:
    return {
        f"{'large' if large else 'small'} {name} {mode}{', fused' * fuse}": Work(
            functools.partial(_model, name, mode, large), True, not large, fuse
        )
        for name in MODELS
        for mode in MODES
        for fuse in (False, True)
    }


_OPS = {
    case.name: Work(functools.partial(_op, case), False, case.group == "tiny")
    for case in (*STANDARD, *_LARGE_OPS)
    if not case.gradients
}
SMALL_MODELS = _models(large=False)
# The smallest come first, since the time may run out.
TIMED = {name: work for name, work in _OPS.items() if work.is_small}
TIMED |= {name: work for name, work in SMALL_MODELS.items() if "mlp" in name} | _models(large=True) | _OPS


def first_results(call: Callable[[], object]) -> list[torch.Tensor]:
    """The values of two calls, each as one vector. The second shows what the first has changed."""

    def values() -> torch.Tensor:
        return torch.cat([x.cpu().flatten().double() for x in tree_flatten(call())[0]])

    return [values(), values()]


def relative_error(work: Work, results: list[torch.Tensor]) -> float:
    expected = first_results(work.on(torch.device("cpu")))
    return torch.stack([(a - b).norm() / b.norm().clamp(min=1e-30) for a, b in zip(results, expected)]).max().item()


def time_of(work: Work, call: Callable[[], object], finish: Callable[[], object]) -> dict[str, Any]:
    contender = Contender((lambda: (call(), finish())) if work.is_model else call, finish)
    timing = race({"": contender}, rounds=5, seconds=0.02)[""]
    return {"seconds": timing.median, "spread": timing.spread}
