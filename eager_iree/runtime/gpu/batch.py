"""The commands of one submission, sorted into waves. Those of a wave are independent, and a barrier ends each.

A command joins the first wave that follows all those it depends on, so unrelated chains of launches share barriers.
"""

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import iree.runtime as rt

from ..memory import Block

Function = tuple[rt.VmContext, rt.VmFunction]

NUMBERS_BYTES = 256 << 10
FLAG_BYTES = 4
# The most that any Vulkan device asks of a binding's start.
_ALIGNMENT = 256


class Dispatch(NamedTuple):
    """A kernel's function, with its scalars packed as `words`. It writes the storages at the positions `written`,
    takes a guard's flag at byte `guard_at` of the words, and has a binding for `scratch_bytes` unless that is None."""

    record: Function
    words: bytes
    groups: int
    written: Sequence[int]
    guard_at: int
    scratch_bytes: int | None


class Copy(NamedTuple):
    source: Block
    start: int
    target: Block
    at: int
    length: int


class Recorded(NamedTuple):
    """The call that records a dispatch."""

    function: Function
    blocks: Sequence[Block]
    numbers: Sequence[int]


class Batch:
    """The scalars of all its dispatches gather in `numbers`, and go up to the block `on_device` in one copy."""

    def __init__(self, on_device: Block) -> None:
        self.numbers = bytearray()
        self.staging: list[Block] = []
        self.reports: list[str] = []
        self._on_device, self._count = on_device, 0
        self._waves: list[list[Copy | Recorded]] = [[]]
        self._flags: list[tuple[int, Block]] = []
        # The last wave to read, and to write, each block. The numbers arrive in the first.
        self._read: dict[Hashable, int] = {}
        self._written: dict[Hashable, int] = {on_device: 0}

    def __len__(self) -> int:
        return self._count

    def _place(self, read: Iterable[Hashable], written: Sequence[Hashable]) -> int:
        touched = [*read, *written]
        wave = 1 + max([self._written.get(x, -1) for x in touched] + [self._read.get(x, -1) for x in written])
        for x in touched:
            self._read[x] = max(self._read.get(x, 0), wave)
        self._written.update(dict.fromkeys(written, wave))
        if wave == len(self._waves):
            self._waves.append([])
        self._count += 1
        return wave

    def copy(self, copy: Copy) -> None:
        self._waves[self._place([copy.source], [copy.target])].append(copy)

    def dispatch(self, dispatch: Dispatch, blocks: Sequence[Block], scratch: Block | None, guard: Block | None) -> None:
        start, length, on_device = len(self.numbers), len(dispatch.words), self._on_device
        self.numbers += dispatch.words + bytes(-length % _ALIGNMENT)
        # `start` stands for this dispatch's own part of the numbers.
        if guard is not None:
            copy = Copy(guard, 0, on_device, start + dispatch.guard_at, FLAG_BYTES)
            self._waves[self._place([guard, on_device], [start])].append(copy)
        bound, ranges, written = [*blocks, on_device], [start, length], [blocks[i] for i in dispatch.written]
        if scratch is not None and dispatch.scratch_bytes:
            bound, ranges, written = [*bound, scratch], [*ranges, 0, dispatch.scratch_bytes], [*written, scratch]
        elif dispatch.scratch_bytes is not None:  # It is never touched, but something must be bound.
            bound, ranges = [*bound, on_device], ranges * 2
        command = Recorded(dispatch.record, bound, [*ranges, dispatch.groups])
        self._waves[self._place([*bound, start], written)].append(command)

    def report_if(self, flag: Block, report: str) -> None:
        self._flags.append((self._place([flag], []), flag))
        self.reports.append(report)

    def waves(self, host: Block) -> list[list[Copy | Recorded]]:
        """`host` holds the numbers, and will receive the reports' flags after them."""
        waves, size = [list(wave) for wave in self._waves], len(self.numbers)
        if size:
            waves[0].append(Copy(host, 0, self._on_device, 0, size))
        for number, (wave, flag) in enumerate(self._flags):
            waves[wave].append(Copy(flag, 0, host, size + number * FLAG_BYTES, FLAG_BYTES))
        return waves
