"""The backend of `torch.compile(model, backend="eager_iree")`."""

import copy
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from ...compat.tracing import aot_autograd, make_boxed_func, min_cut_rematerialization_partition
from ...config import settings
from ...counters import counters
from ...dispatch.wrapper import DeviceTensor
from ...errors import CompileError, FallbackWarning
from .compiled import CompiledGraph, check_pipeline
from .decompositions import decompositions
from .imported import ImportedGraph
from .targets import destination, iree_device


def _in_pytorch(module: fx.GraphModule, label: str, error: CompileError) -> Callable[..., Any]:
    warnings.warn(f"{label} runs in PyTorch, not on IREE: {error}", FallbackWarning, stacklevel=2)
    reason = str(error).splitlines()[0]

    def run(*inputs: Any) -> Any:
        counters.fallbacks[label] += 1
        counters.fallback_reasons[label] = reason
        return module(*inputs)

    return run


def backend(module: fx.GraphModule, example_inputs: Sequence[Any], options: dict[str, Any] | None = None) -> Any:
    """Compiles each forward and backward graph whole. `options` may hold `device`, `pipeline` and `iree_flags`.

    A graph that does not compile is a fallback: counted, or an error in strict mode.
    """
    chosen: dict[str, Any] = {"device": None, "pipeline": "linalg", "iree_flags": None} | (options or {})
    if len(chosen) > 3:
        raise ValueError(
            f"the options of the eager_iree backend are 'device', 'pipeline' and 'iree_flags', not {options}"
        )
    check_pipeline(str(chosen["pipeline"]))
    where = destination(iree_device(chosen["device"]).backend, None, chosen["iree_flags"])

    def compiler(direction: str) -> Callable[..., Any]:
        def compile_graph(graph: fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
            label = f"torch.compile's {direction} graph"
            try:
                imported = ImportedGraph(fx.GraphModule(graph, copy.deepcopy(graph.graph)), label)
                compiled = CompiledGraph(imported, where, chosen["pipeline"])
            except CompileError as error:
                if settings().strict:
                    raise
                return make_boxed_func(_in_pytorch(graph, label, error))
            return make_boxed_func(lambda *xs: compiled(xs, any(isinstance(x, DeviceTensor) for x in xs)))

        return compile_graph

    return aot_autograd(
        fw_compiler=compiler("forward"),
        bw_compiler=compiler("backward"),
        decompositions=decompositions(),
        partition_fn=min_cut_rematerialization_partition,
    )(module, example_inputs)
