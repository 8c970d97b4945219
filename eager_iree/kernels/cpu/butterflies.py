"""Stockham's Fourier transform in scratch, of any length, with a row in each lane."""

import functools
import math
import operator
from collections.abc import Sequence

from ...core.fourier import MOST_POINTS
from ..builder import Register
from .reals import Held, Pair, Real
from .routine import Array, Code, Index

# These are written out, and tried in this order. Any other prime takes a loop.
_RADICES = (8, 4, 2, 3, 5)


def as_double(whole: Register) -> Real:
    return Real(
        (whole.cast("arith.index_cast", "i64") if whole.element == "index" else whole).cast("arith.sitofp", "f64")
    )


def root(turns: Real, period: Real, element: str) -> Pair:
    """exp(-2πi·turns/period), for whole numbers in float64. Quarter turns are taken off exactly."""
    quarters = (turns * (period.like(4) / period)).apply("llvm.intr.roundeven")
    angle = ((turns * 4 - quarters * period) * (period.like(math.pi / 2) / period)).to(element)
    square, terms = angle * angle, 9 if element == "f64" else 5

    def series(first: int) -> Real:
        factors = [(-1) ** (n + 1) / math.factorial(first + 2 * n) for n in reversed(range(terms))]
        return functools.reduce(lambda total, factor: total * square + factor, factors[1:], square.like(factors[0]))

    sine, cosine = angle * square * series(3) + angle, square * series(2) + 1
    count = quarters.register.cast("arith.fptosi", "i32")
    is_even, is_early = (count & 1).eq(0), (count & 2).eq(0)
    real, imag = cosine.where(is_even, -sine), (-sine).where(is_even, -cosine)
    return Pair(real.where(is_early, -real), imag.where(is_early, -imag))


def unfolded(x: Pair, mirrored: Pair, turn: Pair) -> Pair:
    """A point of a real row's transform, from two of the transform of its pairs."""
    return folded(x, mirrored, turn) * 0.5


def folded(x: Pair, mirrored: Pair, turn: Pair) -> Pair:
    """The way back from `unfolded`, for conjugates. It has the same form."""
    return x + mirrored.conj() + ((x - mirrored.conj()) * turn).over_i()


def _butterfly(x: Sequence[Pair]) -> list[Pair]:
    count = len(x)
    if count == 1:
        return list(x)
    if count % 2:
        return _odd_butterfly(x)
    even, odd = _butterfly(x[::2]), _butterfly(x[1::2])
    for k in range(1, count // 2):
        quarters, is_between = divmod(8 * k // count, 2)
        odd[k] = (odd[k] + odd[k].over_i()) * math.sqrt(0.5) if is_between else odd[k]
        odd[k] = odd[k].over_i() if quarters else odd[k]
    return [*map(operator.add, even, odd), *map(operator.sub, even, odd)]


def _odd_butterfly(x: Sequence[Pair]) -> list[Pair]:
    count, half = len(x), range(1, len(x) // 2 + 1)
    sums, differences = [x[j] + x[-j] for j in half], [x[j] - x[-j] for j in half]
    found = [functools.reduce(operator.add, sums, x[0])] * count
    for k in half:
        angles = [math.tau * j * k / count for j in half]
        even = functools.reduce(operator.add, map(operator.mul, sums, map(math.cos, angles)), x[0])
        odd = functools.reduce(operator.add, map(operator.mul, differences, map(math.sin, angles))).over_i()
        found[k], found[-k] = even + odd, even - odd
    return found


class Points:
    """Complex vectors in scratch: the real parts of a point, then its imaginary ones."""

    def __init__(self, array: Array, lanes: int) -> None:
        self.array, self.lanes = array, lanes

    def moved(self, by: Index) -> "Points":
        return Points(self.array.moved(by * (2 * self.lanes)), self.lanes)

    def __getitem__(self, at: Index) -> Pair:
        array = self.moved(at).array
        return Pair(Real(array.load(0, self.lanes)), Real(array.load(self.lanes, self.lanes)))

    def __setitem__(self, at: Index, value: Pair) -> None:
        array = self.moved(at).array
        for start, part in zip((0, self.lanes), value):
            array.store(start, part.spread(self.lanes).register)


class Stockham:
    """Each pass reads `here` and writes `there`, and then they `swap`."""

    # The extra points keep the two halves in different sets of the cache.
    _ROOM = MOST_POINTS + 11

    def __init__(self, code: Code, length: Register, element: str, lanes: int) -> None:
        self._code, self._length, self._element, self._lanes = code, length, element, lanes
        self._points = Points(code.scratch(4 * self._ROOM * lanes, element), lanes)
        self._roots = [code.scratch(2 * MOST_POINTS + lanes, element) for _ in range(2)]
        self._side = code.variable(0)

    def fill_roots(self) -> None:
        """The roots of twice the length, which real rows need."""
        code, b = self._code, self._code.builder
        for first in code.range(0, self._length * 2, self._lanes):
            turns = as_double(b.iota(self._lanes, "i32")) + as_double(first)
            for table, part in zip(self._roots, root(turns, as_double(self._length * 2), self._element)):
                table.store(first, part.register)

    def half_root(self, number: Register) -> Pair:
        return Pair(Real(self._roots[0][number]), Real(self._roots[1][number]))

    @property
    def here(self) -> Points:
        return self._points.moved(self._side.value)

    @property
    def there(self) -> Points:
        return self._points.moved(self._side.value ^ self._ROOM)

    def swap(self) -> None:
        self._side.value ^= self._ROOM

    def transform(self) -> None:
        code = self._code
        left, done = code.variable(self._length), code.variable(1)

        def passes(radix: Index) -> None:
            for _ in code.as_long_as(lambda: (left.value % radix).eq(0)):
                left.value //= radix
                if isinstance(radix, int):
                    self._pass(radix, left.value, done.value)
                else:
                    self._any_pass(radix, left.value, done.value)
                done.value *= radix
                self.swap()

        for radix in _RADICES:
            passes(radix)
        prime = code.variable(_RADICES[-1])
        for _ in code.as_long_as(lambda: ~(left.value < 2)):
            prime.value += 2
            passes(prime.value)

    def _pass(self, radix: int, left: Register, done: Register) -> None:
        """From (radix, left, done) to (left, radix, done)."""
        code, here, there, apart = self._code, self.here, self.there, left * done
        for inner in code.range(0, done):
            found = _butterfly([here[apart * r + inner] for r in range(radix)])
            for k, value in enumerate(found):
                there[done * k + inner] = value
        for outer in code.range(1, left):
            source, target, angle = here.moved(outer * done), there.moved(outer * done * radix), outer * done * 2
            for inner in code.range(0, done):
                for k, value in enumerate(_butterfly([source[apart * r + inner] for r in range(radix)])):
                    target[done * k + inner] = value * self.half_root(angle * k) if k else value

    def _any_pass(self, radix: Register, left: Register, done: Register) -> None:
        """For an odd radix. Points k and -k share their sums."""
        code, here, there, apart, half = self._code, self.here, self.there, left * done, radix // 2 + 1
        zero, circle = Real(code.builder.const(0, self._element, self._lanes)), self._length * 2
        for outer in code.range(0, left):
            for inner in code.range(0, done):
                source, target = here.moved(outer * done + inner), there.moved(outer * done * radix + inner)
                for r in code.range(1, half):
                    a, b = source[apart * r], source[apart * (radix - r)]
                    source[apart * r], source[apart * (radix - r)] = a + b, a - b
                for k in code.range(0, half):
                    evens, odds, angle = Held(Pair(zero, zero)), Held(Pair(zero, zero)), code.variable(0)
                    for r in code.range(1, half):
                        turned = angle.value + k * apart * 2
                        angle.value = code.builder.select(turned < circle, turned, turned - circle)
                        cosine, sine = self.half_root(angle.value)
                        evens.value += source[apart * r] * cosine
                        odds.value += source[apart * (radix - r)] * sine
                    even, odd = evens.value + source[0], odds.value.over_i()
                    for place, value in (((radix - k) % radix, even + odd), (k, even - odd)):
                        target[done * place] = value * self.half_root(outer * done * 2 * place)
