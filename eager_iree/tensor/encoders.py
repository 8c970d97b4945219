"""`nn.TransformerEncoder`, which drops padding in inference by way of nested tensors, and leaves zeros in its place.

Devices have no nested tensors. So the layers run on the padded batch, and the padding is zeroed afterwards.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch

from ..compat import hooks
from ..compat import torch as internals
from ..dispatch.reading import to_host
from ..dispatch.wrapper import DeviceTensor
from .state import out_of_the_way, state


class _Probe:
    """Stands for an encoder's first layer, and notes the input that it would get."""

    def __init__(self, layer: torch.nn.Module) -> None:
        self._layer = layer
        self.lengths: list[int] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)

    def __call__(self, x: torch.Tensor, **_: Any) -> torch.Tensor:
        self.lengths = [len(row) for row in x.unbind()] if x.is_nested else None
        return x


def _variant(encoder: torch.nn.Module, **changes: Any) -> torch.nn.Module:
    twin = copy.copy(encoder)
    vars(twin).update(changes)
    return twin


def _without_nesting(forward: Callable[..., Any]) -> Callable[..., Any]:
    def run(self: Any, src: Any, mask: Any = None, src_key_padding_mask: Any = None, is_causal: Any = None) -> Any:
        padding = src_key_padding_mask
        is_ours = state.device or any(isinstance(x, DeviceTensor) for x in (src, padding, next(self.parameters(), 0)))
        if not is_ours or padding is None or mask is not None or self.training or src.is_nested or src.dim() != 3:
            return forward(self, src, mask, padding, is_causal)
        if internals.is_tracing_ops() or torch.jit.is_tracing():
            return forward(_variant(self, use_nested_tensor=False), src, mask, padding, is_causal)
        # PyTorch decides, on a batch that is one number wide.
        probe = _Probe(self.layers[0])
        with out_of_the_way():
            thin = torch.zeros(*src.shape[:2], 1, dtype=src.dtype, device="cpu", requires_grad=src.requires_grad)
            on_host = to_host(padding) if isinstance(padding, DeviceTensor) else padding
            forward(_variant(self, layers=[probe], norm=None), thin, None, on_host, is_causal)
            if probe.lengths is not None:
                padding = torch.arange(src.shape[1], device="cpu") >= torch.tensor(probe.lengths, device="cpu")[:, None]
        output = forward(_variant(self, use_nested_tensor=False, norm=None), src, None, padding, is_causal)
        output = output if probe.lengths is None else output.masked_fill(padding[..., None], 0)
        return output if self.norm is None else self.norm(output)

    return run


def install() -> None:
    hooks.ENCODER_FORWARD.wrap(_without_nesting)
