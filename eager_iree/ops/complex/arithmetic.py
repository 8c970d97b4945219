"""Elementwise rules for complex numbers."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from ...graph.expr import Expr, arange, lift, where
from ...graph.pairs import Complex, cast, choose, squared_size
from .. import angles, context
from ..promotion import common_dtype, promoted
from ..registry import F, aten, for_complex, rule
from . import functions as f


def together(*operands: Any) -> list[Complex]:
    """The operands as complex numbers of the type that their op computes in."""
    dtype = common_dtype(*(x.real if isinstance(x, Complex | complex) else x for x in operands))
    return [Complex.of(x, dtype).widen() for x in operands]


def scaled(z: Complex, factor: Any) -> Complex:
    """Skips a factor that was left at its default of one."""
    if type(factor) in (int, float) and factor == 1:
        return z
    return z * (Complex.of if type(factor) is complex else lift)(factor, z.real.widen().dtype)


def elementwise(*ops: Any, operands: int = 1) -> Callable[[F], F]:
    def register(function: F) -> F:
        for_complex(*ops)(lambda *args, **named: function(*together(*args[:operands]), *args[operands:], **named))
        return function

    return register


def _sinc(z: Complex) -> Complex:
    return choose(z.is_nonzero(), f.sin(z * math.pi) / (z * math.pi), 1)


_UNARY: dict[Any, Callable[[Complex], Expr | Complex]] = {
    aten.neg: operator.neg,
    aten.abs: f.size,
    aten.angle: f.angle,
    aten.sgn: f.sign,
    aten._conj_physical: Complex.conj,
    aten.conj_physical: Complex.conj,
    aten.reciprocal: lambda z: 1 / z,
    aten.sqrt: f.sqrt,
    aten.rsqrt: lambda z: 1 / f.sqrt(z),
    aten.exp: f.exp,
    aten.exp2: lambda z: f.exp(z * math.log(2)),
    aten.expm1: f.expm1,
    aten.log: f.log,
    aten.log2: lambda z: f.log(z) / math.log(2),
    aten.log10: lambda z: f.log(z) / math.log(10),
    aten.log1p: f.log1p,
    aten.sinh: f.sinh,
    aten.cosh: f.cosh,
    aten.tanh: f.tanh,
    aten.sin: f.sin,
    aten.cos: lambda z: f.cosh(z.times_i()),
    aten.tan: lambda z: f.tanh(z.times_i()).over_i(),
    aten.sinc: _sinc,
    aten.asin: f.asin,
    aten.acos: f.acos,
    aten.atan: lambda z: f.atanh(z.times_i()).over_i(),
    aten.asinh: lambda z: f.asin(z.times_i()).over_i(),
    aten.acosh: f.acosh,
    aten.atanh: f.atanh,
    aten.sigmoid: f.sigmoid,
    aten.silu: lambda z: z / (f.exp(-z) + 1),
    aten.isnan: lambda z: z.real.isnan() | z.imag.isnan(),
    aten.isinf: lambda z: z.real.abs().eq(math.inf) | z.imag.abs().eq(math.inf),
}
_BINARY: dict[Any, Any] = {
    aten.add: lambda a, b, alpha=1: a + scaled(b, alpha),
    aten.sub: lambda a, b, alpha=1: a - scaled(b, alpha),
    aten.rsub: lambda a, b, alpha=1: b - scaled(a, alpha),
    aten.mul: operator.mul,
    aten.div: lambda a, b, rounding_mode=None: a / b,
    aten.pow: f.power,
    aten.eq: Complex.eq,
    aten.ne: lambda a, b: ~a.eq(b),
    aten.logaddexp: f.log_add_exp,
    aten.sigmoid_backward: lambda grad, y: grad * ((1 - y) * y).conj(),
    aten.tanh_backward: lambda grad, y: grad * (1 - y * y).conj(),
    aten.ldexp.Tensor: lambda z, exponent: z * f.exp(exponent * math.log(2)),
}
for _count, _table in enumerate((_UNARY, _BINARY), 1):
    for _op, _function in _table.items():
        elementwise(_op, operands=_count)(_function)

elementwise(aten.addcmul, operands=3)(lambda x, a, b, value=1: x + scaled(a, value) * b)
elementwise(aten.addcdiv, operands=3)(lambda x, a, b, value=1: x + scaled(a, value) / b)
for_complex(aten.where.self)(lambda condition, a, b: choose(condition, *together(a, b)))


@elementwise(aten.lerp, operands=3)
def lerp(start: Complex, end: Complex, weight: Complex) -> Complex:
    near_start = squared_size(weight) < 0.25
    return choose(near_start, start, end) + choose(near_start, weight, weight - 1) * (end - start)


@for_complex(aten.pow.Tensor_Scalar)
def power_of_number(x: Expr | Complex, exponent: complex) -> Complex:
    """PyTorch computes the common exponents without a logarithm."""
    z, w = together(x, exponent)
    shortcuts: dict[complex, Callable[[], Complex]] = {1: lambda: z, 2: lambda: z * z, 3: lambda: z * z * z}
    shortcuts |= {0.5: lambda: f.sqrt(z), -0.5: lambda: 1 / f.sqrt(z), -1: lambda: 1 / z, -2: lambda: 1 / (z * z)}
    return shortcuts[exponent]() if exponent in shortcuts else f.power(z, w)


@for_complex(aten.logical_and, aten.logical_or, aten.logical_xor, aten.logical_not)
@for_complex(aten.any, aten.all, aten.count_nonzero, aten.nonzero_static)
def of_truth_values(*args: Any, **kwargs: Any) -> Expr:
    return context.real_rule()(*(cast(x, torch.bool) if isinstance(x, Complex) else x for x in args), **kwargs)


rule(aten.complex, any_size=True, takes_complex=True)(Complex)


@rule(aten.polar, any_size=True, takes_complex=True)
def polar(size: Expr, angle: Expr) -> Complex:
    size, angle = promoted(size, angle)
    sine, cosine = angles.sin_and_cos(angle)
    return Complex(cosine, sine) * size


def _spaced(start: Any, end: Any, steps: int) -> Complex:
    first, last = (Complex.of(x, context.result().dtype.to_real()).widen() for x in (start, end))
    if steps == 1:
        return first
    step, place = (last - first) / (steps - 1), arange(steps)
    early = place < steps // 2
    return choose(early, first, last) + step * where(early, place, place - (steps - 1)).to(step.real.dtype)


for_complex(aten.linspace)(lambda start, end, steps, **_: _spaced(start, end, steps))


@for_complex(aten.logspace)
def logspace(start: Any, end: Any, steps: int, base: float, **_: Any) -> Complex:
    exponent = _spaced(start, end, steps)
    return f.power(Complex.of(base, exponent.real.dtype), exponent)
