"""Copies between strided views, as upstream modules, for a backend that compiles nothing else.

`as_strided` has no lowering, so elements are picked by their positions. Sizes and strides are arguments.
"""

import math
from collections.abc import Sequence

import torch
from torch import fx

from ...compat.torch_mlir import TensorType
from ...core import strides as st
from ...core.program import Dense, Scalar
from ..call import Call
from ..lowered import Lowered, Outputs
from ..metadata import Description
from .aten import as_lowered
from .builder import ModuleBuilder

aten = torch.ops.aten
_POSITIONS = TensorType((None,), torch.int64)


def _positions(builder: ModuleBuilder, operand: int, shape: Sequence[int], strides: Sequence[int]) -> fx.Node:
    """Where each element of a view lies in the operand's storage, in row-major order."""
    rest = builder.call(aten.arange.default, _POSITIONS, builder.integer(math.prod(shape)), dtype=torch.int64)
    terms = []
    for dim in reversed(range(len(shape))):
        index = rest
        if dim:
            size = builder.integer(shape[dim])
            index = builder.call(aten.remainder.Scalar, _POSITIONS, rest, size)
            rest = builder.call(aten.div.Scalar_mode, _POSITIONS, rest, size, rounding_mode="trunc")
        terms.append(builder.call(aten.mul.Scalar, _POSITIONS, index, builder.integer(strides[dim])))
    total = builder.call(aten.add.Scalar, _POSITIONS, terms.pop(), builder.number(Scalar(operand, 0, torch.int64)))
    for term in terms:
        total = builder.call(aten.add.Tensor, _POSITIONS, total, term)
    return total


def lower_copy(call: Call, description: Description, fills_storage: bool) -> Lowered:
    """For `clone`, or `copy_` within one dtype. If the target `fills_storage`, its old values are not needed."""
    outputs, builder, source = Outputs.of(call, description), ModuleBuilder(), len(call.operands) - 1
    (target,), read = outputs.results, call.operands[source].layout
    assert target is not None
    reading = st.pad(st.significant(read.shape, read.strides), len(target.shape))[-len(target.shape) or None :]
    groups = st.collapse(st.order_of(target.strides), target.shape, [target.strides, reading])
    shape = [math.prod(target.shape[dim] for dim in group) for group in groups] or [1]
    reading, writing = (tuple(strides[group[-1]] for group in groups) or (0,) for strides in (reading, target.strides))
    flat = TensorType((None,), target.dtype)

    def storage(slot: int) -> fx.Node:
        return builder.tensor(Dense(slot, flat.shape, flat.dtype), flat.shape)

    values = builder.call(
        aten.index_select.default, flat, storage(source), 0, _positions(builder, source, shape, reading)
    )
    if not fills_storage:
        values = builder.call(
            aten.index_put.default, flat, storage(0), [_positions(builder, 0, shape, writing)], values
        )
    slot = 0 if outputs.targets else len(call.operands)
    return as_lowered(call, description, [builder.finish([(values, Dense(slot, flat.shape, flat.dtype))])])
