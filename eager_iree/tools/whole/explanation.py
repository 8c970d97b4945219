"""`explain`."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from ...backends.iree import IreeDevice
from ...core.target import Target, cpu_target, override
from ...dispatch.wrapper import device_of
from ...errors import CompileError
from .capture import Arguments, capture, weights_of
from .imported import ImportedGraph

_STAGES = ("raw", "torch", "linalg", "tosa", "stablehlo", "bufferized", "flow", "executable")


class _Stages(Mapping[str, str]):
    """Each is lowered when it is first read, so one that fails does not hide the others."""

    def __init__(self, graph: ImportedGraph, legal: list[str], target: Target) -> None:
        self._graph, self._legal, self._target = graph, legal, target
        self._texts: dict[str, str] = {}

    def __getitem__(self, stage: str) -> str:
        if stage not in _STAGES:
            raise KeyError(stage)
        if stage not in self._texts:
            self._texts[stage] = self._graph.run_job("show_stage", "linalg", stage, self._legal, self._target)
        return self._texts[stage]

    def __contains__(self, stage: object) -> bool:
        return stage in _STAGES

    def __iter__(self) -> Iterator[str]:
        return iter(_STAGES)

    def __len__(self) -> int:
        return len(_STAGES)

    def __repr__(self) -> str:
        return f"<IR of {self._graph.label} at stages {', '.join(_STAGES)}>"


class Explanation:
    """`stages` maps each stage's name to its IR, or raises `CompileError`. It prints as all of them."""

    def __init__(self, stages: Mapping[str, str]) -> None:
        self.stages = stages

    def __repr__(self) -> str:
        return f"Explanation({self.stages!r})"

    def __str__(self) -> str:
        parts = []
        for stage in self.stages:
            try:
                text = self.stages[stage]
            except CompileError as error:
                text = "\n".join(f"// {line}" for line in str(error).splitlines())
            parts.append(f"// ----- {stage} -----\n{text.rstrip()}\n")
        return "\n".join(parts)


def _op_name(op: Any) -> str:
    """As in torch-mlir: ``aten.addmm``, or ``aten.add.Tensor`` for an overload that has a name."""
    name = str(op).replace("::", ".").removeprefix("torch.").removeprefix("ops.").removesuffix(".default")
    name = name if "." in name else f"aten.{name}"
    found: Any = torch.ops
    for part in name.split("."):
        found = getattr(found, part, None)
    if not callable(found):
        raise ValueError(f"backend_legal_ops names {op!r}, which is not an op; one is 'aten.addmm'")
    return name


def explain(
    fn_or_module: Callable[..., Any], /, *args: Any, backend_legal_ops: Iterable[Any] = (), **kwargs: Any
) -> Explanation:
    """Traces one call, runs nothing, and shows its graph at each stage of its lowering.

    The stages are ``raw`` (as imported), ``torch`` (the backend contract), ``linalg``, ``tosa``, ``stablehlo`` and
    ``bufferized``; then IREE's ``flow`` (its dispatches) and ``executable`` (their code), for the device of a wrapped
    argument or weight, or else the CPU. Weights are arguments, and large constants are elided. The ops in
    `backend_legal_ops`, such as ``"aten.addmm"``, are not decomposed in the first two.
    """
    if not callable(fn_or_module):
        raise TypeError(f"explain takes a module or a function, not {type(fn_or_module).__name__}")
    legal = [_op_name(op) for op in ([backend_legal_ops] if isinstance(backend_legal_ops, str) else backend_legal_ops)]
    arguments = Arguments.of((args, kwargs))
    graph = capture(fn_or_module, arguments, legal=legal).graph
    devices = map(device_of, (*arguments.tensors, *weights_of(fn_or_module).values()))
    target = next((x.target for x in devices if isinstance(x, IreeDevice)), cpu_target(override("cpu") or "host"))
    legal += [name for name in graph.op_names if name.rpartition(".")[0] in legal]
    return Explanation(_Stages(graph, legal, target))
