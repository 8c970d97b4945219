"""Teams: the threads of a GPU workgroup that share one row, or one sum of a matrix product.

The launch chooses the width, a power of two. Teams talk through workgroup memory and use no subgroup
operation, so a kernel is right whatever subgroup size the driver picks.
"""

from collections.abc import Callable, Iterable

from ...core.target import THREADS
from ..builder import Builder, Memory, Register, Registers, product, unravel
from ..frame import Frame
from ..point import combine


def shared_memory(b: Builder, count: int, element: str) -> Memory:
    """Must be called outside any loop or branch."""
    type_ = f"memref<{count}x{element}, #gpu.address_space<workgroup>>"
    return Memory(b.define(f"memref.alloc() : {type_}", element).name, type_, element)


def barrier(b: Builder) -> None:
    b.line("gpu.barrier")


def thread_number(b: Builder) -> Register:
    return b.define("gpu.thread_id x", "index")


def for_each_workgroup(b: Builder, count: Register, body: Callable[[Register], None]) -> None:
    """Spreads `count` tasks over the workgroups, however many were launched."""
    first, step = (b.define(f"hal.interface.workgroup.{name}[0] : index", "index") for name in ("id", "count"))
    b.loop(first, count, step, body)


class Team:
    """With `adjacent`, a team's threads are neighbours; otherwise neighbours serve neighbouring rows. Either
    way, the choice lets neighbours read neighbouring memory. `elements` are the types that it will combine.

    Every thread of the workgroup must reach each call of `reduce` and `scan`.
    """

    def __init__(self, frame: Frame, adjacent: bool, elements: Iterable[str]) -> None:
        self.builder = b = frame.builder
        self.width, self._levels = frame.launch_word(0), frame.launch_word(1)
        self._thread, self._count = thread_number(b), b.const(THREADS) // self.width
        if adjacent:
            self._number, self.lane, self._stride = self._thread // self.width, self._thread % self.width, b.const(1)
        else:
            self._number, self.lane, self._stride = self._thread % self._count, self._thread // self._count, self._count
        self._leader = self._thread - self.lane * self._stride
        self._shared = {element: shared_memory(b, THREADS, element) for element in sorted(set(elements))}

    def for_each(self, sizes: Registers, body: Callable[[list[Register], Register], None]) -> None:
        """Calls `body(coordinates, active)` with one point of `sizes` per team. A team past the end gets
        the last point and is not active: it must store nothing, but it still has to meet the barriers."""
        total = product(sizes)

        def task(number: Register) -> None:
            row = number * self._count + self._number
            body(unravel(row.min(total - 1), sizes), row < total)

        for_each_workgroup(self.builder, total.ceil_div(self._count), task)

    def _publish(self, value: Register) -> Memory:
        memory = self._shared[value.element]
        self.builder.store(memory, self._thread, value)
        barrier(self.builder)
        return memory

    def _fetch(self, memory: Memory, thread: Register) -> Register:
        value = self.builder.load(memory, thread)
        barrier(self.builder)
        return value

    def reduce(self, op: str, value: Register) -> Register:
        """Combines the team's values in a tree, and gives the result to all."""
        b, memory = self.builder, self._publish(value)

        def level(_: Register, half: Register) -> Registers:
            def merge() -> None:
                mine, other = b.load(memory, self._thread), b.load(memory, self._thread + half * self._stride)
                b.store(memory, self._thread, combine(op, mine, other))

            b.branch(self.lane < half, merge)
            barrier(b)
            return [half // 2]

        b.loop(0, self._levels, 1, level, [self.width // 2])
        return self._fetch(memory, self._leader)

    def scan(self, op: str, before: Register, value: Register) -> tuple[Register, Register]:
        """The running result up to this thread's value, and up to the team's last, following `before`."""
        b = self.builder

        def level(_: Register, reach: Register, running: Register) -> Registers:
            other = self._fetch(self._publish(running), self._thread - reach.min(self.lane) * self._stride)
            return [reach * 2, b.select(self.lane < reach, running, combine(op, other, running))]

        first = b.select(self.lane.eq(0), combine(op, before, value), value)
        _, running = b.loop(0, self._levels, 1, level, [b.const(1), first])
        return running, self._fetch(self._publish(running), self._leader + (self.width - 1) * self._stride)
