"""The fused ops that `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` use for inference."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .registry import aten, composite


def _attend(
    sources: tuple[Tensor, ...],
    heads: int,
    parameters: Any,
    mask: Tensor | None,
    mask_type: int | None,
    need_weights: bool,
) -> tuple[Tensor, Any]:
    weight, bias, output_weight, output_bias = parameters
    if sources[0] is sources[1] is sources[2]:
        projections = list(functional.linear(sources[0], weight, bias).chunk(3, -1))
    else:
        projections = [functional.linear(*part) for part in zip(sources, weight.chunk(3), bias.chunk(3))]
    query, key, value = (x.unflatten(-1, (heads, x.shape[-1] // heads)).transpose(1, 2) for x in projections)
    if mask is None and not need_weights:
        weights, mixed = None, aten._scaled_dot_product_flash_attention_for_cpu(query, key, value)[0]
    else:
        scores = (query / math.sqrt(query.shape[-1])) @ key.transpose(2, 3)
        weights = scores.softmax(-1) if mask is None else aten._masked_softmax(scores, mask.bool(), 3, mask_type)
        mixed = weights @ value
    return functional.linear(mixed.transpose(1, 2).flatten(2), output_weight, output_bias), weights


def _has_elements(x: Tensor, *_: Any) -> bool:
    return x.numel() > 0


@composite(aten._native_multi_head_attention.default, one_program=True, when=_has_elements)
def multi_head_attention(query: Tensor, key: Tensor, value: Tensor, _: int, heads: int, *rest: Any) -> Any:
    *parameters, mask, need_weights, average, mask_type = rest
    output, weights = _attend((query, key, value), heads, parameters, mask, mask_type, need_weights)
    return output, (weights.mean(1) if average else weights) if need_weights else None


def _with_residual(update: Tensor, x: Tensor) -> Tensor:
    """PyTorch adds in place, so under autocast the sum keeps the update's lower precision."""
    return (x + update).to(update.dtype)


@composite(aten._transformer_encoder_layer_fwd.default, one_program=True, when=_has_elements)
def encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    attention, (use_gelu, norm_first, eps), norms, dense = rest[:4], rest[4:7], rest[7:11], rest[11:15]

    def attend(x: Tensor) -> Tensor:
        return _attend((x, x, x), heads, attention, rest[15], rest[16], need_weights=False)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = functional.linear(x, *dense[:2])
        return functional.linear(functional.gelu(hidden) if use_gelu else hidden.relu(), *dense[2:])

    for block, (weight, bias) in ((attend, norms[:2]), (feed_forward, norms[2:])):
        if norm_first:
            x = _with_residual(block(torch.layer_norm(x, [width], weight, bias, eps)), x)
        else:
            x = torch.layer_norm(_with_residual(block(x), x), [width], weight, bias, eps)
    return x
