"""Elementary functions of expressions, accurate over the whole range of float32 and float64.

IREE approximates exp, log, tanh and erf well in float32, and links only exp and log in float64.
The rest is built here from those.
"""

import math
from collections.abc import Sequence
from fractions import Fraction

import torch

from ..graph.expr import Expr, const, where
from .arithmetic import is_negative, with_sign_of
from .context import check

# 2/pi to 256 bits.
_TWO_OVER_PI = Fraction(0xA2F9836E4E441529FC2757D1F534DDC0DB6295993C439041FE5163ABDEBBC561, 1 << 256)
_PIECE_BITS = 26


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The coefficients start with the constant term, and are compiled in."""
    total = const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + const(coefficient, x.dtype)
    return total


def is_double(x: Expr) -> bool:
    return x.dtype is torch.float64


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


def _erf_series(x: Expr) -> Expr:
    scale = 2 / math.sqrt(math.pi)
    terms = 26 if is_double(x) else 14
    return x * polynomial(x * x, [scale * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(terms)])


def erfcx_tail(x: Expr) -> Expr:
    """exp(x²)·erfc(x) for x ≥ 1.5, by Laplace's continued fraction."""
    total = x
    for n in range(90 if is_double(x) else 24, 0, -1):
        total = x + const(n / 2, x.dtype) / total
    return const(1 / math.sqrt(math.pi), x.dtype) / total


def erfc(x: Expr) -> Expr:
    size = x.abs()
    tail = (-size * size).exp() * erfcx_tail(size.maximum(1.5))
    return where(size < 1.5, 1 - _erf_series(x), where(x < 0, 2 - tail, tail))


def erf(x: Expr) -> Expr:
    if not is_double(x):
        return x.unary("erf")
    return where(x.abs() < 1.5, _erf_series(x), with_sign_of(1 - erfc(x.abs()), x))


def _quarter_turns(x: Expr) -> tuple[Expr, Expr]:
    """x as a whole number of quarter turns, modulo 4, and an angle of at most an eighth of a turn.

    2/pi is cut into pieces so short that each product with x is exact in float64, and each is reduced
    by itself. So the angle is right even for 1e38.
    """
    wide = x.to(torch.float64)
    parts = [wide]
    if is_double(x):
        check((wide.abs() > 2.0**100) & (wide.abs() < math.inf), "its argument is beyond 2**100")
        # Adding zero by a select keeps the compiler from fusing this product into the next sum.
        split = where(wide.eq(0), wide, wide * const(2.0**27 + 1, wide.dtype))
        high = split - (split - wide)
        parts = [high, wide - high]
    rest, four = _TWO_OVER_PI, const(4, wide.dtype)
    turns = fraction = const(0, wide.dtype)
    for number in range(1, 9 if is_double(x) else 8):
        piece = Fraction(math.floor(rest * 2 ** (_PIECE_BITS * number)), 2 ** (_PIECE_BITS * number))
        rest -= piece
        for part in parts:
            product = part * const(float(piece), wide.dtype)
            fraction = fraction + (product - (product * const(0.25, wide.dtype)).round() * four)
            turns, fraction = turns + fraction.round(), fraction - fraction.round()
    angle = (fraction * const(math.pi / 2, wide.dtype)).to(x.dtype)
    return where(turns.isnan(), 0, turns).to(torch.int32), where(x.abs() < 0.5, x, angle)


def sin_and_cos(x: Expr) -> tuple[Expr, Expr]:
    turns, angle = _quarter_turns(x)
    terms, square = range(9 if is_double(x) else 5), angle * angle
    sine = angle * polynomial(square, [(-1) ** n / math.factorial(2 * n + 1) for n in terms])
    cosine = polynomial(square, [(-1) ** n / math.factorial(2 * n) for n in range(len(terms) + 1)])

    def turned(by: Expr) -> Expr:
        value = where((by & 1).eq(0), sine, cosine)
        return where((by & 2).eq(0), value, -value)

    return turned(turns), turned(turns + 1)


def _double_power(size: Expr, exponent: Expr) -> Expr:
    """Small whole exponents go by squaring, so that 2**10 is exactly 1024."""
    exact = exponent.floor().eq(exponent) & (exponent.abs() < 128)
    bits = where(exact, exponent.abs(), 0).to(torch.int32)
    result, square = const(1, size.dtype), size
    for bit in range(7):
        result = where((bits & const(1 << bit, torch.int32)).ne(0), result * square, result)
        square = square * square
    return where(exact, where(exponent < 0, 1 / result, result), (exponent * size.log()).exp())


def power(base: Expr, exponent: Expr) -> Expr:
    """C's pow. GPUs compute it as exp(y·log x), so signs and special cases are settled here."""
    size = base.abs()
    magnitude = _double_power(size, exponent) if is_double(base) else size.binary("pow", exponent)
    magnitude = where(size.eq(1) | exponent.eq(0), 1, magnitude)
    whole = exponent.floor().eq(exponent)
    odd = whole & (exponent * 0.5).floor().ne(exponent * 0.5)
    undefined = (base < 0) & (base > -math.inf) & ~whole
    return where(undefined, math.nan, where(odd & is_negative(base), -magnitude, magnitude))
