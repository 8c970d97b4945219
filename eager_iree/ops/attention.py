"""Scaled dot-product attention, and its gradient.

Each is one kernel on a device that has that kind. Other devices, and wide heads, take separate products: there, long
sequences run a block of queries at a time, so that memory grows with the length and not its square, and a
causal block skips the keys that it cannot see.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..core import dtypes
from ..core.spec import MAX_HEAD_SIZE
from ..graph.expr import Expr, arange, attention_dot, attention_kernel, attention_sum, contract, full, matmul, where
from ..graph.nodes import Anchor
from .context import has_attention_kernel, result, result_layout
from .normalization import safe_softmax_parts
from .registry import aten, rule

# The most scores that a block has, unless that would leave it too few queries to repay packing the keys.
_BLOCK_SCORES = 1 << 21
_MIN_QUERIES = 96
# A log-sum-exp beyond this has lost digits of its logarithm, and beside a huge mask all of them.
_COARSE = 32.0


def _by_group(x: Expr, groups: int) -> Expr:
    """(batch, key head, query head within it, position, feature)."""
    return x.unflatten(1, groups, x.shape[1] // groups) if x.shape[1] > 1 else x.unsqueeze(1)


class _Block(NamedTuple):
    """Ranges, as (start, length), of the batch, the queries and the keys."""

    batch: tuple[int, int]
    queries: tuple[int, int]
    keys: tuple[int, int]

    def of_queries(self, x: Expr) -> Expr:
        return x.narrow(0, *self.batch).narrow(3, *self.queries)

    def of_keys(self, x: Expr) -> Expr:
        return x.narrow(0, *self.batch).narrow(3, *self.keys)


def _blocks(query: Expr, key: Expr, causal: bool) -> Iterator[_Block]:
    batch, queries, keys = query.shape[0], query.shape[3], key.shape[3]
    per_query = max(query.shape[1] * query.shape[2] * keys, 1)
    rows = -(-queries // max(queries // max(_BLOCK_SCORES // per_query, _MIN_QUERIES), 1))
    samples = max(_BLOCK_SCORES // (per_query * rows), 1)
    for first in range(0, batch, samples):
        for start in range(0, queries, rows):
            count = min(rows, queries - start)
            seen = min(start + count, keys) if causal else keys
            yield _Block((first, min(samples, batch - first)), (start, count), (0, seen))


def _spread_mask(mask: Expr | None, query: Expr, key: Expr) -> Expr | None:
    if mask is None:
        return None
    return (_by_group(mask, key.shape[1]) if mask.ndim == 4 else mask).expand((*query.shape[:4], key.shape[3]))


def _masked(scores: Expr, mask: Expr | None, reach: int) -> Expr:
    """Hides the keys that lie more than `reach` past their query. So one kernel serves causal calls and others."""
    ahead = arange(scores.shape[4], 4, scores.ndim) - arange(scores.shape[3], 3, scores.ndim)
    return where(ahead <= reach, scores if mask is None else scores + mask, -math.inf)


def _scores(block: _Block, query: Expr, key: Expr, mask: Expr | None, causal: bool, scale: float) -> Expr:
    scores = matmul(block.of_queries(query), block.of_keys(key).transpose()) * scale
    mask = mask and block.of_queries(mask).narrow(4, *block.keys)
    return _masked(scores, mask, block.queries[0] if causal else key.shape[3])


def _fits_one_kernel(query: Expr, key: Expr, backward: bool = False) -> bool:
    return has_attention_kernel(backward) and 0 not in (*query.shape, *key.shape) and key.shape[-1] <= MAX_HEAD_SIZE


def _is_lined(x: Expr) -> bool:
    return x.op == "load" and (x.shape[-1] == 1 or x.attr.strides[-1] == 1)


def _lined(x: Expr) -> Expr:
    """A load that is contiguous along its last dimension. A copy leaves out the others that `x` only repeats along."""
    if _is_lined(x):
        return x
    part = x
    for dim in range(x.ndim - 1):
        part = part.narrow(dim, 0, 1) if x.op == "load" and not x.attr.strides[dim] else part
    return part.copy().expand(x.shape)


def _kernel_scores(query: Expr, key: Expr, mask: Expr | None, causal: bool, scale: float) -> tuple[Anchor, Expr]:
    """Starts a kernel. Its `query` and `key` have all six dimensions."""
    kernel = attention_kernel((*query.shape[:4], *key.shape[4:]))
    scores = attention_dot(kernel, query, key, 5) * scale
    return kernel, _masked(scores, mask and _lined(mask).unsqueeze(5), 0 if causal else key.shape[4])


def _stored(value: Expr, target: Expr) -> None:
    """Stores a kernel's result, through a temporary if `target` has another dtype or is not contiguous."""
    if value.dtype == target.dtype and _is_lined(target):
        target.assign(value)
    else:
        held = Expr.blank(target.shape, value.dtype)
        held.assign(value)
        target.assign(held.to(target.dtype))


def _scale(query: Expr, scale: float | None) -> float:
    return 1 / math.sqrt(query.shape[-1]) if scale is None else scale


def _blank_result(number: int) -> Expr:
    return Expr.blank(result(number).shape, result(number).dtype, result_layout(number))


@rule(aten._scaled_dot_product_flash_attention_for_cpu, any_size=True)
def attention(
    query: Expr, key: Expr, value: Expr, dropout: float, causal: bool, attn_mask: Any, scale: float | None
) -> Any:
    groups, outputs = key.shape[1], (_blank_result(0), _blank_result(1))
    query, key, value, attended, log_totals = (_by_group(x, groups) for x in (query, key, value, *outputs))
    mask, scale = _spread_mask(attn_mask, query, key), _scale(query, scale)
    if _fits_one_kernel(query, key):
        if query.shape[3] == 1 and not causal:  # The heads of a group become queries, which read their keys together.
            query, attended, log_totals = (x.transpose(2, 3) for x in (query, attended, log_totals))
            mask = mask and mask.transpose(2, 3)
        kernel, scores = _kernel_scores(_lined(query).unsqueeze(4), _lined(key).unsqueeze(3), mask, causal, scale)
        weights, factor, log_total = safe_softmax_parts(scores, 4)
        mixed = attention_dot(kernel, weights, _lined(value).unsqueeze(3), 4) * factor
        _stored(mixed.to(attended.dtype), attended.unsqueeze(4))
        log_totals.unsqueeze(4).unsqueeze(5).assign(log_total.to(log_totals.dtype))
        return outputs
    blocks = list(_blocks(query, key, causal))
    for block in blocks:
        weights, factor, log_total = safe_softmax_parts(_scores(block, query, key, mask, causal, scale), -1)
        mixed = matmul((weights * factor).to(value.dtype), block.of_keys(value))
        if len(blocks) == 1:
            return mixed, log_total
        block.of_queries(attended).assign(mixed.to(attended.dtype))
        block.of_queries(log_totals).unsqueeze(-1).assign(log_total.to(log_totals.dtype))
    return outputs


def _over_queries(per_key: Expr, per_feature: Expr) -> Expr:
    left, right = (x.realize().movedim(-1, 2) for x in (per_key, per_feature))
    return contract(left.unsqueeze(3), right.unsqueeze(2), 2).unsqueeze(2)


def _kernel_gradients(operands: list[Expr], mask: Expr | None, causal: bool, scale: float, into: list[Expr]) -> None:
    grad, query, attended = (_lined(operands[i]).unsqueeze(4) for i in (0, 1, 4))
    key, value = (_lined(x).unsqueeze(3) for x in operands[2:4])
    log_total = operands[5].realize().unsqueeze(4).unsqueeze(5).to(dtypes.widened(query.dtype))
    kernel, scores = _kernel_scores(query, key, mask, causal, scale)
    raw = (scores - log_total).exp()
    mass = where(log_total.abs() > _COARSE, attention_sum(kernel, raw, 4), 1)
    weights = raw * where(mass.eq(0), 0, 1 / mass)
    centre = attention_sum(kernel, grad * attended, 5)
    score_grad = weights * (attention_dot(kernel, grad, value, 5) - centre) * scale
    _stored(attention_dot(kernel, score_grad, key, 4), into[0].unsqueeze(4))
    _stored(attention_dot(kernel, score_grad, query, 2, 3), into[1].unsqueeze(3))
    _stored(attention_dot(kernel, weights, grad, 2, 3), into[2].unsqueeze(3))


@rule(aten._scaled_dot_product_flash_attention_for_cpu_backward, any_size=True)
def attention_backward(*args: Any, attn_mask: Any, scale: float | None) -> Any:
    *tensors, _, causal = args
    groups, outputs = tensors[2].shape[1], [_blank_result(number) for number in range(3)]
    grad, query, key, value, _, log_totals = operands = [_by_group(x, groups) for x in tensors]
    query_grad, *totals = (_by_group(x, groups) for x in outputs)
    mask, factor, dtype = _spread_mask(attn_mask, query, key), _scale(query, scale), query.dtype
    if _fits_one_kernel(query, key, backward=True):
        _kernel_gradients(operands, mask, causal, factor, [query_grad, *totals])
        return outputs
    sums: list[Expr] = []
    for block in _blocks(query, key, causal=False) if key.numel() and query.numel() else ():
        scores = _scores(block, query, key, mask, causal, factor)
        weights = (scores - block.of_queries(log_totals).unsqueeze(-1)).exp().realize()
        weight_grad = matmul(block.of_queries(grad), block.of_keys(value).transpose()).realize()
        # The weights do not quite add up to one, and beside a huge mask a log-sum-exp has lost its logarithm.
        mass = weights.sum(-1)
        portion = where(mass.eq(0), 0, 1 / mass)
        centred = weight_grad - (weight_grad * weights).sum(-1) * portion
        score_grad = (weights * centred * (portion * factor)).to(dtype).realize()
        block.of_queries(query_grad).assign(matmul(score_grad, block.of_keys(key)).to(dtype))
        weights = (weights * portion).to(dtype)
        shares = [_over_queries(x, block.of_queries(y)) for x, y in ((score_grad, query), (weights, grad))]
        sums = [share + before.realize() for share, before in zip(shares, sums)] if block.queries[0] else shares
        if sum(block.queries) == query.shape[3]:
            for total, part in zip(totals, sums):
                block.of_keys(total).assign(part.to(dtype))
    return outputs if sums else [full(x.shape, 0, dtype) for x in outputs]
