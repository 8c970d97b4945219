"""Writing elements by index. In place, each of these costs the update and not the whole tensor."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ..core import dtypes
from ..core import strides as st
from ..graph.expr import Expr, Operand, const, full, grid, identity, lift, where
from .arithmetic import scaled
from .context import writable
from .indexing import advanced_indices, along, at_least_1d, checked, has_no_mask, unravel
from .promotion import as_number
from .registry import Unsupported, aten, rule

_KINDS = {"add": "sum", "multiply": "prod", "amax": "max", "amin": "min"}


def update(
    x: Expr,
    at: Sequence[Expr],
    value: Operand,
    serial: Sequence[int],
    kind: str | None = None,
    include_self: bool = True,
) -> Expr:
    """`x` with `value` stored at the indices `at`, or merged in by a `kind` of reduction or ``mean``."""
    kind = _KINDS.get(kind, kind) if kind else None
    wide = dtypes.widened(x.dtype)
    if kind == "mean" and x.is_float and math.prod(st.broadcast(*(index.shape for index in at))) >= x.numel():
        return _dense_mean(x, at, lift(value, x.dtype), serial, include_self)
    target = writable(x)
    if kind is None or (kind != "mean" and include_self and wide == x.dtype):
        target.put(at, value, combine=kind, serial=serial)
        return target
    # Only the elements at the indices are ever written or read in these temporaries.
    combine = "sum" if kind == "mean" else kind
    totals = Expr.blank(x.shape, wide)
    totals.put(at, x.take(*at) if include_self else const(identity(combine, wide), wide), serial=serial)
    totals.put(at, lift(value, x.dtype), combine=combine, serial=serial)
    merged = totals.take(*at)
    if kind == "mean":
        counts = Expr.blank(x.shape, torch.int64)
        counts.put(at, int(include_self), serial=serial)
        counts.put(at, 1, combine="sum", serial=serial)
        count = counts.take(*at)
        if x.is_float:
            merged = merged / count.to(wide)
        else:
            merged = merged.to(x.dtype).to(torch.int64)
            merged = where(merged < 0, merged - count + 1, merged).quotient(count)
    target.put(at, merged, serial=serial)
    return target


def _dense_mean(x: Expr, at: Sequence[Expr], value: Expr, serial: Sequence[int], include_self: bool) -> Expr:
    """For an update that is no smaller than `x`, where passes over `x` are cheaper than passes over the indices."""
    totals = (x.widen() if include_self else full(x.shape, 0, dtypes.widened(x.dtype))).copy()
    counts = full(x.shape, int(include_self), torch.int64).copy()
    totals.put(at, value, combine="sum", serial=serial)
    counts.put(at, 1, combine="sum", serial=serial)
    return where(counts.eq(0), x, totals / counts.to(totals.dtype))


def _scatter(x: Expr, dim: int, index: Expr, source: Operand, kind: str | None, include_self: bool = True) -> Expr:
    if not index.numel():
        return x
    x, index = at_least_1d(x), at_least_1d(index)
    at = grid(index.shape)
    if isinstance(source, Expr):
        source = at_least_1d(source).take(*at)
    at[dim] = checked(index, x.shape[dim])
    return update(x, at, source, [dim], kind, include_self)


@rule(aten.scatter.src, aten.scatter.reduce, any_size=True)
@rule(aten.scatter.value, aten.scatter.value_reduce, any_size=True, dynamic=True)
def scatter(x: Expr, dim: int, index: Expr, source: Operand, reduce: str | None = None) -> Expr:
    return _scatter(x, dim, index, source, reduce)


rule(aten.scatter_add, any_size=True)(lambda x, dim, index, source: _scatter(x, dim, index, source, "sum"))
rule(aten.scatter_reduce, any_size=True)(_scatter)


def _slices(
    x: Expr, dim: int, index: Expr, source: Operand, kind: str | None, include_self: bool = True, wrap: bool = False
) -> Expr:
    """Updates whole slices along `dim`."""
    if not index.numel():
        return x
    x = at_least_1d(x)
    return update(x, along(x.shape, dim, index, wrap), source, [dim], kind, include_self)


@rule(aten.index_add, any_size=True)
def index_add(x: Expr, dim: int, index: Expr, source: Expr, alpha: Operand) -> Expr:
    return _slices(x, dim, index, scaled(source, alpha), "sum")


@rule(aten.index_fill.int_Tensor, any_size=True)
@rule(aten.index_fill.int_Scalar, any_size=True, dynamic=True)
def index_fill(x: Expr, dim: int, index: Expr, value: Operand) -> Expr:
    return _slices(x, dim, index, as_number(value, x.dtype) if index.numel() else value, None, wrap=True)


rule(aten.index_copy, any_size=True)(lambda x, dim, index, source: _slices(x, dim, index, source, None))
rule(aten.index_reduce, any_size=True)(_slices)

INDEX_PUTS = (aten.index_put.default, aten._unsafe_index_put.default, aten._index_put_impl.default)
INDEX_PUTS_IN_PLACE = (aten.index_put_.default, aten._index_put_impl_.default)


@rule(*INDEX_PUTS, *INDEX_PUTS_IN_PLACE, any_size=True, when=has_no_mask)
def index_put(x: Expr, indices: Sequence[Expr | None], values: Expr, accumulate: bool, *_: Any) -> Expr:
    if any(index is not None and not index.numel() for index in indices):
        return x
    at, spanned = advanced_indices(x.shape, indices)
    shape = st.broadcast(*(index.shape for index in at))
    values = values.reshape(*st.pad(values.shape[-len(shape) :], len(shape), 1))
    return update(x, at, values, spanned, "sum" if accumulate else None)


@rule(aten.put)
def put(x: Expr, index: Expr, source: Expr, accumulate: bool) -> Expr:
    if index.numel() != source.numel():  # The meta kernel lets this through.
        raise Unsupported("its index and its source differ in size")
    if not index.numel():
        return x
    x = at_least_1d(x)
    at = unravel(checked(index, x.numel(), wrap=True).reshape(-1), x.shape)
    return update(x, at, source.reshape(-1), [0], "sum" if accumulate else None)


def summed_at(
    shape: st.Shape, at: Sequence[Expr], values: Expr, serial: Sequence[int], mask: Any = None, order: Any = None
) -> Expr:
    """The gradient of taking the elements `at` from a tensor of `shape`, laid out in an `order` of dimensions."""
    values = values.widen()
    total = full(shape, 0, values.dtype).copy(st.dense(shape, order))
    total.put(at, values, mask, "sum", serial)
    return total
