"""Padding and sliding windows, for convolution and pooling."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from ..core import strides as st
from ..graph.expr import Expr, Operand, full, grid, where
from ..graph.nodes import Bound, Margins, Place


def per_dimension(values: Sequence[int] | int, count: int) -> list[int]:
    values = [values] if isinstance(values, int) else list(values)
    return values * count if len(values) == 1 else values


def padded(
    x: Expr, before: Sequence[int], sizes: Sequence[int], fill: Operand = 0, strides: st.Shape | None = None
) -> Expr:
    """The last dimensions at `sizes`: moved up by `before`, with `fill` around, and cut to fit. If that takes a copy,
    it has these dense `strides`."""
    first = x.ndim - len(sizes)
    if all(start <= 0 and size - start <= old for start, size, old in zip(before, sizes, x.shape[first:])):
        for dim, (start, size) in enumerate(zip(before, sizes), first):
            x = x.narrow(dim, -start, size)
        return x
    result = target = full((*x.shape[:first], *sizes), fill, x.dtype).copy(strides)
    for dim, (start, size) in enumerate(zip(before, sizes), first):
        skip = max(0, -start)
        count = max(0, min(x.shape[dim], size - start) - skip)
        x, target = x.narrow(dim, skip, count), target.narrow(dim, start + skip, count)
    target.assign(x)
    if isinstance(fill, int | float) and fill == 0 and x.numel():
        result.attr.buffer.margins = Margins(result, x, (*[0] * first, *(max(0, start) for start in before)))
    return result


def without_zeros(x: Expr, padding: list[int]) -> tuple[Expr, list[int]]:
    """If `padded` has just put zeros around the last dimensions of `x`: what it was given, and the whole padding."""
    margins, first = x.attr.buffer.margins if x.op == "load" else None, x.ndim - len(padding)
    if margins is None or (x.shape, x.attr) != (margins.whole.shape, margins.whole.attr):
        return x, padding
    if margins.inner.shape[:first] != x.shape[:first]:
        return x, padding
    return margins.inner, [own + added for own, added in zip(padding, margins.before[first:])]


def _padded_channels_last(x: Expr, before: Sequence[int], sizes: Sequence[int], fill: Operand) -> Expr:
    """As `padded`, in one kernel that copies each place's channels, and keeps them together."""
    first = x.ndim - len(sizes)
    shape = (*x.shape[:first], *sizes)
    at = grid(shape)
    moved = [place - start for place, start in zip(at[first:], before)]
    inside = [(place >= 0) & (place < size) for place, size in zip(moved, x.shape[first:])]
    values = x.take(*at[:first], *(where(fits, place, 0) for fits, place in zip(inside, moved)))
    order = [0, *range(first, x.ndim), *range(1, first)]
    return where(functools.reduce(Expr.__and__, inside), values, fill).to(x.dtype).copy(st.dense(shape, order))


def has_channels_last(shape: st.Shape, strides: st.Shape, rank: int) -> bool:
    """Whether a step along the channels, which come before `rank` dimensions of space, is the shortest there is."""
    moving = [dim for dim, stride in enumerate(st.significant(shape, strides)) if stride and dim]
    in_space = any(dim >= len(shape) - rank for dim in moving)
    return in_space and min(moving, key=lambda dim: abs(strides[dim])) < len(shape) - rank


class Geometry(NamedTuple):
    """How windows slide, for each dimension of space. `padding` comes before the first element."""

    counts: Sequence[int]
    kernel: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]

    @property
    def reach(self) -> list[int]:
        """The sizes that all the windows span."""
        return [(n - 1) * s + (k - 1) * d + 1 for n, k, s, _, d in zip(*self)]

    @property
    def is_pointwise(self) -> bool:
        return {*self.kernel, *self.stride} == {1}

    def stays_within(self, sizes: Sequence[int]) -> bool:
        return all(start <= 0 and span - start <= size for start, span, size in zip(self.padding, self.reach, sizes))


def open_windows(x: Expr, geometry: Geometry) -> tuple[Expr, tuple[Bound, ...]]:
    """A view (..., *counts, *kernel) of windows over a load's last dimensions, which may reach past their ends; and
    for each of those dimensions, the bound that says where they do."""
    rank, first = len(geometry.counts), x.ndim - len(geometry.counts)
    shape = (*x.shape[:first], *geometry.counts, *geometry.kernel)
    bounds, offset, moves = [], x.attr.offset, [*x.attr.strides[:first], *[0] * 2 * rank]
    for dim, (_, _, stride, padding, dilation) in enumerate(zip(*geometry), first):
        steps, step = [0] * len(shape), x.attr.strides[dim]
        steps[dim], steps[dim + rank] = stride, dilation
        bounds.append(Bound(Place(None, -padding, st.significant(shape, steps)), x.shape[dim], step))
        offset, moves[dim], moves[dim + rank] = offset - padding * step, stride * step, dilation * step
    return Expr.leaf("load", x.dtype, shape, x.attr._replace(offset=offset, strides=tuple(moves))), tuple(bounds)


def windows(
    x: Expr,
    counts: Sequence[int],
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    fill: Operand = 0,
) -> Expr:
    """A view (..., *counts, *kernel) of windows over the last dimensions, once padded."""
    geometry, rank = Geometry(counts, kernel, stride, padding, dilation), len(counts)
    keeps_channels = x.op == "load" and has_channels_last(x.shape, x.attr.strides, rank)
    pad = _padded_channels_last if keeps_channels and not geometry.stays_within(x.shape[-rank:]) else padded
    source = pad(x, padding, geometry.reach, fill).realize()
    return open_windows(source, geometry._replace(padding=[0] * rank))[0]
