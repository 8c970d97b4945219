"""Copies blocks of a product's operands into scratch, as the words that its arithmetic takes.

A *line* is a row of the left operand or a column of the right one. Depths past a block's end are zero.
"""

from collections.abc import Callable
from typing import NamedTuple

from ..builder import Memory, Register, type_of
from .arithmetic import Arithmetic, converted, plain
from .product import Product
from .tiles import Range


class Operand(NamedTuple):
    """`start` gives where a line begins, and `step` is the stride along k, or None if that is known to be one."""

    memory: Memory
    dtype: str
    start: Callable[[Register], Register]
    step: Register | None

    def at(self, line: Register, k: Register) -> Register:
        return self.start(line) + (k if self.step is None else k * self.step)


def operands(p: Product) -> tuple[Operand, Operand]:
    """The left and the right operand of the batch that is being written. There is one dimension of k."""
    left = Operand(p.left, p.operand_dtype, lambda row: p.left_start + p.offset(0, p.m, row), p.left_step)
    step = None if p.mode == "across" else p.right_step
    return left, Operand(p.right, p.right_dtype, lambda column: p.right_start + p.offset(1, p.n, column), step)


def stage_line(
    p: Product,
    how: Arithmetic,
    operand: Operand,
    line: Register,
    depths: Range,
    put: Callable[[Register, Register], None],
) -> None:
    """Calls `put(number, words)` to store a line's words from that number on, a vector or a single one at a time."""
    b, start, count = p.b, operand.at(line, depths[0]), depths[1] - depths[0]
    span = p.lanes * how.group

    def vector(k: Register, mask: Register | None) -> None:
        put(k // how.group, how.words(b.load(operand.memory, start + k, span, mask), operand.dtype))

    def word(k: Register) -> None:
        assert operand.step is not None
        found = [b.load(operand.memory, start + (k + i).min(count - 1) * operand.step) for i in range(how.group)]
        found[1:] = [b.select(k + i < count, x, 0) for i, x in enumerate(found[1:], 1)]
        text = f"vector.from_elements {', '.join(map(str, found))} : {type_of(found[0].element, how.group)}"
        put(k // how.group, how.words(b.define(text, found[0].element, how.group), operand.dtype))

    def contiguous() -> None:
        b.lane_loop(0, count, span, vector)

    if operand.step is None:
        contiguous()
    else:
        b.branch(operand.step.eq(1), contiguous, lambda: b.loop(0, count, how.group, word))


def stage_across(
    p: Product,
    how: Arithmetic,
    operand: Operand,
    lines: Range,
    depths: Range,
    put: Callable[[Register, Register, Register], None],
) -> None:
    """For adjacent lines: calls `put(number, line, words)` with that word of a vector of lines, from the first."""
    b, step = p.b, operand.step
    assert step is not None
    start = operand.start(lines[0])

    def word(k: Register) -> None:
        starts = [start + (k + i).min(depths[1] - 1) * step for i in range(how.group)]

        def vector(line: Register, mask: Register | None) -> None:
            found = [b.load(operand.memory, at + line, p.lanes, mask) for at in starts]
            found[1:] = [b.select(k + i < depths[1], x, 0) for i, x in enumerate(found[1:], 1)]
            put((k - depths[0]) // how.group, line, how.interleaved(found, operand.dtype))

        b.lane_loop(0, lines[1] - lines[0], p.lanes, vector)

    b.loop(*depths, how.group, word)


def one_sum(p: Product, row: Register, column: Register, depths: Range, total: Register) -> Register:
    """Adds a stretch of one sum to `total`, an element at a time."""
    b, how, sides = p.b, plain(p.element), list(zip(operands(p), (row, column)))

    def step(k: Register, so_far: Register) -> list[Register]:
        left, right = (converted(b.load(x.memory, x.at(line, k)), x.dtype, p.element) for x, line in sides)
        return [how.multiply_add(left, right, so_far)]

    return b.loop(*depths, 1, step, [total])[0]
