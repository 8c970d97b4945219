"""The backend of `torch.compile(model, backend="eager_iree")`."""

import copy
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from ...accelerator.indices import TYPE, devices, index_in_graph, is_ours
from ...accelerator.twins import Twins
from ...compat import torch as internals
from ...compat.tracing import aot_autograd, make_boxed_func, min_cut_rematerialization_partition
from ...config import settings
from ...counters import counters
from ...dispatch.reading import to_host
from ...dispatch.wrapper import DeviceTensor
from ...errors import CompileError, FallbackWarning
from .compiled import CompiledGraph, check_pipeline
from .decompositions import decompositions
from .imported import ImportedGraph, is_random
from .repairs import value_of
from .targets import destination, iree_device


def _in_pytorch(module: fx.GraphModule, label: str, error: CompileError) -> Callable[..., Any]:
    warnings.warn(f"{label} runs in PyTorch, not on IREE: {error}", FallbackWarning, stacklevel=2)
    reason = str(error).splitlines()[0]

    def run(*inputs: Any) -> Any:
        counters.fallbacks[label] += 1
        counters.fallback_reasons[label] = reason
        return module(*inputs)

    return run


def _copy_to_import(graph: fx.GraphModule) -> fx.GraphModule:
    """torch-mlir knows no device but the CPU. Random numbers are drawn outside the module, and keep their device."""
    twin = fx.GraphModule(graph, copy.deepcopy(graph.graph))
    for node in twin.graph.nodes:
        if node.target is torch.ops.prims.device_put.default:
            node.target, node.args, node.kwargs = torch.ops.aten.clone.default, node.args[:1], {}
        elif getattr(node.kwargs.get("device"), "type", None) == TYPE and not is_random(node.target):
            node.update_kwarg("device", torch.device("cpu"))
    with internals.unobserved():
        for node in twin.graph.find_nodes(op="get_attr"):
            if is_ours(constant := getattr(twin, node.target, None)):
                setattr(twin, node.target, constant.cpu())  # type: ignore[union-attr]
    return twin


def _on_device(compiled: CompiledGraph, graph: fx.GraphModule, index: int) -> Callable[..., Any]:
    """For a graph with tensors on an `iree` device. Each result goes where the trace had it."""
    traced = [value_of(x) if isinstance(x, fx.Node) else x for x in graph.graph.output_node().args[0]]  # type: ignore[union-attr]

    def run(*inputs: Any) -> list[Any]:
        twins = Twins(compiled.graph.label, index)
        results = compiled(twins.enter(inputs), True)
        stays = [is_ours(like) or not isinstance(x, DeviceTensor) for x, like in zip(results, traced)]
        return [twins.leave(x) if stay else to_host(x) for x, stay in zip(results, stays)]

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
    index = index_in_graph(module)
    where = destination(
        iree_device(chosen["device"] if index is None else devices[index].backend).backend, None, chosen["iree_flags"]
    )

    def compiler(direction: str) -> Callable[..., Any]:
        def compile_graph(graph: fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
            label = f"torch.compile's {direction} graph"
            try:
                imported = ImportedGraph(_copy_to_import(graph), label)
                compiled = CompiledGraph(imported, where, chosen["pipeline"])
            except CompileError as error:
                if settings().strict:
                    raise
                return make_boxed_func(_in_pytorch(graph, label, error))
            if index is not None:
                return make_boxed_func(_on_device(compiled, graph, index))
            return make_boxed_func(lambda *xs: compiled(xs, any(isinstance(x, DeviceTensor) for x in xs)))

        return compile_graph

    return aot_autograd(
        fw_compiler=compiler("forward"),
        bw_compiler=compiler("backward"),
        decompositions=decompositions(),
        partition_fn=min_cut_rematerialization_partition,
    )(module, example_inputs)
