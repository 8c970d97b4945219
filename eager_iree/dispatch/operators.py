"""Arithmetic operators and `linear`, which go straight to the plan when nothing in PyTorch would look at the call.

PyTorch's way to `__torch_dispatch__` and back costs as much as the rest of a small op.
"""

from collections.abc import Callable
from typing import Any

import torch

from ..compat.torch import Op, intercept_early, is_unobserved, make_wrapper, refuse_pointer
from .dispatcher import dispatch
from .wrapper import DeviceTensor

aten = torch.ops.aten
_NO_KWARGS: dict[str, Any] = {}
_OPERATORS = {"__add__": aten.add.Tensor, "__radd__": aten.add.Tensor, "__sub__": aten.sub.Tensor}
_OPERATORS |= {"__mul__": aten.mul.Tensor, "__rmul__": aten.mul.Tensor, "__truediv__": aten.div.Tensor}


def _shortcut(op: Op, usual: Callable[..., Any]) -> Callable[..., Any]:
    grad_enabled = torch.is_grad_enabled

    def operator(self: DeviceTensor, other: Any) -> Any:
        kind = type(other)
        if kind is DeviceTensor.concrete:
            records = grad_enabled() and (self.requires_grad or other.requires_grad)
        elif kind is float or (kind is int and -(1 << 63) <= other < 1 << 63):
            records = grad_enabled() and self.requires_grad
        else:
            return usual(self, other)
        if records or type(self) is not DeviceTensor.concrete or not is_unobserved():
            return usual(self, other)
        return dispatch(op, (self, other), _NO_KWARGS)

    return operator


def _linear(usual: Callable[[], Any], x: Any, weight: Any, bias: Any = None) -> Any:
    """PyTorch would expand it to a product and three views, each dispatched by itself."""
    operands = (x, weight) if bias is None else (x, weight, bias)
    records = torch.is_grad_enabled()
    for operand in operands:
        if type(operand) is not DeviceTensor.concrete or (records and operand.requires_grad):
            return usual()
    if torch.is_autocast_enabled("cpu") or not is_unobserved():
        return usual()
    return dispatch(aten.linear.default, operands, _NO_KWARGS)


def as_weight(matrix: DeviceTensor) -> DeviceTensor:
    """A new parameter again, made so that `linear` reaches it whole."""
    keys = intercept_early(aten.linear.default, _linear)[0]
    settings = {"dtype": matrix.dtype, "requires_grad": matrix.requires_grad, "_extra_dispatch_keys": keys}
    weight: Any = make_wrapper(type(matrix), matrix.shape, matrix.stride(), **settings)  # type: ignore[arg-type]
    refuse_pointer(weight)
    vars(weight).update(vars(matrix))
    return weight


def add_shortcuts(cls: type[DeviceTensor]) -> None:
    for name, op in _OPERATORS.items():
        setattr(cls, name, _shortcut(op, getattr(torch.Tensor, name)))
