"""Routines that move whole rows."""

from ..builder import Register, bytes_of
from ..point import widen
from .rounding import MULTIPLY_ADD
from .routine import Code, Routine, resized
from .tiles import Range

_VECTORS = 4
# How many entries ahead a bag's rows are fetched.
_AHEAD = 8


class CpuBags(Routine):
    """Sums the rows of a table that each bag lists.

    Sizes: bags, entries of a bag on average, columns, entries in all, and the row to leave out. Operands: the table,
    each entry's row, each bag's start and end, each entry's weight if any; the sums, and how many rows each has.
    """

    name, nanoseconds, cost_rank = "bags", 0.2, 3

    def run(self, code: Code, pieces: Range) -> None:
        b, lanes, (_, _, width, entries, padding) = code.builder, code.lanes, code.sizes[:5]
        table, rows, starts, ends, *weights, totals, sizes = code.operands
        dtype, step = code.frame.spec.bindings[0].dtype, _VECTORS * lanes

        def add_up(bag: Register, first: Register, masks: list[Register | None]) -> None:
            sums = [code.variable(b.const(0, totals.element, lanes)) for _ in masks]
            count = code.variable(0)
            for entry in code.range(b.index(starts.at(bag)[0]), b.index(ends.at(bag)[0])):
                row, later = (b.index(rows.at(at)[0]) for at in (entry, (entry + _AHEAD).min(entries - 1)))
                for column in range(0, len(masks) * lanes, 64 // bytes_of(table.element)):
                    b.prefetch(table.memory, table.at(later).start + first + column)
                with code.when(~row.eq(padding)):
                    count.value += 1
                    for number, (total, mask) in enumerate(zip(sums, masks)):
                        value = widen(table.at(row).load(first + number * lanes, lanes, mask), dtype)
                        if weights:
                            total.value = b.op(MULTIPLY_ADD, value, weights[0].at(entry)[0], total.value)
                        else:
                            total.value = b.op("arith.addf", total.value, value)
            for number, (total, mask) in enumerate(zip(sums, masks)):
                totals.at(bag).store(first + number * lanes, total.value, mask)
            sizes.at(bag)[0] = resized(count.value, "i64")

        whole = width - width % step
        for bag in code.range(*pieces):
            for first in code.range(0, whole, step):
                add_up(bag, first, [None] * _VECTORS)
            for first, mask in code.vectors(whole, width):
                add_up(bag, first, [mask])


class CpuJoin(Routine):
    """Copies matrices with contiguous rows side by side into the last operand.

    Sizes: rows, the matrices' columns in all, and the columns of each.
    """

    name, nanoseconds = "join", 0.15

    def run(self, code: Code, pieces: Range) -> None:
        *parts, joined = code.operands
        lanes = code.frame.machine.vector_bytes // bytes_of(joined.element)
        for row in code.range(*pieces):
            target = joined.at(row)
            for part, width in zip(parts, code.sizes[2:]):
                for i, mask in code.vectors(0, width, lanes):
                    target.store(i, part.at(row).load(i, lanes, mask), mask)
                target = target.moved(width)
