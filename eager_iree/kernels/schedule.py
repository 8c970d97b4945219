"""What a schedule is. `table` lists them."""

from collections.abc import Sequence
from typing import Protocol

from ..core.spec import Grid, Kind, Number, Spec
from ..core.target import Target
from ..errors import CompileError
from .frame import Frame


class Schedule(Protocol):
    """One way to run one kind of kernel on CPUs or on GPUs: its loops, and how a launch is cut up to suit them.

    Its tile sizes are a `Tuning` record that it is made with. `emit` runs in a worker, and the rest in the
    program's own process, so a schedule imports neither torch nor a compiler.
    """

    kind: Kind
    on_gpu: bool

    def serves(self, target: Target) -> bool:
        """Whether the target has this schedule at all."""
        return target.is_gpu == self.on_gpu

    def accepts(self, spec: Spec, target: Target) -> bool:
        """Whether it can run this kernel. One for a special case narrows this, and comes first in the table."""
        return spec.kind == self.kind and self.serves(target)

    def limits(self, spec: Spec, target: Target) -> None:
        """Raises `CompileError` if the kernel needs what the target lacks, whatever a launch's sizes."""

    def emit(self, frame: Frame) -> None:
        """Writes the kernel's loops."""

    def grid(self, spec: Spec, scalars: Sequence[Number], target: Target, threads: int) -> list[Grid]:
        """The dispatches of one launch, in order. Raises `CompileError` if its sizes are beyond the target."""


def beyond_limits(reason: str) -> CompileError:
    return CompileError(reason, "the check of the device's limits")


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
