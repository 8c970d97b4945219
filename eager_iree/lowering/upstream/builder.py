"""Writes a small FX graph node by node, and hands it to torch-mlir's importer. Tracing would cost far more."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch_mlir import ir

from ... import locks
from ...compat import torch as internals
from ...compat.torch import Op
from ...compat.torch_mlir import TensorType, new_importer, shared_context
from ...core.program import Dense, Invoke, Scalar
from ...core.source import AtenSource
from ...ops.registry import Unsupported

aten = torch.ops.aten

_IMPORT_ERRORS = (NotImplementedError, AssertionError, TypeError, ValueError, KeyError, AttributeError, OverflowError)


@functools.cache
def is_registered(op: Op) -> bool:
    """Whether the torch dialect has the op. It may still have no lowering."""
    with locks.core:
        return bool(shared_context().is_registered_operation(f"torch.{op}".removesuffix(".default")))


def type_of(node: fx.Node) -> TensorType:
    return node.meta["val"]


class ModuleBuilder:
    """Builds a function `main`, and the list of what must be passed to it."""

    def __init__(self) -> None:
        self._graph = fx.Graph()
        self._operands: list[Dense | Scalar] = []

    def _argument(self, operand: Dense | Scalar, kind: TensorType) -> fx.Node:
        node = self._graph.placeholder(f"argument{len(self._operands)}")
        node.meta["val"] = kind
        self._operands.append(operand)
        return node

    def tensor(self, operand: Dense, shape: Sequence[int | None]) -> fx.Node:
        """`shape` is the operand's, with None for the sizes that the module leaves open."""
        return self._argument(operand, TensorType(tuple(shape), operand.dtype))

    def number(self, operand: Scalar) -> fx.Node:
        """A `!torch.int` or `!torch.float`. It arrives as a tensor, so that a module takes nothing but arrays."""
        assert operand.dtype is not None
        held = self._argument(operand, TensorType((), operand.dtype))
        return self.call(aten.item.default, 0.0 if operand.dtype.is_floating_point else 0, held)

    def integer(self, value: int) -> fx.Node:
        return self.number(Scalar(None, value, torch.int64))

    def call(self, op: Op, result: object, *args: Any, **kwargs: Any) -> fx.Node:
        """`result` is a `TensorType`, a tuple of them, or a number of the result's type."""
        node = self._graph.call_function(op, args, kwargs)
        node.meta["val"] = result
        return node

    def results(self, node: fx.Node) -> list[fx.Node]:
        assert isinstance(node.target, Op)
        if len(internals.schema(node.target).returns) == 1:
            return [node]
        return [self.call(operator.getitem, kind, node, i) for i, kind in enumerate(node.meta["val"])]  # type: ignore[arg-type]

    def permuted(self, node: fx.Node, order: Sequence[int]) -> fx.Node:
        if list(order) == sorted(order):
            return node
        shape, dtype = type_of(node)
        return self.call(aten.permute.default, TensorType(tuple(shape[dim] for dim in order), dtype), node, list(order))

    def finish(self, results: Sequence[tuple[fx.Node, Dense]]) -> Invoke:
        """Raises `Unsupported` if the importer cannot take the graph."""
        self._graph.output(tuple(node for node, _ in results))
        with locks.core, internals.unobserved():
            importer = new_importer(shared_context())
            try:
                function = importer.import_stateless_graph(self._graph)
                function.verify()
            except (*_IMPORT_ERRORS, ir.MLIRError) as error:
                raise Unsupported(f"torch-mlir cannot import it ({' '.join(str(error).split())[:200]})") from None
            if "?" in str(function.type):
                # A size of 1 is never left open, so no dynamic size broadcasts.
                function.attributes["torch.assume_strict_symbolic_shapes"] = ir.UnitAttr.get(shared_context())
            source = AtenSource(str(importer.module))
        return Invoke(source, tuple(self._operands), tuple(dense for _, dense in results))
