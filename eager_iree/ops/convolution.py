"""Convolutions and their gradients, as contractions of sliding windows."""

import itertools
from collections.abc import Sequence
from typing import Any

from ..graph.expr import Expr, contract, full
from .context import result
from .registry import aten, rule
from .windows import per_dimension, windows

Sizes = Sequence[int]

# With fewer channels than this in a group, a matrix product would leave most of its tile idle.
_MIN_CHANNELS = 3


def _sum_of_products(a: Expr, b: Expr, count: int, channels: int) -> Expr:
    if channels >= _MIN_CHANNELS:
        return contract(a, b, count)
    products = a * b
    return products.sum(range(products.ndim - count, products.ndim))


def _correlate(x: Expr, weight: Expr, counts: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes) -> Expr:
    """x is (batch, group, in, *space) and weight (group, out, in, *kernel); gives (batch, group, out, *counts)."""
    rank = len(counts)
    patches = windows(x, counts, weight.shape[3:], stride, padding, dilation).movedim(2, 2 + rank).unsqueeze(2)
    filters = weight.reshape(*weight.shape[:2], *[1] * rank, *weight.shape[2:])
    return _sum_of_products(filters, patches, rank + 1, weight.shape[1])


def _spread_back(x: Expr, weight: Expr, sizes: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes) -> Expr:
    """The transpose of `_correlate`: x is (batch, group, out, *counts); gives (batch, group, in, *sizes).

    Positions that are equal modulo the stride meet the same taps of the kernel. Each such class is a
    correlation of its own, so no zeros are multiplied.
    """
    weight = weight.transpose(1, 2)
    shape = (*x.shape[:2], weight.shape[1], *sizes)
    parts = []
    for phase in itertools.product(*(range(min(s, n)) for s, n in zip(stride, sizes))):
        filters, counts, before, gaps = weight, [], [], []
        for dim, (first, size, s, p, d) in enumerate(zip(phase, sizes, stride, padding, dilation), 3):
            taps = [k for k in range(weight.shape[dim]) if (first + p - k * d) % s == 0] or [-1]
            apart = taps[1] - taps[0] if len(taps) > 1 else s
            filters = filters.narrow(dim, taps[-1], len(taps) if taps[0] >= 0 else 0, -apart)
            counts.append(-((first - size) // s))
            before.append((taps[-1] * d - first - p) // s)
            gaps.append(apart * d // s)
        if 0 in filters.shape:
            part = full((*shape[:3], *counts), 0, x.dtype).widen()
        else:
            part = _correlate(x, filters, counts, [1] * len(sizes), before, gaps)
        parts.append((phase, counts, part))
    if len(parts) == 1:
        return parts[0][2]
    whole = Expr.blank(shape, parts[0][2].dtype)
    for phase, counts, part in parts:
        target = whole
        for dim, (first, count, s) in enumerate(zip(phase, counts, stride), 3):
            target = target.narrow(dim, first, count, s)
        target.reshape(*part.shape).assign(part)
    return whole


def _weight_gradient(x: Expr, grad: Expr, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes) -> Expr:
    """Gives (group, out, in, *kernel)."""
    rank = len(kernel)
    space, taps = range(3, 3 + rank), range(3 + rank, 3 + 2 * rank)
    patches = windows(x, grad.shape[3:], kernel, stride, padding, dilation).permute(1, 2, *taps, 0, *space)
    grad = grad.permute(1, 2, 0, *space)
    grad = grad.reshape(*grad.shape[:2], *[1] * (rank + 1), *grad.shape[2:])
    return _sum_of_products(grad, patches.unsqueeze(1), rank + 1, grad.shape[1])


def _split(x: Expr, dim: int, groups: int) -> Expr:
    return x.unflatten(dim, groups, x.shape[dim] // groups)


@rule(aten.convolution)
def convolution(x: Expr, weight: Expr, bias: Expr | None, *settings: Any) -> Expr:
    *geometry, transposed, _, groups = settings
    stride, padding, dilation = (per_dimension(values, x.ndim - 2) for values in geometry)
    apply = _spread_back if transposed else _correlate
    y = apply(_split(x, 1, groups), _split(weight, 0, groups), result().shape[2:], stride, padding, dilation)
    return y if bias is None else y + bias.reshape(*y.shape[1:3], *[1] * (y.ndim - 3))


@rule(aten.convolution_backward)
def convolution_backward(grad: Expr, x: Expr, weight: Expr, bias_sizes: Any, *settings: Any) -> Any:
    *geometry, transposed, _, groups, wanted = settings
    geometry = [per_dimension(values, x.ndim - 2) for values in geometry]
    bias_grad = grad.sum((0, *range(2, grad.ndim)))
    grad, x, weight = _split(grad, 1, groups), _split(x, 1, groups), _split(weight, 0, groups)
    apply = _correlate if transposed else _spread_back
    input_grad = apply(grad, weight, x.shape[3:], *geometry) if wanted[0] else None
    pair = (grad, x) if transposed else (x, grad)
    weight_grad = _weight_gradient(*pair, weight.shape[3:], *geometry) if wanted[1] else None
    return input_grad, weight_grad, bias_grad if wanted[2] else None
