"""Linear maps along one dimension in which each output draws on a few inputs: pooling and resampling.

They are applied one dimension after another, and from small tables, so that all of them share kernels.
"""

import functools
import operator
from typing import NamedTuple

from ..core import strides as st
from ..graph.expr import Expr, grid, where
from .indexing import take_along
from .scatter import summed_at

# These numbers of taps are written out, which makes an elementwise kernel.
_UNROLLED = (2, 4)


class Taps(NamedTuple):
    """Tables of shape (tap, output). A negative place marks an unused tap; no weight means one."""

    place: Expr
    weight: Expr | None = None


def _placed(table: Expr, dim: int, rank: int) -> Expr:
    shape = [table.shape[0]] + [1] * rank
    shape[dim + 1] = table.shape[1]
    return table.realize().reshape(*shape)


def _order(x: Expr) -> list[int]:
    """How to lay out what is made of the load `x`. Dimensions that it does not move along keep their places."""
    moving = iter(dim for dim in x.memory_order() if x.attr.strides[dim])
    return [next(moving) if stride else dim for dim, stride in enumerate(x.attr.strides)]


def gather_along(x: Expr, dim: int, taps: Taps, is_last: bool = True) -> Expr:
    """Unless this pass `is_last`, its result is stored, laid out as `x` is."""
    x, count = x.realize(), taps.place.shape[0]
    tables = [_placed(table, dim, x.ndim) for table in taps if table is not None]

    def term(place: Expr, weight: Expr | None = None) -> Expr:
        values = take_along(x, dim, place.maximum(0)).widen()
        return where(place < 0, 0, values if weight is None else values * weight)

    if count in _UNROLLED:
        total = functools.reduce(operator.add, (term(*(t.select(0, tap) for t in tables)) for tap in range(count)))
    else:
        total = term(*tables).sum(0)
        total = total.realize(st.dense(total.shape, [0, *(d + 1 for d in _order(x))])).squeeze(0)
    return total if is_last else total.realize(st.dense(total.shape, _order(x)))


def spread_along(grad: Expr, dim: int, taps: Taps, size: int) -> Expr:
    """The transpose of `gather_along`, onto `size` inputs."""
    place, at, order = _placed(taps.place, dim, grad.ndim), grid(grad.shape), _order(grad.realize())
    at[dim] = place
    values = grad.widen() if taps.weight is None else grad * _placed(taps.weight, dim, grad.ndim)
    shape = (*grad.shape[:dim], size, *grad.shape[dim + 1 :])
    return summed_at(shape, at, values, [0, dim + 1], place >= 0, order)
