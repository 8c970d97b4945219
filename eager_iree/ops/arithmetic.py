"""Elementwise arithmetic, comparisons and logic."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from ..graph.expr import Expr, Operand, const, lift, where
from ..graph.nodes import Argument
from . import floats
from .context import check
from .floats import trunc, with_sign_of
from .promotion import as_number, common_dtype, elementwise, is_single, narrowed, promoted, rounded, with_factor
from .registry import aten, composite, rule


def scaled(x: Expr, factor: Operand) -> Expr:
    """Skips a factor that was left at its default of one."""
    return x if not isinstance(factor, Expr | Argument) and factor == 1 else x * lift(factor, x.dtype)


@elementwise(aten.add, operands=2, rounds=True)
def add(a: Expr, b: Expr, alpha: Operand = 1) -> Expr:
    return a + scaled(b, alpha)


@elementwise(aten.sub, operands=2, rounds=True)
def sub(a: Expr, b: Expr, alpha: Operand = 1) -> Expr:
    return a - scaled(b, alpha)


@elementwise(aten.rsub, operands=2, rounds=True)
def rsub(a: Expr, b: Expr, alpha: Operand = 1) -> Expr:
    return b - scaled(a, alpha)


rule(aten.mul, dynamic=True, any_size=True)(lambda x, y: narrowed(operator.mul(*with_factor(x, y)), x, y))
elementwise(aten.neg)(operator.neg)
elementwise(aten.abs)(Expr.abs)
elementwise(aten.reciprocal, to_float=True)(lambda x: 1 / x)
elementwise(aten.sqrt, to_float=True)(Expr.sqrt)
elementwise(aten.rsqrt, to_float=True)(lambda x: 1 / x.sqrt())
elementwise(aten.maximum, operands=2)(Expr.maximum)
elementwise(aten.minimum, operands=2)(Expr.minimum)
elementwise(aten.clamp_min, operands=2)(Expr.maximum)
elementwise(aten.clamp_max, operands=2)(Expr.minimum)
elementwise(aten.isnan)(Expr.isnan)
elementwise(aten.fmax, operands=2)(lambda a, b: where(b.isnan() | (a > b), a, b))
elementwise(aten.fmin, operands=2)(lambda a, b: where(b.isnan() | (a < b), a, b))
elementwise(aten.heaviside, operands=2)(lambda x, at_zero: where(x.eq(0), at_zero, x > 0))
elementwise(aten.frac)(lambda x: x - trunc(x))
elementwise(aten._conj_physical)(lambda x: x)


for _op, _round in (
    (aten.floor, Expr.floor),
    (aten.ceil, Expr.ceil),
    (aten.trunc, trunc),
    (aten.round.default, Expr.round),
):
    elementwise(_op)(lambda x, round=_round: round(x) if x.is_float else x)


def _integer_division(a: Expr, b: Expr, divisor_is_number: bool) -> tuple[Expr, Expr]:
    """The truncated quotient and its remainder. The processor traps on 0, and on the lowest integer by -1."""
    if not divisor_is_number:
        check(b.eq(0), "it divides an integer by zero")
    quotient = where(b.eq(-1), -a, a.quotient(where(b.eq(0) | b.eq(-1), 1, b)))
    return quotient, a - quotient * b


def _signs_differ(rest: Expr, b: Expr) -> Expr:
    return rest.ne(0) & ((rest < 0) ^ (b < 0))


@rule(aten.fmod, dynamic=True, any_size=True)
def fmod(x: Operand, y: Operand) -> Expr:
    a, b = promoted(x, y)
    return floats.fmod(a, b) if a.is_float else _integer_division(a, b, not isinstance(y, Expr))[1]


@rule(aten.remainder, dynamic=True, any_size=True)
def remainder(x: Operand, y: Operand) -> Expr:
    rest, (_, b) = fmod(x, y), promoted(x, y)
    return where(_signs_differ(rest, b), rest + b, rest)


@rule(aten.floor_divide, dynamic=True, any_size=True)
def floor_divide(x: Operand, y: Operand) -> Expr:
    a, b = with_factor(x, y)
    if not a.is_float:
        quotient, rest = _integer_division(a, b, not isinstance(y, Expr))
        return where(_signs_differ(rest, b), quotient - 1, quotient)
    # Python's algorithm, in which a == (a // b) * b + a % b holds as nearly as it can.
    rest = floats.fmod(a, b)
    nearly = (a - rest) / b
    nearly = where(_signs_differ(rest, b), nearly - 1, nearly)
    whole = where(nearly - nearly.floor() > 0.5, nearly.floor() + 1, nearly.floor())
    return where(b.eq(0), a / b, where(nearly.eq(0), with_sign_of(const(0, a.dtype), a / b), whole))


@rule(aten.div, dynamic=True, any_size=True)
def div(x: Operand, y: Operand, rounding_mode: str | None = None) -> Expr:
    if rounding_mode == "floor":
        return floor_divide(x, y)
    a, b = with_factor(x, y, to_float=rounding_mode is None)
    if rounding_mode is None:
        return a / b
    if a.is_float:
        return trunc(a / b if is_single(y) else rounded(a / b, common_dtype(x, y)))
    return _integer_division(a, b, not isinstance(y, Expr))[0]


def _divisor_wraps(x: Any, y: Any, rounding_mode: str | None = "trunc") -> bool:
    is_integer = isinstance(x, torch.Tensor) and not (x.is_floating_point() or x.is_complex() or x.dtype is torch.bool)
    if not is_integer or type(y) is not int or rounding_mode is None:
        return False
    return not torch.iinfo(x.dtype).min <= y <= torch.iinfo(x.dtype).max


def _divide_wrapped(op: Any, x: torch.Tensor, y: int, **options: Any) -> torch.Tensor:
    """A divisor that is too large for the type may wrap around to zero, which a plan for all numbers would miss."""
    limits = torch.iinfo(x.dtype)
    return op(x, (y - limits.min) % (1 << limits.bits) + limits.min, **options)


for _op in (aten.fmod, aten.remainder, aten.floor_divide):
    composite(_op, any_size=True, when=_divisor_wraps)(functools.partial(_divide_wrapped, _op))
composite(aten.div, any_size=True, when=lambda x, y, rounding_mode=None: _divisor_wraps(x, y, rounding_mode))(
    functools.partial(_divide_wrapped, aten.div)
)


@elementwise(aten.addcmul, operands=3)
def addcmul(x: Expr, a: Expr, b: Expr, value: Operand = 1) -> Expr:
    return x + scaled(a, value) * b


@elementwise(aten.addcdiv, operands=3)
def addcdiv(x: Expr, a: Expr, b: Expr, value: Operand = 1) -> Expr:
    return x + scaled(a, value) / b


@elementwise(aten.lerp.Tensor, operands=3)
@elementwise(aten.lerp.Scalar, operands=2)
def lerp(start: Expr, end: Expr, weight: Operand) -> Expr:
    weight = lift(weight, start.dtype)
    near_start = weight.abs() < 0.5
    return where(near_start, start, end) + where(near_start, weight, weight - 1) * (end - start)


@elementwise(aten.clamp, operands=3)
def clamp(x: Expr, low: Expr | None, high: Expr | None) -> Expr:
    x = x if low is None else x.maximum(low)
    return x if high is None else x.minimum(high)


@elementwise(aten.sign, aten.sgn)
def sign(x: Expr) -> Expr:
    return (x > 0).widen() - (x < 0).widen()


_COMPARISONS: dict[Any, Callable[[Expr, Expr], Expr]] = {aten.eq: Expr.eq, aten.ne: Expr.ne}
_COMPARISONS |= {aten.lt: operator.lt, aten.le: operator.le, aten.gt: operator.gt, aten.ge: operator.ge}
for _op, _compare in _COMPARISONS.items():
    elementwise(_op, operands=2)(_compare)

for _name in ("and", "or", "xor"):
    _logic = getattr(operator, f"__{_name}__")
    elementwise(getattr(aten, f"bitwise_{_name}"), operands=2)(_logic)
    rule(getattr(aten, f"logical_{_name}"), dynamic=True, any_size=True)(
        lambda a, b, logic=_logic: logic(a.to(torch.bool), b.to(torch.bool))
    )
elementwise(aten.bitwise_not)(operator.invert)
rule(aten.logical_not, dynamic=True, any_size=True)(lambda x: ~x.to(torch.bool))


@rule(aten.where.self, dynamic=True, any_size=True)
def choose(condition: Expr, a: Expr, b: Expr) -> Expr:
    return where(condition, *promoted(a, b))


@rule(aten.masked_fill, dynamic=True, any_size=True)
def masked_fill(x: Expr, mask: Expr, value: Operand) -> Expr:
    return where(mask, as_number(value, x.dtype), x)
