"""Linear maps along one dimension in which each output draws on a few inputs: pooling and resampling.

They are applied one dimension after another, and from small tables, so that all of them share kernels.
"""

from typing import NamedTuple

from ..graph.expr import Expr, grid, where
from .scatter import summed_at


class Taps(NamedTuple):
    """Tables of shape (tap, output). A negative place marks an unused tap; no weight means one."""

    place: Expr
    weight: Expr | None = None


def _placed(table: Expr, dim: int, rank: int) -> Expr:
    shape = [table.shape[0]] + [1] * rank
    shape[dim + 1] = table.shape[1]
    return table.realize().reshape(*shape)


def gather_along(x: Expr, dim: int, taps: Taps) -> Expr:
    place, at = _placed(taps.place, dim, x.ndim), grid(x.shape)
    at[dim] = place.maximum(0)
    values = x.take(*at).widen()
    values = values if taps.weight is None else values * _placed(taps.weight, dim, x.ndim)
    return where(place < 0, 0, values).sum(0).squeeze(0)


def spread_along(grad: Expr, dim: int, taps: Taps, size: int) -> Expr:
    """The transpose of `gather_along`, onto `size` inputs."""
    place, at, grad = _placed(taps.place, dim, grad.ndim), grid(grad.shape), grad.widen()
    at[dim] = place
    values = grad if taps.weight is None else grad * _placed(taps.weight, dim, grad.ndim)
    return summed_at((*grad.shape[:dim], size, *grad.shape[dim + 1 :]), at, values, [0, dim + 1], place >= 0)
