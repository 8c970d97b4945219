"""Ops on the bits of integers and floats: shifts, divisors, signs, exponents and neighbours."""

import math
from typing import Any

import torch

from ..graph.expr import Expr, Operand, const, lift, where
from . import floats
from .context import result
from .elementary import exp2
from .promotion import elementwise, promoted
from .registry import aten, rule

# Euclid's algorithm runs this many steps in a kernel, and repeats the kernel.
_STEPS_PER_KERNEL = 4


@elementwise(aten.bitwise_left_shift, aten.__lshift__, operands=2)
def shift_left(x: Expr, by: Expr) -> Expr:
    last = torch.iinfo(x.dtype).bits - 1
    return where((by < 0) | (by > last), 0, x << (by & last))


@elementwise(aten.bitwise_right_shift, aten.__rshift__, operands=2)
def shift_right(x: Expr, by: Expr) -> Expr:
    last = torch.iinfo(x.dtype).bits - 1
    return x >> where((by < 0) | (by > last), last, by)


@elementwise(aten.gcd, operands=2)
def gcd(a: Expr, b: Expr) -> Expr:
    """On negated magnitudes, which cannot overflow. Nearest remainders shrink by 1 + √2 a step."""
    a, b = (where(x > 0, -x, x) for x in (a, b))
    for _ in range(math.ceil((torch.iinfo(result().dtype).bits / 1.27 + 2) / _STEPS_PER_KERNEL)):
        for _ in range(_STEPS_PER_KERNEL):
            rest = where(b < -1, a - a.quotient(b.minimum(-2)) * b, 0)
            a, b = where(b.eq(0), a, b), rest.maximum(b - rest)
        a, b = a.realize(), b.realize()
    return -a


@elementwise(aten.lcm, operands=2)
def lcm(a: Expr, b: Expr) -> Expr:
    divisor = gcd(a, b)
    return (a.quotient(where(divisor.eq(0), 1, divisor)) * b).abs()


rule(aten.signbit, any_size=True)(floats.sign_bit)
elementwise(aten.isinf, to_float=True)(lambda x: x.abs().eq(math.inf))
elementwise(aten.isposinf, to_float=True)(lambda x: x.eq(math.inf))
elementwise(aten.isneginf, to_float=True)(lambda x: x.eq(-math.inf))


@rule(aten.copysign, dynamic=True, any_size=True)
def copysign(x: Expr, y: Operand) -> Expr:
    size, sign = promoted(x, y, to_float=True)
    return where(floats.sign_bit(y) if isinstance(y, Expr) else floats.is_negative(sign), -size.abs(), size.abs())


@rule(aten.nextafter, any_size=True)
def nextafter(x: Expr, y: Expr) -> Expr:
    """On bit patterns, so that the denormals next to zero survive."""
    dtype = torch.promote_types(x.dtype, y.dtype) if bool(x.ndim) == bool(y.ndim) else result().dtype
    x, y, integer = x.to(dtype), y.to(dtype), floats.BIT_PATTERNS[dtype.itemsize]
    lowest, start, goal = torch.iinfo(integer).min, x.bits(integer), y.bits(integer)
    here, there = (where(bits < 0, lowest - bits, bits) for bits in (start, goal))
    moved = where(here.eq(0), where(there < 0, lowest + 1, const(1, integer)), start + 1)
    moved = where(here.ne(0) & ((here < there) ^ (here > 0)), start - 1, moved)
    return where(x.isnan(), start, where(y.isnan() | here.eq(there), goal, moved)).to(integer).bits(dtype)


@elementwise(aten.frexp.Tensor)
def frexp(x: Expr) -> Any:
    significand, exponent = floats.split_exponent(x.abs())
    usual = floats.is_finite(x) & x.ne(0)
    return where(usual, floats.with_sign_of(significand * 0.5, x), x), where(usual, exponent + 1, 0)


@rule(aten.ldexp.Tensor, any_size=True)
def ldexp(x: Expr, exponent: Expr) -> Expr:
    if x.is_float and not exponent.is_float:
        return floats.times_power_of_two(x.widen(), exponent.widen())
    exponent = promoted(exponent, to_float=True)[0].to(exponent.dtype if exponent.is_float else result().dtype)
    return x.to(result().dtype) * exp2(exponent.widen()).to(exponent.dtype)


@rule(aten.nan_to_num, any_size=True)
def nan_to_num(x: Expr, nan: float | None, high: float | None, low: float | None) -> Expr:
    if not x.is_float:
        return x
    limits = torch.finfo(x.dtype)
    finite = where(x.eq(math.inf), limits.max if high is None else high, x)
    finite = where(x.eq(-math.inf), limits.min if low is None else low, finite)
    return where(x.isnan(), 0.0 if nan is None else nan, finite)


@elementwise(aten.round.decimals)
def round_to_decimals(x: Expr, decimals: int) -> Expr:
    if not x.is_float:
        return x
    unit = lift(10.0 ** abs(decimals) if abs(decimals) < 309 else math.inf, x.dtype)
    return (x / unit).round() * unit if decimals < 0 else (x * unit).round() / unit
