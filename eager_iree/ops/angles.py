"""Trigonometric functions of expressions, and their inverses. IREE's own lose all accuracy beyond 1e6."""

import functools
import math
from fractions import Fraction

import torch

from ..graph.expr import Expr, const, where
from .context import has_routines
from .elementary import polynomial
from .floats import is_double, is_finite, is_negative, is_odd, split_exponent, with_sign_of

_PRECISION = 1280


@functools.cache
def _turns_per_radian() -> int:
    """2**_PRECISION / 2π, by Machin's formula."""
    one = 1 << (_PRECISION + 32)

    def arc_cotangent(n: int) -> int:
        return sum((-1) ** k * (one // n ** (2 * k + 1) // (2 * k + 1)) for k in range(_PRECISION // 4))

    return (one << _PRECISION) // (32 * arc_cotangent(5) - 8 * arc_cotangent(239))


def _long(value: int) -> Expr:
    return const(value, torch.int64)


def _digits(exponent: Expr, count: int, blocks: range) -> list[Expr]:
    """The first `count` 32-bit digits of the fraction of 2**exponent / 2π; exponent // 32 is in `blocks`."""
    block, shift = exponent >> _long(5), _long(32) - (exponent & _long(31))
    digits = []
    for place in range(count):
        pairs = [_long((_turns_per_radian() >> (_PRECISION - 32 * (b + place + 2))) % 2**64) for b in blocks]
        chosen = pairs[0]
        for number, pair in zip(blocks[1:], pairs[1:]):
            chosen = where(block.eq(_long(number)), pair, chosen)
        digits.append((chosen >> shift) & _long(2**32 - 1))
    return digits


def _quarter_turns(size: Expr) -> tuple[Expr, Expr]:
    """A magnitude as a whole number of quarter turns, and an angle of at most an eighth of a turn.

    This is Payne and Hanek's reduction. It runs in integers, where a turn is 2**64 and so whole turns
    drop out by wrapping around. It is right for every finite number, and float32 needs no float64.
    """
    double, word, low_bits = is_double(size), _long(32), _long(2**32 - 1)
    significand, exponent = split_exponent(where(is_finite(size), size, 1), at_least_one=True)
    # One bit more than a significand has, for sizes between a half and one.
    width = 53 if double else 24
    whole = (significand * const(2.0**width, size.dtype)).to(torch.int64 if double else torch.int32).to(torch.int64)
    exponent = exponent.to(torch.int64) - _long(width)
    parts = [(whole & _long(2**27 - 1), exponent), (whole >> _long(27), exponent + _long(27))]
    high, lower = _long(0), [_long(0)] * (2 if double else 0)
    for part, scale in parts if double else [(whole, exponent)]:
        digits = _digits(scale, 3 + len(lower), range(-2, 32) if double else range(-1, 4))
        products = [part * digit for digit in digits]
        high = high + (products[0] << word) + products[1] + (products[2] >> word)
        lower = [low + (products[i] & low_bits) + (products[i + 1] >> word) for i, low in enumerate(lower, 2)]
    turns = (high + _long(1 << 61)) >> _long(62)
    rest = (high - (turns << _long(62))).to(size.dtype)
    for place, low in enumerate(lower, 1):
        rest = rest + low.to(size.dtype) * const(2.0 ** (-32 * place), size.dtype)
    angle = where(is_finite(size), rest * const(math.tau / 2**64, size.dtype), math.nan)
    small = size < const(0.75, size.dtype)
    return where(small, _long(0), turns).to(torch.int32), where(small, size, angle)


def _few_quarter_turns(x: Expr) -> tuple[Expr, Expr]:
    """Cody and Waite's reduction, for sizes up to 2**20: π/2 in parts whose products with the turns are exact."""
    turns = (x * const(2 / math.pi, x.dtype)).round()
    angle, rest = x.to(torch.float64), Fraction(1 << _PRECISION, 4 * _turns_per_radian())
    for bits in (32, 65, 98, 160) if is_double(x) else (32, 160):
        part = float(Fraction(round(rest * 2**bits), 2**bits))
        angle, rest = angle - turns.to(torch.float64) * const(part, torch.float64), rest - Fraction(part)
    is_turned = turns.abs() > const(0, x.dtype)
    return where(is_turned, turns, const(0, x.dtype)).to(torch.int32), where(is_turned, angle.to(x.dtype), x)


def turned(turns: Expr, angle: Expr) -> tuple[Expr, Expr]:
    terms, square = range(9 if is_double(angle) else 5), angle * angle
    sine = angle * polynomial(square, [(-1) ** n / math.factorial(2 * n + 1) for n in terms])
    cosine = polynomial(square, [(-1) ** n / math.factorial(2 * n) for n in range(len(terms) + 1)])

    def at(quarter: Expr) -> Expr:
        value = where((quarter & one).eq(one), cosine, sine)
        return where((quarter & two).eq(two), -value, value)

    one, two = const(1, torch.int32), const(2, torch.int32)
    return at(turns), at(turns + one)


def sin_and_cos(x: Expr) -> tuple[Expr, Expr]:
    sine, cosine = turned(*_quarter_turns(x.abs()))
    sine = with_sign_of(sine, x)
    if not has_routines():
        return sine, cosine
    is_large, quick = x.abs() > const(2.0**20, x.dtype), turned(*_few_quarter_turns(x))
    return where(is_large, sine, quick[0]), where(is_large, cosine, quick[1])


def sin_and_cos_of_pi_times(x: Expr) -> tuple[Expr, Expr]:
    """Exact at the multiples of a half."""
    whole = x.round()
    halves = ((x - whole) * 2).round()
    turns = where(is_finite(x), halves, 0).to(torch.int32) + is_odd(whole).widen() * 2
    return turned(turns, (x - whole - halves * 0.5) * math.pi)


def sinc(x: Expr) -> Expr:
    return where(x.eq(0), 1, sin_and_cos_of_pi_times(x)[0] / (x * math.pi))


def atan2(y: Expr, x: Expr) -> Expr:
    across, up = x.abs(), y.abs()
    slope = where(across.eq(up), up.ne(0).to(x.dtype), across.minimum(up) / across.maximum(up))
    steep = slope > math.tan(math.pi / 8)
    slope = where(steep, (slope - 1) / (slope + 1), slope)
    series = [(-1) ** n / (2 * n + 1) for n in range(21 if is_double(x) else 9)]
    angle = slope * polynomial(slope * slope, series)
    angle = where(steep, angle + math.pi / 4, angle)
    angle = where(up > across, math.pi / 2 - angle, angle)
    return with_sign_of(where(is_negative(x), math.pi - angle, angle), y)


def other_leg(x: Expr) -> Expr:
    """sqrt(1 - x²), without cancellation near one."""
    return ((1 - x) * (1 + x)).sqrt()
