"""Runs a call's rule on expressions, and stores what it returns."""

from collections.abc import Sequence
from typing import Any

from ..core import dtypes
from ..core import strides as st
from ..graph.expr import Expr
from ..graph.nodes import Argument, Buffer, Place
from ..ops import context
from ..ops.context import Meta
from ..ops.registry import Unsupported, bind
from .call import Call, flatten

Checks = list[tuple[Expr, str]]


def load(buffer: Buffer, meta: Meta, offset: int = 0) -> Expr:
    return Expr.leaf("load", meta.dtype, meta.shape, Place(buffer, offset, meta.strides))


def apply_rule(
    call: Call, operands: Sequence[Expr], first_number: int, results: Sequence[Meta | None]
) -> tuple[list[Expr | None], Checks]:
    """The value of each result. The call's numbers are the run-time arguments from `first_number` on."""
    assert call.rule is not None
    signature = call.signature
    if results and all(meta is None or 0 in meta.shape for meta in results):
        return [None] * len(results), []
    for meta in [*(operand.layout.meta for operand in call.operands), *results]:
        if meta is not None and meta.dtype not in dtypes.NAMES:
            raise Unsupported(f"kernels do not compute in {meta.dtype}")
    if any(operand.layout.lazy for operand in call.operands):
        raise Unsupported("an operand is a negated view of a complex tensor")
    numbers = [Argument(first_number + i, kind) for i, kind in enumerate(call.number_kinds)]
    args, kwargs = bind(signature.op, signature.form, *call.fill(operands, numbers))
    in_place = args[0] if signature.targets and not signature.outs else None
    with context.tracing(results, in_place, call.backend._has_attention_kernel()) as tracing:
        returned = call.rule.function(*args, **kwargs)
    values: list[Any] = flatten(returned) if results else []
    if len(values) != len(results):
        raise Unsupported(f"its rule gives {len(values)} results, not {len(results)}")
    pairs = zip(values, results)
    return [v.to(m.dtype) if v is not None and m and 0 not in m.shape else None for v, m in pairs], tracing.checks


def store(value: Expr, target: Expr) -> None:
    """Writes a result to a load, in the result's own shape if strides can express that."""
    if value is target:
        return
    if value.shape != target.shape and value.numel() == target.numel():
        found = st.reshaped(target.shape, target.attr.strides, value.shape)
        if found is None:
            value = value.reshape(*target.shape)
        else:
            target = Expr.leaf("load", target.dtype, value.shape, target.attr._replace(strides=found))
    target.assign(value)


def store_fresh(value: Expr | None, meta: Meta, taken: Sequence[Buffer]) -> Buffer:
    """The buffer of a new result: a temporary that already holds it, unless that is `taken`."""
    buffer = Buffer(st.span(meta.shape, meta.strides), meta.dtype)
    if value is None:
        return buffer
    store(value, load(buffer, meta))
    for write in buffer.writes:
        held = write.value if write.value.op == "load" else write.value.stored
        if held is not None and held.attr[1:] == write.place[1:]:
            source = held.attr.buffer
            if source.slot is None and (source.numel, source.dtype) == (buffer.numel, meta.dtype):
                return buffer if source in taken else source
    return buffer
