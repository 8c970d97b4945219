"""Distances between the rows of matrices, bilinear forms, and their gradients."""

import math
from collections.abc import Sequence
from typing import Any

from ..graph.expr import Expr, full, grid, lift, matmul, where
from .arithmetic import sign
from .elementary import power
from .reductions import vector_norm
from .registry import aten, rule


def _differences(a: Expr, b: Expr) -> Expr:
    return a.unsqueeze(-2) - b.unsqueeze(-3)


@rule(aten._cdist_forward)
def distances(a: Expr, b: Expr, p: float, mode: Any = None) -> Expr:
    return vector_norm(_differences(a, b), p, -1, True) if a.shape[-1] else lift(0, a.dtype)


@rule(aten._euclidean_dist, any_size=True)
def euclidean_distances(a: Expr, b: Expr) -> Expr:
    first, second = ((x * x).sum(-1).realize() for x in (a, b))
    return (matmul(a, b.transpose()) * -2 + first + second.transpose()).maximum(0).sqrt()


@rule(aten._cdist_backward)
def distances_backward(grad: Expr, a: Expr, b: Expr, p: float, found: Expr) -> Expr:
    step, found = _differences(a, b), found.unsqueeze(-1).widen()
    if p in (0, 1):
        slope = sign(step).to(step.dtype) * p
    elif p == 2:
        slope = step / found
    elif math.isinf(p):
        slope = where(step.abs().eq(found), sign(step).to(step.dtype), 0)
    else:
        slope = where(step.eq(0), 0, sign(step) * power(step.abs() / found, lift(p - 1, step.dtype)))
    return where(found.eq(0), 0, slope * grad.unsqueeze(-1)).sum(-2)


def _pairs(count: int) -> tuple[Expr, Expr, Expr]:
    """Row and column, and where their pair comes in the upper triangle's order."""
    row, column = grid((count, count))
    low, high = row.minimum(column), row.maximum(column)
    return row, column, low * (2 * count - 3 - low) // 2 + high - 1


@rule(aten._pdist_forward)
def pair_distances(x: Expr, p: float) -> Expr:
    count = x.shape[0]
    row, column, place = _pairs(count)
    condensed = Expr.blank((count * (count - 1) // 2,), x.dtype)
    condensed.put([place], full((count, count, 1), distances(x, x, p), x.dtype).squeeze(-1), row < column)
    return condensed


@rule(aten._pdist_backward)
def pair_distances_backward(grad: Expr, x: Expr, p: float, found: Expr) -> Expr:
    row, column, place = _pairs(x.shape[0])
    grad, found = (where(row.eq(column), 0, v.take(where(row.eq(column), 0, place))).realize() for v in (grad, found))
    return distances_backward(grad, x, x, p, found)


@rule(aten._trilinear)
def trilinear(*args: Any) -> Expr:
    """Two factors are summed over what the third lacks first, so that a bilinear layer is not cubic twice."""
    rank = args[0].ndim + len(args[3])

    def expanded(x: Expr, dims: Sequence[int]) -> Expr:
        for dim in sorted(dim % rank for dim in dims):
            x = x.unsqueeze(dim)
        return x

    a, b, c = map(expanded, args[:3], args[3:6])
    summed = {dim % rank for dim in args[6]}
    early = [dim for dim in summed if c.shape[dim] == 1]
    partial = (a * b).sum(early).realize() if early else a * b
    late = sorted(summed.difference(early))
    return (partial * c).sum(late) if late else partial * c
