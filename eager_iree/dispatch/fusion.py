"""Collects consecutive ops into regions, each of which runs as one program.

A region is short: a matrix product or convolution and the ops after it, or a run of other ops. So the
layers of a model repeat the same regions, and each is planned once, for all offsets and numbers.
"""

import weakref
from collections.abc import Iterator
from typing import Any, ClassVar

import torch

from ..counters import counters
from ..errors import CompileError
from ..lowering.regions import Fused, Step, trace_region
from .jobs import Job, KernelPlan
from .wrapper import Layout, Storage

_MAX_OPS = 64
# A kernel can bind only so many storages.
_MAX_INPUTS = 20
# A region of this many ops ends where unrelated work starts, as at an optimizer's next parameter.
_MIN_OPS_TO_SPLIT = 6
_MAX_PATHS = 8192


class _Path:
    """A sequence of ops that has been seen, as a node of a trie. Storages are numbered as they appear.

    `following` has the longer path for each next op, or None where that op starts a new region.
    """

    root: ClassVar["_Path"]
    count: ClassVar[int] = 0

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.inputs: list[int] = []
        self.made: dict[int, tuple[Layout, int]] = {}
        self.written: dict[int, tuple[Layout, int]] = {}
        self.following: dict[tuple, _Path | None] = {}
        self.programs: dict[tuple[bool, ...], Fused] = {}

    def extend(self, key: tuple) -> "_Path | None":
        """`key` is a plan, then a slot and an offset for each of its operands."""
        _Path.count += 1
        if _Path.count > _MAX_PATHS:
            _Path.root, _Path.count = _Path(), 0
        step = Step(key[0], tuple(zip(key[1::2], key[2::2])))
        known = len(self.inputs) + len(self.made)
        new = sorted({slot for slot, _ in step.places if slot >= known})
        path = None
        if not self.steps or self._admits(step, known, len(new)):
            path = _Path()
            path.steps, path.inputs = [*self.steps, step], self.inputs + new
            path.made = self.made | {known + len(new) + i: (layout, 0) for i, layout in enumerate(step.plan.layouts)}
            path.written = dict(self.written)
            for number in step.plan.targets:
                slot, offset = step.places[number]
                path.written[slot] = step.plan.call.operands[number].layout, offset
        self.following[key] = path
        return path

    def _admits(self, step: Step, known: int, new: int) -> bool:
        plan: KernelPlan = step.plan
        last = self.steps[-1].plan
        if len(self.steps) >= _MAX_OPS or len(self.inputs) + new > _MAX_INPUTS:
            return False
        for number, ((slot, offset), operand) in enumerate(zip(step.places, plan.call.operands)):
            # A storage that is updated in place is followed through one layout only.
            seen = self.written.get(slot) or (number in plan.targets and self.made.get(slot))
            if seen and seen != (operand.layout, offset):
                return False
        related = any(slot < known for slot, _ in step.places)
        splits = not related and len(self.steps) >= _MIN_OPS_TO_SPLIT and plan.shape != last.shape
        return plan.call.backend is last.call.backend and not splits


_Path.root = _Path()


class Region:
    """The ops that wait to be fused. Offsets in an input storage count from its first use."""

    __slots__ = ("_live", "_numbers", "_path", "_slots", "_starts", "_storages", "_strict")

    def __init__(self, job: Job) -> None:
        self._path = _Path.root
        self._slots: dict[Storage, int] = {}
        self._starts: list[int] = []
        self._numbers: list[Any] = []
        self._strict = job.strict
        self.add(job)

    def add(self, job: Job) -> bool:
        """Takes the op, unless it should start a region of its own."""
        plan, storages, values, strict = job
        slots, starts, count = self._slots, self._starts, plan.operand_count
        known = free = len(starts)
        if (plan.leads and known) or strict != self._strict:
            return False
        parts: list[Any] = [plan]
        for i in range(count):
            slot = slots.setdefault(storages[i], free)
            if slot == free:
                starts.append(values[i])
                free += 1
            parts += slot, values[i] - starts[slot]
        key = tuple(parts)
        try:
            path = self._path.following[key]
        except KeyError:
            path = self._path.extend(key)
        if path is None:
            while len(starts) > known:
                starts.pop()
                slots.popitem()
            return False
        self._path = path
        for storage in storages[count:]:
            slots[storage] = len(starts)
            starts.append(0)
        self._numbers += values[count:]
        return True

    def close(self) -> None:
        """Ends the region. Results that nothing refers to any more will never be stored."""
        storages: list[Any] = list(self._slots)
        self._slots.clear()
        live = []
        for slot in self._path.made:
            reference = weakref.ref(storages[slot])
            storages[slot] = None
            storages[slot] = reference()
            live.append(storages[slot] is not None)
        self._storages, self._live = storages, tuple(live)

    def _plan(self) -> Fused:
        path = self._path
        fused = path.programs.get(self._live)
        if fused is None:
            live = [slot for slot, wanted in zip(path.made, self._live) if wanted]
            fused = path.programs[self._live] = trace_region(path.steps, path.inputs, live)
        return fused

    @property
    def outputs(self) -> list[Storage]:
        return [self._storages[slot] for slot, wanted in zip(self._path.made, self._live) if wanted]

    def ready(self) -> bool:
        try:
            return self._plan().program.ready()
        except Exception:  # `run` meets it again, where the queue can hand it to the user.
            return True

    def run(self) -> list[Job] | None:
        program, slots = self._plan()
        starts, storages, launches = self._starts, self._storages, counters.launches
        try:
            program.run([storages[slot] for slot in slots], (*[starts[i] for i in self._path.inputs], *self._numbers))
            return None
        except (CompileError, torch.OutOfMemoryError):
            if counters.launches - launches > program.first_in_place:
                raise  # Its writes may have begun.
        # Op by op, only the op that is to blame falls back, or is named in the error.
        return list(self._jobs())

    def _jobs(self) -> Iterator[Job]:
        storages, numbers, made = list(self._storages), iter(self._numbers), iter(self._path.made)
        for plan, places in self._path.steps:
            slots = [slot for slot, _ in places]
            for layout in plan.layouts:
                slots.append(next(made))
                storages[slots[-1]] = storages[slots[-1]] or Storage(layout.nbytes)
            offsets = [self._starts[slot] + delta for slot, delta in places]
            values = (*offsets, *(next(numbers) for _ in plan.call.number_kinds))
            yield Job(plan, [storages[slot] for slot in slots], values, self._strict)
