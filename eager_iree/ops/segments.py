"""Reductions over runs of given lengths, and histograms over given edges."""

import math
from typing import Any

import torch
from torch import Tensor

from .registry import Unsupported, aten, composite

_SEGMENT_KINDS: dict[str, tuple[str, float]] = {"sum": ("sum", 0), "mean": ("sum", 0), "prod": ("prod", 1)}
_SEGMENT_KINDS |= {"max": ("amax", -math.inf), "min": ("amin", math.inf)}


@composite(aten.segment_reduce, data_dependent=True)
def segment_reduce(
    x: Tensor, reduce: str, lengths: Any, indices: Any, offsets: Any, axis: int, unsafe: bool, initial: float | None
) -> Tensor:
    given = lengths if offsets is None else offsets
    valid = given is not None and indices is None and reduce in _SEGMENT_KINDS and x.is_floating_point()
    if not valid or given.dtype not in (torch.int32, torch.int64) or not 0 < given.ndim <= x.ndim:
        raise Unsupported("it takes floats, and integer lengths or offsets")
    dim = given.ndim - 1
    if axis not in (dim, dim - x.ndim) or given.shape[:-1] != x.shape[:dim]:
        raise Unsupported("its segments do not run along its axis")
    if offsets is None:
        offsets = torch.constant_pad_nd(lengths.cumsum(-1), [1, 0])
        if not unsafe and bool(offsets[..., -1].ne(x.shape[dim]).any()):
            raise Unsupported("its lengths do not add up to the size of its axis")
    lengths = offsets.diff()
    if bool((lengths < 0).any()):
        raise Unsupported("a segment has a negative length")
    # Elements before the first segment and after the last go to two extra ones.
    places = torch.arange(x.shape[dim]).expand(x.shape[: dim + 1])
    trailing = [1] * (x.ndim - dim - 1)
    segments = torch.searchsorted(offsets, places, right=True).view(*places.shape, *trailing).expand(x.shape)
    kind, start = _SEGMENT_KINDS[reduce]
    count = lengths.shape[-1]
    totals = x.new_full((*x.shape[:dim], count + 2, *x.shape[dim + 1 :]), start if initial is None else initial)
    totals = totals.scatter_reduce_(dim, segments, x, kind).narrow(dim, 1, count)
    if reduce == "mean":
        totals = totals / lengths.clamp_min(0 if initial is None else 1).view(*lengths.shape, *trailing)
    return totals.contiguous()


def _histogram(x: Tensor, edges: Tensor, weight: Tensor | None, density: bool) -> tuple[Tensor, Tensor]:
    """The last bin includes its upper edge."""
    x, bins = x.reshape(-1), len(edges) - 1
    weight = torch.ones_like(x) if weight is None else weight.reshape(-1)
    place = torch.searchsorted(edges, x, right=True).masked_fill_(x == edges[-1], bins)
    counts = x.new_zeros(bins + 2).index_add_(0, place, weight)[1:-1].clone()
    return counts / counts.sum() / edges.diff() if density else counts, edges


composite(aten.histogram.bins_tensor)(_histogram)


@composite(aten.histogram.bin_ct)
def histogram(x: Tensor, bins: int, range: Any, weight: Tensor | None, density: bool) -> tuple[Tensor, Tensor]:
    low, high = range or (map(float, x.aminmax()) if x.numel() else (0.0, 1.0))
    if not math.isfinite(high - low):
        raise Unsupported("the range of its values is not finite")
    margin = 0.5 * (low == high)
    return _histogram(x, torch.linspace(low - margin, high + margin, bins + 1, dtype=x.dtype), weight, density)
