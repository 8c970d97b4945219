"""The launches that compute a traced call, ready to be run many times."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..backends.base import ImportedModule, TorchMLIREagerBackend
from ..config import log
from ..core import dtypes
from ..core.spec import Spec
from ..counters import counters
from . import observe
from ..dispatch.transfer import data_of, is_set
from ..dispatch.wrapper import Storage
from ..errors import CompileError
from ..graph.lower import Launch, lower
from ..graph.nodes import Buffer
from ..graph.schedule import schedule
from ..lowering.rules import Checks

_MAX_BINDINGS = 64
_compiling = threading.RLock()


class CheckFailed(Exception):
    """A guard found a bad value, and nothing has been written. The message is the guard's reason."""


class _Step(NamedTuple):
    """A launch on the storages `slots`, with the temporaries that it needs first and needs last."""

    slots: list[int]
    allocate: list[tuple[int, Callable[[], Any]]]
    release: list[int]
    written: list[int]
    check: tuple[int, str] | None


def kernel_for(backend: TorchMLIREagerBackend, spec: Spec, name: str) -> Callable[..., Any]:
    """Calls the backend's `compile` once per distinct kernel."""
    with _compiling:
        kernels = vars(backend).setdefault("_kernels", {})
        if spec not in kernels:
            module = ImportedModule(spec, name)
            kernels[spec] = backend.compile(module)
            counters.disk_hits += module.from_disk
            counters.compiles += not module.from_disk
            if not module.from_disk:
                log.info("compiling for %s, as no cached kernel is:\n%s", name, spec)
        return kernels[spec]


def _launcher(kernel: Any, scalars: list[Any]) -> Callable[[list[Any]], Any]:
    if hasattr(kernel, "bind"):
        return kernel.bind(scalars)

    def launch(arrays: list[Any]) -> Sequence[Any]:
        results = kernel(*(data_of(Storage(0, array)) for array in arrays), *scalars)
        return results if isinstance(results, list | tuple) else [results]

    return launch


class Program:
    """Its storages are the operands', then the results'. Its run-time values are each operand's offset,
    then the call's numbers. Launches before `first_in_place` leave the operands as they are."""

    def __init__(
        self,
        backend: TorchMLIREagerBackend,
        name: str,
        operands: Sequence[Buffer],
        results: Sequence[Buffer],
        checks: Checks,
    ) -> None:
        self.backend, self.name = backend, name
        done: set[Buffer] = set()
        launches: list[Launch] = []
        flags: dict[int, tuple[Buffer, str]] = {}
        for bad, reason in checks:
            flag = bad.copy().attr.buffer
            launches += map(lower, schedule([flag], done))
            flags[len(launches) - 1] = flag, reason
        launches += map(lower, schedule([*results, *(buffer for buffer in operands if buffer.writes)], done))
        slots = {buffer: i for i, buffer in enumerate([*operands, *results])}
        first_temporary = len(slots)
        last_use = {buffer: number for number, launch in enumerate(launches) for buffer in launch.buffers}
        self._steps = []
        for number, launch in enumerate(launches):
            new = [buffer for buffer in dict.fromkeys(launch.buffers) if buffer not in slots]
            slots.update({buffer: len(slots) + i for i, buffer in enumerate(new)})
            used = [slots[buffer] for buffer in launch.buffers]
            spent = {slots[b] for b in launch.buffers if last_use[b] == number and slots[b] >= first_temporary}
            check = (slots[flags[number][0]], flags[number][1]) if number in flags else None
            allocate = [(slots[buffer], backend._allocator(buffer.numel, buffer.dtype)) for buffer in new]
            self._steps.append(_Step(used, allocate, list(spent), [used[i] for i in launch.spec.written], check))
        in_place = (i for i, step in enumerate(self._steps) if min(step.written) < len(operands))
        self.first_in_place = next(in_place, len(self._steps))
        # Memory must not run out once an operand has begun to change.
        for step in self._steps[self.first_in_place + 1 :]:
            self._steps[self.first_in_place].allocate.extend(step.allocate)
            step.allocate.clear()
        self._launches = [launch._replace(buffers=[]) for launch in launches]
        self._results = [(slots[b], backend._allocator(b.numel, b.dtype)) for b in results]
        self._temporaries = range(len(slots) - first_temporary)
        self._kernels: list[Any] | None = None
        self._bound: dict[tuple, list[tuple[Callable, _Step]]] = {}
        self.has_run = False

    def request(self) -> list[Any]:
        """Starts the compiles that are needed, and gives the kernels."""
        if self._kernels is None:
            self._kernels = [kernel_for(self.backend, launch.spec, self.name) for launch in self._launches]
        return self._kernels

    def ready(self) -> bool:
        """Whether it would run without waiting for a compiler."""
        try:
            return self.has_run or all(kernel.ready() for kernel in self.request() if hasattr(kernel, "ready"))
        except CompileError:  # Running meets it again, and recovers.
            return True

    def _bind(self, values: tuple) -> list[tuple[Callable, _Step]]:
        bound = []
        for kernel, launch, step in zip(self.request(), self._launches, self._steps):
            scalars = list(launch.scalars)
            for position, slot in launch.offsets:
                scalars[position] += values[slot]
            for position, slot, dtype in launch.arguments:
                scalars[position] = dtypes.convert(values[slot], dtype)
            bound.append((_launcher(kernel, scalars), step))
        if len(self._bound) >= _MAX_BINDINGS:
            self._bound = {}
        self._bound[values] = bound
        self.has_run = True
        return bound

    def run(self, storages: list[Storage], values: tuple) -> None:
        bound = self._bound.get(values) or self._bind(values)
        if observe.is_on():
            bound = [(observe.observed(self.name, launch), step) for launch, step in bound]
        for slot, allocate in self._results:
            storages[slot].data = allocate()
        if self._temporaries:
            storages = storages + [Storage(0) for _ in self._temporaries]
        for launch, (slots, allocations, release, written, check) in bound:
            for slot, allocate in allocations:
                storages[slot].data = allocate()
            results = launch([storages[slot].data for slot in slots])
            counters.launches += 1
            if results is not None:
                for slot, array in zip(written, results, strict=True):
                    storages[slot].data = array
            if check is not None and is_set(self.backend, storages[check[0]]):
                raise CheckFailed(check[1])
            for slot in release:
                storages[slot].data = None
