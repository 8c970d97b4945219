"""Exponentials, logarithms, powers and trigonometry."""

import math
import operator

import torch

from ..core.spec import Number
from ..graph.expr import Expr, Operand, const, full, where
from . import angles, elementary
from .context import default_dtype
from .floats import is_finite, with_sign_of
from .promotion import common_dtype, elementwise, promoted, rounded
from .registry import aten, rule

for _op, _function in {
    aten.exp: elementary.exp,
    aten.log: Expr.log,
    aten.exp2: elementary.exp2,
    aten.log2: elementary.log2,
    aten.log10: elementary.log10,
    aten.expm1: elementary.expm1,
    aten.log1p: elementary.log1p,
    aten.tanh: elementary.tanh,
    aten.sigmoid: elementary.sigmoid,
    aten.erf: lambda x: where(x.eq(0), x, elementary.erf(x)),
    aten.erfc: elementary.erfc,
    aten.sinh: elementary.sinh,
    aten.cosh: elementary.cosh,
    aten.asinh: elementary.asinh,
    aten.acosh: elementary.acosh,
    aten.atanh: elementary.atanh,
    aten.sin: lambda x: angles.sin_and_cos(x)[0],
    aten.cos: lambda x: angles.sin_and_cos(x)[1],
    aten.tan: lambda x: operator.truediv(*angles.sin_and_cos(x)),
    aten.sinc: angles.sinc,
    aten.asin: lambda x: angles.atan2(x, angles.other_leg(x)),
    aten.acos: lambda x: angles.atan2(angles.other_leg(x), x),
    aten.atan: lambda x: angles.atan2(x, const(1, x.dtype)),
    aten.angle: lambda x: where(x.isnan(), x, (x < 0).to(x.dtype) * math.pi),
    aten.deg2rad: lambda x: x * (math.pi / 180),
    aten.rad2deg: lambda x: x * (180 / math.pi),
    aten.special_entr: lambda x: where(x.eq(0), 0, where(x < 0, -math.inf, -x * x.log())),
}.items():
    elementwise(_op, to_float=True)(_function)

elementwise(aten.atan2, operands=2, to_float=True)(angles.atan2)


@elementwise(aten.hypot, operands=2, to_float=True)
def hypot(a: Expr, b: Expr) -> Expr:
    # Scaling by a power of two keeps the squares in range, and whole results exact.
    size, limit = a.abs().maximum(b.abs()), torch.finfo(a.dtype).max ** 0.25
    step = 2.0 ** round(math.log2(limit) * 2.5)
    scale = where(size > limit, 1 / step, where(size < 1 / limit, step, const(1, a.dtype)))
    x, y = a * scale, b * scale
    return where(a.abs().eq(math.inf) | b.abs().eq(math.inf), math.inf, (x * x + y * y).sqrt() / scale)


def _log_add_exp(a: Expr, b: Expr, log_base: float) -> Expr:
    rest = elementary.log1p(((a - b).abs() * -log_base).exp()) / log_base
    return where(a.eq(b) & ~is_finite(a), a, a.maximum(b) + rest)


elementwise(aten.logaddexp, operands=2)(lambda a, b: _log_add_exp(a, b, 1.0))
elementwise(aten.logaddexp2, operands=2)(lambda a, b: _log_add_exp(a, b, elementary.LOG_2))


def _times_log(x: Expr, y: Expr, log: Expr) -> Expr:
    return where(x.eq(0) & ~y.isnan(), 0, x * log)


elementwise(aten.xlogy, operands=2, to_float=True)(lambda x, y: _times_log(x, y, y.log()))
elementwise(aten.special_xlog1py, operands=2, to_float=True)(lambda x, y: _times_log(x, y, elementary.log1p(y)))


def _clamps(eps: float, dtype: torch.dtype) -> tuple[Expr, Expr]:
    low = rounded(eps, dtype)
    return low, rounded(1 - low, dtype)


@rule(aten.logit, any_size=True)
def logit(x: Expr, eps: float | None = None) -> Expr:
    dtype = x.dtype if x.is_float else default_dtype()
    x = rounded(x, dtype)
    if eps is not None and eps >= 0:
        low, high = _clamps(eps, dtype)
        x = where(x < low, low, where(x > high, high, x))
    return (x / (1 - x)).log().to(dtype)


@rule(aten.logit_backward, any_size=True)
def logit_backward(grad: Expr, x: Expr, eps: float | None = None) -> Expr:
    dtype, (grad, x) = common_dtype(grad, x), promoted(grad, x)
    (low, high), outside = (_clamps(0, dtype), math.nan) if eps is None or eps < 0 else (_clamps(eps, dtype), 0.0)
    return where((x < low) | (x > high), outside, grad / (x * (1 - x))).to(dtype)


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
    if exponent in shortcuts:
        return shortcuts[exponent]()  # type: ignore[index]
    if common_dtype(x, exponent) is torch.float32 and abs(exponent) > 2**24 and float(exponent) % 2 == 1:
        return with_sign_of(power(x, exponent), base)  # As a float32, the exponent is even.
    return power(x, exponent)
