"""Teams: the threads of a GPU workgroup that share one row, or one sum of a matrix product.

The launch chooses the width, a power of two. Teams talk through workgroup memory and use no subgroup
operation, so a kernel is right whatever subgroup size the driver picks.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias, TypeVar

from ...core.target import THREADS
from ..builder import Builder, Memory, Register, Registers, product, unravel
from ..frame import Frame
from ..point import combine

# A number that a dispatch passes to its kernel: an int on the host, and a `Register` in the kernel.
Word: TypeAlias = Any
Words = TypeVar("Words", bound=NamedTuple)

_LENGTH = (1 << 31) - 1


def read_words(frame: Frame, record: type[Words]) -> Words:
    """A dispatch's own words, in the record that the host wrote them from."""
    return record._make(frame.launch_word(1 + i) for i in range(len(record._fields)))


def binding_as(frame: Frame, number: int, element: str) -> Memory:
    """Must be called outside any loop or branch."""
    return frame.builder.binding(frame.layout, number, element, _LENGTH)


def scratch_memory(frame: Frame, element: str) -> Memory:
    """The device memory that a launch's dispatches share."""
    return binding_as(frame, len(frame.bindings) + 1, element)


def to_word(value: Register) -> Register:
    """The bits of a 32-bit or 64-bit value as an i64, so that one scratch can hold values of several types."""
    bits = value.cast("arith.bitcast", f"i{value.element[1:]}") if value.element[0] == "f" else value
    return bits if bits.element == "i64" else bits.cast("arith.extui", "i64")


def from_word(word: Register, element: str) -> Register:
    bits = word if element.endswith("64") else word.cast("arith.trunci", "i32")
    return bits.cast("arith.bitcast", element) if element[0] == "f" else bits


def shared_memory(b: Builder, count: int, element: str) -> Memory:
    """Must be called outside any loop or branch."""
    type_ = f"memref<{count}x{element}, #gpu.address_space<workgroup>>"
    return Memory(b.define(f"memref.alloc() : {type_}", element).name, type_, element)


def barrier(b: Builder) -> None:
    b.line("gpu.barrier")


def thread_number(b: Builder) -> Register:
    return b.define("gpu.thread_id x", "index")


def for_each_workgroup(frame: Frame, count: Register, body: Callable[[Register], None]) -> None:
    """Spreads `count` tasks over the workgroups, however many were launched. None runs if a guard has failed."""
    b = frame.builder
    first, step = (b.define(f"hal.interface.workgroup.{name}[0] : index", "index") for name in ("id", "count"))
    b.loop(first, b.select(frame.launch_word(0).eq(0), count, 0), step, body)


@contextlib.contextmanager
def strides_read_again(frame: Frame, anchor: Register) -> Iterator[None]:
    """Within this, offsets and strides are loaded anew, and no sooner than the index `anchor` is known. Those of the
    kernel's start would fill registers through all its loops."""
    # The flag is 0 here, which the compilers cannot know.
    b, before, zero = frame.builder, frame.accesses, frame.launch_word(0) * anchor
    words = [b.index(b.load(frame.words, zero + i)) for i in range(frame.spec.geometry_length)]
    frame.accesses = frame.spec.geometry(words).accesses  # type: ignore[assignment]
    yield
    frame.accesses = before


def for_each_thread(frame: Frame, count: Register, body: Callable[[Register], None]) -> None:
    """Spreads `count` tasks over the threads. The body must have no barrier."""
    b = frame.builder
    thread = thread_number(b)

    def task(number: Register) -> None:
        flat = number * THREADS + thread
        b.branch(flat < count, lambda: body(flat))

    for_each_workgroup(frame, count.ceil_div(THREADS), task)


class Team:
    """With `adjacent`, a team's threads are neighbours; otherwise neighbours serve neighbouring rows. Either
    way, the choice lets neighbours read neighbouring memory. `levels` is the logarithm of its width, and `elements`
    are the types that it will combine.

    Every thread of the workgroup must reach each call of `reduce` and `scan`.
    """

    def __init__(self, frame: Frame, levels: Register, adjacent: bool | Register, elements: Iterable[str]) -> None:
        self._frame, self.builder, self._levels = frame, frame.builder, levels
        b = self.builder
        thread = self._thread = thread_number(b)
        self.width, self._count = b.const(1) << levels, b.const(THREADS) >> levels
        together = b.const(adjacent, "i1") if isinstance(adjacent, bool) else adjacent
        self._number = b.select(together, thread // self.width, thread % self._count)
        self.lane = b.select(together, thread % self.width, thread // self._count)
        self._stride = b.select(together, b.const(1), self._count)
        self._leader = thread - self.lane * self._stride
        self._shared = {element: shared_memory(b, THREADS, element) for element in sorted(set(elements))}

    def for_each(self, sizes: Registers, body: Callable[[list[Register], Register], None]) -> None:
        """Calls `body(coordinates, active)` with one point of `sizes` per team. A team past the end gets
        the last point and is not active: it must store nothing, but it still has to meet the barriers."""
        total = product(sizes)

        def task(number: Register) -> None:
            row = number * self._count + self._number
            body(unravel(row.min(total - 1), sizes), row < total)

        for_each_workgroup(self._frame, total.ceil_div(self._count), task)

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
