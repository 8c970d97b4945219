"""Sorting and order statistics.

The CPU has routines for them. Other kernels have no loops that depend on values, so there an algorithm is a chain of
launches of the same few kernels. Equal elements keep their order, and NaN sorts last.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from ..graph.expr import Expr, arange, const, full, grid, lift, signed_order, where
from ..graph.routines import dense_rows, run_routine
from .context import has_routines
from .indexing import at_least_1d, take_along
from .reductions import extreme, running_extreme
from .registry import aten, rule
from .windows import padded

_STEPS_PER_KERNEL = 4
# `topk` compares all pairs in a row up to this long, and sorts if it is asked for over half as many.
_ALL_PAIRS = 512
# A routine shares its rows among at most this many parts, each with work space for one row.
_PARTS = 32
_FLOAT_BITS = {torch.float32: (torch.int32, 0x7F800000), torch.float64: (torch.int64, 0x7FF0000000000000)}


def bisect(low: Expr, high: Expr, longest: int, is_before: Callable[[Expr], Expr]) -> Expr:
    """The first place from `low` to `high` that `is_before` does not hold for, by binary search.

    No range is over `longest`. `is_before` is also asked about `high`, and its answer is then ignored.
    """
    for _ in range(0, longest.bit_length(), _STEPS_PER_KERNEL):
        for _ in range(_STEPS_PER_KERNEL):
            middle = (low + high) >> const(1, torch.int64)
            onward = is_before(middle) & (low < high)
            low, high = where(onward, middle + const(1, torch.int64), low), where(onward, high, middle)
        low, high = low.copy(), high.copy()
    return low


def sort_keys(x: Expr, descending: bool = False) -> Expr:
    """Integers that compare as the elements sort."""
    keys = signed_order(x) if x.dtype is torch.uint64 else x.widen()
    if x.is_float:
        dtype, infinity = _FLOAT_BITS[keys.dtype]
        bits = keys.bits(dtype)
        size = bits & const(torch.iinfo(dtype).max, dtype)
        keys = where(size > const(infinity, dtype), const(infinity + 1, dtype), where(bits < 0, -size, size))
    return ~keys if descending else keys


def _takes_routine(keys: Expr) -> bool:
    return has_routines() and keys.numel() > 0 and keys.shape[-1] < 1 << 31


def _by_routine(name: str, keys: Expr, count: int, *others: Expr) -> Expr:
    """`count` places in each row."""
    length = keys.shape[-1]
    rows = keys.numel() // length
    each = -(-rows // _PARTS)
    parts, places = -(-rows // each), Expr.blank((rows, count), torch.int64)
    # The gap keeps threads off each other's cache lines.
    space = [Expr.blank((parts, 2 * length + 64), dtype) for dtype in (keys.dtype, torch.int32)]
    inputs = [dense_rows(keys).reshape(rows, length), *(other.reshape(rows) for other in others)]
    run_routine(name, (parts, each, length, rows, count), [dense_rows(inputs[0]), *inputs[1:]], [places, *space])
    return places.reshape(*keys.shape[:-1], count)


def _place_of_rank(keys: Expr, rank: Expr) -> Expr:
    """Where each row has the element that sorting would move to `rank`."""
    rank = rank.expand((*keys.shape[:-1], 1))
    if _takes_routine(keys):
        return _by_routine("select", keys, 1, rank.copy())
    return take_along(sorted_order(keys), -1, rank)


def sorted_order(keys: Expr) -> Expr:
    """The indices that sort the last dimension. Without a routine, a merge sort: each element finds its own place."""
    shape, length = keys.shape, keys.shape[-1]
    if _takes_routine(keys):
        return _by_routine("sort", keys, length)
    keys = keys.reshape(-1, length).copy()
    row, place = grid(keys.shape)
    order = place.expand(keys.shape).copy()
    for level in range((length - 1).bit_length()):
        keys, order = _merge_runs(keys, order, row, place, 1 << level)
    return order.reshape(*shape)


def _merge_runs(keys: Expr, order: Expr, row: Expr, place: Expr, run: int) -> tuple[Expr, Expr]:
    length = keys.shape[1]
    is_second = (place & run).ne(const(0, torch.int64))
    other_start = ((place & -run) ^ run).minimum(length)

    def is_before(at: Expr) -> Expr:
        other = keys.take(row, at.minimum(length - 1))
        return (other < keys) | (is_second & other.eq(keys))

    passed = bisect(other_start, (other_start + run).minimum(length), run, is_before) - other_start
    merged = Expr.blank(keys.shape, keys.dtype), Expr.blank(keys.shape, order.dtype)
    for target, source in zip(merged, (keys, order)):
        target.put([row, (place & ~run) + passed], source)
    return merged


def _largest(keys: Expr, k: int) -> Expr:
    """The places of the `k` largest in each row of a matrix of distinct keys, largest first."""
    (rows, length), row = keys.shape, grid(keys.shape)[0]
    if length <= _ALL_PAIRS:
        rank = (keys.unsqueeze(1) > keys.unsqueeze(2)).sum(2).squeeze(2)
        places = Expr.blank((rows, k), torch.int64)
        places.put([row, rank], arange(length), rank < k)
        return places
    # Split the row into groups: the k groups with the largest maxima hold the k largest keys.
    members = max(2, math.isqrt(length // k))
    groups = length // members + 1
    keys = padded(keys, [0], [members * groups], torch.iinfo(torch.int64).min)
    best = _largest(keys.unflatten(1, members, groups).max(1).squeeze(1).realize(), k)
    candidates = (best.unsqueeze(1) + arange(members, 1, 3) * groups).copy().reshape(rows, -1)
    return candidates.take(row, _largest(keys.take(row, candidates).copy(), k)).copy()


def _by_rows(x: Expr, dim: int, choose: Callable[[Expr], Expr]) -> tuple[Expr, Expr]:
    """The values and the indices that `choose` picks, given `x` with `dim` last."""
    x = at_least_1d(x).movedim(dim, -1)
    indices = choose(x).realize()
    return take_along(x, -1, indices).movedim(-1, dim), indices.movedim(-1, dim)


@rule(aten.sort.default, aten.sort.stable, any_size=True)
def sort(x: Expr, dim: int, descending: bool, stable: Any = None) -> tuple[Expr, Expr]:
    return _by_rows(x, dim, lambda rows: sorted_order(sort_keys(rows, descending)))


@rule(aten.topk, any_size=True)
def topk(x: Expr, k: int, dim: int, largest: bool, is_sorted: bool) -> tuple[Expr, Expr]:
    def choose(rows: Expr) -> Expr:
        length = rows.shape[-1]
        if _takes_routine(rows):
            return _by_routine("sort", sort_keys(rows, largest), k)
        if x.dtype.itemsize == 8 or 2 * k > _ALL_PAIRS or length >= 1 << 31:
            return sorted_order(sort_keys(rows, largest)).narrow(-1, 0, k)
        # The index in the low half makes keys distinct, and puts the first of equal values first.
        keys = (sort_keys(rows, not largest).to(torch.int64) << const(32, torch.int64)) + (length - arange(length))
        return _largest(keys.copy().reshape(-1, length), k).reshape(*rows.shape[:-1], k)

    return _by_rows(x, dim, choose)


@rule(aten.kthvalue, any_size=True)
def kthvalue(x: Expr, k: int, dim: int, keepdim: bool) -> tuple[Expr, Expr]:
    return _by_rows(x, dim, lambda rows: _place_of_rank(sort_keys(rows), lift(k - 1, torch.int64)))


def _median(x: Expr, dim: int, skips_nan: bool) -> tuple[Expr, Expr]:
    def choose(rows: Expr) -> Expr:
        length, numbers = rows.shape[-1], (~rows.isnan()).sum(-1).to(torch.int64)
        middle = (numbers - 1).maximum(0) >> const(1, torch.int64)
        chosen = middle if skips_nan else where(numbers < length, numbers, middle)
        return _place_of_rank(sort_keys(rows), chosen)

    return _by_rows(x, dim, choose)


def _median_of_all(x: Expr, skips_nan: bool) -> Expr:
    return _median(x.reshape(-1), 0, skips_nan)[0] if x.numel() else full((), math.nan, x.dtype)


for _op, _skips in ((aten.median, False), (aten.nanmedian, True)):
    rule(_op.default, any_size=True)(lambda x, skips=_skips: _median_of_all(x, skips))
    rule(_op.dim, any_size=True)(lambda x, dim, keepdim, skips=_skips: _median(x, dim, skips))


@rule(aten.mode, any_size=True)
def mode(x: Expr, dim: int, keepdim: bool) -> tuple[Expr, Expr]:
    """The least of the most frequent values, at its last occurrence."""

    def choose(rows: Expr) -> Expr:
        order, place = sorted_order(sort_keys(rows)), arange(rows.shape[-1])
        values = take_along(rows, -1, order).copy()
        is_first = take_along(values, -1, (place - 1).maximum(0)).ne(values)
        start = running_extreme(where(is_first, place, 0), -1, "max")[0]
        return take_along(order, -1, extreme(place - start, "max", -1)[1])

    return _by_rows(x, dim, choose)
