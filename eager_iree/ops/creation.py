"""Copies, fills, new tensors and concatenation."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..core import strides as st
from ..core.spec import Number
from ..graph.expr import Expr, Operand, arange, concatenate, grid, lift, where
from ..graph.routines import run_routine
from .context import has_float64, has_routines, result, result_layout
from .elementary import power
from .floats import is_finite
from .promotion import as_number, rounded
from .registry import aten, rule

_WIDE_HALF = 16
_JOINED = 12
# Threads share a join by its rows. With few of those, parts must be too small to be worth sharing.
_SMALL_PART = 1 << 14

rule(aten.clone, aten._to_copy, aten.lift_fresh_copy, any_size=True)(lambda x, **_: x)
rule(aten.conj_physical, any_size=True)(lambda x: x)
rule(aten.copy, aten.copy_, any_size=True)(lambda target, source, *_: source)
rule(aten.empty, aten.empty_like, aten.new_empty, any_size=True)(lambda *_, **__: None)
rule(aten.empty_strided, aten.new_empty_strided, aten.empty_permuted)(lambda *_, **__: None)


def _filled(value: Operand) -> Expr:
    return lift(value, result().dtype)


rule(aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero, any_size=True)(lambda *_, **__: _filled(0))
rule(aten.ones, aten.ones_like, aten.new_ones, any_size=True)(lambda *_, **__: _filled(1))


@rule(aten.full, aten.full_like, aten.new_full, aten.fill, aten.scalar_tensor, dynamic=True, any_size=True)
def fill(*args: Any, **_: Any) -> Expr:
    return _filled(args[-1])


@rule(aten.arange)
def count(*args: Number, **kwargs: Any) -> Expr:
    meta = result()
    start = args[0] if len(args) > 1 else 0
    step = args[2] if len(args) > 2 else kwargs.get("step", 1)
    steps = arange(math.prod(meta.shape))
    if not meta.dtype.is_floating_point:
        return steps * lift(step, torch.int64) + lift(start, torch.int64)
    if isinstance(start, int) and isinstance(step, int):
        return steps * lift(step, torch.int64) + start
    return steps.to(torch.float64) * step + start


def _stepped(start: Expr, step: Expr, count: Expr) -> Expr:
    """`start + step * count`, rounded once as by the fused multiply-add in PyTorch's kernels."""
    if start.dtype is torch.float32:
        wide = torch.float64 if has_float64() else torch.float32
        return (start.to(wide) + step.to(wide) * count.to(wide)).to(start.dtype)
    # The product of the step's leading digits is exact, and what the sum loses of it can be recovered.
    leading, count = step.to(torch.float32).to(step.dtype), count.to(step.dtype)
    total = start + leading * count
    taken = total - start
    lost = (start - (total - taken)) + (leading * count - taken)
    return where(is_finite(total), total + (lost + (step - leading) * count), start + step * count)


def _from_both_ends(first: Expr, last: Expr, steps: int, advance: Callable[[Expr, Expr], Expr]) -> Expr:
    """Each half counts from its own end, so that both ends are exact."""
    place = arange(steps)
    early = place < steps // 2
    return advance(where(early, first, last), where(early, place, place - (steps - 1)))


@rule(aten.linspace)
def linspace(start: Operand, end: Operand, steps: int, **_: Any) -> Expr:
    dtype = result().dtype
    near = functools.partial(rounded, dtype=dtype if dtype.is_floating_point else torch.float64)
    if steps == 1:
        return as_number(start, dtype)
    first, last = near(as_number(start, dtype)), near(as_number(end, dtype))
    step = near(near(last - first) / near(steps - 1))
    if dtype in (torch.float16, torch.bfloat16):
        return _from_both_ends(first, last, steps, lambda origin, count: origin + near(step * near(count)))
    return _from_both_ends(first, last, steps, lambda origin, count: _stepped(origin, step, count))


@rule(aten.logspace)
def logspace(start: Operand, end: Operand, steps: int, base: float, **_: Any) -> Expr:
    dtype, wide = result().dtype, torch.float64
    if steps == 1:
        only = power(lift(base, wide), lift(start, wide))
        return as_number(only, dtype) if isinstance(start, Expr) else only
    first, last = as_number(start, dtype), as_number(end, dtype)
    span = (last - first).to(dtype) if dtype.is_floating_point else last - first
    step = span.to(wide) / (steps - 1)
    exponent = _from_both_ends(first.to(wide), last.to(wide), steps, lambda origin, count: origin + step * count)
    return power(lift(base, wide), exponent)


@rule(aten.eye)
def eye(*_: Any, **__: Any) -> Expr:
    return Expr.eq(*grid(result().shape))


def _present(parts: Sequence[Any]) -> list[Any]:
    """PyTorch skips empty vectors, whatever the rank of the others."""
    return [part for part in parts if part.shape != (0,)] or list(parts[:1])


def _joined_shape(parts: Sequence[Any], dim: int) -> list[int]:
    parts = _present(parts)
    shape = list(parts[0].shape)
    if shape != [0]:
        shape[dim] = sum(part.shape[dim] for part in parts)
    return shape


def _as_matrix(x: Expr, order: Sequence[int], dim: int) -> Expr | None:
    """A load with a contiguous row for each place in the dimensions that are slower than `dim`, if it has such rows."""
    if x.op != "load":
        return None
    x, split = x.permute(*order), order.index(dim)
    shape = math.prod(x.shape[:split]), math.prod(x.shape[split:])
    strides = st.reshaped(x.shape, x.attr.strides, shape)
    if strides is None or (shape[1] > 1 and strides[1] != 1):
        return None
    return Expr.leaf("load", x.dtype, shape, x.attr._replace(strides=strides))


def _join(parts: Sequence[Expr], dim: int) -> Expr | None:
    """The parts side by side, `_JOINED` to a launch; or None if their sizes or strides do not suit that."""
    joined = Expr.blank(_joined_shape(parts, dim), parts[0].dtype, result_layout())
    order = st.order_of(result_layout())
    found = [_as_matrix(x, order, dim) for x in (joined, *parts) if x.numel()]
    whole, *matrices = [x for x in found if x is not None] or [joined]
    if any(x is None for x in found) or (whole.shape[0] < _JOINED and joined.numel() > _SMALL_PART * len(parts)):
        return None
    start = 0
    for first in range(0, len(matrices), _JOINED):
        some = matrices[first : first + _JOINED]
        widths, spare = [x.shape[1] for x in some], _JOINED - len(some)
        sizes = (whole.shape[0], sum(widths), *widths, *[0] * spare)
        run_routine("join", sizes, some + some[:1] * spare, [whole.narrow(1, start, sum(widths))])
        start += sum(widths)
    return joined


@rule(aten.cat, any_size=True, shape=_joined_shape)
def cat(parts: Sequence[Expr], dim: int) -> Expr:
    parts = [part.to(result().dtype) for part in _present(parts)]
    dim %= parts[0].ndim
    if len(parts) == 2 and parts[0].shape == parts[1].shape and math.prod(parts[0].shape[dim:]) >= _WIDE_HALF:
        # Two halves are a choice along a new dimension, which is one kernel and can be fused.
        first, second = (part.unsqueeze(dim) for part in parts)
        return where(arange(2, dim, first.ndim).eq(0), first, second)
    joined = _join(parts, dim) if has_routines() and len(parts) > _JOINED // 2 else None
    return concatenate(parts, dim, result_layout()) if joined is None else joined


def _stacked_shape(parts: Sequence[Any], dim: int) -> list[int]:
    shape = list(parts[0].shape)
    shape.insert(dim % (len(shape) + 1), len(parts))
    return shape


@rule(aten.stack, any_size=True, shape=_stacked_shape)
def stack(parts: Sequence[Expr], dim: int) -> Expr:
    return cat([part.unsqueeze(dim) for part in parts], dim)
