"""One call of a functional op as a module that holds that op, and as the program that invokes it."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import fx

from ...compat import torch as internals
from ...compat.torch import Op
from ...compat.torch_mlir import TensorType
from ...core import dtypes
from ...core import strides as st
from ...core.program import Allocate, Dense, Program, Scalar, Step
from ...core.spec import Number
from ...core.storage import Meta
from ...ops.registry import bind
from ..call import Call, NumberSlot, TensorSlot
from ..lowered import Lowered, Outputs
from ..metadata import Description
from .builder import ModuleBuilder, is_registered
from .varying import Site


@functools.cache
def with_number(op: Op, position: int) -> Op | None:
    """The overload that takes a number where `op` takes a tensor."""
    wanted = [str(argument.type) for argument in internals.schema(op).arguments]
    wanted[position] = "number"
    found = (o for o in internals.overloads(op.overloadpacket) if is_registered(o))
    return next((o for o in found if [str(a.type) for a in internals.schema(o).arguments] == wanted), None)


def is_importable(op: Op) -> bool:
    """Whether the op can be the whole of a module: the dialect has it, and it gives tensors."""
    returns = internals.schema(op).returns
    return is_registered(op) and bool(returns) and all(str(result.type) == "Tensor" for result in returns)


def lies_dense(meta: Meta) -> bool:
    """Whether a module can take an operand where it lies, given that it starts its storage."""
    return st.is_dense(meta.shape, meta.strides)


def named_arguments(call: Call) -> dict[str, Any]:
    """With defaults filled in, and without those that only place or lay out the result."""
    op = call.signature.op
    positional, named = bind(op, op, call.args, call.kwargs)
    return dict(zip(call.signature.names, positional)) | named


def _memory_order(meta: Meta) -> list[int]:
    row_major = st.significant(meta.shape, meta.strides) == st.significant(meta.shape, st.dense(meta.shape))
    return list(range(len(meta.shape))) if row_major or 0 in meta.shape else st.order_of(meta.strides)


class _Importer:
    def __init__(self, call: Call, outputs: Outputs, free: Collection[Site], baked: Sequence[Number | None]) -> None:
        # IREE's host code, and some GPUs, have no float64.
        used = [meta.dtype for meta in (*(x.layout.meta for x in call.operands), *outputs.fresh)]
        self._float = torch.float64 if torch.float64 in used else torch.float32
        self.builder, self._call, self._free, self._baked = ModuleBuilder(), call, free, baked

    def open_shape(self, role: str, number: int, meta: Meta) -> tuple[int | None, ...]:
        if role == "result" and 0 in meta.shape:  # It is dropped, and torch-mlir may give it another size.
            return (None,) * len(meta.shape)
        return tuple(None if (role, number, dim) in self._free else size for dim, size in enumerate(meta.shape))

    def _tensor(self, number: int) -> fx.Node:
        meta = self._call.operands[number].layout.meta
        order, shape = _memory_order(meta), self.open_shape("operand", number, meta)
        dense = Dense(number, tuple(meta.shape[dim] for dim in order), meta.dtype)
        node = self.builder.tensor(dense, [shape[dim] for dim in order])
        return self.builder.permuted(node, [order.index(dim) for dim in range(len(order))])

    def _scalar(self, kind: type, value: int | None, constant: Number = 0) -> Scalar:
        return Scalar(value, constant, self._float if kind is float else torch.int64)

    def argument(self, name: str, value: Any, position: int = 0) -> Any:
        if isinstance(value, list | tuple):
            return [self.argument(name, item, i) for i, item in enumerate(value)]
        if type(value) is TensorSlot:
            return self._tensor(value.index)
        if type(value) is NumberSlot:
            known = self._baked[value.index]
            scalar = self._scalar(value.kind, len(self._call.operands) + value.index)
            return self.builder.number(scalar) if known is None else known
        if ("argument", name, position) in self._free:
            return self.builder.number(self._scalar(type(value), None, value))
        return value


def _is_number(value: Any) -> bool:
    return type(value) in (NumberSlot, int, float, bool)


def lower(call: Call, description: Description, free: Collection[Site], baked: Sequence[Number | None]) -> Lowered:
    """Every operand `lies_dense`. The sizes and numbers at the `free` sites are left open, and so are the call's own
    numbers, except those that `baked` has. Raises `Unsupported` if the importer cannot take the op."""
    op, outputs = call.signature.op, Outputs.of(call, description)
    importer = _Importer(call, outputs, free, baked)
    builder, given = importer.builder, named_arguments(call)
    args, kwargs = [], {}
    for position, argument in enumerate(internals.schema(call.signature.op).arguments):
        if argument.name not in given:
            continue
        value = importer.argument(argument.name, given[argument.name])
        if str(argument.type) == "Tensor" and _is_number(given[argument.name]):
            other = with_number(op, position)
            op = other or op
            if other is None:
                dtype = dtypes.widened(next((x.layout.dtype for x in call.operands), outputs.fresh[0].dtype))
                is_float = float in (type(value), getattr(given[argument.name], "kind", None))
                dtype = call.ambient.default_dtype if is_float and not dtype.is_floating_point else dtype
                value = builder.call(torch.ops.aten.scalar_tensor.default, TensorType((), dtype), value, dtype=dtype)
        if not argument.kwarg_only:
            args.append(value)
        else:
            # The importer's default for a missing dtype is not PyTorch's, which the user can set.
            unset = argument.name == "dtype" and value is None and not call.operands
            kwargs[argument.name] = outputs.fresh[0].dtype if unset else value
    kinds = [
        meta and TensorType(importer.open_shape("result", number, meta), meta.dtype)
        for number, meta in enumerate(outputs.results)
    ]
    nodes = builder.results(builder.call(op, kinds[0] if len(kinds) == 1 else tuple(kinds), *args, **kwargs))
    steps: list[Step] = []
    results = []
    present = [(node, meta) for node, meta in zip(nodes, outputs.results) if meta is not None]
    for slot, (node, meta) in enumerate(present, len(call.operands)):
        if 0 in meta.shape:
            steps.append(Allocate(slot, 0, meta.dtype))
        else:
            order = _memory_order(meta)
            results.append(
                (builder.permuted(node, order), Dense(slot, tuple(meta.shape[d] for d in order), meta.dtype))
            )
    return as_lowered(call, description, [*steps, builder.finish(results)])


def allocate_only(call: Call, description: Description) -> Lowered:
    """For results that have no elements, or whose values do not matter."""
    fresh = enumerate(Outputs.of(call, description).fresh, len(call.operands))
    return as_lowered(call, description, [Allocate(i, st.span(m.shape, m.strides), m.dtype) for i, m in fresh])


def as_lowered(call: Call, description: Description, steps: Sequence[Step]) -> Lowered:
    outputs = Outputs.of(call, description)
    program = Program(call.signature.name, tuple(steps), len(call.operands), len(outputs.fresh))
    return Lowered(call, outputs, program, frozenset(program.written), has_checks=False)
