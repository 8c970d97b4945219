"""Looking values up, counting them, and finding the distinct ones."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..graph.expr import Expr, Operand, const, lift
from .context import check, result
from .indexing import checked, take_along
from .masks import flat_places
from .promotion import promoted, rounded
from .registry import Unsupported, aten, composite, rule
from .scatter import summed_at
from .sorting import bisect, sort_keys, sorted_order

# `isin` compares with each candidate if there are no more than this, and sorts them otherwise.
_FEW_CANDIDATES = 1024


def _insertion_points(ordered: Expr, values: Expr, right: bool) -> Expr:
    length = ordered.shape[-1]

    def is_before(at: Expr) -> Expr:
        found = take_along(ordered, -1, at.minimum(length - 1))
        return ~(found > values if right else found >= values)

    return bisect(const(0, torch.int64), lift(length, torch.int64), length, is_before).expand(values.shape)


@rule(aten.searchsorted, any_size=True)
def searchsorted(
    ordered: Expr, values: Operand, right: bool, side: str | None = None, sorter: Expr | None = None, **_: Any
) -> Expr:
    if sorter is not None:
        ordered = take_along(ordered, -1, checked(sorter, ordered.shape[-1]))
    ordered, values = promoted(ordered, values)
    return _insertion_points(ordered.realize(), lift(values, ordered.dtype), right or side == "right")


rule(aten.bucketize, any_size=True)(lambda values, boundaries, **options: searchsorted(boundaries, values, **options))


@rule(aten.isin, any_size=True)
def isin(elements: Operand, candidates: Operand, assume_unique: bool, invert: bool) -> Expr:
    x, pool = promoted(elements, candidates)
    pool = pool.reshape(pool.numel())
    if pool.numel() <= _FEW_CANDIDATES:
        found = x.unsqueeze(-1).eq(pool).any(-1)
    else:
        keys = sort_keys(pool).realize()
        order = sorted_order(keys)
        place = _insertion_points(keys.take(order).copy(), sort_keys(x), right=False)
        found = pool.take(order.take(place.minimum(pool.numel() - 1))).eq(x)
    return ~found if invert else found


@rule(aten.histc)
def histc(x: Expr, bins: int, low: float, high: float) -> Expr:
    if low != high and not 0 < high - low < math.inf:
        raise Unsupported("its range is not finite")
    x, near = x.widen().reshape(x.numel()), functools.partial(rounded, dtype=x.dtype)
    first, last = near(low), near(high)
    if low == high and x.numel():
        first, last = x.min(), x.max()
        check(~(last - first < math.inf), "the range of its values is not finite")
    if low == high:
        margin = first.eq(last).to(x.dtype)
        first, last = near(first - margin), near(last + margin)
    # Each step is rounded, which decides the bin of a value near an edge.
    place = near(near(near(x - first) * near(bins)) / near(last - first)).to(torch.int64).clamp(0, bins - 1)
    counts = summed_at((bins,), [place], const(1, torch.int64), [0], (x >= first) & (x <= last))
    return counts.to(result().dtype)


@composite(aten.bincount, data_dependent=True)
def bincount(x: Tensor, weights: Tensor | None, minlength: int) -> Tensor:
    fits = weights is None or weights.shape == x.shape
    if x.ndim != 1 or x.is_floating_point() or x.dtype is torch.bool or minlength < 0 or not fits:
        raise Unsupported("it takes a vector of integers, and as many weights")
    if not len(x):
        return torch.zeros(minlength, dtype=torch.int64)
    least, most = x.aminmax()
    if int(least) < 0:
        raise Unsupported("it counts a negative number")
    if weights is None:
        weights = torch.ones(1, dtype=torch.int64).expand(x.shape)
    elif weights.dtype is not torch.float32:
        weights = weights.double()
    return weights.new_zeros(max(int(most) + 1, minlength)).index_add_(0, x.long(), weights)


@composite(aten.repeat_interleave.Tensor, data_dependent=True)
def repeat_interleave(repeats: Tensor, output_size: int | None) -> Tensor:
    if repeats.ndim != 1 or repeats.dtype not in (torch.int32, torch.int64):
        raise Unsupported("its repeats are not a vector of integers")
    if not len(repeats):
        return torch.empty_like(repeats)
    ends = repeats.cumsum(0)
    total = int(ends[-1])
    if output_size not in (None, total) or int(repeats.min()) < 0:
        raise Unsupported("its repeats are negative, or do not add up to output_size")
    # An element's source is the number of runs that end at or before it.
    marks = torch.zeros(total + 1, dtype=repeats.dtype).index_add_(0, ends, torch.ones_like(repeats))
    return marks[:total].cumsum(0, dtype=repeats.dtype)


def _runs(rows: Tensor, inverse: bool, counts: bool) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """For the runs of equal slices along the first dimension: one of each, each slice's run, their lengths."""
    count = len(rows)
    # The end of the last run is marked too.
    starts = torch.ones(count + 1, dtype=torch.bool)
    if count > 1:
        differs = rows[1:].ne(rows[:-1])
        starts[1:count] = differs.reshape(count - 1, -1).any(1) if rows.ndim > 1 else differs
    edges = flat_places(starts)
    runs = starts[:count].cumsum(0).sub_(1) if inverse else None
    return rows[edges[:-1]], runs, edges[1:] - edges[:-1] if counts else None


def _distinct(rows: Tensor, inverse: bool, counts: bool) -> tuple[Tensor, Tensor | None, Tensor | None]:
    if rows.ndim == 1:
        rows, order = rows.sort(stable=True)
    else:
        order = torch.arange(len(rows))
        for column in reversed(rows.reshape(len(rows), math.prod(rows.shape[1:])).unbind(1)):
            order = order.index_select(0, column[order].argsort(stable=True))
        rows = rows[order]
    values, runs, lengths = _runs(rows, inverse, counts)
    return values, None if runs is None else torch.empty_like(runs).index_copy_(0, order, runs), lengths


def _unique(find: Any, x: Tensor, dim: int | None, inverse: bool, counts: bool) -> Sequence[Tensor]:
    nothing = torch.empty(0, dtype=torch.int64)
    if dim is None:
        values, runs, lengths = find(x.reshape(-1), inverse or counts, counts)
        return values, runs.view(x.shape) if inverse or counts else nothing, lengths if counts else nothing.clone()
    if not -x.ndim <= dim < x.ndim or (not x.numel() and (x.shape[dim] or x.shape.count(0) > 1)):
        raise Unsupported("its dimension is out of range, or another is empty")
    if not x.numel():
        return x.new_empty(x.shape), nothing, nothing.clone()
    values, runs, lengths = find(x.movedim(dim, 0), True, True)
    return values.movedim(0, dim), runs, lengths


_UNIQUES: dict[Any, Callable[..., Sequence[Tensor]]] = {
    aten._unique: lambda x, _, inverse: _unique(_distinct, x, None, inverse, False)[:2],
    aten._unique2: lambda x, _, inverse, counts: _unique(_distinct, x, None, inverse, counts),
    aten.unique_dim: lambda x, dim, _, inverse, counts: _unique(_distinct, x, dim, inverse, counts),
    aten.unique_consecutive: lambda x, inverse, counts, dim: _unique(_runs, x, dim, inverse, counts),
    aten.unique_dim_consecutive: lambda x, dim, inverse, counts: _unique(_runs, x, dim, inverse, counts),
}
for _op, _function in _UNIQUES.items():
    composite(_op, data_dependent=True)(_function)
