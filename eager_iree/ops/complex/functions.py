"""Elementary functions of complex numbers. The sign of a zero says which side of a branch cut it is on, as in C."""

import math

import torch

from ...graph.expr import Expr, const, where
from ...graph.pairs import Complex, choose
from .. import angles, elementary
from ..floats import is_finite, with_sign_of
from ..transcendental import hypot


def size(z: Complex) -> Expr:
    return hypot(z.real, z.imag)


def angle(z: Complex) -> Expr:
    return angles.atan2(z.imag, z.real)


def sign(z: Complex) -> Complex:
    return choose(z.is_nonzero(), z / size(z), 0)


def _times(factor: Expr, x: Expr) -> Expr:
    """A zero factor beats an infinite `x`."""
    return where(factor.eq(0) & ~is_finite(x), factor, factor * x)


def exp(z: Complex) -> Complex:
    (sine, cosine), is_huge = angles.sin_and_cos(z.imag), z.real > math.log(torch.finfo(z.real.dtype).max)
    # The size may be out of range when the parts are not.
    root = elementary.exp(where(is_huge, z.real * 0.5, z.real))
    return Complex(cosine, sine).map(lambda part: _times(_times(part, root), where(is_huge, root, 1)))


def expm1(z: Complex) -> Complex:
    sine, cosine = angles.sin_and_cos(z.imag * 0.5)
    fall, grown = sine * sine * 2, elementary.expm1(z.real)
    return Complex(grown * (1 - fall) - fall, _times(sine * cosine * 2, elementary.exp(z.real)))


def _log_size(z: Complex, square_less_one: Expr) -> Expr:
    """Near the unit circle, the size itself has lost the digits that matter."""
    is_huge = z.real.abs().maximum(z.imag.abs()) > torch.finfo(z.real.dtype).max / 2
    far = size(z * where(is_huge, 0.5, const(1, z.real.dtype))).log() + is_huge.to(z.real.dtype) * elementary.LOG_2
    return where(square_less_one.abs() < 0.5, elementary.log1p(square_less_one) * 0.5, far)


def log(z: Complex) -> Complex:
    large, small = z.real.abs().maximum(z.imag.abs()), z.real.abs().minimum(z.imag.abs())
    return Complex(_log_size(z, (large - 1) * (large + 1) + small * small), angle(z))


def log1p(z: Complex) -> Complex:
    return Complex(_log_size(z + 1, z.real * (z.real + 2) + z.imag * z.imag), angle(z + 1))


def sqrt(z: Complex) -> Complex:
    x, y = z.real, z.imag
    is_huge = x.abs().maximum(y.abs()) > 1
    scaled = z * where(is_huge, 0.25, const(4, x.dtype))
    large = ((scaled.real.abs() + size(scaled)) * 0.5).sqrt() * where(is_huge, 2, const(0.5, x.dtype))
    small = where(y.abs().eq(math.inf), math.inf, where(large.eq(0), 0, y.abs() / (large * 2)))
    large = where(y.abs().eq(math.inf), math.inf, large)
    return Complex(where(x < 0, small, large), with_sign_of(where(x < 0, large, small), y))


def power(z: Complex, w: Complex) -> Complex:
    of_zero = choose(w.real > 0, Complex.of(0, z.real.dtype), math.inf)
    return choose(w.is_nonzero(), choose(z.is_nonzero() | (w.real <= 0), exp(w * log(z)), of_zero), 1)


def sinh(z: Complex) -> Complex:
    sine, cosine = angles.sin_and_cos(z.imag)
    return Complex(elementary.sinh(z.real) * cosine, _times(sine, elementary.cosh(z.real)))


def cosh(z: Complex) -> Complex:
    sine, cosine = angles.sin_and_cos(z.imag)
    return Complex(elementary.cosh(z.real) * cosine, _times(sine, elementary.sinh(z.real)))


def tanh(z: Complex) -> Complex:
    """From 20 on, the real part is one, and the other falls exponentially."""
    (sine, cosine), x = angles.sin_and_cos(z.imag), z.real.clamp(-20, 20)
    odd = elementary.sinh(x)
    divisor = odd * odd + cosine * cosine
    decay = elementary.exp((x.abs() - z.real.abs()) * 2)
    return Complex(odd * (odd * odd + 1).sqrt() / divisor, sine * cosine / divisor * decay)


def sin(z: Complex) -> Complex:
    return sinh(z.times_i()).over_i()


def sigmoid(z: Complex) -> Complex:
    return 1 / (exp(-z) + 1)


# The inverses are Kahan's, from "Branch Cuts for Complex Elementary Functions".


def asin(z: Complex) -> Complex:
    a, b = sqrt(1 - z), sqrt(z + 1)
    return Complex(
        angles.atan2(z.real, a.real * b.real - a.imag * b.imag), elementary.asinh(a.real * b.imag - a.imag * b.real)
    )


def acos(z: Complex) -> Complex:
    a, b = sqrt(1 - z), sqrt(z + 1)
    return Complex(angles.atan2(a.real, b.real) * 2, elementary.asinh(b.real * a.imag - b.imag * a.real))


def acosh(z: Complex) -> Complex:
    a, b = sqrt(z - 1), sqrt(z + 1)
    return Complex(elementary.asinh(a.real * b.real + a.imag * b.imag), angles.atan2(a.imag, b.real) * 2)


def atanh(z: Complex) -> Complex:
    x, y = z.real.abs(), z.imag
    distance = hypot(1 - x, y)
    ratio = where(distance.eq(math.inf), 0, x / distance / distance * 4)
    near_pole = (hypot(1 + x, y).log() - distance.log()) * 0.5
    real = where(is_finite(ratio), elementary.log1p(ratio) * 0.25, near_pole)
    return Complex(with_sign_of(real, z.real), angles.atan2(y, ((1 - x) * (1 + x) - y * y) * 0.5) * 0.5)


def log_add_exp(a: Complex, b: Complex) -> Complex:
    is_first = (a.real > b.real) | a.real.isnan()
    large, small = choose(is_first, a, b), choose(is_first, b, a)
    return choose(small.real.eq(-math.inf), large, large + log1p(exp(small - large)))
