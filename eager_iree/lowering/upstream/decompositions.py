"""What runs in place of an op for which torch-mlir has no lowering. Each is a function of tensors, whose own ops take
the upstream lowering in their turn. PyTorch's definitions serve wherever it has one."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...compat import torch as internals
from ...compat.torch import Op
from ...core import dtypes
from ...ops.registry import Rule
from ..call import substitute

aten = torch.ops.aten
Function = Callable[..., Any]


def _attention_scores(query: Tensor, key: Tensor, is_causal: bool, mask: Tensor | None, scale: float) -> Tensor:
    scores = query @ key.mT * scale
    if is_causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
    return scores if mask is None else scores + mask


def _per_query_head(query: Tensor, *shared: Tensor) -> list[Tensor]:
    """In float32 or wider, and with each key or value head repeated for the queries that share it."""
    wide, heads = dtypes.widened(query.dtype), query.shape[1]
    repeated = [x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], 1) for x in shared]
    return [x.to(wide) for x in (query, *repeated)]


def _attention(
    query: Tensor, key: Tensor, value: Tensor, _: float, is_causal: bool, attn_mask: Tensor | None, scale: float | None
) -> tuple[Tensor, Tensor]:
    """PyTorch's decomposition gives the weights in place of their log-sum-exp, which the gradient needs."""
    query, key, value = _per_query_head(query, key, value)
    scores = _attention_scores(query, key, is_causal, attn_mask, query.shape[-1] ** -0.5 if scale is None else scale)
    total = scores.logsumexp(-1)
    return aten._safe_softmax(scores, -1) @ value, total.masked_fill(~(total > -math.inf), 0)


def _attention_backward(*args: Any, attn_mask: Tensor | None, scale: float | None) -> tuple[Tensor, ...]:
    gradient, query, key, value, output, total, _, is_causal = args
    heads, scale = key.shape[1], query.shape[-1] ** -0.5 if scale is None else scale
    query, key, value, gradient, output = _per_query_head(query, key, value, gradient, output)
    weights = (_attention_scores(query, key, is_causal, attn_mask, scale) - total.unsqueeze(-1)).exp()
    of_scores = weights * (gradient @ value.mT - (gradient * output).sum(-1, keepdim=True)) * scale
    shared = of_scores.mT @ query, weights.mT @ gradient
    return of_scores @ key, *(x if x.shape[1] == heads else x.unflatten(1, (heads, -1)).sum(2) for x in shared)


_OWN: dict[Op, Function] = {
    aten._scaled_dot_product_flash_attention_for_cpu.default: _attention,
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: _attention_backward,
    # torch-mlir's sort swaps only neighbours that are out of order, so it is stable.
    aten.sort.stable: lambda x, stable, dim, descending: aten.sort.default(x, dim, descending),
}


def decompositions(op: Op, rule: Rule | None) -> list[Function]:
    """Best first. `rule` is the tuned lowering's for the call, which serves if it is written in terms of other ops."""
    if op in _OWN:
        return [_OWN[op]]
    borrowed = rule.function if rule is not None and rule.composite else None
    return [found for found in (borrowed, internals.implicit_kernel(op), internals.decomposition(op)) if found]


def restated(op: Op, given: dict[str, Any]) -> Function | None:
    """The same op on plainer operands, for calls that rest on one of PyTorch's conventions. torch-mlir hangs on
    some of them."""
    first = next(iter(given.values()), None)
    if op is aten.cat.default and any(not part.numel() for part in given["tensors"]):
        return lambda parts, dim: aten.cat([part for part in parts if part.numel()], dim)
    if isinstance(first, torch.Tensor) and not first.dim() and given.get("dim") not in (None, [], ()):
        # A tensor of no dimensions answers to dimension 0 as if it had one.
        def vector(x: Any) -> Any:
            return x.reshape(1) if isinstance(x, torch.Tensor) and not x.dim() and x is not given.get("value") else x

        return lambda *args, **kwargs: op(*substitute(args, vector), **kwargs)
    return None
