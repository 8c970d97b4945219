"""Fuses consecutive ops into one program.

A region is short: a matrix product or convolution and the ops after it, or a run of other ops. So the
layers of a model repeat the same regions, and each is planned once, for all offsets and numbers.
"""

import math
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..errors import CompileError
from ..graph import strides as st
from ..graph.expr import Expr
from ..graph.nodes import Buffer, walk
from ..ops.context import Meta
from . import trace
from .plan import Job, KernelPlan
from .program import Program
from .wrapper import Layout, Storage

_MAX_OPS = 64
# A kernel can bind only so many storages.
_MAX_INPUTS = 20
# A region of this many ops ends where unrelated work starts, as at an optimizer's next parameter.
_MIN_OPS_TO_SPLIT = 6
# A value of more nodes than this is stored rather than computed again for each element it is broadcast to.
_CHEAP_NODES = 8
_MAX_PROGRAMS = 2048


class _Step(NamedTuple):
    """One op. `places` has a slot and an offset for each operand; its results take the next free slots."""

    plan: KernelPlan
    places: tuple[tuple[int, int], ...]


class _Fused(NamedTuple):
    """A program, and the slots that it takes as its operands and as its results."""

    program: Program
    slots: list[int]


_programs: dict[tuple, _Fused] = {}


class Region:
    """The ops that wait to be fused. Offsets in an input storage count from its first use."""

    def __init__(self, job: Job) -> None:
        self._steps: list[tuple] = []
        self._slots: dict[Storage, int] = {}
        self._starts: list[int] = []
        self._inputs: list[int] = []
        self._written: dict[int, tuple[Layout, int]] = {}
        self._made: dict[int, tuple[Layout, int]] = {}
        self._numbers: list[Any] = []
        self._strict = job.strict
        self._append(job)

    def add(self, job: Job) -> bool:
        """Takes the op, unless it should start a region of its own."""
        plan, slots = job.plan, self._slots
        if plan.leads or job.strict != self._strict or len(self._steps) >= _MAX_OPS:
            return False
        last = self._steps[-1][0]
        related, unknown = False, 0
        for number, (operand, storage, offset) in enumerate(zip(plan.call.operands, job.storages, job.values)):
            slot = slots.get(storage)
            if slot is None:
                unknown += 1
                continue
            related = True
            # A storage that is updated in place is followed through one layout only.
            seen = self._written.get(slot) or (number in plan.targets and self._made.get(slot))
            if seen and seen != (operand.layout, offset):
                return False
        if len(self._inputs) + unknown > _MAX_INPUTS or plan.call.backend is not last.call.backend:
            return False
        if not related and len(self._steps) >= _MIN_OPS_TO_SPLIT and plan.shape != last.shape:
            return False
        self._append(job)
        return True

    def _append(self, job: Job) -> None:
        plan, slots, starts = job.plan, self._slots, self._starts
        count, places = len(plan.call.operands), []
        for storage, offset in zip(job.storages[:count], job.values):
            slot = slots.get(storage)
            if slot is None:
                slot = slots[storage] = len(starts)
                starts.append(offset)
                self._inputs.append(slot)
            places.append((slot, offset - starts[slot]))
        for number in plan.targets:
            self._written[places[number][0]] = plan.call.operands[number].layout, job.values[number]
        for storage, layout in zip(job.storages[count:], plan.layouts):
            self._made[len(starts)] = layout, 0
            slots[storage] = len(starts)
            starts.append(0)
        self._numbers += job.values[count:]
        self._steps.append((plan, tuple(places)))

    def close(self) -> list["Region"]:
        """Ends the region. Results that nothing refers to any more will never be stored."""
        inputs = [storage for storage, slot in self._slots.items() if slot not in self._made]
        references = [weakref.ref(storage) for storage in self._slots]
        self._slots.clear()
        self._storages: list[Any] = [reference() for reference in references]
        self._fused = _programs.get(self._key())
        del inputs
        return [self]

    def _key(self) -> tuple:
        return (*self._steps, *[storage is None for storage in self._storages])

    def _plan(self) -> _Fused:
        if self._fused is None:
            if len(_programs) >= _MAX_PROGRAMS:
                _programs.clear()
            live = [slot for slot in self._made if self._storages[slot] is not None]
            steps = [_Step(*step) for step in self._steps]
            self._fused = _programs[self._key()] = _Tracer(steps, self._inputs, live).fuse()
        return self._fused

    @property
    def outputs(self) -> list[Storage]:
        return [self._storages[slot] for slot in self._made if self._storages[slot] is not None]

    def ready(self) -> bool:
        try:
            return self._plan().program.ready()
        except Exception:  # `run` meets it again, where the queue can hand it to the user.
            return True

    def run(self) -> None:
        program, slots = self._plan()
        values = (*[self._starts[slot] for slot in self._inputs], *self._numbers)
        try:
            program.run([self._storages[slot] for slot in slots], values)
            return
        except CompileError:
            pass
        # Op by op, only the op that is to blame falls back, or is named in the error.
        for job in self._jobs():
            job.run()

    def _jobs(self) -> Iterator[Job]:
        storages, numbers, made = list(self._storages), iter(self._numbers), iter(self._made)
        for plan, places in self._steps:
            slots = [slot for slot, _ in places]
            for layout in plan.layouts:
                slots.append(next(made))
                storages[slots[-1]] = storages[slots[-1]] or Storage(layout.nbytes)
            offsets = [self._starts[slot] + delta for slot, delta in places]
            values = (*offsets, *(next(numbers) for _ in plan.call.number_kinds))
            yield Job(plan, [storages[slot] for slot in slots], values, self._strict)


class _Held(NamedTuple):
    """What a storage holds from element `offset` on: `value`, laid out with `strides`."""

    value: Expr
    strides: st.Shape
    offset: int
    meta: Meta


class _Tracer:
    """Traces a region's rules into one graph, passing each op the expressions of its operands."""

    def __init__(self, steps: list[_Step], inputs: list[int], live: list[int]) -> None:
        self._steps, self._inputs, self._live = steps, inputs, live
        self._buffers: dict[int, Buffer] = {}
        self._held: dict[int, _Held] = {}
        self._uses: dict[int, int] = {}
        for step in steps:
            for (slot, _), operand in zip(step.places, step.plan.call.operands):
                if slot in inputs and slot not in self._buffers:
                    self._buffers[slot] = Buffer(0, operand.layout.dtype, inputs.index(slot))
            for slot in {slot for slot, _ in step.places}:
                self._uses[slot] = self._uses.get(slot, 0) + 1

    def fuse(self) -> _Fused:
        first_number, free = len(self._inputs), (slot for slot in range(1 << 30) if slot not in self._inputs)
        for plan, places in self._steps:
            reads: dict[tuple, Expr] = {}
            for place, operand in zip(places, plan.call.operands):
                if (place, operand.layout) not in reads:
                    reads[place, operand.layout] = self._read(*place, operand.layout.meta, plan.shape)
            operands = [reads[place, operand.layout] for place, operand in zip(places, plan.call.operands)]
            values, _ = trace.apply_rule(plan.call, operands, first_number, plan.results)
            first_number += len(plan.call.number_kinds)
            targets = iter(plan.targets)
            for value, meta in zip(values, plan.results):
                if meta is not None:
                    self._hold(*(places[next(targets)] if plan.targets else (next(free), 0)), meta, value)
        results: list[Buffer] = []
        for slot in self._live:
            results.append(trace.store_fresh(self._held[slot].value, self._held[slot].meta, results))
        for slot, buffer in self._buffers.items():
            if slot in self._held:
                held = self._held[slot]
                trace.store(held.value, trace.load(buffer, held.meta, held.offset))
        name = " + ".join(dict.fromkeys(step.plan.call.signature.name for step in self._steps))
        operands = [self._buffers[slot] for slot in self._inputs]
        return _Fused(Program(self._steps[0].plan.call.backend, name, operands, results, []), self._inputs + self._live)

    def _hold(self, slot: int, offset: int, meta: Meta, value: Expr | None) -> None:
        if value is None:
            if slot in self._inputs or slot in self._held:
                return
            value = trace.load(Buffer(st.span(meta.shape, meta.strides), meta.dtype), meta)
        strides = meta.strides
        if value.shape != meta.shape and value.numel() == math.prod(meta.shape):
            view = (value.shape, st.dense(value.shape), 0)
            found = st.restride(meta.shape, st.dense(meta.shape), meta.strides, view)
            value, strides = (value.reshape(*meta.shape), strides) if found is None else (value, found[1])
        else:
            value = value.expand(meta.shape)
        self._held[slot] = _Held(value, strides, offset, meta)

    def _read(self, slot: int, offset: int, meta: Meta, consumer_shape: st.Shape) -> Expr:
        held = self._held.get(slot)
        if held is None:
            return trace.load(self._buffers[slot], meta, offset)
        value, same = held.value, (meta, offset) == (held.meta, held.offset)
        if 0 in meta.shape:
            return Expr.blank(meta.shape, meta.dtype)
        if not st.is_dense(held.meta.shape, held.meta.strides) or meta.dtype != value.dtype:
            if same:
                return value.reshape(*meta.shape)
            return trace.load(trace.store_fresh(value, held.meta, []), meta, offset)
        shared = slot in self._live or slot in self._inputs or self._uses[slot] > 1
        repeated = (
            math.prod(consumer_shape) > value.numel() and value.anchor is None and len(walk([value])) > _CHEAP_NODES
        )
        # A view is a copy of the value's graph, which would be computed beside the original.
        copied = shared and not (same and value.shape == meta.shape)
        if (value.args or value.anchor) and (repeated or copied):
            value = value.realize(held.strides)
        return value.as_strided(meta.shape, meta.strides, offset - held.offset, held.strides)
