"""Elementary functions of expressions, accurate over the whole range of float32 and float64.

IREE approximates exp, log, tanh and erf well in float32, and links only exp and log in float64.
The rest is built here from those.
"""

import math
from collections.abc import Sequence

import torch

from ..graph.expr import Expr, const, where
from . import fits
from .context import has_routines
from .floats import is_double, is_finite, is_negative, is_odd, split_exponent, times_power_of_two, with_sign_of

LOG_2 = math.log(2)
_SMALL_EXPONENT = 30


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The coefficients start with the constant term, and are compiled in."""
    total = const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + const(coefficient, x.dtype)
    return total


def chebyshev(t: Expr, coefficients: Sequence[float]) -> Expr:
    """A series from `fits` at t in [-1, 1], by Clenshaw's recurrence, with the terms that the dtype needs."""
    least = abs(coefficients[0]) * torch.finfo(t.dtype).eps / 16
    count = max(n for n, coefficient in enumerate(coefficients) if abs(coefficient) > least)
    twice, last, total = t + t, const(0, t.dtype), const(0, t.dtype)
    for coefficient in coefficients[count:0:-1]:
        last, total = total, twice * total + (const(coefficient, t.dtype) - last)
    return t * total + (const(coefficients[0], t.dtype) - last)


def exp(x: Expr) -> Expr:
    """With the subnormal results for which `Expr.exp` gives zero in float32."""
    if is_double(x):
        return x.exp()
    low = x < const(-80, x.dtype)
    shift, factor = (where(low, const(a, x.dtype), const(b, x.dtype)) for a, b in ((32, 0), (math.exp(-32), 1)))
    return (x + shift).exp() * factor


def expm1(x: Expr) -> Expr:
    terms = 14 if is_double(x) else 8
    series = x * polynomial(x, [1 / math.factorial(n + 1) for n in range(terms)])
    return where(x.abs() < 0.4, series, x.exp() - 1)


def log1p(x: Expr) -> Expr:
    # The quotient undoes the rounding of 1 + x.
    u = x + 1
    return where(u.eq(1) | x.eq(math.inf), x, u.log() * (x / (u - 1)))


def tanh(x: Expr) -> Expr:
    if not is_double(x):
        return x.unary("tanh")
    grown = expm1(x.abs().minimum(20) * 2)
    return with_sign_of(grown / (grown + 2), x)


def sigmoid(x: Expr) -> Expr:
    return 1 / ((-x).exp() + 1)


def scaled_erfc(size: Expr) -> Expr:
    """exp(x²)·erfc(x) for x ≥ 0."""
    return chebyshev(1 - 8 / (size + 4), fits.SCALED_ERFC) / (size + 0.5)


def erfc(x: Expr) -> Expr:
    size = x.abs().minimum(30)
    # The square of the coarse part is exact, so its rounding is not magnified by exp.
    coarse = (size * 64).round() * (1 / 64)
    tail = (-coarse * coarse).exp() * ((coarse - size) * (coarse + size)).exp() * scaled_erfc(size)
    return where(x.eq(0), 1, where(x < 0, 2 - tail, tail))


def erf(x: Expr) -> Expr:
    if not is_double(x):
        return x.unary("erf")
    series = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(13)]
    return where(x.abs() < 0.5, x * polynomial(x * x, series), with_sign_of(1 - erfc(x.abs()), x))


def _small_power_of_two(whole: Expr) -> Expr:
    """Exact up to `_SMALL_EXPONENT` either way."""
    exponent = where(whole.abs() < const(_SMALL_EXPONENT + 1, whole.dtype), whole, 0).to(torch.int32)
    one, zero = const(1, torch.int32), const(0, torch.int32)
    return (one << exponent.maximum(zero)).to(whole.dtype) / (one << (-exponent).maximum(zero)).to(whole.dtype)


def exp2(x: Expr) -> Expr:
    """Exact at whole numbers."""
    x = x.clamp(-4096, 4096)
    part = ((x - x.round()) * LOG_2).exp()
    value = times_power_of_two(part, where(x.isnan(), 0, x.round()).to(torch.int32))
    return where(x.abs() < _SMALL_EXPONENT, part * _small_power_of_two(x.round()), value) if has_routines() else value


def log2(x: Expr) -> Expr:
    """Exact at powers of two."""
    significand, exponent = split_exponent(x)
    high = significand > math.sqrt(2)
    value = where(high, significand * 0.5, significand).log() * (1 / LOG_2) + (exponent + high).to(x.dtype)
    value = where((x > 0) & is_finite(x), value, x.log())
    if not has_routines():
        return value
    whole = (x.unary("log") * (1 / LOG_2)).round()
    quick = (x / _small_power_of_two(whole)).unary("log") * (1 / LOG_2) + whole
    return where(whole.abs() < _SMALL_EXPONENT, quick, value)


def log10(x: Expr) -> Expr:
    """Exact at powers of ten, where users count digits."""
    value = x.log() / math.log(10)
    whole = value.round()
    return where(_by_squaring(const(10, x.dtype), whole).eq(x), whole, value)


def softplus(x: Expr) -> Expr:
    return x.maximum(0) + log1p((-x.abs()).exp())


def half_exp(x: Expr) -> Expr:
    """exp(x) / 2, which is finite a little further than exp(x)."""
    root = (x * 0.5).exp()
    return root * 0.5 * root


def sinh(x: Expr) -> Expr:
    grown = expm1(x.abs())
    return with_sign_of(where(x.abs() < 20, (grown + grown / (grown + 1)) * 0.5, half_exp(x.abs())), x)


def cosh(x: Expr) -> Expr:
    half = where(x.abs() < 20, x.abs().exp() * 0.5, half_exp(x.abs()))
    return half + 0.25 / half


def asinh(x: Expr) -> Expr:
    size = x.abs()
    near = log1p(size + size * size / ((size * size + 1).sqrt() + 1))
    return with_sign_of(where(size < 1e9, near, size.log() + LOG_2), x)


def acosh(x: Expr) -> Expr:
    near = log1p(x - 1 + ((x - 1) * (x + 1)).sqrt())
    return where(x < 1, math.nan, where(x < 1e9, near, x.log() + LOG_2))


def atanh(x: Expr) -> Expr:
    size = x.abs()
    return with_sign_of(log1p(size * 2 / (1 - size)) * 0.5, x)


def _by_squaring(base: Expr, exponent: Expr) -> Expr:
    """For a whole exponent below 128 in size; NaN for any other."""
    exact = exponent.floor().eq(exponent) & (exponent.abs() < 128)
    bits = where(exact, exponent.abs(), 0).to(torch.int32)
    result, square = const(1, base.dtype), base
    for bit in range(7):
        result = where((bits & const(1 << bit, torch.int32)).ne(0), result * square, result)
        square = square * square
    return where(exact, where(exponent < 0, 1 / result, result), math.nan)


def _double_power(size: Expr, exponent: Expr) -> Expr:
    """Small whole exponents go by squaring, so that 2**10 is exactly 1024."""
    exact = _by_squaring(size, exponent)
    return where(exact.isnan(), (exponent * size.log()).exp(), exact)


def power(base: Expr, exponent: Expr) -> Expr:
    """C's pow. GPUs compute it as exp(y·log x), so signs and special cases are settled here."""
    size = base.abs()
    magnitude = _double_power(size, exponent) if is_double(base) else size.binary("pow", exponent)
    magnitude = where(size.eq(1) | exponent.eq(0), 1, magnitude)
    undefined = (base < 0) & (base > -math.inf) & exponent.floor().ne(exponent)
    return where(undefined, math.nan, where(is_odd(exponent) & is_negative(base), -magnitude, magnitude))
