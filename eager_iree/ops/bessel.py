"""Bessel and Airy functions: power series near zero, and fitted corrections to the asymptotic forms beyond."""

import functools
import math
from collections.abc import Callable

import torch

from ..graph.expr import Expr, where
from . import fits
from .angles import sin_and_cos
from .context import result
from .elementary import chebyshev, polynomial
from .promotion import elementwise, in_double
from .registry import Unsupported, aten

_EULER = 0.5772156649015329


def _series(order: int, x: Expr, sign: int, harmonic: bool = False) -> Expr:
    """I (`sign` 1) or J (-1) for |x| ≤ 8; with `harmonic`, the sum that the second kind adds to them."""
    terms = []
    for k in range(24):
        weight = sum(1 / n for top in (k, k + order) for n in range(1, top + 1)) / 2 if harmonic else 1
        terms.append(sign**k * weight / (math.factorial(k) * math.factorial(k + order)))
    total = polynomial(x * x * 0.25, terms)
    return total * x * 0.5 if order else total


def _logarithmic(order: int, x: Expr, sign: int) -> Expr:
    """π/2·Y for `sign` -1; and for 1, -K0 or K1."""
    total = ((x * 0.5).log() + _EULER) * _series(order, x, sign) - _series(order, x, sign, harmonic=True)
    return where(x.eq(0), sign * math.inf, total + sign / x) if order else total


def _waves(order: str, turn: float, x: Expr) -> tuple[Expr, Expr]:
    """J and Y for x ≥ 8, whose phase lags by the angle `turn`."""
    t = 128 / (x * x) - 1
    p, q = chebyshev(t, fits.HANKEL_P[order]), chebyshev(t, fits.HANKEL_Q[order]) / x
    sine, cosine = sin_and_cos(x)
    sine, cosine = sine * math.cos(turn) - cosine * math.sin(turn), cosine * math.cos(turn) + sine * math.sin(turn)
    height = (2 / math.pi / x).sqrt()
    return (p * cosine - q * sine) * height, (p * sine + q * cosine) * height


def _decay(order: str, x: Expr) -> Expr:
    """exp(x)·K(x) for x ≥ 2."""
    return chebyshev(4 / x - 1, fits.BESSEL_K[order]) / x.sqrt()


def _with_parity(order: int, value: Expr, x: Expr) -> Expr:
    return where(x < 0, -value, value) if order else value


def bessel_j(order: int, x: Expr) -> Expr:
    far = _waves(str(order), (2 * order + 1) * math.pi / 4, x.abs())[0]
    return where(x.abs() <= 8, _series(order, x, -1), _with_parity(order, far, x))


def bessel_y(order: int, x: Expr) -> Expr:
    far = _waves(str(order), (2 * order + 1) * math.pi / 4, x)[1]
    return where(x <= 8, _logarithmic(order, x, -1) * (2 / math.pi), far)


def bessel_i(order: int, scaled: bool, x: Expr) -> Expr:
    size, near = x.abs(), _series(order, x, 1)
    far = _with_parity(order, chebyshev(16 / size - 1, fits.BESSEL_I[str(order)]) / size.sqrt(), x)
    return where(size <= 8, near * (-size).exp(), far) if scaled else where(size <= 8, near, far * size.exp())


def bessel_k(order: int, scaled: bool, x: Expr) -> Expr:
    near, far = _logarithmic(order, x, 1) * (2 * order - 1), _decay(str(order), x)
    return where(x <= 2, near * x.exp(), far) if scaled else where(x <= 2, near, far * (-x).exp())


def _below_double(function: Callable[[int, Expr], Expr], order: int, x: Expr) -> Expr:
    if result().dtype is torch.float64:
        raise Unsupported("PyTorch's float64 values are good to only six digits, so exact ones would differ")
    return function(order, x)


for _order, _plain in enumerate((aten.i0, aten.special_i1)):
    for _op, _function in (
        (f"bessel_j{_order}", functools.partial(_below_double, bessel_j, _order)),
        (f"bessel_y{_order}", functools.partial(_below_double, bessel_y, _order)),
        (f"modified_bessel_k{_order}", functools.partial(bessel_k, _order, False)),
        (f"scaled_modified_bessel_k{_order}", functools.partial(bessel_k, _order, True)),
    ):
        in_double(getattr(aten, f"special_{_op}"))(_function)
    # These series have no cancellation, so any dtype will do.
    _modified, _scaled = getattr(aten, f"special_modified_bessel_i{_order}"), getattr(aten, f"special_i{_order}e")
    elementwise(_plain, _modified, to_float=True)(functools.partial(bessel_i, _order, False))
    elementwise(_scaled, to_float=True)(functools.partial(bessel_i, _order, True))


@elementwise(aten.special_spherical_bessel_j0, to_float=True)
def spherical_bessel_j0(x: Expr) -> Expr:
    return where(x.eq(0), 1, where(x.abs().eq(math.inf), 0, sin_and_cos(x)[0] / x))


@in_double(aten.special_airy_ai)
def airy_ai(x: Expr) -> Expr:
    value, slope = [3 ** (-2 / 3) / math.gamma(2 / 3)], [-(3 ** (-1 / 3)) / math.gamma(1 / 3)]
    for k in range(3, 75, 3):
        value.append(value[-1] / (k * (k - 1)))
        slope.append(slope[-1] / (k * (k + 1)))
    near = polynomial(x * x * x, value) + x * polynomial(x * x * x, slope)
    root = (x.abs() / 3).sqrt()
    phase = x.abs() * x.abs().sqrt() * (2 / 3)
    falling = where(x.eq(math.inf), math.nan, _decay("1/3", phase) * (-phase).exp() * root / math.pi)
    return where(x > 2.09, falling, where(x < -5.25, _waves("1/3", math.pi / 4, phase)[0] * root, near))
