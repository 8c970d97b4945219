"""Turns a traced graph into a program."""

from collections.abc import Iterator, Sequence

from ..core import dtypes
from ..core.program import Allocate, Check, Launch, Program, Release, Step
from ..core.spec import MAX_STORAGES
from ..graph.expr import Expr
from ..graph.lower import SizedSpec, lower
from ..graph.nodes import Buffer
from ..graph.routines import lower_routine
from ..graph.schedule import schedule

# Each holds where a value is bad, and gives the reason.
Checks = list[tuple[Expr, str]]


def _kernels(targets: Sequence[Buffer], done: set[Buffer], max_storages: int) -> Iterator[SizedSpec]:
    for cluster in schedule(targets, done, max_storages):
        value = cluster.writes[0].value
        if value.op != "routine":
            yield lower(cluster)
        elif value.attr.name:
            yield lower_routine(value.attr)


def assemble(
    name: str, operands: Sequence[Buffer], results: Sequence[Buffer], checks: Checks, max_storages: int = MAX_STORAGES
) -> Program:
    """The checks come first, then what fills the results and writes the operands."""
    done: set[Buffer] = set()
    kernels: list[SizedSpec] = []
    flags: dict[int, tuple[Buffer, str]] = {}
    for bad, reason in checks:
        flag = bad.copy().attr.buffer
        kernels += _kernels([flag], done, max_storages)
        flags[len(kernels) - 1] = flag, reason
    kernels += _kernels([*results, *(buffer for buffer in operands if buffer.writes)], done, max_storages)
    slots = {buffer.memory: slot for slot, buffer in enumerate([*operands, *results])}
    first_temporary = len(slots)
    last_use = {buffer: number for number, kernel in enumerate(kernels) for buffer in kernel.buffers}
    steps: list[Step] = [Allocate(slots[x.memory], x.numel, dtypes.stored(x.dtype)) for x in results]
    # From the first write of an operand on, memory must not run out: these steps follow every allocation.
    writing: list[Step] = []
    for number, (spec, buffers, scalars, patches) in enumerate(kernels):
        for buffer in buffers:
            if buffer not in slots:
                slots[buffer] = len(slots)
                steps.append(Allocate(slots[buffer], buffer.numel, dtypes.stored(buffer.dtype)))
        launch = Launch(spec, tuple(slots[buffer] for buffer in buffers), tuple(scalars), tuple(patches))
        into = writing if writing or min(launch.written) < len(operands) else steps
        into.append(launch)
        if number in flags:
            into.append(Check(slots[flags[number][0]], flags[number][1]))
        spent = (slots[buffer] for buffer in dict.fromkeys(buffers) if last_use[buffer] == number)
        into += [Release(slot) for slot in spent if slot >= first_temporary]
    return Program(name, (*steps, *writing), len(operands), len(results))
