"""Worker jobs that keep IREE from changing a function's arguments.

Where a linalg op updates a tensor that is an argument's last use, as a scatter does, IREE writes into the caller's
buffer. That would corrupt an operand, which is no numerical fault to be shown.
"""

import math
from collections.abc import Iterator, Sequence

from torch_mlir import ir

from ..core.source import AtenSource
from ..core.target import Target
from . import stock_jobs, toolchain


def _count(value: ir.Value) -> int | None:
    """Its elements: None if that is dynamic, and 0 if it is no tensor."""
    if not isinstance(value.type, ir.RankedTensorType):
        return 0
    return math.prod(value.type.shape) if value.type.has_static_shape else None


def _updated(op: ir.Operation) -> Sequence[ir.Value]:
    """The operands whose memory an op may reuse for its results."""
    operands, results = list(op.operands), len(op.results)
    if op.name.startswith(("tensor.insert", "tensor.parallel_insert")):
        return operands[1:2]
    return operands[-results:] if results and op.name.startswith(("linalg.", "tm_tensor.", "scf.")) else []


def _ops(block: ir.Block) -> Iterator[ir.Operation]:
    for op in block.operations:
        yield op.operation
        for region in op.regions:
            for inner in region.blocks:
                yield from _ops(inner)


def _at_risk(block: ir.Block) -> list[int]:
    """The arguments that an updated tensor may turn out to be, once IREE has folded copies and views away."""
    pending, reached = [value for op in _ops(block) for value in _updated(op)], set()
    while pending:
        value = pending.pop()
        if value not in reached and (count := _count(value)) != 0:
            reached.add(value)
            if isinstance(value, ir.OpResult):
                is_slice = value.owner.operation.name == "tensor.extract_slice"
                sources = ((x, _count(x)) for x in value.owner.operands)
                pending += [x for x, size in sources if is_slice or None in (size, count) or size == count]
    return [position for position, argument in enumerate(block.arguments) if argument in reached]


def _main(module: ir.Module) -> ir.Operation:
    return next(op.operation for op in module.body.operations if op.operation.name == "func.func")


def arguments_at_risk(announce: toolchain.Announce, source: AtenSource) -> list[int]:
    """Those of which the caller should pass copies. It fails if torch-mlir cannot lower the source."""
    module = stock_jobs.lower(announce, source)
    return _at_risk(_main(module).regions[0].blocks[0])


def build_graph(announce: toolchain.Announce, target: Target, graphs: Sequence[tuple[str, AtenSource, str]]) -> bytes:
    """Like `build_modules`, for one whole graph. The arguments at risk are returned after its own results, so that
    they outlive every update."""
    ((symbol, source, _),) = graphs
    module = stock_jobs.lower(announce, source)
    function = _main(module)
    block = function.regions[0].blocks[0]
    # IREE lowers TOSA by itself, so what it will update cannot be seen here.
    risky = range(len(block.arguments)) if source.pipeline == "tosa" else _at_risk(block)
    old = block.operations[len(block.operations) - 1]
    results = [*old.operands, *(block.arguments[i] for i in risky if _count(block.arguments[i]) != 0)]
    with module.context, ir.Location.unknown():
        ir.Operation.create("func.return", operands=results, ip=ir.InsertionPoint(old))
        old.erase()
        signature = ir.FunctionType.get([x.type for x in block.arguments], [x.type for x in results])
        function.attributes["function_type"] = ir.TypeAttr.get(signature)
        function.attributes["sym_name"] = ir.StringAttr.get(symbol)
    flags = stock_jobs.iree_flags(target, source.pipeline)
    return toolchain.run_iree(stock_jobs.iree_input(module, target), flags, announce)
