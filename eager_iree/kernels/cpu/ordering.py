"""Routines that sort and select among rows of signed integer keys. Equal keys keep their order.

Both have the sizes (part, rows of a part, length, rows in all), and their last two operands are work space for each
part: twice a row's length of keys, and as many int32 places.
"""

from collections.abc import Iterator

from ..builder import Register
from .routine import Array, Code, Routine, Variable, resized
from .tiles import Range

# Up to this length, each key is compared with all others.
_SHORT_ROW = 96
# The bits of a digit. A row must be long to pay for the counters of a wide one.
_NARROW_DIGIT, _WIDE_DIGIT, _LONG_ROW = 8, 11, 2048


def _width(keys: Array) -> int:
    return int(keys.element[1:])


class _Rows:
    """The work of one tile. Its candidates are `count` keys and their places, in one half of the work space."""

    def __init__(self, code: Code, parts: Range) -> None:
        self.code, self.builder, self.parts = code, code.builder, parts
        self.length = code.sizes[2]
        self.key_space, self.place_space = (space.at(parts[0]) for space in code.operands[-2:])
        self.half, self.count = code.variable(0), code.variable(0)
        self.counters = code.scratch(1 << _WIDE_DIGIT, "i32")

    def __iter__(self) -> Iterator[Register]:
        _, each, _, rows = self.code.sizes[:4]
        for row in self.code.range(self.parts[0] * each, (self.parts[1] * each).min(rows)):
            self.half.value = self.count.value = self.builder.const(0)
            yield row

    def candidates(self, other: bool = False) -> tuple[Array, Array]:
        start = self.length - self.half.value if other else self.half.value
        return self.key_space.moved(start), self.place_space.moved(start)

    def take_all(self, row: Array) -> None:
        code, (keys, places) = self.code, self.candidates()
        for i, mask in code.vectors(0, self.length):
            keys.store(i, row.load(i, code.lanes, mask), mask)
            places.store(i, self.builder.iota(code.lanes, "i32") + resized(i, "i32"), mask)
        self.count.value = self.length

    def take_up_to(self, row: Array, bound: Register) -> None:
        code, b, (keys, places) = self.code, self.builder, self.candidates()
        for i, mask in code.vectors(0, self.length):
            chosen = b.compare("sle", row.load(i, code.lanes, mask), bound)
            for lane in code.places(chosen if mask is None else chosen & mask):
                at = self.count.value
                keys[at], places[at] = row[i + lane], i + lane
                self.count.value = at + 1

    def span(self) -> tuple[Register, Register]:
        """The least key, and how many bits the others' distances from it have."""
        code, b, keys = self.code, self.builder, self.candidates()[0]
        low, high = (code.variable(b.spread(keys[0], code.lanes)) for _ in range(2))
        for i, mask in code.vectors(0, self.count.value):
            found = keys.load(i, code.lanes, mask)
            found = found if mask is None else b.select(mask, found, low.value)
            low.value, high.value = low.value.min(found), high.value.max(found)
        least = b.fold_lanes(low.value, Register.min)
        zeros = b.op("math.ctlz", b.fold_lanes(high.value, Register.max) - least)
        return least, b.const(_width(keys)) - b.index(zeros)

    def digit_bits(self) -> Register:
        return self.builder.select(self.count.value < _LONG_ROW, self.builder.const(_NARROW_DIGIT), _WIDE_DIGIT)

    def digit(self, key: Register, least: Register, shift: Register, digits: Register) -> Register:
        return self.builder.index((key - least) >> resized(shift, key.element)) & (digits - 1)

    def count_digits(self, least: Register, shift: Register, digits: Register) -> None:
        code, keys = self.code, self.candidates()[0]
        for i in code.range(0, digits, code.lanes):
            self.counters.store(i, self.builder.const(0, "i32", code.lanes))
        for i in code.range(0, self.count.value):
            self.counters[self.digit(keys[i], least, shift, digits)] += 1

    def ranks(self) -> Iterator[tuple[Register, Register]]:
        """Each candidate's place and rank, from comparing all pairs."""
        code, b, (keys, places), count = self.code, self.builder, self.candidates(), self.count.value
        for first in code.range(0, count, code.lanes):
            own, end = keys.load(first, code.lanes, b.first_lanes(count - first, code.lanes)), (first + code.lanes)
            rank, end = code.variable(b.const(0, "i32", code.lanes)), end.min(count)

            def add(is_before: Register, rank: Variable = rank) -> None:
                rank.value = b.select(is_before, rank.value + 1, rank.value)

            for j in code.range(0, first):
                add(b.compare("sle", keys[j], own))
            for j in code.range(first, end):
                is_earlier = resized(j - first, "i32") < b.iota(code.lanes, "i32")
                add((keys[j] < own) | (keys[j].eq(own) & is_earlier))
            for j in code.range(end, count):
                add(keys[j] < own)
            self.counters.store(first, rank.value)
        for i in code.range(0, count):
            yield places[i], b.index(self.counters[i])

    def radix_sort(self) -> None:
        """From the lowest digit up, over only the bits in which the keys differ."""
        code, b = self.code, self.builder
        least, bits = self.span()
        step = bits.ceil_div(bits.ceil_div(self.digit_bits()).max(1)).max(1)
        digits = b.const(1) << step
        for shift in code.range(0, bits, step):
            self.count_digits(least, shift, digits)
            total = code.variable(b.const(0, "i32"))
            for i in code.range(0, digits):
                self.counters[i], total.value = total.value, total.value + self.counters[i]
            (keys, places), (new_keys, new_places) = self.candidates(), self.candidates(other=True)
            for i in code.range(0, self.count.value):
                key, place = keys[i], places[i]
                digit = self.digit(key, least, shift, digits)
                at = self.counters[digit]
                self.counters[digit], new_keys[at], new_places[at] = at + 1, key, place
            self.half.value = self.length - self.half.value


class CpuSort(Routine):
    """The places of each row's least keys, in order. A fifth size says how many. Operands: keys, and these places."""

    name, nanoseconds, cost_rank = "sort", 4.0, 3

    def run(self, code: Code, pieces: Range) -> None:
        rows, wanted = _Rows(code, pieces), code.sizes[4]
        groups = wanted.ceil_div(code.lanes) * code.lanes
        are_few = groups * 8 < rows.length
        for number in rows:
            row, order = (operand.at(number) for operand in code.operands[:2])
            with code.when(are_few):
                rows.take_up_to(row, self._bound(code, row, rows.length, groups))
            with code.when(~are_few):
                rows.take_all(row)
            is_short = rows.count.value < _SHORT_ROW + 1
            with code.when(is_short):
                sorted_places = rows.candidates(other=True)[1]
                for place, rank in rows.ranks():
                    sorted_places[rank] = place
                rows.half.value = rows.length
            with code.when(~is_short):
                rows.radix_sort()
            places = rows.candidates()[1]
            for i, mask in code.vectors(0, wanted):
                order.store(i, places.load(i, code.lanes, mask), mask)

    def _bound(self, code: Code, row: Array, length: Register, groups: Register) -> Register:
        """The greatest of some groups' least keys. At least as many keys do not exceed it, and seldom many more."""
        b, lanes = code.builder, code.lanes
        bound = code.variable(b.const(-(1 << _width(row) - 1), row.element, lanes))
        for first in code.range(0, groups, lanes):
            least = code.variable(row.load(first, lanes))
            for i in code.range(first + groups, length - (lanes - 1), groups):
                least.value = least.value.min(row.load(i, lanes))
            bound.value = bound.value.max(least.value)
        return b.fold_lanes(bound.value, Register.max)


class CpuSelect(Routine):
    """The place of the key of a given rank in each row. Operands: keys, ranks, and these places."""

    name, nanoseconds, cost_rank = "select", 2.0, 3

    def run(self, code: Code, pieces: Range) -> None:
        b, rows = code.builder, _Rows(code, pieces)
        for number in rows:
            row, given, result = (operand.at(number) for operand in code.operands[:3])
            wanted = code.variable(b.index(given[0]))
            rows.take_all(row)
            for _ in code.as_long_as(lambda: b.compare("sgt", rows.count.value, 2 * code.lanes)):
                self._narrow(code, rows, wanted)
            chosen = code.variable(b.const(0, "i32"))
            for place, rank in rows.ranks():
                chosen.value = b.select(rank.eq(wanted.value), place, chosen.value)
            result[0] = chosen.value

    def _narrow(self, code: Code, rows: _Rows, wanted: Variable) -> None:
        """Keeps the candidates that have the same highest digit as the wanted one."""
        b, (keys, places), (least, bits) = code.builder, rows.candidates(), rows.span()
        with code.when(bits.eq(0)):
            places[0] = places[wanted.value]
            rows.count.value, wanted.value = b.const(1), b.const(0)
        with code.when(~bits.eq(0)):
            step = bits.min(rows.digit_bits())
            shift, digits, digit = bits - step, b.const(1) << step, code.variable(0)
            rows.count_digits(least, shift, digits)
            for _ in code.as_long_as(lambda: ~(wanted.value < b.index(rows.counters[digit.value]))):
                wanted.value -= b.index(rows.counters[digit.value])
                digit.value += 1
            kept = code.variable(0)
            for i, mask in code.vectors(0, rows.count.value):
                found = (keys.load(i, code.lanes, mask) - least) >> resized(shift, keys.element)
                same = found.eq(resized(digit.value, keys.element))
                for lane in code.places(same if mask is None else same & mask):
                    at = kept.value
                    keys[at], places[at], kept.value = keys[i + lane], places[i + lane], at + 1
            rows.count.value = kept.value
