"""What PyTorch takes apart before torch-mlir sees a graph."""

import math
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch_mlir.extras.fx_decomp_util import get_decomposition_table

from ...compat.torch import Op

aten = torch.ops.aten


def _dropout(x: torch.Tensor, p: float, train: bool | None) -> tuple[torch.Tensor, torch.Tensor]:
    """Draws what PyTorch's CPU kernel draws; its own decomposition takes other numbers from the generator."""
    if train is False or p == 0:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    keep = aten.bernoulli.p(x, 1 - p)
    return x * keep * (0.0 if p == 1 else 1 / (1 - p)), keep != 0


def _variance_and_mean(
    x: torch.Tensor, dim: list[int] | None = None, *, correction: float | None = None, keepdim: bool = False
) -> Any:
    """torch-mlir's own is in float64, which is slow, and which some GPUs lack. Every normalization uses it."""
    if x.dtype is not torch.float32:
        return NotImplemented
    dims = list(dim or range(x.dim()))
    count = math.prod(x.shape[i] for i in dims) - (1 if correction is None else int(correction))
    if not x.dim() or (correction or 0) % 1 or (isinstance(count, int) and count <= 0):
        return NotImplemented
    centred = x - x.mean(dims, keepdim=True)
    return (centred * centred).sum(dims, keepdim=keepdim) / count, x.mean(dims, keepdim=keepdim)


def decompositions(legal: Collection[str] = ()) -> dict[Op, Callable[..., Any]]:
    """torch-mlir's table, without the ops in `legal`, which are named as ``aten.addmm`` or ``aten.add.Tensor``."""
    table = {op: rule for op, rule in get_decomposition_table().items() if not _draws(op)}
    table[aten.native_dropout.default] = _dropout
    table[aten.var_mean.correction] = _variance_and_mean
    return {op: rule for op, rule in table.items() if str(op) not in legal and str(op.overloadpacket) not in legal}


def _draws(op: Op) -> bool:
    return op.overloadpacket in (aten.bernoulli, aten.rand_like, aten.randn_like, aten.uniform, aten.normal_functional)
