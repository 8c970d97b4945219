"""Reads the linalg that torch-mlir made of a kernel as one scalar formula.

Every tensor in it spans the kernel's whole domain, or its rows, or is a scalar. So a tensor can stand
for its element at the current point, and the bodies of the generics chain into one list.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from ..core.spec import Spec

if TYPE_CHECKING:
    from torch_mlir import ir


class Instruction(NamedTuple):
    """One scalar operation. `op` is an arith or math op, with its predicate as `attr`, or one of:

    - ``parameter`` and ``take``, with the spec's node as `attr`;
    - ``constant``, with its number;
    - ``reduce`` and ``scan``, with (combining op, first value);
    - ``matmul``; in an attention, with the instructions of its two operands.
    """

    op: str
    type: str
    args: tuple[int, ...] = ()
    attr: Any = None


class Formula(NamedTuple):
    """A kernel's arithmetic at one point. `results` gives the instruction of each spec node that a store uses."""

    instructions: list[Instruction]
    results: dict[int, int]


_LOOPS = ("linalg.generic", "tm_tensor.scan")
_RESHAPES = ("tensor.expand_shape", "tensor.collapse_shape", "tensor.cast", "tensor.from_elements", "linalg.transpose")


def _element(value: ir.Value) -> str:
    return str(getattr(value.type, "element_type", value.type))


class _Reader:
    def __init__(self, spec: Spec, arguments: list[ir.Value]) -> None:
        self.instructions: list[Instruction] = []
        self.nodes = {argument: spec.nodes[node] for argument, node in zip(arguments, spec.parameters)}
        self.numbers: dict[ir.Value, int] = {}
        self.in_attention = spec.kind.startswith("attention")

    def add(self, op: str, value: ir.Value, args: tuple[int, ...] = (), attr: Any = None) -> int:
        self.instructions.append(Instruction(op, _element(value), args, attr))
        return len(self.instructions) - 1

    def read(self, value: ir.Value) -> int:
        if value not in self.numbers:
            if value in self.nodes:
                self.numbers[value] = self.add("parameter", value, attr=self.nodes[value])
            else:
                self.numbers[value] = self._read_result(value, value.owner.operation)
        return self.numbers[value]

    def _read_result(self, value: ir.Value, op: ir.Operation) -> int:
        name, operands = op.name, list(op.operands)
        if name == "arith.constant":
            number = op.attributes["value"]
            number = number.get_splat_value() if hasattr(number, "get_splat_value") else number
            return self.add("constant", value, attr=number.value)
        if name in _RESHAPES or name == "linalg.fill" or (name == "tensor.extract" and len(operands) == 1):
            return self.read(operands[0])
        if name == "linalg.batch_matmul":
            return self.add("matmul", value, attr=tuple(map(self.read, operands[:2])) if self.in_attention else None)
        if name in _LOOPS:
            return self._read_loop(value, op, operands)
        if not name.startswith(("arith.", "math.")):
            raise NotImplementedError(f"cannot schedule {name}")
        predicate = op.attributes["predicate"].value if name.startswith("arith.cmp") else None
        return self.add(name, value, tuple(self.read(operand) for operand in operands), predicate)

    def _read_loop(self, value: ir.Value, op: ir.Operation, operands: list[ir.Value]) -> int:
        block = op.regions[0].blocks[0]
        body = [inner.operation for inner in block.operations]
        result = body[-1].operands[0]
        if op.name == "tm_tensor.scan" or "reduction" in str(op.attributes["iterator_types"]):
            first = self.instructions[self.read(operands[1])].attr
            kind = "scan" if op.name == "tm_tensor.scan" else "reduce"
            return self.add(kind, value, (self.read(operands[0]),), (result.owner.operation.name, first))
        for inner in body:
            if inner.name == "tensor.extract" and inner.operands[0] in self.nodes and len(inner.operands) > 1:
                # The rest of this body wraps negative indices, which the graph never makes.
                return self.add("take", value, (self.read(operands[0]),), self.nodes[inner.operands[0]])
        for argument, operand in zip(block.arguments, operands[:-1]):
            self.numbers[argument] = self.read(operand)
        return self.read(result)


def read_linalg(module: ir.Module, spec: Spec) -> Formula:
    block = module.body.operations[0].regions[0].blocks[0]
    reader = _Reader(spec, list(block.arguments))
    # In order, so that a long chain of operations is not a deep recursion.
    for inner in block.operations:
        if inner.operation.name in _LOOPS:
            reader.read(inner.results[0])
    returned = block.operations[len(block.operations) - 1].operands
    return Formula(reader.instructions, {node: reader.read(v) for node, v in zip(spec.results, returned)})
