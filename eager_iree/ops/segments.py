"""Reductions over runs of given lengths."""

import math
from typing import Any

import torch
from torch import Tensor

from .registry import Unsupported, aten, composite

_SEGMENT_KINDS: dict[str, tuple[str, float]] = {"sum": ("sum", 0), "mean": ("sum", 0), "prod": ("prod", 1)}
_SEGMENT_KINDS |= {"max": ("amax", -math.inf), "min": ("amin", math.inf)}


class _Segments:
    """Elements before the first segment and after the last belong to two extra ones."""

    def __init__(self, x: Tensor, reduce: str, lengths: Any, offsets: Any, axis: int, unsafe: bool) -> None:
        given = lengths if offsets is None else offsets
        valid = given is not None and reduce in _SEGMENT_KINDS and x.is_floating_point()
        if not valid or given.dtype not in (torch.int32, torch.int64) or not 0 < given.ndim <= x.ndim:
            raise Unsupported("it takes floats, and integer lengths or offsets")
        dim = self._dim = given.ndim - 1
        if axis not in (dim, dim - x.ndim) or given.shape[:-1] != x.shape[:dim]:
            raise Unsupported("its segments do not run along its axis")
        if offsets is None:
            offsets = torch.constant_pad_nd(lengths.cumsum(-1), [1, 0])
            if not unsafe and bool(offsets[..., -1].ne(x.shape[dim]).any()):
                raise Unsupported("its lengths do not add up to the size of its axis")
        lengths, trailing = offsets.diff(), [1] * (x.ndim - dim - 1)
        if bool((lengths < 0).any()):
            raise Unsupported("a segment has a negative length")
        places = torch.arange(x.shape[dim]).expand(x.shape[: dim + 1])
        self._numbers = torch.searchsorted(offsets, places, right=True).view(*places.shape, *trailing).expand(x.shape)
        self.lengths = lengths.view(*lengths.shape, *trailing)
        self.shape = (*lengths.shape, *x.shape[dim + 1 :])

    def reduce(self, x: Tensor, kind: str, start: float) -> Tensor:
        dim, count = self._dim, self.shape[self._dim]
        totals = x.new_full((*self.shape[:dim], count + 2, *self.shape[dim + 1 :]), start)
        return totals.scatter_reduce_(dim, self._numbers, x, kind).narrow(dim, 1, count)

    def spread(self, values: Tensor) -> Tensor:
        """Gives each element its segment's value, or zero."""
        margins = [0, 0] * (values.ndim - self._dim - 1) + [1, 1]
        return torch.constant_pad_nd(values, margins).gather(self._dim, self._numbers)


@composite(aten.segment_reduce, data_dependent=True)
def segment_reduce(
    x: Tensor, reduce: str, lengths: Any, indices: Any, offsets: Any, axis: int, unsafe: bool, initial: float | None
) -> Tensor:
    if indices is not None:
        raise Unsupported("it takes lengths or offsets")
    segments, (kind, start) = _Segments(x, reduce, lengths, offsets, axis, unsafe), _SEGMENT_KINDS[reduce]
    totals = segments.reduce(x, kind, start if initial is None else initial)
    if reduce == "mean":
        totals = totals / segments.lengths.clamp_min(0 if initial is None else 1)
    return totals.contiguous()


@composite(aten._segment_reduce_backward, data_dependent=True)
def segment_reduce_backward(
    grad: Tensor, output: Tensor, x: Tensor, reduce: str, lengths: Any, offsets: Any, axis: int, initial: float | None
) -> Tensor:
    segments = _Segments(x, reduce, lengths, offsets, axis, unsafe=True)
    if not grad.shape == output.shape == segments.shape or not grad.dtype == output.dtype == x.dtype:
        raise Unsupported("its gradient does not fit its segments")
    found = segments.spread(grad / segments.lengths if reduce == "mean" else grad)
    if reduce in ("max", "min"):
        wins = x.isnan() | (x == segments.spread(output))
        # PyTorch shares only positive gradients among equal elements.
        found = (found / segments.spread(segments.reduce(wins.int(), "sum", 0))).where(found > 0, found).where(wins, 0)
    elif reduce == "prod":

        def others(flags: Tensor) -> Tensor:
            return segments.spread(segments.reduce(flags.int(), "sum", 0)) > flags

        is_zero, is_nan = x == 0, x.isnan()
        rest = segments.spread(
            segments.reduce(x.masked_fill(is_zero | is_nan, 1), "prod", 1 if initial is None else initial)
        )
        rest = (rest * ~others(is_zero)).masked_fill(others(is_nan), math.nan)
        found = torch.where(is_zero | is_nan, found * rest, segments.spread(grad * output) / x)
    return found.contiguous()
