"""Linear maps along one dimension in which each output draws on a few inputs: pooling and resampling.

They are applied one dimension after another, and from small tables, so that all of them share kernels.
"""

from typing import NamedTuple

from ..graph.expr import Expr, full, grid, where


class Taps(NamedTuple):
    """Tables of shape (tap, output). A negative index marks an unused tap; no weight means one."""

    index: Expr
    weight: Expr | None = None


def _placed(table: Expr, dim: int, rank: int) -> Expr:
    shape = [table.shape[0]] + [1] * rank
    shape[dim + 1] = table.shape[1]
    return table.realize().reshape(*shape)


def gather_along(x: Expr, dim: int, taps: Taps) -> Expr:
    index, at = _placed(taps.index, dim, x.ndim), grid(x.shape)
    at[dim] = index.maximum(0)
    values = x.take(*at).widen()
    values = values if taps.weight is None else values * _placed(taps.weight, dim, x.ndim)
    return where(index < 0, 0, values).sum(0).squeeze(0)


def spread_along(grad: Expr, dim: int, taps: Taps, size: int) -> Expr:
    """The transpose of `gather_along`, onto `size` inputs."""
    index, at, grad = _placed(taps.index, dim, grad.ndim), grid(grad.shape), grad.widen()
    at[dim] = index
    total = full((*grad.shape[:dim], size, *grad.shape[dim + 1 :]), 0, grad.dtype).copy()
    values = grad if taps.weight is None else grad * _placed(taps.weight, dim, grad.ndim)
    total.put(at, values, index >= 0, "sum", serial=[0, dim + 1])
    return total
