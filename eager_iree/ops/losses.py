"""Loss functions and their gradients."""

from typing import Any

import torch

from ..graph.expr import Expr, const, grid, where
from .indexing import checked
from .registry import aten, rule

NONE, MEAN, SUM = range(3)


def reduced(losses: Expr, reduction: int) -> Expr:
    return losses if reduction == NONE else losses.mean() if reduction == MEAN else losses.sum()


def _classes(x: Expr, target: Expr, weight: Expr | None, ignored: int) -> tuple[Expr, Expr, Expr, Expr]:
    """The scores as (batch, class, ...); and in that rank each target, whether it counts, and its weight."""
    x = x if x.ndim > 1 else x.unsqueeze(0)
    target = target.reshape(x.shape[0], 1, *x.shape[2:]).to(torch.int64)
    counted = target.ne(ignored)
    target = checked(where(counted, target, 0), max(x.shape[1], 1))
    factor = const(1, x.dtype) if weight is None else weight.reshape(-1).take(target)
    return x, target, counted, where(counted, factor, 0)


@rule(aten.nll_loss_forward, aten.nll_loss2d_forward, any_size=True)
def nll_loss(x: Expr, target: Expr, weight: Expr | None, reduction: int, ignored: int) -> Any:
    batched = x.ndim > 1
    x, target, counted, factor = _classes(x, target, weight, ignored)
    at = grid(x.shape)
    at[1] = target
    losses = where(counted, -x.take(*at) * factor, 0)
    if reduction == NONE:
        return losses, const(0, x.dtype) if batched else factor
    return losses.sum() / factor.sum() if reduction == MEAN else losses.sum(), factor.sum()


@rule(aten.nll_loss_backward, aten.nll_loss2d_backward, any_size=True)
def nll_loss_backward(
    grad: Expr, x: Expr, target: Expr, weight: Expr | None, reduction: int, ignored: int, total: Expr
) -> Expr:
    x, target, counted, factor = _classes(x, target, weight, ignored)
    grad = grad.reshape(*target.shape) if reduction == NONE else grad.reshape()
    grad = grad / total.reshape() if reduction == MEAN else grad
    return where(counted & grid(x.shape)[1].eq(target), -grad * factor, 0)


@rule(aten.mse_loss, any_size=True)
def mse_loss(x: Expr, target: Expr, reduction: int) -> Expr:
    error = x - target
    return reduced(error * error, reduction)


@rule(aten.mse_loss_backward, any_size=True)
def mse_loss_backward(grad: Expr, x: Expr, target: Expr, reduction: int) -> Expr:
    return (x - target) * (2 / x.numel() if reduction == MEAN else 2.0) * grad
