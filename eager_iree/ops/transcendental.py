"""Exponentials, logarithms, powers and trigonometry."""

import math

import torch

from ..graph.expr import Expr, Operand, const, full, where
from ..graph.spec import Number
from . import elementary
from .promotion import elementwise, promoted
from .registry import aten, rule

for _op, _function in {
    aten.exp: Expr.exp,
    aten.log: Expr.log,
    aten.log2: lambda x: x.log() / const(math.log(2), x.dtype),
    aten.log10: lambda x: x.log() / const(math.log(10), x.dtype),
    aten.expm1: elementary.expm1,
    aten.log1p: elementary.log1p,
    aten.tanh: elementary.tanh,
    aten.sigmoid: elementary.sigmoid,
    aten.erf: elementary.erf,
    aten.erfc: elementary.erfc,
    aten.sin: lambda x: elementary.sin_and_cos(x)[0],
    aten.cos: lambda x: elementary.sin_and_cos(x)[1],
}.items():
    elementwise(_op, to_float=True)(_function)


def _integer_power(base: Expr, exponent: Expr) -> Expr:
    """By squaring, over every bit of the exponent, since products wrap around."""
    result, square = const(1, base.dtype), base
    for bit in range(torch.iinfo(base.dtype).bits - 1):
        result = where((exponent & const(1 << bit, base.dtype)).ne(const(0, base.dtype)), result * square, result)
        square = square * square
    return where((exponent < 0) & base.abs().ne(1), 0, result)


@rule(aten.pow, dynamic=True, any_size=True)
def power(x: Operand, y: Operand) -> Expr:
    base, exponent = (value.widen() for value in promoted(x, y))
    return elementary.power(base, exponent) if base.is_float else _integer_power(base, exponent)


@rule(aten.pow.Tensor_Scalar, any_size=True)
def power_of_number(x: Expr, exponent: Number) -> Expr:
    """PyTorch computes the common exponents without pow, and their special cases differ from its."""
    base = promoted(x, exponent)[0].widen()
    if exponent == 0:
        return full(x.shape, 1, base.dtype)
    shortcuts = {1: lambda: base, 2: lambda: base * base, 3: lambda: base * base * base}
    if base.is_float:
        shortcuts |= {0.5: base.sqrt, -0.5: lambda: 1 / base.sqrt(), -1: lambda: 1 / base}  # type: ignore[dict-item]
        shortcuts[-2] = lambda: 1 / (base * base)
    return shortcuts[exponent]() if exponent in shortcuts else power(x, exponent)  # type: ignore[index]
