"""Softmax, and layer, group and batch normalisation, with their gradients."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ..graph.expr import Expr, where
from .moments import Moments, moments, wide_moments
from .registry import aten, composite, rule


@rule(aten._softmax, any_size=True)
def softmax(x: Expr, dim: int, half_to_float: bool = False) -> Expr:
    weights = (x - x.max(dim)).exp()
    return weights * (1 / weights.sum(dim))


def safe_softmax_parts(x: Expr, dim: int) -> tuple[Expr, Expr, Expr]:
    """Two factors of a softmax that has zeros for a row that is all -inf, the second of them one per row; and
    each row's log-sum-exp (zero for such a row)."""
    peak = x.max(dim)
    hidden = peak.eq(-math.inf)
    shift = where(hidden, 0, peak)
    weights = (x - shift).exp()
    total = where(hidden, 1, weights.sum(dim))
    return weights, 1 / total, shift + total.log()


@rule(aten._safe_softmax, any_size=True)
def safe_softmax(x: Expr, dim: int, dtype: Any = None) -> Expr:
    weights, factor, _ = safe_softmax_parts(x.to(dtype or x.dtype), dim)
    return weights * factor


@rule(aten._log_softmax, any_size=True)
def log_softmax(x: Expr, dim: int, half_to_float: bool = False) -> Expr:
    shifted = x - x.max(dim)
    return shifted - shifted.exp().sum(dim).log()


@rule(aten._softmax_backward_data, any_size=True)
def softmax_backward(grad: Expr, y: Expr, dim: int, input_dtype: Any = None) -> Expr:
    return y * (grad - (grad * y).sum(dim))


@rule(aten._log_softmax_backward_data, any_size=True)
def log_softmax_backward(grad: Expr, y: Expr, dim: int, input_dtype: Any = None) -> Expr:
    return grad - y.exp() * grad.sum(dim)


def _affine(x: Expr, weight: Expr | None, bias: Expr | None) -> Expr:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _normalize(x: Expr, found: Moments, eps: float) -> tuple[Expr, Expr, Expr]:
    """The normalised values, the mean and the inverse standard deviation."""
    x = x.widen()
    mean, scale = found.mean.to(x.dtype), 1 / (found.variance.to(x.dtype) + eps).sqrt()
    return (x - mean) * scale, mean, scale


def _normalize_backward(grad: Expr, normal: Expr, scale: Expr, dims: Sequence[int]) -> Expr:
    return (grad - grad.mean(dims) - normal * (grad * normal).mean(dims)) * scale


def _sum_over(x: Expr, dims: Sequence[int]) -> Expr:
    return x.sum(dims) if dims else x


def _masked(wanted: Sequence[bool], *gradients: Expr) -> list[Expr | None]:
    return [gradient if wish else None for wish, gradient in zip(wanted, gradients)]


@rule(aten.native_layer_norm, any_size=True)
def layer_norm(x: Expr, shape: Sequence[int], weight: Expr | None, bias: Expr | None, eps: float) -> Any:
    normal, mean, scale = _normalize(x, moments(x, range(x.ndim - len(shape), x.ndim)), eps)
    return _affine(normal, weight, bias), mean, scale


@rule(aten.native_layer_norm_backward, any_size=True)
def layer_norm_backward(
    grad: Expr, x: Expr, shape: Sequence[int], mean: Expr, scale: Expr, weight: Any, bias: Any, wanted: Any
) -> Any:
    outer, inner = range(x.ndim - len(shape)), range(x.ndim - len(shape), x.ndim)
    normal = (x - mean) * scale
    input_grad = _normalize_backward(_affine(grad.widen(), weight, None), normal, scale, inner)
    return _masked(wanted, input_grad, _sum_over(grad * normal, outer), _sum_over(grad, outer))


def _grouped(x: Expr | None, *shape: int) -> Any:
    return None if x is None else x.reshape(*shape)


def _is_packed(x: torch.Tensor, *_: Any) -> bool:
    """Before 2.14, PyTorch's group norm refuses other layouts, although its meta kernel does not."""
    formats = torch.contiguous_format, torch.channels_last, torch.channels_last_3d
    return any(x.is_contiguous(memory_format=layout) for layout in formats)


def _has_channels_last(x: Expr) -> bool:
    """A group of (batch, group, channel, place) is then too narrow for a vector, so sums go channel by channel."""
    return min(x.shape[2:]) > 1 and x.memory_order().index(3) < x.memory_order().index(2)


def _by_channel(of_group: Expr, each: int) -> Expr:
    return of_group.realize().expand((*of_group.shape[:2], each, 1)).copy()


@rule(aten.native_group_norm, when=_is_packed if torch.__version__ < "2.14" else None)
def group_norm(x: Expr, weight: Any, bias: Any, batch: int, channels: int, area: int, groups: int, eps: float) -> Any:
    each = channels // groups
    x = x.reshape(batch, groups, each, area)
    if _has_channels_last(x):
        own = moments(x.reshape(batch, channels, area), 2)
        means, variances = (part.realize().reshape(batch, groups, each, 1) for part in (own.mean, own.variance))
        between = moments(means, 2)
        mean, scale = between.mean, 1 / (between.variance + variances.mean(2) + eps).sqrt()
        normal = (x - _by_channel(mean, each)) * _by_channel(scale, each)
    else:
        normal, mean, scale = _normalize(x, moments(x, (2, 3)), eps)
    return _affine(normal, _grouped(weight, groups, each, 1), _grouped(bias, groups, each, 1)), mean, scale


@rule(aten.native_group_norm_backward)
def group_norm_backward(
    grad: Expr, x: Expr, mean: Expr, scale: Expr, weight: Any, batch: int, channels: int, area: int, *rest: Any
) -> Any:
    groups, wanted = rest
    shape = (batch, groups, channels // groups, area)
    grad, scale = grad.reshape(*shape).widen(), scale.reshape(batch, groups, 1, 1)
    x, mean, weight = x.reshape(*shape), mean.reshape(*scale.shape), _grouped(weight, *shape[1:3], 1)
    if not _has_channels_last(x):
        normal = (x - mean) * scale
        input_grad = _normalize_backward(_affine(grad, weight, None), normal, scale, (2, 3))
        return _masked(wanted, input_grad, (grad * normal).sum((0, 3)), grad.sum((0, 3)))
    mean, scale = (_by_channel(part, shape[2]) for part in (mean, scale))
    normal = (x - mean) * scale
    sums = [part.sum(3).realize() for part in (grad * normal, grad)]
    slope, level = (_by_channel(_affine(part, weight, None).mean(2) / area, shape[2]) for part in sums)
    input_grad = (_affine(grad, weight, None) - level - normal * slope) * scale
    return _masked(wanted, input_grad, *(part.sum(0) for part in sums))


def _per_channel(x: Expr, *vectors: Expr | None) -> list[Any]:
    shape = (1, x.shape[1]) + (1,) * (x.ndim - 2)
    return [None if v is None or not v.numel() else v.reshape(*shape) for v in vectors]


@rule(aten.native_batch_norm, aten._native_batch_norm_legit.default, any_size=True)
def batch_norm(
    x: Expr, weight: Any, bias: Any, running_mean: Any, running_var: Any, training: bool, momentum: float, eps: float
) -> Any:
    weight, bias, old_mean, old_variance = _per_channel(x, weight, bias, running_mean, running_var)
    if not training:
        scale = _affine(1 / (old_variance + eps).sqrt(), weight, None)
        return _affine((x - old_mean) * scale, None, bias), old_mean, scale
    found = wide_moments(x, (0, *range(2, x.ndim)))
    normal, mean, scale = _normalize(x, found, eps)
    count = x.numel() // x.shape[1]
    for old, new in ((old_mean, mean), (old_variance, found.variance * count / (count - 1))):
        if old is not None:
            old.assign((new * momentum + old * (1 - momentum)).to(old.dtype))
    return _affine(normal, weight, bias), mean, scale


@rule(aten._native_batch_norm_legit.no_stats, any_size=True)
def batch_norm_without_statistics(x: Expr, weight: Any, bias: Any, *rest: Any) -> Any:
    return batch_norm(x, weight, bias, None, None, *rest)


@rule(aten._native_batch_norm_legit_no_training, any_size=True)
def batch_norm_without_training(*args: Any) -> Any:
    x, weight, bias, mean, variance, momentum, eps = args
    return batch_norm(x, weight, bias, mean, variance, False, momentum, eps)


@rule(aten.native_batch_norm_backward, any_size=True)
def batch_norm_backward(grad: Expr, x: Expr, *rest: Any) -> Any:
    *vectors, training, eps, wanted = rest
    weight, running_mean, running_var, mean, scale = _per_channel(x, *vectors)
    if not training:
        mean, scale = running_mean, 1 / (running_var + eps).sqrt()
    dims, grad = (0, *range(2, x.ndim)), grad.widen()
    normal, count = (x - mean) * scale, x.numel() // x.shape[1]
    bias_grad, weight_grad = grad.sum(dims), (grad * normal).sum(dims)
    centred = grad - bias_grad / count - normal * (weight_grad / count) if training else grad
    return _masked(wanted, centred * _affine(scale, weight, None), weight_grad, bias_grad)


@rule(aten._batch_norm_with_update.default, any_size=True)
def batch_norm_with_update(*args: Any) -> Any:
    x, weight, bias, mean, variance, momentum, eps = args
    return *batch_norm(x, weight, bias, mean, variance, True, momentum, eps), None


@rule(aten._batch_norm_no_update, any_size=True)
def batch_norm_without_update(*args: Any) -> Any:
    return *batch_norm_without_training(*args), None


rule(aten.batch_norm_backward, any_size=True)(lambda *args: batch_norm_backward(*args[:-1]))


@composite(aten._native_batch_norm_legit_functional, any_size=True)
def functional_batch_norm(x: torch.Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any) -> Any:
    mean, variance = mean.clone(), variance.clone()
    return *aten._native_batch_norm_legit(x, weight, bias, mean, variance, *rest), mean, variance


def _other_dims(x: Expr, dim: int) -> list[int]:
    return [other for other in range(x.ndim) if other != dim]


@rule(aten._weight_norm_interface, any_size=True)
def weight_norm(direction: Expr, length: Expr, dim: int) -> Any:
    norm = _sum_over(direction * direction, _other_dims(direction, dim)).sqrt()
    return direction * (length.reshape(*norm.shape) / norm), norm


@rule(aten._weight_norm_interface_backward, any_size=True)
def weight_norm_backward(grad: Expr, direction: Expr, length: Expr, norm: Expr, dim: int) -> Any:
    along = _sum_over(grad * direction, _other_dims(direction, dim))
    length, norm = length.reshape(*along.shape), norm.reshape(*along.shape)
    return length / norm * (grad - direction * (along / (norm * norm))), along / norm


def _hidden(x: Expr, mask: Expr, mask_type: int | None) -> Expr:
    """A mask of type 1 hides keys, and has the dimensions (batch, key)."""
    return mask.reshape(x.shape[0], 1, 1, x.shape[3]) if mask_type == 1 and mask.ndim == 2 and x.ndim == 4 else mask


@rule(aten._masked_softmax, any_size=True)
def masked_softmax(x: Expr, mask: Expr, dim: int | None, mask_type: int | None) -> Expr:
    return softmax(where(_hidden(x, mask, mask_type), -math.inf, x), -1 if dim is None else dim)


@rule(aten._masked_softmax_backward, any_size=True)
def masked_softmax_backward(grad: Expr, y: Expr, mask: Expr, dim: int | None) -> Expr:
    return where(mask, 0, softmax_backward(where(mask, 0, grad), where(mask, 0, y), -1 if dim is None else dim))
