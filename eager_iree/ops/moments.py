"""Means and variances that are exact for a constant row, whatever its length.

A mean that is a sum divided by a count is off by a few units in the last place, and a normalisation magnifies
that without limit. So deviations are summed too, from a first guess at the mean, and their mean corrects it.
"""

import math
from typing import NamedTuple

import torch

from ..graph.expr import Dims, Expr, const, where
from .context import has_float64
from .floats import is_finite


class Moments(NamedTuple):
    """The variance is `spread` in units of `unit` squared, since it may be out of range when its root is not."""

    mean: Expr
    spread: Expr
    unit: Expr | None = None

    @property
    def variance(self) -> Expr:
        return self.spread if self.unit is None else self.spread * self.unit * self.unit

    @property
    def deviation(self) -> Expr:
        return self.spread.sqrt() if self.unit is None else self.spread.sqrt() * self.unit


def _count(x: Expr, dims: Dims) -> int:
    return math.prod(x.shape[dim] for dim in x.dims(dims))


def _share(x: Expr, dims: Dims) -> float:
    return 1 / _count(x, dims) if x.numel() else math.nan


def _finite(guess: Expr) -> Expr:
    return where(is_finite(guess), guess, const(0, guess.dtype))


def _around(guess: Expr, x: Expr, dims: Dims, correction: float) -> Moments:
    """The guess must be finite."""
    total, squares = (x - guess).reductions(dims, ("sum", lambda d: d), ("sum", lambda d: d * d))
    error, freedom = total * _share(x, dims), _count(x, dims) - correction
    # Squares that overflow give infinity, but an infinite element gives NaN.
    squares = where(is_finite(squares), (squares - total * error).abs(), squares + error * const(0, x.dtype))
    return Moments(guess + error, squares * (1 / freedom if freedom > 0 else math.inf))


def moments(x: Expr, dims: Dims) -> Moments:
    """In two passes, with the range of the type that `x` computes in, as in PyTorch's layer and group norm."""
    x = x.widen()
    (guess,) = x.reductions(dims, ("sum", lambda v: v * _share(x, dims)))
    # Rounding may take the guess just out of range.
    high, low = (const(sign * torch.finfo(x.dtype).max, x.dtype) for sign in (1, -1))
    return _around(where(guess < high, where(guess > low, guess, low), high), x, dims, 0)


def wide_moments(x: Expr, dims: Dims, correction: float = 0) -> Moments:
    """For values of any size, as in PyTorch's `var` and batch norm. The results may be float64 when `x` is not."""
    x = x.widen()
    if not x.numel():
        return _around(const(0, x.dtype), x, dims, correction)
    if x.dtype is torch.float32 and not has_float64():
        return _scaled_moments(x, dims, correction)
    # With twice the digits any element is a good enough guess, which saves a pass.
    guess = x = x.plain()
    for dim in x.dims(dims):
        guess = guess.narrow(dim, 0, 1)
    if x.dtype is torch.float64:
        guess = guess + ((x - guess) * _share(x, dims)).sum(dims)
    return _around(_finite(guess).to(torch.float64), x.to(torch.float64), dims, correction)


def _scaled_moments(x: Expr, dims: Dims, correction: float) -> Moments:
    """In float32 alone: the first pass also finds the extremes, and the second scales by a power of two."""
    share = _share(x, dims)
    guess, low, high = x.reductions(dims, ("sum", lambda v: v * share), ("min", lambda v: v), ("max", lambda v: v))
    size = high.maximum(-low)
    one, limit, step = (const(2.0**power, x.dtype) for power in (0, 32, 88))
    huge, tiny = size > limit, size * limit < one
    # Two nodes, so that a long row's guess does not wait for a kernel that stores the factor.
    factor, same = (where(huge, one / step, where(tiny, step, one)) for _ in range(2))
    scaled = _around(_finite(guess.clamp(low, high)) * same, x * factor, dims, correction)
    return Moments(scaled.mean / factor, scaled.spread, one / factor)
