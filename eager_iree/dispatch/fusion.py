"""Collects consecutive ops into regions, each of which runs as one program.

A region is short: a product or convolution with its padding and the ops after it, or a run of other ops. So the
layers of a model repeat the same regions, and each is planned once, for all offsets and numbers.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from .. import locks
from ..backends import recording
from ..backends.replaying import native_program
from ..core.device import RunFailure, Runner
from ..core.spec import Number
from ..core.storage import Layout, Storage
from ..lowering.regions import Member, lower_region
from ..native.interface import Core, NativeProgram
from ..runtime import observe
from .jobs import Job, Origin

if TYPE_CHECKING:
    from .plans import KernelPlan

_MAX_OPS = 64
# A kernel can bind only so many storages.
_MAX_INPUTS = 20
# A region of this many ops ends where unrelated work starts, as at an optimizer's next parameter.
_MIN_OPS_TO_SPLIT = 6
_MAX_PATHS = 8192


@dataclasses.dataclass
class Fused:
    """A region's program, and the region's slots that it takes as its operands and as its results."""

    runner: Runner
    slots: list[int]
    has_run: bool = False


class Path:
    """A sequence of ops that has been seen, as a node of a trie. Storages get slots as they appear.

    `following` has the longer path for each next op, or None where that op starts a new region. `replays` has what the
    native core needs to run the region, by which of its results are alive.
    """

    root: ClassVar[Path]
    count: ClassVar[int] = 0

    def __init__(self) -> None:
        self.plans: list[KernelPlan] = []
        self.members: list[Member] = []
        self.inputs: list[int] = []
        self.made: dict[int, tuple[Layout, int]] = {}
        self.written: dict[int, tuple[Layout, int]] = {}
        self.following: dict[tuple, Path | None] = {}
        self.replays: dict[tuple[bool, ...], tuple[NativeProgram, list[int]]] = {}
        self._programs: dict[tuple[bool, ...], Fused] = {}

    def extended(self, plan: KernelPlan, places: tuple[tuple[int, int], ...]) -> Path | None:
        """`places` has a slot and an offset for each of the plan's operands."""
        if (plan, places) not in self.following:
            Path.count += 1
            if Path.count > _MAX_PATHS:
                Path.root, Path.count = Path(), 0
            self.following[plan, places] = self._longer(plan, Member(plan.lowered, places))
        return self.following[plan, places]

    def _longer(self, plan: KernelPlan, member: Member) -> Path | None:
        known = len(self.inputs) + len(self.made)
        new = sorted({slot for slot, _ in member.places if slot >= known})
        if self.members and not self._admits(member, known, len(new)):
            return None
        path = Path()
        path.plans, path.members, path.inputs = [*self.plans, plan], [*self.members, member], self.inputs + new
        path.made = self.made | {known + len(new) + i: (layout, 0) for i, layout in enumerate(plan.layouts)}
        path.written = dict(self.written)
        for number in plan.lowered.outputs.targets:
            slot, offset = member.places[number]
            path.written[slot] = plan.call.operands[number].layout, offset
        return path

    def _admits(self, member: Member, known: int, new: int) -> bool:
        (lowered, places), last = member, self.members[-1].lowered
        continues = last.prologue and not lowered.prologue and any(slot in self.made for slot, _ in places)
        if (lowered.leads and not continues) or len(self.members) >= _MAX_OPS or len(self.inputs) + new > _MAX_INPUTS:
            return False
        for number, ((slot, offset), operand) in enumerate(zip(places, lowered.call.operands)):
            # A storage that is updated in place is followed through one layout only.
            seen = self.written.get(slot) or (number in lowered.outputs.targets and self.made.get(slot))
            if seen and seen != (operand.layout, offset):
                return False
        related = any(slot < known for slot, _ in places)
        splits = not related and len(self.members) >= _MIN_OPS_TO_SPLIT and lowered.outputs.shape != last.outputs.shape
        return lowered.call.device is last.call.device and not splits

    def fused(self, live: tuple[bool, ...]) -> Fused:
        """The program that stores those of the results that are `live`."""
        if live not in self._programs:
            with locks.core:
                wanted = [slot for slot, is_live in zip(self.made, live) if is_live]
                program, slots = lower_region(self.members, self.inputs, wanted)
                self._programs[live] = Fused(self.plans[0].call.device.load(program), slots)
                # Other sizes may give other regions, which a bundle then runs op by op.
                for plan in self.plans if recording.current() else ():
                    recording.note(plan.call.device, plan.lowered.program())
        return self._programs[live]


Path.root = Path()


class Region(NamedTuple):
    """Ops that run as one program. By slot, it has the `storages`, with None for a result that nothing refers to,
    and the offset at which each input was first used."""

    path: Path
    storages: list[Storage | None]
    starts: list[int]
    numbers: list[Number]
    origin: Origin

    @property
    def _live(self) -> tuple[bool, ...]:
        return tuple(self.storages[slot] is not None for slot in self.path.made)

    @property
    def fused(self) -> Fused:
        return self.path.fused(self._live)

    def arguments(self) -> tuple[list[Storage], tuple[Number, ...]]:
        """The storages and the values of its program."""
        storages = [storage for slot in self.fused.slots if (storage := self.storages[slot]) is not None]
        return storages, (*[self.starts[slot] for slot in self.path.inputs], *self.numbers)

    @property
    def outputs(self) -> list[Storage]:
        return [storage for slot in self.path.made if (storage := self.storages[slot]) is not None]

    def ready(self) -> bool:
        try:
            return self.fused.runner.ready()
        except Exception:  # `run` meets it again, where the queue can hand it to the user.
            return True

    def wait(self) -> None:
        self.fused.runner.wait()

    def run(self) -> list[Job] | None:
        return observe.watched(self.origin.thread, self, self._run) if observe.watchers else self._run()

    def _run(self) -> list[Job] | None:
        fused = self.fused
        try:
            fused.runner.run(*self.arguments())
            fused.has_run = True
            if (program := native_program(fused.runner)) is not None:
                self.path.replays[self._live] = program, fused.slots
            return None
        except RunFailure as failure:
            if failure.wrote:
                raise failure.cause from None
        # Op by op, only the op that is to blame falls back, or is named in the error.
        return list(self.jobs())

    def jobs(self) -> Iterator[Job]:
        numbers, made = iter(self.numbers), iter(self.path.made)
        storages = [held or Storage(self.path.made[slot][0].nbytes) for slot, held in enumerate(self.storages)]
        for plan, (_, places) in zip(self.path.plans, self.path.members):
            slots = [slot for slot, _ in places] + [next(made) for _ in plan.layouts]
            offsets = [self.starts[slot] + delta for slot, delta in places]
            values = (*offsets, *(next(numbers) for _ in plan.call.number_kinds))
            yield Job(plan, [storages[slot] for slot in slots], values, self.origin)


class OpenRegion:
    """The ops that wait to be fused. It is true if there are any."""

    def __init__(self) -> None:
        self._path: Path | None = None
        self._origin: Origin
        self._slots: dict[Storage, int] = {}
        self._starts: list[int] = []
        self._numbers: list[Number] = []

    def __bool__(self) -> bool:
        return self._path is not None

    def add(self, job: Job) -> bool:
        """Takes the op, unless it should start a region of its own."""
        plan, storages, values, origin = job
        if self._path is not None and origin != self._origin:
            return False
        count, slots, starts = len(plan.call.operands), dict(self._slots), list(self._starts)
        for storage, offset in zip(storages, values[:count]):
            if slots.setdefault(storage, len(starts)) == len(starts):
                starts.append(int(offset))
        places = tuple((slots[x], int(offset) - starts[slots[x]]) for x, offset in zip(storages, values[:count]))
        path = (self._path or Path.root).extended(plan, places)
        if path is None:
            return False
        for storage in storages[count:]:
            slots[storage] = len(starts)
            starts.append(0)
        self._path, self._slots, self._starts, self._origin = path, slots, starts, origin
        self._numbers += values[count:]
        return True

    def close(self, into: Callable[[Region], None]) -> Region | None:
        """Hands the region on, and is then empty. Results that nothing refers to any more will never be stored."""
        assert self._path is not None
        storages: list[Storage | None] = list(self._slots)
        self._slots.clear()
        for slot in self._path.made:
            reference = weakref.ref(storages[slot])
            storages[slot] = None
            storages[slot] = reference()
        region = Region(self._path, storages, self._starts, self._numbers, self._origin)
        into(region)
        self._path, self._starts, self._numbers = None, [], []
        return region


class NativeOpenRegion:
    """`OpenRegion` in the native core, which adds ops to it and runs it by itself too."""

    def __init__(self, core: Core) -> None:
        self._core = core

    def __bool__(self) -> bool:
        return self._core.region_is_open()

    def add(self, job: Job) -> bool:
        return self._core.add_to_region(job.plan, len(job.plan.call.operands), job.storages, job.values, job.origin)

    def close(self, into: Callable[[Region], None]) -> Region | None:
        """Gives nothing if the core has run it."""
        if self._core.run_region():
            return None
        path, storages, starts, numbers, origin = self._core.hand_over_region()
        try:
            region = Region(path, storages, starts, numbers, Origin(*origin))
            into(region)
        finally:
            self._core.region_handed_over()
        return region
