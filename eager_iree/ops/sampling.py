"""Sampling of images and volumes at the points of a grid, and its gradients.

Values have the dimensions (*taps, batch, point, channel), with one dimension of taps per axis of the input. With
enough channels to fill a vector, the work is done channels-last, where a tap is a contiguous load.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..core import strides as st
from ..graph.expr import Expr, arange, concatenate, const, full, grid, where
from .interpolation import cubic_kernel
from .registry import aten, rule
from .scatter import summed_at

LINEAR, NEAREST, CUBIC = range(3)
ZEROS, BORDER, REFLECTION = range(3)
_MANY_CHANNELS = 8


class _Axis(NamedTuple):
    """`source` is negative outside the input; `slope` is the derivative of `weight` by the grid's value."""

    source: Expr
    weight: Expr
    slope: Expr


def _confine(place: Expr, size: int, padding: int, corners: bool) -> tuple[Expr, Expr]:
    """A coordinate moved into the input as `padding` says, and the derivative of that."""
    slope = const(1, place.dtype)
    if padding == REFLECTION:
        low, span = (0.0, size - 1) if corners else (-0.5, size)
        distance = (place - low).abs()
        extra = distance - (distance / max(2 * span, 1)).floor() * (2 * span)
        slope = where((extra > span) ^ (place < low), -slope, slope)
        place = extra.minimum(2 * span - extra) + low
    if padding != ZEROS:
        slope = where((place > 0) & (place < size - 1), slope, 0)
        place = where(place > 0, place, 0).minimum(size - 1)
    return place, slope


def _cubic_slope(offset: Expr, a: float = -0.75) -> Expr:
    d = offset.abs()
    slope = where(d <= 1, (d * (3 * a + 6) - (2 * a + 6)) * d, (d * (3 * a) - 10 * a) * d + 8 * a)
    return where(offset < 0, -slope, slope)


def _axis(value: Expr, size: int, dim: int, mode: int, padding: int, corners: bool) -> _Axis:
    scale = (size - 1 if corners else size) / 2
    place = (value + 1) * scale - (0.0 if corners else 0.5)
    if mode == CUBIC:
        tap = (arange(4, dim, value.ndim) - 1).to(value.dtype)
        offset = place - place.floor() - tap
        at = _confine(place.floor() + tap, size, padding, corners)[0]
        weight, slope = where(offset.isnan(), offset, cubic_kernel(offset.abs())), _cubic_slope(offset)
    else:
        place, slope = _confine(place, size, padding, corners)
        if mode == NEAREST:
            at, weight, slope = place.round(), full(place.shape, 1, value.dtype), const(0, value.dtype)
        else:
            upper, part = arange(2, dim, value.ndim).eq(1), place - place.floor()
            at, weight, slope = place.floor() + upper, where(upper, part, 1 - part), where(upper, slope, -slope)
    source = where((at >= 0) & (at < size), at, -1).to(torch.int32 if size < 1 << 31 else torch.int64)
    return _Axis(source.realize(), weight.realize(), slope * scale)


def _axes(x: Expr, points: Expr, *settings: Any) -> list[_Axis]:
    rank = x.ndim - 2
    shape = (*[1] * rank, x.shape[0], math.prod(points.shape[1:-1]), 1)
    values = [points.select(-1, rank - 1 - i).reshape(*shape).widen().copy() for i in range(rank)]
    return [_axis(values[i], x.shape[2 + i], i, *settings) for i in range(rank)]


def _order(x: Expr) -> list[int]:
    """How to lay out a tensor of (batch, channel, ...) for the work."""
    return [0, *range(2, x.ndim), 1] if x.shape[1] >= _MANY_CHANNELS else list(range(x.ndim))


def _laid_out(x: Expr) -> Expr:
    return x.realize(st.dense(x.shape, _order(x)))


def _product(factors: Sequence[Expr]) -> Expr:
    return functools.reduce(operator.mul, factors)


def _places(x: Expr, axes: Sequence[_Axis]) -> tuple[list[Expr], Expr]:
    """Indices into `x` that are all in range, and which of them count."""
    inside = functools.reduce(operator.and_, (axis.source >= 0 for axis in axes))
    batch, _, channel = grid((x.shape[0], 1, x.shape[1]))
    return [batch, channel, *(axis.source.maximum(0) for axis in axes)], inside


@rule(aten.grid_sampler_2d, aten.grid_sampler_3d, aten._grid_sampler_2d_cpu_fallback)
def grid_sample(x: Expr, points: Expr, *settings: Any) -> Expr:
    axes = _axes(x, points, *settings)
    (at, inside), rank = _places(x, axes), len(axes)
    if settings[0] == NEAREST:
        return where(inside, x.take(*at), 0).transpose()
    values = where(inside, _laid_out(x).take(*at), 0) * _product([axis.weight for axis in axes])
    if x.shape[1] >= _MANY_CHANNELS:
        return values.sum(range(rank)).realize().transpose()
    return values.transpose().sum(range(rank))


@rule(aten.grid_sampler_2d_backward, aten.grid_sampler_3d_backward, aten._grid_sampler_2d_cpu_fallback_backward)
def grid_sample_backward(grad: Expr, x: Expr, points: Expr, *settings: Any) -> Any:
    axes, taps = _axes(x, points, *settings[:3]), range(x.ndim - 2)
    at, inside = _places(x, axes)
    grad = _laid_out(grad.reshape(*x.shape[:2], math.prod(grad.shape[2:]))).transpose().widen()
    shares, values = grad * _product([axis.weight for axis in axes]), where(inside, _laid_out(x).take(*at), 0) * grad
    if x.shape[1] >= _MANY_CHANNELS:
        total, pull = summed_at(x.shape, at, shares, [*taps, -2], inside, _order(x)), values.sum(-1).realize()
    else:
        total = summed_at(x.shape, [a.transpose() for a in at], shares.transpose(), [*taps, -1], inside.transpose())
        pull = values.transpose().sum(-2).realize().transpose()
    slopes = [_product([other.slope if other is axis else other.weight for other in axes]) for axis in axes[::-1]]
    return total, concatenate([(pull * slope).sum(taps) for slope in slopes], -1)


@rule(aten.affine_grid_generator)
def affine_grid(theta: Expr, shape: Sequence[int], corners: bool) -> Expr:
    sizes, rank = shape[2:], len(shape) - 2

    def column(number: int) -> Expr:
        return theta.select(-1, number).reshape(shape[0], *[1] * rank, rank).widen()

    points = column(rank)
    for i, size in enumerate(sizes):
        steps = (arange(size, i, rank + 1) * 2 - (size - 1)).to(points.dtype)
        points = points + (steps / max(size - corners, 1)).to(theta.dtype) * column(rank - 1 - i)
    return points.expand((shape[0], *sizes, rank))
