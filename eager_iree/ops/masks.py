"""Selecting by a mask. Where a result's size depends on the mask, the host reads one count."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..core import dtypes
from ..graph.expr import Expr, arange, concatenate, full, where
from ..graph.routines import dense_rows, run_routine
from .context import check, has_routines, result_layout
from .indexing import has_no_mask, unravel
from .registry import Unsupported, aten, composite, rule
from .scatter import INDEX_PUTS, INDEX_PUTS_IN_PLACE

# A mask is compacted in blocks of this length, each of which a thread can take.
_BLOCK = 8192


def _compacted(mask: Expr, size: int) -> tuple[Expr, Expr]:
    """The first `size` flat places at which a mask is set, and how many there are. The rest is left unwritten."""
    mask = dense_rows(mask.reshape(mask.numel()))
    whole = mask.numel() // _BLOCK
    parts = (
        mask.narrow(0, 0, whole * _BLOCK).reshape(whole, _BLOCK),
        mask.narrow(0, whole * _BLOCK, mask.numel() % _BLOCK),
    )
    counts = concatenate([part.sum(-1).reshape(-1).to(torch.int64) for part in parts], 0)
    ends, places = counts.scan("cumsum", 0).realize(), Expr.blank((size,), torch.int64)
    run_routine("compact", (whole + 1, _BLOCK, mask.numel(), size), [mask, (ends - counts).copy()], [places])
    return places, ends.select(0, whole)


def _running_count(mask: Expr) -> Expr:
    return mask.to(torch.int64).reshape(mask.numel()).scan("cumsum", 0).realize()


@rule(aten.nonzero_static, any_size=True, shape=lambda x, size, fill_value: (size, len(x.shape)))
def nonzero_static(x: Expr, size: int, fill_value: int) -> Expr:
    mask = x.to(torch.bool)
    if has_routines() and x.numel():
        places, count = _compacted(mask, size)
        is_found, found = arange(size) < count, Expr.blank((size, x.ndim), torch.int64, result_layout())
        for dim, at in enumerate(unravel(where(is_found, places, 0), x.shape)):
            found.select(1, dim).assign(where(is_found, at, fill_value))
        return found
    found = full((size, x.ndim), fill_value, torch.int64).copy()
    rows = _running_count(mask).reshape(*x.shape) - 1
    for dim, length in enumerate(x.shape):
        found.put([rows, dim], arange(length, dim, x.ndim), mask & (rows < size))
    return found


def _places(x: Tensor) -> Tensor:
    return torch.nonzero_static(x, size=int(torch.count_nonzero(x)))


def flat_places(mask: Tensor) -> Tensor:
    """Where a mask is set, counting in row-major order."""
    return _places(mask.reshape(-1)).squeeze(1)


@composite(aten.nonzero, data_dependent=True, takes_complex=True)
def nonzero(x: Tensor) -> Tensor:
    """PyTorch lays it out by columns."""
    count = int(torch.count_nonzero(x))
    return torch.nonzero_static(x, size=count, out=torch.empty_strided((count, x.ndim), (1, count), dtype=torch.int64))


@composite(aten.masked_select, data_dependent=True, takes_complex=True)
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    if mask.dtype is not torch.bool:
        raise Unsupported("its mask is not boolean")
    x, mask = torch.broadcast_tensors(x, mask)
    if x.dtype in dtypes.CODED:  # PyTorch has no `take` for them.
        return torch.take(x.view(dtypes.stored(x.dtype)), flat_places(mask)).view(x.dtype)
    return torch.take(x, flat_places(mask))


@rule(aten.masked_scatter, any_size=True)
def masked_scatter(x: Expr, mask: Expr, source: Expr) -> Expr:
    mask = (mask & full(x.shape, True, torch.bool)).realize()
    counts = _running_count(mask)
    check(counts.select(0, mask.numel() - 1) > source.numel(), "its source has too few elements")
    taken = source.reshape(source.numel()).take((counts.reshape(*mask.shape) - 1).maximum(0))
    return where(mask, taken, x)


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _has_mask(*args: Any) -> bool:
    return not has_no_mask(*args)


def _require_fit(x: Tensor, dim: int, mask: Tensor) -> None:
    if not mask.ndim or mask.shape != x.shape[dim : dim + mask.ndim]:
        raise Unsupported("a mask does not have the shape of the dimensions that it indexes")


def _without_masks(x: Tensor, indices: Sequence[Any]) -> list[Tensor | None]:
    expanded: list[Tensor | None] = []
    for index in indices:
        if _is_mask(index):
            _require_fit(x, len(expanded), index)
        expanded += _places(index).unbind(1) if _is_mask(index) else [index]
    return expanded


@composite(aten.index.Tensor, data_dependent=True, takes_complex=True, when=_has_mask)
def index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    return aten.index(x, _without_masks(x, indices))


def _index_put(in_place: bool, x: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool, *_: Any) -> Tensor:
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    (dim, mask), target = given[0], x if in_place else x.clone()
    is_fill = not accumulate and not values.ndim and values.dtype == x.dtype and mask.dtype is torch.bool
    if is_fill and len(given) == 1 and len(indices) + mask.ndim - 1 <= x.ndim:
        _require_fit(x, dim, mask)
        return target.masked_fill_(mask.view(*mask.shape, *[1] * (x.ndim - dim - mask.ndim)), values)
    return aten.index_put_(target, _without_masks(x, indices), values, accumulate)


composite(*INDEX_PUTS, data_dependent=True, takes_complex=True, when=_has_mask)(functools.partial(_index_put, False))
composite(*INDEX_PUTS_IN_PLACE, data_dependent=True, takes_complex=True, when=_has_mask)(
    functools.partial(_index_put, True)
)


@composite(aten.equal, data_dependent=True, takes_complex=True)
def equal(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool(a.eq(b).all())
