"""Resizing of images in every mode of `interpolate`."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ..core import dtypes
from ..core import strides as st
from ..graph.expr import Expr, arange, where
from .angles import sinc
from .registry import Unsupported, aten, rule
from .taps import Taps, gather_along, spread_along


class Axis(NamedTuple):
    """`size` inputs become `length` outputs, each of which is `scale` inputs wide.

    `fused` says that PyTorch's kernel finds `sources` with a fused multiply-add.
    """

    size: int
    length: int
    scale: float
    corners: bool
    dtype: torch.dtype
    fused: bool = True

    @property
    def outputs(self) -> Expr:
        return arange(self.length, 1, 2).to(self.dtype)

    @property
    def sources(self) -> Expr:
        if self.corners:
            return self.outputs * self.scale
        if self.dtype is torch.float64 or not self.fused or not 2.0**-24 < self.scale < 2.0**24:
            return (self.outputs + 0.5) * self.scale - 0.5
        # In fixed point, so that every device rounds once.
        one = 1 << (24 - math.frexp(self.scale)[1])
        step = int(self.scale * one)
        return (arange(self.length, 1, 2) * (2 * step) + (step - one)).to(self.dtype) * (0.5 / one)


def _axes(sizes: Sequence[int], counts: Sequence[int], settings: Sequence[Any], dtype: torch.dtype) -> list[Axis]:
    """`settings` are the factors that the user gave, after `align_corners` in the modes that have it."""
    dtype = torch.float64 if dtype is torch.float64 else torch.float32
    corners, axes = len(settings) > len(sizes) and settings[0], []
    for size, count, factor in zip(sizes, counts, settings[-len(sizes) :]):
        if corners:
            scale = (size - 1) / (count - 1) if count > 1 else 0.0
        else:
            scale = 1 / factor if factor and factor > 0 else size / count
        axes.append(Axis(size, count, dtypes.convert(scale, dtype), corners, dtype))
    return axes


def _pixel(place: Expr, axis: Axis) -> Taps:
    return Taps(place.to(torch.float32).to(torch.int64).minimum(axis.size - 1))


def _nearest(axis: Axis) -> Taps:
    return _pixel(axis.outputs * axis.scale, axis)


def _nearest_by_sizes(axis: Axis) -> Taps:
    """Some of PyTorch's kernels work in float32, and ignore the given factor when the size stays or doubles."""
    simple = axis.length in (axis.size, 2 * axis.size)
    return _nearest(axis._replace(scale=axis.size / axis.length if simple else axis.scale, dtype=torch.float32))


def _nearest_source(axis: Axis) -> Taps:
    """The pixel that ``nearest-exact`` takes. On an edge between two, rounding decides."""
    return _pixel(axis.sources.maximum(0) + 0.5, axis)


def _under_centre(axis: Axis) -> Taps:
    """The same pixel, as the kernels of `_nearest_by_sizes` round it."""
    return _pixel((axis._replace(dtype=torch.float32).outputs + 0.5) * axis.scale, axis)


def _linear(axis: Axis) -> Taps:
    source = (axis._replace(scale=1.0) if axis.size == axis.length else axis).sources.maximum(0)
    first, tap = _pixel(source, axis).place, arange(2, 0, 2)
    part = (source - first.to(axis.dtype)).clamp(0, 1)
    second = first if axis.size == axis.length else (first + 1).minimum(axis.size - 1)
    return Taps(where(tap.eq(0), first, second), where(tap.eq(0), 1 - part, part))


def cubic_kernel(distance: Expr, a: float = -0.75) -> Expr:
    """Keys's kernel, for a distance that is not negative."""
    near = (distance * (a + 2) - (a + 3)) * distance * distance + 1
    far = ((distance * a - 5 * a) * distance + 8 * a) * distance - 4 * a
    return where(distance <= 1, near, where(distance < 2, far, 0))


def _cubic(axis: Axis) -> Taps:
    first, tap = axis.sources.to(torch.float32).floor().minimum(axis.size - 1), arange(4, 0, 2) - 1
    distance = ((axis.sources - first).clamp(0, 1) - tap.to(axis.dtype)).abs()
    return Taps((first.to(torch.int64) + tap).clamp(0, axis.size - 1), cubic_kernel(distance))


def _antialiased(radius: int, kernel: Callable[[Expr], Expr], axis: Axis) -> Taps:
    stretch = max(axis.scale, 1.0)
    centre, support = (axis.outputs + 0.5) * axis.scale, radius * stretch
    place = (centre - support + 0.5).to(torch.int64).maximum(0) + arange(math.ceil(support) * 2 + 1, 0, 2)
    used = place < (centre + support + 0.5).to(torch.int64).minimum(axis.size)
    weight = where(used, kernel(((place.to(axis.dtype) - centre + 0.5) * (1 / stretch)).abs()), 0).realize()
    total = weight.sum(0)
    return Taps(where(used, place, -1), weight / where(total.eq(0), 1, total))


def _unless_kept(taps: Callable[[Axis], Taps], axis: Axis) -> Taps:
    return _nearest(axis._replace(scale=1.0)) if axis.size == axis.length else taps(axis)


def _passes(axes: Sequence[Axis]) -> list[tuple[int, Axis]]:
    """Axes that shrink come first. The innermost, whose pass costs most for each element, meets the fewest."""
    grows = [(dim, axis) for dim, axis in enumerate(axes, 2) if axis.length >= axis.size]
    return [item for item in enumerate(axes, 2) if item not in grows] + grows[::-1]


def _resize(taps: Callable[[Axis], Taps], x: Expr, counts: Sequence[int], *settings: Any) -> Expr:
    if not x.is_float:
        raise Unsupported("PyTorch interpolates uint8 in fixed point, in a way that depends on the processor")
    for done, (dim, axis) in enumerate(_passes(_axes(x.shape[2:], counts, settings, x.dtype)), 1):
        x = gather_along(x, dim, taps(axis), is_last=done == len(counts))
    return x


def _resize_backward(taps: Callable[[Axis], Taps], grad: Expr, counts: Any, shape: Any, *settings: Any) -> Expr:
    for dim, axis in reversed(_passes(_axes(shape[2:], counts, settings, grad.dtype))):
        grad = spread_along(grad, dim, taps(axis), axis.size)
    return grad


def _pick_backward(taps: Callable[[Axis], Taps], grad: Expr, counts: Any, shape: Any, *settings: Any) -> Expr:
    axes = _axes(shape[2:], counts, settings, grad.dtype)
    if any((axis.length, axis.scale) != (2 * axis.size, 0.5) for axis in axes):
        return _resize_backward(taps, grad, counts, shape, *settings)
    parts = [grad.widen()]
    for dim, axis in enumerate(axes, 2):
        parts = [part.narrow(dim, start, axis.size, 2) for part in parts for start in (0, 1)]
    return functools.reduce(operator.add, parts)


def _pick(taps: Callable[[Axis], Taps], x: Expr, counts: Sequence[int], *settings: Any) -> Expr:
    at = [arange(size, dim, x.ndim) for dim, size in enumerate(x.shape[:2])]
    for dim, axis in enumerate(_axes(x.shape[2:], counts, settings, x.dtype), 2):
        at.append(taps(axis).place.realize().reshape(axis.length, *[1] * (x.ndim - dim - 1)))
    return x.take(*at)


def _pick_nearest(
    special: Callable[[Axis], Taps], general: Callable[[Axis], Taps], x: Expr, counts: Sequence[int], *settings: Any
) -> Expr:
    """PyTorch has one kernel for small or channels-last images, and one for the rest."""
    last = x.ndim > 3 and x.shape[1] > 3 and x.op == "load"
    if last:
        moved = x.movedim(1, -1)
        last = moved.attr.strides == st.significant(moved.shape, st.dense(moved.shape))
    return _pick(special if last or (x.ndim == 4 and sum(counts) <= 128) else general, x, counts, *settings)


for _name, _kernels in {
    "upsample_nearest": (_nearest_by_sizes, _nearest),
    "_upsample_nearest_exact": (_under_centre, _nearest_source),
}.items():
    for _rank in (1, 2, 3):
        rule(getattr(aten, f"{_name}{_rank}d").default)(functools.partial(_pick_nearest, *_kernels))
        rule(getattr(aten, f"{_name}{_rank}d_backward"))(functools.partial(_pick_backward, _kernels[0]))

_ANTIALIASED: dict[str, tuple[int, Callable[[Expr], Expr]]] = {
    "bilinear": (1, lambda d: (1 - d).maximum(0)),
    "bicubic": (2, lambda d: cubic_kernel(d, -0.5)),
    "lanczos": (3, lambda d: where(d < 3, sinc(d) * sinc(d / 3), 0)),
}
for _name, _filter in _ANTIALIASED.items():
    _taps = functools.partial(_antialiased, *_filter)
    rule(getattr(aten, f"_upsample_{_name}2d_aa").default)(
        functools.partial(_resize, functools.partial(_unless_kept, _taps))
    )
    rule(getattr(aten, f"_upsample_{_name}2d_aa_backward"))(functools.partial(_resize_backward, _taps))

for _name in ("linear1d", "bilinear2d", "trilinear3d"):
    rule(getattr(aten, f"upsample_{_name}").default)(functools.partial(_resize, _linear))
    rule(getattr(aten, f"upsample_{_name}_backward"))(functools.partial(_resize_backward, _linear))

rule(aten.upsample_bicubic2d.default)(functools.partial(_resize, _cubic))


@rule(aten.upsample_bicubic2d_backward)
def bicubic_backward(grad: Expr, counts: Sequence[int], shape: Sequence[int], *settings: Any) -> Expr:
    if list(counts) == list(shape[2:]):
        return grad
    return _resize_backward(lambda axis: _cubic(axis._replace(fused=False)), grad, counts, shape, *settings)
