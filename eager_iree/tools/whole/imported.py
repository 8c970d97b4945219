"""A functional FX graph as torch-dialect text, with what the host must do around a call of it."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch_mlir import ir
from torch_mlir.extras.fx_importer import FxImporter

from ...accelerator.indices import is_ours
from ...accelerator.twins import twin_of
from ...backends.modules import blame
from ...compat.torch import Op
from ...compat.torch_mlir import new_context
from ...compiler.pool import pool
from ...compiler.worker import Failure
from ...core.source import AtenSource, Pipeline
from ...counters import counters
from ...errors import CompileError
from .repairs import repair, value_of
from .shapes import Sizes

aten = torch.ops.aten

# Statements about sizes, which `Sizes.hold` checks, and which torch-mlir cannot lower.
_ASSERTIONS = (aten._assert_tensor_metadata, aten._assert_scalar, aten._assert_async, aten.sym_constrain_range_for_size)
# Random ops that take only the shape of any tensor that they are given.
_DRAWS = (aten.rand, aten.randn, aten.randint, aten.randperm, aten.uniform, aten.normal_functional)
_DRAWS += (aten.rand_like, aten.randn_like, aten.randint_like, aten.bernoulli.p)  # type: ignore[assignment]
# These are tagged as random for the sake of an option that decomposition has already dealt with.
_MAY_DRAW = ("attention", "lstm", "gru", "rnn")


class _Draw(NamedTuple):
    """Random numbers come from PyTorch's generator as extra inputs, so that a seed gives eager's stream."""

    op: Op
    args: Any
    kwargs: dict[str, Any]

    def draw(self, sizes: Sizes) -> torch.Tensor:
        def real(x: Any) -> Any:
            if not isinstance(x, torch.Tensor):
                return sizes.of(x)
            return torch.empty_strided(sizes.of(tuple(x.shape)), sizes.of(x.stride()), dtype=x.dtype, device=x.device)

        drawn = self.op(*fx.node.map_aggregate(self.args, real), **fx.node.map_aggregate(self.kwargs, real))
        if is_ours(drawn):  # It comes from the device's own generator.
            return twin_of(drawn)
        counters.random_draws[str(self.op)] += 1
        return drawn


class Reference(NamedTuple):
    """The graph before its repairs, for PyTorch to run. It takes every input and then the draws, and gives the
    tensors among the outputs. `owner` holds its constants."""

    owner: fx.GraphModule
    graph: fx.Graph


class _Result(NamedTuple):
    number: int


def _is_one_of(node: fx.Node, ops: Iterable[Any]) -> bool:
    return node.target in ops or getattr(node.target, "overloadpacket", None) in ops


def is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()) and not any(x in str(op) for x in _MAY_DRAW)


class ImportedGraph:
    """`source` has a function `main`. Its arguments are the inputs at `passed`, and then the `draws`. Its
    results are the tensors among the outputs, and then a count for each of `faults`. The module is used up."""

    def __init__(self, module: fx.GraphModule, label: str) -> None:
        self.label, graph = label, module.graph
        inputs = list(graph.find_nodes(op="placeholder"))
        self.inputs = [value_of(node) for node in inputs]
        output = graph.output_node()
        returned = [x for x in dict.fromkeys(output.all_input_nodes) if isinstance(value_of(x), torch.Tensor)]
        self._outputs = [_Result(returned.index(x)) if x in returned else value_of(x) for x in output.args[0]]  # type: ignore[union-attr, arg-type]
        self.results = [value_of(node) for node in returned]
        output.args = (tuple(returned),)
        for node in list(graph.nodes):
            if _is_one_of(node, _ASSERTIONS):
                graph.erase_node(node)
        self.draws = self._hoist_draws(graph)
        self.reference = Reference(module, copy.deepcopy(graph))
        counts = repair(graph)
        self.faults = list(counts)
        output.args = ((*output.args[0], *counts.values()),)  # type: ignore[misc]
        graph.eliminate_dead_code()
        self.passed = [i for i, node in enumerate(inputs) if node.users or isinstance(self.inputs[i], torch.Tensor)]
        for position in set(range(len(inputs))) - set(self.passed):
            graph.erase_node(inputs[position])
        self.op_names = sorted({str(node.target) for node in graph.nodes if isinstance(node.target, Op)})
        self.source = self._import(graph)

    def _hoist_draws(self, graph: fx.Graph) -> list[_Draw]:
        draws = []
        for node in list(graph.nodes):
            if _is_one_of(node, _DRAWS):
                draws.append(_Draw(node.target, value_of(node.args), value_of(node.kwargs)))
                with graph.inserting_before(next(x for x in graph.nodes if x.op != "placeholder")):
                    drawn = graph.placeholder(f"drawn_{node.name}")
                drawn.meta["val"] = value_of(node)
                node.replace_all_uses_with(drawn)
                graph.erase_node(node)
            elif is_random(node.target):
                raise self._unimportable(node, "the numbers that it draws depend on values in the graph")
        return draws

    def _unimportable(self, node: Any, reason: object) -> CompileError:
        return CompileError(f"{self.label} cannot be imported, at {node.target}: {reason}", "import")

    def _import(self, graph: fx.Graph) -> str:
        for number, node in enumerate(graph.nodes):
            # The importer makes locations of these, so every later error says which op it is about.
            name = node.meta.get("origin") or (str(node.target) if node.op == "call_function" else node.op)
            node.meta["stack_trace"] = f'File "{name}", line {number},'
        context = new_context()
        importer = FxImporter(context=context)
        try:
            function = importer.import_stateless_graph(graph)
        except (NotImplementedError, AssertionError, TypeError, ValueError, KeyError, AttributeError) as error:
            raise self._unimportable(_node_at_fault(error) or graph.output_node(), error) from error
        # Tracing has tied equal sizes together, so no dynamic size broadcasts.
        function.attributes["torch.assume_strict_symbolic_shapes"] = ir.UnitAttr.get(context)
        return importer.module.operation.get_asm(enable_debug_info=True, use_local_scope=True)

    def outputs(self, results: Sequence[torch.Tensor], sizes: Sizes) -> list[Any]:
        return [results[x.number] if isinstance(x, _Result) else sizes.of(x) for x in self._outputs]

    def run_job(self, job: str, pipeline: Pipeline, *arguments: object) -> Any:
        """Runs one of `module_jobs` on the source."""
        source = AtenSource(self.source, pipeline)
        try:
            return pool.run(f"module_jobs.{job}", source, *arguments)
        except Failure as failure:
            raise failure.as_error(blame(source, self.label, failure)) from None


def _node_at_fault(error: BaseException) -> fx.Node | None:
    """The importer's own errors seldom say, but its frames hold the node."""
    frames, found = error.__traceback__, None
    while frames is not None:
        node = frames.tb_frame.f_locals.get("node")
        found, frames = node if isinstance(node, fx.Node) else found, frames.tb_next
    return found
