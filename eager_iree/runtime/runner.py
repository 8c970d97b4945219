"""Runs a program on a device, step by step."""

import contextlib
from collections.abc import Callable, Sequence
from typing import cast

import torch

from ..compat import torch as internals
from ..core.device import Array, CheckFailed, Device, Kernel, RunFailure, TunedKernel, UpstreamKernel
from ..core.program import Allocate, Check, Dense, Invoke, Launch, Program, Release, Scalar, Step
from ..core.source import AtenSource
from ..core.spec import Number, Spec
from ..core.storage import Storage, note_write, usable
from ..counters import counters
from ..errors import CompileError
from . import observe

_MAX_BINDINGS = 64

# A step, with the allocator or the launcher that it needs.
_Bound = tuple[Step, Callable[..., Array]]


class ProgramRunner:
    """`compile(source, name)` gives the device's kernel for a source."""

    def __init__(self, program: Program, device: Device, compile: Callable[[Spec | AtenSource, str], Kernel]) -> None:
        self.program, self._device, self._compile = program, device, compile
        self._temporaries = range(program.slots - program.operands - program.results)
        self._written = program.written
        steps = self._steps = self._steps_of(program)
        self._first_write = next((i for i, step in enumerate(steps) if program.writes(step)), len(steps))
        self._kernels: list[Kernel] | None = None
        self._bound: dict[tuple[Number, ...], list[_Bound]] = {}

    def _steps_of(self, program: Program) -> Sequence[Step]:
        return program.steps

    def _checker(self, step: Check) -> Callable[[Array], bool]:
        """A function that says whether a flag stops the program."""
        return self._device.is_set

    def kernels(self) -> list[Kernel]:
        if self._kernels is None:
            name, steps = self.program.name, self.program.steps
            self._kernels = [self._compile(step.source, name) for step in steps if isinstance(step, Launch | Invoke)]
        return self._kernels

    def ready(self) -> bool:
        try:
            return bool(self._bound) or all([kernel.ready() for kernel in self.kernels()])
        except CompileError:  # Running meets it again.
            return True

    def wait(self) -> None:
        with contextlib.suppress(CompileError):
            for kernel in self.kernels():
                kernel.wait()

    def _bind(self, values: tuple[Number, ...]) -> list[_Bound]:
        kernels, device = iter(self.kernels()), self._device

        def action(step: Step) -> Callable[..., Array]:
            if type(step) is Launch:
                return cast(TunedKernel, next(kernels)).bind(step.completed(values))
            if type(step) is Invoke:
                return self._bind_invocation(step, cast(UpstreamKernel, next(kernels)), values)
            if type(step) is Check:
                return self._checker(step)
            return device.allocator(step.length, step.dtype) if type(step) is Allocate else lambda: None

        bound = [(step, action(step)) for step in self._steps]
        if len(self._bound) >= _MAX_BINDINGS:
            self._bound = {}
        self._bound[values] = bound
        return bound

    def _bind_invocation(
        self, step: Invoke, kernel: UpstreamKernel, values: tuple[Number, ...]
    ) -> Callable[..., Array]:
        invoke = kernel.invoker(step)
        numbers = {i: self._number(x.number(values), x.dtype) for i, x in enumerate(step.operands) if type(x) is Scalar}

        def run(slots: Sequence[Storage]) -> Sequence[Array]:
            operands = enumerate(step.operands)
            return invoke([usable(slots[x.slot].data) if type(x) is Dense else numbers[i] for i, x in operands])

        return run

    def _number(self, number: Number, dtype: torch.dtype | None) -> Array | Number:
        if dtype is None:
            return number
        with internals.unobserved():
            wide = torch.tensor([number], dtype=torch.float64 if type(number) is float else None, device="cpu")
            return self._device.upload(wide.to(dtype))

    def run(self, storages: Sequence[Storage], values: tuple[Number, ...]) -> None:
        number = -1
        try:
            bound = self._bound.get(values) or self._bind(values)
            if observe.is_on():
                bound = self._observed(bound, storages, values)
            for slot in self._written:
                note_write(storages[slot])
            slots = [*storages, *[Storage(0) for _ in self._temporaries]]
            for number, (step, action) in enumerate(bound):  # noqa: B007
                if type(step) is Launch:
                    results = action([slots[slot].data for slot in step.slots])
                    counters.launches += 1
                    if results is not None:
                        for slot, array in zip(step.written, results, strict=True):
                            slots[slot].data = array
                elif type(step) is Allocate:
                    slots[step.slot].data = action()
                elif type(step) is Invoke:
                    for slot, array in zip(step.written, action(slots), strict=True):
                        slots[slot].data = array
                    counters.launches += 1
                elif type(step) is Release:
                    slots[step.slot].data = None
                elif type(step) is Check and action(slots[step.slot].data):
                    raise CheckFailed(step.reason)
        except (CheckFailed, CompileError, torch.OutOfMemoryError) as cause:
            raise RunFailure(cause, wrote=number > self._first_write) from None

    def _observed(self, bound: list[_Bound], storages: Sequence[Storage], values: tuple[Number, ...]) -> list[_Bound]:
        observe.announce(observe.Run(self, storages, values))
        name, device = self.program.name, self._device
        return [(s, observe.timed(name, device, run) if isinstance(s, Launch | Invoke) else run) for s, run in bound]
