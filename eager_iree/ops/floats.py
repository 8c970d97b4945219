"""Exact operations on the sign, exponent and significand of floats.

They use no library function, since IREE links few, and no error-free splitting, since IREE may contract
any product and sum into one fused instruction.
"""

import math

import torch

from ..graph.expr import Expr, const, where

BIT_PATTERNS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def is_double(x: Expr) -> bool:
    return x.dtype is torch.float64


def is_finite(x: Expr) -> Expr:
    return x.abs() < const(math.inf, x.dtype)


def is_negative(x: Expr) -> Expr:
    """The sign bit of anything but NaN."""
    return (x < 0) | (1 / x < 0)


def sign_bit(x: Expr) -> Expr:
    return (x.bits(BIT_PATTERNS[x.dtype.itemsize]) if x.is_float else x) < 0


def with_sign_of(magnitude: Expr, x: Expr) -> Expr:
    return where(is_negative(x), -magnitude, magnitude)


def trunc(x: Expr) -> Expr:
    return where(x < 0, x.ceil(), x.floor())


def is_odd(x: Expr) -> Expr:
    return x.floor().eq(x) & (x * 0.5).floor().ne(x * 0.5)


def _exponent_steps(x: Expr) -> list[int]:
    return [1 << bit for bit in reversed(range(10 if is_double(x) else 7))]


def split_exponent(size: Expr, at_least_one: bool = False) -> tuple[Expr, Expr]:
    """A positive, finite number as m in [1, 2) and an int32 e, with size = m·2**e. By binary search."""
    exponent = const(0, torch.int32)
    for direction in (1,) if at_least_one else (1, -1):
        # Subnormal numbers take one step more.
        for step in _exponent_steps(size)[: direction < 0] + _exponent_steps(size):
            far = size >= const(2.0**step, size.dtype) if direction > 0 else size < const(2.0 ** (1 - step), size.dtype)
            size = where(far, size * const(2.0 ** (-direction * step), size.dtype), size)
            exponent = where(far, exponent + const(direction * step, torch.int32), exponent)
    return size, exponent


def times_power_of_two(x: Expr, exponent: Expr) -> Expr:
    """x·2**exponent for an integer exponent. No step overflows unless the result does."""
    steps = _exponent_steps(x)
    left = exponent.clamp(-8 * steps[0], 8 * steps[0]).to(torch.int32).abs()
    for step in [steps[0]] * 3 + steps:
        factor = where(exponent < 0, const(2.0**-step, x.dtype), const(2.0**step, x.dtype))
        count = const(step, torch.int32)
        x, left = where(left >= count, x * factor, x), where(left >= count, left - count, left)
    return x


def _product_modulo(a: Expr, b: Expr, modulus: Expr) -> Expr:
    """For integers below 2**54. The products wrap around, but their small difference is right."""
    size = modulus.to(torch.float64)
    rest = a * b - (a.to(torch.float64) * b.to(torch.float64) / size).to(torch.int64) * modulus
    rest = rest - (rest.to(torch.float64) / size).round().to(torch.int64) * modulus
    return where(rest < const(0, torch.int64), rest + modulus, rest)


def _double_modulo(a: Expr, b: Expr) -> Expr:
    """For magnitudes. The significand of `a` is raised to the exponent of `b` by modular squaring."""
    usual = is_finite(a) & (a >= b) & (b > 0)
    (top, high), (bottom, low) = (split_exponent(where(usual, x, 1)) for x in (a, b))
    top, bottom = ((x * const(2.0**52, x.dtype)).to(torch.int64) for x in (top, bottom))
    factor, gap = const(1, torch.int64), (high - low).to(torch.int64)
    for bit in reversed(range(11)):
        doubling = (gap >> const(bit, torch.int64)) & const(1, torch.int64)
        factor = _product_modulo(factor, factor << doubling, bottom)
    rest = times_power_of_two(_product_modulo(top, factor, bottom).to(a.dtype), low - 52)
    return where(usual, rest, where(a < b, a, math.nan))


def fmod(a: Expr, b: Expr) -> Expr:
    # torch-mlir's fmod is a - trunc(a / b) * b, which is inexact. Its remainder is exact, in float32.
    rest = _double_modulo(a.abs(), b.abs()) if is_double(a) else a.abs().binary("remainder", b.abs())
    return with_sign_of(rest, a)
