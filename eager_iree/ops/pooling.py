"""Pooling, and its gradients."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..core import dtypes
from ..core import strides as st
from ..graph.expr import Expr, arange, full, grid, where
from .context import check, result
from .indexing import checked
from .registry import aten, composite, rule
from .scatter import summed_at
from .taps import Taps, gather_along, spread_along
from .windows import per_dimension, windows


def max_pool(rank: int, x: Expr, kernel: Sequence[int], stride: Any, padding: Any, dilation: Any, _: bool) -> Any:
    kernel, stride, padding, dilation = (per_dimension(v, rank) for v in (kernel, stride or kernel, padding, dilation))
    patches = windows(x, result().shape[-rank:], kernel, stride, padding, dilation, dtypes.lowest(x.dtype)).widen()
    at = grid(patches.shape)
    places = [at[i - 2 * rank] * stride[i] + at[i - rank] * dilation[i] - padding[i] for i in range(rank)]
    return _best_of(patches, places, x.shape[-rank:])


def _best_of(patches: Expr, places: Sequence[Expr], sizes: st.Shape) -> tuple[Expr, Expr]:
    """The maximum over the last dimensions, and its index in a plane of `sizes`, where it is at `places`."""
    taps = range(patches.ndim - len(sizes), patches.ndim)
    flat = functools.reduce(Expr.__add__, (place * step for place, step in zip(places, st.dense(sizes))))
    inside = functools.reduce(Expr.__and__, ((place >= 0) & (place < size) for place, size in zip(places, sizes)))
    best = patches.max(taps)
    # The first of equal values wins, but the last NaN, as in PyTorch: NaNs count from -1 downwards.
    flat, area = flat.to(torch.int32), math.prod(sizes)
    rank_of = where(patches.isnan(), -1 - flat, where(inside & patches.eq(best), flat, area)).min(taps)
    return best, where(rank_of < 0, -1 - rank_of, rank_of)


def max_pool_backward(rank: int, grad: Expr, x: Expr, *settings: Any) -> Expr:
    planes, area = (math.prod(x.shape[: -rank - 1]), x.shape[-rank - 1]), math.prod(x.shape[-rank:])
    grad, indices = grad.widen().reshape(*planes, -1), settings[-1].reshape(*planes, -1)
    inside, order = (indices >= 0) & (indices < area), (0, 2, 1) if x.memory_order()[-1] == x.ndim - rank - 1 else None
    return summed_at((*planes, area), [*grid(grad.shape)[:2], indices], grad, [2], inside, order)


def _best_at(x: Expr, places: Sequence[Expr]) -> tuple[Expr, Expr]:
    """`places` have the dimensions (*batch, *windows, *taps)."""
    rank = len(places)
    batch = grid(x.shape + (1,) * rank)[: x.ndim - rank]
    return _best_of(x.take(*batch, *places).widen(), places, x.shape[-rank:])


def _adaptive_bounds(size: int, count: int, window: Expr) -> tuple[Expr, Expr, int]:
    """Where a window starts and ends, and the length of the longest."""
    longest = max(-(-(i + 1) * size // count) - i * size // count for i in range(count))
    return window * size // count, (window * size + (size + count - 1)) // count, longest


def _even_windows(sizes: st.Shape, counts: st.Shape) -> list[int] | None:
    """The size of an adaptive pool's windows, if they tile its input."""
    pairs = list(zip(sizes, counts))
    return None if any(size % count for size, count in pairs) else [size // count for size, count in pairs]


def adaptive_max_pool(rank: int, x: Expr, _: Any) -> Any:
    if kernel := _even_windows(x.shape[-rank:], result().shape[-rank:]):
        return max_pool(rank, x, kernel, kernel, [0], [1], False)
    places = []
    for i, (size, count) in enumerate(zip(x.shape[-rank:], result().shape[-rank:])):
        start, end, longest = _adaptive_bounds(size, count, arange(count, i, 2 * rank))
        places.append((start + arange(longest, rank + i, 2 * rank)).minimum(end - 1).realize())
    return _best_at(x, places)


def fractional_max_pool(rank: int, x: Expr, kernel: Any, _: Any, samples: Expr) -> Any:
    samples = samples.narrow(0, 0, x.shape[0]) if x.ndim == rank + 2 else samples.select(0, 0)
    places = []
    for i, (size, count, width) in enumerate(zip(x.shape[-rank:], result().shape[-rank:], per_dimension(kernel, rank))):
        sample = samples.select(-1, 1 - i if rank == 2 else i).reshape(*x.shape[:-rank], *[1] * (2 * rank))
        window, last = arange(count, i, 2 * rank), size - width
        step = (full((), last, x.dtype) / full((), max(count - 1, 1), x.dtype)).to(x.dtype)
        shifted = ((window.to(x.dtype) + sample).to(x.dtype) * step).to(x.dtype)
        start = shifted.to(torch.int64) - (sample * step).to(x.dtype).to(torch.int64)
        start = where(window.eq(count - 1), last, start).realize()
        check((start < 0) | (start > last), "a random sample is outside [0, 1)")
        places.append(start + arange(width, rank + i, 2 * rank))
    return _best_at(x, places)


def max_unpool(rank: int, x: Expr, indices: Expr, *_: Any) -> Expr:
    planes, area = math.prod(x.shape[:-rank]), math.prod(result().shape[-rank:])
    x, indices = x.reshape(planes, -1), checked(indices, area).reshape(planes, -1)
    spread = full((planes, area), 0, x.dtype).copy()
    spread.put([grid(x.shape)[0], indices], x, serial=[1])
    return spread


def _has_channels_last(x: torch.Tensor, *_: Any) -> bool:
    if x.ndim != 4 or x.is_contiguous():
        return False
    order = (1, 3, 2, 0)
    return x.stride(1) > 0 and all(x.stride(a) * x.shape[a] <= x.stride(b) for a, b in itertools.pairwise(order))


# The CPU kernel keeps this layout, and the meta kernel does not.
@composite(aten.max_unpool2d, data_dependent=True, when=_has_channels_last)
def max_unpool_channels_last(x: torch.Tensor, indices: torch.Tensor, size: Sequence[int]) -> torch.Tensor:
    return aten.max_unpool2d(x.contiguous(), indices, size).contiguous(memory_format=torch.channels_last)


def _window_sizes(
    sizes: st.Shape, counts: st.Shape, geometry: Any, with_padding: bool, divisor: int | None
) -> Expr | int:
    if divisor is not None:
        return divisor
    lengths = []
    for window, size, width, step, margin in zip(grid(counts), sizes, *geometry):
        start, reach = window * step - margin, margin if with_padding else 0
        lengths.append((start + width).minimum(size + reach) - start.maximum(-reach))
    return functools.reduce(Expr.__mul__, lengths).to(torch.int32).realize()


def average_pool(rank: int, x: Expr, kernel: Any, stride: Any, padding: Any, _: bool, *divisor: Any) -> Expr:
    kernel, stride, padding = geometry = [per_dimension(v, rank) for v in (kernel, stride or kernel, padding)]
    counts = result().shape[-rank:]
    total = windows(x, counts, kernel, stride, padding, [1] * rank).sum(range(x.ndim, x.ndim + rank))
    sizes = full(counts, _window_sizes(x.shape[-rank:], counts, geometry, *divisor), torch.int32)
    sizes = sizes.reshape(*counts, *[1] * rank)
    return total / sizes if x.is_float else where(sizes.eq(-1), -total, total.quotient(where(sizes.eq(-1), 1, sizes)))


def average_pool_backward(
    rank: int, grad: Expr, x: Expr, kernel: Any, stride: Any, padding: Any, _: bool, *divisor: Any
) -> Expr:
    geometry = [per_dimension(v, rank) for v in (kernel, stride or kernel, padding)]
    sizes = _window_sizes(x.shape[-rank:], grad.shape[-rank:], geometry, *divisor)
    layout = st.dense(grad.shape, grad.memory_order())
    grad = (grad / sizes if grad.is_float else grad.quotient(sizes)).realize(layout)
    for dim, width, step, margin in zip(range(x.ndim - rank, x.ndim), *geometry):
        tap, window = grid((width, grad.shape[dim]))
        place = window * step + tap - margin
        grad = spread_along(grad, dim, Taps(where(place < x.shape[dim], place, -1)), x.shape[dim])
    return grad


def _adaptive_taps(size: int, count: int, dtype: torch.dtype) -> Taps:
    start, end, longest = _adaptive_bounds(size, count, arange(count))
    place = start + arange(longest, 0, 2)
    return Taps(where(place < end, place, -1), (1 / (end - start).to(dtype)).expand(place.shape))


def adaptive_average_pool(rank: int, x: Expr, _: Any, out: Any = None) -> Expr:
    sizes, counts = x.shape[-rank:], result().shape[-rank:]
    if kernel := _even_windows(sizes, counts):
        return windows(x, counts, kernel, kernel, [0] * rank, [1] * rank).mean(range(x.ndim, x.ndim + rank))
    for dim, size, count in zip(range(x.ndim - rank, x.ndim), sizes, counts):
        x = gather_along(x, dim, _adaptive_taps(size, count, dtypes.widened(x.dtype)))
    return x


def adaptive_average_pool_backward(rank: int, grad: Expr, x: Expr) -> Expr:
    if not grad.numel():
        return full(x.shape, 0, x.dtype)
    batch, counts = grad.shape[:-rank], grad.shape[-rank:]
    if kernel := _even_windows(x.shape[-rank:], counts):
        share = (grad.widen() / math.prod(kernel)).reshape(*batch, *(n for count in counts for n in (count, 1)))
        return share.expand((*batch, *itertools.chain(*zip(counts, kernel))))
    for dim in range(x.ndim - rank, x.ndim):
        taps = _adaptive_taps(x.shape[dim], grad.shape[dim], dtypes.widened(x.dtype))
        grad = spread_along(grad, dim, taps, x.shape[dim])
    return grad


_RULES: dict[str, Callable[..., Any]] = {
    "max_pool{}d_with_indices": max_pool,
    "max_pool{}d_with_indices_backward": max_pool_backward,
    "adaptive_max_pool{}d": adaptive_max_pool,
    "adaptive_max_pool{}d_backward": max_pool_backward,
    "fractional_max_pool{}d": fractional_max_pool,
    "fractional_max_pool{}d_backward": max_pool_backward,
    "max_unpool{}d": max_unpool,
    "avg_pool{}d": average_pool,
    "avg_pool{}d_backward": average_pool_backward,
    "_adaptive_avg_pool{}d": adaptive_average_pool,
    "_adaptive_avg_pool{}d_backward": adaptive_average_pool_backward,
}
for _name, _function in _RULES.items():
    for _rank in (2, 3):
        rule(getattr(aten, _name.format(_rank)))(functools.partial(_function, _rank))
# These two reach the dispatcher only in their out= forms.
rule(aten.adaptive_avg_pool2d.out)(functools.partial(adaptive_average_pool, 2))
rule(aten.adaptive_avg_pool3d.out)(functools.partial(adaptive_average_pool, 3))
