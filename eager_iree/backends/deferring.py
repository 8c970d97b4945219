"""A program's runner on a GPU that does not wait for its guards."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, cast

from ..core.device import Array
from ..core.program import OUT_OF_RANGE, Allocate, Check, Launch, Program, Release, Step
from ..runtime.runner import ProgramRunner

if TYPE_CHECKING:
    from ..runtime.gpu.driver import GpuDriver
    from .iree import IreeDevice


class DeferringRunner(ProgramRunner):
    """Each launch after a check is given the flag, and does nothing on the device if it is set. So a bad index is never
    used, and nothing is written. The flag comes back with its submission, and the next read raises."""

    @staticmethod
    def takes(program: Program) -> bool:
        """Any other check may end in a fallback, which cannot come late."""
        return {step.reason for step in program.steps if type(step) is Check} == {OUT_OF_RANGE}

    def _steps_of(self, program: Program) -> Sequence[Step]:
        """All guards write one flag, which stays set since those after the first to fail do not run."""
        flags = [step.slot for step in program.steps if type(step) is Check]
        steps: list[Step] = []
        guard: tuple[int, ...] = ()
        for step in program.steps:
            if type(step) is Launch:
                steps.append(step._replace(slots=(*(flags[0] if s in flags else s for s in step.slots), *guard)))
            elif type(step) is Check:
                guard = (flags[0],)
                steps.append(step._replace(slot=flags[0]))
            elif not (type(step) is Release and step.slot in flags) and not (
                type(step) is Allocate and step.slot in flags[1:]
            ):
                steps.append(step)
        return steps

    def _checker(self, step: Check) -> Callable[[Array], bool]:
        driver = cast("GpuDriver", cast("IreeDevice", self._device).driver)
        report = (
            f"{self.program.name} failed on {driver.name!r} since the last read: {step.reason}. What was computed from "
            "its results is undefined. To have the call itself raise, run it on the device 'cpu'."
        )

        def check(flag: Array) -> bool:
            driver.check_later(flag, report)
            return False

        return check
