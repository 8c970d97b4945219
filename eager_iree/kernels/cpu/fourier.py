"""The one kernel of all Fourier transforms on the CPU. Lengths, strides and the kind of step are its arguments."""

from collections.abc import Callable, Sequence

from ...core.fourier import PIECE_LANES, Mode
from ...core.spec import Spec
from ..builder import Register, bytes_of, unravel
from .butterflies import Points, Stockham, as_double, folded, root, unfolded
from .reals import Held, Pair, Real
from .routine import Array, Code, Routine
from .tiles import Range


class _Block:
    """A vector of an operand's lanes, from `first` on. Those past the operand's end repeat its last one."""

    def __init__(self, code: Code, array: Array, parts: Register, first: Register, count: Register, lanes: int) -> None:
        self.code, self.builder, self.lanes, self.is_complex = code, code.builder, lanes, parts.eq(2)
        self.array, self.left, (self.by_lane, self.by_point, self.by_part) = (
            array.at(first),
            count - first,
            array.strides[:3],
        )
        self._is_paired = self.is_complex & self.by_part.eq(1)

    def _steps_by(self, stride: int) -> Register:
        return self._is_paired & self.by_lane.eq(stride) & ~(self.left < self.lanes)

    def _offsets(self) -> Register:
        last = (self.left - 1).cast("arith.index_cast", "i64")
        return self.builder.iota(self.lanes).min(last) * self.by_lane.cast("arith.index_cast", "i64")

    def read(self, point: Register) -> Pair:
        b, lanes, array = self.builder, self.lanes, self.array.at(point)
        like = [b.const(0, array.element, lanes)] * 2

        def run(start: int, order: range) -> Callable[[], list[Register]]:
            def load() -> list[Register]:
                low, high = array.load(start, lanes), array.load(start + lanes, lanes)
                return [b.shuffle(low, high, [2 * i + part for i in order]) for part in range(2)]

            return load

        def gather() -> list[Register]:
            starts = array.start, array.start + b.select(self.is_complex, self.by_part, 0)
            real, imag = (b.gather(array.memory, start, self._offsets(), None) for start in starts)
            return [real, b.select(self.is_complex, imag, 0)]

        def other() -> list[Register]:
            return b.branch(self._steps_by(-2), run(2 - 2 * lanes, range(lanes)[::-1]), gather, like)

        return Pair(*map(Real, b.branch(self._steps_by(2), run(0, range(lanes)), other, like)))

    def write(self, point: Register, value: Pair) -> None:
        b, array = self.builder, self.array.at(point)
        real, imag = (part.spread(self.lanes).register for part in value)

        def scatter() -> None:
            b.scatter(array.memory, array.start, self._offsets(), real, None)
            with self.code.when(self.is_complex):
                b.scatter(array.memory, array.start + self.by_part, self._offsets(), imag, None)

        b.branch(self._steps_by(2), lambda: array.store(0, b.interleave(real, imag)), scatter)

    def _by_squares(self, count: Register, square: Callable[[Register, list[Array]], None], one: Callable) -> None:
        """Contiguous rows move in squares that are transposed in registers. The last square may overlap."""
        code, step = self.code, self.lanes // 2
        is_turned = self._is_paired & self.by_point.eq(2) & ~(count < step)
        with code.when(is_turned):
            rows = [self.array.moved((self.left - 1).min(lane) * self.by_lane) for lane in range(self.lanes)]
            for point in code.range(0, count, step):
                square(point.min(count - step), rows)
        with code.when(~is_turned):
            for point in code.range(0, count):
                self.builder.prefetch(self.array.memory, self.array.at(point).start + 4 * self.lanes, 2)
                one(point)

    def read_all(self, count: Register, into: Points, change: Callable[[Pair], Pair]) -> None:
        def square(point: Register, rows: list[Array]) -> None:
            found = list(map(Real, self.builder.transpose([row.load(point * 2, self.lanes) for row in rows])))
            for i in range(self.lanes // 2):
                into[point + i] = change(Pair(*found[2 * i : 2 * i + 2]))

        self._by_squares(count, square, lambda point: into.__setitem__(point, change(self.read(point))))

    def write_all(self, count: Register, source: Points, change: Callable[[Pair], Pair]) -> None:
        def square(point: Register, rows: list[Array]) -> None:
            parts = [part.register for i in range(self.lanes // 2) for part in change(source[point + i])]
            for row, vector in zip(rows, self.builder.transpose(parts)):
                row.store(point * 2, vector)

        self._by_squares(count, square, lambda point: self.write(point, change(source[point])))


class _Step:
    """The code of a `core.fourier.Step`."""

    def __init__(self, code: Code) -> None:
        self.code, self.builder, self.element = code, code.builder, code.operands[0].element
        self.lanes = code.frame.machine.vector_bytes // bytes_of(self.element)
        _, self.points, self.lines, self.width, self.mode, *rest = code.sizes
        self.parts, self.period, self.span, self.places = rest[:3], as_double(rest[3]), as_double(rest[4]), rest[5:8]
        doubles = (Real(word.cast("arith.index_cast", "i64").cast("arith.bitcast", "f64")) for word in rest[8:11])
        self.sign, *self.scales = (double.to(self.element) for double in doubles)
        self.stockham = Stockham(code, self.points, self.element, self.lanes)

    def _is(self, *modes: Mode) -> Register:
        return self.mode.eq(modes[0]) | self._is(*modes[1:]) if modes[1:] else self.mode.eq(modes[0])

    def _as_read(self, x: Pair) -> Pair:
        return Pair(x.real, x.imag * self.sign)

    def _as_written(self, x: Pair) -> Pair:
        return Pair(x.real * self.scales[0], x.imag * self.scales[1])

    def run(self, pieces: Range) -> None:
        code, b, transforms = self.code, self.builder, self.mode < Mode.COPY
        with code.when(transforms):
            self.stockham.fill_roots()
        for piece in code.range(*pieces):
            plane, line, part = unravel(piece, [piece, self.lines, self.width.ceil_div(PIECE_LANES)])
            for first in code.range(part * PIECE_LANES, ((part + 1) * PIECE_LANES).min(self.width), self.lanes):
                operands = zip(code.operands, self.parts)
                x, other, out = (_Block(code, a.at(plane, line), n, first, self.width, self.lanes) for a, n in operands)
                origin, per_line, per_lane = self.places
                lane = b.iota(self.lanes, "i32").min((x.left - 1).min(self.lanes).cast("arith.index_cast", "i32"))
                place = as_double(lane) * as_double(per_lane) + as_double(origin + line * per_line + first * per_lane)
                with code.when(transforms):
                    self._transform(x, out, place)
                with code.when(~transforms):
                    self._each_element(x, other, out, place)

    def _transform(self, x: _Block, out: _Block, place: Real) -> None:
        code, count, stockham = self.code, self.points, self.stockham

        def mirror(combine: Callable[[Pair, Pair, Pair], Pair], stop: Register) -> None:
            here, there = stockham.here, stockham.there
            for k in code.range(0, stop):
                there[k] = combine(here[k], here[count - k], stockham.half_root(k))
            stockham.swap()

        x.read_all(self.builder.select(self._is(Mode.FOLDED), count + 1, count), stockham.here, self._as_read)
        with code.when(self._is(Mode.FOLDED)):
            for end in (0, count):
                stockham.here[end] = Pair(stockham.here[end].real, self.sign.like(0))
            mirror(folded, count)
        stockham.transform()
        with code.when(self._is(Mode.UNFOLDED)):
            stockham.here[count] = stockham.here[0]
            mirror(unfolded, count + 1)
        with code.when(self._is(Mode.TWIDDLED)):
            here = stockham.here
            for k in code.range(1, count):
                here[k] = here[k] * root(place * as_double(k), self.period, self.element)
        out.write_all(self.builder.select(self._is(Mode.UNFOLDED), count + 1, count), stockham.here, self._as_written)

    def _each_element(self, x: _Block, other: _Block, out: _Block, place: Real) -> None:
        code, zero = self.code, Real(self.builder.const(0, self.element, self.lanes))
        factor, value = Held(Pair(zero, zero)), Held(Pair(zero, zero))
        with code.when(self._is(Mode.CHIRP, Mode.CHIRPED, Mode.UNFOLD, Mode.FOLD)):
            near = place.where(place.compare("olt", self.span * 0.5), self.span - place)
            factor.value = root((near * near).where(self.mode < Mode.UNFOLD, place), self.period, self.element)
        for point in code.range(0, self.points):
            value.value = factor.value
            with code.when(~self._is(Mode.ZERO, Mode.CHIRP)):
                value.value = self._as_read(x.read(point))
            with code.when(self._is(Mode.CHIRPED)):
                value.value *= factor.value
            with code.when(self._is(Mode.PRODUCT, Mode.UNFOLD, Mode.FOLD)):
                a, b = value.value, self._as_read(other.read(point))
                with code.when(self._is(Mode.PRODUCT)):
                    value.value = a * b
                with code.when(~self._is(Mode.PRODUCT)):
                    value.value = folded(a, b, factor.value) * self.sign.like(1).where(self._is(Mode.FOLD), 0.5)
            out.write(point, self._as_written(value.value))


class CpuFourier(Routine):
    """Sizes: pieces, points, lines, lanes, the mode, each operand's parts, the period, the span, the three terms of a
    place, and as the bits of doubles, the sign of imaginary parts as read and the two scales. Operands: `x`, `other`
    and the result."""

    name, nanoseconds = "fourier", 1.0

    def microseconds(self, spec: Spec, sizes: Sequence[int]) -> float:
        pieces, points, _, _, mode = sizes[:5]
        return pieces * PIECE_LANES * points * (1 + (mode < Mode.COPY) * points.bit_length() / 6) / 1000

    def run(self, code: Code, pieces: Range) -> None:
        _Step(code).run(pieces)
