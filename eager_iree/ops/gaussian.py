"""The tails and the inverses of the error function and of the normal distribution."""

import math

from ..graph.expr import Expr, where
from . import fits
from .elementary import chebyshev, erfc, log1p, scaled_erfc
from .floats import with_sign_of
from .promotion import elementwise, in_double
from .registry import aten


@in_double(aten.special_erfcx)
def erfcx(x: Expr) -> Expr:
    tail = scaled_erfc(x.abs())
    return where(x < 0, (x * x).exp() * 2 - tail, tail)


@elementwise(aten.special_log_ndtr, to_float=True)
def log_ndtr(x: Expr) -> Expr:
    t = x * math.sqrt(0.5)
    return where(x < -1, (scaled_erfc(t.abs()) * 0.5).log() - t * t, log1p(erfc(t) * -0.5))


def _inverse_erf(y: Expr, rest: Expr) -> Expr:
    """`rest` is 1 - |y|, which the caller may know more exactly."""
    s = (-rest.log()).sqrt()
    tail = where(rest.eq(0), math.inf, s * chebyshev((s.log() - 1.55) / 1.8, fits.INVERSE_ERFC))
    return where(y.abs() <= 0.5, y * chebyshev(y * y * 8 - 1, fits.INVERSE_ERF), with_sign_of(tail, y))


elementwise(aten.erfinv, to_float=True)(lambda y: _inverse_erf(y, 1 - y.abs()))
in_double(aten.special_ndtri)(lambda p: _inverse_erf(p * 2 - 1, p.minimum(1 - p) * 2) * math.sqrt(2))
