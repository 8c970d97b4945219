"""Checks a call of a compiled graph against PyTorch, for `lockstep`."""

import copy
from typing import Any

import torch
from torch import fx

from ...compat import torch as internals
from ...dispatch.describing import describe_call
from ...errors import CompileError
from ...lowering.call import substitute
from ..bug_report import WrongModule
from ..comparison import Tolerances, compare
from ..snapshot import Finding, Replay, copied, on_host, widened
from .compiled import CompiledGraph, GraphCall
from .imported import ImportedGraph
from .repairs import value_of


class _Wide(fx.Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = fx.node.map_aggregate((args, kwargs), widened)  # type: ignore[misc]
        return target(*args, **kwargs)


class _Wrong(Exception):
    """Its arguments are the name of the op, and its call."""


class _NodeByNode(fx.Interpreter):
    """Runs each op in PyTorch on the device's `values` of its operands, up to the first whose own value differs."""

    def __init__(self, owner: fx.GraphModule, graph: fx.Graph, values: dict[str, Any], tolerances: Tolerances) -> None:
        super().__init__(owner, garbage_collect_values=False, graph=graph)
        self.extra_traceback = False
        self._values, self._tolerances = values, tolerances

    def run_node(self, n: fx.Node) -> Any:
        expected = super().run_node(n)
        if n.name not in self._values:
            return expected
        actual = torch.empty_strided(expected.shape, expected.stride(), dtype=expected.dtype)
        if compare(self._values[n.name], expected, *self._tolerances, lambda: iter(())) is not None:
            op = n if isinstance(n.target, internals.Op) else n.all_input_nodes[0]
            args, kwargs = self.fetch_args_kwargs_from_env(op)
            raise _Wrong(str(op.target), describe_call(str(op.target), args, dict(kwargs)))
        return expected if 0 in expected.stride() else actual.copy_(self._values[n.name])


class GraphSnapshot(Replay):
    """Its arguments are the graph's inputs and random draws. Use it inside `internals.unobserved()`."""

    def __init__(self, call: GraphCall) -> None:
        self._compiled, graph = call.compiled, call.compiled.graph
        inputs = substitute(on_host(tuple(call.inputs)), lambda x: x.detach() if isinstance(x, torch.Tensor) else x)
        super().__init__(graph.label, call.compiled.destination.present(), inputs, {}, writes=False)

    def _in_pytorch(self, args: Any, kwargs: dict[str, Any], wide: bool) -> list[Any]:
        owner, graph = self._compiled.graph.reference
        return list((_Wide if wide else fx.Interpreter)(owner, graph=graph).run(*args))

    def first_wrong_op(self, tolerances: Tolerances) -> tuple[str, str] | None:
        """The op's name and its call. It compiles the graph once more, with every value as a result."""
        (owner, reference), compiled = self._compiled.graph.reference, self._compiled
        graph = copy.deepcopy(reference)
        nodes = [x for x in graph.nodes if x.op == "call_function" and isinstance(value_of(x), torch.Tensor)]
        graph.output_node().args = (tuple(nodes),)
        names = [x.name for x in reference.nodes if x.op == "call_function" and isinstance(value_of(x), torch.Tensor)]
        try:
            opened = ImportedGraph(fx.GraphModule(owner, graph), self.name)
            values = CompiledGraph(opened, compiled.destination, compiled.source.pipeline).run(self.args, wrapped=False)
            _NodeByNode(owner, reference, dict(zip(names, values)), tolerances).run(*copied(self.args))
        except CompileError:
            return None
        except _Wrong as wrong:
            return wrong.args[0], wrong.args[1]
        return None

    def wrong_module(self, finding: Finding, actual: list[torch.Tensor]) -> WrongModule:
        assert finding.number is not None
        compiled, like = self._compiled, actual[finding.number]
        place = finding.number, len(actual) + len(compiled.graph.faults), like.shape, like
        return WrongModule(
            self.name, compiled.source, compiled.destination.target, compiled.passed(self.args), *place, finding
        )
