"""Joins programs that run one after another into one."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..core.program import Allocate, Launch, Patch, Program, Release, Step
from ..core.spec import Number
from ..core.storage import Storage, View


class NotOneProgram(Exception):
    """What a composite does in this call cannot be repeated as one program."""


class Part(NamedTuple):
    """One run of a program."""

    program: Program
    storages: Sequence[Storage]
    values: Sequence[Number]


def join(name: str, parts: Iterable[Part], operands: Sequence[View], results: Sequence[Storage]) -> Program:
    """A program that makes `results` of `operands` as the parts do, for any offsets of the operands.

    The parts' numbers become constants. Raises `NotOneProgram` if they have guards, write an operand or read any
    storage from elsewhere.
    """
    slots: dict[object, int] = {view.storage: slot for slot, view in reversed(list(enumerate(operands)))}
    if len(set(results) - slots.keys()) < len(results):
        raise NotOneProgram
    result_slots = {storage: slot for slot, storage in enumerate(results, len(operands))}
    first_temporary = free = len(operands) + len(results)
    steps: list[Allocate | Launch] = []
    for number, (program, storages, values) in enumerate(parts):
        names: list[object] = [*storages, *((number, slot) for slot in range(len(storages), program.slots))]
        for step in program.steps:
            if type(step) is Allocate:
                slots[names[step.slot]] = slot = result_slots.get(names[step.slot], free)  # type: ignore[call-overload]
                free += slot == free
                steps.append(step._replace(slot=slot))
            elif type(step) is Launch and all(names[slot] in slots for slot in step.slots):
                steps.append(_moved(step, [slots.get(name, -1) for name in names], values, operands))
            elif type(step) is not Release:
                raise NotOneProgram
    joined = Program(name, tuple(_with_releases(steps, first_temporary)), len(operands), len(results))
    if joined.written or not all(storage in slots for storage in results):
        raise NotOneProgram
    return joined


def _moved(launch: Launch, slots: Sequence[int], values: Sequence[Number], operands: Sequence[View]) -> Launch:
    scalars, patches = launch.completed(values), []
    for position, value, dtype in launch.patches:
        if dtype is None and (operand := slots[value]) < len(operands):
            scalars[position] -= operands[operand].offset
            patches.append(Patch(position, operand))
    return Launch(launch.source, tuple(slots[slot] for slot in launch.slots), tuple(scalars), tuple(patches))


def _with_releases(steps: Sequence[Allocate | Launch], first_temporary: int) -> Iterable[Step]:
    used = [step.slots if isinstance(step, Launch) else (step.slot,) for step in steps]
    last_use = {slot: number for number, slots in enumerate(used) for slot in slots}
    for number, step in enumerate(steps):
        yield step
        yield from (Release(s) for s in dict.fromkeys(used[number]) if s >= first_temporary and last_use[s] == number)
