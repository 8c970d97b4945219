"""Ops that autocast has no policy for, but reaches inside: their kernels call products, which it then casts.

`__torch_dispatch__` runs with autocast off, and cannot tell whether it was on. So these are caught on their way
through autocast's own dispatch key, and only when an operand is on a device.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..compat import torch as internals
from ..compat.torch import Op
from ..ops.transformer import encoder_layer
from .wrapper import DeviceTensor

aten = torch.ops.aten


def _lowered(x: Tensor) -> Tensor:
    return x.to(torch.get_autocast_dtype("cpu")) if x.is_floating_point() and x.dtype is not torch.float64 else x


def _affine_grid(theta: Tensor, *settings: Any) -> Tensor:
    theta = _lowered(theta)
    with torch.autocast("cpu", enabled=False):
        return aten.affine_grid_generator(theta, *settings)


def _trilinear(first: Tensor, second: Tensor, third: Tensor, *settings: Any) -> Tensor:
    """PyTorch adds the products into a tensor of the first operand's dtype."""
    operands = [_lowered(x) for x in (first, second, third)]
    with torch.autocast("cpu", enabled=False):
        return aten._trilinear(*operands, *settings).to(first.dtype)


def _encoder_layer(x: Tensor, *rest: Any) -> Tensor:
    # The dispatcher leaves off the mask and its type when they are None.
    return encoder_layer(x, *rest, *[None] * (19 - len(rest))) if x.numel() else x.clone()


_INSIDE: dict[Op, Any] = {
    aten._transformer_encoder_layer_fwd.default: _encoder_layer,
    aten._trilinear.default: _trilinear,
    aten.affine_grid_generator.default: _affine_grid,
}
for _op in (
    aten.linalg_pinv.atol_rtol_tensor,
    aten.linalg_pinv.atol_rtol_tensor_out,
    aten._euclidean_dist.default,
    aten._sparse_addmm.default,
):
    _INSIDE[_op] = internals.explicit_kernel(_op)


def _on_device(inside: Callable[..., Any], usual: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
    ours = any(isinstance(x, DeviceTensor) for x in (*args, *kwargs.values()))
    return inside(*args, **kwargs) if ours and not getattr(args[0], "is_nested", False) else usual()


def register(library: torch.library.Library) -> None:
    for op, inside in _INSIDE.items():
        internals.intercept_autocast(library, op, functools.partial(_on_device, inside))
