"""Scatters whose indices may repeat along a row, on a GPU. They use no atomics, so every run gives the same bits.

With many rows, or short ones, a thread takes a row in order. Otherwise the row's elements are sorted by their target
and their position, and each run with one target is combined in that order. A long run is cut at every multiple of
`chunk`, about the square root of the length: other threads total its later parts first.
"""

import enum
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...core.spec import Geometry, Grid, Kind, Number, Spec
from ...core.target import THREADS, Gpu, Target
from ..builder import Register, Registers, product, unravel
from ..frame import Frame
from ..point import COMBINERS, Point, combine
from ..schedule import ceil_div
from .limits import MAX_GROUPS, Dispatch, GpuSchedule, Option, element_steps, gpu_of, thread_option
from .team import (
    Word,
    barrier,
    for_each_thread,
    for_each_workgroup,
    from_word,
    read_words,
    scratch_memory,
    shared_memory,
    thread_number,
    to_word,
)

# A key has the target above the position. An element that is masked out has the last target.
_POSITIONS = 1 << 24
_MASKED = (1 << 39) - 1


class Tuning(NamedTuple):
    """When a scatter sorts, and how much one launch takes. A longer row goes in pieces, one after another."""

    sorted_length: int = 512
    # With this many rows a thread for each is as quick as sorting them all, or as sorting one whose order all share.
    many_rows: int = 1 << 12
    many_alike_rows: int = 1 << 15
    most_keys: int = 1 << 24
    # A display's driver resets a slow launch.
    serial_piece: int = 1 << 14


class _Phase(enum.IntEnum):
    KEYS = 0
    MERGE = 1
    PARTS = 2
    STORE = 3


class _Words(NamedTuple):
    """`orders` rows are sorted: all, or one. The keys lie at `source` in the scratch, in sorted runs of `run`."""

    phase: Word
    orders: Word
    source: Word
    target: Word
    run: Word
    halvings: Word
    chunk: Word


@dataclass(eq=False)
class GpuScatter(GpuSchedule):
    """Neighbouring threads take `adjacent` elements of a row, or else neighbouring rows."""

    kind: Kind
    adjacent: bool
    tuning: Tuning = field(default_factory=Tuning)

    def accepts(self, spec: Spec, target: Target) -> bool:
        return super().accepts(spec, target) and spec.stores[0].index is not None

    def has_scratch(self, spec: Spec) -> bool:
        return True

    def _orders(self, spec: Spec, geometry: Geometry) -> int:
        """How many rows to sort, if any."""
        rows, length = spec.extents(geometry.sizes)
        alike = not any(any(geometry.accesses[access][1][: spec.ranks[0]]) for access in _deciding_accesses(spec))
        if length < self.tuning.sorted_length or rows >= (
            self.tuning.many_alike_rows if alike else self.tuning.many_rows
        ):
            return 0
        return 1 if alike else rows

    def options(self, spec: Spec, geometry: Geometry, gpu: Gpu) -> Iterator[Option]:
        if orders := self._orders(spec, geometry):
            yield _sorting_option(spec, geometry, orders)
        yield thread_option(spec, geometry)

    def grid(self, spec: Spec, scalars: Sequence[Number], target: Target, threads: int) -> list[Grid]:
        whole, geometry, gpu = super().grid, spec.geometry(scalars), gpu_of(target)
        if orders := self._orders(spec, geometry):
            elements = MAX_GROUPS * THREADS if gpu.loop_limit else 1 << 30
            keys = min(self.tuning.most_keys, gpu.max_buffer_bytes // 32)
            longest = min(_POSITIONS, keys // orders, elements // spec.extents(geometry.sizes)[0])
        else:
            longest = min(self.tuning.serial_piece, (gpu.loop_limit or 1 << 62) // (4 * element_steps(spec)))
        pieces = _pieces(spec, list(scalars), max(longest, 1))
        return [grid for piece in pieces for grid in whole(spec, piece, target, threads)]

    def entries(self, spec: Spec, gpu: Gpu) -> Sequence[Callable[[Frame], None]]:
        return [self.emit, lambda frame: _Sorting(frame, self.adjacent).emit()]

    def emit(self, frame: Frame) -> None:
        outer, inner = (frame.sizes[dims] for dims in frame.spec.groups)

        def row(number: Register) -> None:
            place = unravel(number, outer)
            frame.builder.loop(
                0, product(inner), 1, lambda i: Point(frame, place + unravel(i, inner)).finish(frame.spec.stores)
            )

        for_each_thread(frame, product(outer), row)


@functools.lru_cache(maxsize=1024)
def _deciding_accesses(spec: Spec) -> frozenset[int]:
    """Those that decide which elements of a row collide. The position that an index starts from only shifts a row."""
    (store,) = spec.stores
    assert store.index is not None
    found, first = {store.mask}, store.index
    while spec.nodes[first].op == "add":
        first, term = spec.nodes[first].args
        found.add(term)
    found.add(None if spec.nodes[first].op == "position" else first)
    for number in reversed(range(len(spec.nodes))):
        found.update(spec.nodes[number].args if number in found else ())
    return frozenset(
        node.attr[-1] for i, node in enumerate(spec.nodes) if i in found and node.op in ("load", "position")
    )


def _sorting_option(spec: Spec, geometry: Geometry, orders: int) -> Option:
    (rows, length), element = spec.extents(geometry.sizes), element_steps(spec)
    keys, chunk = orders * length, math.isqrt(length) + 1
    parts = rows * ceil_div(length, chunk)
    words = _Words(_Phase.KEYS, orders, 0, keys, THREADS, length.bit_length(), chunk)
    dispatches = [Dispatch(orders * ceil_div(length, THREADS), THREADS + 1 + element, words, entry=1)]
    while words.run < length:
        merge = words._replace(phase=_Phase.MERGE, halvings=words.run.bit_length())
        dispatches.append(Dispatch(ceil_div(keys, THREADS), merge.halvings + 1, merge, entry=1))
        words = words._replace(source=words.target, target=words.source, run=2 * words.run)
    for phase, count in (_Phase.PARTS, parts), (_Phase.STORE, rows * length):
        if phase is _Phase.STORE or spec.stores[0].combine is not None:
            steps = words.halvings + (chunk + 2) * (element + 1)
            dispatches.append(Dispatch(ceil_div(count, THREADS), steps, words._replace(phase=phase), entry=1))
    return Option(dispatches, 8 * (2 * keys + parts))


def _pieces(spec: Spec, scalars: list[Number], longest: int) -> Iterator[list[Number]]:
    """The scalars of launches that take the rows in order, at most `longest` elements at a time."""
    if math.prod(scalars[spec.ranks[0] : spec.rank]) <= longest:
        yield scalars
        return
    dim = next(dim for dim in range(spec.ranks[0], spec.rank) if scalars[dim] > 1)
    first, second = list(scalars), list(scalars)
    first[dim] = scalars[dim] // 2
    second[dim] -= first[dim]
    for offset in range(spec.rank, spec.geometry_length, spec.rank + 1):
        second[offset] += first[dim] * scalars[offset + 1 + dim]
    yield from _pieces(spec, first, longest)
    yield from _pieces(spec, second, longest)


def _identity(kind: str, element: str) -> float:
    highest = math.inf if element[0] == "f" else (1 << int(element[1:]) - 1) - 1
    return {"sum": -0.0, "prod": 1, "max": -highest - 1, "min": highest}[kind]


class _Sorting:
    """The scratch has two arrays of keys, which take turns as a merge's source and target, and then runs' parts."""

    def __init__(self, frame: Frame, adjacent: bool) -> None:
        self.frame, self.b, self.adjacent = frame, frame.builder, adjacent
        (self.store,), self.results = frame.spec.stores, frame.formula.results
        self.outer, self.inner = (frame.sizes[dims] for dims in frame.spec.groups)
        self.rows, self.length = product(self.outer), product(self.inner)
        self.words, self.scratch = read_words(frame, _Words), scratch_memory(frame, "i64")
        self.block = shared_memory(self.b, THREADS, "i64")

    def emit(self) -> None:
        frame, b, words = self.frame, self.b, self.words
        blocks = self.length.ceil_div(THREADS)
        # The dispatches of the other phases find nothing to do in each of these.
        counts = [(_Phase.KEYS, words.orders * blocks), (_Phase.MERGE, words.orders * self.length)]
        first, merged = (b.select(words.phase.eq(phase), count, 0) for phase, count in counts)
        for_each_workgroup(frame, first, lambda task: self._first_run(task // blocks, task % blocks * THREADS))
        for_each_thread(frame, merged, lambda task: self._merge(task // self.length, task % self.length))
        step = b.select(words.phase.eq(_Phase.PARTS), words.chunk, 1)
        places = self.length.ceil_div(step)

        def finish(task: Register) -> None:
            row, place = (task // places, task % places) if self.adjacent else (task % self.rows, task // self.rows)
            (self._keep_last if self.store.combine is None else self._combine)(row, place * step)

        for_each_thread(frame, b.select(b.const(_Phase.MERGE) < words.phase, self.rows * places, 0), finish)

    def _point(self, row: Register, position: Register) -> Point:
        return Point(self.frame, unravel(row, self.outer) + unravel(position, self.inner))

    def _result(self, point: Point, node: int | None) -> Register:
        assert node is not None
        return point.value(self.results[node])

    def _first_run(self, row: Register, start: Register) -> None:
        """Makes a workgroup's keys, and sorts them by counting."""
        b, thread = self.b, thread_number(self.b)
        position = start + thread
        point, counts = self._point(row, position.min(self.length - 1)), position < self.length
        if self.store.mask is not None:
            counts &= self._result(point, self.store.mask)
        target = b.select(counts, self._result(point, self.store.index), _MASKED)
        key = target * _POSITIONS + position.cast("arith.index_cast", "i64")
        b.store(self.block, thread, key)
        barrier(b)
        (place,) = b.loop(0, THREADS, 1, lambda i, at: [b.select(b.load(self.block, i) < key, at + 1, at)], [start])
        barrier(b)
        b.branch(place < self.length, lambda: b.store(self.scratch, self.words.source + row * self.length + place, key))

    def _key(self, row: Register, place: Register) -> Register:
        return self.b.load(self.scratch, self.words.source + row.min(self.words.orders - 1) * self.length + place)

    def _target(self, row: Register, place: Register) -> Register:
        return self._key(row, place) // _POSITIONS

    def _element(self, row: Register, place: Register) -> Point:
        return self._point(row, self.b.index(self._key(row, place) % _POSITIONS))

    def _search(self, row: Register, low: Register, high: Register, key: Register) -> Register:
        """The first place from `low` to `high` whose key is not less than `key`."""
        b = self.b

        def halve(_: Register, low: Register, high: Register) -> Registers:
            middle = (low + high) // 2
            onward = (low < high) & (self._key(row, middle.min(self.length - 1)) < key)
            return [b.select(onward, middle + 1, low), b.select(onward, high, middle)]

        return b.loop(0, self.words.halvings, 1, halve, [low, high])[0]

    def _merge(self, row: Register, place: Register) -> None:
        """Keys are distinct, so each finds its own place among those of the other run."""
        run, key = self.words.run, self._key(row, place)
        pair = place - place % (run * 2)
        other = self.b.select(place - pair < run, pair + run, pair).min(self.length)
        passed = self._search(row, other, (other + run).min(self.length), key) - other
        self.b.store(self.scratch, self.words.target + row * self.length + pair + place % run + passed, key)

    def _keep_last(self, row: Register, place: Register) -> None:
        target, following = self._target(row, place), (place + 1).min(self.length - 1)
        is_last = following.eq(place) | (target < self._target(row, following))
        self.b.branch(is_last & (target < _MASKED), lambda: self._element(row, place).finish([self.store]))

    def _combine(self, row: Register, place: Register) -> None:
        """The thread at a run's start stores it. Before that, those at the starts of later chunks total their parts."""
        b, words, kind, memory = self.b, self.words, self.store.combine or "", self.frame.bindings[self.store.binding]
        op, storing = COMBINERS[kind][memory.element[0] == "i"], words.phase.eq(_Phase.STORE)
        target = self._target(row, place)
        is_first = place.eq(0) | (self._target(row, place - place.min(1)) < target)
        parts = words.orders * self.length * 2 + row * self.length.ceil_div(words.chunk)

        def add_element(i: Register, total: Register) -> Registers:
            return [combine(op, total, self._result(self._element(row, i), self.store.value))]

        def add_part(i: Register, total: Register) -> Registers:
            return [combine(op, total, from_word(b.load(self.scratch, parts + i), memory.element))]

        def total_run() -> None:
            at, own = self._result(self._element(row, place), self.store.index), place // words.chunk
            end = self._search(row, place, self.length, (target + 1) * _POSITIONS)
            first = b.select(storing, b.load(memory, at), b.const(_identity(kind, memory.element), memory.element))
            (total,) = b.loop(place, end.min((own + 1) * words.chunk), 1, add_element, [first])

            def store() -> None:
                b.store(memory, at, b.loop(own + 1, end.ceil_div(words.chunk), 1, add_part, [total])[0])

            b.branch(storing, store, lambda: b.store(self.scratch, parts + own, to_word(total)))

        is_due = b.select(storing, is_first, b.select(is_first, b.const(0, "i1"), 1))
        b.branch(is_due & (target < _MASKED), total_run)
