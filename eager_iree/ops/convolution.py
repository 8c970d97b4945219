"""Convolutions and their gradients, as contractions of sliding windows."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from ..core import dtypes
from ..core import strides as st
from ..core.spec import BAND_BYTES, MAX_TAPS, Kind
from ..graph.expr import Expr, contract, full
from ..graph.nodes import Bound
from .context import has_kernel, result
from .registry import aten, rule
from .windows import Geometry, has_channels_last, open_windows, per_dimension, windows, without_zeros

Sizes = Sequence[int]

# With fewer channels than this in a group, a matrix product would leave most of its tile idle.
_MIN_CHANNELS = 4
# The same, where its lanes run along the channels.
_MIN_LANES = 16
_CACHE_LINE = 64


def _contract(a: Expr, b: Expr, count: int, kind: Kind = "windows", bounds: Sequence[Bound] = ()) -> Expr:
    product = contract(a, b, count)
    if product.op == "matmul" and has_kernel(kind):
        product.attr = product.attr._replace(kind=kind, bounds=tuple(bounds))
    return product


def _sum_of_products(a: Expr, b: Expr, count: int, channels: int) -> Expr:
    if channels >= _MIN_CHANNELS:
        return _contract(a, b, count)
    products = a * b
    return products.sum(range(products.ndim - count, products.ndim))


def _layout(shape: st.Shape, channels_last: bool) -> st.Shape:
    """Dense strides for (batch, group, channel, *space)."""
    return st.dense(shape, [0, *range(3, len(shape)), 1, 2] if channels_last else None)


def _has_channels_last_result(rank: int) -> bool:
    return has_channels_last(result().shape, result().strides, rank)


def _laid_out(x: Expr, channels_last: bool) -> Expr:
    x = x.realize()
    either = 1 in (math.prod(x.shape[1:3]), math.prod(x.shape[3:]))
    stays = either or has_channels_last(x.shape, x.attr.strides, x.ndim - 3) == channels_last
    return x if stays else x.copy(_layout(x.shape, channels_last))


def _filters(weight: Expr, rank: int) -> Expr:
    """(group, out, *places, in, *kernel), to go with windows (batch, group, 1, *places, in, *kernel)."""
    return weight.reshape(*weight.shape[:2], *[1] * rank, *weight.shape[2:])


def _patches(view: Expr, rank: int) -> Expr:
    return view.movedim(2, 2 + rank).unsqueeze(2)


def _within_bounds(x: Expr, weight: Expr, geometry: Geometry, kind: Kind) -> Expr:
    """The kernel reads the input where it lies, and supplies the padding itself."""
    rank = len(geometry.counts)
    view, bounds = open_windows(x, geometry)
    if kind == "windows" and geometry.stays_within(x.shape[3:]):
        kind, bounds = "matmul" if geometry.is_pointwise else kind, ()

    def aligned(bound: Bound) -> Bound:
        return bound._replace(place=_patches(Expr.leaf("position", x.dtype, view.shape, bound.place), rank).attr)

    return _contract(_filters(weight, rank), _patches(view, rank), rank + 1, kind, list(map(aligned, bounds)))


def _fits_stencil(x: Expr, geometry: Geometry, channels_last: bool) -> bool:
    """Whether one vector of results needs no more of the input than a stencil's band holds."""
    _, kernel, stride, _, dilation = (list(values[-2:]) for values in geometry)
    spans = [(k - 1) * d + s for k, s, d in zip(kernel, stride, dilation)]
    size = _CACHE_LINE if channels_last else dtypes.widened(x.dtype).itemsize
    area = math.prod(spans[:-1]) * (spans[-1] + _MIN_LANES * stride[-1])
    return math.prod(kernel) <= MAX_TAPS and area * size <= BAND_BYTES


def _stencil(x: Expr, weight: Expr, geometry: Geometry) -> Expr:
    """A stencil always has three dimensions of space."""
    missing, shape = 6 - x.ndim, (*x.shape[:2], weight.shape[1], *geometry.counts)
    if x.attr.strides[1] == 1:
        weight = weight.realize(st.dense(weight.shape, [*range(1, weight.ndim), 0]))
    x, weight = (t.reshape(*t.shape[:3], *[1] * missing, *t.shape[3:]).realize() for t in (x, weight))
    fills = Geometry([1], [1], [1], [0], [1])
    geometry = Geometry(*([*fill] * missing + [*values] for fill, values in zip(fills, geometry)))
    return _within_bounds(x, weight, geometry, "stencil").reshape(*shape)


def _along_channels(x: Expr, weight: Expr, geometry: Geometry) -> Expr:
    """Channels last: the windows are the product's rows, and the sum runs along the channels first."""
    rank = len(geometry.counts)
    patches = windows(x, *geometry).movedim(2, -1).unsqueeze(2)
    weight = weight.realize().movedim(2, -1)
    if 1 not in (weight.attr.strides[1], weight.attr.strides[-1]):
        weight = weight.copy()
    return _contract(_filters(weight, rank), patches, rank + 1, "matmul" if geometry.is_pointwise else "windows")


def _correlate(x: Expr, weight: Expr, counts: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes) -> Expr:
    """x is (batch, group, in, *space) and weight (group, out, in, *kernel); gives (batch, group, out, *counts)."""
    rank, (_, outputs, inputs, *kernel) = len(counts), weight.shape
    geometry = Geometry(counts, kernel, stride, padding, dilation)
    if has_kernel("windows") and x.is_float and x.numel() and weight.numel():
        channels_last = _has_channels_last_result(rank)
        if channels_last and outputs >= _MIN_LANES:
            return _along_channels(_laid_out(x, True), weight, geometry)
        if channels_last and outputs == inputs == 1 and _fits_stencil(x, geometry, True):
            return _stencil(_laid_out(x, True), weight, geometry)
        if outputs < _MIN_CHANNELS and _fits_stencil(x, geometry, False):
            y = _stencil(_laid_out(x, False), weight, geometry)
        else:
            y = _within_bounds(_laid_out(x, False), weight, geometry, "windows")
        # A kernel that only transposes is quicker than scattering each result.
        return y.copy() if channels_last else y
    return _sum_of_products(_filters(weight, rank), _patches(windows(x, *geometry), rank), rank + 1, outputs)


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
    whole = Expr.blank(shape, parts[0][2].dtype, _layout(shape, _has_channels_last_result(len(sizes))))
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
    if not transposed:
        x, padding = without_zeros(x, padding)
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
