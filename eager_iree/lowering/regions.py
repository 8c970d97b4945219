"""Traces the ops of a fused region into one graph."""

import collections
import itertools
import math
import operator
from typing import NamedTuple

import torch

from ..core import strides as st
from ..core.program import Program
from ..core.storage import Meta
from ..graph.expr import Expr
from ..graph.nodes import ANCHORS, READERS, Buffer, Value, as_stored, walk
from . import rules
from .assembly import assemble
from .lowered import Lowered

# A value of more nodes than this is stored rather than computed again for each view of it, or for each element
# that it is broadcast to.
_CHEAP_NODES = 8
# The most nodes that an op's operands may bring into its kernel. So the time to plan an op, and to
# compile it, does not grow with the ops before it.
_MAX_NODES = 512
# Of a kernel's storages, those that are kept for its results.
_RESULTS = 2


class Member(NamedTuple):
    """One op of a region. `places` has a slot and an offset for each operand; its results take the next free slots."""

    lowered: Lowered
    places: tuple[tuple[int, int], ...]


class Fused(NamedTuple):
    """A program, and the slots that it takes as its operands and as its results."""

    program: Program
    slots: list[int]


def lower_region(members: list[Member], inputs: list[int], live: list[int]) -> Fused:
    """`inputs` are the slots that exist beforehand, and `live` the results that must be stored."""
    return _Tracer(members, inputs, live).fuse()


class _Held(NamedTuple):
    """What a storage holds from element `offset` on: `value`, laid out with `strides`. These and `meta` are in reals,
    and `tensor` has the last two as the op gave them."""

    value: Expr
    strides: st.Shape
    offset: int
    meta: Meta
    tensor: tuple[Meta, int]


class _Tracer:
    """Traces a region's rules into one graph, passing each op the expressions of its operands."""

    def __init__(self, members: list[Member], inputs: list[int], live: list[int]) -> None:
        self._members, self._inputs, self._live = members, inputs, live
        self._numbers = {slot: number for number, slot in enumerate(inputs)}
        self._kept = {*inputs, *live}
        self._buffers: dict[int, Buffer] = {}
        self._held: dict[int, _Held] = {}
        self._uses: dict[int, int] = {}
        self._reduces_later = False
        self._max_storages = members[0].lowered.call.device.capabilities.max_storages
        for member in members:
            for (slot, _), operand in zip(member.places, member.lowered.call.operands):
                if slot in self._numbers and slot not in self._buffers:
                    self._buffers[slot] = Buffer(0, operand.layout.dtype, self._numbers[slot])
            for slot in {slot for slot, _ in member.places}:
                self._uses[slot] = self._uses.get(slot, 0) + 1

    def fuse(self) -> Fused:
        first_number, free = len(self._inputs), (slot for slot in itertools.count() if slot not in self._numbers)
        last_other = max((i for i, member in enumerate(self._members) if not _is_pointwise(member.lowered)), default=-1)
        for number, (lowered, places) in enumerate(self._members):
            self._reduces_later = number <= last_other
            operands = self._operands(lowered, places)
            values, _ = rules.apply_rule(lowered.call, operands, first_number, lowered.outputs.results)
            first_number += len(lowered.call.number_kinds)
            targets = iter(lowered.outputs.targets)
            for value, meta in zip(values, lowered.outputs.results):
                if meta is not None:
                    self._hold(*(places[next(targets)] if lowered.outputs.targets else (next(free), 0)), meta, value)
        results: list[Buffer] = []
        for slot in self._live:
            results.append(rules.store_fresh(self._held[slot].value, self._held[slot].tensor[0], results))
        for slot, buffer in self._buffers.items():
            if slot in self._held:
                held = self._held[slot]
                rules.store(held.value, rules.load(buffer, *held.tensor))
        name = " + ".join(dict.fromkeys(member.lowered.call.signature.name for member in self._members))
        buffers = [self._buffers[slot] for slot in self._inputs]
        return Fused(assemble(name, buffers, results, [], self._max_storages), self._inputs + self._live)

    def _operands(self, lowered: Lowered, places: tuple[tuple[int, int], ...]) -> list[Expr]:
        """An elementwise op runs in the shape of a pending operand, if that splits its dimensions further."""
        keys = [(place, operand.layout.meta) for place, operand in zip(places, lowered.call.operands)]
        finer = self._finer_shape(lowered, keys)
        self._bound(collections.Counter(slot for (slot, _), _ in dict.fromkeys(keys)))
        reads: dict[tuple, Expr] = {}
        for place, meta in keys:
            if (place, meta) not in reads:
                seen = meta
                if finer is not None and meta.shape:
                    strides = st.pad(st.significant(meta.shape, meta.strides), len(lowered.outputs.shape))
                    seen = Meta(finer, st.reshaped(lowered.outputs.shape, strides, finer) or (), meta.dtype)
                reads[place, meta] = self._read(*place, seen, lowered.outputs.shape)
        return [reads[key] for key in keys]

    def _bound(self, views: dict[int, int]) -> None:
        """Stores the pending operands that would make an op's kernel too large, given how many views it takes of each.

        Each view copies a value's graph, so without this a loop such as `x = x + x.T` doubles it at every step.
        """
        pending: list[tuple[list[Value], _Held]] = []
        for slot, count in views.items():
            held = self._held.get(slot)
            if held is not None and held.value.op != "load" and held.value.stored is None:
                nodes = walk([held.value], as_stored)
                if count > 1 and (len(nodes) > _CHEAP_NODES or held.value.anchor is not None):
                    _store(held)
                else:
                    pending.append((nodes, held))
        pending.sort(key=lambda operand: len(operand[0]))
        while pending:
            joint = {node for nodes, _ in pending for node in nodes}
            storages = {source for node in joint if node.op in READERS for source in node.sources}
            # A reduction becomes a storage too, if the scheduler finds that several kernels need it.
            reductions = sum(node.op in ANCHORS for node in joint)
            if len(joint) <= _MAX_NODES and len(storages) + reductions <= self._max_storages - _RESULTS:
                break
            _store(pending.pop()[1])

    def _finer_shape(self, lowered: Lowered, keys: list[tuple[tuple[int, int], Meta]]) -> st.Shape | None:
        if not _is_pointwise(lowered) or len(lowered.outputs.results) != 1 or 0 in lowered.outputs.shape:
            return None
        if any(meta and meta.dtype.is_complex for meta in (*lowered.outputs.results, *(meta for _, meta in keys))):
            return None
        for (slot, offset), meta in keys:
            held = self._held.get(slot)
            if held is not None and (held.meta, held.offset) == (meta, offset) and meta.shape == lowered.outputs.shape:
                shape = held.value.shape
                splits = set(_boundaries(lowered.outputs.shape)) <= set(_boundaries(shape))
                if shape and shape != lowered.outputs.shape and splits and held.value.op != "load":
                    return shape
        return None

    def _hold(self, slot: int, offset: int, meta: Meta, value: Expr | None) -> None:
        if value is None:
            if slot in self._numbers or slot in self._held:
                return
            value = rules.load(rules.blank_storage(meta), meta)
        tensor, (meta, offset) = (meta, offset), rules.as_reals(meta, offset)
        strides = meta.strides
        if value.shape != meta.shape and value.numel() == math.prod(meta.shape):
            found = st.reshaped(meta.shape, meta.strides, value.shape)
            value, strides = (value.reshape(*meta.shape), strides) if found is None else (value, found)
        else:
            value = value.expand(meta.shape)
        self._held[slot] = _Held(value, strides, offset, meta, tensor)

    def _read(self, slot: int, offset: int, meta: Meta, consumer_shape: st.Shape) -> Expr:
        held = self._held.get(slot)
        if held is None:
            return rules.load(self._buffers[slot], meta, offset)
        value, (meta, offset) = held.value, rules.as_reals(meta, offset)
        same = offset == held.offset and meta in (held.meta, Meta(value.shape, held.strides, value.dtype))
        if 0 in meta.shape:
            return Expr.blank(meta.shape, meta.dtype)
        if not st.is_dense(held.meta.shape, held.meta.strides) or meta.dtype != value.dtype:
            if same:
                return value.reshape(*meta.shape)
            return rules.load(rules.store_fresh(value, held.meta, []), meta, offset)
        shared = slot in self._kept or self._uses[slot] > 1
        broadcast = math.prod(consumer_shape) > value.numel() and value.anchor is None
        repeated = broadcast and len(walk([value], as_stored)) > _CHEAP_NODES
        # A view is a copy of the value's graph, which would be computed beside the original.
        copied = shared and not (same and value.shape == meta.shape)
        # A product cannot share a kernel with a reduction, and would be needed both before and after it.
        needed_twice = shared and self._reduces_later and value.anchor is not None and value.anchor.kind == "matmul"
        if (value.args or value.anchor) and (repeated or copied or needed_twice):
            value = value.realize(held.strides)
        return value.as_strided(meta.shape, meta.strides, offset - held.offset, held.strides)


def _store(held: _Held) -> None:
    """Later ops read the value from memory, laid out as its storage is if that has no gaps."""
    held.value.realize(held.strides if st.is_dense(held.value.shape, held.strides) else None)


def _is_pointwise(lowered: Lowered) -> bool:
    return torch.Tag.pointwise in lowered.call.signature.op.tags


def _boundaries(shape: st.Shape) -> list[int]:
    return list(itertools.accumulate(shape, operator.mul, initial=1))
