"""The tuned lowering: runs a call's rule on expressions, and stores what it returns."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from ..compat import torch as internals
from ..core import dtypes
from ..core import strides as st
from ..core.storage import Meta
from ..graph.expr import Expr, lift
from ..graph.nodes import Argument, Buffer, Place, count_products
from ..ops import context
from ..ops.matrix import converted_bytes
from ..ops.registry import Unsupported, bind
from .assembly import Checks, assemble
from .call import Call, flatten
from .lowered import Lowered, Outputs
from .metadata import Description

_LEAVE_MEMORY_AS_FOUND = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")


def lower(call: Call, description: Description) -> Lowered:
    """Raises `Unsupported` if the rule does."""
    outputs = Outputs.of(call, description)
    buffers = [Buffer(0, operand.layout.dtype, slot) for slot, operand in enumerate(call.operands)]
    operands = [load(buffers[base], layout.meta, delta) for layout, base, delta in call.operands]
    values, checks = apply_rule(call, operands, len(operands), outputs.results)
    apart = len({call.operands[number].base for number in outputs.targets}) == len(outputs.targets)
    fusable = apart and not checks and not any(buffer.writes for buffer in buffers)
    fresh: list[Buffer] = []
    for number, (value, meta) in enumerate(zip(values, outputs.results)):
        if not outputs.targets and meta is not None:
            fresh.append(store_fresh(value, meta, fresh))
        elif value is not None:
            store(value, operands[outputs.targets[number]])
    products = count_products(fresh + buffers)
    # Attention and appending to a cache gain nothing, and their shapes change with each generated token.
    pieced = any(len({write.shape for write in buffer.writes}) > 1 for buffer in fresh)
    prologue = call.rule is not None and call.rule.prologue
    fusable &= products < 2 and (prologue or not pieced)
    written = frozenset(slot for slot, buffer in enumerate(buffers) if buffer.writes)
    max_storages = call.device.capabilities.max_storages
    build = functools.partial(assemble, call.signature.name, buffers, fresh, checks, max_storages)
    feeds = fusable and len(values) == len(fresh) == 1 and _feeds_product(call, values[0])
    prologue |= feeds
    return Lowered(call, outputs, build, written, bool(checks), fusable, prologue or products > 0, prologue, feeds)


def _feeds_product(call: Call, value: Expr | None) -> bool:
    return value is not None and converted_bytes(value) is not None and call.device.capabilities.quantized


def filler(dtype: torch.dtype) -> float:
    """What PyTorch puts in new memory when algorithms must be deterministic."""
    if dtype.is_floating_point or dtype.is_complex:
        return math.nan
    return True if dtype is torch.bool else torch.iinfo(dtype).max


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
    tracing = context.Tracing(results, in_place, call.device.capabilities, call.ambient.default_dtype)
    with context.tracing(tracing):
        returned = call.rule.function(*args, **kwargs)
        if call.ambient.fills_new_memory and internals.base_name(signature.op) in _LEAVE_MEMORY_AS_FOUND:
            returned = lift(filler(context.result().dtype), context.result().dtype)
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
