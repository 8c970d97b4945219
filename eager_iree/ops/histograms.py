"""Histograms over given edges, in any number of dimensions. The last bin includes its upper edge."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .registry import Unsupported, aten, composite


@composite(aten._histogramdd_from_bin_tensors.default)
def counts_between(points: Tensor, edges: Sequence[Tensor], weight: Tensor | None, density: bool) -> Tensor:
    """Along each dimension, an extra first bin takes the points that are outside."""
    points, shape = points.reshape(math.prod(points.shape[:-1]), len(edges)), [len(own) for own in edges]
    places = None
    for x, own in zip(points.T.contiguous(), edges):
        place = torch.searchsorted(own.contiguous(), x, right=True).clamp_max_(len(own) - 1)
        place *= (x >= own[0]) & (x <= own[-1])
        places = place if places is None else place.add_(places, alpha=len(own))
    if places is None:
        raise Unsupported("its points have no coordinates")
    weight = points.new_ones(len(points)) if weight is None else weight.reshape(-1)
    counts = points.new_zeros(math.prod(shape)).index_add_(0, places, weight).view(shape)
    counts = counts[(slice(1, None),) * len(shape)].clone()
    if density:
        counts /= counts.sum()
        for dim, own in enumerate(edges):
            counts /= own.diff().view(-1, *[1] * (len(shape) - dim - 1))
    return counts


@composite(aten._histogramdd_bin_edges.default)
def even_edges(points: Tensor, bins: Sequence[int], range: Any, **_: Any) -> list[Tensor]:
    edges = []
    for dim, count in enumerate(bins):
        x = points.select(-1, dim)
        low, high = range[2 * dim : 2 * dim + 2] if range else map(float, x.aminmax()) if x.numel() else (0.0, 1.0)
        if not math.isfinite(high - low):
            raise Unsupported("the range of its values is not finite")
        margin = 0.5 * (low == high)
        edges.append(torch.linspace(low - margin, high + margin, count + 1, dtype=x.dtype))
    return edges


@composite(aten._histogramdd_from_bin_cts.default)
def even_counts(points: Tensor, bins: Sequence[int], range: Any, weight: Tensor | None, density: bool) -> Tensor:
    return counts_between(points, even_edges(points, bins, range), weight, density)


@composite(aten.histogram.bins_tensor)
def histogram(x: Tensor, edges: Tensor, weight: Tensor | None, density: bool) -> tuple[Tensor, Tensor]:
    return counts_between(x.unsqueeze(-1), [edges], weight, density), edges


@composite(aten.histogram.bin_ct)
def even_histogram(x: Tensor, bins: int, range: Any, weight: Tensor | None, density: bool) -> tuple[Tensor, Tensor]:
    return histogram(x, even_edges(x.unsqueeze(-1), [bins], range)[0], weight, density)
