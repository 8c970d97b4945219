"""Reductions, scans and products of complex numbers."""

import math
from collections.abc import Callable
from typing import Any

from ...graph.expr import Dims, Expr, arange, concatenate, where
from ...graph.pairs import Complex, each_part, matmul
from .. import context, reductions
from ..floats import is_finite
from ..indexing import take_along
from ..moments import wide_moments
from ..registry import Unsupported, aten, for_complex
from . import functions as f
from .arithmetic import scaled


def _accumulated(z: Expr | Complex) -> Complex:
    dtype = context.result().dtype
    if not dtype.is_complex:
        raise Unsupported("it has no rule that makes reals of complex numbers")
    return Complex.of(z, dtype.to_real()).widen()


def product(z: Complex) -> Complex:
    """Along the last dimension, which it keeps."""
    if not z.shape[-1]:
        return Complex.of(1, z.real.dtype).expand((*z.shape[:-1], 1))
    return reductions.halving_fold(z, Complex.__mul__)


@for_complex(aten.prod)
def prod(x: Expr | Complex, dim: int | None = None, keepdim: bool = False, dtype: Any = None) -> Complex:
    z = _accumulated(x)
    return product(z.reshape(z.numel()) if dim is None or not z.ndim else z.movedim(dim, -1))


def _scanned(z: Complex, dim: int, merge: Callable[[Complex, Complex], Complex]) -> Complex:
    def merge_parts(a: Expr, b: Expr, c: Expr, d: Expr) -> list[Expr]:
        merged = merge(Complex(a, b), Complex(c, d))
        return [merged.real, merged.imag]

    return Complex(*reductions.doubling_scan([z.real, z.imag], dim, merge_parts)) if z.ndim else z


for_complex(aten.cumprod)(lambda x, dim, dtype: _scanned(_accumulated(x), dim, Complex.__mul__))


@for_complex(aten.logcumsumexp, aten._logcumsumexp)
def logcumsumexp(x: Complex, dim: int) -> Complex:
    """Added in order, each total takes the branch of the larger of the last total and the new term."""
    z = _accumulated(x)
    total = _scanned(z, dim, f.log_add_exp)
    if not z.ndim:
        return total
    place = arange(z.shape[dim], dim, z.ndim)
    last = total.map(lambda part: take_along(part, dim, (place - 1).maximum(0)))
    restarts = place.eq(0) | (z.real >= last.real)
    turns = ((where(restarts, z.imag, last.imag) - total.imag) / math.tau).round()
    turns = reductions.doubling_scan([restarts, turns], dim, lambda a, m, b, n: [a | b, where(b, n, m + n)])[1]
    return Complex(total.real, total.imag + where(is_finite(turns), turns, 0) * math.tau)


@for_complex(aten.logsumexp)
def logsumexp(x: Complex, dim: Dims, keepdim: bool) -> Complex:
    z = _accumulated(x)
    peak = z.real.max(dim)
    peak = where(peak.abs().eq(math.inf), 0, peak)
    return f.log(f.exp(z - peak).sum(dim)) + peak


def _variance_and_mean(z: Complex, dim: Dims, correction: float | None, keepdim: bool) -> tuple[Expr, Complex]:
    real, imag = (wide_moments(x, dim, 1 if correction is None else correction) for x in (z.real, z.imag))
    return real.variance + imag.variance, Complex(real.mean, imag.mean)


def _deviation_and_mean(*args: Any, **kwargs: Any) -> tuple[Expr, Complex]:
    variance, mean = _variance_and_mean(*args, **kwargs)
    return variance.sqrt(), mean


for_complex(aten.var_mean)(_variance_and_mean)
for_complex(aten.std_mean)(_deviation_and_mean)
for_complex(aten.var)(lambda *args, **kwargs: _variance_and_mean(*args, **kwargs)[0])
for_complex(aten.std)(lambda *args, **kwargs: _deviation_and_mean(*args, **kwargs)[0])


@for_complex(aten.linalg_vector_norm, aten.linalg__powsum, aten.norm)
def of_sizes(z: Complex, *args: Any, **kwargs: Any) -> Expr:
    return context.real_rule()(f.size(Complex.of(z, context.result().dtype).widen()), *args, **kwargs)


@for_complex(aten.renorm)
def renorm(z: Complex, order: float, dim: int, limit: float) -> Complex:
    with context.of_part("real"):
        return z * reductions.renorm_factor(f.size(z), order, dim, limit)


def _blend(added: Complex, product: Complex, beta: complex, alpha: complex) -> Complex:
    """A zero `beta` ignores the added term, NaN included."""
    return scaled(product, alpha) if beta == 0 else scaled(product, alpha) + scaled(added, beta)


def _mv(matrix: Complex, vector: Complex) -> Complex:
    return matmul(matrix, vector.unsqueeze(1)).squeeze(1)


for_complex(aten.mm.default, aten.bmm.default)(matmul)
for_complex(aten.mv)(_mv)
for_complex(aten.dot)(lambda a, b: (a * b).sum())
for_complex(aten.vdot)(lambda a, b: (a.conj() * b).sum())
for_complex(aten.addmm.default, aten.baddbmm.default)(lambda c, a, b, **factors: _blend(c, matmul(a, b), **factors))
for_complex(aten.addmv)(lambda c, a, b, **factors: _blend(c, _mv(a, b), **factors))


@for_complex(aten.addbmm)
def addbmm(added: Complex, a: Complex, b: Complex, **factors: complex) -> Complex:
    depth = a.shape[0] * a.shape[2]
    return _blend(added, matmul(a.transpose(0, 1).reshape(a.shape[1], depth), b.reshape(depth, b.shape[2])), **factors)


@for_complex(aten.addr)
def addr(added: Any, a: Any, b: Any, **factors: complex) -> Complex:
    return _blend(_accumulated(added), _accumulated(a).unsqueeze(1) * _accumulated(b), **factors)


@for_complex(aten.linear.default)
def linear(x: Complex, weight: Complex, bias: Complex | None) -> Complex:
    rows = x if x.ndim > 1 else x.unsqueeze(0)
    found = matmul(rows, weight.transpose()) if weight.ndim > 1 else (rows * weight).sum(-1).squeeze(-1)
    return found if bias is None else found + bias


@for_complex(aten.linalg_cross)
def cross(a: Complex, b: Complex, dim: int) -> Complex:
    x, y = ([side.narrow(dim, i % 3, 1) for i in range(1, 5)] for side in (a, b))
    return each_part(lambda *rows: concatenate(rows, dim), *(x[i] * y[i + 1] - x[i + 1] * y[i] for i in range(3)))
