"""Runs: stretches of a flat index over several dimensions, along which an access moves by one stride."""

from collections.abc import Callable, Sequence

from ..builder import Memory, Register, Registers, dot, unravel
from .tiles import Range

# Takes a mask, and gives a function that loads those lanes from an index on. The others are zero.
Reader = Callable[[Register], Callable[[Register], Register]]


def run_length(sizes: Registers, accesses: Sequence[Registers]) -> Register:
    """How many points of the last dimensions all these strides step through as through the last one."""
    b, length = sizes[0].builder, sizes[-1]
    joined = b.const(1, "i1")
    for dim in reversed(range(len(sizes) - 1)):
        for strides in accesses:
            joined = joined & strides[dim].eq(strides[-1] * length)
        length = b.select(joined, length * sizes[dim], length)
    return length


def for_each_run(
    whole: Range, length: Register, body: Callable[..., Registers | None], carried: Registers = ()
) -> list[Register]:
    """Calls `body(part, *carried)` for each part of a range that lies between two multiples of `length`."""
    b, (first, stop) = length.builder, whole

    def run(start: Register, *rest: Register) -> Registers | None:
        return body((start.max(first), (start + length).min(stop)), *rest)

    return b.loop(first - first % length, stop, length, run, carried)


def by_step(
    memory: Memory, lanes: int, step: Register, body: Callable[[Reader], None], otherwise: Callable[[], None]
) -> None:
    """Gathers are slow, so a `step` of one or two between the lanes gets a reader of whole vectors."""
    b = step.builder

    def adjacent(mask: Register) -> Callable[[Register], Register]:
        return lambda at: b.load(memory, at, lanes, mask)

    def every_other(mask: Register) -> Callable[[Register], Register]:
        nothing = b.const(0, "i1", lanes)
        halves = [[lanes if i % 2 else (half + i) // 2 for i in range(lanes)] for half in (0, lanes)]
        low, high = (b.shuffle(mask, nothing, picks) for picks in halves)
        evens = range(0, 2 * lanes, 2)
        return lambda at: b.shuffle(b.load(memory, at, lanes, low), b.load(memory, at + lanes, lanes, high), evens)

    def apart() -> None:
        b.branch(step.eq(2), lambda: body(every_other), otherwise)

    b.branch(step.eq(1), lambda: body(adjacent), apart)


def list_moves(tables: Sequence[tuple[Memory, Registers]], sizes: Registers, first: Register, count: Register) -> None:
    """Fills each table with how far its strides move at `count` points from `first`, counting instead of dividing."""
    b = first.builder

    def entry(number: Register, *counters: Register) -> Registers:
        for table, strides in tables:
            b.store(table, number, dot(counters, strides).cast("arith.index_cast", "i64"))
        following, carry = [], b.const(1)
        for counter, size in zip(reversed(counters), reversed(sizes)):
            wraps = (counter + carry).eq(size)
            following.append(b.select(wraps, b.const(0), counter + carry))
            carry = b.select(wraps, b.const(1), 0)
        return following[::-1]

    b.loop(0, count, 1, entry, unravel(first, sizes))
