"""Composite ops that take another route for a tensor subclass, on which they lose a check or change a layout.

Like the rest of `expansions.CORRECTED`, each is on plain tensors' way too, and leaves those as they were.
"""

from collections.abc import Callable
from typing import Any

import torch

from ..compat import torch as internals
from ..compat.torch import Op
from ..core import strides as st
from .wrapper import DeviceTensor

aten = torch.ops.aten


def _attention(*args: Any, **kwargs: Any) -> Any:
    """Plain scores take the mask in place, so it cannot enlarge them."""
    query, key, mask = args[0], args[1], args[3] if len(args) > 3 else None
    if mask is not None and any(isinstance(x, DeviceTensor) for x in args[:4]) and min(query.ndim, key.ndim) > 1:
        heads = (*key.shape[:-3], 1) if kwargs.get("enable_gqa") else key.shape[:-2]
        try:
            scores = (*st.broadcast(tuple(query.shape[:-2]), tuple(heads)), query.shape[-2], key.shape[-2])
            masked = st.broadcast(scores, tuple(mask.shape))
        except ValueError:  # PyTorch has its own words for this.
            scores = masked = ()
        if masked != scores:
            raise RuntimeError(f"output with shape {list(scores)} doesn't match the broadcast shape {list(masked)}")
    return internals.definition(aten._scaled_dot_product_attention_math.default)(*args, **kwargs)


def _max_pool(x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Where no gradient is needed, a plain tensor gets a kernel whose result is always contiguous, and which takes
    only floats."""
    pool = internals.definition(aten.max_pool1d.default)
    pooled = pool(x, *args, **kwargs)
    if isinstance(x, DeviceTensor) and not x.is_floating_point():
        with internals.unobserved():
            pool(torch.zeros(1, 1, dtype=x.dtype, device="cpu"), [1])
    return pooled.contiguous() if isinstance(x, DeviceTensor) and not pooled.requires_grad else pooled


def _ctc_loss(*args: Any, **kwargs: Any) -> torch.Tensor:
    if any(isinstance(x, DeviceTensor) for x in args[:4]):
        for name, lengths in zip(("input_lengths", "target_lengths"), args[2:4]):
            if lengths.is_floating_point() or lengths.is_complex() or lengths.dtype is torch.bool:
                raise RuntimeError(f"{name} must be integral")
    return internals.definition(aten.ctc_loss.Tensor)(*args, **kwargs)


ROUTES: dict[Op, Callable[..., Any]] = {
    aten._scaled_dot_product_attention_math.default: _attention,
    aten.max_pool1d.default: _max_pool,
    aten.ctc_loss.Tensor: _ctc_loss,
}
