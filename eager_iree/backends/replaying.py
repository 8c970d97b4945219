"""A program's runner on a device that the native core can drive."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, cast

import torch

from ..core.device import Kernel, Runner
from ..core.program import Allocate, Check, Launch, Program, Release
from ..core.source import AtenSource
from ..core.spec import Number, Spec
from ..core.storage import Storage
from ..errors import CompileError
from ..native.interface import NativeProgram
from ..runtime import observe
from ..runtime.runner import ProgramRunner

if TYPE_CHECKING:
    from ..runtime.cpu.native import NativeCpuDriver
    from .iree import IreeDevice, IreeKernel


class ReplayingRunner(ProgramRunner):
    """Python runs the program only to show it to an observer, or to find out why the core could not."""

    def __init__(
        self, program: Program, device: "IreeDevice", compile: Callable[[Spec | AtenSource, str], Kernel]
    ) -> None:
        super().__init__(program, device, compile)
        self._driver = cast("NativeCpuDriver", device.driver)
        self.native: NativeProgram | None = None

    @staticmethod
    def takes(program: Program) -> bool:
        return all(type(step) in (Allocate, Launch, Check, Release) for step in program.steps)

    def ready(self) -> bool:
        return self.native is not None or super().ready()

    def run(self, storages: Sequence[Storage], values: tuple[Number, ...]) -> None:
        if self.native is None or not self.native.fits():
            self.native = self._translated()
        if self.native is None or observe.is_on() or not self.native.run(storages, values):
            super().run(storages, values)

    def _translated(self) -> NativeProgram | None:
        program, launches = self.program, [step for step in self.program.steps if type(step) is Launch]
        try:
            kernels = cast("list[IreeKernel]", self.kernels())
            # A kernel that failed stays failed until it is polled, and `super().run` must see that failure.
            if not all(kernel.is_built() for kernel in kernels):
                return None
            translated = [kernel.native(step) for kernel, step in zip(kernels, launches)]
        except CompileError:
            return None
        threads = torch.get_num_threads() if any(is_large for _, is_large in translated) else 0
        native = self._driver.core.Program(
            program.operands, program.results, program.slots, list(self._written), threads
        )
        following = iter(translated)
        for step in program.steps:
            if type(step) is Launch:
                native.launch(next(following)[0])
            elif type(step) is Allocate:
                native.allocate(step.slot, min(step.length * step.dtype.itemsize, 1 << 63))
            elif type(step) is Check:
                native.check(step.slot)
            elif type(step) is Release:
                native.release(step.slot)
        return native


def native_program(runner: Runner) -> NativeProgram | None:
    """What the core can run in a runner's place, once that has run."""
    return runner.native if isinstance(runner, ReplayingRunner) else None
