"""The scalar operations that a GPU lacks, or that its drivers may get wrong, built from exact ones.

SPIR-V has no float64 exp or log, leaves the rounding of float16 and the conversion of large floats to the
driver, and computes remainders and powers by formulas that lose digits. CUDA gets the same code, so that
what has run on one kind of GPU is what runs on the other. Vulkan also lets a quotient or a square root be a few units
off in the last place, so that n / n may be less than 1; there they are corrected.
"""

import math
from collections.abc import Callable, Sequence

from ..builder import Register
from ..frame import Machine

# A float type's integer of equal width, its mantissa bits, and the bits that one step of a remainder takes.
_FORMATS = {"f32": ("i32", 23, 32), "f64": ("i64", 52, 10)}
_EXTREME = {"f32": 2.0**100, "f64": 2.0**1000}
# The most steps that a remainder takes.
REMAINDER_STEPS = {"f32": 9, "f64": 206}

# The high part is short, so that its product with any exponent is exact.
_LN2_HIGH, _LN2_LOW = float.fromhex("0x1.62e42feep-1"), float.fromhex("0x1.a39ef35793c76p-33")
_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD


def _operation(name: str) -> Callable[[Register, Register | float], Register]:
    def apply(a: Register, b: Register | float) -> Register:
        return a.builder.op(f"arith.{name}", a, _lift(b, a))

    return apply


def _lift(value: Register | float, like: Register) -> Register:
    return value if isinstance(value, Register) else like.builder.const(value, like.element)


_add, _sub, _mul, _div = map(_operation, ("addf", "subf", "mulf", "divf"))
_left, _right, _signed_right, _at_least = map(_operation, ("shli", "shrui", "shrsi", "maxsi"))


def _test(x: Register, predicate: str, other: Register | float) -> Register:
    return x.builder.compare(predicate, x, _lift(other, x))


def _unless(condition: Register, special: Register | float, usual: Register) -> Register:
    return usual.builder.select(condition, _lift(special, usual), usual)


def _bits(x: Register) -> Register:
    return x.cast("arith.bitcast", _FORMATS[x.element][0])


def _abs(x: Register) -> Register:
    return x.cast("math.absf", x.element)


def _with_sign_of(size: Register, x: Register) -> Register:
    bits = _bits(x)
    return (_bits(size) | bits & -(1 << int(bits.element[1:]) - 1)).cast("arith.bitcast", x.element)


def _polynomial(x: Register, coefficients: Sequence[float]) -> Register:
    total = _lift(coefficients[-1], x)
    for coefficient in coefficients[-2::-1]:
        total = _add(_mul(total, x), coefficient)
    return total


def from_half(half: Register) -> Register:
    wide = half.cast("arith.extui", "i32")
    size = wide & 0x7FFF
    moved = _left(size, 13)
    bits = _unless(size < 0x7C00, moved + 0x38000000, moved | 0x7F800000)
    bits = _unless(size < 0x400, _bits(_mul(size.cast("arith.sitofp", "f32"), 2.0**-24)), bits)
    return (bits | _left(wide & 0x8000, 16)).cast("arith.bitcast", "f32")


def to_half(x: Register) -> Register:
    """Rounds to the nearest, and ties to even."""
    size = _bits(x) & 0x7FFFFFFF
    half = _right(size + (0xFFF - 0x38000000) + (_right(size, 13) & 1), 13).min(0x7C00)
    # One half's last digit is the smallest float16, so the sum rounds as a subnormal must.
    half = _unless(size < 0x38800000, _bits(_add(_abs(x), 0.5)) - 0x3F000000, half)
    half = _unless(_test(size, "sgt", 0x7F800000), 0x7E00, half)
    return (half | _right(_bits(x), 16) & 0x8000).cast("arith.trunci", "i16")


def _exp(x: Register) -> Register:
    x = _unless(_test(x, "olt", -750), -750, _unless(_test(x, "ogt", 710), 710, x))
    doublings = _add(_mul(x, 1 / math.log(2)), 0.5).cast("math.floor", "f64")
    rest = _sub(_sub(x, _mul(doublings, _LN2_HIGH)), _mul(doublings, _LN2_LOW))
    result = _polynomial(rest, [1 / math.factorial(n) for n in range(14)])
    whole = doublings.cast("arith.fptosi", "i32").cast("arith.extsi", "i64")
    first = _signed_right(whole, 1)
    # Two factors, since one could not reach the largest or the subnormal results.
    for part in (first, whole - first):
        result = _mul(result, _left(part + 1023, 52).cast("arith.bitcast", "f64"))
    return result


def _log(x: Register) -> Register:
    tiny = _test(x, "olt", 2.0**-1022)
    bits = _bits(_unless(tiny, _mul(x, 2.0**54), x))
    exponent = _signed_right(bits - _SQRT_HALF_BITS, 52)
    excess = _sub((bits - _left(exponent, 52)).cast("arith.bitcast", "f64"), 1)
    doublings = _unless(tiny, exponent - 54, exponent).cast("arith.trunci", "i32").cast("arith.sitofp", "f64")
    # log(1 + f) is 2·atanh(s) for s = f / (2 + f), and 2s is f - s·f.
    s = _div(excess, _add(excess, 2))
    square = _mul(s, s)
    series = _mul(square, _polynomial(square, [2 / (2 * n + 3) for n in range(11)]))
    small = _sub(excess, _sub(_mul(s, _sub(excess, series)), _mul(doublings, _LN2_LOW)))
    result = _unless(_test(x, "oeq", math.inf), x, _add(small, _mul(doublings, _LN2_HIGH)))
    return _unless(_test(x, "oeq", 0), -math.inf, _unless(_test(x, "oge", 0), result, _lift(math.nan, x)))


def _power(size: Register, exponent: Register) -> Register:
    """The op rules settle signs and special cases, so `size` is never negative."""
    if size.element == "f64":
        return _exp(_mul(exponent, _log(size)))
    return _power(size.cast("arith.extf", "f64"), exponent.cast("arith.extf", "f64")).cast("arith.truncf", "f32")


def _round(x: Register) -> Register:
    size = _abs(x)
    below = size.cast("math.floor", x.element)
    fraction, half = _sub(size, below), _mul(below, 0.5)
    odd = _test(half.cast("math.floor", x.element), "olt", half)
    up = _test(fraction, "ogt", 0.5) | _test(fraction, "oeq", 0.5) & odd
    return _with_sign_of(_unless(up, _add(below, 1), below), x)


def _remainder(x: Register, y: Register) -> Register:
    """C's fmod, which is exact: a long division of the mantissas."""
    b, (integer, digits, step) = x.builder, _FORMATS[x.element]

    def split(value: Register) -> tuple[Register, Register]:
        bits = _bits(_abs(value))
        exponent = _at_least(_right(bits, digits), 1)
        mantissa = bits - _left(exponent - 1, digits)
        return exponent, mantissa if integer == "i64" else mantissa.cast("arith.extui", "i64")

    (high, dividend), (low, divisor) = split(x), split(y)
    divisor, gap = _at_least(divisor, 1), b.index(high - low)

    def divide(done: Register, rest: Register) -> list[Register]:
        return [_left(rest, (gap - done).min(step).cast("arith.index_cast", "i64")) % divisor]

    (rest,) = b.loop(0, gap, step, divide, [dividend % divisor])
    scale = _left(low, digits).cast("arith.bitcast", x.element)
    size = _mul(_mul(rest.cast("arith.sitofp", x.element), 2.0**-digits), scale)
    result = _unless(_test(_abs(x), "olt", _abs(y)), x, _with_sign_of(size, x))
    return _unless(_test(_abs(x), "olt", math.inf) & _test(_abs(y), "ogt", 0), result, _lift(math.nan, x))


def _to_integer(x: Register, element: str) -> Register:
    """What does not fit becomes the lowest integer, as in PyTorch on x86."""
    bound = 1 << int(element[1:]) - 1
    converted = x.cast("arith.fptosi", element)
    return _unless(_test(_abs(x), "olt", float(bound)), converted, _lift(-bound, converted))


def _remaining(whole: Register, x: Register, y: Register) -> Register:
    """`whole` - x·y, where the two nearly cancel. Halves multiply exactly, which Vulkan's fma need not."""
    low_bits = _FORMATS[x.element][1] // 2 + 1
    (x_high, x_low), (y_high, y_low) = (
        (high := (_bits(value) & -(1 << low_bits)).cast("arith.bitcast", value.element), _sub(value, high))
        for value in (x, y)
    )
    for pair in (x_high, y_high), (x_high, y_low), (x_low, y_high), (x_low, y_low):
        whole = _sub(whole, _mul(*pair))
    return whole


def _corrected(estimate: Register, error: Register, operand: Register) -> Register:
    """Zeros and special values stay as they are, and so does a result whose error may have underflowed."""
    least = _EXTREME[estimate.element] ** -0.9
    is_sound = _test(_abs(error), "olt", _abs(estimate)) & _test(_abs(operand), "ogt", least)
    return _unless(is_sound, _add(estimate, error), estimate)


def _quotient(x: Register, y: Register) -> Register:
    # The reciprocal of a divisor near either end of the range is no normal number.
    size, extreme = _abs(y), _EXTREME[y.element]
    scale = _unless(
        _test(size, "ogt", extreme), 2.0**-32, _unless(_test(size, "olt", 1 / extreme), 2.0**64, _lift(1, y))
    )
    x, y = _mul(x, scale), _mul(y, scale)
    estimate = _div(x, y)
    return _corrected(estimate, _div(_remaining(x, estimate, y), y), x)


def _square_root(x: Register) -> Register:
    estimate = x.cast("math.sqrt", x.element)
    step = _div(_remaining(x, estimate, estimate), _add(estimate, estimate))
    # Newton's step lands just above the root, which matters when it lands halfway between two numbers.
    return _corrected(estimate, _sub(step, _mul(_abs(step), 2.0 ** (1 - _FORMATS[x.element][1]))), x)


def replace(op: str, element: str, operands: Sequence[Register], machine: Machine) -> Register | None:
    """The operation's result, or None if the GPU's own instruction will do."""
    if op in ("math.exp", "math.log") and element == "f64":
        return (_exp if op == "math.exp" else _log)(*operands)
    if op == "math.powf" and machine.has_f64:
        return _power(*operands)
    if op == "math.roundeven":
        return _round(*operands)
    if op == "arith.remf":
        return _remainder(*operands)
    if op == "arith.fptosi":
        return _to_integer(operands[0], element)
    if op == "arith.divf" and not machine.divides_exactly:
        return _quotient(*operands)
    if op == "math.sqrt" and not machine.divides_exactly:
        return _square_root(*operands)
    if op == "math.sqrt" and element == "f32":  # On CUDA, IREE's own choice is the approximate instruction.
        call = f'llvm.call_intrinsic "llvm.nvvm.sqrt.rn.f"({operands[0]}) : (f32) -> f32'
        return operands[0].builder.define(call, element)
    return None
