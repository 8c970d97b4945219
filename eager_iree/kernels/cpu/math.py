"""Vector code for the operations that LLVM would run lane by lane, through the C library or the integer divider."""

import math
from collections.abc import Sequence

from ..builder import Register, Registers
from .rounding import MULTIPLY_ADD

# The product of the first part and an exponent is exact.
_LOG_2_HIGH = math.floor(math.log(2) * 2**32) / 2**32
_LOG_2_LOW = 1.9082149292705877e-10
# Adding this leaves a small whole number in the low bits of a float64.
_SHIFTER = 1.5 * 2.0**52
_ROOT_HALF_BITS = 0x3FE6A09E667F3BCD


def _op(name: str, a: Register, b: Register | float) -> Register:
    return a.builder.op(f"arith.{name}", a, b if isinstance(b, Register) else a.builder.const(b, a.element))


def _is(x: Register, predicate: str, value: float) -> Register:
    return x.builder.compare(predicate, x, x.builder.const(value, x.element))


def _multiply_add(x: Register, *others: Register | float) -> Register:
    b = x.builder
    return b.op(MULTIPLY_ADD, x, *(v if isinstance(v, Register) else b.const(v, x.element) for v in others))


def _polynomial(x: Register, coefficients: Sequence[float]) -> Register:
    total = x.builder.const(coefficients[-1], x.element)
    for coefficient in reversed(coefficients[:-1]):
        total = _multiply_add(x, total, coefficient)
    return total


def _clamped(x: Register, low: float, high: float) -> Register:
    """NaN stays."""
    b = x.builder
    x = b.select(_is(x, "olt", low), b.const(low, x.element), x)
    return b.select(_is(x, "ogt", high), b.const(high, x.element), x)


def _exp(x: Register, single: bool = False) -> Register:
    """Of a float64. With `single`, only as far and as closely as float32 needs."""
    x = _clamped(x, -110, 90) if single else _clamped(x, -746, 710)
    shifted = _multiply_add(x, 1 / math.log(2), _SHIFTER)
    whole = _op("subf", shifted, _SHIFTER)
    rest = _multiply_add(whole, -_LOG_2_LOW, _multiply_add(whole, -_LOG_2_HIGH, x))
    value = _polynomial(rest, [1 / math.factorial(n) for n in range(9 if single else 14)])
    exponent = shifted.cast("arith.bitcast", "i64")
    # Two factors reach the subnormal numbers, and round them once.
    for part in [exponent] if single else [half := exponent >> 1, exponent - half]:
        value = _op("mulf", value, ((part + 1023) << 52).cast("arith.bitcast", "f64"))
    return value


def _log(x: Register, single: bool = False) -> Register:
    """Of a float64, as 2·atanh((m - 1) / (m + 1)) for a significand m between √½ and √2."""
    b, normal, bias = x.builder, x, x.builder.const(2.0**52 + 1023, "f64")
    if not single:
        small = _is(x, "olt", 2.0**-1022)
        normal = b.select(small, _op("mulf", x, 2.0**54), x)
        bias = b.select(small, b.const(2.0**52 + 1023 + 54, "f64"), bias)
    bits = normal.cast("arith.bitcast", "i64") + ((1023 << 52) - _ROOT_HALF_BITS)
    exponent = _op("subf", ((bits >> 52) | (1075 << 52)).cast("arith.bitcast", "f64"), bias)
    excess = _op("subf", ((bits & (2**52 - 1)) + _ROOT_HALF_BITS).cast("arith.bitcast", "f64"), 1)
    ratio = _op("divf", excess, _op("addf", excess, 2))
    square = _op("mulf", ratio, ratio)
    series = _polynomial(square, [-2 / (2 * n + 1) for n in range(1, 7 if single else 11)])
    lost = _multiply_add(ratio, _multiply_add(square, series, excess), _op("mulf", exponent, -_LOG_2_LOW))
    value = _multiply_add(exponent, _LOG_2_HIGH, _op("subf", excess, lost))
    special = b.select(_is(x, "olt", 0), b.const(math.nan, "f64"), x)
    special = b.select(_is(x, "oeq", 0), b.const(-math.inf, "f64"), special)
    return b.select(_is(x, "ogt", 0) & _is(x, "olt", math.inf), value, special)


def _power(size: Register, exponent: Register) -> Register:
    """Of float32 numbers. The rule has settled signs and special cases."""
    size, exponent = (x.cast("arith.extf", "f64") for x in (size, exponent))
    return _exp(_op("mulf", exponent, _log(size, True)), True).cast("arith.truncf", "f32")


def _remainder(a: Register, c: Register) -> Register:
    """Of float32 numbers. It is exact in float64 while the quotient has under 29 bits."""
    b = a.builder
    top, bottom = (b.op("math.absf", x).cast("arith.extf", "f64") for x in (a, c))
    quotient = b.op("math.floor", _op("divf", top, bottom))
    rest = _op("subf", top, _op("mulf", quotient, bottom)).cast("arith.truncf", "f32")
    quick = b.op("math.copysign", rest, a)
    unusual = _is(quotient, "uge", 2.0**28) | _is(bottom, "oeq", math.inf)
    return b.branch(b.any(unusual), lambda: [b.op("arith.remf", a, c)], lambda: [quick], [quick])[0]


def _quotient(a: Register, c: Register) -> Register:
    """A float64 division gives the whole part exactly, for integers of up to 52 bits."""
    b = a.builder

    def quick() -> Register:
        return _op("divf", *(x.cast("arith.sitofp", "f64") for x in (a, c))).cast("arith.fptosi", a.element)

    if a.element != "i64":
        return quick()
    large = b.compare("ne", ((a + 2**51) | (c + 2**51)) >> 52, 0)
    like = [a if a.lanes else c]
    return b.branch(b.any(large), lambda: [b.op("arith.divsi", a, c)], lambda: [quick()], like)[0]


def replace(op: str, element: str, operands: Registers) -> Register | None:
    """The result of `op`, unless IREE's own code for it will do."""
    if element == "f64" and op in ("math.exp", "math.log"):
        return (_exp if op == "math.exp" else _log)(operands[0])
    if element == "f32" and op in ("math.powf", "arith.remf"):
        return (_power if op == "math.powf" else _remainder)(*operands)
    if op == "arith.divsi" and any(operand.lanes for operand in operands):
        return _quotient(*operands)
    return None
