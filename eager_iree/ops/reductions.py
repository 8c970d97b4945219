"""Reductions and scans. Rules keep the reduced dimensions; the result's shape drops them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..core import strides as st
from ..graph.expr import Dims, Expr, arange, concatenate, const, full, grid, lift, where
from ..graph.pairs import F, choose
from ..graph.routines import dense_rows, run_routine
from .context import has_routines, result
from .elementary import log1p, power
from .indexing import at_least_1d, take_along
from .moments import wide_moments
from .registry import aten, rule


def _accumulated(x: Expr) -> Expr:
    return x.to(result().dtype).widen()


@rule(aten.sum, any_size=True)
def total(x: Expr, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Expr:
    return _accumulated(x).sum(dim)


@rule(aten.mean, any_size=True)
def mean(x: Expr, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Expr:
    return (x.widen() if x.is_float and result().dtype is not torch.float64 else _accumulated(x)).mean(dim)


@rule(aten.prod, any_size=True)
def prod(x: Expr, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Expr:
    return _accumulated(x).reduce("prod", dim)


rule(aten.amax, aten.max.default, any_size=True)(lambda x, dim=None, keepdim=False: x.max(dim))
rule(aten.amin, aten.min.default, any_size=True)(lambda x, dim=None, keepdim=False: x.min(dim))
rule(aten.any, any_size=True)(lambda x, dim=None, keepdim=False: x.to(torch.bool) if dim == [] else x.any(dim))
rule(aten.all, any_size=True)(lambda x, dim=None, keepdim=False: x.to(torch.bool) if dim == [] else x.all(dim))


def extreme(x: Expr, kind: str, dim: Dims) -> tuple[Expr, Expr]:
    """The ``max`` or ``min``, and the flat index of its first occurrence. NaN beats every number."""
    x, dims = x.widen(), x.dims(dim)
    best = x.reduce(kind, dims)
    flat = const(0, torch.int64)
    if dims:
        places, steps = grid(x.shape), st.dense([x.shape[d] for d in dims])
        flat = sum((places[d] * step for d, step in zip(dims[1:], steps[1:])), places[dims[0]] * steps[0])
    length = math.prod(x.shape[d] for d in dims)
    return best, where(x.eq(best) | x.isnan(), flat, length).min(dims)


rule(aten.max.dim, any_size=True)(lambda x, dim, keepdim: extreme(x, "max", dim))
rule(aten.min.dim, any_size=True)(lambda x, dim, keepdim: extreme(x, "min", dim))
rule(aten.argmax, any_size=True)(lambda x, dim, keepdim: extreme(x, "max", dim)[1])
rule(aten.argmin, any_size=True)(lambda x, dim, keepdim: extreme(x, "min", dim)[1])


@rule(aten.var_mean.correction, any_size=True)
def var_mean(x: Expr, dim: Dims, correction: float | None, keepdim: bool) -> tuple[Expr, Expr]:
    found = wide_moments(x, dim, 1 if correction is None else correction)
    return found.variance, found.mean


@rule(aten.std_mean.correction, any_size=True)
def std_mean(x: Expr, dim: Dims, correction: float | None, keepdim: bool) -> tuple[Expr, Expr]:
    found = wide_moments(x, dim, 1 if correction is None else correction)
    return found.deviation, found.mean


rule(aten.var.correction, any_size=True)(lambda *args, **kwargs: var_mean(*args, **kwargs)[0])
rule(aten.std.correction, any_size=True)(lambda *args, **kwargs: std_mean(*args, **kwargs)[0])


@rule(aten.linalg_vector_norm, any_size=True)
def vector_norm(x: Expr, order: float, dim: Dims, keepdim: bool, dtype: Any = None) -> Expr:
    size = _accumulated(x).abs()
    if order and all(x.shape[d] == 1 for d in x.dims(dim)):
        return size
    if order == 2:
        return (size * size).sum(dim).sqrt()
    if order in (0, 1):
        return (size if order else size.ne(0).to(size.dtype)).sum(dim)
    if math.isinf(order):
        return size.reduce("max" if order > 0 else "min", dim)
    return power(power(size, lift(order, size.dtype)).sum(dim), lift(1 / order, size.dtype))


@rule(aten.linalg__powsum, any_size=True)
def sum_of_powers(x: Expr, order: float, dim: Dims, keepdim: bool, dtype: Any = None) -> Expr:
    size = _accumulated(x).abs()
    return (size if order == 1 else size * size if order == 2 else power(size, lift(order, size.dtype))).sum(dim)


def _scanned(x: Expr, kind: str, dim: int) -> Expr:
    x = _accumulated(x)
    return (x.to(torch.float64) if result().dtype is torch.float32 else x).scan(kind, dim)


rule(aten.cumsum, any_size=True)(lambda x, dim, dtype: _scanned(x, "cumsum", dim))
rule(aten.cumprod, any_size=True)(lambda x, dim, dtype: _scanned(x, "cumprod", dim))


def doubling_scan(state: Sequence[Expr], dim: int, merge: Callable[..., Sequence[Expr]]) -> Sequence[Expr]:
    """A scan by any associative `merge(*earlier, *later)`, in one launch for each doubling of its reach."""
    shape = state[0].shape
    place = arange(shape[dim], dim, len(shape))
    state = [part.expand(shape).copy() for part in state]
    for level in range((shape[dim] - 1).bit_length()):
        back = place - (1 << level)
        merged = merge(*(take_along(part, dim, back.maximum(0)) for part in state), *state)
        state = [where(back < 0, old, new).copy() for old, new in zip(state, merged)]
    return state


def halving_fold(x: F, merge: Callable[[F, F], F]) -> F:
    """Reduces the last dimension to one element by any associative `merge`. Each launch halves the length."""
    while (length := x.shape[-1]) > 1:
        *at, place = grid((*x.shape[:-1], (length + 1) // 2))
        first, second = x.take(*at, place * 2), x.take(*at, (place * 2 + 1).minimum(length - 1))
        x = choose(place * 2 + 1 < length, merge(first, second), first).copy()
    return x


@rule(aten.hash_tensor, any_size=True)
def xor_of_bits(x: Expr, dim: Dims, keepdim: bool, mode: int) -> Expr:
    dims, words = x.dims(dim), x.to(torch.float64).bits(torch.int64) if x.is_float else x.to(torch.int64)
    rows = words.permute(*(d for d in range(x.ndim) if d not in dims), *dims).reshape(math.prod(result().shape), -1)
    return halving_fold(rows, Expr.__xor__) if rows.numel() else full((), 0, torch.int64)


def _along_rows(
    name: str, dim: int, inputs: Sequence[Expr], results: Sequence[torch.dtype], *options: str
) -> list[Expr]:
    """The results of a routine that runs along `dim`."""
    moved = [dense_rows(x.movedim(dim, -1)) for x in inputs]
    shape = moved[0].shape
    rows = math.prod(shape[:-1]), shape[-1]
    outputs = [Expr.blank(rows, dtype) for dtype in results]
    run_routine(name, rows, [dense_rows(x.reshape(*rows)) for x in moved], outputs, *options)
    return [output.reshape(*shape).movedim(-1, dim) for output in outputs]


def running_extreme(x: Expr, dim: int, kind: str) -> Sequence[Expr]:
    """The ``max`` or ``min`` so far, and its place. The last of equal values wins, and NaN beats every number."""

    def merge(old: Expr, old_place: Expr, new: Expr, new_place: Expr) -> Sequence[Expr]:
        replaced = new.isnan() | (new >= old if kind == "max" else new <= old)
        return where(replaced, new, old), where(replaced, new_place, old_place)

    x = at_least_1d(x).widen()
    if has_routines():
        return tuple(_along_rows("running_extreme", dim, [x], [x.dtype, torch.int64], kind))
    return tuple(doubling_scan([x, grid(x.shape)[dim]], dim, merge))


rule(aten.cummax, any_size=True)(lambda x, dim: running_extreme(x, dim, "max"))
rule(aten.cummin, any_size=True)(lambda x, dim: running_extreme(x, dim, "min"))


@rule(aten.logcumsumexp, aten._logcumsumexp, any_size=True)
def logcumsumexp(x: Expr, dim: int) -> Expr:
    def ratio(a: Expr, b: Expr) -> Expr:
        return where(a.eq(b), 0, -(a - b).abs()).exp()

    x = at_least_1d(x).widen()
    if not has_routines():
        return doubling_scan([x], dim, lambda a, b: [a.maximum(b) + log1p(ratio(a, b))])[0]
    # Sums are kept relative to the greatest value so far, and without that value's own term.
    rows = x.movedim(dim, -1)
    first = full((*rows.shape[:-1], 1), -math.inf, x.dtype)
    peak = running_extreme(rows, -1, "max")[0]
    before = concatenate([first, peak.narrow(-1, 0, rows.shape[-1] - 1)], -1)
    term = ratio(rows, before)
    (rest,) = _along_rows("recurrence", -1, [where(rows > before, term, 1), term], [x.dtype])
    return (peak + log1p(rest)).movedim(-1, dim)


@rule(aten.logsumexp, any_size=True)
def logsumexp(x: Expr, dim: Dims, keepdim: bool) -> Expr:
    x = _accumulated(x)
    peak = x.max(dim)
    peak = where(peak.abs().eq(math.inf), 0, peak)
    return (x - peak).exp().sum(dim).log() + peak


@rule(aten.nansum, any_size=True)
def nansum(x: Expr, dim: Dims, keepdim: bool, dtype: Any = None) -> Expr:
    return total(where(x.isnan(), 0, x) if x.is_float else x, dim)


@rule(
    aten.norm.Scalar, aten.norm.ScalarOpt_dtype, aten.norm.ScalarOpt_dim, aten.norm.ScalarOpt_dim_dtype, any_size=True
)
def norm(x: Expr, order: float | None, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Expr:
    return vector_norm(x, 2 if order is None else order, dim, keepdim)


def renorm_factor(x: Expr, order: float, dim: int, limit: float) -> Expr:
    size = vector_norm(x, order, [other for other in range(x.ndim) if other != dim % x.ndim], True)
    return where(size > limit, limit / (size + 1e-7), 1)


rule(aten.renorm, any_size=True)(lambda x, *settings: x * renorm_factor(x, *settings))


@rule(aten.aminmax, any_size=True)
def both_extremes(x: Expr, dim: Dims, keepdim: bool) -> Sequence[Expr]:
    return tuple(x.reductions(dim, ("min", lambda v: v), ("max", lambda v: v)))


rule(aten.count_nonzero, any_size=True)(lambda x, dim: x.to(torch.bool).to(torch.int64).sum(dim))
rule(aten.trace, any_size=True)(lambda x: total(x.take(*[arange(min(x.shape))] * 2)))
rule(aten._is_all_true, any_size=True)(Expr.all)
rule(aten._is_any_true, any_size=True)(Expr.any)
