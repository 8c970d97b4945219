"""Routines that carry a value along each contiguous row. Their first sizes are (row, length)."""

import functools
import math

from ..builder import Register
from ..point import combine
from .math import replace
from .rounding import MULTIPLY_ADD, rounded
from .routine import Code, Routine, resized
from .tiles import Range

_MASK_BYTES = 64


class CpuCompact(Routine):
    """Lists the places at which a mask is set, as far as the list has room.

    The mask is one vector, of the third size, and the rows are its blocks. The fourth size is the list's. Operands: the
    mask, how many places come before each block, and the list.
    """

    name, nanoseconds = "compact", 0.4

    def run(self, code: Code, pieces: Range) -> None:
        b, (mask, before, found), (_, block, length, room) = code.builder, code.operands, code.sizes[:4]
        count = code.variable(b.index(before[pieces[0]]))
        for i, inside in code.vectors(pieces[0] * block, (pieces[1] * block).min(length), _MASK_BYTES):
            for lane in code.places(b.compare("ne", mask.load(i, _MASK_BYTES, inside), 0)):
                with code.when(count.value < room):
                    found[count.value] = i + lane
                count.value += 1


class CpuRunningExtreme(Routine):
    """The greatest value so far, or with the option "min" the least, and its place. The last of equal values wins, and
    NaN beats every number. Operands: values, extremes and places."""

    name, nanoseconds = "running_extreme", 1.0

    def run(self, code: Code, pieces: Range) -> None:
        b, order, length = code.builder, "le" if code.options == ("min",) else "ge", code.sizes[1]

        def beats(new: Register, best: Register) -> Register:
            if new.element.startswith("f"):
                return b.compare(f"o{order}", new, best) | b.compare("uno", new, new)
            return b.compare(f"s{order}", new, best)

        for row in code.range(*pieces):
            values, extremes, places = (operand.at(row) for operand in code.operands)
            best, place = code.variable(values[0]), code.variable(0)
            for first, inside in code.vectors(0, length):
                # Only a value that beats the best so far can beat a later best.
                changes = b.any(beats(values.load(first, code.lanes, inside), best.value))
                with code.when(~changes):
                    extremes.store(first, b.spread(best.value, code.lanes), inside)
                    places.store(first, b.spread(resized(place.value, "i64"), code.lanes), inside)
                with code.when(changes):
                    for i in code.range(first, (first + code.lanes).min(length)):
                        wins = beats(values[i], best.value)
                        extremes[i] = best.value = b.select(wins, values[i], best.value)
                        places[i] = place.value = b.select(wins, i, place.value)


class CpuRecurrence(Routine):
    """total = total·factor + term, from zero and in float64. Operands: factors, terms and totals."""

    name, nanoseconds = "recurrence", 2.0

    def run(self, code: Code, pieces: Range) -> None:
        b = code.builder
        for row in code.range(*pieces):
            factors, terms, totals = (operand.at(row) for operand in code.operands)
            total, is_single = code.variable(b.const(0, "f64")), totals.element == "f32"
            for i in code.range(0, code.sizes[1]):
                factor, term = (x[i].cast("arith.extf", "f64") if is_single else x[i] for x in (factors, terms))
                total.value = b.op(MULTIPLY_ADD, total.value, factor, term)
                totals[i] = total.value.cast("arith.truncf", "f32") if is_single else total.value


class CpuPaths(Routine):
    """The forward pass of CTC, as `ops.ctc` defines it. Sizes: batch, time and states. Operands: scores, skips,
    first values and their time; the result, and for each of the batch two rows of work space, two states longer."""

    name, nanoseconds, cost_rank = "paths", 3.0, 3

    def run(self, code: Code, pieces: Range) -> None:
        b, lanes, (_, time, states) = code.builder, code.lanes, code.sizes[:3]
        element = code.operands[0].element
        never = b.const(-math.inf, element)

        def function(op: str, x: Register) -> Register:
            return rounded(op, replace(op, element, [x]) or b.op(op, x))

        for row in code.range(*pieces):
            scores, skips, first, begin, found, space = (operand.at(row) for operand in code.operands)
            for i in code.range(0, states + 2):
                space.at(0)[i] = space.at(1)[i] = never
            for now in code.range(0, time):
                last, following = space.at(now & 1), space.at((now + 1) & 1)
                for i in code.range(0, states, lanes):
                    mask = b.first_lanes(states - i, lanes)
                    ways = [last.load(i + 2 - back, lanes, mask) for back in range(3)]
                    ways[2] = b.op("arith.addf", ways[2], skips.load(i, lanes, mask))
                    peak = functools.reduce(functools.partial(combine, "arith.maximumf"), ways)
                    peak = b.select(b.compare("oeq", peak, never), b.const(0, element), peak)
                    terms = (function("math.exp", b.op("arith.subf", way, peak)) for way in ways)
                    total = functools.reduce(functools.partial(b.op, "arith.addf"), terms)
                    onwards = b.op("arith.addf", function("math.log", total), peak)
                    value = b.select(b.index(begin[0]).eq(now), first.load(i, lanes, mask), onwards)
                    found.at(now).store(i, value, mask)
                    following.store(i + 2, b.op("arith.addf", value, scores.at(now).load(i, lanes, mask)), mask)
