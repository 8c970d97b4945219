"""Padding and sliding windows, for convolution and pooling."""

from collections.abc import Sequence

from ..core import strides as st
from ..graph.expr import Expr, Operand, full


def per_dimension(values: Sequence[int] | int, count: int) -> list[int]:
    values = [values] if isinstance(values, int) else list(values)
    return values * count if len(values) == 1 else values


def padded(x: Expr, before: Sequence[int], sizes: Sequence[int], fill: Operand = 0) -> Expr:
    """The last dimensions at `sizes`: moved up by `before`, with `fill` around, and cut to fit."""
    first = x.ndim - len(sizes)
    if all(start <= 0 and size - start <= old for start, size, old in zip(before, sizes, x.shape[first:])):
        for dim, (start, size) in enumerate(zip(before, sizes), first):
            x = x.narrow(dim, -start, size)
        return x
    result = target = full((*x.shape[:first], *sizes), fill, x.dtype).copy()
    for dim, (start, size) in enumerate(zip(before, sizes), first):
        skip = max(0, -start)
        count = max(0, min(x.shape[dim], size - start) - skip)
        x, target = x.narrow(dim, skip, count), target.narrow(dim, start + skip, count)
    target.assign(x)
    return result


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
    sizes = [(n - 1) * s + (k - 1) * d + 1 for n, k, s, d in zip(counts, kernel, stride, dilation)]
    source = padded(x, padding, sizes, fill).realize()
    first, strides = x.ndim - len(sizes), source.attr.strides
    moves = [stride * by for group in (stride, dilation) for stride, by in zip(strides[first:], group)]
    shape: st.Shape = (*x.shape[:first], *counts, *kernel)
    return Expr.leaf("load", x.dtype, shape, source.attr._replace(strides=(*strides[:first], *moves)))
