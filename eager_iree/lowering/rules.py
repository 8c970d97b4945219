"""The tuned lowering: runs a call's rule on expressions, and stores what it returns."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..compat import torch as internals
from ..core import dtypes
from ..core import strides as st
from ..core.storage import Layout, Meta
from ..graph.expr import Expr, lift
from ..graph.nodes import Argument, Buffer, Place, Write, count_products
from ..graph.pairs import Complex, cast
from ..ops import context
from ..ops.matrix import converted_bytes
from ..ops.registry import Unsupported, bind, complex_function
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


def as_reals(meta: Meta, offset: int = 0) -> tuple[Meta, int]:
    """Outside a rule, a complex tensor is what `view_as_real` makes of it."""
    if not meta.dtype.is_complex:
        return meta, offset
    return Meta((*meta.shape, 2), (*(2 * stride for stride in meta.strides), 1), meta.dtype.to_real()), 2 * offset


def load(buffer: Buffer, meta: Meta, offset: int = 0) -> Expr:
    (shape, strides, dtype), offset = as_reals(meta, offset)
    return Expr.leaf("load", dtype, shape, Place(buffer, offset, strides, meta.dtype.is_complex))


def _shown(x: Any, layout: Layout) -> Any:
    """Takes a lazily conjugated or negated view's memory to its values, or its values to its memory."""
    conjugated, negated = layout.lazy or (False, False)
    x = x.conj() if conjugated else x
    return cast(-x, layout.dtype) if negated else x


def _function_for(call: Call, results: Sequence[Meta | None]) -> Callable[..., Any]:
    """The rule's function, or the one that stands in for it where numbers are complex."""
    assert call.rule is not None
    found = {meta.dtype for meta in [*(operand.layout.meta for operand in call.operands), *results] if meta is not None}
    is_tuned = call.device.capabilities.lowering == "tuned"
    for dtype in found - dtypes.NAMES.keys():
        if not (is_tuned and (dtype.is_complex or dtype in dtypes.CODED)):
            raise Unsupported(f"kernels do not compute in {dtype}")
    if not (any(dtype.is_complex for dtype in found) or call.has_complex_numbers):
        return call.rule.function
    if not is_tuned or (function := complex_function(call.signature.form, call.rule)) is None:
        raise Unsupported("it has no rule for complex numbers")
    return function


def _in_memory(value: Expr | Complex, meta: Meta) -> Expr:
    value = cast(value, meta.dtype)
    if isinstance(value, Expr):
        return value
    return (value if value.numel() == math.prod(meta.shape) else value.expand(meta.shape)).paired()


def apply_rule(
    call: Call, operands: Sequence[Expr], first_number: int, results: Sequence[Meta | None]
) -> tuple[list[Expr | None], Checks]:
    """The value of each result. The call's numbers are the run-time arguments from `first_number` on."""
    assert call.rule is not None
    signature = call.signature
    if results and all(meta is None or 0 in meta.shape for meta in results):
        return [None] * len(results), []
    function, layouts = _function_for(call, results), [operand.layout for operand in call.operands]
    given = [_shown(Complex.of_pairs(x) if at.dtype.is_complex else x, at) for x, at in zip(operands, layouts)]
    numbers = [Argument(first_number + i, kind) for i, kind in enumerate(call.number_kinds)]
    args, kwargs = bind(signature.op, signature.form, *call.fill(given, numbers))
    in_place = args[0] if signature.targets and not signature.outs else None
    tracing = context.Tracing(
        call.rule.function, results, in_place, call.device.capabilities, call.ambient.default_dtype
    )
    with context.tracing(tracing):
        try:
            returned = function(*args, **kwargs)
        except NotImplementedError as error:
            raise Unsupported(str(error)) from None
        if call.ambient.fills_new_memory and internals.base_name(signature.op) in _LEAVE_MEMORY_AS_FOUND:
            returned = lift(filler(context.result().dtype), context.result().dtype.to_real())
    values: list[Any] = flatten(returned) if results else []
    if len(values) != len(results):
        raise Unsupported(f"its rule gives {len(values)} results, not {len(results)}")
    for number, slot in enumerate(call.slots(signature.targets)):
        if layouts[slot].lazy and values[number] is not None:
            values[number] = _shown(cast(values[number], layouts[slot].dtype), layouts[slot])
    pairs = zip(values, results)
    return [_in_memory(v, m) if v is not None and m and 0 not in m.shape else None for v, m in pairs], tracing.checks


def _is_same_load(a: Expr | None, b: Expr) -> bool:
    return a is not None and (a.shape, a.dtype, a.attr) == (b.shape, b.dtype, b.attr)


def store(value: Expr, target: Expr) -> None:
    """Writes a result to a load, in the result's own shape if strides can express that."""
    if value is target or (value.op == "paired" and _is_same_load(Complex.of_pairs(value).in_memory(), target)):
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
    buffer = blank_storage(meta)
    if value is None:
        return buffer
    store(value, load(buffer, meta))
    sources = {_holder(one) for write in buffer.writes for one in write.with_twin}
    source = sources.pop() if len(sources) == 1 else None
    if source is None or source.slot is not None or source in taken:
        return buffer
    return source if (source.numel, source.dtype) == (buffer.numel, buffer.dtype) else buffer


def blank_storage(meta: Meta) -> Buffer:
    shape, strides, dtype = as_reals(meta)[0]
    return Buffer(st.span(shape, strides), dtype)


def _holder(write: Write) -> Buffer | None:
    """The buffer that has the write's value at the write's offset and strides."""
    held = write.value if write.value.op == "load" else write.value.stored
    matches = held is not None and (held.attr.offset, held.attr.strides) == (write.place.offset, write.place.strides)
    return held.attr.buffer if held is not None and matches else None
