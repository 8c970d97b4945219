"""Pooling, and its gradients."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from ..graph import dtypes
from ..graph import strides as st
from ..graph.expr import Expr, full, grid, where
from .context import result
from .registry import aten, rule
from .windows import per_dimension, windows


def max_pool(rank: int, x: Expr, kernel: Sequence[int], stride: Any, padding: Any, dilation: Any, _: bool) -> Any:
    kernel, stride, padding, dilation = (per_dimension(v, rank) for v in (kernel, stride or kernel, padding, dilation))
    patches = windows(x, result().shape[-rank:], kernel, stride, padding, dilation, dtypes.lowest(x.dtype)).widen()
    at, sizes, taps = grid(patches.shape), x.shape[-rank:], range(x.ndim, patches.ndim)
    places = [at[i - 2 * rank] * stride[i] + at[i - rank] * dilation[i] - padding[i] for i in range(rank)]
    flat = functools.reduce(Expr.__add__, (place * step for place, step in zip(places, st.dense(sizes))))
    inside = functools.reduce(Expr.__and__, ((place >= 0) & (place < size) for place, size in zip(places, sizes)))
    best = patches.max(taps)
    # The first of equal values wins, but the last NaN, as in PyTorch: NaNs count from -1 downwards.
    flat, area = flat.to(torch.int32), math.prod(sizes)
    rank_of = where(patches.isnan(), -1 - flat, where(inside & patches.eq(best), flat, area)).min(taps)
    return best, where(rank_of < 0, -1 - rank_of, rank_of)


def max_pool_backward(rank: int, grad: Expr, x: Expr, *settings: Any) -> Expr:
    planes, area = math.prod(x.shape[:-rank]), math.prod(x.shape[-rank:])
    grad, indices = grad.widen().reshape(planes, -1), settings[-1].reshape(planes, -1)
    total = full((planes, area), 0, grad.dtype).copy()
    inside = (indices >= 0) & (indices < area)
    total.put([grid(grad.shape)[0], indices], grad, inside, "sum", serial=[1])
    return total


for _rank, _forward, _backward in (
    (2, aten.max_pool2d_with_indices, aten.max_pool2d_with_indices_backward),
    (3, aten.max_pool3d_with_indices, aten.max_pool3d_with_indices_backward),
):
    rule(_forward)(functools.partial(max_pool, _rank))
    rule(_backward)(functools.partial(max_pool_backward, _rank))
