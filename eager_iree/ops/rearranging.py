"""Ops that move elements by a pattern: padding, flipping, rolling, triangles and patches."""

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ..core import dtypes
from ..core import strides as st
from ..graph.expr import Expr, Operand, arange, full, grid, where
from .context import result, result_layout
from .indexing import at_least_1d
from .registry import aten, rule
from .scatter import summed_at
from .windows import padded, per_dimension, windows

# A row that keeps this many elements is worth kernels of its own for its ends.
_LONG_MIDDLE = 16
# An end this narrow would leave lanes idle, and is written column by column.
_NARROW_END = 4


@rule(aten.constant_pad_nd, prologue=True)
def constant_pad(x: Expr, pad: Sequence[int], value: Operand) -> Expr:
    return padded(x, pad[::2][::-1], result().shape[x.ndim - len(pad) // 2 :], value, result_layout())


def _reflected(place: Expr, size: int) -> Expr:
    return (size - 1 - (size - 1 - place.abs()).abs()).maximum(0)


def _replicated(place: Expr, size: int) -> Expr:
    return place.clamp(0, size - 1)


def _pieces(
    fold: Callable[[Expr, int], Expr], shape: st.Shape, whole: Expr, pad: Sequence[int]
) -> Iterator[tuple[Expr, list[Expr]]]:
    """Parts of the padded tensor, and where their elements come from. The middle of each row is a plain slice."""
    at = grid(whole.shape)
    for back, before in enumerate(pad[::2], 1):
        at[-back] = fold(at[-back] - before, shape[-back])
    length, before = whole.shape[-1], pad[0]
    start, stop = max(before, 0), min(before + shape[-1], length)
    if stop - start < _LONG_MIDDLE or whole.attr.strides[-1] != 1:
        yield whole, at
        return
    yield whole.narrow(-1, start, stop - start), [*at[:-1], arange(stop - start) + (start - before)]
    ends = [(0, start), (stop, length - stop)]
    if max(start, length - stop) <= _NARROW_END:
        ends = [(column, 1) for first, count in ends for column in range(first, first + count)]
    for first, count in ends:
        yield whole.narrow(-1, first, count), [*at[:-1], fold(arange(count) + (first - before), shape[-1])]


def _pad(fold: Callable[[Expr, int], Expr], x: Expr, pad: Sequence[int]) -> Expr:
    whole = Expr.blank(result().shape, x.dtype, result_layout())
    for piece, at in _pieces(fold, x.shape, whole, pad):
        piece.assign(x.take(*at))
    return whole


def _pad_backward(fold: Callable[[Expr, int], Expr], grad: Expr, x: Expr, pad: Sequence[int]) -> Expr:
    total = full(x.shape, 0, dtypes.widened(grad.dtype)).copy(result_layout())
    grad = grad.realize(st.dense(grad.shape, st.order_of(result_layout())))
    for piece, at in _pieces(fold, x.shape, grad, pad):
        is_slice = at[-1].op == "position"
        total.put(at, piece, combine="sum", serial=range(-len(pad) // 2, -is_slice))
    return total


for _name, _fold in (("reflection", _reflected), ("replication", _replicated)):
    for _rank in (1, 2, 3):
        rule(getattr(aten, f"{_name}_pad{_rank}d"))(functools.partial(_pad, _fold))
        rule(getattr(aten, f"{_name}_pad{_rank}d_backward"))(functools.partial(_pad_backward, _fold))


@rule(aten.flip, any_size=True)
def flip(x: Expr, dims: Sequence[int]) -> Expr:
    return functools.reduce(Expr.flip, dims, at_least_1d(x))


@rule(aten.roll, any_size=True)
def roll(x: Expr, shifts: Sequence[int], dims: Sequence[int]) -> Expr:
    if not dims:
        x, dims = x.reshape(-1), [0]
    moves = list(zip(shifts, dims))
    # Two dimensions at a time, which makes four blocks.
    for first in range(0, len(moves), 2):
        rolled = Expr.blank(x.shape, x.dtype, result_layout() if x.shape == result().shape else None)
        totals = collections.Counter[int]()
        for shift, dim in moves[first : first + 2]:
            totals[dim % x.ndim] += shift
        blocks = [(rolled, x)]
        for dim, shift in totals.items():
            moved, kept = shift % x.shape[dim], x.shape[dim] - shift % x.shape[dim]
            blocks = [
                (target.narrow(dim, to, count), source.narrow(dim, start, count))
                for target, source in blocks
                for to, start, count in ((0, kept, moved), (moved, 0, kept))
                if count
            ]
        for target, source in blocks:
            target.assign(source)
        x = rolled
    return x


def _repeated_shape(x: Any, repeats: Sequence[int]) -> list[int]:
    return [size * count for size, count in zip(st.pad(x.shape, len(repeats), 1), repeats)]


@rule(aten.repeat, any_size=True, shape=_repeated_shape)
def repeat(x: Expr, repeats: Sequence[int]) -> Expr:
    sizes = st.pad(x.shape, len(repeats), 1)
    return x.reshape(*(n for size in sizes for n in (1, size))).expand(
        [n for pair in zip(repeats, sizes) for n in pair]
    )


def _diagonals(x: Expr) -> Expr:
    """Each element's diagonal: zero for the main one, and positive above it."""
    row, column = grid(x.shape)[-2:]
    return column - row


rule(aten.tril, any_size=True)(lambda x, diagonal: where(_diagonals(x) <= diagonal, x, False))
rule(aten.triu, any_size=True)(lambda x, diagonal: where(_diagonals(x) >= diagonal, x, False))


def _triangle_indices(lower: bool, rows: int, columns: int, offset: int, **_: Any) -> Expr:
    row, column = grid((rows, columns))
    inside = column - row <= offset if lower else column - row >= offset
    found = Expr.blank(result().shape, row.dtype)
    # Each row's first column, and where its entries start.
    first = (row + offset).clamp(0, columns) * int(not lower)
    counts = (row + (offset + 1)).clamp(0, columns) if lower else columns - first
    place = (counts.scan("cumsum", 0) - counts - first).realize() + column
    found.put([0, place], row, inside)
    found.put([1, place], column, inside)
    return found


rule(aten.tril_indices)(functools.partial(_triangle_indices, True))
rule(aten.triu_indices)(functools.partial(_triangle_indices, False))


@rule(aten.unfold_backward)
def unfold_backward(grad: Expr, shape: Sequence[int], dim: int, size: int, step: int) -> Expr:
    if not shape:
        return grad.sum()
    *at, tap = grid(grad.shape)
    at[dim] = at[dim] * step + tap
    return summed_at(tuple(shape), at, grad, [dim % len(shape), -1])


def _patch_counts(sizes: Sequence[int], *settings: Sequence[int]) -> list[int]:
    return [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, d, p, s in zip(sizes, *settings)]


@rule(aten.im2col)
def im2col(x: Expr, *settings: Sequence[int]) -> Expr:
    kernel, dilation, padding, stride = (per_dimension(values, 2) for values in settings)
    counts = _patch_counts(x.shape[-2:], kernel, dilation, padding, stride)
    return windows(x, counts, kernel, stride, padding, dilation).movedim(-4, -1).movedim(-4, -1)


@rule(aten.col2im)
def col2im(x: Expr, sizes: Sequence[int], *settings: Sequence[int]) -> Expr:
    if not x.numel():
        return full(result().shape, 0, x.dtype)
    kernel, dilation, padding, stride = (per_dimension(values, 2) for values in settings)
    x = x.reshape(-1, *kernel, *_patch_counts(sizes, kernel, dilation, padding, stride))
    at = grid(x.shape)
    row, column = (at[1 + i] * dilation[i] + at[3 + i] * stride[i] - padding[i] for i in range(2))
    inside = (row >= 0) & (row < sizes[0]) & (column >= 0) & (column < sizes[1])
    return summed_at((x.shape[0], *sizes), [at[0], row, column], x, range(1, 5), inside)


@rule(aten.pixel_shuffle)
def pixel_shuffle(x: Expr, factor: int) -> Expr:
    return x.unflatten(-3, x.shape[-3] // factor**2, factor, factor).movedim(-4, -2).movedim(-4, -1)


@rule(aten.pixel_unshuffle)
def pixel_unshuffle(x: Expr, factor: int) -> Expr:
    x = x.reshape(*x.shape[:-2], x.shape[-2] // factor, factor, x.shape[-1] // factor, factor)
    return x.movedim(-3, -4).movedim(-1, -3)


@rule(aten.channel_shuffle, aten.native_channel_shuffle)
def channel_shuffle(x: Expr, groups: int) -> Expr:
    return x.unflatten(1, groups, x.shape[1] // groups).transpose(1, 2)
