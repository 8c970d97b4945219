"""Activation functions and their gradients."""

import math
from typing import Any

import torch

from ..graph.expr import Expr, Operand, concatenate, const, lift, where
from .context import result_layout
from .elementary import erf, expm1, sigmoid, softplus, tanh
from .promotion import common_dtype, elementwise, promoted
from .registry import aten, composite, rule

_GELU_SCALE = math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715


@elementwise(aten.relu)
def relu(x: Expr) -> Expr:
    zero = const(0, x.dtype)
    return where(x < zero, zero, x)


def _threshold(x: Expr, limit: Operand, below: Operand, above: Expr) -> Expr:
    """The limit takes the type of an integer operand, but is not rounded to half precision."""
    dtype = common_dtype(above, x)
    x, above = promoted(x, above)
    return where(x <= lift(limit, x.dtype if x.is_float else dtype), lift(below, x.dtype), above).to(dtype)


rule(aten.threshold, dynamic=True, any_size=True)(lambda x, limit, value: _threshold(x, limit, value, x))
rule(aten.threshold_backward, dynamic=True, any_size=True)(
    lambda grad, x, limit: _threshold(x, limit, const(0, x.widen().dtype), grad)
)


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
elementwise(aten._add_relu, operands=2)(lambda a, b, alpha=1: relu(a + b * lift(alpha, b.dtype)))


@rule(aten.hardtanh, dynamic=True, any_size=True)
def hardtanh(x: Expr, low: Operand, high: Operand) -> Expr:
    return x.clamp(lift(low, x.dtype), lift(high, x.dtype))


@elementwise(aten.hardtanh_backward, operands=2)
def hardtanh_backward(grad: Expr, x: Expr, low: Operand, high: Operand) -> Expr:
    return where((x > low) & (x < high), grad, 0)


elementwise(aten.hardsigmoid)(lambda x: (x + 3).clamp(0, 6) / 6)
elementwise(aten.hardsigmoid_backward, operands=2)(lambda grad, x: where(x.abs() < 3, grad / 6, 0))
elementwise(aten.hardswish)(lambda x: x * (x + 3).clamp(0, 6) / 6)


@elementwise(aten.hardswish_backward, operands=2)
def hardswish_backward(grad: Expr, x: Expr) -> Expr:
    return where(x <= -3, 0, where(x >= 3, grad, grad * (x / 3 + 0.5)))


@rule(aten.hardshrink_backward, aten.softshrink_backward, dynamic=True, any_size=True)
def shrink_backward(grad: Expr, x: Expr, limit: Operand) -> Expr:
    return where(x.abs() > lift(limit, x.dtype), grad, 0)


rule(aten.hardshrink, dynamic=True, any_size=True)(lambda x, limit: where(x.abs() <= lift(limit, x.dtype), 0, x))


@elementwise(aten.softshrink)
def softshrink(x: Expr, limit: Operand) -> Expr:
    return where(x.abs() <= limit, x * 0, where(x > 0, x - limit, x + limit))


@elementwise(aten.leaky_relu, aten._prelu_kernel)
def leaky_relu(x: Expr, slope: Operand) -> Expr:
    return where(x > 0, x, x * slope)


@elementwise(aten.leaky_relu_backward, operands=2)
def leaky_relu_backward(grad: Expr, x: Expr, slope: Operand, is_result: bool = False) -> Expr:
    return where(x > 0, grad, grad * slope)


@elementwise(aten._prelu_kernel_backward, operands=3)
def prelu_backward(grad: Expr, x: Expr, slope: Expr) -> Any:
    return leaky_relu_backward(grad, x, slope), where(x > 0, 0, x * grad)


@elementwise(aten.rrelu_with_noise_backward, operands=3, dynamic=False)
def rrelu_backward(grad: Expr, x: Expr, noise: Expr, low: float, high: float, training: bool, _: bool) -> Expr:
    return grad * noise if training else leaky_relu_backward(grad, x, (low + high) / 2)


@elementwise(aten.elu)
def elu(x: Expr, alpha: Operand, scale: Operand, input_scale: Operand) -> Expr:
    return where(x > 0, x, expm1(x * input_scale) * alpha) * scale


# PyTorch checks the reciprocal of `alpha`, so each value needs a plan of its own.
elementwise(aten.celu, dynamic=False)(lambda x, alpha: elu(x, alpha, 1, 1 / lift(alpha, x.dtype)))


@rule(aten.elu_backward, dynamic=True, any_size=True)
def elu_backward(grad: Expr, alpha: Operand, scale: Operand, input_scale: Operand, is_result: bool, x: Expr) -> Expr:
    grad, x = promoted(grad, x)
    floor = lift(alpha, x.dtype) * scale
    slope = x + floor if is_result else (x * input_scale).exp() * floor
    return grad * where(x > 0, scale, slope * input_scale)


@elementwise(aten.softplus)
def scaled_softplus(x: Expr, beta: Operand, limit: Operand) -> Expr:
    return where(x * beta > limit, x, softplus(x * beta) / beta)


@elementwise(aten.softplus_backward, operands=2)
def softplus_backward(grad: Expr, x: Expr, beta: Operand, limit: Operand) -> Expr:
    return where(x * beta > limit, grad, grad * sigmoid(x * beta))


elementwise(aten.mish)(lambda x: x * tanh(softplus(x)))


@elementwise(aten.mish_backward, operands=2)
def mish_backward(grad: Expr, x: Expr) -> Expr:
    gate = tanh(softplus(x))
    return grad * (gate + x * sigmoid(x) * (1 - gate * gate))


elementwise(aten.log_sigmoid_forward)(lambda x: (-softplus(-x), (-x.abs()).exp()))
elementwise(aten.log_sigmoid_backward, operands=2)(lambda grad, x, _: grad * sigmoid(-x))


def _halves(x: Expr, dim: int) -> tuple[Expr, Expr]:
    half = x.shape[dim] // 2
    return x.narrow(dim, 0, half).widen(), sigmoid(x.narrow(dim, half, half).widen())


@rule(aten.glu)
def glu(x: Expr, dim: int) -> Expr:
    value, gate = _halves(x, dim)
    return value * gate


@rule(aten.glu_backward)
def glu_backward(grad: Expr, x: Expr, dim: int) -> Expr:
    value, gate = _halves(x, dim)
    parts = [grad * gate, (1 - gate) * gate * value * grad]
    return concatenate([part.to(x.dtype) for part in parts], dim, result_layout())


# Asking PyTorch for this op's metadata would draw from its generator.
@composite(aten.native_dropout, data_dependent=True)
def dropout(x: torch.Tensor, p: float, train: bool | None) -> tuple[torch.Tensor, torch.Tensor]:
    if not x.numel():
        return x.clone(), torch.empty_like(x)
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    mask = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p)
    return x.mul(mask).mul_(0.0 if p == 1 else 1 / (1 - p)), mask


elementwise(aten.native_dropout_backward, operands=2)(lambda grad, mask, scale: grad * mask * scale)
