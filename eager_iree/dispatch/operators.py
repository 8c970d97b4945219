"""Arithmetic operators that go straight to the plan when nothing in PyTorch would look at the call.

PyTorch's way to `__torch_dispatch__` and back costs as much as the rest of a small op.
"""

from collections.abc import Callable
from typing import Any

import torch

from ..torch_internals import Op, is_unobserved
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


def add_shortcuts(cls: type[DeviceTensor]) -> None:
    for name, op in _OPERATORS.items():
        setattr(cls, name, _shortcut(op, getattr(torch.Tensor, name)))
