"""A process's side of `bundle`: it notes each kernel that its programs launch.

For a target that was named, every device is the CPU in disguise. It lowers ops as the target would, so the kernels are
the target's, and computes them on the host, so the script sees real values.
"""

import functools
import os
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..core.device import Device
from ..core.program import Launch, Program
from ..core.spec import Spec
from ..core.target import Target, merged_flags
from ..errors import CompileError
from ..kernels import table

# It names the directory of a recording, and is how a script's own processes come to be recorded too.
VARIABLE = "_EAGER_IREE_RECORDING"
_TARGET = "target"
_NOTES = ".notes"


class Note(NamedTuple):
    """`target` has the backend's flags, and `stock` does not."""

    stock: Target
    target: Target
    spec: Spec
    op: str


class OnlyOnTarget(CompileError):
    """The target that is being recorded has this kernel, and the host cannot stand in. PyTorch does, uncounted."""


class Recording:
    """A private directory with the target, if one was named, and a file of notes for each process."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.target: Target | None = pickle.loads((directory / _TARGET).read_bytes())
        self._noted: set[tuple[Target, Spec]] = set()

    @classmethod
    def start(cls, directory: Path, target: Target | None) -> "Recording":
        (directory / _TARGET).write_bytes(pickle.dumps(target))
        return cls(directory)

    def note(self, stock: Target, flags: tuple[str, ...], program: Program) -> None:
        """It writes at once, since a process may end without any clean-up."""
        stock = self.target or stock
        target = stock._replace(flags=merged_flags(stock.flags, flags))
        for step in program.steps:
            if type(step) is Launch and (target, step.source) not in self._noted:
                self._noted.add((target, step.source))
                with open(self.directory / f"{os.getpid()}{_NOTES}", "ab") as file:
                    file.write(pickle.dumps(Note(stock, target, step.source, program.name)))

    def notes(self) -> Iterator[Note]:
        for path in sorted(self.directory.glob(f"*{_NOTES}")):
            with open(path, "rb") as file:
                while file.peek(1):
                    yield pickle.load(file)


@functools.cache
def current() -> Recording | None:
    directory = Path(os.environ.get(VARIABLE, ""))
    # A process that the script left behind may outlive the recording.
    return Recording(directory) if VARIABLE in os.environ and directory.is_dir() else None


def disguise() -> Target | None:
    """The target that every device stands for, if one is being recorded."""
    recording = current()
    return recording.target if recording else None


def note(device: Device, program: Program) -> None:
    """Notes the program's kernels, if there is a recording and the device is one of IREE's."""
    if (recording := current()) is not None and (driver := getattr(device, "driver", None)) is not None:
        recording.note(driver.target, device.backend.iree_flags, program)


def check(spec: Spec, target: Target) -> None:
    """`table.check`, for a device that may be in disguise."""
    if (other := disguise()) is None:
        return table.check(spec, target)
    table.check(spec, other)
    try:
        table.check(spec, target)
    except CompileError as error:
        raise OnlyOnTarget(str(error)) from None
