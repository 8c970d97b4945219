"""The gamma function and its relatives. Like the other special functions, they compute in float64."""

import functools
import math
from fractions import Fraction

import torch

from ..graph.expr import Expr, arange, const, lift, where
from .angles import sin_and_cos, sin_and_cos_of_pi_times
from .elementary import expm1, log1p, polynomial
from .floats import is_odd, with_sign_of
from .promotion import in_double, promoted
from .registry import Unsupported, aten, rule

# Recurrences move an argument up by this much, to where the asymptotic series hold.
_SHIFT = 9
_TERMS = range(1, 9)


@functools.cache
def _bernoulli(n: int) -> Fraction:
    return -sum((math.comb(n + 1, k) * _bernoulli(k) for k in range(n)), Fraction()) / (n + 1) if n else Fraction(1)


def _stirling_rest(x: Expr) -> Expr:
    """lgamma(x) - (x - 1/2)·log(x) + x, for x ≥ _SHIFT."""
    series = [float(_bernoulli(2 * k) / (2 * k * (2 * k - 1))) for k in _TERMS]
    return polynomial(1 / (x * x), series) / x + math.log(math.tau) / 2


def _positive_lgamma(x: Expr) -> Expr:
    small, product = x < _SHIFT, x
    for k in range(1, _SHIFT):
        product = product * (x + const(k, x.dtype))
    moved = where(small, x + _SHIFT, x)
    value = (moved - 0.5) * (moved.log() - 1) - 0.5 + _stirling_rest(moved) - where(small, product, 1).log()
    return where(x.eq(1) | x.eq(2), 0, value)


@in_double(aten.lgamma)
def lgamma(x: Expr) -> Expr:
    value = _positive_lgamma(where(x < 0, 1 - x, x.abs()))
    reflected = (math.pi / sin_and_cos_of_pi_times(x)[0].abs()).log() - value
    return where(x.abs().eq(math.inf), math.inf, where(x < 0, reflected, value))


@rule(aten.mvlgamma, any_size=True)
def mvlgamma(x: Expr, p: int) -> Expr:
    x = promoted(x, to_float=True)[0]
    shifted = x - arange(p, 0, x.ndim + 1).to(x.dtype) * 0.5
    return lgamma(shifted.to(torch.float64)).realize().sum(0).squeeze(0) + p * (p - 1) * math.log(math.pi) / 4


@in_double(aten.digamma)
def digamma(x: Expr) -> Expr:
    start = where(x < 0, 1 - x, x)
    moved, series = start + _SHIFT, [0.0] + [float(_bernoulli(2 * k) / (2 * k)) for k in _TERMS]
    value = moved.log() - 0.5 / moved - polynomial(1 / (moved * moved), series)
    for k in reversed(range(_SHIFT)):
        value = value - 1 / (start + const(k, x.dtype))
    sine, cosine = sin_and_cos_of_pi_times(x)
    reflected = where(sine.eq(0), math.nan, value - cosine / sine * math.pi)
    return where(x.eq(0), with_sign_of(const(math.inf, x.dtype), -x), where(x < 0, reflected, value))


def _positive_zeta(s: Expr, q: Expr) -> Expr:
    """By the Euler-Maclaurin formula."""
    end = q + _SHIFT
    last = (-s * end.log()).exp()
    total, term = last * (end / (s - 1) + 0.5), last * s / end
    for k in range(1, 12):
        total = total + term * const(float(_bernoulli(2 * k) / math.factorial(2 * k)), s.dtype)
        term = term * (s + const(2 * k - 1, s.dtype)) * (s + const(2 * k, s.dtype)) / (end * end)
    total = where(last.eq(0), 0, total)
    for k in reversed(range(_SHIFT)):
        base = q + const(k, s.dtype)
        total = total + where(base.eq(1), 1, (-s * base.log()).exp())
    return total


@in_double(aten.special_zeta, operands=2)
def zeta(s: Expr, q: Expr) -> Expr:
    """The terms with a negative base are the difference of two sums with positive ones."""
    rank = max(s.ndim, q.ndim) + 1
    which, part = arange(3, 0, rank), q - q.floor()
    sums = _positive_zeta(s, where(q > 0, q, where(which.eq(0), part, where(which.eq(1), 1 - part, 1 - q)))).realize()
    ahead, behind = sums.select(0, 0), sums.select(0, 1) - sums.select(0, 2)
    negative = where(s.floor().eq(s), where(is_odd(s), ahead - behind, ahead + behind), math.nan)
    value = where(q > 0, ahead, where(q.floor().eq(q), math.inf, negative))
    return where(s.eq(1), math.inf, where(s < 1, math.nan, value))


@rule(aten.polygamma, any_size=True)
def polygamma(n: int, x: Expr) -> Expr:
    given = promoted(x, to_float=True)[0]
    x = given.to(torch.float64)
    if n == 0:
        return digamma(x)
    if n > 170:
        raise Unsupported("the factorial of its order overflows")
    if n > 1:
        return zeta(lift(n + 1, torch.float64), x) * float((-1) ** (n + 1) * math.factorial(n))
    # PyTorch rounds π·x first, which shows near the poles.
    value, sine = _positive_zeta(const(2, torch.float64), where(x < 0.5, 1 - x, x)), sin_and_cos(given * math.pi)[0]
    return where(x < 0.5, math.pi**2 / (sine.to(torch.float64) * sine) - value, value)


def _incomplete_gamma(a: Expr, x: Expr) -> tuple[Expr, Expr]:
    """The regularised lower and upper functions.

    Below x = 1 the lower one has a quick series. Elsewhere the smaller of the two is x^a·e^-x / Γ(a) times
    the integral over u > 0 of exp(±a·u - x·expm1(±u)), which falls steadily from one. A double-exponential
    rule integrates that with the same points for all arguments, where a continued fraction needs √a steps.
    """
    series = term = const(1, a.dtype)
    for n in range(1, 19):
        term = term * x * const(-1 / n, a.dtype)
        series = series + term * a / (a + const(n, a.dtype))
    t = arange(136, 0, max(a.ndim, x.ndim) + 1).to(a.dtype) / 16 - 3.75
    step = (t - (-t).exp()).exp() / ((x - a).abs() + x.sqrt())
    u = where(x < a, -step, step)
    integral = ((a * u - x * expm1(u)).exp() * step * ((-t).exp() + 1)).sum(0).squeeze(0) / 16
    # For a large `a`, the logarithm's huge terms are cancelled by hand.
    ratio = (x - a) / a
    large = a * (where(ratio.abs() < 0.5, log1p(ratio), (x / a).log()) - ratio) + a.log() * 0.5 - _stirling_rest(a)
    front = where(a < _SHIFT, a * x.log() - x - _positive_lgamma(a), large)
    value = where(x < 1, (front + x).exp() / a * series, front.exp() * integral)
    is_lower = (x < 1) | (x < a)
    none, whole = x.eq(0) | a.eq(math.inf), a.eq(0) | x.eq(math.inf)
    undefined = (a < 0) | (x < 0) | (a.eq(x) & none) | (a.eq(0) & x.isnan())
    value = where(undefined, math.nan, where(none | whole, 0, value))
    is_lower = none | (is_lower & ~whole)
    return where(is_lower, value, 1 - value), where(is_lower, 1 - value, value)


in_double(aten.igamma, operands=2)(lambda a, x: _incomplete_gamma(a, x)[0])
in_double(aten.igammac, operands=2)(lambda a, x: _incomplete_gamma(a, x)[1])
