"""`EmbeddingBag`: sums, means and maxima of the rows that each bag lists."""

import math
from typing import Any

import torch

from ..core import dtypes
from ..graph.expr import Expr, arange, full, grid, where
from ..graph.routines import dense_rows, run_routine
from .context import check, has_routines, result, writable
from .indexing import checked
from .reductions import vector_norm
from .registry import aten, rule
from .scatter import summed_at

SUM, MEAN, MAX = range(3)


def _bag_of_each(offsets: Expr, length: int) -> Expr:
    """The number of the last offset that is not beyond each position, as a column."""
    starts = summed_at((length,), [offsets], full((), 1, torch.int64), [0], (offsets >= 0) & (offsets < length))
    return (starts.scan("cumsum", 0) - 1).realize().reshape(length, 1)


def _merged(shape: tuple[int, int], start: Any, rows: Expr, values: Expr, used: Expr, kind: str) -> Expr:
    total = full(shape, start, values.dtype).copy()
    total.put([rows, grid(shape)[1]], values, used, kind, serial=[0])
    return total


def _entries(indices: Expr, offsets: Expr, bags: int, padding: int) -> tuple[Expr, Expr, Expr]:
    """Columns with each entry's row and bag, and whether it counts."""
    rows, bag = indices.reshape(indices.numel(), 1).to(torch.int64), _bag_of_each(offsets, indices.numel())
    return rows, bag, (bag >= 0) & (bag < bags) & rows.ne(padding)


def _sizes(bags: int, bag: Expr, used: Expr) -> Expr:
    return _merged((bags, 1), 0, bag, full((), 1, torch.int64), used, "sum")


def _summed_bags(
    table: Expr, rows: Expr, starts: Expr, ends: Expr, weights: Expr | None, shape: tuple[int, int], padding: int
) -> tuple[Expr, Expr]:
    """The sums, and a column with the number of rows in each."""
    totals, sizes = Expr.blank(shape, dtypes.widened(table.dtype)), Expr.blank((shape[0], 1), torch.int64)
    inputs = [table, rows, starts.to(torch.int64), ends, *([] if weights is None else [weights.widen()])]
    run_routine(
        "bags", (shape[0], -(-rows.numel() // shape[0]), shape[1], rows.numel(), padding), inputs, [totals, sizes]
    )
    return totals, sizes


@rule(aten._embedding_bag, aten._embedding_bag_forward_only)
def embedding_bag(
    table: Expr, indices: Expr, offsets: Expr, _: bool, mode: int, __: bool, weights: Any, closed: bool, padding: int
) -> Any:
    shape, length, count = (result().shape[0], table.shape[1]), indices.numel(), offsets.numel()
    ends = where(arange(count) + 1 < count, offsets.take((arange(count) + 1).minimum(count - 1)), length)
    wrong = (offsets > ends) | (arange(count).eq(0) & offsets.ne(0))
    check(wrong | (arange(count).eq(count - 1) & offsets.ne(length)) if closed else wrong, "its offsets are irregular")
    rows, bag, used = _entries(checked(indices, table.shape[0]), offsets, shape[0], padding)
    values, sizes, best = table.take(rows, grid(shape)[1]).widen(), _sizes(shape[0], bag, used), None
    if mode == MAX:
        # Only a first value can be NaN and stay, since later ones must be greater to win.
        position, own = arange(length, 0, 2), bag.clamp(0, shape[0] - 1)
        first = _merged((shape[0], 1), length, bag, position, used, "min").take(own, 0)
        peak = _merged(shape, -math.inf, bag, values, used & (~values.isnan() | position.eq(first)), "max")
        top = peak.take(own, grid(shape)[1])
        winner = _merged(shape, length, bag, position, used & (values.eq(top) | (top.isnan() & values.isnan())), "min")
        output, best = where(sizes > 0, peak, 0), where(sizes > 0, rows.take(winner.minimum(length - 1), 0), 0)
    elif has_routines() and length * shape[0] * table.numel() and table.realize().attr.strides[1] == 1:
        output, sizes = _summed_bags(table, rows, offsets, ends, weights, shape, padding)
        output = output / sizes.maximum(1) if mode == MEAN else output
    else:
        output = _merged(shape, 0, bag, values if weights is None else values * weights.reshape(length, 1), used, "sum")
        output = output / sizes.maximum(1) if mode == MEAN else output
    # Which of the other results PyTorch fills depends on the path that it takes.
    zero = full((), 0, torch.int64)
    bag_sizes = sizes if mode != SUM and result(2).shape == shape[:1] else zero
    return output, bag.minimum(shape[0] - 1), bag_sizes, bag_sizes if best is None else best


@rule(aten._embedding_bag_backward, when=lambda *args: not args[7] and not args[9])
def embedding_bag_backward(grad: Expr, indices: Expr, offsets: Expr, _: Expr, __: Expr, best: Expr, *rest: Any) -> Expr:
    count, mode, weights, padding = rest[0], rest[2], rest[4], rest[5]
    shape, grad = (count, grad.shape[1]), dense_rows(grad).widen()
    rows, bag, used = _entries(indices, offsets, grad.shape[0], padding)
    used, sizes = used & (rows >= 0) & (rows < count), _sizes(grad.shape[0], bag, used)
    if mode == MAX:
        return _merged(shape, 0, best, grad, (sizes > 0) & (best >= 0) & (best < count), "sum")
    values = (grad / sizes.maximum(1) if mode == MEAN else grad).take(where(used, bag, 0), grid(shape)[1])
    values = values if weights is None else values * weights.reshape(indices.numel(), 1)
    return _merged(shape, 0, rows, values, used, "sum")


@rule(aten._embedding_bag_per_sample_weights_backward)
def sample_weights_backward(grad: Expr, table: Expr, indices: Expr, offsets: Expr, *rest: Any) -> Expr:
    rows, bag, used = _entries(checked(indices, table.shape[0]), offsets, grad.shape[0], rest[-1])
    column = grid(table.shape)[1]
    return where(used, grad.take(where(used, bag, 0), column) * table.take(rows, column), 0).sum(1)


@rule(aten.embedding_renorm, aten.embedding_renorm_)
def renormalize(table: Expr, indices: Expr, limit: float, order: float) -> Expr:
    rows, column = checked(indices, table.shape[0], wrap=True).reshape(indices.numel(), 1), grid(table.shape)[1]
    values = table.take(rows, column)
    norm = vector_norm(values, order, 1, True)
    scaled = where(norm > limit, values * (limit / (norm + 1e-7)), values).to(table.dtype).realize()
    target = writable(table)
    target.put([rows, column], scaled, serial=[0])
    return target
