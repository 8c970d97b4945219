"""Hands a CPU kernel's tiles to the threads that run it.

Normally the workgroups take the tiles in turn. A negative first tile size marks a *shared* launch: the
caller's thread runs it as one workgroup while IREE's workers run it as several, and counters after the
scalars coordinate them. Each thread starts on a range of its own, which keeps its data in its cache from
op to op, and then takes what is left of the others'. So a worker that wakes late costs nothing.
"""

from collections.abc import Callable

from .builder import Register, Registers, product, unravel
from .constants import COUNTER_WORDS
from .frame import Frame

Range = tuple[Register, Register]


def for_each_tile(frame: Frame, extents: Registers, body: Callable[[Range, Range, Range], None]) -> None:
    """Calls `body` with a tile's range along each of three extents, slowest first."""
    b, words = frame.builder, frame.words
    first = frame.spec.geometry_length + len(frame.values)
    sizes = [frame.launch_word(i) for i in range(3)]
    shared = sizes[0] < 0
    sizes[0] = b.select(shared, b.const(0) - sizes[0], sizes[0])
    counts = [extent.ceil_div(size) for extent, size in zip(extents, sizes)]
    total, one = product(counts), b.const(1)
    me = b.define("hal.interface.workgroup.id[0] : index", "index")
    groups = b.define("hal.interface.workgroup.count[0] : index", "index")
    (threads,) = b.branch(shared, lambda: [frame.launch_word(3)], lambda: [one], [one])
    finished = b.const(first + 3 + COUNTER_WORDS)
    # The workers' first workgroup stands for the caller's thread.
    idle = shared & me.eq(0) & (one < groups)

    def count_finished() -> None:
        b.fetch_add(words, finished, 1)

    def drain(turn: Register) -> None:
        owner = (me + turn) % threads
        start, stop = (total * (owner + i) // threads for i in range(2))
        counter = finished + (owner + 1) * COUNTER_WORDS

        def claim(unshared: Register) -> Registers:
            return b.branch(shared, lambda: [start + b.fetch_add(words, counter, 1)], lambda: [unshared], [one])

        def run(tile: Register) -> Registers:
            starts = [number * size for number, size in zip(unravel(tile, counts), sizes)]
            body(*((at, (at + size).min(extent)) for at, size, extent in zip(starts, sizes, extents)))
            b.branch(shared, count_finished)
            return claim(tile + groups)

        b.repeat(claim(me), lambda tile: tile < stop, run)

    b.loop(0, b.select(idle, b.const(0), threads), 1, drain)

    def wait() -> None:
        b.repeat([b.const(0)], lambda count: count < total, lambda _: [b.fetch_add(words, finished, 0)])

    # One workgroup of each dispatch stays until all tiles are done, so that either dispatch orders what follows.
    b.branch(shared & me.eq(b.select(one < groups, one, 0)), wait)
