"""Activation functions and their gradients."""

import math

from ..graph.expr import Expr, Operand, const, lift, where
from .elementary import erf, sigmoid, tanh
from .promotion import elementwise
from .registry import aten

_GELU_SCALE = math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715


@elementwise(aten.relu)
def relu(x: Expr) -> Expr:
    zero = const(0, x.dtype)
    return where(x < zero, zero, x)


@elementwise(aten.threshold)
def threshold(x: Expr, limit: Operand, value: Operand) -> Expr:
    return where(x <= lift(limit, x.dtype), lift(value, x.dtype), x)


@elementwise(aten.threshold_backward, operands=2)
def threshold_backward(grad: Expr, x: Expr, limit: Operand) -> Expr:
    return where(x <= lift(limit, x.dtype), const(0, x.dtype), grad)


def _gelu_tanh(x: Expr) -> Expr:
    return tanh((x + x * x * x * _GELU_CUBIC) * _GELU_SCALE)


@elementwise(aten.gelu)
def gelu(x: Expr, approximate: str = "none") -> Expr:
    return x * 0.5 * ((_gelu_tanh(x) if approximate == "tanh" else erf(x * math.sqrt(0.5))) + 1)


@elementwise(aten.gelu_backward, operands=2)
def gelu_backward(grad: Expr, x: Expr, approximate: str = "none") -> Expr:
    if approximate == "tanh":
        step = _gelu_tanh(x)
        slope = (1 - step * step) * (x * x * (3 * _GELU_CUBIC) + 1) * _GELU_SCALE
    else:
        step = erf(x * math.sqrt(0.5))
        slope = (x * x * -0.5).exp() * _GELU_SCALE
    return grad * 0.5 * (step + 1 + x * slope)


@elementwise(aten.silu)
def silu(x: Expr) -> Expr:
    return x / ((-x).exp() + 1)


@elementwise(aten.silu_backward, operands=2)
def silu_backward(grad: Expr, x: Expr) -> Expr:
    gate = sigmoid(x)
    return grad * gate * (x * (1 - gate) + 1)


elementwise(aten.sigmoid_backward, operands=2)(lambda grad, y: grad * (1 - y) * y)
elementwise(aten.tanh_backward, operands=2)(lambda grad, y: grad * (1 - y * y))
