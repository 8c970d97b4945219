"""Loss functions and their gradients."""

from typing import Any

import torch

from ..core import dtypes
from ..graph.expr import Expr, const, grid, where
from .context import check
from .elementary import log1p, sigmoid, softplus
from .indexing import checked
from .promotion import common_dtype, rounded
from .registry import aten, rule
from .scatter import summed_at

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


def _spread(grad: Expr, x: Expr, reduction: int) -> Expr:
    """The gradient of each element's loss."""
    return grad / x.numel() if reduction == MEAN else grad.widen()


@rule(aten.mse_loss_backward, any_size=True)
def mse_loss_backward(grad: Expr, x: Expr, target: Expr, reduction: int) -> Expr:
    return (x - target) * 2 * _spread(grad, x, reduction)


def _setting(value: float, dtype: torch.dtype, rounded_for: torch.dtype) -> Expr:
    """PyTorch's kernel rounds this number for one of the half types, and keeps it in float32 for the other."""
    return rounded(value, dtype if dtype is rounded_for else dtypes.widened(dtype))


@rule(aten.huber_loss, any_size=True)
def huber_loss(x: Expr, target: Expr, reduction: int, delta: float) -> Expr:
    size, limit = (x - target).abs(), _setting(delta, common_dtype(x, target), torch.bfloat16)
    return reduced(where(size < limit, size * size * 0.5, (size - limit * 0.5) * limit), reduction)


@rule(aten.huber_loss_backward, any_size=True)
def huber_loss_backward(grad: Expr, x: Expr, target: Expr, reduction: int, delta: float) -> Expr:
    limit = rounded(delta, common_dtype(x, target))
    return (x - target).maximum(-limit).minimum(limit) * _spread(grad, x, reduction)


@rule(aten.smooth_l1_loss, any_size=True)
def smooth_l1_loss(x: Expr, target: Expr, reduction: int, beta: float) -> Expr:
    size, limit = (x - target).abs(), _setting(beta, common_dtype(x, target), torch.float16)
    return reduced(where(size < limit, size * size * 0.5 / limit, size - limit * 0.5), reduction)


@rule(aten.smooth_l1_loss_backward, any_size=True)
def smooth_l1_loss_backward(grad: Expr, x: Expr, target: Expr, reduction: int, beta: float) -> Expr:
    return ((x - target) / beta).clamp(-1, 1) * _spread(grad, x, reduction)


@rule(aten.soft_margin_loss, any_size=True)
def soft_margin_loss(x: Expr, target: Expr, reduction: int) -> Expr:
    return reduced(log1p((-x * target).exp()), reduction)


@rule(aten.soft_margin_loss_backward, any_size=True)
def soft_margin_loss_backward(grad: Expr, x: Expr, target: Expr, reduction: int) -> Expr:
    return -target * sigmoid(-x * target) * _spread(grad, x, reduction)


def _weighted(x: Expr, weight: Expr | None) -> Expr:
    return x if weight is None else x * weight


@rule(aten.binary_cross_entropy, any_size=True)
def binary_cross_entropy(x: Expr, target: Expr, weight: Expr | None, reduction: int) -> Expr:
    target = target.reshape(*x.shape) if target.numel() == x.numel() else target
    check(~((x >= 0) & (x <= 1) & (target >= 0) & (target <= 1)), "a probability is outside [0, 1]")
    losses = (target - 1) * log1p(-x).maximum(-100) - target * x.log().maximum(-100)
    return reduced(_weighted(losses, weight), reduction)


@rule(aten.binary_cross_entropy_backward, any_size=True)
def binary_cross_entropy_backward(grad: Expr, x: Expr, target: Expr, weight: Expr | None, reduction: int) -> Expr:
    target = target.reshape(*x.shape) if target.numel() == x.numel() else target
    return _weighted(_spread(grad, x, reduction) * (x - target) / ((1 - x) * x).maximum(1e-12), weight)


@rule(aten.binary_cross_entropy_with_logits, any_size=True)
def binary_cross_entropy_with_logits(x: Expr, target: Expr, weight: Any, positive: Any, reduction: int) -> Expr:
    surprise = _weighted(softplus(-x), None if positive is None else (positive - 1) * target + 1)
    return reduced(_weighted((1 - target) * x + surprise, weight), reduction)


def _rows(x: Expr) -> Expr:
    return x if x.ndim == 2 else x.reshape(1, x.numel())


def _margins(x: Expr, target: Expr, margin: float, weight: Expr | None) -> tuple[Expr, Expr, Expr]:
    """By how much each wrong class comes too near, which class is right, and each row's factor."""
    x = _rows(x)
    row, column = grid(x.shape)
    target = checked(target.reshape(x.shape[0], 1), x.shape[1])
    factor = _weighted(const(1, x.dtype) / x.shape[1], None if weight is None else weight.reshape(-1).take(target))
    excess = margin - x.take(row, target) + x
    return where(column.ne(target) & (excess > 0), excess, 0), column.eq(target), factor


@rule(aten.multi_margin_loss, any_size=True)
def multi_margin_loss(x: Expr, target: Expr, p: int, margin: float, weight: Expr | None, reduction: int) -> Expr:
    excess, _, factor = _margins(x, target, margin, weight)
    return reduced((excess if p == 1 else excess * excess).sum(1) * factor, reduction)


def _row_gradients(grad: Expr, x: Expr, reduction: int) -> Expr:
    return grad.reshape(-1, 1) / (_rows(x).shape[0] if reduction == MEAN else 1)


@rule(aten.multi_margin_loss_backward, any_size=True)
def multi_margin_loss_backward(
    grad: Expr, x: Expr, target: Expr, p: int, margin: float, weight: Expr | None, reduction: int
) -> Expr:
    excess, right, factor = _margins(x, target, margin, weight)
    slope = (excess > 0).to(excess.dtype) if p == 1 else excess * 2
    return where(right, -slope.sum(1), slope) * factor * _row_gradients(grad, x, reduction)


def _label_margins(x: Expr, target: Expr) -> tuple[Expr, Expr]:
    """The excess for each (row, right class, wrong class), and how often each class is listed as right."""
    x, target = _rows(x), _rows(target)
    check((target < -1) | (target >= x.shape[1]), "a target is out of range")
    row, column = grid(x.shape)
    listed = column < where(target < 0, column, x.shape[1]).min(1)
    counts = summed_at(x.shape, [row, target], const(1, x.dtype), [1], listed)
    excess = 1 - x.unsqueeze(2) + x.unsqueeze(1)
    return where((counts.unsqueeze(2) > 0) & counts.unsqueeze(1).eq(0) & (excess > 0), excess, 0), counts


@rule(aten.multilabel_margin_loss_forward, any_size=True)
def multilabel_margin_loss(x: Expr, target: Expr, reduction: int) -> Any:
    excess, counts = _label_margins(x, target)
    return reduced((excess * counts.unsqueeze(2)).sum((1, 2)) / counts.shape[1], reduction), counts > 0


@rule(aten.multilabel_margin_loss_backward, any_size=True)
def multilabel_margin_loss_backward(grad: Expr, x: Expr, target: Expr, reduction: int, _: Expr) -> Expr:
    excess, counts = _label_margins(x, target)
    pairs = where(excess > 0, counts.unsqueeze(2), 0)
    slope = pairs.sum(1).squeeze(1) - pairs.sum(2).squeeze(2)
    return slope / counts.shape[1] * _row_gradients(grad, x, reduction)
