"""Reading elements by index. IREE checks no index, so every rule guards its own."""

from collections.abc import Sequence
from typing import Any

import torch

from ..core import strides as st
from ..core.program import OUT_OF_RANGE
from ..graph.expr import Expr, arange, full, grid, where
from .context import check
from .registry import aten, rule


def checked(index: Expr, size: int, wrap: bool = False) -> Expr:
    """An index that is known to be in range. With `wrap`, negative ones count from the end."""
    index = index.to(torch.int64)
    check((index < (-size if wrap else 0)) | (index >= size), OUT_OF_RANGE)
    return where(index < 0, index + size, index) if wrap else index


def at_least_1d(x: Expr) -> Expr:
    return x if x.ndim else x.reshape(1)


def along(shape: st.Shape, dim: int, index: Expr, wrap: bool = False) -> list[Expr]:
    """An index for each dimension of `shape`: whole slices, at the given places along `dim`."""
    at = grid(shape)
    placed = [1] * len(shape)
    placed[dim] = index.numel()
    at[dim] = checked(index, shape[dim], wrap).reshape(*placed)
    return at


def unravel(flat: Expr, shape: st.Shape) -> list[Expr]:
    """The index along each dimension of `shape` of the elements numbered `flat` in row-major order."""
    at = []
    for size in reversed(shape[1:]):
        at.append(flat % size)
        flat = flat // size
    return [flat, *reversed(at)]


def take_along(x: Expr, dim: int, index: Expr) -> Expr:
    """The elements at `index` along `dim`. It must be in range, and broadcasts in the other dimensions."""
    at = grid(x.shape)
    at[dim] = index
    return x.take(*at)


@rule(aten.index_select, any_size=True)
def index_select(x: Expr, dim: int, index: Expr) -> Expr:
    x = at_least_1d(x)
    return x.take(*along(x.shape, dim, index))


@rule(aten.take, any_size=True)
def take(x: Expr, index: Expr) -> Expr:
    return x.reshape(x.numel()).take(checked(index, x.numel(), wrap=True))


@rule(aten.embedding, any_size=True)
def embedding(weight: Expr, index: Expr, *_: Any) -> Expr:
    return index_select(weight, 0, index)


@rule(aten.embedding_dense_backward, any_size=True)
def embedding_backward(grad: Expr, index: Expr, rows: int, padding: int, by_frequency: bool) -> Expr:
    grad, index = grad.widen().reshape(index.numel(), grad.shape[-1]), index.reshape(index.numel(), 1)
    counted = (index >= 0) & (index < rows) & index.ne(padding)
    if by_frequency:
        counts = full((rows,), 0, grad.dtype).copy()
        counts.put([index], 1, counted, "sum", serial=[0])
        grad = grad / counts.take(where(counted, index, 0))
    total = full((rows, grad.shape[1]), 0, grad.dtype).copy()
    total.put([index, grid(grad.shape)[1]], grad, counted, "sum", serial=[0])
    return total


@rule(aten.gather, any_size=True)
def gather(x: Expr, dim: int, index: Expr, sparse_grad: bool = False) -> Expr:
    x, index = at_least_1d(x), at_least_1d(index)
    at = grid(index.shape)
    at[dim] = checked(index, x.shape[dim])
    return x.take(*at)


def has_no_mask(x: Any, indices: Sequence[Any], *_: Any) -> bool:
    return not any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices)


def advanced_indices(shape: st.Shape, indices: Sequence[Expr | None]) -> tuple[list[Expr], range]:
    """An index for each dimension of `shape`, in the rank of `x[indices]`, and the dimensions there that
    the given indices span. As in NumPy, those come first unless the indices are neighbours."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    span = st.broadcast(*(index.shape for index in given.values()))
    first = min(given) if max(given) - min(given) < len(given) else 0
    rank = len(shape) - len(given) + len(span)
    spanned = range(first, first + len(span))
    free = (dim for dim in range(rank) if dim not in spanned)
    at = []
    for dim, size in enumerate(shape):
        if dim in given:
            placed = st.pad(given[dim].shape + (1,) * (rank - spanned.stop), rank, 1)
            at.append(checked(given[dim], size, wrap=True).reshape(*placed))
        else:
            at.append(arange(size, next(free), rank))
    return at, spanned


@rule(aten.index.Tensor, aten._unsafe_index, any_size=True, when=has_no_mask)
def index(x: Expr, indices: Sequence[Expr | None]) -> Expr:
    return x.take(*advanced_indices(x.shape, indices)[0])
