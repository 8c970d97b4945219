"""Random numbers as a function of a seed and a counter, so that any device computes the same ones, in any order.

The bits are those of Threefry-2x32 with 20 rounds (Salmon and others, 2011), which needs only 32-bit additions, shifts
and exclusive ors. The same code builds a kernel's expressions, or computes with tensors.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch

from ..core.spec import Number
from ..graph import expr
from ..ops import angles

# An expression or a tensor; or a number, where it is an operand of one.
Values: TypeAlias = Any

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_KEY_PARITY = 0x1BD11BDA
_INT32_MIN, _INT64_MIN = -(1 << 31), -(1 << 63)


class Language(NamedTuple):
    """What expressions and tensors spell differently. A `constant` is part of the kernel, and an `argument` is not."""

    constant: Callable[[Number, torch.dtype], Values]
    argument: Callable[[Any, torch.dtype], Values]
    where: Callable[[Values, Values, Values], Values]
    sin_and_cos_of_pi_times: Callable[[Values], tuple[Values, Values]]


EXPRESSIONS = Language(expr.const, expr.lift, expr.where, angles.sin_and_cos_of_pi_times)
TENSORS = Language(
    lambda value, dtype: value,
    lambda value, dtype: torch.full((), value, dtype=dtype),
    torch.where,
    lambda x: ((x * math.pi).sin(), (x * math.pi).cos()),
)


def encrypt(language: Language, key: tuple[Values, Values], counter: tuple[Values, Values]) -> tuple[Values, Values]:
    """Two random int32 words, from two of key and two of counter."""

    def word(value: int) -> Values:
        return language.constant(value, torch.int32)

    keys = (*key, key[0] ^ key[1] ^ word(_KEY_PARITY))
    first, second = counter[0] + keys[0], counter[1] + keys[1]
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            first = first + second
            second = ((second << word(bits)) | ((second >> word(32 - bits)) & word((1 << bits) - 1))) ^ first
        first, second = first + keys[group % 3], second + keys[(group + 1) % 3] + word(group)
    return first, second


class Noise:
    """One draw for each of the int64 `counters`. Each public method is a distribution, with two parameters."""

    def __init__(self, language: Language, key: tuple[Any, Any], counters: Values, dtype: torch.dtype) -> None:
        self._language, self._dtype = language, dtype
        self._float = torch.float64 if dtype is torch.float64 else torch.float32
        self._key = language.argument(key[0], torch.int32), language.argument(key[1], torch.int32)
        self._counter = counters.to(torch.int32), (counters >> language.constant(32, torch.int64)).to(torch.int32)
        self._words = encrypt(language, self._key, self._counter)

    def _real(self, value: Any) -> Values:
        return self._language.argument(value, self._float)

    def _long(self, words: tuple[Values, Values]) -> Values:
        constant = self._language.constant
        high, low = (word.to(torch.int64) for word in words)
        return (high << constant(32, torch.int64)) | (low & constant((1 << 32) - 1, torch.int64))

    def _unit(self, number: int = 0, is_open: bool = False) -> Values:
        """The first or the second uniform number of a draw: in [0, 1), or in (0, 1) if it `is_open`."""
        constant = self._language.constant
        if self._float is torch.float32:
            bits, digits, kind = self._words[number], 24 - is_open, torch.int32
        else:
            # Counters are not negative, so those with the sign bit are free for a second pair of words.
            spare = self._counter[0], self._counter[1] ^ constant(_INT32_MIN, torch.int32)
            words = encrypt(self._language, self._key, spare) if number else self._words
            bits, digits, kind = self._long(words), 53 - is_open, torch.int64
        leading = (bits >> constant(kind.itemsize * 8 - digits, kind)) & constant((1 << digits) - 1, kind)
        return (leading.to(self._float) + constant(is_open / 2, self._float)) * constant(2.0**-digits, self._float)

    def uniform(self, low: Any, high: Any) -> Values:
        low, high = self._real(low), self._real(high)
        value = (low + self._unit() * (high - low)).to(self._dtype)
        # Rounding may reach the bound that is left out.
        return self._language.where(value < high.to(self._dtype), value, low.to(self._dtype))

    def normal(self, mean: Any, deviation: Any) -> Values:
        """By the Box-Muller transform."""
        two = self._language.constant(2.0, self._float)
        radius = (-self._unit(0, is_open=True).log() * two).sqrt()
        cosine = self._language.sin_and_cos_of_pi_times(self._unit(1) * two)[1]
        return radius * cosine * self._real(deviation) + self._real(mean)

    def log_normal(self, mean: Any, deviation: Any) -> Values:
        return self.normal(mean, deviation).exp()

    def bernoulli(self, probability: Any, _: Any) -> Values:
        return self._unit() < self._real(probability)

    def exponential(self, rate: Any, _: Any) -> Values:
        return -self._unit(is_open=True).log() / self._real(rate)

    def geometric(self, rate: Any, _: Any) -> Values:
        """`rate` is that of the exponential distribution that it rounds up."""
        return self.exponential(rate, _).ceil()

    def cauchy(self, median: Any, scale: Any) -> Values:
        sine, cosine = self._language.sin_and_cos_of_pi_times(self._unit(is_open=True))
        return cosine / sine * self._real(scale) + self._real(median)

    def integers(self, low: Any, count: Any) -> Values:
        low, count = (self._language.argument(x, torch.int64) for x in (low, count))
        return (self._long(self._words) & self._language.constant(~_INT64_MIN, torch.int64)) % count + low

    def wide_integers(self, low: Any, count: Any) -> Values:
        """For a count of 2^63 or more, which is given modulo 2^64."""
        low, count = (self._language.argument(x, torch.int64) for x in (low, count))
        bits, sign = self._long(self._words), self._language.constant(_INT64_MIN, torch.int64)
        return self._language.where((bits ^ sign) < (count ^ sign), bits, bits - count) + low
