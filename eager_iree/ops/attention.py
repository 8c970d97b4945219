"""Scaled dot-product attention, and its gradient."""

import math
from typing import Any

from ..graph.expr import Expr, arange, contract, matmul, where
from .normalization import safe_softmax_parts, softmax_backward
from .registry import aten, rule


def _by_group(x: Expr, groups: int) -> Expr:
    """(batch, key head, query head within it, position, feature)."""
    return x.unflatten(1, groups, x.shape[1] // groups) if x.shape[1] > 1 else x.unsqueeze(1)


def _scores(query: Expr, key: Expr, mask: Expr | None, causal: bool, scale: float) -> Expr:
    scores = matmul(query, key.transpose()) * scale
    if mask is not None:
        scores = scores + (_by_group(mask, key.shape[1]) if mask.ndim == 4 else mask)
    # Every key is visible unless the call is causal: one kernel serves both.
    reach = 0 if causal else key.shape[-2]
    visible = arange(key.shape[-2]) - arange(query.shape[-2], 0, 2) <= reach
    return where(visible, scores, -math.inf)


def _scale(query: Expr, scale: float | None) -> float:
    return 1 / math.sqrt(query.shape[-1]) if scale is None else scale


@rule(aten._scaled_dot_product_flash_attention_for_cpu, any_size=True)
def attention(
    query: Expr, key: Expr, value: Expr, dropout: float, causal: bool, attn_mask: Any, scale: float | None
) -> Any:
    query, key, value = (_by_group(x, key.shape[1]) for x in (query, key, value))
    weights, log_total = safe_softmax_parts(_scores(query, key, attn_mask, causal, _scale(query, scale)), -1)
    return matmul(weights.to(value.dtype), value), log_total


@rule(aten._scaled_dot_product_flash_attention_for_cpu_backward, any_size=True)
def attention_backward(*args: Any, attn_mask: Any, scale: float | None) -> Any:
    *tensors, _, causal = args
    grad, query, key, value, _, log_total = (_by_group(x, tensors[2].shape[1]) for x in tensors)
    factor, dtype = _scale(query, scale), query.dtype
    weights = (_scores(query, key, attn_mask, causal, factor) - log_total.unsqueeze(-1)).exp().realize()
    score_grad = (softmax_backward(matmul(grad, value.transpose()), weights, -1) * factor).to(dtype).realize()

    def over_queries(per_key: Expr, per_feature: Expr) -> Expr:
        left, right = (x.realize().movedim(-1, 2) for x in (per_key, per_feature))
        return contract(left.unsqueeze(3), right.unsqueeze(2), 2)

    return matmul(score_grad, key), over_queries(score_grad, query), over_queries(weights.to(dtype), grad)
